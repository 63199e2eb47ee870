"""Compiles ``loop.run`` together with a kernel, and caches the result on disk.

Numba's own cache looks only at the file of the outermost function, so it would go on using old code
after a kernel was edited. So each function is copied under a new name. That name holds a digest of
all the code and every constant that the loop can reach, and Numba names its cache files after it.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import hashlib
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numba
import numpy as np
from numba.extending import is_jitted

from envloom._data.layout import Layout, Space
from envloom._kernels import loop, numba_internals
from envloom._kernels.kernel import Kernel, leaves_of, row_dtype, row_item, row_shape
from envloom._util.errors import UsageError

# Numba has its own implementation of what it supports from these, so they are not followed.
_LIBRARIES = {"numpy", "numba", *sys.stdlib_module_names} - {"__main__"}
_CONSTANTS = (bool, int, float, complex, str, bytes, type(None), type(...), slice, np.generic)
_LARGEST_EMBEDDED = 10**6  # bytes; of a larger constant array, Numba compiles in only the address
_INTERNALS_SOURCE = Path(numba_internals.__file__).read_bytes()

_lock = threading.RLock()
_compiled: dict[str, Callable[..., None]] = {}  # by digest
_kept_alive: list[Any] = []  # the arrays whose addresses are in that code


def compile_loop(kernel: Kernel) -> Callable[..., None]:
    """Returns ``loop.run`` for this kernel. The result does not check its arguments' types."""
    if kernel.compiled is not None:
        return kernel.compiled
    if (kernel.step.__module__ or "").startswith("envloom."):
        return _compile_built_in(kernel)
    return _compile(kernel)


def compile_function(function: Callable[..., Any], *arguments: Any) -> Callable[..., Any]:
    """Compiles one of envloom's functions for arguments of exactly these types."""
    return _link_and_compile(function, None, tuple(map(numba.typeof, arguments)))


def _compile(kernel: Kernel) -> Callable[..., None]:
    with _lock, numba_internals.bool_fields():
        return _link_and_compile(loop.run, kernel, _signature(kernel))


_compile_built_in = functools.cache(_compile)  # their constants never change, unlike a user's


def _link_and_compile(
    function: Callable[..., Any], kernel: Kernel | None, signature: tuple[Any, ...]
) -> Callable[..., Any]:
    with _lock:
        linker = _Linker(None if kernel is None else _as_module(kernel))
        run = linker.link(function)
        linker.link(signature)
        digest = linker.finish()
        if linker.complete and digest in _compiled:
            return _compiled[digest]
        cached = linker.complete and not linker.by_address
        try:
            _compiled[digest] = numba_internals.entry_point(run.py_func, signature, cached)
        except Exception as error:
            name = function.__name__ if kernel is None else kernel.name
            message = f"Numba {numba.__version__} cannot compile {name}: {_cause(error)}"
            raise UsageError(message) from error
        _kept_alive.extend(linker.by_address)
        return _compiled[digest]


def _cause(error: Exception) -> str:
    """The part of Numba's message that is about the user's code, and not about the loop."""
    if isinstance(error, KeyError):  # all that Numba says of a record's unknown field
        return f"it uses the field {error}, which is not declared for that argument"
    lines = [line for line in str(error).splitlines() if not line.startswith("Failed in nopython")]
    own = "\n".join(lines).partition("\nDuring: Pass ")[0].strip()
    if f"exhaust iter at {loop.__file__}" in own:
        return f"step must fill obs and return (reward, terminated): {own.splitlines()[0]}"
    return own


def _as_module(kernel: Kernel) -> ModuleType:
    """The value of ``loop.kernel``. Numba takes a module's attributes as constants."""
    module = ModuleType("kernel")
    for prefix, space in (("OBS", kernel.observation_space), ("ACTION", kernel.action_space)):
        shape, dtype = row_shape(space), row_dtype(space)
        vars(module)[prefix] = dtype
        vars(module)[f"{prefix}_SHAPE"] = shape or (1,)
        vars(module)[f"{prefix}_ITEM"] = item = row_item(space)
        vars(module)[f"{prefix}_ITEM_BYTES"] = item.itemsize
    first_info = np.zeros(0, np.uint8)
    if kernel.info and not kernel.any_size:
        first_info = kernel.new_info().view(np.uint8)
    if kernel.any_size:
        kernel = dataclasses.replace(kernel, info={"first": 0.0})
    record: Any = kernel.new_record().dtype
    vars(module).update(
        ENV=record,
        SIZES=kernel.sizes(),
        sizes=loop.fixed_sizes,
        INFO_OFFSET=record.fields["info"][1] if kernel.info else 0,
        FIRST_INFO=first_info,
        refuse_nan=_dict_check(kernel.observation_space) if module.OBS.names else loop.refuse_nan,
        OPTIONS=kernel.options_record(None).dtype,
        reset=kernel.reset,
        step=kernel.step,
        action_at=loop.array_action if kernel.action_space.shape else loop.scalar_action,
        obs_at=loop.dict_obs if module.OBS.names else loop.array_obs,
    )
    if kernel.any_size:
        vars(module).update(
            sizes=loop.given_sizes, action_at=loop.sized_action, obs_at=loop.sized_obs
        )
    return module


def _dict_check(space: Space) -> Any:
    """The value of ``loop.kernel.refuse_nan`` for a Dict."""
    row, check = np.zeros(1, row_dtype(space)), loop.refuse_nothing
    for leaf, view in reversed([*zip(Layout(space, "obs").leaves, leaves_of(row), strict=True)]):
        if leaf.dtype.kind == "f":
            check = loop.leaf_check(leaf.name, view.ctypes.data - row.ctypes.data, view, check)
    return check


