"""Makes each field of a ``Step`` from raw rows, in the form that the user asked for."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sized
from typing import Any, Self, TypeVar

import numpy as np

from envloom._data.action_masks import mask_of
from envloom._data.arrays import Arrays, Dtype
from envloom._data.info_arrays import info_array
from envloom._data.infos import thaw_info
from envloom._data.layout import OBJECT, Array, Layout, Leaf
from envloom._data.normalize.columns import RawColumns
from envloom._data.rows import (
    DONE,
    FAULT,
    FIRST,
    IS_SET,
    OVER,
    TERMINATED,
    TRUNCATED,
    Rows,
    patched,
)
from envloom._data.trees import Leaves, Objects, is_array, map_leaves, take
from envloom._data.values import integer_range
from envloom._util.errors import UsageError
from envloom._util.frozen import thaw

_FLOAT32, _BOOL = np.dtype(np.float32), np.dtype(bool)
_MANY = 512  # rows, from which a mask and a cast are faster than the look-up table
_T = TypeVar("_T")


def _flag(bits: int) -> Callable[[Reader, Rows], Any]:
    table, mask = IS_SET[bits], np.array(bits, np.uint8)

    def read(reader: Reader, rows: Rows) -> Any:
        flags = rows.flags
        truth = table.take(flags) if len(flags) < _MANY else (flags & mask).astype(_BOOL)
        return truth if type(reader.arrays) is Arrays else reader.arrays.adopt(truth, "flags")

    return read


class Reader:
    """Has a method for each field of ``Step``, of the same name.

    Each call gives a new value, which shares memory with nothing. Pickles of a ``Step`` hold a
    reader, so the names of its attributes are part of their format.

    Attributes:
        obs_layout: That of the observations in the rows, which may have been normalised.
        raw_columns: Finds the raw values in the rows, if they have been.
    """

    raw_columns: RawColumns | None = None

    def __init__(
        self,
        obs: Layout,
        action: Layout,
        arrays: Arrays,
        obs_dtype: Dtype | None,
        transform: Callable[[Any], Any] | None,
    ) -> None:
        self.action_layout, self.arrays = action, arrays
        self.obs_dtype, self.transform = obs_dtype, transform
        self._plain_action = not (action.nested or action.leaves[0].shapeless)
        self._numpy = type(arrays) is Arrays  # saves the call of `adopt`
        self._set_obs_layout(obs)

    def _set_obs_layout(self, obs: Layout) -> None:
        self.obs_layout = obs
        self._unsure = {leaf.name for leaf in obs.leaves if _may_not_fit(leaf, self.obs_dtype)}
        # The usual observation is one array that needs no change. Its short cut saves 1.5 us.
        flat = not (obs.nested or obs.leaves[0].shapeless)
        self._plain = flat and self.obs_dtype is None and self.transform is None

    def on(self, device: Any) -> Reader:
        reader = self._copy()
        reader.arrays = type(self.arrays)(device)
        return reader

    def of_normalized(self, obs: Layout, raw_columns: RawColumns | None) -> Self:
        """A reader like this one, for rows whose observations have this layout."""
        reader = self._copy()
        reader.raw_columns = raw_columns
        Reader._set_obs_layout(reader, obs)
        return reader

    @property
    def raw(self) -> Reader:
        """The reader of the rows that ``raw_rows`` gives."""
        return self if self.raw_columns is None else self._raw

    def raw_rows(self, rows: Rows) -> Rows:
        return rows if self.raw_columns is None else self.raw_columns.rows(rows)

    @functools.cached_property
    def _raw(self) -> Reader:
        assert self.raw_columns is not None
        return self.of_normalized(self.raw_columns.layout, None)

    def _copy(self) -> Self:
        reader = copy.copy(self)
        for cached in ("_raw", "on_host"):
            vars(reader).pop(cached, None)
        return reader

    @functools.cached_property
    def on_host(self) -> Reader:
        """A reader of plain NumPy arrays, which keeps the 64-bit types that JAX would narrow."""
        reader = Reader(self.obs_layout, self.action_layout, Arrays(None), None, None)
        reader.raw_columns = self.raw_columns
        return reader

    def outside_modes(self, make: Callable[..., _T], *args: Any, given: Any = None) -> _T:
        """As ``Arrays.outside_modes``. ``given`` is a tree of the values that the user put in."""
        if self._numpy and self.transform is None and given is None:
            return make(*args)
        return self.arrays.outside_modes(
            make, *args, operands=() if given is None else Leaves(given)
        )

    terminated = _flag(TERMINATED)
    truncated = _flag(TRUNCATED)
    done = _flag(DONE)
    first = _flag(FIRST)
    episode_over = _flag(OVER)
    fault = _flag(FAULT)

    def env_id(self, rows: Rows) -> Any:
        return self.arrays.copy(rows.env_id, "env_id")

    def reward(self, rows: Rows) -> Any:
        reward = since_reset(rows, rows.reward) if rows.opening else rows.reward
        reward = reward.astype(_FLOAT32)
        return reward if self._numpy else self.arrays.adopt(reward, "reward")

    def episode_return(self, rows: Rows) -> Any:
        return self.arrays.copy(since_reset(rows, rows.episode_return), "episode_return")

    def episode_length(self, rows: Rows) -> Any:
        return self.arrays.copy(since_reset(rows, rows.episode_length), "episode_length")

    def level(self, rows: Rows) -> Any:
        level = _patch(rows.level, rows.auto_reset(), rows.final_level)
        return self.arrays.copy(level, "level")

    def info(self, rows: Rows) -> Any:
        return Objects(map(thaw_info, rows.info.tolist(), rows.env_id.tolist()))

    def final_info(self, rows: Rows) -> Any:
        return Objects(map(thaw_info, info_cells(rows, True).tolist(), rows.env_id.tolist()))

    def info_array(self, cells: Array, rows: Rows, key: Any, default: Any) -> Any:
        values = info_array(cells, rows.env_id, key, default, rows.flagged(FAULT))
        return self.arrays.adopt(values, f"info[{key!r}]")

    def action_mask(self, rows: Rows) -> Any:
        mask = mask_of(rows, self.obs_layout)
        return None if mask is None else self.arrays.adopt(mask, "action_mask")

    def action(self, rows: Rows) -> Any:
        if self._plain_action and not rows.opening:
            return self.arrays.copy(rows.action[0], "action")
        columns = [since_reset(rows, column) for column in rows.action]
        return self._batch(self.action_layout, columns, None)

    def obs(self, rows: Rows) -> Any:
        if self._plain:
            return rows.obs[0].copy() if self._numpy else self.arrays.copy(rows.obs[0], "obs")
        return self.observations(rows.obs)

    def prev_obs(self, rows: Rows) -> Any:
        if not rows.opening:
            return self.observations(rows.prev_obs)
        return self._patched(rows.prev_obs, rows.just_reset(), rows.obs)

    def final_obs(self, rows: Rows) -> Any:
        if self._plain and self.arrays.adopts:
            return self.arrays.adopt(rows.last_obs(), "obs")
        return self._patched(rows.obs, rows.auto_reset(), rows.final_obs)

    def observations(self, columns: list[Array]) -> Any:
        """Raw observation columns after ``obs_dtype`` and ``transform``."""
        if self._plain:
            return self.arrays.copy(columns[0], "obs")
        if self.transform is None:
            return self._batch(self.obs_layout, columns, self.obs_dtype)
        return self.arrays.outside_modes(self._transformed, self.transform, columns)

    def _transformed(self, transform: Callable[[Any], Any], columns: list[Array]) -> Any:
        if columns and not len(columns[0]):
            # Many transforms fail on an empty batch, as reshape(len(x), -1) does.
            return take(self.example(), np.empty(0, np.int64))
        batch = transform(self._batch(self.obs_layout, columns, self.obs_dtype))
        return _with_rows(batch, len(columns[0])) if columns else batch

    def obs_shape(self) -> Any:
        return map_leaves(lambda x: tuple(x.shape[1:]) if is_array(x) else None, self.example())

    def example(self) -> Any:
        """A batch of one made-up observation, as the user would get it."""
        leaves = []
        for leaf in self.obs_layout.leaves:
            if leaf.shapeless:
                leaves.append(Objects([None if self.transform is None else _sample(leaf)]))
            else:
                zeros = np.zeros((1, *leaf.shape), leaf.dtype)
                host = zeros + np.asarray(getattr(leaf.space, "start", 0), leaf.dtype)
                dtype = self.obs_dtype and self.obs_dtype.native
                leaves.append(self.arrays.copy(host, leaf.name, dtype))
        batch = self.obs_layout.join(leaves)
        if self.transform is None:
            return batch
        with np.errstate(all="ignore"):
            return _with_rows(self.arrays.outside_modes(self.transform, batch), 1)

    def _patched(self, columns: list[Array], mask: Array, others: list[Array]) -> Any:
        pairs = zip(columns, others, strict=True)
        return self.observations([_patch(column, mask, other) for column, other in pairs])

    def _batch(self, layout: Layout, columns: list[Array], dtype: Dtype | None) -> Any:
        leaves = []
        for leaf, column in zip(layout.leaves, columns, strict=self.raw_columns is None):
            if leaf.shapeless:
                cells = column.tolist()  # text, such as MiniGrid's mission, needs no thawing
                leaves.append(Objects(map(thaw, cells) if bytes in map(type, cells) else cells))
                continue
            if dtype is not None and leaf.name in self._unsure:
                _check_cast(column, leaf, dtype)
            leaves.append(self.arrays.copy(column, leaf.name, dtype and dtype.native))
        return layout.join(leaves)


def info_cells(rows: Rows, final: bool) -> Array:
    """The valid frozen ``info`` or ``final_info`` of each row."""
    return _patch(rows.info, rows.auto_reset(), rows.final_info) if final else rows.info


def since_reset(rows: Rows, column: Array) -> Array:
    """``column``, with zero (``None`` for objects) in the rows that open an episode."""
    if not rows.opening:
        return column
    column = column.copy()
    column[rows.just_reset()] = None if column.dtype == OBJECT else 0
    return column


def _with_rows(batch: Any, count: int) -> Any:
    """Returns the result of a transform, after checking that it has kept the batch axis."""

    def check(leaf: Any) -> None:
        shape = (
            tuple(leaf.shape) if is_array(leaf) else (len(leaf),) if isinstance(leaf, Sized) else ()
        )
        if shape[:1] != (count,):
            raise UsageError(
                f"transform must keep the batch axis: it was given {count} rows (`make` gives it "
                f"a batch of one), and returned shape {shape}"
            )

    map_leaves(check, batch)
    return batch


def _patch(column: Array, mask: Array, other: Array) -> Array:
    if column is other or not np.count_nonzero(mask):
        return column
    return patched(column, mask.nonzero()[0], other)


def _sample(leaf: Leaf) -> Any:
    try:
        return copy.deepcopy(leaf.space).sample()
    except NotImplementedError:
        return None


def _may_not_fit(leaf: Leaf, dtype: Dtype | None) -> bool:
    """Whether a cast of this leaf could change a value. Raises for floats cast to integers."""
    if dtype is None or leaf.shapeless:
        return False
    if leaf.dtype.kind != "f":
        low, high = integer_range(leaf.dtype)
        return low < dtype.low or high > dtype.high
    if dtype.largest_float is None:
        raise UsageError(
            f"obs_dtype={dtype.native} would drop the fractions of {leaf.name}, which is "
            f"{leaf.dtype}; round it in a transform instead"
        )
    return float(np.finfo(leaf.dtype).max) > dtype.largest_float


def _check_cast(column: Array, leaf: Leaf, dtype: Dtype) -> None:
    low: float = dtype.low
    high: float = dtype.high
    if leaf.dtype.kind == "f" and dtype.largest_float is not None:
        low, high = -dtype.largest_float, dtype.largest_float
        column = column[np.isfinite(column)]
    for value in (column.min().item(), column.max().item()) if column.size else ():
        if not low <= value <= high:
            raise UsageError(
                f"{leaf.name} holds {value}, but obs_dtype={dtype.native} keeps such values only "
                f"from {low} to {high}; choose a wider type"
            )
