"""Carries what the script has set in modules and classes to a fresh interpreter.

The caller lists what the env's modules hold. As a worker imports each of them, it compares: a plain
value that differs is set, and so is a function of the script's. Any other difference is reported.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import sys
import types
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader
from typing import Any, NamedTuple, TypeAlias

from envloom._envs.references import References
from envloom._state.attributes import encoded
from envloom._state.fingerprint import fingerprint
from envloom._state.walk import has_no_state, is_space, parts
from envloom._util import imports, pickling, plain
from envloom._util.imports import module_of
from envloom._util.pickling import GENERATORS

_LARGEST = 2**22  # bytes of a value that is carried
# How many objects a fingerprint looks at: in the env's own modules, and in the user's others.
_EFFORT, _LESS_EFFORT = 100_000, 1000
_DEPTH = 4  # how many attributes deep a name goes
_MISSING = object()

_Name: TypeAlias = tuple[str, ...]  # a global of the module, and then attributes


class _Setting(NamedTuple):
    """What the caller holds under one name.

    Attributes:
        digest: The value's fingerprint, taken with ``effort``.
        data: The value, if it is plain data that can be carried.
        function: The value's pickle, if it is a function of the script's.
        label: If set, only this is compared. It is for generators and libraries' functions.
    """

    digest: bytes | None
    effort: int
    data: bytes | None = None
    function: bytes | None = None
    label: str | None = None


_DELETED = _Setting(None, 0)

Settings: TypeAlias = dict[str, dict[_Name, _Setting]]  # by module


def collect(references: References) -> Settings:
    """Lists the env's modules, and all the user's own, since a constructor may import one."""
    own = {name: module for name, module in list(sys.modules.items()) if imports.is_users(module)}
    return {
        name: {
            path: _setting(value, _EFFORT if name in references.modules else _LESS_EFFORT, module)
            for path, value in _members(module, vars(module), ())
        }
        for name, module in (own | references.modules).items()
    }


class ModuleMatcher:
    """Makes each of a worker's modules like the caller's, as soon as it is imported."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._carried: list[tuple[types.ModuleType, _Name, _Setting]] = []
        self._different: list[tuple[types.ModuleType, _Name, _Setting]] = []
        for name in settings:
            imports.after_import(name, functools.partial(self._match, settings[name]))

    def unmatched(self) -> list[str]:
        """The names that differ. They are compared anew, as ``worker_init`` may have set them."""
        return [
            ".".join((module.__name__, *name))
            for module, name, setting in self._different
            if not _matches(_find(module, name), setting)
        ]

    def _match(self, own: dict[_Name, _Setting], module: types.ModuleType) -> None:
        for name, setting in own.items():
            value = _find(module, name)
            if _matches(value, setting):
                continue
            if not _is_set_lazily(module, name, value) and _carry(module, name, setting):
                self._carried.append((module, name, setting))
            elif imports.is_users(module) or not name[0].startswith("_") or type(value) is dict:
                self._different.append((module, name, setting))
        if imports.is_users(module):  # names that the script has deleted
            extra = {name for name, _ in _members(module, vars(module), ()) if len(name) == 1}
            gone = extra - {name[:1] for name in own}
            self._different += [(module, name, _DELETED) for name in sorted(gone)]
        # Importing another module may append to a list that was carried with that item in it. So
        # the values are set once more when all imports have ended.
        if not imports.under_way():
            while self._carried:
                _carry(*self._carried.pop(0))


def _members(module: Any, own: Any, path: _Name) -> Iterator[tuple[_Name, Any]]:
    """The values in a namespace. It looks inside classes, spaces and the user's own objects."""
    for name, value in list(own.items()):
        kind = type(value)
        if not isinstance(name, str) or (name.startswith("__") and kind is not types.FunctionType):
            continue
        if issubclass(kind, types.ModuleType) or has_no_state(value):
            continue
        inner: Any = None
        if issubclass(kind, type):
            inner = vars(value) if module_of(value) == module.__name__ else None
        elif is_space(value):  # which gets a generator when it is first sampled
            inner = {k: v for k, v in (parts(value) or {}).items() if k != "_np_random"}
        elif imports.is_users(sys.modules.get(module_of(kind))) or "Namespace" in kind.__name__:
            inner = parts(value)
        if inner is None or len(path) == _DEPTH:
            yield (*path, name), value
        else:
            yield from _members(module, inner, (*path, name))


