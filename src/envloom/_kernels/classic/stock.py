"""The base class of the built-in kernels, which copies state to and from Gymnasium's envs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from envloom._kernels.kernel import Kernel, Unsupported

# NumPy computes in float32 if a float32 meets a Python number, and in float64 if it meets one of
# its own 64-bit scalars. So a parameter's type is part of the equations.
PYTHON_NUMBERS = (float, int, bool)
_LARGEST = 1e30  # beyond it, Python's `**` and `math` may raise where compiled code goes on
_LARGEST_INT = 2**17  # so that a product of three is exact as a float too


class Stock:
    """A kernel that stands in for one of Gymnasium's env classes.

    In the methods, ``env`` is an unwrapped env of that class, and ``record`` is a scalar record.

    Attributes:
        entry_point: The class, as Gymnasium's registry spells it.
        coordinates: The fields that make up ``env.state``, in order.
        numbers: The env's attributes that are copied to fields of the same name.
        helpers: The functions of the class's module that its ``step`` calls. ``probe`` checks that
            nobody has patched them.
        trials: Attributes that ``probe`` sets after a reset, so as to reach the rarer branches.
        state_dtypes: The dtypes that ``env.state`` may have.
    """

    kernel: Kernel
    entry_point: str
    coordinates: tuple[str, ...]
    numbers: tuple[str, ...]
    helpers: tuple[str, ...] = ()
    trials: tuple[Mapping[str, Any], ...]
    state_dtypes: tuple[type, ...] = (np.float64,)

    def read(self, env: Any, record: Any) -> None:
        """Copies the env's state and parameters to the record. Raises ``Unsupported``."""
        for name in self.numbers:
            record[name] = number(getattr(env, name), name)
        state = getattr(env, "state", None)
        if state is None:
            return
        typed = type(state) is np.ndarray and state.dtype in self.state_dtypes
        values = state.tolist() if typed else state
        if type(values) not in (list, tuple) or len(values) != len(self.coordinates):
            raise Unsupported(
                f"state must be {len(self.coordinates)} float64 values, got {state!r:.80}"
            )
        for name, value in zip(self.coordinates, values, strict=True):
            # A NaN that the kernel itself made must not block the set_attr that mends its cause.
            if not (isinstance(value, float) and value.hex() == record[name].hex()):
                record[name] = number(value, "state")

    def write(self, record: Any, env: Any) -> None:
        """Copies the record's state to the env, in the types that the env's own code leaves."""
        env.state = np.array([record[name] for name in self.coordinates])


def number(value: Any, name: str, numpy_too: bool = True) -> float:
    """Returns a parameter as a float, if the kernel computes with it exactly as Python does."""
    if type(value) not in PYTHON_NUMBERS and not (numpy_too and is_numpy(value)):
        raise Unsupported(
            f"{name} must be a Python float, got the {type(value).__name__} {value!r:.80}"
        )
    if not abs(value) <= (_LARGEST if isinstance(value, float) else _LARGEST_INT):
        raise Unsupported(f"{name} is out of the kernel's range: {value!r:.80}")
    return float(value)


def is_numpy(value: Any) -> bool:
    """Whether a parameter is a NumPy scalar, which widens a float32 that it meets."""
    return type(value) in (np.float64, np.int64)


def equals(value: Any, text: str, name: str) -> bool:
    """Whether a parameter, which must be a string, is this one."""
    if not isinstance(value, str):
        raise Unsupported(f"{name} must be a str, got {value!r:.80}")
    return value == text


def floats(names: Iterable[str]) -> dict[str, Any]:
    """Declares float fields. Their values will come from Gymnasium's env."""
    return dict.fromkeys(names, 0.0)


def box(size: int) -> spaces.Box:
    """Declares a space's shape and dtype. The batch takes the bounds from Gymnasium's env."""
    return spaces.Box(-np.inf, np.inf, (size,), np.float32)
