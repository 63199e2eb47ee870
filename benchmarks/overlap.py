"""`rollout(..., overlap=True)` beside a plain rollout, with a policy that waits as on a GPU."""

import contextlib
import itertools
import time

import quiet

import envloom
from envloom._bench.contenders import action_batches, timed

STEPS = 64  # of one rollout
WORKLOADS = {
    "HalfCheetah-v5 x16": ("HalfCheetah-v5", 16),
    "HalfCheetah-v5 x64": ("HalfCheetah-v5", 64),
    "LunarLander-v3 x64": ("LunarLander-v3", 64),
    "atari/Pong x16": ("atari/Pong", 16),
    "procgen/starpilot x64": ("procgen/starpilot", 64),
}


def sleep_for(seconds):
    """What to ask of `time.sleep`, which overshoots, so that it takes this long."""
    overshoot = 1 / timed(time.sleep, [seconds], 1)(0.2) - seconds
    return max(seconds - overshoot, 0)


def measure(env, num_envs, options):
    with envloom.make_vec(env, num_envs, seed=0) as envs:
        envs.reset()
        batches = action_batches(envs.single_action_space, num_envs)
        step_seconds = min(1 / timed(envs.step, batches, 1)(0.3) for _ in range(5))
        wait, actions = sleep_for(step_seconds / 2), itertools.cycle(batches)

        def policy(step):  # it takes as long for half of the envs as for all
            rows = len(step.obs)
            time.sleep(wait)
            return next(actions)[:rows]

        def collect(overlap):
            envloom.rollout(envs, policy, STEPS, overlap=overlap)

        windows = {
            name: contextlib.nullcontext(timed(collect, [overlap], STEPS * num_envs))
            for name, overlap in (("plain", False), ("`overlap=True`", True))
        }
        results, _ = quiet.quiet_race(windows, options)
    cells = {"a step of the batch, µs": f"{step_seconds * 1e6:,.0f}"}
    cells |= {f"{name}, env steps per second": f"{results.rate(name):,.0f}" for name in windows}
    return cells | {"gain": quiet.ratio(results, "`overlap=True`", "plain")}


if __name__ == "__main__":
    parser = quiet.arguments(__doc__)
    parser.add_argument("--only", default="", help="a part of the workloads' names")
    options = parser.parse_args()
    chosen = [name for name in WORKLOADS if options.only in name]
    quiet.print_rows((name, measure(*WORKLOADS[name], options)) for name in chosen)
