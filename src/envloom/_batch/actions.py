"""Checks all the actions of a step before any env moves, and samples random ones."""

from __future__ import annotations

import copy
import math
import secrets
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from envloom._data.action_masks import allowed_actions
from envloom._data.arrays import Arrays
from envloom._data.layout import OBJECT, Array, Layout, Leaf, Space, check_nesting, children
from envloom._data.trees import Objects
from envloom._data.values import (
    arrays_within,
    as_numbers,
    fit,
    has_nan,
    refuse_nan,
    refuse_out_of_range,
)
from envloom._state import attributes
from envloom._state.attributes import Attributes
from envloom._state.restore import restore
from envloom._util.errors import BadValue, UsageError
from envloom._util.frozen import freeze

_INT64, _UINT64 = np.dtype(np.int64), np.dtype(np.uint64)
_FEW = 32
_BELOW = [frozenset(range(count)) for count in range(_FEW + 1)]


class ActionChecker:
    """Turns what the user passed into a column for each leaf of the action space."""

    def __init__(self, layout: Layout, num_envs: int, who: str = "envs to step") -> None:
        """``who`` is what an error calls those that need an action."""
        self._layout, self._who = layout, who
        self._choices = [_choices(leaf.space) for leaf in layout.leaves]
        leaf = None if layout.nested else layout.leaves[0]
        usual = leaf is not None and (self._choices[0] or leaf.dtype.kind == "f")
        self._usual = ((num_envs, *leaf.shape), leaf.dtype) if leaf and usual else None

    def usual(self, actions: Any) -> list[Array] | None:
        """The fast path, for one valid array or tensor with an action for every env.

        For anything else it returns ``None``, and ``batch`` then converts or refuses the actions.
        """
        if type(actions) is not np.ndarray:
            if type(actions) is not getattr(sys.modules.get("torch"), "Tensor", None):
                return None
            try:
                actions = actions.numpy()
            except (TypeError, RuntimeError):  # it needs a gradient, is on a GPU, or is bfloat16
                return None
        if (actions.shape, actions.dtype) != self._usual:
            return None
        if choices := self._choices[0]:
            return [actions] if _all_below(actions, choices) else None
        return None if has_nan(actions) else [actions]

    def batch(self, actions: Any, ids: Array) -> list[Array]:
        """One action for each of ``ids``. The columns may be the user's own arrays."""
        layout = self._layout
        try:
            if not layout.nested:
                return [_column(layout.leaves[0], self._choices[0], actions, len(ids), self._who)]
            parts: list[Any] = []
            _split_batch(layout.space, actions, layout.name, len(ids), parts)
            return [
                _column(leaf, choices, part, len(ids), self._who)
                for leaf, choices, part in zip(layout.leaves, self._choices, parts, strict=True)
            ]
        except BadValue as error:
            whose = f"env {ids[error.index[0]]}: " if error.index else ""
            raise UsageError(f"{whose}{error}") from None

    def of_one(self, action: Any) -> Any:
        """One action with no batch axis, as a batch of one."""
        leaves: list[Any] = []
        try:
            for leaf, part in zip(self._layout.leaves, self._layout.split(action), strict=True):
                if leaf.shapeless:
                    leaves.append([part])
                    continue
                array = as_numbers(part, leaf.name)
                if array.shape != leaf.shape and not _spare_axis(leaf, array.shape):
                    raise BadValue(f"{leaf.name} must have shape {leaf.shape}, got {array.shape}")
                leaves.append(array[None])
        except BadValue as error:
            raise UsageError(str(error)) from None
        return self._layout.join(leaves)


def _choices(space: Space) -> int:
    """``n`` for an int64 Discrete that starts at 0, whose range has a fast check; otherwise 0."""
    usual = isinstance(space, spaces.Discrete) and space.start == 0 and space.dtype == _INT64
    return int(space.n) if usual else 0  # type: ignore[attr-defined]


def _all_below(array: Array, choices: int) -> bool:
    if array.size <= _FEW and choices <= _FEW:  # for one env, this takes a fifth of NumPy's time
        return _BELOW[choices].issuperset(array.tolist())
    unsigned = array.view(_UINT64)  # a negative action is now a huge one
    return bool(unsigned.item(unsigned.argmax()) < choices)


def _spare_axis(leaf: Leaf, row_shape: tuple[int, ...]) -> bool:
    return row_shape == (1,) and isinstance(leaf.space, spaces.Discrete)


def _column(leaf: Leaf, choices: int, values: Any, count: int, who: str) -> Array:
    if leaf.shapeless:
        return _shapeless_column(leaf, values, count)
    array = values if type(values) is np.ndarray else as_numbers(values, leaf.name)
    shape = (count, *leaf.shape)
    if array.shape != shape:
        if array.shape[:1] != (count,) or not _spare_axis(leaf, array.shape[1:]):
            raise BadValue(
                f"{leaf.name} must have shape {shape}, a row for each of the {count} {who}, "
                f"got {array.shape}"
            )
        values = array = array[:, 0]
    if array.dtype != leaf.dtype:
        array = fit(values if isinstance(values, list) else array, shape, leaf.dtype, leaf.name)
    if choices and _all_below(array, choices):
        return array
    if leaf.dtype.kind == "f":
        refuse_nan(array, leaf.name)
    else:
        refuse_out_of_range(array, leaf.space, leaf.name)
    return array


