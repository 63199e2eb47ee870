"""What the author of a compiled env declares, and the records that hold one env's values."""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from envloom._data.layout import Array, Space
from envloom._data.values import fit
from envloom._util.errors import BadValue, summary

NO_LIMIT = 2**62
# What the loop keeps in each record. The last two are named as in Gymnasium's TimeLimit.
_BOOKS = {"_return": 0.0, "_length": 0, "_elapsed_steps": 0, "_max_episode_steps": NO_LIMIT}


@dataclass(frozen=True, eq=False)
class Kernel:
    """The arguments of ``envloom.compiled.register``. Each value sets its field's type."""

    name: str
    reset: Callable[..., Any]
    step: Callable[..., Any]
    observation_space: Space
    action_space: Space
    state: Mapping[str, Any]
    params: Mapping[str, Any] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    max_episode_steps: int | None = None
    render: Callable[[Any], Array] | None = None
    render_fps: float = 30

    def blank(self) -> Array:
        """A new array of one record: an env that has not been reset."""
        limit = self.max_episode_steps or NO_LIMIT
        return _record({**_BOOKS, "_max_episode_steps": limit, **self.state, **self.params})

    def read_options(self, given: Mapping[str, Any] | None) -> Array:
        """A new array of one record: the declared options, with ``given`` in their place."""
        record = _record(self.options or {"_none": False})
        for name, value in (given or {}).items():
            if name not in self.options:
                raise ValueError(f"{self.name} has no option {name!r}, only {list(self.options)}")
            assign(record, name, value)
        return record


def assign(record: Array, name: str, value: Any) -> None:
    """Sets a field of an array of one record. Raises ``ValueError`` for a lossy cast."""
    column = record[name]
    try:
        column[0] = fit(value, column.shape[1:], column.dtype, name)
    except BadValue as error:
        raise ValueError(str(error)) from None


def _record(values: Mapping[str, Any]) -> Array:
    arrays = {name: np.asarray(value) for name, value in values.items()}
    form = np.dtype([(name, a.dtype, a.shape) for name, a in arrays.items()], align=True)
    record = np.zeros(1, form)  # with its padding, so that equal records have equal bytes
    for name, array in arrays.items():
        record[name][0] = array
    return record


def row_shape(space: Space) -> tuple[int, ...]:
    return tuple(int(n) for n in space.shape or ())


def row_bytes(space: Space) -> int:
    return math.prod(row_shape(space)) * np.dtype(space.dtype).itemsize


@functools.cache
def why_no_numba() -> str | None:
    """Imports Numba, and says what is wrong if it cannot compile."""
    try:
        numba = importlib.import_module("numba")
    except (ImportError, OSError) as error:  # a version that does not fit NumPy's, too
        return f"it needs the extra envloom[compiled] ({summary(error)})"
    return "NUMBA_DISABLE_JIT is set" if numba.config.DISABLE_JIT else None
