"""Small objects that ``plain`` stores as data: paths, decimals, enums, dataclasses and the like.

A class of the user's own is stored by its name, and is looked up among the classes that this
process has already loaded. Nothing is imported for it, and its constructor is not called.
"""

from __future__ import annotations

import argparse
import array
import dataclasses
import datetime
import decimal
import enum
import fractions
import importlib
import pathlib
import sys
import types
import uuid
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from envloom._util.imports import module_of

# Each of these is made again from its own text.
_FROM_TEXT: dict[str, type] = {
    "Decimal": decimal.Decimal,
    "Fraction": fractions.Fraction,
    "UUID": uuid.UUID,
    "Path": type(pathlib.Path()),
    "PurePosixPath": pathlib.PurePosixPath,
    "PureWindowsPath": pathlib.PureWindowsPath,
}
_TAGS = {kind: tag for tag, kind in _FROM_TEXT.items()}
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)


class Deferred(NamedTuple):
    """Stands for an object whose class this process has not loaded.

    Its pickle loads as the real object in a process that has the class, such as the env's worker.
    """

    module: str
    name: str
    content: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return _instance, tuple(self)


def taken_apart(value: Any, records: bool) -> tuple[str, Any] | None:
    """A tag of ``JOINERS`` and its arguments, or ``None`` for a type that is not here.

    Args:
        records: Whether to accept dataclasses and namespaces. They are mutable, so a copy can
            stand in for one only where its identity does not matter.
    """
    kind = type(value)
    if kind in _TAGS:
        return _TAGS[kind], (str(value),)
    if kind is array.array:
        return "array.array", (value.typecode, value.tobytes())
    if kind is slice:
        return "slice", (value.start, value.stop, value.step)
    if kind is datetime.time and has_fixed_zone(value):
        return "time", (value.isoformat(),)
    if isinstance(value, np.dtype) and value.kind != "V":
        return "dtype", (value.str,)
    if pandas := sys.modules.get("pandas"):
        if kind is pandas.Timestamp:
            zone = value.tzinfo and getattr(value.tzinfo, "key", None)
            if zone or has_fixed_zone(value):
                return "Timestamp", (value.asm8, zone or value.utcoffset())
        if kind is pandas.Timedelta:
            return "Timedelta", (value.asm8,)
    if kind is Deferred:
        return "instance", value
    content = _content(value, records)
    return None if content is None else ("instance", (module_of(kind), kind.__name__, content))


def has_fixed_zone(moment: datetime.time | datetime.datetime) -> bool:
    """Whether its ISO text says all about its time zone: it has none, or a constant offset."""
    return isinstance(moment.tzinfo, datetime.timezone | None)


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


def _timestamp(moment: np.datetime64, zone: str | datetime.timedelta | None) -> Any:
    stamp = importlib.import_module("pandas").Timestamp(moment)
    if zone is None:
        return stamp
    return stamp.tz_localize("UTC").tz_convert(
        zone if isinstance(zone, str) else datetime.timezone(zone)
    )


JOINERS: dict[str, Callable[..., Any]] = {
    **_FROM_TEXT,
    "array.array": array.array,
    "slice": slice,
    "time": datetime.time.fromisoformat,
    "dtype": np.dtype,
    "Timestamp": _timestamp,
    "Timedelta": lambda span: importlib.import_module("pandas").Timedelta(span),
    "instance": _instance,
}
