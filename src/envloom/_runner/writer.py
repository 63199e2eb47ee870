"""Checks what envs return, and writes it into the table."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from envloom._data.layout import OBJECT, Array, Layout, Leaf, children
from envloom._data.values import (
    any_numbers,
    arrays_within,
    as_numbers,
    fit_loosely,
    has_nan,
    is_nothing,
    refuse_nan,
)
from envloom._util.errors import BadValue
from envloom._util.frozen import Frozen, freeze_result
from envloom._util.old_versions import NUMPY_1, OneOf

REWARD_LIMIT = float(np.finfo(np.float32).max)
_SEVERAL_REWARDS = (
    "; for several objectives, pass wrappers=[mo_gymnasium.wrappers.LinearReward], which gives "
    'their weighted sum and keeps the vector in info["vector_reward"]'
)
_FEW = 256
# The codes of the dtypes for which NumPy itself refuses an int that is too large.
_CHECKED = np.dtype(np.int64).char if NUMPY_1 else "bhilq"
_COMPOUND = (OneOf, spaces.Sequence, spaces.Graph)  # any other shapeless leaf may be a str


class ObsWriter:
    """Writes the observations of some envs into the table's ``obs``, or its ``final_obs``.

    Attributes:
        vectors: Where an observation is one 1-D array, each env's row as a memoryview. A store to
            it checks type and shape and copies, in one call, at half the cost of doing so in NumPy.
    """

    def __init__(
        self,
        layout: Layout,
        columns: list[Array],
        objects: list[dict[int, Frozen]],
        ids: range,
        check_nan: bool,
    ) -> None:
        self._layout, self._check_nan = layout, check_nan
        spare = iter(objects)  # a shapeless leaf goes to one of these instead of its column
        self._pairs: list[tuple[Leaf, Any]] = [
            (leaf, next(spare) if leaf.shapeless else column)
            for leaf, column in zip(layout.leaves, columns, strict=True)
        ]
        # A Dict of leaves, such as MiniGrid's, is taken apart in a tenth of the time of `split`.
        parts = children(layout.space) if type(layout.space) is spaces.Dict else None
        self._keys = (
            [k for k, _ in parts] if parts and all(children(x) is None for _, x in parts) else None
        )
        self._texts = {
            x.name for x in layout.leaves if x.shapeless and not isinstance(x.space, _COMPOUND)
        }
        self._opaque = self._texts - {
            x.name for x in layout.leaves if isinstance(x.space, spaces.Text)
        }
        self._floats = [p for p in self._pairs if check_nan and p[0].dtype.kind == "f"]
        vector = not layout.nested and len(layout.leaves[0].shape) == 1
        self.vectors: dict[int, Any] = {i: columns[0][i].data for i in ids} if vector else {}
        # NaN differs from itself, in a memoryview too, which for few values beats NumPy.
        own = [column[ids.start : ids.stop].reshape(-1) for _, column in self._floats]
        self._small = [a.data for a in own if a.size <= _FEW and a.itemsize in (4, 8)]
        self._large = [a for a in own if a.size > _FEW or a.itemsize not in (4, 8)]

    def write(self, env_id: int, obs: Any) -> None:
        """NaN in a column is left to ``any_nan``, which is faster on many rows at once."""
        if self.vectors:
            try:
                self.vectors[env_id][:] = obs
                return
            except (TypeError, ValueError, NotImplementedError, BufferError):
                pass
        parts = self._split(obs) if self._layout.nested else (obs,)
        for (leaf, column), part in zip(self._pairs, parts, strict=False):
            if (
                type(part) is np.ndarray
                and part.shape == leaf.shape
                and part.dtype == leaf.dtype != OBJECT
            ) or (type(part) is str and leaf.name in self._texts):
                column[env_id] = part
            elif leaf.name in self._opaque:
                column[env_id] = freeze_result(part, leaf.name)
            elif leaf.shapeless:
                for array, _, name in arrays_within(leaf.space, part, leaf.name):
                    if self._check_nan:
                        refuse_nan(array, name)
                column[env_id] = freeze_result(part, leaf.name)
            elif type(part) in (int, np.int64) and not leaf.shape and leaf.dtype.char in _CHECKED:
                try:
                    column[env_id] = int(part)  # toy text, at a tenth of the cost of a fit
                except OverflowError:
                    raise BadValue(f"{leaf.name} must fit {leaf.dtype}, got {part}") from None
            else:
                column[env_id] = fit_loosely(part, leaf.shape, leaf.dtype, leaf.name)

    def _split(self, obs: Any) -> list[Any]:
        if self._keys is not None and type(obs) is dict:
            try:
                return [obs[key] for key in self._keys]
            except KeyError:
                pass
        return self._layout.split(obs, loosely=True)

    def any_nan(self) -> bool:
        """Whether any row of these envs holds NaN."""
        for view in self._small:
            if view != view:
                return True
        return bool(self._large) and any(map(has_nan, self._large))

    def find_nan(self, env_id: int) -> str | None:
        """The name of the first leaf that holds NaN in this env's row."""
        return next((leaf.name for leaf, c in self._floats if has_nan(c[env_id, ...])), None)


def checked_reward(reward: Any, check_nan: bool) -> float:
    """Any real number, or an array of one, as a float that float32 can hold."""
    if isinstance(reward, float | int | np.floating | np.integer):
        value = float(reward)
    else:
        array = any_numbers(reward, "reward")
        if array.size != 1:
            raise BadValue(f"reward must be one number, got shape {array.shape}{_SEVERAL_REWARDS}")
        value = float(array.item())
    if not -REWARD_LIMIT <= value <= REWARD_LIMIT:
        if math.isfinite(value):
            raise BadValue(f"reward overflows float32, got {value}")
        if check_nan and math.isnan(value):
            raise BadValue("reward must not be NaN")
    return value


def checked_flag(flag: Any, name: str) -> bool:
    """A bool, 0 or 1, an integer count of reasons to end, or ``None`` or an empty container.

    Anything else is more likely a reward or an info in the wrong place, and is refused.
    """
    if isinstance(flag, bool | np.bool_) or is_nothing(flag):
        return bool(flag)
    array = as_numbers(flag, name)
    is_count = array.size == 1 and array.dtype.kind != "f" and array.item() >= 0
    if not is_count and (array.size != 1 or array.item() not in (0, 1)):
        raise BadValue(f"{name} must be a bool, got {flag!r:.80}")
    return bool(array.item())
