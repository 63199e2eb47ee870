"""Notices that an evaluation's episodes repeat because the env ignores its seed."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Hashable, Sequence

from envloom._data.layout import OBJECT, Array

_CHANCE = 1e-4  # a pattern that is less likely than this is not taken for luck
_LEAST_REPEATS = 3  # fewer repeats happen by chance in an env that has few outcomes


def fingerprint(columns: list[Array], row: int) -> int:
    """A hash of the observation in this row."""
    return hash(tuple(c[row] if c.dtype == OBJECT else c[row].tobytes() for c in columns))


def episodes_repeat(
    turns: Sequence[int],
    starts: Sequence[Hashable],
    outcomes: Sequence[Hashable],
    drops_its_seed: Callable[[], bool],
) -> bool:
    """Whether the episodes seem to depend on their turn, and not on their seeds.

    An episode's *turn* is the number of episodes that its env had played before it. Copies of an
    env that ignore their seeds all play the same first episode, then the same second one, and so
    on. That shows in the first observations or, if the env has a fixed start, in the outcomes.

    Args:
        turns: The turn of each episode. No two of the episodes may share a seed.
        starts: The fingerprint of each episode's first observation.
        outcomes: Each episode's return and length.
        drops_its_seed: Inspects the env's generator. It decides where the episodes alone cannot.
    """
    episodes = list(zip(starts, outcomes, strict=True))
    if len(set(episodes)) == 1:  # all alike, which is also true of a deterministic env
        return len(episodes) > _LEAST_REPEATS and drops_its_seed()
    if len(set(outcomes)) == 1 or len(turns) - len(set(turns)) < _LEAST_REPEATS:
        return False
    traits = starts if len(set(starts)) > 1 else outcomes
    if len(set(zip(turns, traits, strict=True))) > len(set(turns)):
        return False  # two episodes of one turn differ
    return _chance_of_alike_turns(turns, traits) < _CHANCE or drops_its_seed()


def _chance_of_alike_turns(turns: Sequence[int], traits: Sequence[Hashable]) -> float:
    """The probability that the episodes within every turn are alike, if they are independent."""
    shares = [count / len(traits) for count in collections.Counter(traits).values()]
    sizes = collections.Counter(collections.Counter(turns).values())
    return math.prod(sum(s**size for s in shares) ** count for size, count in sizes.items())
