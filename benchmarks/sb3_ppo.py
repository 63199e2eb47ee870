"""Stable-Baselines3's PPO end to end, learning included, on `to_sb3` and on SB3's own classes."""

from __future__ import annotations

import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
import quiet

import envloom
from envloom._cli.bench.timing import Window

# PPO's defaults, but for the size of a rollout and of a minibatch. The defaults of those two suit
# one env: with 16, a round would take a minute and be almost all gradient steps.
ROLLOUT, MINIBATCH = 2048, 512
WORKLOADS = [("CartPole-v1", 16), ("HalfCheetah-v5", 16)]


def sb3_envs(name: str, count: int, parallel: bool) -> Any:
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import SubprocVecEnv

    factory = functools.partial(gymnasium.make, name)
    if not parallel:
        return make_vec_env(factory, count)
    # Forked, or each process would import torch for itself.
    arguments = {"start_method": "fork"}
    return make_vec_env(factory, count, vec_env_cls=SubprocVecEnv, vec_env_kwargs=arguments)


def time_calls(owner: Any, method: str) -> list[float]:
    """From now on, each call of the method adds its seconds to this list."""
    call, seconds = getattr(owner, method), []

    def timed(*arguments: Any) -> Any:
        start = time.perf_counter()
        result = call(*arguments)
        seconds.append(time.perf_counter() - start)
        return result

    setattr(owner, method, timed)
    return seconds


@contextlib.contextmanager
def training(make: Callable[[], Any], parts: dict[str, list[float]]) -> Iterator[Window]:
    """A window is one rollout and its update. ``parts`` gets the seconds that each window spent."""
    from stable_baselines3 import PPO

    with contextlib.closing(make()) as envs:
        steps = ROLLOUT // envs.num_envs
        model = PPO("MlpPolicy", envs, n_steps=steps, batch_size=MINIBATCH, seed=0, device="cpu")
        stepping, parts["the update"] = time_calls(envs, "step"), time_calls(model, "train")
        parts["the envs"] = []

        def window(seconds: float) -> float:
            start = time.perf_counter()
            model.learn(ROLLOUT, reset_num_timesteps=False)
            parts["the envs"].append(sum(stepping[-steps:]))
            return ROLLOUT / (time.perf_counter() - start)

        yield window


def measure(name: str, count: int, options: Any) -> dict[str, str]:
    makers = {
        "envloom": lambda: envloom.adapters.to_sb3(envloom.make_vec(name, count)),
        "SB3 `SubprocVecEnv`": lambda: sb3_envs(name, count, parallel=True),
        "SB3 `DummyVecEnv`": lambda: sb3_envs(name, count, parallel=False),
    }
    parts: dict[str, dict[str, list[float]]] = {who: {} for who in makers}
    loops = {who: training(makers[who], parts[who]) for who in reversed(makers)}
    results, note = quiet.compare(loops, options)
    cells = {who: f"{results.rate(who):,.0f}" for who in makers}
    cells |= {f"envloom / {who}": quiet.ratio(results, "envloom", who) for who in list(makers)[1:]}
    for part in ("the envs", "the update"):
        both = (statistics.median(parts[who][part]) for who in ("envloom", "SB3 `DummyVecEnv`"))
        cells[f"ms in {part}: envloom, `DummyVecEnv`"] = ", ".join(f"{x * 1e3:.0f}" for x in both)
    return cells | {"steady windows": note}


if __name__ == "__main__":
    parser = quiet.arguments(__doc__)
    parser.add_argument("--only", default="", help="part of an env's name")
    parser.set_defaults(patience=10)
    options = parser.parse_args()
    chosen = [(name, count) for name, count in WORKLOADS if options.only in name]
    quiet.print_table({f"PPO, {n} x{count}": measure(n, count, options) for n, count in chosen})
