"""The raw record of a step: NumPy columns with one row per env."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from envloom._layout import OBJECT, Array, Layout

# The bits of Rows.flags.
TERMINATED, TRUNCATED, FIRST, OVER, FAULT = 1, 2, 4, 8, 16
DONE = TERMINATED | TRUNCATED

# Tables from a flags byte to a truth: one `take` is faster than a mask and a comparison.
_FLAGS = np.arange(32, dtype=np.uint8)
IS_SET = {bits: (_FLAGS & bits) != 0 for bits in (TERMINATED, TRUNCATED, DONE, FIRST, OVER, FAULT)}
RESTARTED = IS_SET[DONE] & IS_SET[FIRST]
OPENING = ~IS_SET[DONE] & IS_SET[FIRST]
FINISHED = IS_SET[DONE] & ~IS_SET[FIRST]
_AS_RUNNING = np.where(RESTARTED, np.uint8(FIRST), _FLAGS)

_CACHE_LINE = 64


@dataclass(slots=True)
class Rows:
    """What a ``Step`` is made from. No user ever holds one of these arrays.

    Observations and actions are lists with a column for each leaf of their space. Infos and
    shapeless leaves are object columns of frozen values.

    The flags say which cells count, so that nobody writes a value twice. The ``final_`` columns
    count in RESTARTED rows only, and elsewhere mean "as the plain column". In an OPENING row only
    ``obs`` and ``info`` count: the rest is as after a reset, whatever the cells hold.
    """

    env_id: Array
    flags: Array
    reward: Array  # float64
    episode_return: Array
    episode_length: Array
    info: Array
    final_info: Array
    obs: list[Array]
    final_obs: list[Array]
    prev_obs: list[Array]
    action: list[Array]
    opening: bool = False  # False promises that there is no OPENING row

    def columns(self) -> list[Array]:
        return [
            *(self.env_id, self.flags, self.reward, self.episode_return, self.episode_length),
            *(self.info, self.final_info),
            *(*self.obs, *self.final_obs, *self.prev_obs, *self.action),
        ]

    def with_columns(self, columns: Sequence[Array], opening: bool) -> Rows:
        """Rows of the same form as these, from a list like that of ``columns``."""
        rest = iter(columns)
        plain: list[Any] = [next(rest) for _ in range(7)]
        groups = (self.obs, self.final_obs, self.prev_obs, self.action)
        plain += [[next(rest) for _ in group] for group in groups]
        plain.append(opening)
        return Rows(*plain)

    def take(self, index: Array) -> Rows:
        return self.with_columns([c.take(index, 0) for c in self.columns()], self.opening)

    def running(self) -> tuple[Rows, Array | None]:
        """The rows that await an action, and their positions (``None`` if that is all)."""
        if not np.count_nonzero(self.flags):
            return self, None
        rows = Rows(
            self.env_id,
            _AS_RUNNING.take(self.flags),
            self.reward,
            self.episode_return,
            self.episode_length,
            self.info,
            self.info,
            self.obs,
            self.obs,
            self.prev_obs,
            self.action,
            opening=True,
        )
        finished = FINISHED.take(self.flags)
        if not np.count_nonzero(finished):
            return rows, None
        kept = np.flatnonzero(~finished)
        return rows.take(kept), kept

    @staticmethod
    def concat(parts: Sequence[Rows]) -> Rows:
        columns = zip(*(part.columns() for part in parts), strict=True)
        opening = any(part.opening for part in parts)
        return parts[0].with_columns([np.concatenate(column) for column in columns], opening)


class Table:
    """The row of each env that a back end writes in place, call after call.

    Args:
        buffer: ``Table.size`` bytes for the numeric columns, so that processes can share them.
            Object columns are always private to a process.
    """

    def __init__(self, obs: Layout, action: Layout, num_envs: int, buffer: Any = None) -> None:
        self.obs_layout, self.action_layout = obs, action
        self._num_envs, self._buffer, self._used = num_envs, buffer, 0
        self.env_id = np.arange(num_envs, dtype=np.int64)
        self.flags = self._column((), np.uint8)
        self.reward = self._column((), np.float64)
        self.episode_return = self._column((), np.float64)
        self.episode_length = self._column((), np.int64)
        self.info = self._column((), OBJECT)
        self.final_info = self._column((), OBJECT)
        self.obs = [self._column(leaf.shape, leaf.dtype) for leaf in obs.leaves]
        self.final_obs = [self._column(leaf.shape, leaf.dtype) for leaf in obs.leaves]
        self.action = [self._column(leaf.shape, leaf.dtype) for leaf in action.leaves]
        # What shared memory cannot carry, in each direction.
        self.objects_in = [column for column in self.action if column.dtype == OBJECT]
        self.objects_out = [self.info, self.final_info]
        self.objects_out += [c for c in self.obs + self.final_obs if c.dtype == OBJECT]

    @staticmethod
    def size(obs: Layout, action: Layout, num_envs: int) -> int:
        """Bytes enough for the numeric columns and their padding."""
        columns = 8 + 2 * len(obs.leaves) + len(action.leaves)
        return num_envs * (64 + 2 * obs.row_bytes + action.row_bytes) + columns * _CACHE_LINE

    def _column(self, shape: tuple[int, ...], dtype: Any) -> Array:
        shape = (self._num_envs, *shape)
        if dtype == OBJECT:
            return np.full(shape, None, OBJECT)
        if self._buffer is None:
            return np.zeros(shape, dtype)
        column = np.frombuffer(self._buffer, dtype, math.prod(shape), self._used).reshape(shape)
        self._used += -(-column.nbytes // _CACHE_LINE) * _CACHE_LINE
        return column

    def write_actions(self, ids: Array | None, actions: Sequence[Array]) -> None:
        where = ... if ids is None else ids
        for column, values in zip(self.action, actions, strict=True):
            column[where] = values

    def read(self, ids: Array | None) -> Rows:
        """A copy of these envs' rows (``None``: all), with ``prev_obs`` left to the ledger."""
        copy: Any = np.ndarray.copy if ids is None else lambda column: column.take(ids, 0)
        flags = copy(self.flags)
        info = final_info = copy(self.info)
        obs = final_obs = list(map(copy, self.obs))
        if np.count_nonzero(flags):
            final_info = copy(self.final_info)
            final_obs = list(map(copy, self.final_obs))
        return Rows(
            self.env_id if ids is None else ids,
            flags,
            copy(self.reward),
            copy(self.episode_return),
            copy(self.episode_length),
            info,
            final_info,
            obs,
            final_obs,
            obs,
            list(map(copy, self.action)),
        )
