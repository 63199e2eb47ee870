"""Trains the learner of examples/ppo.py on MuJoCo, on envloom and on Gymnasium's SyncVectorEnv.

It prints each run's wall time, and the mean return of its last 100 training episodes. Each run has
a process of its own, whose start is in its time. Its output is kept in --logs and not made again.
"""

import argparse
import re
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np

ROOT = Path(__file__).resolve().parent.parent
# The mean and the deviation over seeds, in docs/benchmark/ppo_continuous_action.md of CleanRL's
# repository. They are for the v4 tasks, after a million steps.
CLEANRL = {"HalfCheetah-v5": "1443 ± 46", "Hopper-v5": "2383 ± 272"}
LAST = 100  # episodes


class SyncCollector:
    """Gives the learner what `rollout` does, from SyncVectorEnv and Gymnasium's own normalisers.

    Those need the mode in which the step after an episode's end is a reset, so that step is masked.
    """

    def __init__(self, env, num_envs, seed, discount):
        import gymnasium as gym
        from gymnasium.wrappers import vector

        envs = vector.RecordEpisodeStatistics(gym.make_vec(env, num_envs, "sync"))
        self.envs = vector.NormalizeReward(vector.NormalizeObservation(envs), discount)
        self.obs = self.envs.reset(seed=seed * num_envs)[0].clip(-10, 10)
        self.done = np.zeros(num_envs, bool)

    def rollout(self, policy, steps):
        """Returns the transitions, and the returns of the episodes that ended."""
        import torch

        rows, extras, returns = [], [], []
        for _ in range(steps):
            obs, mask = self.obs, ~self.done
            decision = policy(SimpleNamespace(obs=torch.from_numpy(obs)))
            after, reward, terminated, truncated, info = self.envs.step(decision.actions.numpy())
            self.obs, self.done = after.clip(-10, 10), terminated | truncated
            reward = reward.clip(-10, 10).astype(np.float32)
            rows.append((obs, self.obs, reward, terminated, self.done, mask))
            extras.append(decision.extras)
            if "episode" in info:
                returns.extend(info["episode"]["r"][info["_episode"]])
        names = ("obs", "final_obs", "reward", "terminated", "done", "mask")
        columns = (torch.from_numpy(np.stack(column)) for column in zip(*rows, strict=True))
        joined = {name: torch.stack([one[name] for one in extras]) for name in extras[0]}
        return SimpleNamespace(**dict(zip(names, columns, strict=True)), extras=joined), returns


def train_on_sync(env, seed, steps):
    """The loop of the example's `main`, with the same agent, update and settings."""
    import torch

    sys.path.insert(0, str(ROOT / "examples"))
    import ppo

    torch.set_num_threads(1)
    torch.manual_seed(seed)
    collector, settings = SyncCollector(env, ppo.NUM_ENVS, seed, ppo.DISCOUNT), ppo.CONTINUOUS
    space = collector.envs.single_action_space
    agent = ppo.Agent(collector.obs.shape[1], space.shape[0], space)
    optimizer = torch.optim.Adam(agent.parameters(), fused=True)
    batch = ppo.NUM_ENVS * settings.horizon
    updates = steps // batch
    for update in range(updates):
        data, returns = collector.rollout(agent.explore, settings.horizon)
        ppo.learn(agent, optimizer, data, settings, update / updates)
        if returns:
            ended = f"episodes {len(returns)} return {np.mean(returns):.1f}"
            print(f"steps {(update + 1) * batch} {ended}")


def log_of(options, env, seed, side):
    path = options.logs / f"{env}-{side}-{options.steps}-{seed}.txt"
    if not path.exists():
        print(f"training on {env} with seed {seed}, on {side}", file=sys.stderr, flush=True)
        if side == "envloom":
            command = [ROOT / "examples/ppo.py", "--episodes=0", "--env", env, "--seed", seed]
        else:
            command = [__file__, "--one-sync-run", "--envs", env, "--seeds", seed]
        command = [sys.executable, *map(str, command), f"--steps={options.steps}"]
        start = time.monotonic()
        output = subprocess.check_output(command, text=True)
        options.logs.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{output}wall {time.monotonic() - start:.0f}\n")
    return path.read_text()


def last_return(log):
    """The mean over the fewest last updates in which `LAST` episodes ended."""
    lines = re.findall(r"^steps \S+ episodes (\S+) return (\S+)$", log, re.MULTILINE)
    if not lines:
        return float("nan")
    episodes, returns = np.array(lines[::-1], float).T
    count = np.searchsorted(episodes.cumsum(), LAST) + 1
    return np.average(returns[:count], weights=episodes[:count])


def print_table(options):
    seeds = " | ".join(f"seed {seed}" for seed in options.seeds)
    print(f"| env | vector env | {seeds} | mean | CleanRL | median wall time |")
    print("|---|---|" + "--:|" * (len(options.seeds) + 3))
    for env in options.envs:
        for side in options.sides:
            logs = [log_of(options, env, seed, side) for seed in options.seeds]
            returns = list(map(last_return, logs))
            cells = " | ".join(f"{value:.0f}" for value in [*returns, np.mean(returns)])
            wall = np.median([int(log.split()[-1]) for log in logs])
            print(f"| {env} | {side} | {cells} | {CLEANRL.get(env, '')} | {wall:.0f} s |")


if __name__ == "__main__":
    sides = ["envloom", "SyncVectorEnv"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--envs", nargs="+", default=list(CLEANRL))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--sides", nargs="+", choices=sides, default=sides)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--logs", type=Path, default=ROOT / "build" / "ppo_mujoco")
    parser.add_argument("--one-sync-run", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one_sync_run:
        train_on_sync(options.envs[0], options.seeds[0], options.steps)
    else:
        print_table(options)
