"""Compiles the loop around a kernel, and keeps the result on disk.

Numba's own cache looks only at the file of the outermost function, so it would go on using a
kernel after an edit. Here each function is copied under a name that holds a digest of all the code
and every constant that the loop can reach.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import hashlib
import math
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numba
import numpy as np
from numba.core.compiler import Compiler
from numba.core.errors import NumbaError
from numba.extending import is_jitted

from envloom._kernels import loop, native
from envloom._kernels.kernel import Kernel, row_bytes, row_shape
from envloom._kernels.stores import ExactStores
from envloom._util.errors import UsageError

_LIBRARIES = {"numpy", "numba", *sys.stdlib_module_names} - {"__main__"}  # Numba knows these
_CONSTANTS = (bool, int, float, complex, str, bytes, type(None), type(...), slice, np.generic)
_EMBEDDED = 10**6  # bytes of a constant array, above which Numba compiles in only its address
_NATIVE = Path(native.__file__).read_bytes()

_njit: Any = numba.njit  # its stubs lack the options used here
_lock = threading.Lock()
_compiled: dict[str, Callable[..., None]] = {}
_in_use: list[Any] = []  # the arrays whose addresses are in that code


def compile_loop(kernel: Kernel) -> Callable[..., None]:
    """``loop.run`` for this kernel. It does not check its arguments' types, which takes 1 us."""
    with _lock:
        linker = _Linker(_names(kernel))
        run = linker.link(loop.run)
        digest = linker.seal()
        if linker.known and digest in _compiled:
            return _compiled[digest]
        try:
            entry: Callable[..., None] = _compile(
                run, _signature(kernel), linker.known and not linker.by_address
            )
        except Exception as error:
            raise UsageError(f"Numba cannot compile {kernel.name}: {_cause(error)}") from error
        _compiled[digest] = entry
        _in_use.extend(linker.by_address)
        return entry


def _compile(run: Any, signature: tuple[Any, ...], cached: bool) -> Any:
    jit = functools.partial(_njit, nogil=True, no_cfunc_wrapper=True, error_model="numpy")
    for _ in range(2 * cached):
        try:
            return jit(cache=True)(run.py_func).compile(signature)
        except NumbaError:
            raise
        except Exception:  # a file in the cache may be damaged, or no folder may take files
            with contextlib.suppress(Exception):
                jit(cache=True)(run.py_func).recompile()  # empties that entry
    return jit()(run.py_func).compile(signature)


def _cause(error: Exception) -> str:
    """Numba's message, up to where it turns to the loop around the user's code."""
    if isinstance(error, KeyError):  # all that Numba says of a record's unknown field
        return f"it uses the field {error}, which is not declared for that argument"
    lines = [line for line in str(error).splitlines() if not line.startswith("Failed in nopython")]
    own = "\n".join(lines).partition("\nDuring: Pass ")[0].strip()
    if f"exhaust iter at {loop.__file__}" in own:
        return f"step must fill obs and return (reward, terminated): {own.splitlines()[0]}"
    return own


def _names(kernel: Kernel) -> ModuleType:
    """What the loop calls ``kernel``."""
    module = ModuleType("kernel")
    for prefix, space in (("OBS", kernel.observation_space), ("ACTION", kernel.action_space)):
        shape = row_shape(space)
        vars(module)[prefix] = np.dtype(space.dtype)
        vars(module)[f"{prefix}_SHAPE"] = shape or (1,)
        vars(module)[f"{prefix}_SIZE"] = math.prod(shape)
        vars(module)[f"{prefix}_BYTES"] = row_bytes(space)
    vars(module).update(
        ENV=kernel.blank().dtype,
        OPTIONS=kernel.read_options(None).dtype,
        reset=kernel.reset,
        step=kernel.step,
        action_at=loop.array_action if kernel.action_space.shape else loop.scalar_action,
    )
    return module


def _signature(kernel: Kernel) -> tuple[Any, ...]:
    def batch(space: Any) -> Any:
        item = numba.from_dtype(np.dtype(space.dtype))
        return numba.types.Array(item, 1 + len(space.shape), "C", readonly=True)

    ints, octets = numba.int64[::1], numba.uint8[::1]
    actions, obs = batch(kernel.action_space), batch(kernel.observation_space)
    return ints, numba.int64, numba.int64, ints, actions, obs, octets, numba.float64[::1], octets


