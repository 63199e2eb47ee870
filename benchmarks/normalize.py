"""What `normalize=` adds to a step, when the loop reads the observations and the rewards."""

from __future__ import annotations

import contextlib
from typing import Any

import quiet

import envloom
from envloom._cli.bench.policies import action_batches
from envloom._cli.bench.timing import timed

WORKLOADS = {"HalfCheetah-v5 x16": ("HalfCheetah-v5", 16), "CartPole-v1 x64": ("CartPole-v1", 64)}
VARIANTS = {"raw": None, "normalised": envloom.Normalize()}


def loop(envs: envloom.VecEnv) -> Any:
    def step(actions: Any) -> object:
        step = envs.step(actions)
        return step.obs, step.reward, step.done

    envs.reset()
    actions = action_batches(envs.single_action_space, envs.num_envs)
    return contextlib.nullcontext(timed(step, actions, envs.num_envs))


def measure(env: str, num_envs: int, options: Any) -> dict[str, str]:
    with contextlib.ExitStack() as stack:
        loops = {
            name: loop(stack.enter_context(envloom.make_vec(env, num_envs, seed=0, normalize=how)))
            for name, how in VARIANTS.items()
        }
        results, note = quiet.compare(loops, options)
    raw, normalised = (1e6 * num_envs / results.rate(name) for name in VARIANTS)
    return {name: f"{results.rate(name):,.0f}" for name in VARIANTS} | {
        "µs added to a step": f"{normalised - raw:.0f}",
        "time, normalised / raw": quiet.ratio(results, "raw", "normalised"),
        "steady windows": note,
    }


if __name__ == "__main__":
    options = quiet.arguments(__doc__).parse_args()
    quiet.print_table({name: measure(*load, options) for name, load in WORKLOADS.items()})
