"""REINFORCE with a baseline on CartPole. With autoreset=False, a rollout is one episode per env."""

import argparse

import torch
from torch import nn
from torch.distributions import Categorical

import envloom

ENV, NUM_ENVS = "CartPole-v1", 16
DISCOUNT, LEARNING_RATE = 0.99, 1e-2


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 32), nn.Tanh(), nn.Linear(32, outputs))


@torch.no_grad()
def returns_to_go(critic, data):
    """Scaled by 1 - DISCOUNT, so that they lie between 0 and 1."""
    returns = (1 - DISCOUNT) * data.reward  # padding is zero, and adds nothing
    # An episode that ran out of time would have gone on: the critic stands in for the rest.
    cut = data.truncated & ~data.terminated
    returns[cut] += DISCOUNT * critic(data.final_obs_at(cut)).squeeze(-1)
    for t in reversed(range(len(data) - 1)):
        returns[t] += DISCOUNT * returns[t + 1]
    return returns


def learn(actor, critic, optimizer, data):
    obs, action = data.obs[data.mask], data.action[data.mask]
    error = returns_to_go(critic, data)[data.mask] - critic(obs).squeeze(-1)
    advantage = ((error - error.mean()) / (error.std() + 1e-8)).detach()
    gain = Categorical(logits=actor(obs)).log_prob(action) * advantage
    optimizer.zero_grad()
    (error.square() - gain).mean().backward()
    optimizer.step()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=200_000, help="env steps to train for")
    args = parser.parse_args(argv)
    torch.manual_seed(args.seed)

    with envloom.make_vec(ENV, NUM_ENVS, seed=args.seed, autoreset=False, array="torch") as envs:
        actor, critic = mlp(envs.obs_shape[0], envs.action_size), mlp(envs.obs_shape[0], 1)
        optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], LEARNING_RATE)

        @torch.no_grad()
        def explore(step):  # it sees only the envs that are still playing
            return torch.multinomial(actor(step.obs).softmax(-1), 1)

        steps = 0
        while steps < args.steps:
            envs.reset()
            data = envloom.rollout(envs, explore)
            learn(actor, critic, optimizer, data)
            steps += int(data.mask.sum())
            print(f"steps {steps} episodes {NUM_ENVS} return {data.reward.sum(0).mean():.1f}")

        exploit = torch.no_grad(lambda step: actor(step.obs).argmax(-1))
        print(envloom.evaluate(envs, exploit, 100, seed=1000 + args.seed))


if __name__ == "__main__":
    main()
