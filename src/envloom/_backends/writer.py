"""Checks what envs return, and writes it into the table."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from envloom._errors import Misfit
from envloom._frozen import freeze_result
from envloom._layout import Array, Layout
from envloom._values import arrays_within, as_numbers, fit, has_nan, refuse_nan

REWARD_LIMIT = float(np.finfo(np.float32).max)


class ObsWriter:
    """Writes observations into one set of columns: the table's ``obs``, or its ``final_obs``."""

    def __init__(self, layout: Layout, columns: list[Array], check_nan: bool) -> None:
        self._layout, self._check_nan = layout, check_nan
        self._pairs = list(zip(layout.leaves, columns, strict=True))
        self._floats = [p for p in self._pairs if check_nan and p[0].dtype.kind == "f"]

    def write(self, row: int, obs: Any) -> None:
        """NaN in a column is left to ``find_nan``, which is faster on many rows at once."""
        parts = self._layout.split(obs) if self._layout.nested else (obs,)
        for (leaf, column), part in zip(self._pairs, parts, strict=True):
            if leaf.shapeless:
                for array, _, name in arrays_within(leaf.space, part, leaf.name):
                    if self._check_nan:
                        refuse_nan(array, name)
                column[row] = freeze_result(part, leaf.name)
            elif type(part) is int and not leaf.shape and leaf.dtype.kind == "i":
                try:
                    column[row] = part  # toy text and MiniGrid's direction, at a tenth of the cost
                except OverflowError:
                    raise Misfit(f"{leaf.name} must fit {leaf.dtype}, got {part}") from None
            else:
                column[row] = fit(part, leaf.shape, leaf.dtype, leaf.name)

    def find_nan(self, where: slice | Array) -> tuple[int, str] | None:
        """The position within ``where`` of a row that holds NaN, and the name of the leaf."""
        for leaf, column in self._floats:
            rows = column[where]
            if has_nan(rows):
                return int(np.argwhere(np.isnan(rows))[0, 0]), leaf.name
        return None


def checked_reward(reward: Any, check_nan: bool) -> float:
    """Any real number, or an array of one, as a float that float32 can hold."""
    if isinstance(reward, float | int | np.floating | np.integer):
        value = float(reward)
    else:
        array = as_numbers(reward, "reward")
        if array.size != 1:
            raise Misfit(f"reward must be one number, got shape {array.shape}")
        value = float(array.item())
    if not -REWARD_LIMIT <= value <= REWARD_LIMIT:
        if math.isfinite(value):
            raise Misfit(f"reward overflows float32, got {value}")
        if check_nan and math.isnan(value):
            raise Misfit("reward must not be NaN")
    return value


def checked_flag(flag: Any, name: str) -> bool:
    if isinstance(flag, bool | np.bool_):
        return bool(flag)
    array = as_numbers(flag, name)
    if array.size != 1 or array.item() not in (0, 1):
        raise Misfit(f"{name} must be a bool, got {flag!r:.80}")
    return bool(array.item())
