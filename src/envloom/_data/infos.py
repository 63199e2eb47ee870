"""Infos and shapeless leaves, on their way from an env to the user.

An env may change its info dict after it has returned it, so the loop *freezes* the info at once,
and the user's read *thaws* it into a new dict.

Pickle is too slow for this: it needs 2.5 us for a NumPy scalar and 6 us for an array. So a frozen
info is a copy that holds only Python's own types. In it, a tuple that starts with a tag stands for
a NumPy value, a list or a tuple. An info with any other object in it is pickled whole.

A kernel writes its info as a record of numbers. That is frozen as a pair: the text of
``record_format``, and the record's bytes.

Pickles of a ``Step`` hold frozen infos, so a tag may be added but never changed.
"""

from __future__ import annotations

import functools
import json
import marshal
import math
import operator
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from envloom._data.values import is_nothing
from envloom._util.errors import BadValue
from envloom._util.frozen import Frozen, freeze_result, thaw

FrozenInfo: TypeAlias = dict[Any, Any] | tuple[str, bytes] | Frozen

# What one call to a shard gives besides the table: for each object column, frozen values by env id.
ObjectCells: TypeAlias = list[dict[int, Any]]

_IMMUTABLE = frozenset({type(None), bool, int, float, str, bytes})
_DEEPEST = 16  # levels of nesting, beyond which an info may well hold itself
_DTYPES = {np.dtype(code).name: np.dtype(code) for code in "?bBhHiIqQefd"}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_NUMBERS = {name: np.dtype(name).type for name in _DTYPES}
_AS_PYTHON: dict[type, tuple[str, Callable[[Any], Any]]] = {
    kind: (name, type(kind(0).item())) for name, kind in _NUMBERS.items()
}
_FLOAT64, _ARRAY = np.float64, np.ndarray
MISSING = object()  # the value of a key that an info does not have


class FloatOrInt(NamedTuple):
    """In a kernel's info, an ``np.float64`` that in some steps is a Python int instead."""

    value: float = 0.0
    is_int: float = 0.0


def freeze_info(info: Any) -> FrozenInfo:
    """Raises ``BadValue`` for what is no dict, or holds something that cannot be pickled."""
    if type(info) is dict:
        try:
            return _frozen_dict(info, _DEEPEST)
        except _Unusual:
            pass
    if isinstance(info, Mapping):
        return freeze_result(info, "info")
    if not is_nothing(info):
        raise BadValue(f"info must be a dict, got {type(info).__name__}")
    return None  # which is read as an empty dict


def thaw_info(cell: FrozenInfo | _Scalars, env_id: int) -> Any:
    """A new dict from a cell of an info column."""
    if isinstance(cell, dict):
        return _thawed_dict(cell)
    if cell is None:
        return {}
    if isinstance(cell, tuple):
        keys, casts, unpack_record = _record_reader(cell[0])
        return dict(zip(keys, map(operator.call, casts, unpack_record(cell[1])), strict=True))
    return cell.info(env_id) if isinstance(cell, _Scalars) else thaw(cell)


def thaw_value(cell: FrozenInfo | _Scalars, env_id: int, path: Sequence[Any]) -> Any:
    """The value under these nested keys, or ``MISSING``. It thaws no more than it must."""
    is_frozen = isinstance(cell, dict)
    value: Any = cell if is_frozen else thaw_info(cell, env_id)
    for key in path:
        if not (type(value) is dict or isinstance(value, Mapping)) or key not in value:
            return MISSING
        value = value[key]
    return _thawed(value) if is_frozen else value


def record_values(text: str, records: Sequence[bytes], path: Sequence[Any]) -> Any:
    """One key of many records of this format as a new array, or ``None`` if they lack it."""
    if len(path) != 1 or (entry := _record_entries(text).get(path[0])) is None:
        return None
    kind, code, shape, offset = entry
    # A FloatOrInt starts with its value, so it is read as a float64.
    stored = np.dtype((_FLOAT64 if kind == "float or int" else code, tuple(shape)))
    values = _ARRAY(len(records), stored, b"".join(records), offset, (len(records[0]),))
    return values.astype(_DTYPES.get(kind.removeprefix("python "), values.dtype), order="C")


def record_format(dtype: np.dtype[Any], examples: Mapping[str, Any]) -> str:
    """Says how to read these keys from a record, each in the type of its example.

    The keys must be in the record's order. With no keys, the text is empty.
    """
    entries = []
    fields: Any = dtype.fields
    for key, example in examples.items():
        stored, offset = fields[key][:2]
        kind = "array" if stored.shape else np.asarray(example).dtype.name
        kind = f"python {kind}" if type(example) in _IMMUTABLE else kind
        kind = "float or int" if type(example) is FloatOrInt else kind
        entries.append([key, kind, stored.base.char, stored.shape, offset])
    return json.dumps(entries, separators=(",", ":")) if entries else ""


