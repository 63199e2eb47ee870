"""The levels that follow from a seed."""

from __future__ import annotations

import numpy as np

_WORDS = 2**32


class LevelStream:
    """Draws what the engine draws with the same ``rand_seed``.

    So the level that the engine begins by itself is the one wanted, and need not be built twice.
    Only speed depends on that: the engine's own generator is never taken on trust.
    """

    def __init__(self, levels: range, seed: int, drawn: int = 0) -> None:
        if seed >= _WORDS:
            seed = int(np.random.SeedSequence(seed).generate_state(1)[0])
        self.seed, self.drawn, self._levels = seed, drawn, levels
        self._twister = np.random.RandomState(_word(np.random.RandomState(seed)))
        self._twister.randint(_WORDS, size=drawn, dtype=np.uint32)

    @property
    def rand_seed(self) -> int:
        """``seed`` as the signed int that the engine takes."""
        return self.seed if self.seed < _WORDS // 2 else self.seed - _WORDS

    def draw(self) -> int:
        self.drawn += 1
        return self._levels[_word(self._twister) % len(self._levels)]


def _word(twister: np.random.RandomState) -> int:
    return int(twister.randint(_WORDS, dtype=np.uint32))
