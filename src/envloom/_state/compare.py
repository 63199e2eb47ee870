"""Finds the attributes in which two instances of an env differ.

The live env and the second instance are in different processes. So the live one is turned into a
``Description``, and the second is compared with that: by value for the attributes that were
captured (``differences``), and by fingerprint for the rest (``mismatches``, ``changed_constants``).
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import numpy as np

from envloom._state.attributes import Attributes, Baseline, capture, holds, is_mutable, mutables_in
from envloom._state.fingerprint import fingerprint, quick_fingerprint
from envloom._state.walk import NO_STATE, Node, Path, layer_paths, values_by_path, walk

_VIEWS = "<views>"  # ends the path under which `_overlaps` describes an attribute's views


class Description(NamedTuple):
    """All that can be seen of an instance at one moment.

    Attributes:
        digests: Fingerprints of the attributes that could not be captured.
        generators: The states of its own global generators, under ``isolate_random``.
        drawn: It has been rendered.
    """

    attributes: Attributes
    digests: dict[Path, bytes]
    generators: bytes | None
    drawn: bool


def digests(stack: Sequence[Any], captured: Attributes) -> dict[Path, bytes]:
    """A fingerprint of each attribute that was not captured, if it can be looked into."""
    if captured.spaces is not None:
        return {path: captured.kinds[path].encode() for path in captured.spaces}
    return _digests(stack, lambda path: not captured.covers(path), captured.values)


def mismatches(expected: dict[Path, bytes], stack: Sequence[Any]) -> list[Path]:
    """The attributes whose fingerprints differ from another instance's ``digests``."""
    with_views = {path[:-1] for path in expected if path[-1] == _VIEWS}
    own = _digests(stack, lambda path: path in expected, with_views) if expected else {}
    return [path for path, digest in expected.items() if own.get(path) != digest]


def changed_constants(saved: Attributes, stack: Sequence[Any]) -> list[Path]:
    """The attributes that ``saved`` leaves to the constructor, but which differ here."""
    values, layers = values_by_path(stack), layer_paths(stack)
    return [
        path
        for path, digest in saved.constants.items()
        if path in values and digest not in (None, quick_fingerprint(values[path], layers))
    ]


def differences(stack: Sequence[Any], baseline: Baseline, wanted: Attributes) -> set[Path]:
    """The attributes that differ from ``wanted``: in value, in what they share, or by existing."""
    own, values = capture(stack, baseline), values_by_path(stack)
    changed = {
        path
        for path, data in wanted.values.items()
        if own.values.get(path) != data
        and values.get(path) is not NO_STATE
        and not holds(values.get(path, NO_STATE), data)
    }
    comparable = wanted.kinds.keys() - own.constants.keys() - wanted.constants.keys()
    relinked = {
        path
        for (one, _), (other, _) in own.links.items() ^ wanted.links.items()
        if one in comparable and other in comparable
        for path in (one, other)
    }
    extra = {
        path
        for path, value in values.items()
        if value is not NO_STATE and wanted.lacks(path, own.kinds.get(path[:-1]))
    }
    return changed | relinked | extra


def _digests(
    stack: Sequence[Any], is_wanted: Callable[[Path], bool], with_views: Container[Path]
) -> dict[Path, bytes]:
    """Fingerprints of the wanted attributes, and the ``_overlaps`` among ``with_views``."""
    nodes = walk(stack)
    # An object that is compared by itself is hashed as its path wherever another refers to it.
    names = {id(x.value): x.path for x in reversed(nodes) if x.expanded or is_mutable(x.value)}
    names |= layer_paths(stack)
    own = {x.path: digest for x in nodes if is_wanted(x.path) and (digest := _digest(x, names))}
    return own | _overlaps([node for node in nodes if node.path in with_views])


def _overlaps(nodes: Sequence[Node]) -> dict[Path, bytes]:
    """For each attribute that holds a view of a captured array, or its base: which views which.

    Their values alone do not show that writing to one array changes the other.
    """
    arrays = {place: x for place, x in mutables_in(nodes).items() if type(x) is np.ndarray}
    places = {id(array): place for place, array in reversed(arrays.items())}
    overlaps: dict[Path, bytes] = {}
    for (path, keys), array in arrays.items():
        if (base := places.get(id(array.base))) is not None:
            for own in {(*path, _VIEWS), (*base[0], _VIEWS)}:
                overlaps[own] = overlaps.get(own, b"") + repr((path, keys, base)).encode()
    return overlaps


def _digest(node: Node, names: dict[int, Path]) -> bytes | None:
    name = type(node.value).__name__
    if node.alias is not None:
        return repr(node.alias).encode()
    # An expanded object's attributes are compared one by one, so only its class is left. A MuJoCo
    # model is the exception, since only its usual parameters are listed.
    return name.encode() if node.expanded and name != "MjModel" else fingerprint(node.value, names)
