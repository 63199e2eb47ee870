"""What the loop needs of the processor. These are names only: ``native`` has the code."""

from __future__ import annotations

from typing import Any

from envloom._data.layout import Array


def _compiled_only() -> Any:
    raise RuntimeError("this function exists only in compiled code")


def array_at(address: int, shape: Any, dtype: Any) -> Any:
    """A C-contiguous array over memory that something else keeps alive."""
    return _compiled_only()


def read_only(array: Array) -> Any:
    """The same array, of a type that the compiler lets nobody write to."""
    return _compiled_only()


def generator_at(address: int) -> Any:
    """A ``np.random.Generator`` that draws from the ``bitgen_t`` at this address."""
    return _compiled_only()


def load(cells: Array, index: int) -> Any:
    """An atomic read of an int64."""
    return _compiled_only()


def swap(cells: Array, index: int, value: int) -> Any:
    """An atomic write of an int64, which returns the old value."""
    return _compiled_only()


def add(cells: Array, index: int, value: int) -> Any:
    """An atomic addition to an int64, which returns the old value."""
    return _compiled_only()


def pause() -> Any:
    """Offers the core to other threads."""
    return _compiled_only()


def clock() -> Any:
    """A monotonic time in nanoseconds."""
    return _compiled_only()
