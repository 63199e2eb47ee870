"""Finds where two instances of an env differ."""

from __future__ import annotations

import enum
import math
import pickle
import types
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from envloom import _plain as plain
from envloom._recovery.attributes import Attributes, capture
from envloom._recovery.walk import CONTAINERS, Path, parts, walk


def differences(live: Sequence[Any], twin: Sequence[Any]) -> tuple[Attributes, list[Path]]:
    """The plain attributes that would make ``twin`` like ``live``, and the others that differ."""
    ours, theirs = capture(live, math.inf), capture(twin, math.inf)
    patch = ours.only(
        {path for path, data in ours.values.items() if theirs.values.get(path) != data}
        | {first for path, first in ours.aliases.items() if theirs.aliases.get(path) != first}
    )
    others = {one.path: one.value for one in walk(twin)}
    layers = {(id(a), id(b)) for a, b in zip(live, twin, strict=True)}
    unlike = []
    for path, _, value, opened in walk(live):
        other = others.get(path)
        if opened:
            same = type(other) is type(value) and _same_model(value, other)
        else:
            same = path in ours.values or path in ours.aliases or alike(value, other, set(layers))
        if not same:
            unlike.append(path)
    return patch, unlike


def alike(a: Any, b: Any, seen: set[tuple[int, int]] | None = None) -> bool:
    """Equal in every bit that can be seen. What cannot be looked into counts as equal."""
    seen = set() if seen is None else seen
    if a is b or (id(a), id(b)) in seen:
        return True
    try:
        return plain.dumps(a) == plain.dumps(b)
    except plain.NotPlain:
        pass
    if _is_opaque(a) or _is_opaque(b):
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, enum.Enum | int | float | str):
        return bool(a == b)
    if isinstance(a, type | types.FunctionType):
        return bool(a.__qualname__ == b.__qualname__)
    if hasattr(type(a), "__array__"):
        return _same_array(a, b, seen)
    if isinstance(a, set | frozenset):
        return len(a) == len(b)
    seen.add((id(a), id(b)))
    ours, theirs = _contents(a), _contents(b)
    return len(ours) == len(theirs) and all(
        alike(x, y, seen) for x, y in zip(ours, theirs, strict=True)
    )


def _is_opaque(value: Any) -> bool:
    known = (*CONTAINERS, enum.Enum, int, float, str, type, types.FunctionType, types.NoneType)
    if isinstance(value, known) or hasattr(type(value), "__array__"):
        return False
    return parts(value) is None


def _contents(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return [part for pair in value.items() for part in pair]
    if isinstance(value, CONTAINERS):
        return list(value)
    return [part for pair in sorted((parts(value) or {}).items()) for part in pair]


def _same_array(a: Any, b: Any, seen: set[tuple[int, int]]) -> bool:
    """For a tensor, a data frame, or an array of objects or records."""
    try:
        a, b = (np.asarray(x.detach().cpu() if hasattr(x, "detach") else x) for x in (a, b))
    except (TypeError, ValueError, RuntimeError):
        return True
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if a.dtype.kind == "O":
        return all(alike(x, y, seen) for x, y in zip(a.flat, b.flat, strict=True))
    return bool(a.tobytes() == b.tobytes())


def _same_model(a: Any, b: Any) -> bool:
    """All of a MuJoCo model, of which only the usual parameters are captured."""
    return type(a).__name__ != "MjModel" or pickle.dumps(a) == pickle.dumps(b)
