# Plays 200 steps of four CartPoles, and prints "env return" for each episode that ends.
#
#     envloom serve &
#     elixir examples/clients/elixir/play.exs http://127.0.0.1:8300

Code.require_file("envloom.exs", __DIR__)

url = List.first(System.argv(), "http://127.0.0.1:8300")
fields = "env_id,obs,episode_over,episode_return"
batch = Envloom.make(url, ~s({"id": "CartPole-v1", "num_envs": 4, "seed": 0}))

Enum.reduce(1..200, Envloom.reset(batch, fields), fn seq, step ->
  # Push toward the side to which the pole leans.
  actions = for [_, _, angle, _] <- step["obs"], do: if(angle > 0, do: 1, else: 0)
  step = Envloom.step(batch, fields, seq, actions)

  for {env, 1, return} <- Enum.zip([step["env_id"], step["episode_over"], step["episode_return"]]) do
    IO.puts("#{env} #{return}")
  end

  step
end)

Envloom.close(batch)
