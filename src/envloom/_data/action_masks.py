"""Finds the mask of the allowed actions in rows, and draws actions that it allows."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from envloom._data.info_arrays import lookup
from envloom._data.layout import Array, Layout, Space
from envloom._data.rows import Rows
from envloom._data.values import as_numbers
from envloom._util.errors import UsageError

KEY = "action_mask"  # of an observation or an info


def mask_leaves(layout: Layout) -> list[int]:
    """The positions of the leaves of an observation that make up its mask, if it has one."""
    return [index for index in layout.under(KEY) if not layout.leaves[index].shapeless]


def mask_of_leaves(columns: list[Array]) -> Array:
    """A new array. The parts of a mask, as Gymnasium has for MultiDiscrete, are laid end to end."""
    if len(columns) == 1:
        return columns[0].astype(bool)
    flat = [column.reshape(len(column), math.prod(column.shape[1:])) for column in columns]
    return np.concatenate(flat, 1).astype(bool)


def mask_of(rows: Rows, layout: Layout) -> Array | None:
    """A new array from the observations, or else from the infos. ``None`` if neither has one."""
    if leaves := mask_leaves(layout):
        return mask_of_leaves([rows.obs[index] for index in leaves])
    values, found = lookup(rows.info, rows.env_id, (KEY,), f"info[{KEY!r}]", as_mask)
    if not len(values):
        return None
    if len(values) == len(found):
        return values.astype(bool)
    if (lacking := ~(found | rows.finished())).any():
        raise UsageError(
            f"env {rows.env_id[lacking.argmax()]} gave no info[{KEY!r}], though it awaits an "
            "action and other rows have one: an env must give it at its reset and at every step"
        )
    mask = np.zeros((len(found), *values.shape[1:]), bool)  # a finished env can take no action
    mask[found] = values
    return mask


def allowed_actions(
    space: Space, mask: Array, generator: np.random.Generator, ids: Array, total: int | None
) -> Array:
    """Draws an action for each row of the mask, evenly among those that it allows.

    Args:
        ids: The env of each row. Numbers are drawn for all ``total`` envs, so that an env's action
            does not depend on which others run. With ``None``, they are drawn for each row.
    """
    sizes = _choices(space)
    if math.prod(mask.shape[1:]) != sum(sizes):
        raise UsageError(
            f"a mask for {space} must have {sum(sizes)} values, got shape {mask.shape[1:]}"
        )
    draws = generator.random((total or len(ids), len(sizes)))[ids if total else ...]
    parts = np.split(mask.reshape(len(ids), -1), np.cumsum(sizes)[:-1], 1)
    chosen = np.empty(draws.shape, np.int64)
    for index, part in enumerate(parts):
        counts = part.cumsum(1)
        if not counts[:, -1].all():
            raise UsageError(f"the mask of env {ids[counts[:, -1].argmin()]} allows no action")
        chosen[:, index] = (counts <= draws[:, index, None] * counts[:, -1:]).sum(1)
    actions: Array = chosen.reshape(len(ids), *space.shape or ()) + getattr(space, "start", 0)
    return actions.astype(space.dtype)


def _choices(space: Space) -> list[int]:
    """How many values each part of an action has. A mask lists them all, as sb3-contrib's does."""
    if isinstance(space, spaces.Discrete):
        return [int(space.n)]
    if isinstance(space, spaces.MultiDiscrete):
        return list(space.nvec.ravel().tolist())
    if isinstance(space, spaces.MultiBinary):
        return [2] * math.prod(space.shape)
    raise UsageError(f"a mask needs a Discrete, MultiDiscrete or MultiBinary space, got {space}")


def as_mask(value: Any, name: str) -> Array:
    """Gymnasium's tuple of arrays is joined."""
    if isinstance(value, tuple) and value and all(getattr(part, "ndim", 0) for part in value):
        return np.concatenate([as_numbers(part, name).ravel() for part in value])
    return as_numbers(value, name)
