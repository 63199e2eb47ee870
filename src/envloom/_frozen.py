"""Python objects as immutable snapshots, which cross processes and thaw into a fresh copy."""

from __future__ import annotations

import functools
import pickle
import struct
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from envloom import _pickling as pickling
from envloom._errors import Misfit, summary

# None and text are their own snapshots. Bytes are a pickle, or a packed dict of numbers.
Frozen: TypeAlias = bytes | str | None

_PACKED = 0  # the first byte of a packed dict; that of a pickle is 0x80
_HEADER = struct.Struct("<BI")
_CODES: dict[type, str] = {
    float: "d",
    int: "q",
    bool: "?",
    np.float64: "d",
    np.float32: "d",
    np.bool_: "?",
    np.int64: "q",
    np.int32: "q",
    np.uint8: "q",
}


def freeze(value: Any, name: str) -> Frozen:
    """A snapshot of something that the caller gives to an env. Raises ``Misfit`` if it has none."""
    if value is None or type(value) is str:
        return value
    try:
        return pickling.dumps(value)
    except Exception as error:
        if isinstance(value, dict):
            for key, item in value.items():
                if item is not value:
                    freeze(item, f"{name}[{key!r}]")
        raise Misfit(f"{name} cannot be pickled ({summary(error)})") from None


def freeze_result(value: Any, name: str) -> Frozen:
    """A snapshot of something that an env gives back, by the faster pickler where it will do."""
    if value is None or type(value) is str:
        return value
    try:
        return pickle.dumps(value, 4)
    except Exception:
        return freeze(value, name)


def thaw(frozen: Frozen) -> Any:
    return pickling.loads(frozen) if isinstance(frozen, bytes) else frozen


def freeze_info(info: Any) -> Frozen:
    """A snapshot of an info dict; ``None`` for an empty one.

    Most infos are a few numbers. Pickle needs 2.5 us for each NumPy scalar, which is a fifth of
    a HalfCheetah step; ``struct`` packs the whole dict in less.
    """
    if type(info) is dict:
        if not info:
            return None
        values = info.values()
        packer = _packer(*info, *map(type, values))
        if packer is not None:
            try:
                return packer[0] + packer[1](*values)
            except struct.error:  # an int beyond 64 bits
                pass
    elif not isinstance(info, Mapping):
        raise Misfit(f"info must be a dict, got {type(info).__name__}")
    return freeze_result(info, "info")


def thaw_info(frozen: Frozen) -> Any:
    if not isinstance(frozen, bytes):
        return {}
    if frozen[0] != _PACKED:
        return pickling.loads(frozen)
    start = _HEADER.size + _HEADER.unpack_from(frozen)[1]
    keys, types, unpack = _unpacker(frozen[_HEADER.size : start])
    values = unpack(frozen, start)
    return {key: kind(value) for key, kind, value in zip(keys, types, values, strict=True)}


def _struct(types: tuple[type, ...]) -> struct.Struct:
    return struct.Struct("<" + "".join(_CODES[kind] for kind in types))


@functools.lru_cache(maxsize=256)
def _packer(*keys_then_types: Any) -> tuple[bytes, Callable[..., bytes]] | None:
    half = len(keys_then_types) // 2
    keys, types = keys_then_types[:half], keys_then_types[half:]
    if not all(type(key) is str for key in keys) or not all(kind in _CODES for kind in types):
        return None
    schema = pickle.dumps((keys, types))
    return _HEADER.pack(_PACKED, len(schema)) + schema, _struct(types).pack


@functools.lru_cache(maxsize=256)
def _unpacker(schema: bytes) -> tuple[tuple[str, ...], tuple[type, ...], Callable[..., Any]]:
    keys, types = pickle.loads(schema)
    return keys, types, _struct(types).unpack_from
