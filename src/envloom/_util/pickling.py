"""cloudpickle, made safe for things that the user's script defines.

The script's classes and functions travel by value. Left alone, cloudpickle would copy the global
generators along with them, reset a class to its pickled state each time that it loaded one of its
instances, and leave a traceback with no file and no source line.
"""

from __future__ import annotations

import io
import linecache
import marshal
import pickle
import random
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import cloudpickle
import numpy as np

from envloom._util.shared_memory import is_shared
from envloom._util.value_types import loaded_classes

_Rename: TypeAlias = Callable[[str, str], tuple[str, str]]

_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_SET_CLASS_STATE = "_class_setstate"  # the step of cloudpickle's that fills in a class

_complete: weakref.WeakSet[type] = weakref.WeakSet()  # classes that this process already has
_excerpts: dict[str, list[str]] = {}  # the known lines of the files that are not on this machine
shared_tensors: list[Any] = []  # in a fresh worker: those that the caller's pickles refer to


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Makes one pickle.

    Args:
        shared: Takes the tensors that are in shared memory, which are then not copied. Whoever
            loads the pickle must first put them in ``shared_tensors``.
    """

    def __init__(self, shared: list[Any] | None = None) -> None:
        self._file = io.BytesIO()
        # Protocol 5 would keep a read-only array read-only, and a loaded value is its reader's.
        super().__init__(self._file, 4)
        self._shared = shared
        self._from_script: dict[str, Any] = {}

    def dumps(self, value: Any) -> bytes:
        self.dump(value)
        self.dump(dict(self._from_script))
        return self._file.getvalue()

    def reducer_override(self, obj: Any) -> Any:
        script = vars(sys.modules["__main__"])
        if isinstance(obj, type | types.FunctionType):
            name = obj.__qualname__
            if getattr(obj, "__module__", None) == "__main__" and script.get(name) is obj:
                self._from_script[name] = obj
            if isinstance(obj, type):
                _complete.add(obj)
        elif isinstance(obj, _GENERATORS):
            for index, shared in enumerate(global_generators()):
                if obj is shared:  # reached through `from random import random`, say
                    return _global_generator, (index,)
        elif isinstance(obj, types.CodeType):
            numbers = {line for code in nested_code(obj) for *_, line in code.co_lines() if line}
            lines = {number: linecache.getline(obj.co_filename, number) for number in numbers}
            return _code, (marshal.dumps(obj), lines)
        elif self._shared is not None and hasattr(type(obj), "share_memory_") and is_shared(obj):
            self._shared.append(obj)
            return _shared_tensor, (len(self._shared) - 1,)
        return super().reducer_override(obj)


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, rename: _Rename | None = None) -> None:
        super().__init__(io.BytesIO(data))
        self._rename = rename

    def find_class(self, module: str, name: str) -> Any:
        if self._rename is not None:
            module, name = self._rename(module, name)
        found = super().find_class(module, name)
        if name != _SET_CLASS_STATE or not module.startswith("cloudpickle"):
            return found

        def fill_once(kind: type, state: Any) -> None:
            if kind not in _complete:
                found(kind, state)
                _complete.add(kind)

        return fill_once


def dumps(value: Any) -> bytes:
    return Pickler().dumps(value)


def loads(data: bytes, rename: _Rename | None = None) -> Any:
    """Loads what ``dumps`` or plain pickle made.

    Args:
        rename: Takes the module and name of each class or function, and gives those to use.
    """
    if rename is not None or _SET_CLASS_STATE.encode() in data:
        return _Unpickler(data, rename).load()
    return pickle.loads(data)


def adopt(data: bytes) -> Any:
    """As ``loads``, for a worker: what came from the script is put in its ``__main__`` too.

    Then plain pickle finds it there, as it would in the script's own process.
    """
    unpickler = _Unpickler(data)
    value = unpickler.load()
    for name, item in unpickler.load().items():
        vars(sys.modules["__main__"]).setdefault(name, item)
    return value


def share_classes() -> None:
    """Before a fork: a class that travels by value will then load as the one that both sides have.

    Else an env would get a copy of the script's Enum, whose members equal none of its own.
    """
    for kind in loaded_classes():
        if _travels_by_value(kind) and type(kind).__hash__ is not None:
            cloudpickle.cloudpickle._get_or_create_tracker_id(kind)  # noqa: SLF001
            _complete.add(kind)


def _travels_by_value(kind: type) -> bool:
    module = vars(kind).get("__module__")
    if not isinstance(module, str):
        return False
    return module == "__main__" or module not in sys.modules or "<locals>" in kind.__qualname__


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    """``code``, and that of each function that it defines."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_code(constant)


def _code(data: bytes, lines: dict[int, str]) -> types.CodeType:
    """Also gives ``linecache`` the source, which may be a notebook's cell or on another machine."""
    code: types.CodeType = marshal.loads(data)
    name = code.co_filename
    if name in _excerpts or not linecache.getlines(name):
        known = _excerpts.setdefault(name, [])
        known += ["\n"] * (max(lines, default=0) - len(known))
        for number, line in lines.items():
            known[number - 1] = line or "\n"
        linecache.cache[name] = (0, None, known, name)
    return code


def _shared_tensor(index: int) -> Any:
    return shared_tensors[index]


def global_generators() -> tuple[Any, Any]:
    return random.random.__self__, np.random.rand.__self__  # type: ignore[attr-defined]


def _global_generator(index: int) -> Any:
    return global_generators()[index]