class _Linker:
    """Follows the names in a function, makes each plain function a compiled one, and digests all.

    Attributes:
        known: The digest covers everything that was met, so the code may be cached under it.
        by_address: Arrays that must outlive the code, which then cannot go on disk.
    """

    def __init__(self, kernel: ModuleType) -> None:
        self.known = True
        self.by_address: list[Any] = []
        self._kernel = kernel
        self._digest = hashlib.sha256(_NATIVE + np.__version__.encode())
        self._linked: dict[Any, Any] = {}

    def link(self, value: Any, names: tuple[str, ...] = ()) -> Any:
        """What compiled code gets in place of ``value``. ``names``: those that its user spells."""
        if is_jitted(value):
            value = value.py_func  # its machine code may hold constants that have changed since
        if isinstance(value, FunctionType):
            value = native.STAND_INS.get(value, value)
        if isinstance(value, FunctionType) and not _of_library(value.__module__):
            return self._function(value)
        if isinstance(value, ModuleType) and not _of_library(value.__name__):
            return self._module(value, names)
        self._note(value)
        return self._frozen(value)

    def seal(self) -> str:
        """Gives the functions their names, which Numba uses for its files and symbols."""
        digest = self._digest.hexdigest()[:24]
        for index, function in enumerate(self._linked.values()):
            function.py_func.__qualname__ = f"{function.py_func.__name__}_{index}_{digest}"
        return digest

    def _frozen(self, value: Any) -> Any:
        """With a private copy of each array, so that no later edit reaches the compiled code."""
        if isinstance(value, tuple):
            items = tuple(map(self._frozen, value))
            return type(value)(*items) if hasattr(value, "_fields") else items
        if isinstance(value, np.ndarray):
            value = np.array(value, order="C")
            if value.nbytes > _EMBEDDED:
                self.by_address.append(value)
        return value

    def _function(self, function: FunctionType) -> Any:
        if function in self._linked:
            self._note(list(self._linked).index(function))
            return self._linked[function]
        code, scope = function.__code__, {"__name__": loop.__name__}
        cells = tuple(CellType() for _ in code.co_freevars)
        copy = FunctionType(
            code, scope, function.__name__, self._frozen(function.__defaults__), cells
        )
        ours = (function.__module__ or "").startswith(f"{__package__}.")
        self._linked[function] = _njit(
            error_model="numpy",
            boundscheck=not ours,
            pipeline_class=Compiler if ours else ExactStores,
            forceinline=True,
            no_cpython_wrapper=True,
            no_cfunc_wrapper=True,
        )(copy)
        self._note((code, function.__defaults__, ours))
        names = tuple(dict.fromkeys(_names_in(code)))
        outer = function.__globals__
        if outer is vars(loop):
            outer = {**outer, "kernel": self._kernel}
        for name in names:
            if name in outer:
                self._note(name)
                scope[name] = self.link(outer[name], names)
        for cell, original in zip(cells, function.__closure__ or (), strict=True):
            cell.cell_contents = self.link(original.cell_contents, names)
        return self._linked[function]

    def _module(self, module: ModuleType, names: tuple[str, ...]) -> ModuleType:
        copy = ModuleType(module.__name__)
        for name in names:
            if name in vars(module):
                self._note(name)
                others = tuple(other for other in names if other != name)  # modules may form a ring
                setattr(copy, name, self.link(vars(module)[name], others))
        return copy

    def _note(self, value: Any) -> None:
        text: Any = None
        if isinstance(value, CodeType):
            text = value.co_code, value.co_names, value.co_argcount, value.co_exceptiontable
            self._note((value.co_consts, value.co_freevars))
        elif isinstance(value, tuple):
            text = len(value), getattr(value, "_fields", None)
            for item in value:
                self._note(item)
        elif isinstance(value, np.ndarray | np.generic):
            text = value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest()
        elif isinstance(value, (*_CONSTANTS, np.dtype, np.ufunc, numba.types.Type)):
            text = value
        elif isinstance(value, enum.EnumType):
            text = [*value.__members__.items()]
        elif isinstance(value, ModuleType):
            text = value.__name__
        elif isinstance(value, type | BuiltinFunctionType) or _ready_made(value):
            text = value.__module__, value.__name__, getattr(value, "_fields", None)
            plain = not isinstance(value, type) or issubclass(value, BaseException | tuple)
            self.known &= plain or _of_library(value.__module__)
        else:
            self.known = False
        self._digest.update(repr((type(value).__name__, text)).encode())


def _of_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def _ready_made(value: Any) -> bool:
    """A function of a library, or an intrinsic of ``native``, whose whole file is in the digest."""
    module = getattr(value, "__module__", None)
    named = callable(value) and hasattr(value, "__name__") and isinstance(module, str)
    return named and (module == native.__name__ or _of_library(module))


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