def _shapeless_column(leaf: Leaf, values: Any, count: int) -> Array:
    if isinstance(values, np.ndarray) and values.ndim == 1:
        values = values.tolist()
    if not isinstance(values, list | tuple) or len(values) != count:
        raise BadValue(f"{leaf.name} must be a list of {count} values, got {values!r:.80}")
    column = np.empty(count, OBJECT)
    for row, value in enumerate(values):
        try:
            for array, space, name in arrays_within(leaf.space, value, leaf.name):
                refuse_nan(array, name)
                refuse_out_of_range(array, space, name)
            if isinstance(leaf.space, spaces.Text) and not leaf.space.contains(value):
                raise BadValue(f"{leaf.name} must lie in {leaf.space}, got {value!r:.80}")
            column[row] = freeze(value, leaf.name)
        except BadValue as error:
            raise BadValue(str(error), (row,)) from None
    return column


def _split_batch(space: Space, actions: Any, name: str, count: int, found: list[Any]) -> None:
    """Finds each leaf's batch, whether the env axis is inside the dicts and tuples or outside."""
    parts = children(space)
    if parts is None:
        found.append(actions)
        return
    if _is_rows(space, actions, name, count):
        if len(actions) != count:
            raise BadValue(f"{name} must hold {count} actions, one per env, got {len(actions)}")
        layout = Layout(space, name)
        found.extend(map(list, zip(*map(layout.split, actions), strict=True)))
        return
    check_nesting(space, actions, name)
    for key, part in parts:
        _split_batch(part, actions[key], f"{name}[{key!r}]", count, found)


def _is_rows(space: Space, actions: Any, name: str, count: int) -> bool:
    """Whether ``actions`` is a list with one whole action per env, and not a batch per part."""
    if not isinstance(space, spaces.Tuple):
        return isinstance(actions, list | tuple) and all(isinstance(a, Mapping) for a in actions)
    if not isinstance(actions, list | np.ndarray) or not getattr(actions, "ndim", 1):
        return False
    if len(actions) != len(space.spaces) or all(isinstance(a, tuple) for a in actions):
        return True
    if len(actions) == count > 1:
        raise BadValue(
            f"{name} is ambiguous, as {count} envs each take {count} parts: pass a tuple with a "
            "batch for each part, or a list with a tuple for each env"
        )
    return len(actions) == count


class ActionSampler:
    """Samples for the whole batch, so an env's actions do not depend on which others run."""

    def __init__(self, layout: Layout, num_envs: int, arrays: Arrays) -> None:
        self._layout, self._num_envs, self._arrays = layout, num_envs, arrays
        self._seed: int | None = None
        self._spaces: list[Space] | None = None

    def seed(self, seed: int | None) -> None:
        # A missing seed is drawn now, and not at the first sample, so that a checkpoint holds it.
        self._seed, self._spaces = secrets.randbits(128) if seed is None else seed, None

    def state(self) -> tuple[int | None, Attributes | None]:
        return self._seed, None if self._spaces is None else attributes.capture(self._spaces)

    def load(self, seed: int | None, generators: Attributes | None) -> None:
        self.seed(seed)
        if generators is not None:
            self._spaces = self._seeded_spaces()
            restore(self._spaces, generators)

    def sample(self, ids: Array, mask: Array | None = None) -> Any:
        """``mask`` has a row for each of ``ids``."""
        if mask is not None:
            actions = allowed_actions(
                self._layout.space, mask, self.generator(), ids, self._num_envs
            )
            return self._arrays.adopt(actions, self._layout.name)
        leaves: list[Any] = []
        for leaf, space in zip(self._layout.leaves, self._batched(), strict=True):
            batch = space.sample()
            if leaf.shapeless:
                leaves.append(Objects(batch[i] for i in ids.tolist()))
            else:
                leaves.append(self._arrays.adopt(batch[ids], leaf.name))
        return self._layout.join(leaves)

    def generator(self) -> np.random.Generator:
        """For other draws, which a checkpoint then repeats too."""
        return self._batched()[0].np_random

    def _batched(self) -> list[Space]:
        if self._spaces is None:
            self._spaces = self._seeded_spaces()
        return self._spaces

    def _seeded_spaces(self) -> list[Space]:
        leaves = self._layout.leaves
        batched = [batch_space(copy.deepcopy(leaf.space), self._num_envs) for leaf in leaves]
        seeds = np.random.SeedSequence(self._seed).generate_state(len(batched)).tolist()
        for space, seed in zip(batched, seeds, strict=True):
            space.seed(seed)
        return batched


def action_size(layout: Layout) -> int | None:
    """``n`` for Discrete, else the number of values in an action; ``None`` if that varies."""
    if isinstance(layout.space, spaces.Discrete):
        return int(layout.space.n)
    leaves: Sequence[Leaf] = layout.leaves
    if any(leaf.shapeless for leaf in leaves):
        return None
    return sum(math.prod(leaf.shape) for leaf in leaves)
