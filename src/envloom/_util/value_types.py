"""The types that ``plain`` can store, and how each is taken apart and put together again.

To add a type, give it a row in ``_VALUES``. Checkpoints hold the tags, so never change one.

A class of the user's own is stored by its name, and is looked up among the classes that this
process has already loaded. Nothing is imported for it, and its constructor is not called.
"""

from __future__ import annotations

import argparse
import array
import dataclasses
import decimal
import enum
import fractions
import importlib
import pathlib
import random
import sys
import types
import uuid
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from datetime import date, datetime, time, timedelta, timezone
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from gymnasium.spaces import GraphInstance

from envloom._util.imports import module_of

_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, list, dict, set)}
_BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)

_Parts: TypeAlias = Iterable[Any] | None  # None if this value cannot be stored, though its type can


class Scope(enum.IntEnum):
    """Which types count as plain. Each scope includes those before it."""

    BASIC = 0  # those of format version 1
    VALUES = 1  # also value types, such as a Path or the member of an Enum
    RECORDS = 2  # also dataclasses and namespaces, for data in which identity does not matter


class Deferred(NamedTuple):
    """Stands for an object whose class this process has not loaded.

    Its pickle loads as the real object in a process that has the class, such as the env's worker.
    """

    module: str
    name: str
    content: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return _instance, tuple(self)


def taken_apart(value: Any, scope: Scope = Scope.VALUES) -> tuple[str, Iterable[Any]] | None:
    """A tag of ``JOINERS`` and its arguments, or ``None`` if the value is not in this scope."""
    kind = type(value)
    if (row := _BY_CLASS.get(id(kind))) is not None:
        tag, split, least_scope = row
        parts = split(value) if scope >= least_scope else None
        return None if parts is None else (tag, parts)
    if (torch := sys.modules.get("torch")) and kind is torch.Tensor and value.is_cpu:
        try:
            return "Tensor", (value.numpy(),)
        except (TypeError, RuntimeError):  # it has gradients, or a type that NumPy lacks
            return None
    if scope is Scope.BASIC:
        return None
    if isinstance(value, np.dtype) and value.kind != "V":
        return "dtype", (value.str,)
    if pandas := sys.modules.get("pandas"):
        if kind is pandas.Timestamp:
            zone = value.tzinfo and getattr(value.tzinfo, "key", None)
            if zone or _has_fixed_zone(value):
                return "Timestamp", (value.asm8, zone or value.utcoffset())
        if kind is pandas.Timedelta:
            return "Timedelta", (value.asm8,)
    content = _content(value, scope is Scope.RECORDS)
    return None if content is None else ("instance", (module_of(kind), kind.__name__, content))


def as_base_generator(value: Any) -> Any:
    """Converts a generator of a subclass, such as old Gym's, to its base class, which is plain.

    Any other value is returned as it is.
    """
    kind = type(value)
    if issubclass(kind, np.random.Generator) and kind is not np.random.Generator:
        return np.random.Generator(value.bit_generator)
    if issubclass(kind, np.random.RandomState) and kind is not np.random.RandomState:
        return _random_state(value.get_state(legacy=False))
    if issubclass(kind, random.Random) and kind not in (random.Random, random.SystemRandom):
        return _python_random(*_split_python_random(value))
    return value


def _content(value: Any, records: bool) -> Any:
    """What ``_instance`` needs to make an enum member, a named tuple or a record again."""
    if isinstance(value, enum.Enum):
        return value.value if isinstance(value, enum.Flag) else value.name
    if _is_named_tuple(type(value)):
        return None if getattr(value, "__dict__", None) else list(value)
    if records and _is_record(type(value)):
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        declared = {field.name: getattr(value, field.name) for field in fields}
        return {**getattr(value, "__dict__", {}), **declared}
    return None


def _is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields")


def _is_record(kind: type) -> bool:
    """A namespace or a dataclass, unless it has a destructor, which would run on a file's data."""
    return kind in _NAMESPACES or (dataclasses.is_dataclass(kind) and not hasattr(kind, "__del__"))


def _instance(module: str, name: str, content: Any) -> Any:
    kind: Any = _loaded_class(module, name)
    if kind is None:
        return Deferred(module, name, content)
    if issubclass(kind, enum.Enum):
        return kind(int(content)) if issubclass(kind, enum.Flag) else kind[content]
    if _is_named_tuple(kind):
        return tuple.__new__(kind, content)
    if not _is_record(kind):
        raise ValueError(f"{module}.{name} is no enum, named tuple, dataclass or namespace")
    record = kind() if kind in _NAMESPACES else object.__new__(kind)
    for field, item in content.items():
        if field.startswith("__"):
            raise ValueError(f"{name} may not have the field {field}")
        object.__setattr__(record, field, item)
    return record


def _loaded_class(module: str, name: str) -> type | None:
    found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    if isinstance(found, type):
        return found
    # It may be defined inside a function or a class. If it was defined twice, take the later one.
    matches = [k for k in loaded_classes() if k.__name__ == name and module_of(k) == module]
    return matches[-1] if matches else None


def loaded_classes() -> Iterator[type]:
    """Every class of this process."""
    found: list[type] = [object]
    seen = set()
    for kind in found:
        children: list[type] = type.__subclasses__(kind)
        for child in children:
            if id(child) not in seen:
                seen.add(id(child))
                found.append(child)
                yield child


