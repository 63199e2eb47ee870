"""The raw rows of a rollout, kept as the steps gave them until a field is asked for."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from envloom._data.layout import Array, Layout
from envloom._data.rows import MergedRows, Rows
from envloom._data.table import PickedRows

_LARGE = 512  # bytes of one observation, from which memory matters more than calls do
_PIECE_BYTES, _PIECE_STEPS = 32 * 2**20, 128  # the most that a reel allocates at a time

_ROW_BYTES = 41  # of a row's flags, reward, totals and levels
_BLOCK_BYTES = 400  # the least that the Python objects of one step take

# The positions of a block's restarted rows, and their final_obs.
_Finals = tuple[Array, list[Array]]


def bytes_per_step(num_envs: int, obs: Layout, action: Layout) -> int:
    """The least that a tape keeps for a step of the whole batch."""
    return num_envs * (obs.row_bytes + action.row_bytes + _ROW_BYTES) + _BLOCK_BYTES


class RolloutBuffer:
    """Block 0 holds the rows that the rollout began with, and block ``t + 1`` those of step ``t``.

    A transition's ``obs`` lies in the block before its own. So each frame is kept once, and a
    ``final_obs`` apart from it only where an env started anew. Transitions are numbered by time,
    and then by env.
    """

    def __init__(self, start: Rows, num_envs: int, obs_bytes: int, steps: int | None) -> None:
        self.num_envs = num_envs
        self._blocks, self._frames = [start], [start.obs]
        self._finals: dict[int, _Finals] = {}
        self._large = obs_bytes >= _LARGE
        self._reel = _Reel(num_envs, obs_bytes, steps)
        if self._large:
            self._trim(0)

    def __len__(self) -> int:
        return len(self._blocks) - 1

    @property
    def has_large_rows(self) -> bool:
        return self._large

    def add(self, rows: Rows) -> None:
        blocks, frames = self._blocks, self._frames
        blocks.append(rows)
        if not self._large:
            frames.append(rows.obs)
            return
        frames.append(self._reel.copy(rows.obs))
        # A snapshot makes its columns on first use, and trimming would make them all. It trades
        # its frames for their copies instead, once the ledger has let go of them.
        if type(rows) in (Rows, PickedRows, MergedRows):
            self._trim(len(blocks) - 1)
        if len(blocks) > 2 and (old := blocks[-3]).obs:
            if blocks[-2].prev_obs is old.obs:
                blocks[-2].prev_obs = frames[-3]
            old.obs = frames[-3]

    def drop_frames(self) -> None:
        """Frees large observations, which nobody will ask for again."""
        if self._large:
            self._blocks[:] = map(_without_frames, self._blocks)
            self._frames, self._finals = [], {}
            self._reel.cut()

    def __getstate__(self) -> dict[str, Any]:
        for block in range(len(self._frames) if self._large else 0):
            self._trim(block)
        self._reel.cut()
        return self.__dict__

    @functools.cached_property
    def count(self) -> int:
        """The number of transitions, fault rows included."""
        return int(self._starts[-1] - self._starts[1])

    @functools.cached_property
    def cells(self) -> Array:
        """Where each transition lies in a flattened ``[T, N]`` array."""
        return np.arange(self.count) if self._whole else self._cells_of(slice(1, None))

    @functools.cached_property
    def after(self) -> Rows:
        """Each transition's row. It has no observations."""
        return _Joined(self._blocks, slice(1, None), None)

    @functools.cached_property
    def before(self) -> Rows:
        """The row that each transition's action was chosen on. It has no observations."""
        return _Joined(self._blocks, slice(-1), None if self._whole else self._sources)

    def obs(self, transitions: Array | None) -> list[Array]:
        """New columns with what the policy saw in these transitions (``None``: all)."""
        if transitions is None and self._whole:
            return list(map(np.concatenate, zip(*self._frames[:-1], strict=True)))
        return self._gather(self._sources if transitions is None else self._sources[transitions])

    def final_obs(self, transitions: Array | None) -> list[Array]:
        """As ``obs``, for what the actions led to."""
        if transitions is None:
            transitions = np.arange(self.count)
            columns = list(map(np.concatenate, zip(*self._frames[1:], strict=True)))
        else:
            columns = self._gather(transitions + self._starts[1])
        restarted = self.after.restarted()[transitions].nonzero()[0]
        for block, chosen, rows in self._by_block(transitions[restarted] + self._starts[1]):
            kept, finals = self._trim(block) if self._large else _finals_of(self._blocks[block])
            for column, final in zip(columns, finals, strict=True):
                column[restarted[chosen]] = final[kept.searchsorted(rows)]
        return columns

    @functools.cached_property
    def _starts(self) -> Array:
        """The number of each block's first row, if all rows are counted through; and the total."""
        return np.cumsum([0] + [len(rows.flags) for rows in self._blocks])

    @property
    def _whole(self) -> bool:
        return self.count == len(self) * self.num_envs

    @functools.cached_property
    def _sources(self) -> Array:
        """For each transition, the number of the row that came before it."""
        return self.cells if self._whole else self._cells_of(slice(-1)).searchsorted(self.cells)

    def _cells_of(self, span: slice) -> Array:
        """Where the rows of these blocks lie in a flattened array with a line for each block."""
        sizes = np.diff(self._starts)[span]
        ids = _Joined(self._blocks, span, None).env_id
        cells: Array = np.repeat(np.arange(len(sizes)), sizes) * self.num_envs + ids
        return cells

    def _trim(self, block: int) -> _Finals:
        """Parts a block from its observations, of which it keeps the final ones that count."""
        if block not in self._finals:
            rows = self._blocks[block]
            self._finals[block], self._blocks[block] = _finals_of(rows), _without_frames(rows)
        return self._finals[block]

    def _gather(self, numbers: Array) -> list[Array]:
        if len(numbers) and not self._large:  # one copy of all beats a visit to each block
            joined = map(np.concatenate, zip(*self._frames, strict=True))
            return [column.take(numbers, 0) for column in joined]
        columns = [np.empty((len(numbers), *c.shape[1:]), c.dtype) for c in self._frames[0]]
        for block, chosen, rows in self._by_block(numbers):
            for column, frames in zip(columns, self._frames[block], strict=True):
                column[chosen] = frames[rows]
        return columns

    def _by_block(self, numbers: Array) -> Iterator[tuple[int, Array, Array]]:
        """Each block that has some of these rows; their places in ``numbers``, and in the block."""
        if not len(numbers):
            return
        order = numbers.argsort(kind="stable")
        edges = numbers[order].searchsorted(self._starts)
        for block in np.flatnonzero(np.diff(edges)).tolist():
            chosen = order[edges[block] : edges[block + 1]]
            yield block, chosen, numbers[chosen] - self._starts[block]


