"""What it takes to bring one env back: a restore point, and everything that happened since."""

from __future__ import annotations

import dataclasses
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from envloom._data.layout import OBJECT, Array
from envloom._data.rows import Rows
from envloom._state.attributes import Attributes
from envloom._state.walk import Path
from envloom._util.frozen import Frozen, thaw

PointKind: TypeAlias = Literal["built", "between", "opening", "snapshot"]


@dataclass
class RestorePoint:
    """A moment from which a new instance can go on. Checkpoints store these fields by name.

    Attributes:
        kind: When it was taken. ``"built"`` is before the env's first reset. ``"between"`` is
            before a reset that the user asked for, and ``"opening"`` before an automatic one; that
            reset rebuilds whatever the attributes lack. ``"snapshot"`` is at any moment, from the
            env's own ``get_state``.
        layers: The class names of the wrappers and the env, outermost first.
        attributes: Their plain attributes.
        own: What each layer's ``get_state`` gave, if it has one.
        given: What ``set_attr`` has given the env, in order.
        options: The options of the env's automatic resets.
        first_seed: The seed of the env's first reset.
        draws: The generator of its levels and the level pinned next, as ``plain.dumps`` gives them.
        level: For a snapshot, the level of the episode under way.
        total: For a snapshot, that episode's return so far.
        length: For a snapshot, that episode's steps so far.
        digests: Hashes of the attributes that could not be copied. They are of this moment for a
            snapshot, and otherwise of the moment just after the next reset.
        bare_engine: The env is a built-in engine, with no wrapper.
        drawn: The env has been rendered, which may have left attributes that no replay makes.
        build_seed: With ``isolate_random``, the seed of the global generators in its constructor.
        generators: With ``isolate_random``, the states of those generators.
        edited: A ``call`` may have changed its parameters, so no snapshot of it is a mere copy.
    """

    kind: PointKind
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
    edited: bool = False


@dataclass(slots=True)
class Change:
    """Anything but a step that changes an env. Some of ``_runner.operations`` are changes too."""


@dataclass(slots=True)
class Reset(Change):
    """A reset that the user asked for. A replay makes the automatic ones by itself."""

    seed: int | None
    options: Frozen


@dataclass(slots=True)
class Patch(Change):
    """Attributes that a replay did not get right, which a save copied from the live env."""

    attributes: Attributes


class Event(NamedTuple):
    after: int  # steps since the restore point
    change: Change


@dataclass
class History:
    """A restore point, and the steps and events that lead from it to the present."""

    point: RestorePoint
    actions: list[Array]  # a column for each leaf of the action space, with a row for each step
    events: list[Event]
    steps: int

    def without(self, paths: Container[Path]) -> History:
        """A copy that leaves these attributes as the new instance has them."""
        point = dataclasses.replace(self.point, attributes=self.point.attributes.without(paths))
        events = [
            Event(after, Patch(x.attributes.without(paths)) if isinstance(x, Patch) else x)
            for after, x in self.events
        ]
        return History(point, self.actions, events, self.steps)


class Position(NamedTuple):
    """How many steps and events an env's journal has had."""

    steps: int
    events: int


class Offer(NamedTuple):
    """A newer restore point, and the position in the journal at which it was taken."""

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

        final_obs = cells(rows.final_obs) if rows.auto_reset()[row] else None
        numbers = (getattr(rows, name).item(row) for name in LastRow._fields[2:])
        return LastRow(cells(rows.obs), final_obs, *numbers)
