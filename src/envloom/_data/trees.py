"""Takes, joins and moves rows of the fields of a ``Step``, which are trees of arrays.

This follows the nesting of a value, where ``layout`` follows that of a space. The two differ once
a ``transform`` or ``Step.replace`` has been used.
"""

from __future__ import annotations

import copy
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from envloom._data.arrays import Arrays
from envloom._data.layout import OBJECT, Array


class Objects(tuple[Any, ...]):
    """A tuple with a Python object per row, as opposed to the parts of a Tuple space."""

    __slots__ = ()


def is_array(value: Any) -> bool:
    return hasattr(value, "shape")


def map_leaves(function: Callable[..., Any], *trees: Any) -> Any:
    """Calls ``function`` on the matching arrays, or sequences of rows, of equally nested trees."""
    tree = trees[0]
    if isinstance(tree, Mapping) and not is_array(tree):
        return {key: map_leaves(function, *(t[key] for t in trees)) for key in tree}
    if _is_parts(tree):
        parts = [map_leaves(function, *parts) for parts in zip(*trees, strict=True)]
        return type(tree)(*parts) if hasattr(tree, "_fields") else tuple(parts)
    return function(*trees)


class Leaves:
    """The leaves of a tree. They are looked for only if somebody iterates over this."""

    def __init__(self, tree: Any) -> None:
        self._tree = tree

    def __iter__(self) -> Iterator[Any]:
        found: list[Any] = []
        map_leaves(found.append, self._tree)
        return iter(found)


def indexed(array: Any, index: Any) -> Any:
    """``array[index]``, for any dtype."""
    signed = _signed(array)
    return array[index] if signed is array else signed[index].view(array.dtype)


def take(tree: Any, index: Array) -> Any:
    """A copy of the given rows."""

    def rows(leaf: Any) -> Any:
        if is_array(leaf):
            return indexed(leaf, index)
        return Objects(copy.deepcopy(leaf[i]) for i in index.tolist())

    return map_leaves(rows, tree)


def concat(trees: list[Any], arrays: Arrays) -> Any:
    def rows(*leaves: Any) -> Any:
        if is_array(leaves[0]):
            return arrays.concat(list(leaves))
        return Objects(copy.deepcopy(row) for leaf in leaves for row in leaf)

    return map_leaves(rows, *trees)


def move(tree: Any, arrays: Arrays) -> Any:
    """A copy on the device of ``arrays``."""
    return map_leaves(lambda x: arrays.move(x) if is_array(x) else copy.deepcopy(x), tree)


def lay_out(rows: Any, shape: tuple[int, ...], cells: Array | None, fill: Any = 0) -> Any:
    """Replaces the first axis of each array in ``rows`` by the axes of ``shape``.

    Args:
        cells: The flat position of each row in the result, which is ``fill`` elsewhere.
            ``None`` if the rows fill it.
    """
    size = math.prod(shape)

    def laid_out(leaf: Any) -> Any:
        if not is_array(leaf):
            leaf = np.fromiter(leaf, OBJECT, len(leaf))
        row = tuple(leaf.shape[1:])
        if cells is None:
            return leaf.reshape((*shape, *row))
        if hasattr(leaf, "at"):  # JAX
            filled = leaf.__array_namespace__().full_like(leaf, fill, shape=(size, *row))
            return filled.at[cells].set(leaf).reshape((*shape, *row))
        if not isinstance(leaf, np.ndarray):
            padded = leaf.new_full((size, *row), fill)
        elif leaf.dtype == OBJECT:
            padded = np.full((size, *row), None)
        else:
            padded = np.full((size, *row), fill, leaf.dtype)
        _signed(padded)[cells] = _signed(leaf)
        return padded.reshape((*shape, *row))

    return map_leaves(laid_out, rows)


def _signed(array: Any) -> Any:
    """The array, or a signed view of it. torch's indexing lacks uint16, uint32 and uint64."""
    torch = sys.modules.get("torch")
    if not (torch and isinstance(array, torch.Tensor)):
        return array
    signed = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
    return array.view(signed[array.dtype]) if array.dtype in signed else array


def _is_parts(tree: Any) -> bool:
    """Whether this is a tuple of sub-trees, and not a leaf with one item per row."""
    if not isinstance(tree, tuple) or isinstance(tree, Objects):
        return False
    # A user's own tuple of strings or numbers can only be rows.
    return all(
        isinstance(part, Mapping | tuple | list) or getattr(part, "ndim", 0) for part in tree
    )
