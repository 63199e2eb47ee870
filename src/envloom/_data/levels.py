"""Which level each episode plays."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from envloom._data.seeds import for_levels
from envloom._util.errors import UsageError

_LIMIT = 2**63  # step.level is int64


def checked_levels(levels: Any) -> Sequence[int] | None:
    """``levels`` as a range, which may be huge, or as a tuple of ints."""
    if levels is None:
        return None
    if hasattr(levels, "tolist"):
        levels = levels.tolist()
    if not isinstance(levels, Iterable) or isinstance(levels, str | bytes):
        raise UsageError(f"levels must be a range or a list, such as range(200), got {levels!r}")
    known: Sequence[Any] = levels if isinstance(levels, range) else tuple(levels)
    if not known:
        raise UsageError(f"levels is empty: got {levels!r}")
    for level in (known[0], known[-1]) if isinstance(known, range) else known:
        whole = isinstance(level, numbers.Integral) and not isinstance(level, bool)
        if not whole or not 0 <= level < _LIMIT - 1:
            raise UsageError(f"a level must be an int of 0 or more that fits int64, got {level!r}")
    return known if isinstance(known, range) else tuple(map(int, known))


class LevelDraws:
    """Draws one env's levels: uniformly, with replacement, and from that env's seed alone."""

    def __init__(self, levels: Sequence[int]) -> None:
        self._levels = levels
        self.generator: np.random.Generator | None = None
        self.pinned: int | None = None  # the next episode's level, in place of a draw

    def draw(self, seed: int | None) -> int:
        """The next level. A seed starts the draws over."""
        if seed is not None or self.generator is None:
            self.generator = np.random.default_rng(for_levels(seed))
        if self.pinned is not None:
            level, self.pinned = self.pinned, None
            return level
        return self._levels[int(self.generator.integers(len(self._levels)))]
