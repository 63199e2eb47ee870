"""All that is needed to bring one env back: a point to start from, and what happened since."""

from __future__ import annotations

import dataclasses
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from envloom._data.layout import OBJECT, Array
from envloom._data.rows import RESTARTED, Rows
from envloom._state.attributes import Attributes
from envloom._state.walk import Path
from envloom._util.frozen import Frozen, thaw

CHANGES = frozenset({"options", "autoreset", "level", "set", "call"})  # journalled operations


@dataclass
class RestorePoint:
    """A point from which a new instance can go on.

    Attributes:
        kind: ``"built"``: the env has never been reset. ``"between"``: a reset comes before any
            step, and rebuilds what the attributes lack. ``"opening"``: likewise, and that reset is
            an automatic one. ``"snapshot"``: at any moment, by the env's own ``get_state``.
        layers: The names of their classes, outermost first.
        own: What each layer's ``get_state`` gave, if it has one.
        given: What ``set_attr`` has given the env, in order.
        first_seed: That of the env's first reset.
        draws: The generator of its levels and the level pinned next, as ``plain.dumps`` gives them.
        digests: The fingerprints of what is not among ``attributes``: at this moment for a
            snapshot, else just after the next reset.
        bare_engine: The env is a built-in engine, with no wrapper.
        drawn: The env has been rendered, which may have left attributes that no replay makes.
        build_seed: Under ``isolate_random``, the seed of the global generators in its constructor.
        generators: Under ``isolate_random``, their states.
    """

    kind: Literal["built", "between", "opening", "snapshot"]
    layers: list[str]
    attributes: Attributes
    own: list[bytes | None]
    given: dict[str, Frozen] = field(default_factory=dict)
    options: Frozen = None
    autoreset: bool = True
    first_seed: int | None = None
    draws: bytes | None = None
    level: int = -1
    total: float = 0.0
    length: int = 0
    digests: dict[Path, bytes] = field(default_factory=dict)
    bare_engine: bool = False
    drawn: bool = False
    build_seed: int | None = None
    generators: bytes | None = None


class Event(NamedTuple):
    """``"reset"`` with a seed and options, ``"patch"`` with attributes, or one of ``CHANGES``."""

    after: int  # steps since the anchor
    kind: str
    value: Any


@dataclass
class History:
    point: RestorePoint
    actions: list[Array]  # a column for each leaf of the action space, with a row for each step
    events: list[Event]
    steps: int

    def without(self, paths: Container[Path]) -> History:
        """A copy that leaves these attributes as the new instance has them."""
        point = dataclasses.replace(self.point, attributes=self.point.attributes.without(paths))
        events = [
            event._replace(value=event.value.without(paths)) if event.kind == "patch" else event
            for event in self.events
        ]
        return History(point, self.actions, events, self.steps)


class Position(NamedTuple):
    """How many steps and events an env's journal has had."""

    steps: int
    events: int


class Offer(NamedTuple):
    """A later anchor, which a shard hands to the journal."""

    point: RestorePoint
    position: Position


class Refusal(NamedTuple):
    """Why an env cannot be brought back exactly."""

    reason: str


class LastRow(NamedTuple):
    """An env's latest row, at which a replay must arrive."""

    obs: list[Any]
    final_obs: list[Any] | None
    reward: float
    flags: int
    episode_return: float
    episode_length: int
    level: int

    @staticmethod
    def of(rows: Rows, row: int) -> LastRow:
        def cells(columns: list[Array]) -> list[Any]:
            return [thaw(c[row]) if c.dtype == OBJECT else np.array(c[row]) for c in columns]

        final_obs = cells(rows.final_obs) if RESTARTED[rows.flags[row]] else None
        numbers = (getattr(rows, name).item(row) for name in LastRow._fields[2:])
        return LastRow(cells(rows.obs), final_obs, *numbers)
