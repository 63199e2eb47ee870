"""What a call to a shard gives besides numbers in the table: infos and shapeless leaves."""

from __future__ import annotations

import functools
import marshal
import struct
from typing import Any, TypeAlias

import numpy as np

from envloom._errors import EnvError, Misfit
from envloom._frozen import Frozen, freeze_result, thaw
from envloom._layout import Array

# Immutable types, so that a shallow copy of a dict of them is a snapshot; and how each is packed.
SCALARS: dict[type, str] = {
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
_TYPES = list(SCALARS)
_HEADER = struct.Struct("<BI")  # 0, which no pickle begins with, and the length of the schema


# By env id: copies of the infos that hold only SCALARS; and all else, if there is any, frozen, for
# each of the table's objects_out.
Parcel: TypeAlias = tuple[dict[int, dict[Any, Any]], list[dict[int, Frozen]] | None]


class Packer:
    """Makes a worker's parcels into bytes.

    Most infos are a few NumPy scalars, with the same keys at every step. Pickle needs 2.5 us for
    each, a fifth of a HalfCheetah step in all; one ``struct`` call packs those of every env.
    """

    def __init__(self) -> None:
        self._form: list[Any] = []
        self._learn({}, [])

    def pack(self, parcel: Parcel) -> bytes:
        """A header, the schema of the scalars, their values, and then what is frozen, if any."""
        scalars, frozen = parcel
        form: list[Any] = []
        values: list[Any] = []
        for env_id, info in scalars.items():
            form.append(env_id)
            form += info
            values += info.values()
        form += map(type, values)
        try:
            if form != self._form:
                self._learn(scalars, values)
                self._form = form
            packed = self._prefix + self._pack(*values)
        except struct.error:  # an int beyond 64 bits, or a key that is not text
            first, *others = frozen or [{}]
            first.update({i: _pickled(i, info) for i, info in scalars.items()})
            return self.pack(({}, [first, *others]))
        return packed if frozen is None else packed + marshal.dumps(frozen)

    def _learn(self, scalars: dict[int, dict[Any, Any]], values: list[Any]) -> None:
        keys = {env_id: list(info) for env_id, info in scalars.items()}
        if not all(type(key) is str for own in keys.values() for key in own):
            raise struct.error
        codes = bytes(map(_TYPES.index, map(type, values)))
        schema = marshal.dumps((keys, codes))
        self._prefix, self._pack = _HEADER.pack(0, len(schema)) + schema, _struct(codes).pack


class _Scalars:
    """Stands in the info column for each env whose info it holds, and unpacks them on first use."""

    def __init__(self, infos: dict[int, dict[Any, Any]] | None, packed: Any = None) -> None:
        self._infos, self._packed = infos, packed

    def info(self, env_id: int) -> dict[Any, Any]:
        if self._infos is None:
            keys, codes, data = self._packed
            pairs = zip(codes, _struct(codes).unpack(data), strict=True)
            values = (_TYPES[code](value) for code, value in pairs)
            self._infos = {i: dict(zip(own, values, strict=False)) for i, own in keys.items()}
        return self._infos[env_id].copy()


def unpack(parcel: Parcel | bytes, columns: list[Array]) -> None:
    """Writes a parcel into the columns ``objects_out``, the first of which is ``info``."""
    if isinstance(parcel, bytes):
        start = _HEADER.size + _HEADER.unpack_from(parcel)[1]
        ids, codes = _schema(parcel[_HEADER.size : start])
        end = start + _struct(codes).size
        scalars = _Scalars(None, (ids, codes, parcel[start:end]))
        frozen = marshal.loads(parcel[end:]) if end < len(parcel) else None
    else:
        ids, frozen = parcel
        scalars = _Scalars(ids)
    if ids:
        columns[0][list(ids)] = scalars
    for column, values in zip(columns, frozen or (), strict=False):
        if values:
            column[list(values)] = list(values.values())


def thaw_info(cell: Frozen | _Scalars, env_id: int) -> Any:
    """A new dict from a cell of an info column."""
    if isinstance(cell, _Scalars):
        return cell.info(env_id)
    return {} if cell is None else thaw(cell)


def _pickled(env_id: int, info: dict[Any, Any]) -> Frozen:
    try:
        return freeze_result(info, "info")
    except Misfit as error:
        raise EnvError(env_id, f"returned a bad value in step(): {error}") from None


_schema = functools.lru_cache(maxsize=64)(marshal.loads)


@functools.lru_cache(maxsize=64)
def _struct(codes: bytes) -> struct.Struct:
    return struct.Struct("<" + "".join(SCALARS[_TYPES[code]] for code in codes))
