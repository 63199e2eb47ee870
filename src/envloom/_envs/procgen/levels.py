"""Draws the sequence of Procgen levels that follows from a seed."""

from __future__ import annotations

import random
from typing import Any

import numpy as np

_SEEDS = 2**32  # the engine's seed has 32 bits


class LevelStream:
    """Draws what the engine draws with the same ``rand_seed``.

    So the level that the engine begins by itself is the one wanted, and need not be built twice.
    Only speed depends on that, since ``Game.begin`` checks which level the engine has begun.
    """

    def __init__(self, levels: range, seed: int, drawn: int = 0) -> None:
        if seed >= _SEEDS:
            seed = int(np.random.SeedSequence(seed).generate_state(1)[0])
        self.seed, self.drawn, self._levels = seed, drawn, levels
        self._twister = _twister(_twister(seed).getrandbits(32))
        self._twister.getrandbits(32 * drawn)

    @property
    def rand_seed(self) -> int:
        """``seed`` as the signed int that the engine takes."""
        return self.seed if self.seed < _SEEDS // 2 else self.seed - _SEEDS

    def draw(self) -> int:
        self.drawn += 1
        return self._levels[self._twister.getrandbits(32) % len(self._levels)]


def _twister(seed: int) -> random.Random:
    """Equals C++'s ``mt19937(seed)``. NumPy seeds in the same way, but Python draws faster."""
    state: Any = np.random.RandomState(seed).get_state()
    twister = random.Random(0)
    twister.setstate((3, (*state[1].tolist(), state[2]), None))
    return twister
