"""The settings that must be the same in the batch that saves and the batch that loads.

A checkpoint stores them as its *identity*. A load compares that with its own, so that it can refuse
early and name the setting that differs.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import hashlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from envloom._data.layout import Layout, Space
from envloom._util import plain
from envloom._util.errors import CheckpointError

_BOUNDS = ("low", "high", "n", "nvec", "start", "min_length", "max_length", "stack")
_INNER = ("spaces", "feature_space", "node_space", "edge_space")
_SHOWN = 8  # values of an array, above which it is described by a hash


def identity(
    settings: Mapping[str, Any],
    layouts: Sequence[Layout],
    kwargs: Mapping[str, Any],
    levels: Sequence[int] | None,
) -> dict[str, Any]:
    """A batch's identity as plain data, under the names that an error message uses.

    It holds no ``repr`` of a space or an object, since a library may reword that.
    """
    obs, action = ({leaf.name: _space(leaf.space) for leaf in one.leaves} for one in layouts)
    if levels is not None and not isinstance(levels, range):
        even = range(levels[0], levels[-1] + 1)
        levels = even if len(even) == len(levels) and tuple(even) == levels else list(levels)
    return {
        "env": settings["env"],
        "num_envs": settings["num_envs"],
        # How an env is drawn does not decide its future, and a run may be loaded to be watched.
        "env_kwargs": _described({k: v for k, v in kwargs.items() if k != "render_mode"}),
        "levels": levels,
        "observation space": [list(obs), obs],  # the order too, which is that of the columns
        "action space": [list(action), action],
        "time limit": settings["time_limit"],
        "isolate_random": settings["isolate_random"] or None,  # version 1 has no such entry
        "normalize": settings["normalize"],
    }


def registered(names: str | Sequence[str]) -> dict[str, Any]:
    """The kwargs with which each of these names is now registered, if it is Gymnasium's."""
    specs = map(gymnasium.registry.get, {names} if isinstance(names, str) else set(names))
    return {spec.id: _described(spec.kwargs) for spec in specs if spec is not None}


def require_same(
    saved: Mapping[str, Any], ours: Mapping[str, Any], what: str = "checkpoint"
) -> None:
    """Raises ``CheckpointError`` at the first difference."""
    for name, value in ours.items():
        if found := _difference(name, saved.get(name), value):
            raise CheckpointError(f"this {what} is of another kind of batch: {found}")


def _difference(name: str, saved: Any, ours: Any) -> str | None:
    """Describes the innermost item that differs, or returns ``None``."""
    if plain.dumps(saved) == plain.dumps(ours) or (type(ours) is range and saved == ours):
        return None
    if name.endswith(" space") and saved[0] == ours[0]:
        saved, ours = saved[1], ours[1]
    if type(saved) is type(ours) is dict:
        keys = {**saved, **ours}
        pairs = ((key, saved.get(key, "not given"), ours.get(key, "not given")) for key in keys)
        found = (_difference(f"{name} {key}", theirs, own) for key, theirs, own in pairs)
        return next(filter(None, found), None)
    if {type(saved), type(ours)} == {int, float} and saved == ours:
        return None
    return f"its {name} is {saved!r:.200}, and here it is {ours!r:.200}"


def _space(space: Space) -> dict[str, Any]:
    found: dict[str, Any] = {"kind": type(space).__name__}
    found |= {"shape": space.shape, "dtype": str(space.dtype)}
    found |= {name: getattr(space, name) for name in _BOUNDS if hasattr(space, name)}
    for name in _INNER:
        inner = getattr(space, name, None)
        if isinstance(inner, Mapping):
            found[name] = {key: _space(one) for key, one in inner.items()}
        elif inner is not None:
            found[name] = list(map(_space, inner)) if name == "spaces" else _space(inner)
    return dict(_described(found))


def _described(value: Any, depth: int = 0) -> Any:
    """Any value as plain data, which tells values apart as far as two processes can."""
    inner = functools.partial(_described, depth=depth + 1)
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and value.size <= _SHOWN):
        return inner(value.tolist())
    if depth < 16:
        if isinstance(value, Mapping):
            return {str(key): inner(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(inner, value))
        if isinstance(value, functools.partial):
            return inner([value.func, value.args, value.keywords])
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return {f.name: inner(getattr(value, f.name)) for f in dataclasses.fields(value)}
    try:
        data = plain.dumps(value, scope=plain.Scope.BASIC)  # a wider one would change old hashes
    except plain.NotPlain:
        return f"<{getattr(value, '__name__', type(value).__name__)}>"
    if value is None or isinstance(value, int | float | str | range):
        return value
    return f"<{type(value).__name__} {hashlib.sha256(data).hexdigest()[:16]}>"
