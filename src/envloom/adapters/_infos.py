"""Each env's info dict, merged into Gymnasium's layout: an array and a mask for each key."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from envloom._data.layout import Array


def merge(infos: Iterable[tuple[int, Mapping[Any, Any]]], num_envs: int) -> dict[str, Any]:
    """What ``VectorEnv._add_info`` builds from these env ids and infos, a key at a time.

    That method casts a key's values to the type of the first, so that 2.7 after 1 becomes 2.
    Here such a column is widened. It also allocates a mask for every value.
    """
    found: dict[Any, tuple[list[int], list[Any]]] = {}
    for env_id, info in infos:
        for key, value in info.items():
            if key not in found:
                found[key] = [], []
            ids, values = found[key]
            ids.append(env_id)
            values.append(value)
    merged: dict[str, Any] = {}
    for key, (ids, values) in found.items():
        where = slice(None) if len(ids) == num_envs and ids == sorted(ids) else ids
        if key == "final_obs":
            merged[key] = _objects(ids, values, num_envs)
        elif isinstance(values[0], dict) and all(isinstance(value, dict) for value in values):
            merged[key] = merge(zip(ids, values, strict=True), num_envs)
        elif (form := _form(values)) is None:
            merged[key] = _objects(ids, values, num_envs)
        else:
            merged[key] = np.zeros((num_envs, *form[0]), form[1])
            try:
                merged[key][where] = values
            except OverflowError:
                merged[key] = _objects(ids, values, num_envs)
        merged[f"_{key}"] = mask = np.zeros(num_envs, bool)
        mask[where] = True
    return merged


def _form(values: list[Any]) -> tuple[tuple[int, ...], np.dtype[Any]] | None:
    """The shape and dtype that hold all these values; ``None`` if only objects do."""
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
