"""Pickles values that may hold the classes and functions of the user's script.

cloudpickle sends those by value, since another process cannot import them. This module corrects
three things that it would get wrong:

- It would copy the global random generators along with a function that uses them.
- Each time that it loaded an instance, it would reset the instance's class to its pickled state.
- A traceback through such a function would have no source lines.

Stored pickles call ``_code``, ``_fill_once`` and ``_global_generator``, so those names must stay.
"""

from __future__ import annotations

import contextlib
import functools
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

GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)

_complete: weakref.WeakSet[type] = weakref.WeakSet()  # classes that no pickle may fill in again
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
        # Not protocol 5, which keeps an array read-only: whoever loads a value may change it.
        super().__init__(self._file, 4)
        self._shared = shared
        self._from_script: dict[str, Any] = {}

    def dumps(self, value: Any) -> bytes:
        self.dump(value)
        self.dump(dict(self._from_script))  # only `adopt` reads this second pickle
        return self._file.getvalue()

    def reducer_override(self, obj: Any) -> Any:
        script = vars(sys.modules["__main__"])
        if isinstance(obj, type | types.FunctionType):
            name = obj.__qualname__
            if getattr(obj, "__module__", None) == "__main__" and script.get(name) is obj:
                self._from_script[name] = obj
            if isinstance(obj, type):
                _complete.add(obj)
                return _with_single_fill(super().reducer_override(obj))
        elif isinstance(obj, GENERATORS) and is_global_generator(obj):
            # It was reached through `from random import random`, say.
            return _global_generator, (global_generators().index(obj),)
        elif isinstance(obj, types.CodeType):
            numbers = {line for code in nested_code(obj) for *_, line in code.co_lines() if line}
            lines = {number: linecache.getline(obj.co_filename, number) for number in numbers}
            return _code, (marshal.dumps(obj), lines)
        elif self._shared is not None and hasattr(type(obj), "share_memory_") and is_shared(obj):
            self._shared.append(obj)
            return _shared_tensor, (len(self._shared) - 1,)
        return super().reducer_override(obj)


def _with_single_fill(reduced: Any) -> Any:
    """Changes how a class is pickled by value, so that its attributes are set only once.

    In pickle's protocol, the third item is the state and the sixth is the function that sets it.
    """
    match reduced:
        case (make, arguments, state, None, None, fill):
            return make, arguments, (fill, state), None, None, _fill_once
    return reduced


def _fill_once(kind: type, fill_and_state: tuple[Callable[[type, Any], None], Any]) -> None:
    if kind not in _complete:
        fill, state = fill_and_state
        fill(kind, state)
        _complete.add(kind)


class _RenamingUnpickler(pickle.Unpickler):
    def __init__(self, data: bytes, rename: _Rename) -> None:
        super().__init__(io.BytesIO(data))
        self._rename = rename

    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(*self._rename(module, name))


def dumps(value: Any) -> bytes:
    return Pickler().dumps(value)


def loads(data: bytes, rename: _Rename | None = None) -> Any:
    """Loads what ``dumps`` or plain pickle made.

    Args:
        rename: Takes the module and name of each class or function, and gives those to use.
    """
    return pickle.loads(data) if rename is None else _RenamingUnpickler(data, rename).load()


def adopt(data: bytes) -> Any:
    """As ``loads``, for a worker: what came from the script is put in its ``__main__`` too.

    Then plain pickle finds it there, as it would in the script's own process.
    """
    unpickler = pickle.Unpickler(io.BytesIO(data))
    value = unpickler.load()
    for name, item in unpickler.load().items():
        vars(sys.modules["__main__"]).setdefault(name, item)
    return value


def share_classes() -> None:
    """Call it before a fork, so that a class pickled by value loads as the one both sides have.

    cloudpickle knows such a class by an id, which it makes when it first pickles the class. If the
    child lacked that id, it would get a copy of the script's Enum, with members unequal to its own.
    """
    # This private function only makes the id. The public way also takes the whole class apart.
    inner = getattr(cloudpickle, "cloudpickle", None)
    give_id = getattr(inner, "_get_or_create_tracker_id", _give_id_by_pickling)
    for kind in loaded_classes():
        if _travels_by_value(kind) and type(kind).__hash__ is not None:
            give_id(kind)
            _complete.add(kind)


def _give_id_by_pickling(kind: type) -> None:
    with contextlib.suppress(Exception):  # a class that cannot be pickled needs no id
        Pickler().reducer_override(kind)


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
    """Loads code, and gives ``linecache`` its lines if their file is not on this machine."""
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


@functools.cache
def global_generators() -> tuple[Any, Any]:
    """The generator objects behind the functions of ``random`` and of ``np.random``."""
    # Neither library has a public name for its object, but each function is a bound method of it.
    found = getattr(random.random, "__self__", None), getattr(np.random.rand, "__self__", None)
    if not all(isinstance(generator, GENERATORS) for generator in found):
        raise RuntimeError(
            f"envloom cannot find the global generators of Python {sys.version.split()[0]} and "
            f"NumPy {np.__version__}: random.random or np.random.rand is not a generator's method"
        )
    return found


def is_global_generator(value: Any) -> bool:
    return any(value is generator for generator in global_generators())


def _global_generator(index: int) -> Any:
    return global_generators()[index]
