"""The private attributes of Gymnasium's classes that hold part of an env's state.

Gymnasium has no public way to reach these. Its ``np_random`` makes a generator when it is read, and
forgets the seed when it is set. Every read goes through ``private``, and an env is always read
before it is written. So a release that renames an attribute gets no kernel, and no wrong results.
"""

from __future__ import annotations

from typing import Any

import gymnasium
import numpy as np

from envloom._kernels.kernel import NO_LIMIT, Unsupported

_GENERATOR = ("_np_random", "_np_random_seed")
TIME_LIMIT = ("_elapsed_steps", "_max_episode_steps")  # a record has fields of the same names


def private(layer: Any, name: str) -> Any:
    try:
        return getattr(layer, name)
    except AttributeError:
        owner = f"{type(layer).__name__} in Gymnasium {gymnasium.__version__}"
        raise Unsupported(f"{owner} has no attribute {name}") from None


def get_generator(env: Any) -> tuple[Any, int | None]:
    """An unwrapped env's generator and its seed. Both are ``None`` until it has made one."""
    return private(env, _GENERATOR[0]), private(env, _GENERATOR[1])


def set_generator(env: Any, generator: np.random.Generator | None, seed: int | None) -> None:
    setattr(env, _GENERATOR[0], generator)
    setattr(env, _GENERATOR[1], seed)


def get_time_limit(wrapper: Any) -> tuple[int, int]:
    """The elapsed steps and the limit of a ``TimeLimit``, as ints that fit a record."""
    elapsed, limit = (private(wrapper, name) for name in TIME_LIMIT)
    counts = 0 if elapsed is None else elapsed, limit  # it is None before the first reset
    for name, count in zip(TIME_LIMIT, counts, strict=True):
        if not isinstance(count, int | np.integer) or count < -NO_LIMIT:
            raise Unsupported(f"{name} must be an int, got {count!r:.80}")
    return min(int(counts[0]), NO_LIMIT), min(int(limit), NO_LIMIT)


def set_elapsed_steps(wrapper: Any, count: int) -> None:
    setattr(wrapper, TIME_LIMIT[0], count)
