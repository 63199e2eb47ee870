"""A cheap guess at a later anchor, with which a save has less to replay.

An anchor takes 0.5 ms, as long as fifty steps of a small env, so anchors are thousands of steps
apart. A sketch takes a third of that: it only pickles the attributes that the last anchor found.
It misses any change to the env's structure, so only a save uses it, whose trial would show that.
"""

from __future__ import annotations

import dataclasses
import operator
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

from envloom._state.attributes import Attributes, encoded, links
from envloom._state.history import Event, History, Position, RestorePoint
from envloom._state.walk import Found


class Sketcher:
    """Reads the attributes that ``known`` has, but for those inside a nested space."""

    def __init__(self, known: Attributes) -> None:
        self.known = known
        self.paths = [path for path in known.values if all(map(str.isidentifier, path[1:]))]
        self._getters = [(x[0], operator.attrgetter(".".join(x[1:]))) for x in self.paths]

    def read(self, stack: Sequence[Any]) -> bytes:
        return pickle.dumps([get(stack[index]) for index, get in self._getters])


class Sketch(NamedTuple):
    """``anchor`` has the attributes of the last real one, and ``values`` their later values."""

    point: RestorePoint
    position: Position
    sketcher: Sketcher
    values: bytes

    def shortened(self, history: History, now: Position, live: Attributes) -> History | None:
        """The end of ``history``, from this moment on; ``None`` if that is no gain, or in doubt."""
        steps, events = now.steps - self.position.steps, now.events - self.position.events
        known, skipped = self.sketcher.known, history.steps - steps
        if skipped <= 0 or events > len(history.events):
            return None
        if (known.kinds.keys(), known.constants) != (live.kinds.keys(), live.constants):
            return None
        pairs = zip(self.sketcher.paths, pickle.loads(self.values), strict=True)
        found = [Found(path, None, value) for path, value in pairs]
        attributes = dataclasses.replace(
            known,
            values=known.values | {one.path: encoded(one.value) for one in found},
            links=links(found) | {a: b for a, b in known.links.items() if a[0] not in known.values},
            originals=(known.originals or set()) & (live.originals or set()),
        )
        return History(
            dataclasses.replace(self.point, attributes=attributes),
            [column[skipped:] for column in history.actions],
            [
                Event(x.after - skipped, x.change)
                for x in history.events[len(history.events) - events :]
            ],
            steps,
        )
