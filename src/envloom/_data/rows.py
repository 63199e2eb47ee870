"""The raw record of a step: NumPy columns with one row per env."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from envloom._data.layout import Array

# The bits of `Rows.flags`. They are the fields of `Step` with these names; OVER is `episode_over`.
TERMINATED, TRUNCATED, FIRST, OVER, FAULT = 1, 2, 4, 8, 16
DONE = TERMINATED | TRUNCATED

# Look-up tables from a flags byte to a bool: one `take` is faster than a mask and a comparison.
_FLAGS = np.arange(32, dtype=np.uint8)
IS_SET: dict[int, Array] = {
    bits: (_FLAGS & bits) != 0 for bits in (TERMINATED, TRUNCATED, DONE, FIRST, OVER, FAULT)
}
RESTARTED: Array = IS_SET[DONE] & IS_SET[FIRST]
_JUST_RESET: Array = ~IS_SET[DONE] & IS_SET[FIRST]
_FINISHED: Array = IS_SET[DONE] & ~IS_SET[FIRST]
_AS_RUNNING = np.where(RESTARTED, np.uint8(FIRST), _FLAGS)


def end_flags(terminated: bool, truncated: bool, game_over: bool, autoreset: bool) -> int:
    """The episode rule: the flags of a row, from what the env's step returned.

    The Python loop and the compiled loop both call this, so it must stay code that Numba compiles.
    Where the result has ``FIRST``, the loop keeps the observation as ``final_obs``, and resets the
    env in the same step.

    Args:
        game_over: False if a termination is only a lost life, after which the totals run on.
    """
    if not (terminated or truncated):
        return 0
    over = game_over or truncated
    return TERMINATED * terminated | TRUNCATED * truncated | OVER * over | FIRST * autoreset


@dataclass(slots=True)
class Rows:
    """What a ``Step`` is made from. No user ever holds one of these arrays.

    Observations and actions are lists with a column for each leaf of their space. Infos and
    shapeless leaves are object columns of frozen values.

    The flags say which cells count, so that nobody writes a value twice. The ``final_`` columns
    count in restarted rows only, and elsewhere mean "as the plain column". In a row that was just
    reset, only ``obs``, ``level`` and ``info`` count, whatever the other cells hold.
    """

    env_id: Array
    flags: Array
    reward: Array  # float64
    episode_return: Array
    episode_length: Array
    level: Array
    final_level: Array
    info: Array
    final_info: Array
    obs: list[Array]
    final_obs: list[Array]
    prev_obs: list[Array]
    action: list[Array]
    opening: bool = False  # False promises that no row was just reset

    def columns(self) -> list[Array]:
        return [
            *(self.env_id, self.flags, self.reward, self.episode_return, self.episode_length),
            *(self.level, self.final_level, self.info, self.final_info),
            *(*self.obs, *self.final_obs, *self.prev_obs, *self.action),
        ]

    def with_columns(self, columns: Sequence[Array], opening: bool) -> Rows:
        """Rows of the same form as these, from a list like that of ``columns``."""
        rest = iter(columns)
        plain: list[Any] = [next(rest) for _ in range(9)]
        groups = (self.obs, self.final_obs, self.prev_obs, self.action)
        plain += [[next(rest) for _ in group] for group in groups]
        plain.append(opening)
        return Rows(*plain)

    def take(self, index: Array) -> Rows:
        return self.with_columns([c.take(index, 0) for c in self.columns()], self.opening)

    def flagged(self, bits: int) -> Array:
        """A mask of the rows that have this flag; for ``DONE``, either of its two."""
        return IS_SET[bits].take(self.flags)

    def restarted(self) -> Array:
        """A mask of the rows whose episode ended, and whose env then started a new one."""
        return RESTARTED.take(self.flags)

    def finished(self) -> Array:
        """A mask of the rows whose episode ended, and whose env now awaits a reset."""
        return _FINISHED.take(self.flags)

    def just_reset(self) -> Array:
        """A mask of the rows that come from a reset, and so hold no transition."""
        return _JUST_RESET.take(self.flags)

    def last_obs(self) -> Array:
        """A new array with what each action led to, for a space of one leaf."""
        index = self.restarted().nonzero()[0]
        return patched(self.obs[0], index, self.final_obs[0]) if len(index) else self.obs[0].copy()

    def running(self) -> tuple[Rows, Array | None]:
        """The rows that await an action, and their positions (``None`` if that is all)."""
        if not np.count_nonzero(self.flags):
            return self, None
        rows = _Running.__new__(_Running)
        rows.source, rows.env_id, rows.obs, rows.opening = self, self.env_id, self.obs, True
        finished = self.finished()
        if not np.count_nonzero(finished):
            return rows, None
        kept = np.flatnonzero(~finished)
        return rows.take(kept), kept

    @staticmethod
    def concat(parts: Sequence[Rows]) -> Rows:
        columns = zip(*(part.columns() for part in parts), strict=True)
        opening = any(part.opening for part in parts)
        return parts[0].with_columns([np.concatenate(column) for column in columns], opening)


class Lazy:
    """A column that is made on first use. A class with ``__getattr__`` reads all names slower."""

    def __init__(self, make: Callable[[Any], Any]) -> None:
        self._make = make

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, rows: Rows | None, owner: type) -> Any:
        if rows is None:
            return self
        value = self._make(rows)
        setattr(rows, self._name, value)
        return value


class LazyRows(Rows):
    """Rows of which some columns are ``Lazy``. They pickle as plain ones."""

    def __reduce__(self) -> Any:
        return Rows, tuple(getattr(self, field.name) for field in fields(self))


def _of_source(name: str) -> Any:
    return Lazy(operator.attrgetter(f"source.{name}"))


class _Running(LazyRows):
    """Other rows with other flags. A policy reads little but ``obs``, so the rest waits."""

    source: Rows

    flags: Any = Lazy(lambda rows: _AS_RUNNING.take(rows.source.flags))
    reward = _of_source("reward")
    episode_return = _of_source("episode_return")
    episode_length = _of_source("episode_length")
    level = _of_source("level")
    final_level = _of_source("level")
    info = _of_source("info")
    final_info = _of_source("info")
    final_obs = _of_source("obs")
    prev_obs = _of_source("prev_obs")
    action = _of_source("action")


def _of_parts(name: str) -> Any:
    return Lazy(lambda rows: rows.merge([getattr(part, name) for part in rows.parts]))


class MergedRows(LazyRows):
    """The rows of different envs, in the order of their ids."""

    flags = _of_parts("flags")
    reward = _of_parts("reward")
    episode_return = _of_parts("episode_return")
    episode_length = _of_parts("episode_length")
    level = _of_parts("level")
    final_level = _of_parts("final_level")
    info = _of_parts("info")
    final_info = _of_parts("final_info")
    obs = _of_parts("obs")
    final_obs = _of_parts("final_obs")
    prev_obs = _of_parts("prev_obs")
    action = _of_parts("action")

    def __init__(self, parts: Sequence[Rows]) -> None:
        self.parts, self.opening = parts, any(part.opening for part in parts)
        self.env_id = np.concatenate([part.env_id for part in parts])
        self.env_id.sort()
        self._places = [self.env_id.searchsorted(part.env_id) for part in parts]

    def merge(self, columns: Sequence[Any]) -> Any:
        """One column, or one list of them, from each part's."""
        if isinstance(columns[0], list):
            return list(map(self.merge, zip(*columns, strict=True)))
        merged = np.empty((len(self.env_id), *columns[0].shape[1:]), columns[0].dtype)
        for places, column in zip(self._places, columns, strict=True):
            merged[places] = column
        return merged


def patched(column: Array, index: Array, other: Array) -> Array:
    """A copy of ``column``, with ``other``'s rows at ``index``. A mask takes 4 times as long."""
    column = column.copy()
    if len(index):
        column[index] = other.take(index, 0)
    return column
