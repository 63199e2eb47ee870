"""`rollout(..., overlap=True)` beside a plain rollout, with a policy that waits as on a GPU."""

import contextlib
import functools
import itertools
import statistics
import time
import timeit

import quiet

import envloom
from envloom._cli.bench.policies import action_batches
from envloom._cli.bench.timing import timed

STEPS = 64  # of one rollout
WORKLOADS = {
    "HalfCheetah-v5 x16": ("HalfCheetah-v5", 16),
    "HalfCheetah-v5 x64": ("HalfCheetah-v5", 64),
    "LunarLander-v3 x64": ("LunarLander-v3", 64),
    "atari/Pong x16": ("atari/Pong", 16),
    "procgen/starpilot x64": ("procgen/starpilot", 64),
}


def measure(env, num_envs, options):
    overshoot = 1 / timed(time.sleep, [1e-3], 1)(0.2) - 1e-3
    with envloom.make_vec(env, num_envs, seed=0, kernels=False) as envs:
        envs.reset()
        batches = action_batches(envs.single_action_space, num_envs)
        actions, step_times = itertools.cycle(batches), []

        def policy(step):  # it takes as long for half of the envs as for all
            rows = len(step.obs)
            time.sleep(max(step_times[-1] / 2 - overshoot, 0))
            return next(actions)[:rows]

        def window(overlap, seconds):
            # The step is timed again for each window, because a shared host changes its speed.
            times = timeit.repeat(lambda: envs.step(next(actions)), repeat=STEPS, number=1)
            step_times.append(statistics.median(times))
            collect = functools.partial(envloom.rollout, envs, policy, overlap=overlap)
            return timed(collect, [STEPS], STEPS * num_envs)(seconds)

        windows = {
            name: contextlib.nullcontext(functools.partial(window, overlap))
            for name, overlap in (("plain", False), ("`overlap=True`", True))
        }
        results, _ = quiet.compare(windows, options)
    cells = {"a step of the batch, µs": f"{statistics.median(step_times) * 1e6:,.0f}"}
    cells |= {f"{name}, env steps per second": f"{results.rate(name):,.0f}" for name in windows}
    return cells | {"gain": quiet.ratio(results, "`overlap=True`", "plain")}


if __name__ == "__main__":
    parser = quiet.arguments(__doc__)
    parser.add_argument("--only", default="", help="a part of the workloads' names")
    options = parser.parse_args()
    chosen = [name for name in WORKLOADS if options.only in name]
    quiet.print_rows((name, measure(*WORKLOADS[name], options)) for name in chosen)
