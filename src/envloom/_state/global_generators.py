"""Watches the global generators of NumPy, Python and torch.

They belong to the process, so an env that draws from one cannot be saved by itself. This module
notices such draws, undoes those of an extra instance, and derives seeds for unseeded workers.
"""

from __future__ import annotations

import hashlib
import os
import pickle
import random
import sys
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

ADVICE = "pass isolate_random=True to make_vec, or have it use self.np_random"

_uses: Counter[bytes] = Counter()  # how many batches each state of a generator has seeded


class GlobalGenerators:
    """The generators' states when this was made. A ``with`` block puts them back at its end."""

    def __init__(self) -> None:
        self._torch: Any = sys.modules.get("torch")
        self._numpy, self._python = np.random.get_state(legacy=False), random.getstate()
        self._tensor: Any = self._torch and self._torch.get_rng_state()
        self._keys: list[bytes] = []  # hashes of the states, once `entropy` has used them

    def moved(self) -> list[str]:
        """The names of the generators that have been drawn from or seeded since."""
        checks = {
            "np.random": pickle.dumps(np.random.get_state(legacy=False))
            != pickle.dumps(self._numpy),
            "random": random.getstate() != self._python,
            "torch": bool(self._torch and not self._torch.get_rng_state().equal(self._tensor)),
        }
        return [name for name, moved in checks.items() if moved]

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        if self.moved():
            np.random.set_state(self._numpy)
            random.setstate(self._python)
            if self._torch:
                self._torch.set_rng_state(self._tensor)

    def entropy(self) -> list[int]:
        """A number from each state, for envs that were given no seed. It draws nothing.

        So a script that seeds a generator gets the same envs at every run. A second batch from
        the same states gets other numbers, or it would repeat the first one's episodes.
        """
        tensor = self._tensor.numpy().tobytes() if self._torch else os.urandom(16)
        states = [pickle.dumps(self._numpy), pickle.dumps(self._python), tensor]
        self._keys = [hashlib.sha256(state).digest()[:16] for state in states]
        numbers = [int.from_bytes(key) + _uses[key] for key in self._keys]
        _uses.update(self._keys)
        return numbers

    def advance(self, names: Iterable[str]) -> None:
        """Draws once from each named generator. Call it after ``entropy``.

        The names are those that the envs' constructors drew from in the workers. In this process,
        such draws would have moved the generator, so it is moved here too. The next batch then
        differs for that reason, and seeding the generator again gives this batch again.
        """
        draws: dict[str, Any] = {
            "np.random": np.random.random,
            "random": random.random,
            "torch": lambda: self._torch and self._torch.rand(1, device="cpu"),
        }
        for key, (name, draw) in zip(self._keys, draws.items(), strict=True):
            if name in names:
                draw()
                del _uses[key]
