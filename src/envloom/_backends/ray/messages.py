"""The messages between the caller and an actor, which copy rows between their two tables.

A message is one frame, which holds a pickled *head* and then raw rows.

- A request's head is a command for the worker, the fields of its ``Tag``, and at first the table's
  layout. Any of them may be ``None``. Its rows are the actions.
- An answer's head is the worker's replies, its ``Loss`` if it was lost, and any warnings. Its rows
  are the results of each reply in turn.
"""

from __future__ import annotations

import math
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from envloom._backends.process.wire import LENGTH
from envloom._data.layout import Array
from envloom._data.rows import AUTO_RESET
from envloom._data.table import Format

Where: TypeAlias = slice | list[int]  # some rows of a table
_Places: TypeAlias = list[tuple[int, int]]  # each column's offset, and the bytes of one row

_HEAD_AT = 2 * LENGTH.size  # after the length of the frame, and that of the head


def pack(head: Any, rows: Sequence[Array] = ()) -> bytes:
    """As ``wire.frame``, but it copies the rows only once."""
    pickled = pickle.dumps(head)
    length = LENGTH.size + len(pickled) + sum(part.nbytes for part in rows)
    parts: tuple[Any, ...] = (LENGTH.pack(length), LENGTH.pack(len(pickled)), pickled, *rows)
    return b"".join(parts)


def unpack(frame: bytes | memoryview) -> tuple[Any, Array]:
    """The head, and a view of the rows' bytes."""
    end = _HEAD_AT + LENGTH.unpack_from(frame, LENGTH.size)[0]
    return pickle.loads(frame[_HEAD_AT:end]), np.frombuffer(frame, np.uint8)[end:]


class TableLayout(NamedTuple):
    """Where a table's numeric columns lie, in plain numbers, so that an actor needs no spaces."""

    size: int
    num_envs: int
    actions: _Places
    results: _Places  # flags first
    finals: _Places  # the columns of final_obs

    @classmethod
    def of(cls, form: Format) -> TableLayout:
        def places(*columns: tuple[tuple[int, ...], np.dtype[Any], int]) -> _Places:
            numeric = (column for column in columns if not column[1].hasobject)
            return [(at, math.prod(shape[1:]) * dtype.itemsize) for shape, dtype, at in numeric]

        totals = form.episode_return, form.episode_length
        results = places(form.flags, form.reward, *totals, form.level, form.final_level, *form.obs)
        finals = places(*form.final_obs)
        return cls(form.size, len(form.env_id), places(*form.action), results, finals)


class RowCopier:
    """Takes rows out of a table's memory as bytes, and puts such bytes into it."""

    def __init__(self, layout: TableLayout, memory: Any) -> None:
        self.layout, count = layout, layout.num_envs
        whole = np.frombuffer(memory, np.uint8)
        self._actions, self._results, self._finals = (
            [whole[at : at + count * width].reshape(count, width) for at, width in places if width]
            for places in (layout.actions, layout.results, layout.finals)
        )
        self._flags, self._ids = self._results[0][:, 0], np.arange(count)

    def actions(self, where: Where) -> list[Array]:
        return [column[where] for column in self._actions]

    def put_actions(self, where: Where, data: Array) -> None:
        _put(self._actions, where, data)

    def results(self, where: Where) -> list[Array]:
        """``final_obs`` is sent only for the envs that started anew, since no other has one."""
        parts = [column[where] for column in self._results]
        if was_reset := self._auto_reset(where):
            parts += [column[was_reset] for column in self._finals]
        return parts

    def put_results(self, where: Where, data: Array) -> Array:
        """Puts in what ``results`` gave at the other end, and returns the rest of ``data``."""
        data = _put(self._results, where, data)
        was_reset = self._auto_reset(where)
        return _put(self._finals, was_reset, data) if was_reset else data

    def _auto_reset(self, where: Where) -> list[int]:
        flags = self._flags[where]
        return self._ids[where][AUTO_RESET.take(flags)].tolist() if np.count_nonzero(flags) else []


def _put(columns: list[Array], where: Where, data: Array) -> Array:
    count, start = where.stop - where.start if isinstance(where, slice) else len(where), 0
    for column in columns:
        end = start + count * column.shape[1]
        column[where] = data[start:end].reshape(count, -1)
        start = end
    return data[start:]
