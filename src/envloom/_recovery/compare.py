"""Finds where two instances of an env differ."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from envloom._recovery.attributes import Attributes, capture
from envloom._recovery.fingerprint import fingerprint
from envloom._recovery.walk import Path, walk


def differences(live: Sequence[Any], twin: Sequence[Any]) -> tuple[Attributes | None, list[Path]]:
    """The plain attributes that would make ``twin`` like ``live``, and the others that differ."""
    ours, theirs = capture(live, large=math.inf), capture(twin, large=math.inf)
    paths = {path for path, data in ours.values.items() if theirs.values.get(path) != data}
    paths |= {place[0] for link in ours.links.items() ^ theirs.links.items() for place in link}
    patch = Attributes({p: v for p, v in ours.values.items() if p in paths}, ours.links, ours.views)
    unlike = mismatches(digests(live, ours), twin)
    kinds = {one.path: type(one.value) for one in walk(twin)}
    unlike += [
        p for p, _, value, opened in walk(live) if opened and kinds.get(p) is not type(value)
    ]
    return patch if patch.values else None, unlike


def digests(stack: Sequence[Any], captured: Attributes) -> dict[Path, bytes]:
    """Of each attribute that can be looked into, and that is not among those captured."""
    layers = frozenset(map(id, stack))
    found = {
        path: fingerprint(value, layers)
        for path, _, value, opened in walk(stack)
        # Of a MuJoCo model, only the usual parameters are captured.
        if (type(value).__name__ == "MjModel" if opened else path not in captured.values)
    }
    return {path: digest for path, digest in found.items() if digest is not None}


def mismatches(expected: dict[Path, bytes], stack: Sequence[Any]) -> list[Path]:
    layers = frozenset(map(id, stack))
    values = {one.path: one.value for one in walk(stack)} if expected else {}
    return [
        path
        for path, digest in expected.items()
        if fingerprint(values.get(path), layers) not in (digest, None)
    ]
