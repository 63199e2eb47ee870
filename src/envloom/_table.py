"""The memory in which a back end keeps each env's row, and copies out of it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from envloom._layout import OBJECT, Array, Layout
from envloom._rows import RESTARTED, Rows

_CACHE_LINE = 64
_WORTH_PICKING = 64 * 1024  # bytes of final_obs, above which only the rows that count are copied
_F64, _I64, _U8 = np.dtype(np.float64), np.dtype(np.int64), np.dtype(np.uint8)

# A column's shape, dtype and offset in bytes. An object column lives apart, and its "offset" is
# its place among the object columns of its direction.
_Place: TypeAlias = tuple[tuple[int, ...], np.dtype[Any], int]


class Format:
    """Where each column lies in one block of bytes. ``final_obs`` comes last."""

    def __init__(self, obs: Layout, action: Layout, num_envs: int) -> None:
        self.obs_layout, self.action_layout = obs, action
        self.env_id = np.arange(num_envs, dtype=np.int64)
        self.size = self.objects_out = 0
        self.flags = self._place((), _U8)
        self.reward = self._place((), _F64)
        self.episode_return = self._place((), _F64)
        self.episode_length = self._place((), _I64)
        self.level = self._place((), _I64)
        self.final_level = self._place((), _I64)
        self.action = [self._place(leaf.shape, leaf.dtype) for leaf in action.leaves]
        self.objects_out = 0
        self.info = self._place((), OBJECT)
        self.final_info = self._place((), OBJECT)
        self.obs = [self._place(leaf.shape, leaf.dtype) for leaf in obs.leaves]
        self.size_without_final = self.size
        self.final_obs = [self._place(leaf.shape, leaf.dtype) for leaf in obs.leaves]

    def _place(self, row: tuple[int, ...], dtype: np.dtype[Any]) -> _Place:
        shape = (len(self.env_id), *row)
        if dtype == OBJECT:
            self.objects_out += 1
            return shape, dtype, self.objects_out - 1
        offset = self.size
        self.size += -(-math.prod(shape) * dtype.itemsize // _CACHE_LINE) * _CACHE_LINE
        return shape, dtype, offset


class Table:
    """The columns of ``Rows`` that envs fill, written in place call after call.

    Args:
        buffer: ``form.size`` bytes for the numeric columns, which processes may share. Object
            columns are private to each process.
    """

    def __init__(self, form: Format, buffer: Any = None) -> None:
        self.form = form
        self.obs_layout, self.action_layout = form.obs_layout, form.action_layout
        self._bytes = memoryview(bytearray(form.size) if buffer is None else buffer)
        self.flags = self._column(form.flags)
        self.reward = self._column(form.reward)
        self.episode_return = self._column(form.episode_return)
        self.episode_length = self._column(form.episode_length)
        self.level = self._column(form.level)
        self.final_level = self._column(form.final_level)
        self.info = self._column(form.info)
        self.final_info = self._column(form.final_info)
        self.obs = list(map(self._column, form.obs))
        self.final_obs = list(map(self._column, form.final_obs))
        self.action = list(map(self._column, form.action))
        # What shared memory cannot carry, toward the envs and back.
        self.objects_in = [column for column in self.action if column.dtype == OBJECT]
        self.objects_out = [self.info, self.final_info]
        self.objects_out += [c for c in self.obs + self.final_obs if c.dtype == OBJECT]
        self._without_final = self._bytes[: form.size_without_final]
        numeric = all(column.dtype != OBJECT for column in self.final_obs)
        self._large_finals = numeric and form.size - form.size_without_final > _WORTH_PICKING
        self._flag_bytes, self._no_flags = self.flags.data, self.flags.size * b"\0"

    def _column(self, place: _Place) -> Array:
        shape, dtype, offset = place
        if dtype == OBJECT:
            return np.full(shape, None, OBJECT)
        return np.frombuffer(self._bytes, dtype, math.prod(shape), offset).reshape(shape)

    def write_actions(self, ids: Array | None, actions: Sequence[Array]) -> None:
        where = ... if ids is None else ids
        for index, column in enumerate(self.action):
            column[where] = actions[index]

    def read(self, ids: Array | None) -> Rows:
        """A copy of these envs' rows (``None``: all), with ``prev_obs`` left to the ledger."""
        if ids is None and not self.objects_in:
            objects = [column.copy() for column in self.objects_out]
            return self.read_all(lambda: objects)
        index = self.form.env_id if ids is None else ids
        flags = self.flags.take(index)
        level = final_level = self.level.take(index)
        info = final_info = self.info.take(index)
        obs = final_obs = [column.take(index, 0) for column in self.obs]
        if np.count_nonzero(flags):
            final_level = self.final_level.take(index)
            final_info = self.final_info.take(index)
            final_obs = [column.take(index, 0) for column in self.final_obs]
        return Rows(
            index,
            flags,
            self.reward.take(index),
            self.episode_return.take(index),
            self.episode_length.take(index),
            level,
            final_level,
            info,
            final_info,
            obs,
            final_obs,
            obs,
            [column.take(index, 0) for column in self.action],
        )

    def read_all(self, objects: Callable[[], list[Array]]) -> Rows:
        """Every row, in one copy. ``objects`` gives ``objects_out``, if and when it is wanted."""
        if self._flag_bytes.tobytes() == self._no_flags:
            return _Snapshot(self.form, bytearray(self._without_final), objects)
        if not self._large_finals:
            return _Snapshot(self.form, bytearray(self._bytes), objects)
        rows = _Snapshot(self.form, bytearray(self._without_final), objects)
        restarted = np.flatnonzero(RESTARTED.take(rows.flags))
        rows.finals = restarted, [column.take(restarted, 0) for column in self.final_obs]
        return rows


