"""Soft actor-critic on Pendulum: continuous actions, and a replay buffer fed from `Step`."""

import argparse
import copy
import math

import torch
from torch import nn
from torch.distributions import Normal

import envloom

ENV, NUM_ENVS = "Pendulum-v1", 4
DISCOUNT, LEARNING_RATE, TARGET_RATE = 0.99, 3e-3, 0.02
BATCH, CAPACITY, RANDOM_STEPS = 128, 100_000, 1000


class Replay:
    """A ring of transitions. Every row of a `Step` is one, at the end of an episode too."""

    FIELDS = ("prev_obs", "action", "reward", "final_obs", "terminated")

    def __init__(self, like):
        fields = [getattr(like, name) for name in self.FIELDS]
        self.columns = [field.new_empty((CAPACITY, *field.shape[1:])) for field in fields]
        self.added = 0

    def add(self, step):
        rows = (self.added + torch.arange(len(step))) % CAPACITY
        for column, name in zip(self.columns, self.FIELDS, strict=True):
            column[rows] = getattr(step, name)
        self.added += len(step)

    def sample(self):
        rows = torch.randint(min(self.added, CAPACITY), (BATCH,))
        return [column[rows] for column in self.columns]


def mlp(inputs, outputs):
    hidden = [nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(64, outputs))


class Actor(nn.Module):
    """A Gaussian, squashed to lie between -limit and limit."""

    def __init__(self, inputs, limit):
        super().__init__()
        self.net, self.limit = mlp(inputs, 2 * len(limit)), limit

    def forward(self, obs):
        mean, log_std = self.net(obs).chunk(2, -1)
        normal = Normal(mean, log_std.clamp(-5, 2).exp(), validate_args=False)
        raw = normal.rsample()
        log_slope = 2 * (math.log(2) - raw - nn.functional.softplus(-2 * raw))  # of tanh
        return self.limit * raw.tanh(), (normal.log_prob(raw) - log_slope).sum(-1)

    @torch.no_grad()
    def exploit(self, step):
        return self.limit * self.net(step.obs).chunk(2, -1)[0].tanh()


class Critics(nn.Module):
    def __init__(self, inputs):
        super().__init__()
        self.nets = nn.ModuleList([mlp(inputs, 1), mlp(inputs, 1)])

    def forward(self, obs, action):
        both = torch.cat([obs, action], -1)
        return torch.stack([net(both).squeeze(-1) for net in self.nets])


class Agent:
    def __init__(self, inputs, limit):
        self.actor, self.critics = Actor(inputs, limit), Critics(inputs + len(limit))
        self.targets = copy.deepcopy(self.critics)
        self.log_temperature = torch.zeros((), requires_grad=True)
        self.target_entropy = -len(limit)
        self.for_actor = adam([*self.actor.parameters(), self.log_temperature])
        self.for_critics = adam(self.critics.parameters())

    def set_learning_rate(self, rate):
        for optimizer in (self.for_actor, self.for_critics):
            optimizer.param_groups[0]["lr"] = rate

    def learn(self, obs, action, reward, final_obs, terminated):
        temperature = self.log_temperature.detach().exp()
        with torch.no_grad():
            next_action, log_prob = self.actor(final_obs)
            future = self.targets(final_obs, next_action).amin(0) - temperature * log_prob
            # Not `done`: Pendulum only ever runs out of time, and that is no end of its future.
            target = reward + DISCOUNT * future * ~terminated
        descend(self.for_critics, (self.critics(obs, action) - target).square())

        action, log_prob = self.actor(obs)
        loss = temperature * log_prob - self.critics(obs, action).amin(0)
        spare_entropy = -log_prob.detach() - self.target_entropy
        descend(self.for_actor, loss + self.log_temperature * spare_entropy)

        for slow, fast in zip(self.targets.parameters(), self.critics.parameters(), strict=True):
            slow.data.lerp_(fast.data, TARGET_RATE)


def adam(parameters):
    return torch.optim.Adam(parameters, LEARNING_RATE, fused=True)


def descend(optimizer, losses):
    optimizer.zero_grad()
    losses.mean().backward(inputs=optimizer.param_groups[0]["params"])
    optimizer.step()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=16_000, help="env steps to train for")
    args = parser.parse_args(argv)
    torch.manual_seed(args.seed)

    # Learning takes nearly all of the time, so workers would gain nothing.
    with envloom.make_vec(ENV, NUM_ENVS, seed=args.seed, array="torch", backend="serial") as envs:
        agent = Agent(envs.obs_shape[0], torch.tensor(envs.single_action_space.high))
        step = envs.reset()
        replay = Replay(like=step)
        while replay.added < args.steps:
            if replay.added < RANDOM_STEPS:
                action = envs.sample_actions()
            else:
                agent.set_learning_rate(LEARNING_RATE * (1 - replay.added / args.steps))
                agent.learn(*replay.sample())
                action, _ = agent.actor(step.obs)
            step = envs.step(action)
            replay.add(step[~step.fault])  # with on_fault="restart", such a row is no transition
            if len(returns := step.episode_return[step.episode_over]):
                print(f"steps {replay.added} episodes {len(returns)} return {returns.mean():.1f}")

        print(envloom.evaluate(envs, agent.actor.exploit, 100, seed=1000 + args.seed))


if __name__ == "__main__":
    main()
