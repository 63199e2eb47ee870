"""Copies the plain attributes of an env and its wrappers, and gives them to another instance."""

from __future__ import annotations

import math
import random
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from envloom import _plain as plain
from envloom._pickling import global_generators
from envloom._recovery.walk import Found, Path, walk

SMALL = 2**20  # bytes of one attribute, above which it is taken for data and not copied unasked

_MUTABLE = (list, dict, set, deque, bytearray, np.ndarray)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


@dataclass
class Attributes:
    """Plain data throughout.

    Attributes:
        values: Each as ``plain.dumps`` gives it.
        aliases: Attributes that are the same object as an earlier one.
        views: Arrays that share memory with something, and so must be changed in place.
        missed: The layers that hold something which is not here.
    """

    values: dict[Path, bytes] = field(default_factory=dict)
    aliases: dict[Path, Path] = field(default_factory=dict)
    views: set[Path] = field(default_factory=set)
    missed: set[int] = field(default_factory=set)

    def only(self, paths: Any) -> Attributes:
        """Those of these paths, with their aliases."""
        values = {path: data for path, data in self.values.items() if path in paths}
        aliases = {path: first for path, first in self.aliases.items() if first in values}
        return Attributes(values, aliases, self.views & values.keys())


def capture(stack: Sequence[Any], limit: float = SMALL) -> Attributes:
    captured = Attributes()
    firsts: dict[int, Path] = {}
    found = [one for one in walk(stack) if not one.opened]
    arrays = [one for one in found if type(one.value) is np.ndarray]
    for path, _, value, _ in found:
        if id(value) in firsts:
            captured.aliases[path] = firsts[id(value)]
        elif (data := _dumps(value, limit)) is not None:
            captured.values[path] = data
            if issubclass(type(value), _MUTABLE + _GENERATORS):
                firsts[id(value)] = path
        elif not callable(value):
            captured.missed.add(path[0])
    captured.views = _views(arrays) & captured.values.keys()
    return captured


def restore(stack: Sequence[Any], saved: Attributes) -> None:
    """Sets the attributes that differ. One whose owner this instance lacks is left out."""
    found = {one.path: one for one in walk(stack)}
    owners: dict[Path, Any] = {(index,): layer for index, layer in enumerate(stack)}
    owners.update({path: one.value for path, one in found.items() if one.opened})
    now = {path: one.value for path, one in found.items()}

    def assign(path: Path, value: Any) -> None:
        now[path] = value
        # A name may come from a file, and must not reach a class or a module.
        if path[:-1] in owners and not path[-1].startswith("__"):
            object.__setattr__(owners[path[:-1]], path[-1], value)

    for path, data in saved.values.items():
        if path in now and _dumps(now[path], math.inf) == data:
            continue
        value = plain.loads(data)
        if not _overwrite(now.get(path), value, path in saved.views):
            assign(path, value)
    for path, first in saved.aliases.items():
        if first in now and now.get(path) is not now[first]:
            assign(path, now[first])


def _dumps(value: Any, limit: float) -> bytes | None:
    if any(value is shared for shared in global_generators()):
        return None
    try:
        return plain.dumps(value, limit)
    except Exception:  # not plain; or, say, a container that another thread is changing
        return None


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
    if type(old) is not type(new):
        return False
    if is_view and old.flags.writeable and (old.shape, old.dtype) == (new.shape, new.dtype):
        old[...] = new
    elif type(old) is random.Random:
        old.setstate(new.getstate())
    elif type(old) is np.random.RandomState:
        old.set_state(new.get_state(legacy=False))
    elif type(old) is np.random.Generator and type(old.bit_generator) is type(new.bit_generator):
        old.bit_generator.state = new.bit_generator.state
        return plain.dumps(old) == plain.dumps(new)  # not if it came from another seed
    else:
        return False
    return True
