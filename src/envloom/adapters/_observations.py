"""Makes a batch's observations for another library, and finds the space that they lie in."""

from __future__ import annotations

import contextlib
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
    """Turns raw columns into observations, with the batch's ``obs_dtype`` and ``transform``.

    Attributes:
        space: The space of one such observation. The batch's own space describes what comes before
            the cast and the transform, but other libraries size their buffers and networks by it.
        layout: The leaves of ``space``.
    """

    def __init__(self, reader: Reader, space: Space | None, keep_tensors: bool) -> None:
        changed = reader.obs_dtype is not None or reader.transform is not None
        tensors = keep_tensors and reader.arrays.name == "torch"
        self._reader = reader if changed or tensors else reader.on_host
        self._convert = self._reader.arrays.name != "numpy" and not tensors
        self.space = copy.deepcopy(reader.obs_layout.space) if space is None else space
        if space is not None:
            _require_fit(space, map_leaves(_on_host, reader.example()))
        elif changed:
            example = map_leaves(_on_host, reader.example())
            self.space = _space_of(example, self.space, keep_bounds=reader.transform is None)
        self.layout = Layout(self.space, "obs")

    def batch(self, columns: list[Array]) -> Any:
        """The observations of these rows, with a batch axis."""
        batch = self._reader.observations(columns)
        return map_leaves(_on_host, batch) if self._convert else batch

    def each(self, columns: list[Array]) -> list[Any]:
        """One observation for each row. A Discrete value is a Python int, as in most envs."""
        pairs = zip(self.layout.leaves, self.layout.split(self.batch(columns)), strict=True)
        leaves = [
            rows.tolist() if isinstance(leaf.space, spaces.Discrete) else rows
            for leaf, rows in pairs
        ]
        return [self.layout.join(row) for row in zip(*leaves, strict=True)]


def space_for(example: Any, declared: Space | None) -> Space:
    """``declared`` if this batch of one value fits it, and else a space that it does fit."""
    example = map_leaves(_on_host, example)
    with contextlib.suppress(UsageError):
        if declared is not None:
            _require_fit(declared, example)
            return declared
    return _space_of(example, None, keep_bounds=False)


def _on_host(leaf: Any) -> Any:
    """An array of any library as a NumPy array, of a dtype that Gymnasium's spaces can have."""
    if not is_array(leaf):
        return leaf
    try:
        # A JAX array is copied, because a view of it would be read-only.
        array = leaf.numpy(force=True) if hasattr(leaf, "numpy") else np.array(leaf)
        if array.dtype.kind in "biuf":
            return array
    except TypeError:
        pass
    raise UsageError(
        f"no Gymnasium space holds observations of {leaf.dtype}: have obs_dtype and transform "
        "give a type that NumPy has"
    )


def _space_of(example: Any, before: Space | None, keep_bounds: bool) -> Space:
    """Infers a space from ``example``, which is a batch of one observation.

    Args:
        before: The env's own space at the same place in the nesting, if it has one.
        keep_bounds: The values were only cast, so the bounds of ``before`` still hold.
    """
    if is_array(example):
        return _box(example[0, ...], before if keep_bounds else None)
    parts = None if before is None else children(before)
    is_dict = isinstance(example, Mapping)
    if is_dict or (isinstance(example, tuple) and not isinstance(example, Objects)):
        known = dict(parts or ())
        items: Any = example.items() if is_dict else enumerate(example)
        inferred = [(key, _space_of(part, known.get(key), keep_bounds)) for key, part in items]
        return spaces.Dict(inferred) if is_dict else spaces.Tuple(space for _, space in inferred)
    if isinstance(example, Objects) and before is not None and parts is None:
        return before  # a value with no fixed shape, which was passed through
    raise UsageError(
        f"transform returned {example!r:.80}, whose space cannot be told: pass observation_space="
    )


def _box(row: Array, before: Space | None) -> Space:
    """The space of ``row``, which is a cast of a value of ``before`` if that is given."""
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
