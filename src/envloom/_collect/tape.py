"""The raw rows of a rollout, kept as the steps gave them until a field is asked for."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from envloom._layout import Array
from envloom._rows import FINISHED, RESTARTED, Rows

_WORTH_TRIMMING = 512  # bytes of one observation, from which its spare copies are let go

# The positions of a block's RESTARTED rows, and their final_obs.
_Finals = tuple[Array, list[Array]]


class Tape:
    """Block 0 holds the rows that the rollout began with, and block ``t + 1`` those of step ``t``.

    A transition's ``obs`` lies in the block before its own. So each frame is kept once, and a
    ``final_obs`` apart from it only where an env started anew. Transitions are numbered by time,
    and then by env.
    """

    def __init__(self, start: Rows, num_envs: int, obs_bytes: int) -> None:
        self.num_envs = num_envs
        self._blocks: list[Rows] = []
        self._frames: list[list[Array]] = []
        self._finals: dict[int, _Finals] = {}
        self._trims = obs_bytes >= _WORTH_TRIMMING
        self.add(start)

    def __len__(self) -> int:
        return len(self._blocks) - 1

    def add(self, rows: Rows) -> None:
        self._frames.append(rows.obs)
        if self._trims:
            if np.count_nonzero(RESTARTED.take(rows.flags)):
                self._finals[len(self._blocks)] = _finals_of(rows)
            rows = _without_frames(rows)
        self._blocks.append(rows)

    def drop_frames(self) -> None:
        self._frames, self._finals = [], {}

    @functools.cached_property
    def count(self) -> int:
        """The number of transitions, fault rows included."""
        return int(self._starts[-1] - self._starts[1])

    @functools.cached_property
    def cells(self) -> Array:
        """Where each transition lies in a flattened ``[T, N]`` array."""
        if self._whole:
            return np.arange(self.count)
        times = np.repeat(np.arange(len(self)), np.diff(self._starts[1:]))
        cells: Array = times * self.num_envs + self.after.env_id
        return cells

    @functools.cached_property
    def after(self) -> Rows:
        """Each transition's row. It has no observations."""
        return _Joined(self._blocks[1:], None)

    @functools.cached_property
    def before(self) -> Rows:
        """The row that each transition's action was chosen on. It has no observations."""
        return _Joined(self._blocks[:-1], None if self._whole else self._sources)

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
        restarted = np.flatnonzero(RESTARTED.take(self.after.flags[transitions]))
        for block, chosen, rows in self._by_block(transitions[restarted] + self._starts[1]):
            kept, finals = self._finals[block] if self._trims else _finals_of(self._blocks[block])
            for column, final in zip(columns, finals, strict=True):
                column[restarted[chosen]] = final[kept.searchsorted(rows)]
        return columns

    @functools.cached_property
    def _starts(self) -> Array:
        """The number of each block's first row, if all rows are counted through; and the total."""
        return np.cumsum([0, *(len(rows.flags) for rows in self._blocks)])

    @property
    def _whole(self) -> bool:
        return self.count == len(self) * self.num_envs

    @functools.cached_property
    def _sources(self) -> Array:
        """For each transition, the number of the row that came before it."""
        return np.flatnonzero(~FINISHED.take(_Joined(self._blocks[:-1], None).flags))

    def _gather(self, numbers: Array) -> list[Array]:
        if not self._trims:  # then one copy of all is faster than a visit to each block
            joined = map(np.concatenate, zip(*self._frames, strict=True))
            return [column.take(numbers, 0) for column in joined]
        columns = [np.empty((len(numbers), *c.shape[1:]), c.dtype) for c in self._frames[0]]
        for block, chosen, rows in self._by_block(numbers):
            for column, frames in zip(columns, self._frames[block], strict=True):
                column[chosen] = frames[rows]
        return columns

    def _by_block(self, numbers: Array) -> Iterator[tuple[int, Array, Array]]:
        """Each block that has some of these rows; their places in ``numbers``, and in the block."""
        order = numbers.argsort(kind="stable")
        edges = numbers[order].searchsorted(self._starts)
        for block in np.flatnonzero(np.diff(edges)).tolist():
            chosen = order[edges[block] : edges[block + 1]]
            yield block, chosen, numbers[chosen] - self._starts[block]


class _Joined(Rows):
    """The rows of some blocks, end to end. A column is joined when it is first read."""

    __slots__ = ("_blocks", "_kept")

    def __init__(self, blocks: list[Rows], kept: Array | None) -> None:
        self._blocks, self._kept, self.opening = blocks, kept, False

    def __getattr__(self, name: str) -> Any:
        if name not in Rows.__slots__:
            raise AttributeError(name)
        parts = [getattr(rows, name) for rows in self._blocks]
        nested = isinstance(parts[0], list)
        value = list(map(self._join, zip(*parts, strict=True))) if nested else self._join(parts)
        setattr(self, name, value)
        return value

    def __reduce__(self) -> tuple[Any, ...]:
        return _Joined, (self._blocks, self._kept)

    def _join(self, parts: Any) -> Array:
        column: Array = np.concatenate(parts)
        return column if self._kept is None else column.take(self._kept, 0)


def _finals_of(rows: Rows) -> _Finals:
    restarted = RESTARTED.take(rows.flags).nonzero()[0]
    return restarted, [column.take(restarted, 0) for column in rows.final_obs]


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
