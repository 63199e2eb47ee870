"""Low-level operations that exist only in compiled code.

These are only declarations, so that code which uses them can be imported without Numba.
``numba_internals`` has the machine code for each.
"""

from __future__ import annotations

from typing import Any, NoReturn

from envloom._data.layout import Array


def _compiled_only() -> NoReturn:
    raise RuntimeError("this function exists only in compiled code")


def array_at(address: int, shape: Any, dtype: Any) -> Any:
    """A C-contiguous array over memory that something else keeps alive."""
    _compiled_only()


def read_only(array: Array) -> Any:
    """The same array, of a type that the compiler lets nobody write to."""
    _compiled_only()


def generator_at(address: int) -> Any:
    """A ``np.random.Generator`` that draws from the ``bitgen_t`` at this address."""
    _compiled_only()


def next_uint32(bit_generator: Any) -> Any:
    """One raw draw. A generator's ``integers`` takes seconds to compile, and allocates."""
    _compiled_only()


def call_python(address: int) -> None:
    """Calls the Python object with this ``id``, with no arguments. Its exception passes through."""
    _compiled_only()


def call_c(function: int, argument: int) -> Any:
    """Calls the C function at this address, which takes an int64 and returns one."""
    _compiled_only()


def load(cells: Array, index: int) -> Any:
    """An atomic read of an int64."""
    _compiled_only()


def swap(cells: Array, index: int, value: int) -> Any:
    """An atomic write of an int64, which returns the old value."""
    _compiled_only()


def add(cells: Array, index: int, value: int) -> Any:
    """An atomic addition to an int64, which returns the old value."""
    _compiled_only()


def yield_core() -> Any:
    """Offers the core to other threads."""
    _compiled_only()


def clock() -> Any:
    """A monotonic time in nanoseconds."""
    _compiled_only()


def fma(a: float, b: float, c: float) -> float:
    """``a * b + c``, rounded only once."""
    _compiled_only()
