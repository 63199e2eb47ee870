"""cloudpickle, made safe for things that the user's script defines.

A worker does not import the script, so its classes and functions travel by value. Left alone,
cloudpickle would copy the global generators along with them, and would reset a class to its
pickled state each time that it loaded one of its instances.
"""

from __future__ import annotations

import io
import pickle
import random
import sys
import types
import weakref
from typing import Any

import cloudpickle
import numpy as np

_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_SET_CLASS_STATE = "_class_setstate"  # the step of cloudpickle's that fills in a class

_complete: weakref.WeakSet[type] = weakref.WeakSet()  # classes that this process already has


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Makes one pickle.

    Attributes:
        generators: The script's global names for the random generators that it copied.
    """

    def __init__(self) -> None:
        self._file = io.BytesIO()
        # Protocol 5 would keep a read-only array read-only, and a loaded value is its reader's.
        super().__init__(self._file, 4)
        self.generators: list[str] = []
        self._from_script: dict[str, Any] = {}

    def dumps(self, value: Any) -> bytes:
        self.dump(value)
        self.dump(dict(self._from_script))
        return self._file.getvalue()

    def reducer_override(self, obj: Any) -> Any:
        script = vars(sys.modules["__main__"])
        if isinstance(obj, type | types.FunctionType):
            name = obj.__qualname__
            if obj.__module__ == "__main__" and script.get(name) is obj:
                self._from_script[name] = obj
            if isinstance(obj, type):
                _complete.add(obj)
        elif isinstance(obj, _GENERATORS):
            for index, shared in enumerate(global_generators()):
                if obj is shared:  # reached through `from random import random`, say
                    return _global_generator, (index,)
            self.generators += [name for name, value in script.items() if value is obj]
        return super().reducer_override(obj)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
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


def loads(data: bytes) -> Any:
    """Loads what ``dumps`` or plain pickle made."""
    if _SET_CLASS_STATE.encode() in data:
        return _Unpickler(io.BytesIO(data)).load()
    return pickle.loads(data)


def adopt(data: bytes) -> Any:
    """As ``loads``, for a worker: what came from the script is put in its ``__main__`` too.

    Then plain pickle finds it there, as it would in the script's own process.
    """
    unpickler = _Unpickler(io.BytesIO(data))
    value = unpickler.load()
    for name, item in unpickler.load().items():
        vars(sys.modules["__main__"]).setdefault(name, item)
    return value


def global_generators() -> tuple[Any, Any]:
    return random.random.__self__, np.random.rand.__self__  # type: ignore[attr-defined]


def _global_generator(index: int) -> Any:
    return global_generators()[index]
