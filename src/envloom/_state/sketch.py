"""A *sketch* is a cheap, unverified restore point, with which a save has less to replay.

A real restore point takes 0.5 ms, as long as fifty steps of a small env. So they are thousands of
steps apart, and a save must replay that many. A sketch takes a third of the time, because it does
not walk the env: it only pickles the attributes that the last real point found. It therefore misses
any change to the env's structure. A save can use it all the same, since it compares the result with
the live env and can fall back on the real point. A restart cannot, and never uses one.
"""

from __future__ import annotations

import dataclasses
import operator
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

from envloom._state.attributes import Attributes, encoded, links
from envloom._state.history import Event, History, Position, RestorePoint
from envloom._state.walk import Node


class Sketcher:
    """Reads the present values of the attributes in ``known``, except those of inner spaces."""

    def __init__(self, known: Attributes) -> None:
        self.known = known
        self.paths = [path for path in known.values if all(map(str.isidentifier, path[1:]))]
        self._getters = [(x[0], operator.attrgetter(".".join(x[1:]))) for x in self.paths]

    def read(self, stack: Sequence[Any]) -> bytes:
        return pickle.dumps([get(stack[index]) for index, get in self._getters])


class Sketch(NamedTuple):
    """An env just before a reset.

    Attributes:
        point: A restore point of that moment, but with the last real point's attributes.
        position: Where the journal stood.
        values: The attributes' values at that moment, as ``sketcher`` read them.
    """

    point: RestorePoint
    position: Position
    sketcher: Sketcher
    values: bytes

    def shortened(self, history: History, now: Position, live: Attributes) -> History | None:
        """The part of ``history`` after this sketch, with the sketch as its restore point.

        Returns ``None`` if that is no shorter, or if the env's set of attributes has changed.

        Args:
            now: Where the journal stands, at the end of ``history``.
            live: The env's attributes at present.
        """
        steps, events = now.steps - self.position.steps, now.events - self.position.events
        known, skipped = self.sketcher.known, history.steps - steps
        if skipped <= 0 or events > len(history.events):
            return None
        if (known.kinds.keys(), known.constants) != (live.kinds.keys(), live.constants):
            return None
        pairs = zip(self.sketcher.paths, pickle.loads(self.values), strict=True)
        nodes = [Node(path, None, value) for path, value in pairs]
        attributes = dataclasses.replace(
            known,
            values=known.values | {node.path: encoded(node.value) for node in nodes},
            links=links(nodes) | {a: b for a, b in known.links.items() if a[0] not in known.values},
            originals=(known.originals or set()) & (live.originals or set()),
        )
        later = history.events[len(history.events) - events :]
        return History(
            dataclasses.replace(self.point, attributes=attributes),
            [column[skipped:] for column in history.actions],
            [Event(after - skipped, change) for after, change in later],
            steps,
        )