class _Reel:
    """Keeps frames in a few large arrays, which the system can back with huge pages.

    Keeping each step's own array costs a page fault for every 4 KiB: a third of Procgen's step.
    """

    def __init__(self, num_envs: int, obs_bytes: int, steps: int | None) -> None:
        self._left = math.inf if steps is None else steps
        self._piece = min(max(_PIECE_BYTES // max(num_envs * obs_bytes, 1), 1), _PIECE_STEPS)
        self._free: list[Array] = []

    def copy(self, columns: list[Array]) -> list[Array]:
        count = len(columns[0])
        if not self._free or len(self._free[0]) < count:
            rows = int(min(self._piece, self._left)) * count
            self._free = [np.empty((rows, *c.shape[1:]), c.dtype) for c in columns]
        self._left -= 1
        copies = [free[:count] for free in self._free]
        self._free = [free[count:] for free in self._free]
        for copy, column in zip(copies, columns, strict=True):
            copy[...] = column
        return copies

    def cut(self) -> None:
        """Lets go of the unused end, which keeps its whole array alive."""
        self._free = []


class _Joined(Rows):
    """The rows of some blocks, end to end. A column is joined when it is first read."""

    __slots__ = ("_blocks", "_kept", "_span")

    def __init__(self, blocks: list[Rows], span: slice, kept: Array | None) -> None:
        # The tape's own list: a copy would keep the blocks alive that the tape has trimmed.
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
    restarted = rows.restarted().nonzero()[0]
    columns = rows.final_obs if len(restarted) else []
    return restarted, [column.take(restarted, 0) for column in columns]


def _without_frames(rows: Rows) -> Rows:
    return Rows(
        rows.env_id,
        rows.flags,
        rows.reward,
        rows.episode_return,
        rows.episode_length,
        rows.level,
        rows.final_level,
        rows.info,
        rows.final_info,
        [],
        [],
        [],
        rows.action,
    )
