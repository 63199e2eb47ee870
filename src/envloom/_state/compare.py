"""Finds where two instances of an env differ, which may be in different processes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from envloom._state.attributes import Attributes, Baseline, capture, holds, is_mutable, mutables
from envloom._state.fingerprint import fingerprint, quick_fingerprint
from envloom._state.walk import NO_STATE, Found, Path, walk

_VIEWS = "<views>"  # stands for an attribute, in the paths of `_overlaps`


class Description(NamedTuple):
    """All that can be seen of an instance at one moment.

    Attributes:
        digests: Those of the attributes that could not be captured.
        generators: The states of its own global generators, under ``isolate_random``.
        drawn: It has been rendered.
    """

    attributes: Attributes
    digests: dict[Path, bytes]
    generators: bytes | None
    drawn: bool


def digests(stack: Sequence[Any], captured: Attributes) -> dict[Path, bytes]:
    """Of each attribute that can be looked into, and that is not among those captured."""
    if captured.spaces is not None:  # as in most small envs, which are spared a second walk
        return {path: captured.kinds[path].encode() for path in captured.spaces}
    found = walk(stack)
    names = _names(stack, found)
    others = (
        x for x in found if x.path not in captured.values and x.path not in captured.constants
    )
    own = {one.path: digest for one in others if (digest := _digest(one, names)) is not None}
    return own | _overlaps([one for one in found if one.path in captured.values])


def mismatches(expected: dict[Path, bytes], stack: Sequence[Any]) -> list[Path]:
    """The attributes that do not have these ``digests``."""
    found = {one.path: one for one in walk(stack)} if expected else {}
    names = _names(stack, list(found.values()))
    overlaps = _overlaps([one for path, one in found.items() if (*path, _VIEWS) in expected])
    return [
        path
        for path, digest in expected.items()
        if digest != (_digest(found[path], names) if path in found else overlaps.get(path))
    ]


def changed_constants(saved: Attributes, stack: Sequence[Any]) -> list[Path]:
    """The attributes that ``saved`` leaves to the constructor, and that are otherwise here."""
    values = {one.path: one.value for one in walk(stack)}
    layers = {id(layer): index for index, layer in enumerate(stack)}
    return [
        path
        for path, digest in saved.constants.items()
        if path in values and digest not in (None, quick_fingerprint(values[path], layers))
    ]


def differences(stack: Sequence[Any], baseline: Baseline, wanted: Attributes) -> set[Path]:
    """The attributes in which this instance is not as ``wanted``, or that it has in excess."""
    own, values = capture(stack, baseline), {one.path: one.value for one in walk(stack)}
    paths = {
        path
        for path, data in wanted.values.items()
        if own.values.get(path) != data
        and values.get(path) is not NO_STATE
        and not holds(values.get(path, NO_STATE), data)
    }
    comparable = {path for path in wanted.kinds if path not in own.constants} - {*wanted.constants}
    relinked = {
        (place, first)
        for place, first in own.links.items() ^ wanted.links.items()
        if place[0] in comparable and first[0] in comparable
    }
    paths |= {place[0] for link in relinked for place in link}
    extra = {
        path
        for path, value in values.items()
        if path not in wanted.kinds and value is not NO_STATE
        if len(path) == 2 or wanted.kinds.get(path[:-1]) == own.kinds[path[:-1]]
    }
    return paths | extra


def _overlaps(found: Sequence[Found]) -> dict[Path, bytes]:
    """For each attribute with an array of which another array is a view: which those are.

    A copy of their values would lose that writing to one changes the other.
    """
    items = ((x.path, keys, item) for x in found for keys, item in mutables(x.value))
    arrays = [entry for entry in items if type(entry[2]) is np.ndarray]
    bases = {id(array): (path, keys) for path, keys, array in reversed(arrays)}
    overlaps: dict[Path, bytes] = {}
    for path, keys, array in arrays:
        if (base := bases.get(id(array.base))) is not None:
            for own in {(*path, _VIEWS), (*base[0], _VIEWS)}:
                overlaps[own] = overlaps.get(own, b"") + repr((path, keys, base)).encode()
    return overlaps


def _names(stack: Sequence[Any], found: Sequence[Found]) -> dict[int, Path]:
    """By id, the objects that are compared under their own path."""
    own = [one for one in reversed(found) if one.opened or is_mutable(one.value)]
    return {id(x.value): x.path for x in own} | {id(x): (i,) for i, x in enumerate(stack)}


def _digest(one: Found, names: dict[int, Path]) -> bytes | None:
    name = type(one.value).__name__
    if one.alias is not None:
        return repr(one.alias).encode()
    # Of a MuJoCo model, only the usual parameters are captured.
    return name.encode() if one.opened and name != "MjModel" else fingerprint(one.value, names)
