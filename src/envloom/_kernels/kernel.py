"""The declaration of a kernel, and the records in which its envs keep their state.

A *record* is one item of a NumPy structured array. It has a field for each entry of the kernel's
``state`` and ``params``. Python code passes it around as an array of length 1, which can be copied
and assigned as a whole.
"""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces

from envloom._data.layout import Array, Space
from envloom._data.values import fit
from envloom._util.errors import BadValue, summary

NO_LIMIT = 2**62
# The fields that the loop adds to every record. Checkpoints hold these names. The last two are as
# in Gymnasium's TimeLimit, so that `get_attr` and `set_attr` find them on a kernel's env too.
_COUNTERS = {"_return": 0.0, "_length": 0, "_elapsed_steps": 0, "_max_episode_steps": NO_LIMIT}


class Unsupported(Exception):
    """The kernel would not behave as this env does. The message says why."""


@dataclass(frozen=True, eq=False)
class Kernel:
    """One env's ``reset`` and ``step``, with the other arguments of ``compiled.register``."""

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
    # An example of each value of a step's info, which gives its type. The kernel's functions fill
    # them in as `env.info.<key>`.
    info: Mapping[str, Any] = field(default_factory=dict)
    reset_info: Mapping[str, Any] | None = None  # if a reset gives fewer keys, or other types
    # The loop reads `sizes` when it runs, so all kernels that differ only in those and in `info`
    # share one compiled loop. Both spaces must be vectors, and `env.info` is the info's first word.
    any_size: bool = False
    # The loop to use, if it must not be compiled anew with the globals' present values.
    compiled: Callable[..., None] | None = None

    def new_record(self) -> Array:
        """The record of an env that has not been reset."""
        limit = self.max_episode_steps or NO_LIMIT
        values = {**_COUNTERS, "_max_episode_steps": limit, **self.state, **self.params}
        return _record({**values, "info": self.new_info()[0]} if self.info else values)

    def new_info(self) -> Array:
        """The record of the info, as each reset finds it."""
        return _record(self.info)

    def info_dtype(self) -> np.dtype[Any]:
        return self.new_info().dtype

    def sizes(self) -> tuple[int, int, int, int]:
        """The bytes of a record and of its info, and the items of an action and an observation."""
        action, obs = (
            row_bytes(space) // row_item(space).itemsize
            for space in (self.action_space, self.observation_space)
        )
        return self.new_record().itemsize, self.info_dtype().itemsize, action, obs

    def options_record(self, given: Mapping[str, Any] | None) -> Array:
        """A record of reset options: those in ``given``, and the defaults for the others."""
        record = _record(self.options or {"_none": False})
        for name, value in (given or {}).items():
            if name not in self.options:
                raise ValueError(f"{self.name} has no option {name!r}, only {list(self.options)}")
            assign(record, name, value)
        return record


def assign(record: Array, name: str, value: Any) -> None:
    """Sets one field of a record. Raises ``ValueError`` for a lossy cast."""
    column = record[name]
    try:
        column[0] = fit(value, column.shape[1:], column.dtype, name)
    except BadValue as error:
        raise ValueError(str(error)) from None


def _record(values: Mapping[str, Any]) -> Array:
    arrays = {name: np.asarray(value) for name, value in values.items()}
    dtype = np.dtype([(name, a.dtype, a.shape) for name, a in arrays.items()], align=True)
    record = np.zeros(1, dtype)  # zeroes the padding too, so equal records have equal bytes
    for name, array in arrays.items():
        record[name][0] = array
    return record


def row_shape(space: Space) -> tuple[int, ...]:
    return tuple(map(int, space.shape or ()))


def row_dtype(space: Space) -> np.dtype[Any]:
    """For a Dict, a structured dtype with a field for each key."""
    if isinstance(space, spaces.Dict):
        fields = [(key, row_dtype(part), row_shape(part)) for key, part in space.items()]
        return np.dtype(fields, align=True)
    return np.dtype(np.dtype(space.dtype).name)


def leaves_of(block: Array) -> list[Array]:
    """A view of each leaf in an array of ``row_dtype``, in the order of ``Layout``."""
    names = block.dtype.names
    return [block] if names is None else [x for name in names for x in leaves_of(block[name])]


def row_item(space: Space) -> np.dtype[Any]:
    """The loop copies and clears a Dict's row as bytes, and any other as its own numbers."""
    dtype = row_dtype(space)
    return np.dtype(np.uint8) if dtype.names else dtype


def row_bytes(space: Space) -> int:
    return math.prod(row_shape(space)) * row_dtype(space).itemsize


@functools.cache
def why_no_numba() -> str | None:
    """Imports Numba. Returns the reason why kernels cannot be compiled, or ``None`` if they can."""
    try:
        numba = importlib.import_module("numba")
    except (ImportError, OSError) as error:  # missing, or made for another NumPy
        return f"it needs the extra envloom[compiled] ({summary(error)})"
    if numba.config.DISABLE_JIT:
        return "NUMBA_DISABLE_JIT is set"
    try:
        importlib.import_module("envloom._kernels.numba_internals")
    except Exception as error:
        return f"envloom does not work with Numba {numba.__version__} ({summary(error)})"
    return None
