"""The block of memory into which envs write their rows, and the copy that each call takes of it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from envloom._data.copier import copier
from envloom._data.infos import ObjectCells, unpack
from envloom._data.layout import OBJECT, Array, Layout
from envloom._data.rows import Lazy, LazyRows, Rows

_CACHE_LINE = 64
_WORTH_PICKING = 64 * 1024  # bytes of final_obs, above which only its valid rows are copied
_F64, _I64, _U8 = np.dtype(np.float64), np.dtype(np.int64), np.dtype(np.uint8)

# A column's shape, dtype and offset in bytes. An object column is not in the block, and its
# "offset" is its index in ObjectCells.
_Place: TypeAlias = tuple[tuple[int, ...], np.dtype[Any], int]


class Format:
    """Where each column lies in one block of bytes.

    The columns that are read at every step come first, up to ``rest_start``. The others follow, so
    that one copy takes them all. ``final_obs`` is last, since most steps need no copy of it.

    Attributes:
        objects_out: The number of object columns that envs fill: infos and shapeless leaves.
    """

    def __init__(self, obs: Layout, action: Layout, num_envs: int) -> None:
        self.obs_layout, self.action_layout = obs, action
        self.env_id = np.arange(num_envs, dtype=np.int64)
        self.size = self.objects_out = 0
        self.flags = self._place((), _U8)
        self.reward = self._place((), _F64)
        self.info = self._place((), OBJECT)
        self.final_info = self._place((), OBJECT)
        self.obs = [self._place(leaf.shape, leaf.dtype) for leaf in obs.leaves]
        self.rest_start = self.size
        self.episode_return = self._place((), _F64)
        self.episode_length = self._place((), _I64)
        self.level = self._place((), _I64)
        self.final_level = self._place((), _I64)
        self.action = [self._place(leaf.shape, leaf.dtype, False) for leaf in action.leaves]
        self.size_without_final = self.size
        self.final_obs = [self._place(leaf.shape, leaf.dtype) for leaf in obs.leaves]

    def _place(self, row: tuple[int, ...], dtype: np.dtype[Any], out: bool = True) -> _Place:
        shape = (len(self.env_id), *row)
        if dtype == OBJECT:
            self.objects_out += out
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
        self.obs = list(map(self._column, form.obs))
        self.final_obs = list(map(self._column, form.final_obs))
        self.action = list(map(self._column, form.action))
        # Shapeless actions. Shared memory cannot hold them, so a back end sends them in a message.
        self.objects_in = [column for column in self.action if column.dtype == OBJECT]
        self._copiers = list(map(copier, self.obs))
        self._rest = self._bytes[form.rest_start :]
        self._without_final = self._bytes[form.rest_start : form.size_without_final]
        self._shapeless = form.objects_out > 2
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

    def read(self, ids: Array | None, cells: Sequence[ObjectCells | bytes]) -> Rows:
        """A copy of these envs' rows (``None``: all). ``EnvStatus`` fills in ``prev_obs`` later.

        Args:
            cells: The objects that each shard returned from this call, possibly still packed.
                They are unpacked only if an info or a shapeless leaf is read.
        """
        if ids is None and not self.objects_in:
            return self.read_all(cells)
        rows = PickedRows.__new__(PickedRows)
        rows.form = form = self.form
        rows.env_id = index = form.env_id if ids is None else ids
        rows.opening, rows.cells, rows.objects = False, cells, None

        def picked(columns: list[Array], places: list[_Place]) -> list[Array]:
            pairs = zip(columns, places, strict=True)
            return [rows.unpacked(p) if p[1].hasobject else c.take(index, 0) for c, p in pairs]

        rows.flags = self.flags.take(index)
        rows.reward = self.reward.take(index)
        rows.episode_return = self.episode_return.take(index)
        rows.episode_length = self.episode_length.take(index)
        rows.level = rows.final_level = self.level.take(index)
        rows.obs = rows.final_obs = rows.prev_obs = picked(self.obs, form.obs)
        rows.action = [column.take(index, 0) for column in self.action]
        if np.count_nonzero(rows.flags):
            rows.final_level = self.final_level.take(index)
            rows.final_obs = picked(self.final_obs, form.final_obs)
        return rows

    def read_all(self, cells: Sequence[ObjectCells | bytes]) -> Rows:
        """The fast path of ``read``: for every row, when no action is shapeless."""
        rows = _Snapshot.__new__(_Snapshot)
        rows.form = form = self.form
        rows.env_id, rows.opening, rows.cells = form.env_id, False, cells
        rows.objects = rows.finals = None
        rows.flags = self.flags.copy()
        rows.reward = self.reward.copy()
        if self._flag_bytes.tobytes() == self._no_flags:
            rows.rest = bytearray(self._without_final)
        elif self._large_finals:
            rows.rest = bytearray(self._without_final)
            was_reset = rows.auto_reset().nonzero()[0]
            rows.finals = was_reset, [column.take(was_reset, 0) for column in self.final_obs]
        else:
            rows.rest = bytearray(self._rest)
        rows.obs = rows.prev_obs = obs = []
        for copy in self._copiers:
            obs.append(copy())
        if self._shapeless:
            for index, place in enumerate(form.obs):
                if place[1].hasobject:
                    obs[index] = rows.column(place)
        return rows


def _from_bytes(name: str) -> Any:
    return Lazy(lambda rows: rows.column(getattr(rows.form, name)))


class _Packed(LazyRows):
    """Rows whose object columns stay packed until one is read."""

    __slots__ = ("cells", "form", "objects")
    form: Format
    cells: Sequence[ObjectCells | bytes]
    objects: ObjectCells | None  # the cells of all shards, once they are unpacked

    info: Any = Lazy(lambda rows: rows.unpacked(rows.form.info))
    final_info: Any = Lazy(lambda rows: rows.unpacked(rows.form.final_info))

    def unpacked(self, place: _Place) -> Array:
        if self.objects is None:
            self.objects = unpack(self.cells, self.form.objects_out)
        values = map(self.objects[place[2]].get, self.env_id.tolist())
        return np.fromiter(values, OBJECT, len(self.env_id))


class PickedRows(_Packed):
    """Some rows of a table. Each numeric column has been copied at once."""


class _Snapshot(_Packed):
    """All rows of a table. Seldom-read columns are made on first use, from one copy of bytes."""

    __slots__ = ("finals", "rest")
    rest: bytearray  # the table from form.rest_start on; final_obs may be left off
    finals: tuple[Array, list[Array]] | None  # a large final_obs: which rows, and their values

    episode_return = _from_bytes("episode_return")
    episode_length = _from_bytes("episode_length")
    level = _from_bytes("level")
    final_level = _from_bytes("final_level")
    action: Any = Lazy(lambda rows: list(map(rows.column, rows.form.action)))
    final_obs: Any = Lazy(lambda rows: rows.unpacked_finals())

    def unpacked_finals(self) -> list[Array]:
        if self.finals is not None:
            index, parts = self.finals
            columns = [np.zeros(column.shape, column.dtype) for column in self.obs]
            for column, part in zip(columns, parts, strict=True):
                column[index] = part
            return columns
        # If final_obs was left off, no env was reset. One that is all text takes no bytes.
        whole = self.form.rest_start + len(self.rest) == self.form.size
        return list(map(self.column, self.form.final_obs)) if whole else self.obs

    def column(self, place: _Place) -> Array:
        shape, dtype, offset = place
        if dtype.hasobject:
            return self.unpacked(place)
        return np.ndarray(shape, dtype, self.rest, offset - self.form.rest_start)
