"""Finds the objects that an env keeps in lists and dicts for its whole life, such as MPE's agents.

A restore point captures the attributes of an env's objects, but looks into no container: it leaves
those to the next reset. Most envs with several agents keep their entities in one, and a reset does
not renew all their fields. So a joint env holds them as attributes too, where they are captured.
"""

from __future__ import annotations

import itertools
import types
from collections.abc import Iterator, Sequence
from typing import Any

from envloom._state.walk import SCALARS, is_space, parts, walk

_MOST = 1000  # items that are looked at in one container


def entities(stack: Sequence[Any]) -> list[Any]:
    """The objects that are directly in a container of these layers, or of one of their objects."""
    return list({id(item): item for item in _items(stack)}.values())


def lasting(built: Sequence[Any], stack: Sequence[Any]) -> types.SimpleNamespace:
    """Those of the ``entities`` after the constructor that a reset has left in place."""
    present = {id(item) for item in _items(stack)}
    kept = [item for item in built if id(item) in present]
    return types.SimpleNamespace(**{f"entity_{i}": item for i, item in enumerate(kept)})


def _items(stack: Sequence[Any]) -> Iterator[Any]:
    for node in walk(stack):
        if type(node.value) in (list, tuple, dict):
            items = node.value.values() if type(node.value) is dict else node.value
            for item in itertools.islice(items, _MOST):
                if type(item) not in SCALARS and not is_space(item) and parts(item):
                    yield item
