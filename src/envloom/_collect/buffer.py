"""Stores the raw rows of a rollout as the steps gave them, until the user reads a field."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import fields
from typing import Any

import numpy as np

from envloom._data.layout import Array
from envloom._data.normalize.columns import NormalizedRows
from envloom._data.reader import Reader
from envloom._data.rows import MergedRows, Rows
from envloom._data.table import PickedRows

# From this many bytes in one observation, saving memory matters more than saving calls.
_LARGE_OBS_BYTES = 512
_CHUNK_BYTES, _CHUNK_STEPS = 32 * 2**20, 128  # the most that a _FramePool allocates at a time

_ROW_BYTES = 41  # a row's flags, reward, episode totals and levels
_BLOCK_BYTES = 400  # the least that the Python objects of one step take

# Reads the columns of a Rows that come before its observations and actions.
_plain_columns = operator.attrgetter(*(f.name for f in fields(Rows) if f.type == "Array"))

# The positions of the rows of a block whose env began a new episode, and those rows' final_obs.
_Finals = tuple[Array, list[Array]]


def bytes_per_step(num_envs: int, reader: Reader) -> int:
    """The least memory that a buffer needs for one step of the whole batch."""
    row = reader.obs_layout.row_bytes + reader.action_layout.row_bytes + _ROW_BYTES
    raw = 0 if reader.raw_columns is None else reader.raw_columns.row_bytes
    return num_envs * (row + raw) + _BLOCK_BYTES


class RolloutBuffer:
    """A list of blocks, each of which is the ``Rows`` of one step.

    Block 0 holds the rows that the rollout began with, and block ``t + 1`` the result of step
    ``t``. What the policy saw in a transition is therefore the ``obs`` of the block before. So each
    observation (a *frame*) is stored once, and ``final_obs`` only where an env began a new episode.

    Transitions are numbered by time, and then by env. A *cell* is a position in a flattened
    ``[T, N]`` array. The two numberings differ once an env has finished and has no more rows.

    Large frames are copied into a ``_FramePool``, and their block is then *trimmed*: replaced by
    one that has no observations, so that the step's own arrays can be freed.

    A pickled ``Rollout`` holds this object, so the names of its attributes are stored data.
    """

    def __init__(self, start: Rows, num_envs: int, obs_bytes: int, steps: int | None) -> None:
        self.num_envs = num_envs
        self._blocks, self._frames = [start], [start.obs]
        self._finals: dict[int, _Finals] = {}
        self._large = obs_bytes >= _LARGE_OBS_BYTES
        self._pool = _FramePool(num_envs, obs_bytes, steps) if self._large else None
        if self._large:
            self._trim(0)

    def __len__(self) -> int:
        return len(self._blocks) - 1

    @property
    def has_large_rows(self) -> bool:
        return self._large

    def add(self, rows: Rows) -> None:
        """Appends the result of the next step."""
        blocks, frames = self._blocks, self._frames
        blocks.append(rows)
        if self._pool is None:
            frames.append(rows.obs)
            return
        frames.append(self._pool.copy(rows.obs))
        # Other kinds of rows decode a column when it is first read, and trimming would decode them
        # all. Such a block has its frames swapped for the pooled copies instead, two steps later,
        # when the batch has stopped using it.
        if type(rows) in (Rows, PickedRows, MergedRows, NormalizedRows):
            self._trim(len(blocks) - 1)
        if len(blocks) > 2 and (old := blocks[-3]).obs:
            if blocks[-2].prev_obs is old.obs:
                blocks[-2].prev_obs = frames[-3]
            old.obs = frames[-3]

    def view(
        self,
        leaves: Callable[[list[Array]], list[Array]],
        rows: Callable[[Rows], Rows] = lambda rows: rows,
    ) -> RolloutBuffer:
        """A buffer over the same memory, whose frames and blocks have been through these."""
        view = RolloutBuffer.__new__(RolloutBuffer)
        vars(view).update(
            num_envs=self.num_envs,
            _large=self._large,
            _pool=None,
            _blocks=list(map(rows, self._blocks)),
            _frames=list(map(leaves, self._frames)),
            _finals={i: (kept, own and leaves(own)) for i, (kept, own) in self._finals.items()},
        )
        return view

    def drop_frames(self) -> None:
        """Frees large frames. ``obs`` and ``final_obs`` must not be called after this."""
        if self._large:
            self._blocks[:] = map(_without_frames, self._blocks)
            self._frames, self._finals, self._pool = [], {}, None

    def __getstate__(self) -> dict[str, Any]:
        for block in range(len(self._frames) if self._large else 0):
            self._trim(block)
        self._pool = None  # its unused rows are not worth storing
        return self.__dict__

    @functools.cached_property
    def count(self) -> int:
        """The number of transitions, fault rows included."""
        return int(self._starts[-1] - self._starts[1])

    @functools.cached_property
    def cells(self) -> Array:
        """The cell of each transition."""
        return np.arange(self.count) if self._is_full else self._cells_of(slice(1, None))

    @functools.cached_property
    def after(self) -> Rows:
        """The row that each transition produced. Its observations must not be read."""
        return _Joined(self._blocks, slice(1, None), None)

    @functools.cached_property
    def before(self) -> Rows:
        """The row that each transition's action was chosen on, likewise without observations."""
        return _Joined(self._blocks, slice(-1), None if self._is_full else self._sources)

    def obs(self, transitions: Array | None) -> list[Array]:
        """New columns with what the policy saw in these transitions (``None`` for all)."""
        if transitions is None and self._is_full:
            return list(map(np.concatenate, zip(*self._frames[:-1], strict=True)))
        return self._gather(self._sources if transitions is None else self._sources[transitions])

    def final_obs(self, transitions: Array | None) -> list[Array]:
        """New columns with what the actions of these transitions led to, before any reset."""
        if transitions is None:
            transitions = np.arange(self.count)
            columns = list(map(np.concatenate, zip(*self._frames[1:], strict=True)))
        else:
            columns = self._gather(transitions + self._starts[1])
        was_reset = self.after.auto_reset()[transitions].nonzero()[0]
        for block, chosen, rows in self._by_block(transitions[was_reset] + self._starts[1]):
            kept, finals = self._trim(block) if self._large else _finals_of(self._blocks[block])
            for column, final in zip(columns, finals, strict=True):
                column[was_reset[chosen]] = final[kept.searchsorted(rows)]
        return columns

    @functools.cached_property
    def _starts(self) -> Array:
        """The number of each block's first row, counting through all blocks, and then the total."""
        return np.cumsum([0] + [len(rows.flags) for rows in self._blocks])

    @property
    def _is_full(self) -> bool:
        """Whether every env took every step, so that a transition's number is its cell."""
        return self.count == len(self) * self.num_envs

    @functools.cached_property
    def _sources(self) -> Array:
        """For each transition, the number of the row that its action was chosen on."""
        return self.cells if self._is_full else self._cells_of(slice(-1)).searchsorted(self.cells)

    def _cells_of(self, span: slice) -> Array:
        """The cells of the rows in these blocks, if the first of the blocks is at time 0."""
        sizes = np.diff(self._starts)[span]
        ids = _Joined(self._blocks, span, None).env_id
        cells: Array = np.repeat(np.arange(len(sizes)), sizes) * self.num_envs + ids
        return cells

    def _trim(self, block: int) -> _Finals:
        """Drops a block's observations, except the final ones of ended episodes. Returns those."""
        if block not in self._finals:
            rows = self._blocks[block]
            self._finals[block], self._blocks[block] = _finals_of(rows), _without_frames(rows)
        return self._finals[block]

    def _gather(self, numbers: Array) -> list[Array]:
        """New columns with the frames of the rows that have these numbers."""
        if len(numbers) and not self._large:  # copying all is faster than visiting each block
            joined = map(np.concatenate, zip(*self._frames, strict=True))
            return [column.take(numbers, 0) for column in joined]
        columns = [np.empty((len(numbers), *c.shape[1:]), c.dtype) for c in self._frames[0]]
        for block, chosen, rows in self._by_block(numbers):
            for column, frames in zip(columns, self._frames[block], strict=True):
                column[chosen] = frames[rows]
        return columns

    def _by_block(self, numbers: Array) -> Iterator[tuple[int, Array, Array]]:
        """Yields each block that has some of these rows, and their places in ``numbers`` and it."""
        if not len(numbers):
            return
        order = numbers.argsort(kind="stable")
        edges = numbers[order].searchsorted(self._starts)
        for block in np.flatnonzero(np.diff(edges)).tolist():
            chosen = order[edges[block] : edges[block + 1]]
            yield block, chosen, numbers[chosen] - self._starts[block]


