"""The names of the leaves of a space in a safetensors message."""

from __future__ import annotations

from envloom._data.layout import Space, children
from envloom._util.errors import UsageError


def leaf_names(space: Space, field: str) -> list[str]:
    """Names each leaf of a field, in the order of a ``Layout``: ``obs.image``, ``obs.pair.0``."""
    parts = children(space)
    if parts is None:
        return [field]
    names = [name for key, part in parts for name in leaf_names(part, f"{field}.{key}")]
    if len(set(names)) != len(names):
        raise UsageError(f"{space} cannot be served: two of its parts have the same dotted name")
    return names
