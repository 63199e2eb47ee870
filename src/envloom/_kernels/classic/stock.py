"""How a kernel's record and one of Gymnasium's envs are made to agree."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from envloom._kernels.kernel import Kernel

# NumPy computes in float32 if a float32 meets a Python number, and in float64 if it meets one of
# its own 64-bit scalars. So a parameter's type is part of the equations.
PYTHON_NUMBERS = (float, int, bool)
NUMPY_NUMBERS = (np.float64, np.int64)
_LARGEST = 1e30  # beyond it, Python's `**` and `math` may raise where compiled code goes on
_LARGEST_INT = 2**17  # so that a product of three is exact as a float too


class Unfit(Exception):
    """The kernel would not do what this env does."""


class Stock:
    """A kernel, and its tie to Gymnasium's class. ``core`` is always an env of that class.

    Attributes:
        entry_point: The class, as Gymnasium's registry spells it.
        coordinates: The fields that make up ``core.state``, in order.
        numbers: The attributes that are fields of the same name.
        helpers: The functions of the class's module that ``step`` calls.
        trials: For ``probe``: attributes to set after a reset, which lead to the rarer branches.
    """

    kernel: Kernel
    entry_point: str
    coordinates: tuple[str, ...]
    numbers: tuple[str, ...]
    helpers: tuple[str, ...] = ()
    trials: tuple[Mapping[str, Any], ...]
    state_dtypes: tuple[type, ...] = (np.float64,)

    def read(self, core: Any, env: Any) -> None:
        """Fills the record ``env`` from ``core``. Raises ``Unfit``."""
        for name in self.numbers:
            env[name] = number(getattr(core, name), name)
        state = getattr(core, "state", None)
        if state is None:
            return
        typed = type(state) is np.ndarray and state.dtype in self.state_dtypes
        values = state.tolist() if typed else state
        if type(values) not in (list, tuple) or len(values) != len(self.coordinates):
            raise Unfit(f"state must be {len(self.coordinates)} float64 values, got {state!r:.80}")
        for name, value in zip(self.coordinates, values, strict=True):
            # A NaN that the kernel itself made must not stop a set_attr that mends its cause.
            if not (isinstance(value, float) and value.hex() == env[name].hex()):
                env[name] = number(value, "state")

    def write(self, env: Any, core: Any) -> None:
        """Gives ``core`` the state of the record, in the types that its own code would leave."""
        core.state = np.array([env[name] for name in self.coordinates])


def number(value: Any, name: str, kinds: Iterable[type] = PYTHON_NUMBERS + NUMPY_NUMBERS) -> float:
    if type(value) not in kinds:
        raise Unfit(f"{name} must be a Python float, got the {type(value).__name__} {value!r:.80}")
    if not abs(value) <= (_LARGEST if isinstance(value, float) else _LARGEST_INT):
        raise Unfit(f"{name} is out of the kernel's range: {value!r:.80}")
    return float(value)


def equals(value: Any, text: str, name: str) -> bool:
    if not isinstance(value, str):
        raise Unfit(f"{name} must be a str, got {value!r:.80}")
    return value == text


def floats(names: Iterable[str]) -> dict[str, Any]:
    """Fields whose values come from Gymnasium's env."""
    return dict.fromkeys(names, 0.0)


def box(size: int) -> spaces.Box:
    """The shape and dtype of a space whose bounds are those of Gymnasium's env."""
    return spaces.Box(-np.inf, np.inf, (size,), np.float32)
