"""How long a save and a load take, and what isolate_random adds to a step."""

import contextlib
import functools
import random
import statistics
import sys
import time

import gymnasium
import numpy as np
import quiet

import envloom
from envloom._cli.bench.policies import action_batches
from envloom._cli.bench.timing import timed

NUM_ENVS = 64
LAYOUTS = {
    "forked workers": {"backend": "process", "start": "fork"},
    "fresh workers": {"backend": "process", "start": "fresh"},
    "serial": {"backend": "serial"},
}


class Drawing(gymnasium.Env):
    """An env whose step only draws once from each of some global generators."""

    observation_space = gymnasium.spaces.Discrete(1)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, names):
        draws = {
            "np.random": np.random.random,
            "random": random.random,
            "torch": lambda: sys.modules["torch"].rand(1),
        }
        self.draws = [draws[name] for name in names]

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        for draw in self.draws:
            draw()
        return 0, 0.0, False, False, {}


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def save_and_load(env, layout):
    saves, loads = [], []
    with envloom.make_vec(env, NUM_ENVS, seed=0, kernels=False, **layout) as envs:
        envs.reset()
        for _ in range(5):
            end = time.monotonic() + 2
            while time.monotonic() < end:
                envs.step(envs.sample_actions())
            saves.append(seconds(envs.state_dict))
            loads.append(seconds(functools.partial(envs.load_state_dict, envs.state_dict())))
    return f"{statistics.median(saves):.2f} s, {statistics.median(loads):.2f} s"


@contextlib.contextmanager
def stepping(names, isolate):
    make = functools.partial(Drawing, names)
    with envloom.make_vec(make, NUM_ENVS, backend="serial", isolate_random=isolate) as envs:
        envs.reset()
        yield timed(envs.step, action_batches(envs.single_action_space, NUM_ENVS), NUM_ENVS)


def isolation_cost(names, options):
    results, _ = quiet.compare({x: stepping(names, x) for x in (False, True)}, options)
    return f"{1e6 / results.rate(True) - 1e6 / results.rate(False):.1f}"


if __name__ == "__main__":
    options = quiet.arguments(__doc__).parse_args()
    print(f"| a save, a load | {' | '.join(LAYOUTS)} |\n|---|--:|--:|--:|")
    for env in ("CartPole-v1", "FrozenLake-v1"):
        cells = (save_and_load(env, layout) for layout in LAYOUTS.values())
        print(f"| {env} x{NUM_ENVS} | {' | '.join(cells)} |", flush=True)
    print("\n| the env draws from | torch is imported | µs added to an env's step |\n|---|---|--:|")
    print(f"| np.random | no | {isolation_cost(['np.random'], options)} |")
    import torch  # noqa: F401

    for names in (["np.random"], ["np.random", "random", "torch"]):
        print(f"| {', '.join(names)} | yes | {isolation_cost(names, options)} |")
