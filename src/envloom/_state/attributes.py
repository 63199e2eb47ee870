"""Copies the plain attributes of an env and its wrappers."""

from __future__ import annotations

import dataclasses
import math
import re
import sys
from collections import deque
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from envloom._state.fingerprint import quick_fingerprint, was_popped
from envloom._state.walk import GENERATORS, NO_STATE, SCALARS, Found, Path, is_space, walk
from envloom._util import plain
from envloom._util.pickling import global_generators
from envloom._util.shared_memory import is_shared

LARGE = 2**16  # bytes of one attribute, above which it is copied only once it has changed

_MUTABLE = (list, dict, set, deque, bytearray, np.ndarray, *GENERATORS)

# A trial cannot tell a process id from a hidden goal: either may be copied with no visible effect.
# For such cases only, the name decides. See `handles`.
_HANDLE = re.compile(r"(^|_)(pid|fd|fileno|handle|physics_?client(_?id)?|client_?id)$", re.I)
_PORT = re.compile(r"(^|_)port$", re.I)
_LOCATION = re.compile(
    r"(^|_)((file|full)?path|dir|directory|folder|file(name)?|url|address)$", re.I
)

Place: TypeAlias = tuple[Path, tuple[Any, ...]]  # an attribute, and the keys of an item within it


@dataclass
class Baseline:
    """What one instance's constructor made. The first ``capture`` with it fills it in.

    Attributes:
        digests: The fingerprints of the attributes that are saved only once they have changed.
        ids: Those of the objects that can change, which the instance may share with others.
    """

    taken: bool = False
    digests: dict[Path, bytes | None] = field(default_factory=dict)
    ids: dict[Place, int] = field(default_factory=dict)


@dataclass
class Attributes:
    """Plain data throughout. The first six fields go into a checkpoint.

    Attributes:
        values: Each as ``plain.dumps`` gives it.
        links: Places that hold the same object as an earlier one.
        views: Arrays that share memory with something, and so must be changed in place.
        originals: Places that still hold the constructor's object; ``None`` if that is unknown.
        deleted: Attributes that a new instance has, and this one has not.
        homes: For an object that is also an item of a list or a dict, that place.
        kinds: The class of every attribute, captured or not, from which ``deleted`` is found.
        constants: The fingerprints of those left out because they are as the constructor left them.
        likely_handles: Those that look like a handle, and are as the constructor left them.
        missed: The layers that hold something which is not here.
        spaces: If it holds nothing else that has to be looked into, the paths of its spaces.
    """

    values: dict[Path, bytes] = field(default_factory=dict)
    links: dict[Place, Place] = field(default_factory=dict)
    views: set[Path] = field(default_factory=set)
    originals: set[Place] | None = None
    deleted: set[Path] = field(default_factory=set)
    homes: dict[Path, Place] = field(default_factory=dict)
    kinds: dict[Path, str] = field(default_factory=dict)
    constants: dict[Path, bytes | None] = field(default_factory=dict)
    likely_handles: set[Path] = field(default_factory=set)
    missed: set[int] = field(default_factory=set)
    spaces: list[Path] | None = None

    def only(self, paths: Container[Path]) -> Attributes:
        values = {path: data for path, data in self.values.items() if path in paths}
        links = {a: b for a, b in self.links.items() if a[0] in values or b[0] in values}
        return Attributes(values, links, self.views & values.keys(), self.originals)

    def without(self, paths: Container[Path]) -> Attributes:
        values = {path: data for path, data in self.values.items() if path not in paths}
        return dataclasses.replace(self, values=values, deleted=set(self.deleted))


def capture(stack: Sequence[Any], baseline: Baseline | None = None) -> Attributes:
    """With no ``baseline``, the instance is taken to be as its constructor left it."""
    baseline, found = baseline or Baseline(), walk(stack)
    captured = Attributes(kinds={one.path: type(one.value).__name__ for one in found})
    layers = {id(layer): index for index, layer in enumerate(stack)}

    def unchanged(path: Path, value: Any) -> bool:
        if not baseline.taken:
            baseline.digests[path] = quick_fingerprint(value, layers)
            return True
        return baseline.digests.get(path, False) == quick_fingerprint(value, layers)

    for path, owner, value, opened, alias in found:
        if opened or alias or value is NO_STATE:
            continue
        try:
            if looks_like_handle(path[-1], value):
                if unchanged(path, value):
                    captured.likely_handles.add(path)
            elif (
                path in baseline.digests if baseline.taken else _is_large(path, owner, value)
            ) and unchanged(path, value):
                captured.constants[path] = baseline.digests[path]
                continue
            captured.values[path] = encoded(value)
        except Exception:  # not plain; or, say, a container that another thread is changing
            if not callable(value):
                captured.missed.add(path[0])
    found = [one for one in found if type(one.value) not in SCALARS]
    kept = [one for one in found if one.path in captured.values]
    others = [
        x for x in found if x.path not in captured.values and x.path not in captured.constants
    ]
    items = [(x.path, keys, item) for x in kept for keys, item in mutables(x.value)]
    has_views = any(type(item) is np.ndarray and item.base is not None for *_, item in items)
    if not has_views and all(
        one.value is NO_STATE or (one.opened and is_space(one.value)) for one in others
    ):
        captured.spaces = [one.path for one in others if one.opened]
    captured.links = links(kept) | {(x.path, ()): (x.alias, ()) for x in found if x.alias}
    captured.homes = _homes(found, captured.values)
    captured.views = _views([one for one in found if type(one.value) is np.ndarray])
    ids = {(one.path, ()): id(one.value) for one in found if _can_change(one)}
    ids |= {(path, keys): id(item) for path, keys, item in items}
    if not baseline.taken:
        baseline.taken, baseline.ids = True, ids
    captured.originals = {place for place, own in ids.items() if baseline.ids.get(place) == own}
    return captured


