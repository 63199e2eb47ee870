"""Merges the envs' info dicts into Gymnasium's layout, with an array and a mask for each key."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from envloom._data.layout import Array


def merge(infos: Mapping[int, Mapping[Any, Any]], num_envs: int) -> dict[str, Any]:
    """Builds what Gymnasium's ``VectorEnv._add_info`` would, from the infos of some envs by id.

    That method is not used for two reasons. It casts a key's values to the type of the first, so
    that 2.7 after 1 becomes 2, where this widens the array. And it allocates a mask for each value.
    """
    return _merge(infos, num_envs, flat=False)


def merge_flat(infos: Mapping[int, Mapping[Any, Any]], num_envs: int) -> dict[str, Any]:
    """As ``merge``, in the layout of Gymnasium 0.29: a dict or an array stays one object."""
    return _merge(infos, num_envs, flat=True)


def _merge(infos: Mapping[int, Mapping[Any, Any]], num_envs: int, flat: bool) -> dict[str, Any]:
    found: dict[Any, tuple[list[int], list[Any]]] = {}
    for env_id, info in sorted(infos.items()):
        for key, value in info.items():
            if key not in found:
                found[key] = [], []
            ids, values = found[key]
            ids.append(env_id)
            values.append(value)
    merged: dict[str, Any] = {}
    for key, (ids, values) in found.items():
        where = slice(None) if len(ids) == num_envs else ids
        if isinstance(values[0], dict | np.ndarray) if flat else key == "final_obs":
            merged[key] = _objects(ids, values, num_envs)
        elif isinstance(values[0], dict) and all(isinstance(value, dict) for value in values):
            merged[key] = merge(dict(zip(ids, values, strict=True)), num_envs)
        elif (form := _shape_and_dtype(values)) is None:
            merged[key] = _objects(ids, values, num_envs)
        else:
            merged[key] = np.zeros((num_envs, *form[0]), form[1])
            try:
                merged[key][where] = values
            except OverflowError:  # an int that does not fit int64
                merged[key] = _objects(ids, values, num_envs)
        merged[f"_{key}"] = mask = np.zeros(num_envs, bool)
        mask[where] = True
    return merged


def _shape_and_dtype(values: list[Any]) -> tuple[tuple[int, ...], np.dtype[Any]] | None:
    """Those of a numeric array that can hold each of these values, or ``None`` if none can."""
    kinds = set(map(type, values))
    if all(kind in (int, float, bool) or issubclass(kind, np.number) for kind in kinds):
        return (), np.result_type(*map(np.dtype, kinds))
    if all(issubclass(kind, np.ndarray) for kind in kinds):
        shapes, dtypes = {value.shape for value in values}, {value.dtype for value in values}
        if len(shapes) == 1 and (len(dtypes) == 1 or all(d.kind in "biufc" for d in dtypes)):
            return shapes.pop(), np.result_type(*dtypes)
    return None


def _objects(ids: list[int], values: list[Any], num_envs: int) -> Array:
    column = np.full(num_envs, None, object)
    for env_id, value in zip(ids, values, strict=True):
        column[env_id] = value
    return column
