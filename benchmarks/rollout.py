"""What `rollout` adds to stepping alone, with a policy that costs nothing."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import quiet

import envloom
from envloom._cli.bench.policies import action_batches
from envloom._cli.bench.timing import timed

STEPS = 128  # of one rollout
KEPT = ("action", "reward", "terminated", "done")
WORKLOADS = {
    "CartPole-v1 x64, in workers": ("CartPole-v1", 64, {"backend": "process", "kernels": False}),
    "CartPole-v1 x64, compiled": ("CartPole-v1", 64, {"backend": "compiled"}),
    "HalfCheetah-v5 x16": ("HalfCheetah-v5", 16, {"kernels": False}),
    "atari/Pong x8": ("atari/Pong", 8, {}),
    "procgen/starpilot x32": ("procgen/starpilot", 32, {}),
}


def loops(envs: envloom.VecEnv) -> dict[str, Callable[[Any], object]]:
    """Loops of `STEPS` steps, whose policy reads `obs` and returns actions drawn beforehand."""
    actions = itertools.cycle(action_batches(envs.single_action_space, envs.num_envs))

    def policy(step: envloom.Step) -> Any:
        return (step.obs, next(actions))[1]

    def alone(_: Any) -> None:
        step = envs.observe()
        for _ in range(STEPS):
            step = envs.step(policy(step))
            step.reward, step.done  # noqa: B018 (reading a field makes it)

    def rollout(_: Any) -> object:
        data = envloom.rollout(envs, policy, STEPS)
        bootstrap = data.final_obs_at(data.truncated), data.last.obs
        return data.obs, data.action, data.reward, data.terminated, data.done, data.mask, bootstrap

    def by_hand(_: Any) -> None:
        step = envs.observe()
        fields = {name: getattr(step, name) for name in ("obs", *KEPT)}
        kept = {name: np.empty((STEPS, *x.shape), x.dtype) for name, x in fields.items()}
        for t in range(STEPS):
            kept["obs"][t] = step.obs
            step = envs.step(policy(step))
            for name in KEPT:
                kept[name][t] = getattr(step, name)

    return {"stepping alone": alone, "`rollout`": rollout, "a loop that fills arrays": by_hand}


def measure(env: str, num_envs: int, arguments: dict[str, Any], options: Any) -> dict[str, str]:
    with envloom.make_vec(env, num_envs, seed=0, **arguments) as envs:
        envs.reset()
        windows = {
            name: contextlib.nullcontext(timed(run, [None], STEPS * num_envs))
            for name, run in loops(envs).items()
        }
        results, note = quiet.compare(windows, options)
    cells = {name: f"{results.rate(name):,.0f}" for name in windows}
    cells["time, `rollout` / alone"] = quiet.ratio(results, "stepping alone", "`rollout`")
    cells["time, `rollout` / the loop"] = quiet.ratio(results, list(windows)[-1], "`rollout`")
    return cells | {"steady windows": note}


if __name__ == "__main__":
    parser = quiet.arguments(__doc__)
    parser.add_argument("--only", default="", help="a part of the workloads' names")
    parser.set_defaults(rounds=15, patience=3)
    options = parser.parse_args()
    chosen = {name: load for name, load in WORKLOADS.items() if options.only in name}
    quiet.print_table({name: measure(*load, options) for name, load in chosen.items()})
