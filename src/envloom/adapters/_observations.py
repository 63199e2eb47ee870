"""A batch's observations as another library takes them, and the space that they lie in."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from envloom._data.layout import Array, Layout, Space, children
from envloom._data.reader import Reader
from envloom._data.trees import Objects, is_array, map_leaves
from envloom._data.values import discrete_bounds, integer_range
from envloom._util.errors import BadValue, UsageError


class Observations:
    """Makes raw columns into observations, after the batch's ``obs_dtype`` and ``transform``.

    Attributes:
        space: One env's. A batch's own space describes what comes before those two, but other
            libraries size their buffers and networks by it.
    """

    def __init__(self, reader: Reader, space: Space | None, keep_tensors: bool) -> None:
        changed = reader.obs_dtype is not None or reader.transform is not None
        tensors = keep_tensors and reader.arrays.name == "torch"
        self._reader = reader if changed or tensors else reader.on_host
        self._convert = self._reader.arrays.name != "numpy" and not tensors
        original = copy.deepcopy(reader.obs_layout.space)
        if space is not None:
            _require_fit(space, map_leaves(_on_host, reader.example()))
            self.space = space
        elif changed:
            example = map_leaves(_on_host, reader.example())
            self.space = _space_of(example, original, bounded=reader.transform is None)
        else:
            self.space = original
        self.layout = Layout(self.space, "obs")

    def batch(self, columns: list[Array]) -> Any:
        batch = self._reader.observations(columns)
        return map_leaves(_on_host, batch) if self._convert else batch

    def each(self, columns: list[Array]) -> list[Any]:
        """An observation for each row, with no batch axis. As in most envs, Discrete is an int."""
        pairs = zip(self.layout.leaves, self.layout.split(self.batch(columns)), strict=True)
        leaves = [
            rows.tolist() if isinstance(leaf.space, spaces.Discrete) else rows
            for leaf, rows in pairs
        ]
        return [self.layout.join(row) for row in zip(*leaves, strict=True)]


def _on_host(leaf: Any) -> Any:
    if not is_array(leaf):
        return leaf
    try:
        # A copy of a JAX array, since a view would be read-only.
        array = leaf.numpy(force=True) if hasattr(leaf, "numpy") else np.array(leaf)
        if array.dtype.kind in "biuf":
            return array
    except TypeError:
        pass
    raise UsageError(
        f"no Gymnasium space holds observations of {leaf.dtype}: have obs_dtype and transform "
        "give a type that NumPy has"
    )


def _space_of(example: Any, before: Space | None, bounded: bool) -> Space:
    """The space of a batch of one. ``before`` is the env's own at this place, if it has one."""
    if is_array(example):
        return _box(example[0, ...], before if bounded else None)
    parts = None if before is None else children(before)
    if isinstance(example, Mapping):
        known = dict(parts or ())
        return spaces.Dict([(k, _space_of(v, known.get(k), bounded)) for k, v in example.items()])
    if isinstance(example, tuple) and not isinstance(example, Objects):
        known = dict(parts or ())
        return spaces.Tuple(_space_of(v, known.get(k), bounded) for k, v in enumerate(example))
    if isinstance(example, Objects) and before is not None and parts is None:
        return before  # a shapeless leaf, handed on
    raise UsageError(
        f"transform returned {example!r:.80}, whose space cannot be told: pass observation_space="
    )


def _box(row: Array, before: Space | None) -> Space:
    """With the bounds of ``before``, if the row is only a cast of one of its values."""
    if before is not None and before.dtype == row.dtype:
        return before
    dtype: Any = row.dtype
    widest = (-np.inf, np.inf) if dtype.kind == "f" else integer_range(dtype)
    bounds: tuple[Any, Any] = widest
    if isinstance(before, spaces.Box):
        bounds = before.low, before.high
    elif before is not None:
        bounds = discrete_bounds(before) or widest
    with np.errstate(over="ignore"):
        low, high = (
            np.broadcast_to(np.clip(np.array(b, object), *widest), row.shape).astype(dtype)
            for b in bounds
        )
    return spaces.Box(low, high, row.shape, dtype)


def _require_fit(space: Any, example: Any) -> None:
    if not isinstance(space, spaces.Space):
        raise UsageError(f"observation_space must be a Gymnasium space, got {space!r:.80}")
    layout = Layout(space, "obs")
    try:
        for leaf, part in zip(layout.leaves, layout.split(example), strict=True):
            if leaf.shapeless:
                continue
            if not is_array(part) or (part.dtype, part.shape[1:]) != (leaf.dtype, leaf.shape):
                found = f"{part.dtype} {part.shape[1:]}" if is_array(part) else type(part).__name__
                raise BadValue(f"{leaf.name} must be {leaf.dtype} {leaf.shape}, got {found}")
    except BadValue as error:
        raise UsageError(f"observation_space does not fit the observations: {error}") from None
