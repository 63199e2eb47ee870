"""Gymnasium envs on envloom's defaults, beside the peers and the limit. Prints a Markdown table."""

import argparse
import contextlib
import functools
import warnings

import gymnasium as gym

from envloom._bench import contenders
from envloom._bench.contenders import Workload, action_batches, timed
from envloom._bench.race import race


def minigrid_image():
    from minigrid.wrappers import ImgObsWrapper

    return ImgObsWrapper(gym.make("MiniGrid-DoorKey-8x8-v0"))


WORKLOADS = {
    "CartPole-v1 x64": Workload(functools.partial(gym.make, "CartPole-v1"), 64),
    "HalfCheetah-v5 x16": Workload(functools.partial(gym.make, "HalfCheetah-v5"), 16),
    "MiniGrid-DoorKey-8x8-v0 (image) x32": Workload(minigrid_image, 32),
    "CartPole-v1 x8": Workload(functools.partial(gym.make, "CartPole-v1"), 8),
}


@contextlib.contextmanager
def sb3(workload, parallel):
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

    factories = [workload.factory] * workload.num_envs
    # Forked, or each of 64 processes would import torch for itself.
    envs = SubprocVecEnv(factories, "fork") if parallel else DummyVecEnv(factories)
    with contextlib.closing(envs):
        envs.seed(0)
        envs.reset()
        yield timed(envs.step, action_batches(envs.action_space, envs.num_envs), envs.num_envs)


@contextlib.contextmanager
def torchrl(workload, parallel):
    import torch
    from torchrl.envs import GymWrapper, ParallelEnv, SerialEnv, set_gym_backend

    def factory():
        with set_gym_backend("gymnasium"):
            return GymWrapper(workload.factory(), categorical_action_encoding=True)

    count = workload.num_envs
    envs = (
        ParallelEnv(count, factory, mp_start_method="fork")
        if parallel
        else SerialEnv(count, factory)
    )
    with contextlib.closing(envs):
        envs.set_seed(0)
        state = envs.reset()
        [obs_key] = envs.observation_keys

        def step(actions):
            nonlocal state
            result, state = envs.step_and_maybe_reset(state.set("action", actions))
            return result["next", obs_key], result["next", "reward"], result["next", "done"]

        batches = action_batches(workload.factory().action_space, count)
        yield timed(step, [torch.from_numpy(batch) for batch in batches], count)


def measure(workload, rounds, seconds):
    peers = {
        "Gymnasium sync": contenders.gymnasium_batch(workload, asynchronous=False),
        "Gymnasium async": contenders.gymnasium_batch(workload, asynchronous=True),
        "SB3 `DummyVecEnv`": sb3(workload, parallel=False),
        "SB3 `SubprocVecEnv`": sb3(workload, parallel=True),
        "TorchRL `SerialEnv`": torchrl(workload, parallel=False),
        "TorchRL `ParallelEnv`": torchrl(workload, parallel=True),
    }
    ours = {
        "limit": contenders.limit(workload),
        "**envloom**": contenders.envloom_batch(workload),
        "envloom serial": contenders.envloom_batch(workload, backend="serial"),
    }
    results = race(peers | ours, rounds, seconds)
    if results.failures:
        raise SystemExit(f"could not run: {results.failures}")
    column = {name: f"{results.rate(name):,.0f}" for name in [*ours, *peers]}
    best = max(peers, key=results.rate)
    for label, other in (("the limit", "limit"), ("the best peer", best)):
        ratios = sorted(results.ratios("**envloom**", other))
        spread = f"{ratios[len(ratios) // 4]:.2f} to {ratios[-1 - len(ratios) // 4]:.2f}"
        column[f"envloom / {label}"] = f"**{results.ratio('**envloom**', other):.2f}** ({spread})"
    return column


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--seconds", type=float, default=0.2)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    columns = [measure(w, arguments.rounds, arguments.seconds) for w in WORKLOADS.values()]
    print("| env steps per second |", " | ".join(WORKLOADS), "|")
    print("|---|" + "--:|" * len(columns))
    for row in columns[0]:
        print(f"| {row} |", " | ".join(column[row] for column in columns), "|")


if __name__ == "__main__":
    main()
