"""Reads one key from a column of frozen infos, as an array with a row for each info."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from envloom._data.infos import MISSING, record_values, thaw_value
from envloom._data.layout import Array
from envloom._data.values import as_numbers
from envloom._util.errors import BadValue, UsageError


def info_array(cells: Array, env_ids: Array, key: Any, default: Any, is_cut: Array) -> Array:
    """A new array from an info column.

    Args:
        default: ``...`` if there is none.
        is_cut: The rows that need none, since a fault has left them without the env's info.
            Another row must show the shape and the dtype.
    """
    path = key if isinstance(key, tuple) else (key,)
    if not path or not all(isinstance(part, str | int) for part in path):
        raise UsageError(f"key must be a str, or a tuple of them for a nested one, got {key!r:.80}")
    name = "info" + "".join(f"[{part!r}]" for part in path)
    values, found = lookup(cells, env_ids, path, name)
    if default is ...:
        if found.all():
            return values
        if (lacking := ~(found | is_cut & found.any())).any():
            raise UsageError(
                f"env {env_ids[lacking.argmax()]} has no {name}, as in {lacking.sum()} of "
                f"the {len(found)} rows: pass default=, or final=True for a key that only a step "
                "gives, since the info of a new episode is that of its reset"
            )
        default = 0
    try:
        filler = as_numbers(default, "default")
        row = values.shape[1:] if len(values) else filler.shape
        dtype = _common_dtype(values.dtype, filler) if len(values) else filler.dtype
        result = np.full((len(found), *row), np.broadcast_to(filler, row), dtype)
    except BadValue as error:
        raise UsageError(str(error)) from None
    except ValueError:
        raise UsageError(f"default has shape {filler.shape}, but {name} has {row}") from None
    if len(values):
        result[found] = values
    return result


def lookup(
    cells: Array,
    env_ids: Array,
    path: tuple[Any, ...],
    name: str,
    convert: Callable[[Any, str], Array] = as_numbers,
) -> tuple[Array, Array]:
    """The values of the rows that have this key, and a mask of those rows.

    A kernel's records are read a whole format at a time. Of any other info, only the value that is
    asked for is thawed.

    Args:
        convert: Makes an array of one value of a Python info, or raises ``BadValue``.
    """
    records: dict[str, tuple[list[int], list[bytes]]] = {}
    rows, singles = [], []
    for row, cell in enumerate(cells.tolist()):
        if type(cell) is tuple:
            if cell[0] not in records:
                records[cell[0]] = [], []
            places, data = records[cell[0]]
            places.append(row)
            data.append(cell[1])
        elif (
            cell is not None and (value := thaw_value(cell, env_ids.item(row), path)) is not MISSING
        ):
            try:
                singles.append(value if type(value) is np.float64 else convert(value, name))
            except BadValue as error:
                raise UsageError(f"env {env_ids[row]}: {error}") from None
            rows.append(row)
    shapes = {value.shape: row for row, value in zip(rows, singles, strict=True)}
    parts = []
    for text, (places, data) in records.items():
        if (part := record_values(text, data, path)) is not None:
            parts.append((places, part))
            shapes[part.shape[1:]] = places[0]
    if len(shapes) > 1:
        (one, first), (other, second), *_ = shapes.items()
        raise UsageError(
            f"{name} has shape {one} in env {env_ids[first]} and {other} in env {env_ids[second]}"
        )
    parts += [(rows, np.array(singles))] if rows else []
    found = np.zeros(len(cells), bool)
    if not parts:
        return np.zeros(0), found
    order = np.concatenate([places for places, _ in parts])
    found[order] = True
    values = np.concatenate([part for _, part in parts])
    return values if len(parts) == 1 else values[order.argsort()], found


def _common_dtype(dtype: np.dtype[Any], filler: Array) -> np.dtype[Any]:
    """That of the values if it can hold the default, so that ``default=0`` widens nothing."""
    with np.errstate(all="ignore"):
        if dtype.kind == "f" or np.array_equal(filler.astype(dtype), filler):
            return dtype
    return np.result_type(dtype, filler.dtype)
