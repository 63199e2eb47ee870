"""A space as a flat list of leaves, each of which is one column of a batch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from envloom._util.errors import BadValue

Array: TypeAlias = NDArray[Any]
Space: TypeAlias = spaces.Space[Any]

OBJECT = np.dtype(object)
ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)

# Gymnasium and SB3 pass an action with a fraction to an env whose space is an integer Box, but our
# integer column cannot hold one. So an adapter first sends the action by `set_attr` under this
# name, and the next step uses it in place of the column. Settings are journalled, which keeps
# restarts and checkpoints exact.
UNROUNDED_ACTION = "<unrounded action>"


@dataclass(frozen=True, slots=True)
class Leaf:
    """A part of a space that is no Dict or Tuple.

    A *shapeless* leaf, such as Text or Graph, has no fixed shape. Its column holds one Python
    object per env, so its shape is ``()`` and its dtype is object.
    """

    name: str  # as an error spells it: obs['image']
    space: Space
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    shapeless: bool


class Layout:
    """Takes the values of a space apart into leaves, and puts them together again."""

    def __init__(self, space: Space, name: str) -> None:
        self.space = space
        self.name = name
        self.leaves = list(_leaves(space, name))
        self.nested = isinstance(space, spaces.Dict | spaces.Tuple)

    @property
    def row_bytes(self) -> int:
        return sum(int(np.prod(leaf.shape)) * leaf.dtype.itemsize for leaf in self.leaves)

    def under(self, key: str) -> range:
        """The positions of the leaves under this key of a Dict. It is empty if there is none."""
        start = 0
        for name, part in children(self.space) or ():
            count = sum(1 for _ in _leaves(part, ""))
            if name == key:
                return range(start, start + count)
            start += count
        return range(0)

    def split(self, value: Any, *, loosely: bool = False) -> list[Any]:
        """The leaves of one value, in order. Raises ``BadValue`` if its nesting is wrong.

        Args:
            loosely: A Dict's value may be anything that has its keys. Other keys are left out.
        """
        found: list[Any] = []
        _split(self.space, value, self.name, found, loosely)
        return found

    def join(self, leaves: Sequence[Any]) -> Any:
        """Nests the given leaves as the space does. They may be single values or batches."""
        return _join(self.space, iter(leaves)) if self.nested else leaves[0]


def children(space: Space) -> Sequence[tuple[Any, Space]] | None:
    """The keys and sub-spaces of a Dict or Tuple; ``None`` for a leaf."""
    # Exact types first: isinstance on these abstract classes is slow, and this runs per step.
    kind = type(space)
    if kind in ARRAY_SPACES:
        return None
    if isinstance(space, spaces.Dict):
        return list(space.spaces.items())
    if isinstance(space, spaces.Tuple):
        return list(enumerate(space.spaces))
    return None


def is_integer_box(space: Space) -> bool:
    return isinstance(space, spaces.Box) and np.dtype(space.dtype).kind in "iu"


def check_nesting(space: Space, value: Any, name: str) -> None:
    """Raises ``BadValue`` unless ``value`` has this Dict's keys, or this Tuple's length."""
    if isinstance(space, spaces.Dict):
        if not (type(value) is dict or isinstance(value, Mapping)):
            raise BadValue(f"{name} must be a dict, got {type(value).__name__}")
        if value.keys() != space.spaces.keys():
            raise BadValue(f"{name} must have the keys {list(space.spaces)}, got {list(value)}")
    elif isinstance(space, spaces.Tuple):
        if not (isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.ndim)):
            raise BadValue(f"{name} must be a tuple, got {type(value).__name__}")
        if len(value) != len(space.spaces):
            raise BadValue(f"{name} must have {len(space.spaces)} parts, got {len(value)}")


def _leaves(space: Space, name: str) -> Iterator[Leaf]:
    parts = children(space)
    if parts is not None:
        for key, part in parts:
            yield from _leaves(part, f"{name}[{key!r}]")
    elif isinstance(space, ARRAY_SPACES):
        shape = tuple(int(n) for n in space.shape or ())
        # By name, since an unpickled dtype is a new object, which NumPy compares slowly.
        yield Leaf(name, space, shape, np.dtype(np.dtype(space.dtype).name), shapeless=False)
    else:
        yield Leaf(name, space, (), OBJECT, shapeless=True)


def _split(space: Space, value: Any, name: str, found: list[Any], loosely: bool) -> None:
    parts = children(space)
    if parts is None:
        found.append(value)
        return
    try:
        check_nesting(space, value, name)
    except BadValue:
        if not (loosely and isinstance(space, spaces.Dict) and _has_keys(value, space)):
            raise
    for key, part in parts:
        _split(part, value[key], f"{name}[{key!r}]", found, loosely)


def _has_keys(value: Any, space: spaces.Dict) -> bool:
    """Whether a mapping, a pandas row or a NumPy record has all the keys of this space."""
    if callable(getattr(value, "keys", None)):
        keys = value.keys()
    else:
        keys = getattr(getattr(value, "dtype", None), "names", None) or ()
    return all(key in keys for key in space.spaces)


def _join(space: Space, leaves: Iterator[Any]) -> Any:
    parts = children(space)
    if parts is None:
        return next(leaves)
    if isinstance(space, spaces.Dict):
        return {key: _join(part, leaves) for key, part in parts}
    return tuple(_join(part, leaves) for _, part in parts)
