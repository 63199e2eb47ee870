"""A digest of all that can be seen in a value, plain or not, which two processes can compare."""

from __future__ import annotations

import enum
import hashlib
import pickle
import types
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from envloom import _plain as plain
from envloom._recovery.walk import CONTAINERS, parts

_SCALARS = (bool, int, float, complex, str, bytes, np.generic)


def fingerprint(value: Any, ignored: frozenset[int] = frozenset()) -> bytes | None:
    """``None`` if it holds things that cannot be looked into, such as pictures, and nothing else.

    It uses no recursion, since an env may hold a long chain of objects.

    Args:
        ignored: The ids of objects that are not to be entered, such as the env itself.
    """
    digest, todo = hashlib.sha256(), [value]
    numbers: dict[int, tuple[int, Any]] = {}  # with the object, so that its id is not used again
    opaque = visible = False
    while todo:
        item = todo.pop()
        if item is None or id(item) in ignored:
            token: Any = b""
        elif isinstance(item, _SCALARS) and not isinstance(item, enum.Enum):
            token, visible = repr(item).encode(), True
        elif id(item) in numbers:
            token = b"@%d" % numbers[id(item)][0]
        elif (token := _leaf(item)) is not None:
            visible = True
        elif (opened := _opened(item)) is None:
            token, opaque = b"", True  # as None, which is what a cache holds before it is filled
        else:
            if not isinstance(item, tuple | frozenset):  # whether equal ones are shared is chance
                numbers[id(item)] = len(numbers), item
            token = f"{type(item).__name__}{opened[0]}".encode()
            todo += opened[1]
        digest.update(len(token).to_bytes(8, "little"))
        digest.update(token)
    return digest.digest() if visible or not opaque else None


def alike(a: Any, b: Any) -> bool:
    return fingerprint(a) == fingerprint(b)


def _leaf(item: Any) -> bytes | None:
    kind = type(item)
    if isinstance(item, enum.Enum):
        return f"{kind.__name__}.{item.name}".encode()
    if isinstance(item, type | types.FunctionType):
        return item.__qualname__.encode()
    if isinstance(item, set | frozenset):
        return b"".join(sorted(fingerprint(member) or b"" for member in item))
    if kind.__name__ == "ALEInterface":
        return bytes(item.cloneState(include_rng=True).serialize())
    if kind.__name__ == "MjModel":
        return pickle.dumps(item)
    array = _as_array(item)
    if array is not None and array.dtype.kind != "O":
        content = hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return f"{array.dtype}{array.shape}{content.hexdigest()}".encode()
    if array is not None or isinstance(item, CONTAINERS):
        return None
    try:
        return plain.dumps(plain.as_stock(item))
    except plain.NotPlain:
        return None


def _opened(item: Any) -> tuple[Any, list[Any]] | None:
    """What gives it its form, and what it holds."""
    if (array := _as_array(item)) is not None:
        return array.shape, array.ravel().tolist()
    if (found := parts(item)) is not None:
        names = sorted(found)
        return names, [found[name] for name in names]
    if isinstance(item, Mapping):
        simple = all(type(key) in (int, str) for key in item)
        return (list(item), [*item.values()]) if simple else (len(item), [*item.items()])
    if isinstance(item, CONTAINERS):
        return len(item), list(item)
    if isinstance(item, types.GeneratorType) and (frame := item.gi_frame):
        return frame.f_lasti, [dict(frame.f_locals)]
    if isinstance(item, Iterator):
        try:
            with warnings.catch_warnings(action="ignore"):
                return "", list(item.__reduce__()[1:])
        except Exception:  # a file, for one
            return None
    return None


def _as_array(item: Any) -> Any:
    """Of an array, a tensor or a data frame."""
    if not hasattr(type(item), "__array__"):
        return None
    try:
        return np.asarray(item.detach().cpu() if hasattr(item, "detach") else item)
    except (TypeError, ValueError, RuntimeError):
        return None