def _is_large(path: Path, owner: Any, value: Any) -> bool:
    """Or part of a space, whose bounds may be as large as a picture, and hardly ever change."""
    if is_space(owner):
        return bool(path[-1] != "_np_random")
    try:
        plain.dumps(value, LARGE)
    except plain.NotPlain as error:
        return isinstance(error, plain.TooLarge)
    return False


def looks_like_handle(name: str, value: Any) -> bool:
    if type(value) is int:
        return bool(_HANDLE.search(name) or (value > 1023 and _PORT.search(name)))
    if type(value) is str:
        return bool(_LOCATION.search(name) and re.search(r"[/\\:.]", value))
    return hasattr(type(value), "__fspath__")


def objects(stack: Sequence[Any]) -> dict[int, Any]:
    """Each attribute that can change, by its id."""
    return {id(one.value): one.value for one in walk(stack) if _can_change(one)}


def encoded(value: Any, limit: float = math.inf) -> bytes:
    """Raises ``plain.NotPlain``, also for what a copy could not stand in for."""
    if type(value) in SCALARS:
        return plain.dumps(value, limit)
    data = plain.dumps(plain.as_stock(value), limit)
    for _, item in mutables(value):
        if any(item is shared for shared in global_generators()) or is_shared(item):
            raise plain.NotPlain("an object that belongs to the whole process, or to several")
        if type(item) is set and was_popped(item):
            raise plain.NotPlain("a set whose order matters")
    return data


def holds(value: Any, data: bytes) -> bool:
    try:
        return encoded(value) == data
    except plain.NotPlain:
        return False


def links(found: Sequence[Found]) -> dict[Place, Place]:
    """The places within these plain attributes that hold the same object as an earlier one."""
    firsts: dict[int, Place] = {}
    linked = {}
    for one in sorted(found, key=lambda one: one.path):
        for keys, item in mutables(one.value, (), firsts):
            first = firsts.setdefault(id(item), (one.path, keys))
            if first != (one.path, keys):
                linked[one.path, keys] = first
    return linked


def mutables(
    value: Any, keys: tuple[Any, ...] = (), seen: Container[int] = ()
) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Each mutable object in a plain value, with its keys. One in ``seen`` is not entered."""
    kind, known = type(value), id(value) in seen
    if kind in SCALARS:
        return
    if is_mutable(value):
        yield keys, value
    if not known and issubclass(kind, dict | list | tuple | deque):
        for key, item in value.items() if issubclass(kind, dict) else enumerate(value):
            if type(item) not in SCALARS:
                yield from mutables(item, (*keys, key), seen)


def is_mutable(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return issubclass(type(value), _MUTABLE) or bool(torch and type(value) is torch.Tensor)


def _can_change(one: Found) -> bool:
    return one.opened or one.alias is not None or is_mutable(one.value)


def _homes(found: list[Found], plain_paths: Container[Path]) -> dict[Path, Place]:
    """As after ``self.task = self.tasks[3]``."""
    opened = {id(one.value): one.path for one in found if one.opened}
    homes: dict[Path, Place] = {}
    for path, _, value, _, _ in found:
        if type(value) in (list, tuple, dict) and path not in plain_paths:
            for key, item in value.items() if type(value) is dict else enumerate(value):
                if id(item) in opened and type(key) in SCALARS:
                    homes.setdefault(opened[id(item)], (path, (key,)))
    return homes


def _views(arrays: list[Found]) -> set[Path]:
    sharers: dict[int, set[int]] = {}
    for one in arrays:
        base = one.value if one.value.base is None else one.value.base
        sharers.setdefault(id(base), set()).add(id(one.value))
    return {
        one.path
        for one in arrays
        if len(sharers[id(one.value if one.value.base is None else one.value.base)]) > 1
        or not isinstance(one.value.base, np.ndarray | None)  # a simulator's own memory
    }