def _signature(kernel: Kernel) -> tuple[Any, ...]:
    def batch(space: Any) -> Any:
        item = numba.from_dtype(row_dtype(space))
        return numba.types.Array(item, 1 + len(row_shape(space)), "C", readonly=True)

    ints, octets = numba.int64[::1], numba.uint8[::1]
    actions, obs = batch(kernel.action_space), batch(kernel.observation_space)
    return ints, numba.int64, numba.int64, ints, actions, obs, octets, numba.float64[::1], octets


class _Linker:
    """Copies a function, and all that it refers to, into a form that Numba can compile.

    Each plain function becomes a compiled one, which is why a kernel's helpers need no decorator.
    Everything that is met on the way goes into one digest.

    Attributes:
        complete: The digest covers every value that was met, so it is safe as a cache key.
        by_address: Arrays whose addresses are compiled in. They must outlive the code, and that
            code cannot be cached on disk.
    """

    def __init__(self, kernel: ModuleType | None) -> None:
        self.complete = True
        self.by_address: list[Any] = []
        self._kernel = kernel
        self._digest = hashlib.sha256(_INTERNALS_SOURCE + np.__version__.encode())
        self._linked: dict[Any, Any] = {}

    def link(self, value: Any, names: tuple[str, ...] = ()) -> Any:
        """Returns what compiled code gets in place of ``value``.

        Args:
            names: The names in the function that refers to it. Of a module, only these are copied.
        """
        if is_jitted(value):
            value = value.py_func  # its machine code may hold constants that have changed since
        if isinstance(value, FunctionType):
            value = numba_internals.REPLACEMENTS.get(value, value)
        if isinstance(value, FunctionType) and not _of_library(value.__module__):
            return self._function(value)
        if isinstance(value, ModuleType) and not _of_library(value.__name__):
            return self._module(value, names)
        self._hash(value)
        return self._frozen(value)

    def finish(self) -> str:
        """Returns the digest, and puts it in each function's name."""
        digest = self._digest.hexdigest()[:24]
        for index, function in enumerate(self._linked.values()):
            function.py_func.__qualname__ = f"{function.py_func.__name__}_{index}_{digest}"
        return digest

    def _frozen(self, value: Any) -> Any:
        """Copies each array, so that a later write to it cannot reach the compiled code."""
        if isinstance(value, tuple):
            items = tuple(map(self._frozen, value))
            return type(value)(*items) if hasattr(value, "_fields") else items
        if isinstance(value, np.ndarray):
            value = np.array(value, order="C")
            if value.nbytes > _LARGEST_EMBEDDED:
                self.by_address.append(value)
        return value

    def _function(self, function: FunctionType) -> Any:
        if function in self._linked:
            self._hash(list(self._linked).index(function))
            return self._linked[function]
        code, scope = function.__code__, {"__name__": loop.__name__}
        cells = tuple(CellType() for _ in code.co_freevars)
        copy = FunctionType(
            code, scope, function.__name__, self._frozen(function.__defaults__), cells
        )
        is_users = not (function.__module__ or "").startswith("envloom.")
        self._linked[function] = numba_internals.inlined(copy, checked=is_users)
        self._hash((code, function.__defaults__, is_users))
        names = tuple(dict.fromkeys(_names_in(code)))
        outer = function.__globals__
        if outer is vars(loop):
            outer = {**outer, "kernel": self._kernel}
        for name in names:
            if name in outer:
                self._hash(name)
                scope[name] = self.link(outer[name], names)
        for cell, original in zip(cells, function.__closure__ or (), strict=True):
            cell.cell_contents = self.link(original.cell_contents, names)
        return self._linked[function]

    def _module(self, module: ModuleType, names: tuple[str, ...]) -> ModuleType:
        copy = ModuleType(module.__name__)
        for name in names:
            if name in vars(module):
                self._hash(name)
                others = tuple(other for other in names if other != name)  # or a cycle never ends
                setattr(copy, name, self.link(vars(module)[name], others))
        return copy

    def _hash(self, value: Any) -> None:
        """Adds a value to the digest."""
        text: Any = None
        if isinstance(value, CodeType):
            text = value.co_code, value.co_names, value.co_argcount, value.co_exceptiontable
            self._hash((value.co_consts, value.co_freevars))
        elif isinstance(value, tuple):
            text = len(value), getattr(value, "_fields", None)
            for item in value:
                self._hash(item)
        elif isinstance(value, np.ndarray | np.generic):
            text = value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest()
        elif isinstance(value, (*_CONSTANTS, np.dtype, np.ufunc, numba.types.Type)):
            text = value
        elif isinstance(value, enum.EnumType):
            text = [*value.__members__.items()]
        elif isinstance(value, ModuleType):
            text = value.__name__
        elif isinstance(value, type | BuiltinFunctionType) or _is_known_function(value):
            text = value.__module__, value.__name__, getattr(value, "_fields", None)
            plain = not isinstance(value, type) or issubclass(value, BaseException | tuple)
            self.complete &= plain or _of_library(value.__module__)
        else:
            self.complete = False
        self._digest.update(repr((type(value).__name__, text)).encode())


def _of_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def _is_known_function(value: Any) -> bool:
    """Whether it is a library's, or from ``numba_internals``, whose source is in the digest."""
    module = getattr(value, "__module__", None)
    named = callable(value) and hasattr(value, "__name__") and isinstance(module, str)
    return named and (module == numba_internals.__name__ or _of_library(module))


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
