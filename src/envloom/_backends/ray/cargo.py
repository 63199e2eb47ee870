"""The messages between the caller and an actor, and the rows of their two tables within them."""

from __future__ import annotations

import math
import pickle
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from envloom._data.layout import Array
from envloom._data.rows import RESTARTED
from envloom._data.table import Format

Where: TypeAlias = slice | list[int]
_Places: TypeAlias = list[tuple[int, int]]  # each column's offset, and the bytes of one row

_LENGTHS = struct.Struct("<QQ")  # of what follows: a pickled head, and raw rows
HEADER_BYTES = _LENGTHS.size


def pack(head: Any, rows: Sequence[Any] = ()) -> bytes:
    pickled = pickle.dumps(head)
    lengths = _LENGTHS.pack(len(pickled), sum(part.nbytes for part in rows))
    return b"".join((lengths, pickled, *rows))


def length_of(header: bytes | memoryview) -> int:
    """That of the whole message."""
    head, rows = _LENGTHS.unpack_from(header)
    return int(HEADER_BYTES + head + rows)


def unpack(message: bytes | memoryview) -> tuple[Any, Array]:
    """The head, and a view of the rows' bytes."""
    end = HEADER_BYTES + _LENGTHS.unpack_from(message)[0]
    return pickle.loads(message[HEADER_BYTES:end]), np.frombuffer(message, np.uint8)[end:]


class Outline(NamedTuple):
    """A table's numeric columns as plain numbers, so that an actor need not load the spaces."""

    size: int
    num_envs: int
    actions: _Places
    results: _Places  # flags first
    finals: _Places

    @classmethod
    def of(cls, form: Format) -> Outline:
        def places(*columns: tuple[tuple[int, ...], np.dtype[Any], int]) -> _Places:
            numeric = (column for column in columns if not column[1].hasobject)
            return [(at, math.prod(shape[1:]) * dtype.itemsize) for shape, dtype, at in numeric]

        totals = form.episode_return, form.episode_length
        results = places(form.flags, form.reward, *totals, form.level, form.final_level, *form.obs)
        finals = places(*form.final_obs)
        return cls(form.size, len(form.env_id), places(*form.action), results, finals)


class Columns:
    """Takes rows out of a table's memory, and puts them into another's."""

    def __init__(self, outline: Outline, memory: Any) -> None:
        self.outline, count = outline, outline.num_envs
        whole = np.frombuffer(memory, np.uint8)
        self._actions, self._results, self._finals = (
            [whole[at : at + count * width].reshape(count, width) for at, width in places if width]
            for places in (outline.actions, outline.results, outline.finals)
        )
        self._flags, self._ids = self._results[0][:, 0], np.arange(count)

    def actions(self, where: Where) -> list[Array]:
        return [column[where] for column in self._actions]

    def put_actions(self, where: Where, data: Array) -> None:
        _put(self._actions, where, data)

    def results(self, where: Where) -> list[Array]:
        """``final_obs`` goes only for the rows in which it counts."""
        parts = [column[where] for column in self._results]
        if restarted := self._restarted(where):
            parts += [column[restarted] for column in self._finals]
        return parts

    def put_results(self, where: Where, data: Array) -> Array:
        """Returns what is left of ``data``."""
        data = _put(self._results, where, data)
        restarted = self._restarted(where)
        return _put(self._finals, restarted, data) if restarted else data

    def _restarted(self, where: Where) -> list[int]:
        flags = self._flags[where]
        return self._ids[where][RESTARTED.take(flags)].tolist() if np.count_nonzero(flags) else []


def _put(columns: list[Array], where: Where, data: Array) -> Array:
    count, start = where.stop - where.start if isinstance(where, slice) else len(where), 0
    for column in columns:
        end = start + count * column.shape[1]
        column[where] = data[start:end].reshape(count, -1)
        start = end
    return data[start:]
