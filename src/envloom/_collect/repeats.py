"""Notices that an evaluation's episodes repeat because the env ignores its seed."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Hashable, Sequence

from envloom._data.layout import OBJECT, Array

_CHANCE = 1e-4  # below which a pattern is not put down to luck
_LEAST_REPEATS = 3  # fewer happen easily in an env that has few outcomes


def fingerprint(columns: list[Array], row: int) -> int:
    """A number that is the same for equal observations."""
    return hash(tuple(c[row] if c.dtype == OBJECT else c[row].tobytes() for c in columns))


def episodes_repeat(
    turns: Sequence[int],
    starts: Sequence[Hashable],
    outcomes: Sequence[Hashable],
    drops_its_seed: Callable[[], bool],
) -> bool:
    """Whether an episode seems to depend on its turn, and not on its seed.

    Copies of an env that ignore their seeds all play the same first episode, then the same second
    one, and so on. That shows in where the episodes start, or with a fixed start in how they end.

    Args:
        turns: For each episode, how many its env had played before. No two share a seed.
        starts: The fingerprint of each one's first observation.
        outcomes: Each one's return and length.
        drops_its_seed: Asks the env. It decides where the episodes alone cannot.
    """
    episodes = list(zip(starts, outcomes, strict=True))
    if len(set(episodes)) == 1:  # as they also are in a deterministic env
        return len(episodes) > _LEAST_REPEATS and drops_its_seed()
    if len(set(outcomes)) == 1 or len(turns) - len(set(turns)) < _LEAST_REPEATS:
        return False
    marks = starts if len(set(starts)) > 1 else outcomes
    if len(set(zip(turns, marks, strict=True))) > len(set(turns)):
        return False
    return _chance_of_alike_turns(turns, marks) < _CHANCE or drops_its_seed()


def _chance_of_alike_turns(turns: Sequence[int], marks: Sequence[Hashable]) -> float:
    """How likely the episodes of every turn are to be alike, if each is drawn by itself."""
    shares = [count / len(marks) for count in collections.Counter(marks).values()]
    sizes = collections.Counter(collections.Counter(turns).values())
    return math.prod(sum(s**size for s in shares) ** count for size, count in sizes.items())
