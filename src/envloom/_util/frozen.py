"""Python objects as immutable snapshots, which cross processes and thaw into a fresh copy."""

from __future__ import annotations

import pickle
from typing import Any, TypeAlias

from envloom._util import pickling
from envloom._util.errors import BadValue, summary

# None and text are their own snapshots. Bytes are a pickle.
Frozen: TypeAlias = bytes | str | None


def freeze(value: Any, name: str) -> Frozen:
    """A snapshot of something that the caller gives to an env. May raise ``BadValue``."""
    if value is None or type(value) is str:
        return value
    try:
        return pickling.dumps(value)
    except Exception as error:
        if isinstance(value, dict):
            for key, item in value.items():
                if item is not value:
                    freeze(item, f"{name}[{key!r}]")
        raise BadValue(f"{name} cannot be pickled ({summary(error)})") from None


def freeze_result(value: Any, name: str) -> Frozen:
    """A snapshot of something that an env gives back, by the faster pickler where it will do."""
    if value is None or type(value) is str:
        return value
    try:
        return pickle.dumps(value, 4)
    except Exception:
        return freeze(value, name)


def thaw(frozen: Frozen) -> Any:
    return pickling.loads(frozen) if isinstance(frozen, bytes) else frozen
