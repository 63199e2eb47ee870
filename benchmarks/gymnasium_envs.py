"""Gymnasium's Python envs, with no kernel, in envloom beside the peers and the limit."""

import contextlib
import functools
import warnings

import gymnasium as gym
import quiet

from envloom._cli.bench.loops import Workload, envloom_batch, gymnasium_batch, upper_limit
from envloom._cli.bench.policies import action_batches
from envloom._cli.bench.timing import timed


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


def measure(workload, options):
    peers = {
        "Gymnasium sync": gymnasium_batch(workload, asynchronous=False),
        "Gymnasium async": gymnasium_batch(workload, asynchronous=True),
        "SB3 `DummyVecEnv`": sb3(workload, parallel=False),
        "SB3 `SubprocVecEnv`": sb3(workload, parallel=True),
        "TorchRL `SerialEnv`": torchrl(workload, parallel=False),
        "TorchRL `ParallelEnv`": torchrl(workload, parallel=True),
    }
    ours = {
        "limit": upper_limit(workload),
        "envloom": envloom_batch(workload.factory, workload.num_envs, kernels=False),
        "envloom serial": envloom_batch(
            workload.factory, workload.num_envs, kernels=False, backend="serial"
        ),
    }
    return quiet.column(peers | ours, options, "limit", list(peers))


if __name__ == "__main__":
    parser = quiet.arguments(__doc__)
    parser.add_argument("--only", default="", help="a part of the workloads' names")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    chosen = {name: workload for name, workload in WORKLOADS.items() if options.only in name}
    quiet.print_table({name: measure(workload, options) for name, workload in chosen.items()})