class _FramePool:
    """Copies frames into a few large arrays, which the system can back with huge pages.

    Keeping each step's own array instead costs a page fault for every 4 KiB, which is a third of
    the time of a Procgen step.
    """

    def __init__(self, num_envs: int, obs_bytes: int, steps: int | None) -> None:
        self._steps_left = math.inf if steps is None else steps
        self._chunk_steps = min(max(_CHUNK_BYTES // max(num_envs * obs_bytes, 1), 1), _CHUNK_STEPS)
        self._free: list[Array] = []

    def copy(self, columns: list[Array]) -> list[Array]:
        count = len(columns[0])
        if not self._free or len(self._free[0]) < count:
            rows = int(min(self._chunk_steps, self._steps_left)) * count
            self._free = [np.empty((rows, *c.shape[1:]), c.dtype) for c in columns]
        self._steps_left -= 1
        copies = [free[:count] for free in self._free]
        self._free = [free[count:] for free in self._free]
        for copy, column in zip(copies, columns, strict=True):
            copy[...] = column
        return copies


class _Joined(Rows):
    """The rows of a span of blocks, end to end. A column is joined when it is first read.

    Args:
        kept: The positions of the rows to keep, or ``None`` for all.
    """

    __slots__ = ("_blocks", "_kept", "_span")

    def __init__(self, blocks: list[Rows], span: slice, kept: Array | None) -> None:
        # This is the buffer's own list. A copy would keep blocks alive after they are trimmed.
        self._blocks, self._span, self._kept, self.opening = blocks, span, kept, False

    def __getattr__(self, name: str) -> Any:
        if name not in Rows.__slots__:
            raise AttributeError(name)
        parts = [getattr(rows, name) for rows in self._blocks[self._span]]
        nested = isinstance(parts[0], list)
        value = list(map(self._join, zip(*parts, strict=True))) if nested else self._join(parts)
        setattr(self, name, value)
        return value

    def __reduce__(self) -> tuple[Any, ...]:
        return _Joined, (self._blocks, self._span, self._kept)

    def _join(self, parts: Any) -> Array:
        column: Array = np.concatenate(parts)
        return column if self._kept is None else column.take(self._kept, 0)


def _finals_of(rows: Rows) -> _Finals:
    was_reset = rows.auto_reset().nonzero()[0]
    columns = rows.final_obs if len(was_reset) else []
    return was_reset, [column.take(was_reset, 0) for column in columns]


def _without_frames(rows: Rows) -> Rows:
    return Rows(*_plain_columns(rows), [], [], [], rows.action)  # type: ignore[call-arg]
