"""PPO on CartPole, with `rollout` and `evaluate`.

With --checkpoint, a run that is stopped and started again ends with the very same weights.
"""

import argparse
from pathlib import Path

import torch
from torch import nn
from torch.distributions import Categorical

import envloom

ENV, NUM_ENVS, HORIZON = "CartPole-v1", 32, 32
DISCOUNT, GAE_LAMBDA, CLIP = 0.99, 0.95, 0.2
LEARNING_RATE, EPOCHS, MINIBATCHES = 3e-3, 4, 2
VALUE_SCALE = 20  # values run up to 100, which a new network would be slow to reach
SAVE_EVERY = 10  # updates


class Agent(nn.Module):
    def __init__(self, inputs, actions):
        super().__init__()
        self.actor, self.critic = mlp(inputs, actions), mlp(inputs, 1)

    def value(self, obs):
        return self.critic(obs).squeeze(-1) * VALUE_SCALE

    @torch.no_grad()
    def explore(self, step):
        choice = Categorical(logits=self.actor(step.obs), validate_args=False)
        action = choice.sample()
        return envloom.Decision(action, log_prob=choice.log_prob(action))

    @torch.no_grad()
    def exploit(self, step):
        return self.actor(step.obs).argmax(-1)


def mlp(inputs, outputs):
    hidden = [nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh()]
    return nn.Sequential(*hidden, nn.Linear(64, outputs))


@torch.no_grad()
def advantages_and_targets(agent, data):
    value = agent.value(data.obs)
    # final_obs is where the action led even if the env then started anew, so a truncated episode
    # is bootstrapped. Only termination makes the future worth nothing.
    future = agent.value(data.final_obs) * ~data.terminated
    advantage = (data.reward + DISCOUNT * future - value) * data.mask
    for t in reversed(range(len(data) - 1)):
        advantage[t] += DISCOUNT * GAE_LAMBDA * advantage[t + 1] * ~data.done[t]
    return advantage, advantage + value


def learn(agent, optimizer, data):
    columns = data.obs, data.action, data.extras["log_prob"], *advantages_and_targets(agent, data)
    obs, action, old_log_prob, advantage, target = (column[data.mask] for column in columns)
    advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(obs)).chunk(MINIBATCHES):
            choice = Categorical(logits=agent.actor(obs[rows]), validate_args=False)
            ratio = (choice.log_prob(action[rows]) - old_log_prob[rows]).exp()
            clipped = ratio.clamp(1 - CLIP, 1 + CLIP)
            gain = torch.min(ratio * advantage[rows], clipped * advantage[rows])
            error = agent.value(obs[rows]) - target[rows]
            optimizer.zero_grad()
            (error.square() / 2 - gain).mean().backward()
            optimizer.step()


def save(path, update, **parts):
    state = {name: part.state_dict() for name, part in parts.items()}
    draft = path.with_name(path.name + ".part")  # so that a kill leaves the last whole file
    torch.save({"update": update, "generator": torch.get_rng_state(), **state}, draft)
    draft.replace(path)


def resume(path, **parts):
    state = torch.load(path)
    for name, part in parts.items():
        part.load_state_dict(state[name])
    torch.set_rng_state(state["generator"])
    return state["update"]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=100_000, help="env steps to train for")
    parser.add_argument("--checkpoint", type=Path, help="a file to save to, and to resume from")
    parser.add_argument("--stop-after", type=int, metavar="UPDATES", help="save and stop early")
    args = parser.parse_args(argv)
    if args.stop_after is not None and args.checkpoint is None:
        parser.error("--stop-after needs --checkpoint")
    torch.manual_seed(args.seed)

    with envloom.make_vec(ENV, NUM_ENVS, seed=args.seed, array="torch") as envs:
        agent = Agent(envs.obs_shape[0], envs.action_size)
        optimizer = torch.optim.Adam(agent.parameters(), fused=True)
        parts = {"agent": agent, "optimizer": optimizer, "envs": envs}
        if args.checkpoint and args.checkpoint.exists():
            update = resume(args.checkpoint, **parts)
        else:
            update = 0
            envs.reset()

        updates = args.steps // (NUM_ENVS * HORIZON)
        while update < updates:
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - update / updates)
            data = envloom.rollout(envs, agent.explore, HORIZON)
            learn(agent, optimizer, data)
            update += 1
            if len(returns := data.episode_return[data.episode_over]):
                steps = update * NUM_ENVS * HORIZON
                print(f"steps {steps} episodes {len(returns)} return {returns.mean():.1f}")
            stop = update == args.stop_after
            if args.checkpoint and (stop or update == updates or update % SAVE_EVERY == 0):
                save(args.checkpoint, update, **parts)
            if stop:
                return

        print(envloom.evaluate(envs, agent.exploit, 100, seed=1000 + args.seed))


if __name__ == "__main__":
    main()
