"""PPO with a central critic on simple_spread, where three agents must cover three landmarks.

The agents share one actor, which sees only an agent's own observation. The critic is needed only
in training, so it may see the env's global state.
"""

import argparse

import torch
from torch import nn
from torch.distributions import Categorical

import envloom

ENV, NUM_ENVS, HORIZON = "mpe2.simple_spread_v4", 16, 25
DISCOUNT, GAE_LAMBDA, CLIP = 0.85, 0.6, 0.2
LEARNING_RATE, EPOCHS, MINIBATCHES = 1.5e-3, 8, 2
VALUE_SCALE = 10  # values lie near -5, which a new network would be slow to reach


class Team(nn.Module):
    def __init__(self, inputs, actions, state_size, agents):
        super().__init__()
        self.actor = mlp(inputs, actions)
        self.critic = mlp(state_size, agents)  # a value for each agent, since their rewards differ

    def values(self, state):
        """From `[..., agents, state_size]`, where an env's agents have the same state."""
        return self.critic(state[..., 0, :]) * VALUE_SCALE

    @torch.no_grad()
    def explore(self, step):  # the step has a row for each agent of each env
        choice = Categorical(logits=self.actor(step.obs), validate_args=False)
        action = choice.sample()
        return envloom.Decision(action, log_prob=choice.log_prob(action))

    @torch.no_grad()
    def exploit(self, step):
        return self.actor(step.obs).argmax(-1)


def mlp(inputs, outputs):
    hidden = [nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(64, outputs))


@torch.no_grad()
def advantages_and_targets(team, data):
    value = team.values(data.state)
    # Every episode here runs out of time, so it is bootstrapped from the state before the reset.
    future = team.values(data.final_state) * ~data.terminated
    advantage = data.reward + DISCOUNT * future - value
    for t in reversed(range(len(data) - 1)):
        advantage[t] += DISCOUNT * GAE_LAMBDA * advantage[t + 1] * ~data.done[t]
    return advantage, advantage + value


def learn(team, optimizer, data):
    # Fields are [T, envs, agents, ...]. All agents act in every step, so data.mask is all true.
    columns = data.obs, data.state, data.action, data.extras["log_prob"]
    columns += advantages_and_targets(team, data)
    obs, state, action, old_log_prob, advantage, target = (x.flatten(0, 1) for x in columns)
    advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(obs)).chunk(MINIBATCHES):
            choice = Categorical(logits=team.actor(obs[rows]), validate_args=False)
            ratio = (choice.log_prob(action[rows]) - old_log_prob[rows]).exp()
            clipped = ratio.clamp(1 - CLIP, 1 + CLIP)
            gain = torch.min(ratio * advantage[rows], clipped * advantage[rows])
            error = team.values(state[rows]) - target[rows]
            optimizer.zero_grad()
            (error.square() / 2 - gain).mean().backward()
            optimizer.step()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=60_000, help="env steps to train for")
    parser.add_argument("--episodes", type=int, default=200, help="episodes to evaluate on")
    args = parser.parse_args(argv)
    torch.manual_seed(args.seed)

    with envloom.make_multi(ENV, NUM_ENVS, seed=args.seed, array="torch") as envs:
        sizes = envs.obs_shape["agent"][0], envs.action_size["agent"], envs.state_space.shape[0]
        team = Team(*sizes, len(envs.groups["agent"]))
        optimizer = torch.optim.Adam(team.parameters(), fused=True)
        envs.reset()

        updates = args.steps // (NUM_ENVS * HORIZON)
        for update in range(updates):
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - update / updates)
            data = envloom.rollout(envs, team.explore, HORIZON)["agent"]
            learn(team, optimizer, data)
            if update % 10 == 9:
                steps = (update + 1) * NUM_ENVS * HORIZON
                print(f"steps {steps} return {data.episode_return[data.episode_over].mean():.1f}")

        policies = {"random": lambda step: envs.sample_actions()["agent"], "trained": team.exploit}
        for name, policy in policies.items():
            result = envloom.evaluate(envs, policy, args.episodes, seed=1000 + args.seed)
            print(f"{name}: {result['agent']}")


if __name__ == "__main__":
    main()
