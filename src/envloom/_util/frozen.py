"""Immutable copies of Python values, such as options and infos.

``freeze`` pickles a value, so that later changes to the original do not show and the copy can be
sent to another process. Each ``thaw`` gives a new object.
"""

from __future__ import annotations

import pickle
from typing import Any, TypeAlias

from envloom._util import pickling
from envloom._util.errors import BadValue, summary

# None and text cannot change, so they stand for themselves. Bytes are a pickle.
Frozen: TypeAlias = bytes | str | None


def freeze(value: Any, name: str) -> Frozen:
    """Freezes what the caller gives to an env. Raises ``BadValue``, which calls it ``name``."""
    if value is None or type(value) is str:
        return value
    try:
        return pickling.dumps(value)
    except Exception as error:
        if isinstance(value, dict):  # so that the error names the key that is to blame
            for key, item in value.items():
                if item is not value:
                    freeze(item, f"{name}[{key!r}]")
        raise BadValue(f"{name} cannot be pickled ({summary(error)})") from None


def freeze_result(value: Any, name: str) -> Frozen:
    """Freezes what an env gives back. It tries plain pickle first, which is faster."""
    if value is None or type(value) is str:
        return value
    try:
        return pickle.dumps(value, 4)
    except Exception:
        return freeze(value, name)


def thaw(frozen: Frozen) -> Any:
    return pickling.loads(frozen) if isinstance(frozen, bytes) else frozen
