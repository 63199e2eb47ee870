"""The Ray back end on two nodes of this machine, beside the process back end."""

import functools
import sys
from pathlib import Path

import gymnasium
import numpy as np
import quiet

from envloom._cli.bench.loops import envloom_batch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests/support"))
import ray_sandbox

WORKERS = 2
WORKLOADS = {"Pong x16": ("atari/Pong", 16), "HalfCheetah-v5 x64": ("HalfCheetah-v5", 64)}
SIZES = {"16 B": 16, "100 kB": 100_000, "1 MB": 1_000_000}
BACKENDS = {
    "process": {"backend": "process"},
    "ray": {"backend": "ray"},
    "ray, `direct=False`": {"backend": "ray", "ray_options": {"direct": False}},
}


class Blank(gymnasium.Env):
    """Does no work, so that a step costs what it takes to carry its observation."""

    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, size):
        self.observation_space = gymnasium.spaces.Box(0, 255, (size,), np.uint8)
        self.obs = np.zeros(size, np.uint8)

    def reset(self, *, seed=None, options=None):
        return self.obs, {}

    def step(self, action):
        return self.obs, 0.0, False, False, {}


def compare_backends(env, num_envs, workers, options):
    batches = {
        name: envloom_batch(env, num_envs, workers=workers, kernels=False, **how)
        for name, how in BACKENDS.items()
    }
    return quiet.compare(batches, options)


def throughput(env, num_envs, options):
    results, note = compare_backends(env, num_envs, WORKERS, options)
    cells = {name: f"{results.rate(name):,.0f}" for name in BACKENDS}
    for name in list(BACKENDS)[1:]:
        cells[f"{name} / process"] = quiet.ratio(results, name, "process")
    print(cells, file=sys.stderr, flush=True)
    return cells | {"steady windows": note}


def print_round_trips(options):
    options.rounds = max(3, options.rounds // 3)
    print("\n| microseconds for a step of one idle env |", " | ".join(BACKENDS), "|")
    print("|---|" + "--:|" * len(BACKENDS))
    for label, size in SIZES.items():
        results, _ = compare_backends(functools.partial(Blank, size), 1, 1, options)
        cells = (f"{1e6 / results.rate(name):,.0f}" for name in BACKENDS)
        print(f"| observation of {label} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    parser = quiet.arguments(__doc__)
    parser.add_argument("--only", choices=["throughput", "round-trips"], help="one of the tables")
    parser.set_defaults(patience=3)
    options = parser.parse_args()
    if not ray_sandbox.inside():
        sys.exit(ray_sandbox.run(*sys.argv).returncode)
    with ray_sandbox.two_nodes(cpus=2):
        if options.only != "round-trips":
            quiet.print_table({name: throughput(*w, options) for name, w in WORKLOADS.items()})
        if options.only != "throughput":
            print_round_trips(options)