def _setting(value: Any, effort: int, module: Any = None) -> _Setting:
    if issubclass(type(value), GENERATORS):
        return _Setting(None, 0, label=_label(value))
    if (
        type(value) is types.FunctionType
        and (home := value.__globals__).get("__name__") != "__main__"
    ):
        # Only the name can be compared for another module's function, which may hold caches, and
        # for one whose code an import hook such as pytest's has rewritten.
        rewritten = type(home.get("__loader__")) is not SourceFileLoader
        if rewritten or (module is not None and home is not vars(module)):
            return _Setting(None, 0, label=_label(value))
    digest = fingerprint(value, effort=effort)
    with contextlib.suppress(Exception):  # then it is only compared
        if type(value) is types.FunctionType and value.__module__ == "__main__":
            return _Setting(digest, effort, function=pickling.dumps(value))
        return _Setting(digest, effort, encoded(value, _LARGEST))
    return _Setting(digest, effort)


def _label(value: Any) -> str | None:
    if type(value) is types.FunctionType:
        return f"{value.__globals__.get('__name__')}.{value.__code__.co_qualname}"
    if not issubclass(type(value), GENERATORS):
        return None
    # Each worker is to have a stream of its own, so only a seed that was given counts.
    seed = getattr(
        getattr(getattr(value, "bit_generator", None), "seed_seq", None), "entropy", None
    )
    return f"a generator, from {seed if isinstance(seed, int) and seed < 2**64 else 'anywhere'}"


def _matches(value: Any, setting: _Setting) -> bool:
    if setting is _DELETED:
        return value is _MISSING or has_no_state(value)
    if setting.label is not None:
        return _label(value) == setting.label
    if value is _MISSING or setting.data is None:
        return value is not _MISSING and fingerprint(value, effort=setting.effort) == setting.digest
    return _setting(value, 0).data == setting.data


def _find(owner: Any, name: _Name) -> Any:
    for part in name:
        own = vars(owner) if issubclass(type(owner), type | types.ModuleType) else parts(owner)
        owner = (own or {}).get(part, _MISSING)
    return owner


def _is_set_lazily(module: types.ModuleType, name: _Name, value: Any) -> bool:
    """Whether this is a ``None`` or ``False`` that the module's own code assigns later.

    The caller's value then says that something has been loaded or connected. That has not happened
    in the worker, so the value must not be carried.
    """
    if (value is not None and value is not False) or name[-1] not in _assigned(module):
        return False
    return len(name) == 1 or issubclass(type(_find(module, name[:-1])), type)


@functools.cache
def _assigned(module: types.ModuleType) -> set[str]:
    """The names of the globals and attributes that the module's functions assign."""
    members = (getattr(value, "__func__", value) for _, value in _members(module, vars(module), ()))
    functions = (x for x in members if type(x) is types.FunctionType)
    return {
        instruction.argval
        for function in functions
        if function.__globals__ is vars(module)
        for code in pickling.nested_code(function.__code__)
        for instruction in dis.get_instructions(code)
        if instruction.opname in ("STORE_GLOBAL", "STORE_ATTR")
    }


def _carry(module: types.ModuleType, name: _Name, setting: _Setting) -> bool:
    """Sets a name to the caller's value, and returns whether that could be done."""
    try:
        if setting.function is not None:
            new = pickling.loads(setting.function)
        elif setting.data is not None:
            new = plain.loads(setting.data)
        else:
            return False
        old = _find(module, name)
        if type(old) is type(new) is dict:  # in place, since a default argument may hold it too
            old.clear()
            old.update(new)
        elif type(old) is type(new) is list:
            old[:] = new
        else:
            setattr(_find(module, name[:-1]), name[-1], new)
    except Exception:  # its owner is missing or frozen, or its class is not loaded here
        return False
    return True
