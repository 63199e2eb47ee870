"""A small network in the loop, on its library's default threads: envloom beside Gymnasium."""

import contextlib
import functools
import subprocess
import sys
import warnings

import gymnasium as gym
import numpy as np
import quiet
from gymnasium_envs import minigrid_image

from envloom._cli.bench.loops import Workload, envloom_batch, gymnasium_batch


class Idle(gym.Env):
    """An env whose step costs nothing, so that all the measured time is the batch's own."""

    observation_space = gym.spaces.Box(-1, 1, (4,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, infos=False):
        self.obs, self.infos = np.zeros(4, np.float32), infos

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self.obs, {}

    def step(self, action):
        self.steps += 1
        info = {}
        if self.infos:
            parts = {"reach": np.float64(1), "grasp": 0.5, "goal": self.obs}
            info = {"mask": self.obs > 0, "phase": "lift", "reward": parts}
        return self.obs, 1.0, self.steps == 200, False, info


def made(name):
    return functools.partial(gym.make, name)


WORKLOADS = {
    "LunarLander-v3 x16": (made("LunarLander-v3"), 16),
    "LunarLander-v3 x64": (made("LunarLander-v3"), 64),
    "HalfCheetah-v5 x16": (made("HalfCheetah-v5"), 16),
    "Hopper-v5 x4": (made("Hopper-v5"), 4),
    "Taxi-v4 x16": (made("Taxi-v4"), 16),
    "MiniGrid-DoorKey-8x8-v0 (image) x32": (minigrid_image, 32),
    "CartPole-v1 x64": (made("CartPole-v1"), 64),
    "CartPole-v1 x8": (made("CartPole-v1"), 8),
    "CartPole-v1 x1": (made("CartPole-v1"), 1),
    "an idle env x8": (Idle, 8),
    "an idle env with nested infos x8": (functools.partial(Idle, infos=True), 8),
}


@contextlib.contextmanager
def busy_process():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def measure(factory, num_envs, options):
    policy = None if options.policy == "none" else options.policy
    # Both sides step the Python env, so that this measures the batch alone.
    ours = functools.partial(
        envloom_batch, factory, num_envs, policy=policy, infos=options.infos, kernels=False
    )
    loops = {
        "sync": gymnasium_batch(Workload(factory, num_envs, policy), asynchronous=False),
        "envloom": ours(),
        **({'`array="numpy"`': ours(array="numpy")} if policy in ("torch", "jax") else {}),
        '`backend="serial"`': ours(backend="serial"),
    }
    results, _ = quiet.compare(loops, options)
    cells = {"Gymnasium sync, env steps per second": f"{results.rate('sync'):,.0f}"}
    return cells | {name: quiet.ratio(results, name, "sync") for name in list(loops)[1:]}


if __name__ == "__main__":
    parser = quiet.arguments(__doc__)
    parser.add_argument("--only", nargs="*", default=[""], help="parts of the workloads' names")
    parser.add_argument("--policy", default="torch", choices=["torch", "jax", "numpy", "none"])
    parser.add_argument("--infos", action="store_true", help="read every step's infos too")
    parser.add_argument("--busy", action="store_true", help="beside a process that never sleeps")
    options = parser.parse_args()
    if options.busy:  # the machine is then never steady
        options.patience = 0
    warnings.simplefilter("ignore")
    with busy_process() if options.busy else contextlib.nullcontext():
        chosen = [name for name in WORKLOADS if any(part in name for part in options.only)]
        quiet.print_rows((name, measure(*WORKLOADS[name], options)) for name in chosen)
