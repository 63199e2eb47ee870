"""The private attributes of Gymnasium's envs that hold part of their state.

Gymnasium has no public way to reach these. Its ``np_random`` makes a generator when it is read, and
forgets the seed when it is set. Every read goes through ``private``, and an env is always read
before it is written. So a release that renames an attribute gets no kernel, and no wrong results.
"""

from __future__ import annotations

from typing import Any

import gymnasium
import numpy as np

from envloom._envs.layers import get_time_limit
from envloom._kernels.kernel import NO_LIMIT, Unsupported
from envloom._util.old_versions import GYMNASIUM_0


def private(env: Any, name: str) -> Any:
    """Reads an attribute. If it is missing, raises ``Unsupported`` with Gymnasium's version."""
    try:
        return getattr(env, name)
    except AttributeError:
        owner = f"{type(env).__name__} in Gymnasium {gymnasium.__version__}"
        raise Unsupported(f"{owner} has no attribute {name}") from None


def get_generator(env: Any) -> tuple[Any, int | None]:
    """An unwrapped env's generator and its seed. Both are ``None`` until it has made one."""
    seed = None if GYMNASIUM_0 else private(env, "_np_random_seed")  # that release keeps no seed
    return private(env, "_np_random"), seed


def set_generator(env: Any, generator: np.random.Generator | None, seed: int | None) -> None:
    env._np_random = generator  # noqa: SLF001 (see get_generator)
    if not GYMNASIUM_0:
        env._np_random_seed = seed  # noqa: SLF001


def time_limit_of(wrapper: Any) -> list[int]:
    """The elapsed steps and the limit of a ``TimeLimit``, as ints that fit a record."""
    elapsed, limit = get_time_limit(wrapper)
    counts = 0 if elapsed is None else elapsed, limit  # elapsed is None before the first reset
    if not all(isinstance(count, int | np.integer) and count >= -NO_LIMIT for count in counts):
        names = f"_elapsed_steps and _max_episode_steps of Gymnasium {gymnasium.__version__}"
        raise Unsupported(f"{names} must be ints, got {elapsed!r:.80} and {limit!r:.80}")
    return [min(int(count), NO_LIMIT) for count in counts]


def require_generator(generator: Any) -> None:
    """Raises ``Unsupported`` unless compiled code can draw from it, or there is none yet."""
    if generator is not None and type(generator) is not np.random.Generator:
        raise Unsupported(f"np_random must be a numpy Generator, got {generator!r:.80}")
