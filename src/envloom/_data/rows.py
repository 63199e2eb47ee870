"""The raw record of a step: NumPy columns with one row per env."""

from __future__ import annotations

import itertools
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
_FLAGS = np.arange(256, dtype=np.uint8)
IS_SET: dict[int, Array] = {
    bits: (_FLAGS & bits) != 0 for bits in (TERMINATED, TRUNCATED, DONE, FIRST, OVER, FAULT)
}
AUTO_RESET: Array = IS_SET[DONE] & IS_SET[FIRST]
JUST_RESET: Array = ~IS_SET[DONE] & IS_SET[FIRST]
FINISHED: Array = IS_SET[DONE] & ~IS_SET[FIRST]
_AS_RUNNING = np.where(AUTO_RESET, np.uint8(FIRST), _FLAGS)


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
    """What a ``Step`` is made from.

    The user is never given one of these arrays, and nobody writes to them. So a step, the next
    step's ``prev_obs`` and ``observe()`` can share them.

    Observations and actions are lists with a column for each leaf of their space. Infos and
    shapeless leaves are object columns of frozen values.

    To save copies, some cells are left unwritten, and the flags say which. The ``final_`` columns
    are valid only where ``auto_reset`` is true; elsewhere, read the column without that prefix. In
    a row that was just reset, only ``obs``, ``level`` and ``info`` are valid, and its
    ``final_info`` cell may hold the ``reset_arguments``.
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
    opening: bool = False  # some rows may come from a reset; if false, none does

    def columns(self) -> list[Array]:
        return [*_single_columns(self), *itertools.chain(*_leaf_columns(self))]

    def with_columns(self, columns: Sequence[Array], opening: bool) -> Rows:
        """Rows of the same form as these, from a list like that of ``columns``."""
        values: list[Any] = list(columns[: len(_SINGLE)])
        rest = iter(columns[len(_SINGLE) :])
        values += [[next(rest) for _ in leaves] for leaves in _leaf_columns(self)]
        values.append(opening)
        return Rows(*values)

    def take(self, index: Array) -> Rows:
        return self.with_columns([c.take(index, 0) for c in self.columns()], self.opening)

    def flagged(self, bits: int) -> Array:
        """A mask of the rows that have this flag; for ``DONE``, either of its two."""
        return IS_SET[bits].take(self.flags)

    def auto_reset(self) -> Array:
        """A mask of the rows whose episode ended, and whose env then started a new one."""
        return AUTO_RESET.take(self.flags)

    def finished(self) -> Array:
        """A mask of the rows whose episode ended, and whose env now awaits a reset."""
        return FINISHED.take(self.flags)

    def just_reset(self) -> Array:
        """A mask of the rows that come from a reset, and so hold no transition."""
        return JUST_RESET.take(self.flags)

    def keep_reset_arguments(self, seeds: Sequence[Any], options: Sequence[Any]) -> None:
        """For the rows of a reset. They carry these along, so that a dataset can store them."""
        pairs = map(list, zip(seeds, options, strict=True))  # no frozen info is a list
        self.final_info = np.fromiter(pairs, object, len(seeds))

    def reset_arguments(self, row: int) -> list[Any] | None:
        """The seed and the frozen options of the reset that gave this row, if they are known."""
        cell = self.final_info[row] if JUST_RESET[self.flags[row]] else None
        return cell if type(cell) is list else None

    def last_obs(self) -> Array:
        """A new array with the valid ``final_obs`` of each row, for a space of one leaf."""
        index = self.auto_reset().nonzero()[0]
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


# The names of the fields of Rows that hold one column, and of those that hold one for each leaf.
_SINGLE = [field.name for field in fields(Rows) if field.type == "Array"]
_PER_LEAF = [field.name for field in fields(Rows) if field.type == "list[Array]"]
_single_columns, _leaf_columns = operator.attrgetter(*_SINGLE), operator.attrgetter(*_PER_LEAF)


class Lazy:
    """A column that is made on first use.

    This is a descriptor, because ``__getattr__`` on the class would slow every other attribute.
    """

    def __init__(self, make: Callable[[Any], Any], name: str = "") -> None:
        self._make, self._name = make, name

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


class _Running(LazyRows):
    """A view of rows in which automatically reset envs look as after a `reset`.

    A policy reads little but ``obs``, so the other columns are lazy.
    """

    source: Rows

    flags: Any = Lazy(lambda rows: _AS_RUNNING.take(rows.source.flags))
    final_info: Any = Lazy(
        lambda rows: patched(
            rows.info, rows.source.just_reset().nonzero()[0], rows.source.final_info
        )
    )


class MergedRows(LazyRows):
    """The rows of several disjoint groups of envs, as one set in the order of their ids."""

    def __init__(self, parts: Sequence[Rows]) -> None:
        self.parts, self.opening = parts, any(part.opening for part in parts)
        self.env_id = np.concatenate([part.env_id for part in parts])
        self.env_id.sort()
        self._places = [self.env_id.searchsorted(part.env_id) for part in parts]

    def merged(self, name: str) -> Any:
        return self._merge([getattr(part, name) for part in self.parts])

    def _merge(self, columns: Sequence[Any]) -> Any:
        """One column, or one list of them, from each part's."""
        if isinstance(columns[0], list):
            return list(map(self._merge, zip(*columns, strict=True)))
        merged = np.empty((len(self.env_id), *columns[0].shape[1:]), columns[0].dtype)
        for places, column in zip(self._places, columns, strict=True):
            merged[places] = column
        return merged


for _name in {*_SINGLE, *_PER_LEAF} - {"env_id"}:
    setattr(MergedRows, _name, Lazy(operator.methodcaller("merged", _name), _name))
    # No running env has ended, so its final values are its own.
    if _name not in ("flags", "obs", "final_info"):
        _from_source = operator.attrgetter(f"source.{_name.removeprefix('final_')}")
        setattr(_Running, _name, Lazy(_from_source, _name))


def patched(column: Array, index: Array, other: Array) -> Array:
    """A copy of ``column``, with ``other``'s rows at ``index``, which is faster than a mask."""
    column = column.copy()
    if len(index):
        column[index] = other.take(index, 0)
    return column
