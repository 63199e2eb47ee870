"""The generators of NumPy, Python and torch that belong to the process, and to no env."""

from __future__ import annotations

import pickle
import random
import sys
from typing import Any

import numpy as np


class GlobalGenerators:
    """Their states when this was made. As a context, it puts them back if they have moved."""

    def __init__(self) -> None:
        self._torch: Any = sys.modules.get("torch")
        self._numpy, self._python = np.random.get_state(legacy=False), random.getstate()
        self._tensor = self._torch and self._torch.get_rng_state()

    def have_moved(self) -> bool:
        return (
            pickle.dumps(np.random.get_state(legacy=False)) != pickle.dumps(self._numpy)
            or random.getstate() != self._python
            or bool(self._torch and not self._torch.get_rng_state().equal(self._tensor))
        )

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        if self.have_moved():
            np.random.set_state(self._numpy)
            random.setstate(self._python)
            if self._torch:
                self._torch.set_rng_state(self._tensor)
