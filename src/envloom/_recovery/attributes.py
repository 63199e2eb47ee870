"""Copies the plain attributes of an env and its wrappers, and gives them to another instance."""

from __future__ import annotations

import contextlib
import math
import random
from collections import deque
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from envloom import _plain as plain
from envloom._pickling import global_generators
from envloom._recovery.fingerprint import fingerprint
from envloom._recovery.walk import GENERATORS, Found, Path, walk

LARGE = 2**16  # bytes of one attribute, above which it is copied only once it has changed

_MUTABLE = (list, dict, set, deque, bytearray, np.ndarray, *GENERATORS)

Place: TypeAlias = tuple[Path, tuple[Any, ...]]  # an attribute, and the keys of an item within it


@dataclass
class Attributes:
    """Plain data throughout.

    Attributes:
        values: Each as ``plain.dumps`` gives it.
        links: Places that hold the same object as an earlier one.
        views: Arrays that share memory with something, and so must be changed in place.
        constants: The fingerprints of the large ones that are as the constructor left them.
        missed: The layers that hold something which is not here.
    """

    values: dict[Path, bytes] = field(default_factory=dict)
    links: dict[Place, Place] = field(default_factory=dict)
    views: set[Path] = field(default_factory=set)
    constants: dict[Path, bytes | None] = field(default_factory=dict)
    missed: set[int] = field(default_factory=set)

    def only(self, paths: Container[Path]) -> Attributes:
        values = {path: data for path, data in self.values.items() if path in paths}
        links = {a: b for a, b in self.links.items() if a[0] in values or b[0] in values}
        return Attributes(values, links, self.views & values.keys())


def capture(
    stack: Sequence[Any], built: dict[Path, bytes | None] | None = None, large: float = LARGE
) -> Attributes:
    """``built`` has the ``constants`` of the new instance. ``None`` says that this is it."""
    captured = Attributes()
    found = [one for one in walk(stack) if not one.opened]
    for path, _, value, _ in found:
        try:
            try:
                captured.values[path] = _dumps(value, large)
            except plain.TooLarge:
                digest = None if built is not None and path not in built else fingerprint(value)
                if built is None or (path in built and built[path] == digest):
                    captured.constants[path] = digest
                else:
                    captured.values[path] = _dumps(value, math.inf)
        except Exception:  # not plain; or, say, a container that another thread is changing
            if not callable(value):
                captured.missed.add(path[0])
    kept = [one for one in found if one.path in captured.values]
    captured.links = _links(kept)
    captured.views = _views([one for one in found if type(one.value) is np.ndarray])
    return captured


def restore(stack: Sequence[Any], saved: Attributes, foreign: Container[int] = ()) -> None:
    """Sets the attributes that differ. One whose owner this instance lacks is left out.

    Args:
        foreign: The ids of objects that belong to the caller, and are to be left alone.
    """
    found = list(walk(stack))
    owners: dict[Path, Any] = {(index,): layer for index, layer in enumerate(stack)}
    owners |= {one.path: one.value for one in found if one.opened and id(one.value) not in foreign}
    now = {one.path: one.value for one in found}
    linked = _links([one for one in found if one.path in saved.values])
    to_part = {place[0] for place in linked if place not in saved.links}

    def assign(path: Path, value: Any) -> None:
        # A name may come from a file, and must not reach a class or a module.
        if not path[-1].startswith("__"):
            object.__setattr__(owners[path[:-1]], path[-1], value)
            now[path] = value

    def ours(path: Path) -> bool:
        return path[:-1] in owners and id(now.get(path)) not in foreign

    for path in filter(ours, saved.values):
        data = saved.values[path]
        if path in to_part:
            assign(path, plain.loads(data))
        elif path not in now or not _holds(now[path], data):
            value = plain.loads(data)
            if not _overwrite(now.get(path), value, path in saved.views):
                assign(path, value)
    for (path, keys), (first, first_keys) in saved.links.items():
        with contextlib.suppress(LookupError, TypeError):  # it is not here, or within a tuple
            shared = _item(now[first], first_keys)
            if ours(path) and keys:
                _item(now[path], keys[:-1])[keys[-1]] = shared
            elif ours(path) and now.get(path) is not shared:
                assign(path, shared)


def objects(stack: Sequence[Any]) -> dict[int, Any]:
    """Each attribute that can change, by its id."""
    mutable = (one for one in walk(stack) if one.opened or issubclass(type(one.value), _MUTABLE))
    return {id(one.value): one.value for one in mutable}


def _dumps(value: Any, limit: float) -> bytes:
    if any(value is shared for shared in global_generators()):
        raise plain.NotPlain("a global generator")
    return plain.dumps(plain.as_stock(value), limit)


def _holds(value: Any, data: bytes) -> bool:
    try:
        return _dumps(value, math.inf) == data
    except plain.NotPlain:
        return False


def _item(value: Any, keys: tuple[Any, ...]) -> Any:
    for key in keys:
        value = value[key]
    return value


def _links(found: list[Found]) -> dict[Place, Place]:
    firsts: dict[int, Place] = {}
    links = {}
    for path, _, value, _ in sorted(found, key=lambda one: one.path):
        for keys, item in _mutables(value, (), firsts):
            first = firsts.setdefault(id(item), (path, keys))
            if first != (path, keys):
                links[path, keys] = first
    return links


def _mutables(
    value: Any, keys: tuple[Any, ...], seen: Container[int]
) -> Iterator[tuple[tuple[Any, ...], Any]]:
    kind, known = type(value), id(value) in seen
    if issubclass(kind, _MUTABLE):
        yield keys, value
    if not known and issubclass(kind, dict | list | tuple | deque):
        for key, item in value.items() if issubclass(kind, dict) else enumerate(value):
            if type(item) not in (int, float, str):
                yield from _mutables(item, (*keys, key), seen)


def _views(arrays: list[Found]) -> set[Path]:
    sharers: dict[int, set[int]] = {}
    for one in arrays:
        base = one.value if one.value.base is None else one.value.base
        sharers.setdefault(id(base), set()).add(id(one.value))
    return {
        path
        for path, _, array, _ in arrays
        if len(sharers[id(array if array.base is None else array.base)]) > 1
        or not isinstance(array.base, np.ndarray | None)  # a simulator's own memory
    }


def _overwrite(old: Any, new: Any, is_view: bool) -> bool:
    """Changes ``old`` in place, where others may hold it: a generator through a bound method."""
    if not isinstance(old, type(new)) or any(old is shared for shared in global_generators()):
        return False
    if is_view and old.flags.writeable and (old.shape, old.dtype) == (new.shape, new.dtype):
        old[...] = new
    elif isinstance(old, random.Random):
        old.setstate(new.getstate())
    elif isinstance(old, np.random.RandomState):
        old.set_state(new.get_state(legacy=False))
    elif isinstance(old, np.random.Generator):
        if type(old.bit_generator) is not type(new.bit_generator):
            return False
        bits: Any = old.bit_generator
        bits.__setstate__(new.bit_generator.__getstate__())  # with its seed sequence
    else:
        return False
    return True