@functools.lru_cache(maxsize=256)
def _record_entries(text: str) -> dict[str, list[Any]]:
    """The kind, the stored type, the shape and the offset of each key."""
    return {key: entry for key, *entry in json.loads(text)}


@functools.lru_cache(maxsize=256)
def _record_reader(text: str) -> tuple[list[str], list[Callable[[Any], Any]], Any]:
    keys, casts, codes = [], [], "<"
    for key, (kind, code, shape, offset) in _record_entries(text).items():
        stored = np.dtype(code)
        codes += f"{offset - struct.calcsize(codes)}x"
        if kind == "array":
            codes += f"{math.prod(shape) * stored.itemsize}s"
            cast: Any = functools.partial(_array_from, tuple(shape), stored)
        elif kind == "float or int":
            codes, cast = codes + "16s", _float_or_int
        else:
            codes += {"l": "q", "L": "Q"}.get(code, code) if stored.itemsize == 8 else code
            number = _NUMBERS[kind.removeprefix("python ")]
            cast = _AS_PYTHON[number][1] if kind.startswith("python ") else number
        keys.append(key)
        casts.append(cast)
    return keys, casts, struct.Struct(codes).unpack_from


def _array_from(shape: tuple[int, ...], dtype: np.dtype[Any], data: bytes) -> Any:
    return _ARRAY(shape, dtype, data).copy()


def _float_or_int(data: bytes) -> Any:
    value, is_int = struct.unpack("<2d", data)
    return int(value) if is_int else _FLOAT64(value)


def pack(cells: ObjectCells | None) -> bytes:
    """The cells as bytes for a worker's reply. They never start as a pickle does."""
    return b"" if cells is None else marshal.dumps(cells)


def unpack(shards: Sequence[ObjectCells | bytes], columns: int) -> ObjectCells:
    """Joins the cells of several shards, packed or not."""
    joined: ObjectCells = [{} for _ in range(columns)]
    for cells in shards:
        opened = marshal.loads(cells) if isinstance(cells, bytes) else cells
        for column, values in zip(joined, opened, strict=True):
            column.update(values)
    return joined


class _Unusual(Exception):
    """The info must be pickled whole."""


def _frozen_dict(info: dict[Any, Any], depth: int) -> dict[Any, Any]:
    frozen = info.copy()
    for key, value in info.items():
        if type(key) is not str and type(key) not in _IMMUTABLE:
            raise _Unusual
        kind = type(value)
        if kind is _FLOAT64:  # most values of MuJoCo's infos, so it is inlined
            frozen[key] = "float64", float(value)
        elif kind not in _IMMUTABLE:
            frozen[key] = _frozen(value, kind, depth)
    return frozen


def _frozen(value: Any, kind: type, depth: int) -> Any:
    if kind is _ARRAY and (name := _DTYPE_NAMES.get(value.dtype)):
        return "array", name, value.shape, value.tobytes()
    if kind in _AS_PYTHON:
        name, cast = _AS_PYTHON[kind]
        return name, cast(value)
    if not depth or not (kind is dict or kind is list or kind is tuple):
        raise _Unusual
    if kind is dict:
        return _frozen_dict(value, depth - 1)
    if _IMMUTABLE.issuperset(map(type, value)):
        return "flat", value[:]
    items = [x if type(x) in _IMMUTABLE else _frozen(x, type(x), depth - 1) for x in value]
    return kind.__name__, items


def _thawed_dict(frozen: dict[Any, Any]) -> dict[Any, Any]:
    info = frozen.copy()
    for key, value in frozen.items():
        if type(value) is tuple:
            number = _NUMBERS.get(value[0])
            info[key] = _thawed(value) if number is None else number(value[1])
        elif type(value) is dict:
            info[key] = _thawed_dict(value)
    return info


def _thawed(frozen: Any) -> Any:
    if type(frozen) is not tuple:
        return _thawed_dict(frozen) if type(frozen) is dict else frozen
    tag, content = frozen[0], frozen[1]
    if tag == "array":
        return _ARRAY(frozen[2], _DTYPES[content], frozen[3]).copy()
    if tag == "flat":
        return content[:]
    if tag in _NUMBERS:
        return _NUMBERS[tag](content)
    return (list if tag == "list" else tuple)(map(_thawed, content))


class _Scalars:
    """Reads numeric infos as pickles of format version 1 hold them. Nothing makes a new one."""

    _TYPES = (float, int, bool, np.float64, np.float32, np.bool_, np.int64, np.int32, np.uint8)
    _infos: dict[int, dict[Any, Any]] | None
    _packed: tuple[dict[int, list[str]], bytes, bytes]  # each env's keys, the types, the values

    def info(self, env_id: int) -> dict[Any, Any]:
        if self._infos is None:
            keys, codes, data = self._packed
            numbers = struct.unpack("<" + "".join("dq?dd?qqq"[code] for code in codes), data)
            values = (self._TYPES[code](x) for code, x in zip(codes, numbers, strict=True))
            self._infos = {i: dict(zip(own, values, strict=False)) for i, own in keys.items()}
        return self._infos[env_id].copy()
