"""PPO on MiniGrid's DoorKey-8x8, written for Gymnasium's vector API, until it solves the task.

With --sync, the very same script runs on Gymnasium's SyncVectorEnv. Both get the same episodes, so
they learn the same weights, and only the time differs.
"""

import argparse
import collections
import time

import gymnasium as gym
import numpy as np
import torch
from minigrid.wrappers import ImgObsWrapper
from torch import nn
from torch.distributions import Categorical

import envloom

ENV, NUM_ENVS, HORIZON = "MiniGrid-DoorKey-8x8-v0", 128, 32
DISCOUNT, GAE_LAMBDA, CLIP, ENTROPY = 0.99, 0.95, 0.2, 0.01
LEARNING_RATE, EPOCHS, MINIBATCHES = 2e-3, 2, 4
SOLVED = 0.9  # the mean return of the last 200 episodes; the best is about 0.97
ACTIONS = np.array([0, 1, 2, 3, 5])  # left, right, forward, pick up, toggle
KINDS = 14  # of cell: MiniGrid's 11 objects, then a door that is open, closed or locked


def make_envs(sync):
    same_step = gym.vector.AutoresetMode.SAME_STEP
    if sync:
        factories = [lambda: ImgObsWrapper(gym.make(ENV))] * NUM_ENVS
        return gym.vector.SyncVectorEnv(factories, autoreset_mode=same_step)
    batch = envloom.make_vec(ENV, NUM_ENVS, wrappers=[ImgObsWrapper])
    return envloom.adapters.to_gymnasium(batch, same_step)


def features(images):
    """For each of the 49 cells in view, a number that stands for its place and its kind."""
    cells = torch.from_numpy(images).flatten(1, 2).long()
    kinds = torch.where(cells[..., 0] == 4, 11 + cells[..., 2], cells[..., 0])
    return kinds + KINDS * torch.arange(49)


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        layers = [nn.Linear(49 * KINDS, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh()]
        self.body = nn.Sequential(*layers)
        self.actor, self.critic = nn.Linear(64, len(ACTIONS)), nn.Linear(64, 1)

    def forward(self, obs):
        hidden = self.body(torch.zeros(len(obs), 49 * KINDS).scatter_(1, obs, 1.0))
        choice = Categorical(logits=self.actor(hidden), validate_args=False)
        return choice, self.critic(hidden).squeeze(-1)


@torch.no_grad()
def collect(envs, agent, obs, returns):
    """Plays HORIZON steps. Returns the last observations, and flat columns to learn from."""
    rows = []
    for _ in range(HORIZON):
        choice, value = agent(obs)
        action = choice.sample()
        images, reward, terminated, truncated, info = envs.step(ACTIONS[action.numpy()])
        done = terminated | truncated
        returns.extend(reward[done])  # only an episode's last step pays
        reward = torch.tensor(reward, dtype=torch.float32)
        if (cut := truncated & ~terminated).any():
            reward[cut] += DISCOUNT * agent(features(np.stack(info["final_obs"][cut])))[1]
        rows.append((obs, action, choice.log_prob(action), value, reward, torch.tensor(~done)))
        obs = features(images)
    seen, action, log_prob, value, reward, goes_on = map(torch.stack, zip(*rows, strict=True))
    future = torch.cat([value[1:], agent(obs)[1][None]])
    advantage = reward + DISCOUNT * future * goes_on - value
    for t in reversed(range(HORIZON - 1)):
        advantage[t] += DISCOUNT * GAE_LAMBDA * advantage[t + 1] * goes_on[t]
    columns = seen, action, log_prob, advantage, advantage + value
    return obs, [column.flatten(0, 1) for column in columns]


def learn(agent, optimizer, obs, action, old_log_prob, advantage, target):
    advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(obs)).chunk(MINIBATCHES):
            choice, value = agent(obs[rows])
            ratio = (choice.log_prob(action[rows]) - old_log_prob[rows]).exp()
            clipped = ratio.clamp(1 - CLIP, 1 + CLIP)
            gain = torch.min(ratio * advantage[rows], clipped * advantage[rows])
            loss = (value - target[rows]).square() / 2 - gain - ENTROPY * choice.entropy()
            optimizer.zero_grad()
            loss.mean().backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
            optimizer.step()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=3_000_000, help="the most env steps to take")
    parser.add_argument("--sync", action="store_true", help="use Gymnasium's SyncVectorEnv")
    args = parser.parse_args(argv)
    torch.manual_seed(args.seed)
    start, returns = time.monotonic(), collections.deque([0.0] * 200, 200)
    agent = Agent()
    optimizer = torch.optim.Adam(agent.parameters(), LEARNING_RATE, fused=True)

    envs, steps = make_envs(args.sync), 0
    obs = features(envs.reset(seed=[args.seed * NUM_ENVS + i for i in range(NUM_ENVS)])[0])
    while steps < args.steps and np.mean(returns) < SOLVED:
        obs, columns = collect(envs, agent, obs, returns)
        learn(agent, optimizer, *columns)
        steps += NUM_ENVS * HORIZON
        print(f"steps {steps} return {np.mean(returns):.3f}")
    envs.close()
    verdict = "solved" if np.mean(returns) >= SOLVED else "not solved"
    print(f"{verdict} after {steps} steps and {time.monotonic() - start:.0f} s")
    return agent


if __name__ == "__main__":
    main()
