"""PPO with `rollout`, `evaluate` and normalisation, for CartPole and for MuJoCo's tasks.

With --checkpoint, a run that is stopped or killed and started again ends with the same weights.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import torch
from gymnasium.spaces import Box
from torch import nn
from torch.distributions import Categorical, Independent, Normal

import envloom


class Settings(NamedTuple):
    steps: int
    horizon: int
    learning_rate: float
    epochs: int
    minibatches: int


DISCRETE = Settings(steps=100_000, horizon=32, learning_rate=3e-3, epochs=4, minibatches=2)
CONTINUOUS = Settings(steps=1_000_000, horizon=64, learning_rate=6e-4, epochs=10, minibatches=8)
NUM_ENVS, DISCOUNT, GAE_LAMBDA, CLIP, ENTROPY_BONUS = 32, 0.99, 0.95, 0.2, 0.005
SAVE_EVERY = 20  # updates


class Agent(nn.Module):
    def __init__(self, inputs, outputs, space):
        super().__init__()
        self.actor, self.critic = mlp(inputs, outputs, 0.01), mlp(inputs, 1, 1.0)
        self.continuous = isinstance(space, Box)
        if self.continuous:
            self.log_std = nn.Parameter(torch.zeros(outputs))
            self.bounds = torch.tensor(space.low), torch.tensor(space.high)

    def value(self, obs):
        return self.critic(obs).squeeze(-1)

    def choice(self, obs):
        if not self.continuous:
            return Categorical(logits=self.actor(obs), validate_args=False)
        normal = Normal(self.actor(obs), self.log_std.exp(), validate_args=False)
        return Independent(normal, 1, validate_args=False)

    def action(self, sample):
        return sample.clamp(*self.bounds) if self.continuous else sample

    @torch.no_grad()
    def explore(self, step):
        choice = self.choice(step.obs)
        sample = choice.sample()
        extras = {"sample": sample, "log_prob": choice.log_prob(sample)}
        return envloom.Decision(self.action(sample), **extras)

    @torch.no_grad()
    def exploit(self, step):
        return self.action(self.choice(step.obs).mode)


def mlp(inputs, outputs, last_gain):
    layers = [nn.Linear(inputs, 64), nn.Linear(64, 64), nn.Linear(64, outputs)]
    for layer, gain in zip(layers, (2**0.5, 2**0.5, last_gain), strict=True):
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])


@torch.no_grad()
def advantages_and_targets(agent, data):
    value = agent.value(data.obs)
    # final_obs is where the action led even if the env then started anew, so a truncated episode
    # is bootstrapped. Only termination makes the future worth nothing.
    future = agent.value(data.final_obs) * ~data.terminated
    advantage = (data.reward + DISCOUNT * future - value) * data.mask
    for t in reversed(range(len(value) - 1)):
        advantage[t] += DISCOUNT * GAE_LAMBDA * advantage[t + 1] * ~data.done[t]
    return advantage, advantage + value


def learn(agent, optimizer, data, settings, progress):
    optimizer.param_groups[0]["lr"] = settings.learning_rate * (1 - progress)
    decided = data.obs, data.extras["sample"], data.extras["log_prob"]
    columns = *decided, *advantages_and_targets(agent, data)
    obs, sample, old_log_prob, advantage, target = (column[data.mask] for column in columns)
    advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    for _ in range(settings.epochs):
        for rows in torch.randperm(len(obs)).chunk(settings.minibatches):
            seen, worth = obs[rows], advantage[rows]
            choice = agent.choice(seen)
            ratio = (choice.log_prob(sample[rows]) - old_log_prob[rows]).exp()
            gain = torch.min(ratio * worth, ratio.clamp(1 - CLIP, 1 + CLIP) * worth)
            error = agent.value(seen) - target[rows]
            optimizer.zero_grad()
            (error.square() / 2 - gain - ENTROPY_BONUS * choice.entropy()).mean().backward()
            optimizer.step()


def save(path, seed, update, **parts):
    path.parent.mkdir(parents=True, exist_ok=True)
    state = {name: part.state_dict() for name, part in parts.items()}
    draft = path.with_name(path.name + ".part")  # so that a kill leaves the last whole file
    torch.save({"seed": seed, "update": update, "generator": torch.get_rng_state(), **state}, draft)
    draft.replace(path)


def resume(path, seed, **parts):
    state = torch.load(path)
    if state["seed"] != seed:
        raise SystemExit(f"{path} is of a run with --seed {state['seed']}")
    for name, part in parts.items():
        part.load_state_dict(state[name])
    torch.set_rng_state(state["generator"])
    return state["update"]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="CartPole-v1", help="such as HalfCheetah-v5 or Hopper-v5")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, help="env steps: 100,000, or a million if continuous")
    parser.add_argument("--episodes", type=int, default=100, help="to evaluate on at the end")
    parser.add_argument("--checkpoint", type=Path, help="a file to save to, and to resume from")
    parser.add_argument("--stop-after", type=int, metavar="UPDATES", help="save and stop early")
    args = parser.parse_args(argv)
    if args.stop_after is not None and args.checkpoint is None:
        parser.error("--stop-after needs --checkpoint")
    torch.manual_seed(args.seed)

    arguments = {"array": "torch", "normalize": envloom.Normalize(gamma=DISCOUNT)}
    with envloom.make_vec(args.env, NUM_ENVS, seed=args.seed, **arguments) as envs:
        agent = Agent(envs.obs_shape[0], envs.action_size, envs.single_action_space)
        settings = CONTINUOUS if agent.continuous else DISCRETE
        optimizer = torch.optim.Adam(agent.parameters(), fused=True)
        # The batch's state includes the normaliser's statistics.
        parts = {"agent": agent, "optimizer": optimizer, "envs": envs}
        if args.checkpoint and args.checkpoint.exists():
            update = resume(args.checkpoint, args.seed, **parts)
        else:
            update = 0
            envs.reset()

        batch = NUM_ENVS * settings.horizon
        updates = (args.steps or settings.steps) // batch
        while update < updates:
            data = envloom.rollout(envs, agent.explore, settings.horizon)
            learn(agent, optimizer, data, settings, update / updates)
            update += 1
            if len(returns := data.episode_return[data.episode_over]):
                print(f"steps {update * batch} episodes {len(returns)} return {returns.mean():.1f}")
            stop = update == args.stop_after
            if args.checkpoint and (stop or update == updates or update % SAVE_EVERY == 0):
                save(args.checkpoint, args.seed, update, **parts)
            if stop:
                return

        if args.episodes:
            print(envloom.evaluate(envs, agent.exploit, args.episodes, seed=1000 + args.seed))


if __name__ == "__main__":
    torch.set_num_threads(1)  # more would not speed up so small a network, and round differently
    main()