class _Snapshot(Rows):
    """Rows over a copy of a table's bytes. Columns that few read are made on first use."""

    __slots__ = ("_data", "_form", "_objects", "_source", "finals")

    def __init__(self, form: Format, data: bytearray, source: Callable[[], list[Array]]) -> None:
        self._form, self._data, self._source = form, data, source
        self._objects: list[Array] | None = None
        self.finals: tuple[Array, list[Array]] | None = None  # some rows of final_obs, by index
        self.env_id, self.opening = form.env_id, False
        shape, dtype, offset = form.flags
        self.flags = np.ndarray(shape, dtype, data, offset)
        shape, dtype, offset = form.reward
        self.reward = np.ndarray(shape, dtype, data, offset)
        self.obs = self.prev_obs = list(map(self._column, form.obs))

    def __getattr__(self, name: str) -> Any:
        if name not in Rows.__slots__:
            raise AttributeError(name)
        place = getattr(self._form, name)
        if name == "final_obs":
            value: Any = self._final_obs()
        else:
            value = list(map(self._column, place)) if type(place) is list else self._column(place)
        setattr(self, name, value)
        return value

    def __reduce__(self) -> Any:
        return Rows, tuple(getattr(self, field.name) for field in dataclasses.fields(self))

    def _final_obs(self) -> list[Array]:
        if self.finals is not None:
            index, parts = self.finals
            columns = [np.zeros_like(column) for column in self.obs]
            for column, part in zip(columns, parts, strict=True):
                column[index] = part
            return columns
        # Where final_obs takes no bytes, as when it is all text, the whole is always there.
        whole = len(self._data) == self._form.size
        return list(map(self._column, self._form.final_obs)) if whole else self.obs

    def _column(self, place: _Place) -> Array:
        shape, dtype, offset = place
        if not dtype.hasobject:
            return np.ndarray(shape, dtype, self._data, offset)
        if self._objects is None:
            self._objects = self._source()
        return self._objects[offset]