def _has_fixed_zone(moment: Any) -> bool:
    """Whether its ISO text says all about its time zone: it has none, or a constant offset."""
    return isinstance(getattr(moment, "tzinfo", None), timezone | None)


def _iso_text(moment: Any) -> _Parts:
    return (moment.isoformat(),) if _has_fixed_zone(moment) else None


def _timestamp(moment: np.datetime64, zone: str | timedelta | None) -> Any:
    stamp = importlib.import_module("pandas").Timestamp(moment)
    if zone is None:
        return stamp
    return stamp.tz_localize("UTC").tz_convert(zone if isinstance(zone, str) else timezone(zone))


def _split_defaultdict(value: Any) -> _Parts:
    factory = value.default_factory
    return (factory.__name__, dict(value)) if factory in _FACTORIES.values() else None


def _split_generator(generator: Any) -> _Parts:
    bits = generator.bit_generator
    if type(bits).__name__ not in _BIT_GENERATORS:
        return None
    seeds = bits.seed_seq  # from which `spawn` makes others
    return bits.state, seeds.state if type(seeds) is np.random.SeedSequence else None


def _bits(state: dict[str, Any], spawns: dict[str, Any] | None = None) -> Any:
    # The name comes from a file. `index` raises ValueError unless it is one of ours.
    name = _BIT_GENERATORS[_BIT_GENERATORS.index(state["bit_generator"])]
    bits = getattr(np.random, name)(np.random.SeedSequence(**spawns or {"entropy": 0}))
    bits.state = state
    return bits


def _random_state(state: dict[str, Any]) -> Any:
    generator = np.random.RandomState(_bits(state))
    generator.set_state(state)
    return generator


def _split_python_random(generator: random.Random) -> tuple[Any, ...]:
    version, words, gauss = generator.getstate()
    return version, np.array(words, np.uint32), gauss


def _python_random(version: int, words: Any, gauss: float | None) -> Any:
    generator = random.Random(0)
    generator.setstate((version, tuple(words.tolist()), gauss))
    return generator


# A class, the function that takes an instance apart, and the one that takes those parts as its
# arguments and makes the instance again.
_Row: TypeAlias = tuple[type, Callable[[Any], _Parts], Callable[..., Any]]


def _set_row(kind: type) -> _Row:
    return kind, lambda x: sorted(x, key=repr), lambda *items: kind(items)


def _dict_row(kind: type) -> _Row:
    def join(*flat: Any) -> Any:
        return kind(dict(zip(flat[::2], flat[1::2], strict=True)))

    return kind, lambda x: (part for pair in x.items() for part in pair), join


def _text_row(kind: type) -> _Row:
    return kind, lambda x: (str(x),), kind


_BASIC: dict[str, _Row] = {
    "tuple": (tuple, tuple, lambda *items: items),
    "set": _set_row(set),
    "frozenset": _set_row(frozenset),
    "dict": _dict_row(dict),
    "OrderedDict": _dict_row(OrderedDict),
    "Counter": _dict_row(Counter),
    "defaultdict": (defaultdict, _split_defaultdict, lambda f, x: defaultdict(_FACTORIES[f], x)),
    "deque": (deque, lambda x: (list(x), x.maxlen), deque),
    "float": _text_row(float),  # only NaN and the infinities get here
    "complex": (complex, lambda x: (x.real, x.imag), complex),
    "range": (range, lambda x: (x.start, x.stop, x.step), range),
    "date": (date, _iso_text, date.fromisoformat),
    "datetime": (datetime, _iso_text, datetime.fromisoformat),
    "timedelta": (timedelta, lambda x: (x.days, x.seconds, x.microseconds), timedelta),
    "GraphInstance": (GraphInstance, tuple, GraphInstance),
    "Generator": (np.random.Generator, _split_generator, lambda *x: np.random.Generator(_bits(*x))),
    "RandomState": (np.random.RandomState, lambda x: (x.get_state(legacy=False),), _random_state),
    "Random": (random.Random, _split_python_random, _python_random),
}
_VALUES: dict[str, _Row] = {
    "Decimal": _text_row(decimal.Decimal),
    "Fraction": _text_row(fractions.Fraction),
    "UUID": _text_row(uuid.UUID),
    "Path": _text_row(type(pathlib.Path())),
    "PurePosixPath": _text_row(pathlib.PurePosixPath),
    "PureWindowsPath": _text_row(pathlib.PureWindowsPath),
    "array.array": (array.array, lambda x: (x.typecode, x.tobytes()), array.array),
    "slice": (slice, lambda x: (x.start, x.stop, x.step), slice),
    "time": (time, _iso_text, time.fromisoformat),
    "instance": (Deferred, tuple, _instance),
}
_BY_CLASS = {  # by its id, since a metaclass can make a class unhashable
    id(kind): (tag, split, Scope.BASIC if tag in _BASIC else Scope.VALUES)
    for tag, (kind, split, _) in (_BASIC | _VALUES).items()
}

JOINERS: dict[str, Callable[..., Any]] = {
    **{tag: join for tag, (_, _, join) in (_BASIC | _VALUES).items()},
    # These have no row, as they have no single class, or one that may not have been imported.
    "objects": lambda shape, items: np.fromiter(items, object, len(items)).reshape(shape),
    "dtype": np.dtype,
    "Tensor": lambda data: importlib.import_module("torch").from_numpy(data),
    "Timestamp": _timestamp,
    "Timedelta": lambda span: importlib.import_module("pandas").Timedelta(span),
}
