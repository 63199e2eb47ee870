"""The journal: the actions and other changes that each env has had since its restore point.

It is kept in the caller's process, so that it outlives a worker. ``_batch.journalling`` keeps it
short, by asking the envs for newer restore points.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from envloom._data.layout import OBJECT, Array, Layout
from envloom._state.history import Change, Event, History, Offer, Position, Refusal, RestorePoint

PERIOD = 256  # calls between requests for new restore points
PATIENCE = 200  # a worker steps for this many times what its restore points cost, before the next
BATCH_CAP = 64 * 2**20  # bytes of journal, divided among the envs
LEAST_CAP = 2**20  # bytes that each env gets, however many there are

_CROWDED = 2**19  # bytes of events in one env's log
_OBJECT_BYTES = 120  # what an event or a shapeless action takes besides its contents


class _Log:
    """One env's part of the journal.

    Attributes:
        point: Its restore point, or ``None`` once the log has passed the cap.
        start: The position at which that was taken. Positions count from the log's beginning.
        steps: All its steps, those before ``start`` too.
        actions: For each leaf of the action space, the actions since ``start``.
        events: The other changes since ``start``.
        object_bytes: The size of the events and of the shapeless actions.
    """

    def __init__(self, point: RestorePoint | None, layout: Layout) -> None:
        self.point = point
        self.start = Position(0, 0)
        self.steps = 0
        self.actions: list[Any] = [[] if leaf.shapeless else bytearray() for leaf in layout.leaves]
        self.events: list[Event] = []
        self.object_bytes = 0

    def position(self) -> Position:
        return Position(self.steps, self.start.events + len(self.events))

    def size(self) -> int:
        return self.object_bytes + sum(len(c) for c in self.actions if type(c) is bytearray)

    def recount(self) -> None:
        objects: list[Any] = [event.change for event in self.events]
        objects += [cell for column in self.actions if type(column) is list for cell in column]
        self.object_bytes = sum(map(_size, objects))


class Journal:
    """The logs of all the envs of a batch.

    To keep a step cheap, its actions are only appended to one list. They are sorted into the
    envs' logs when something needs those.

    Attributes:
        countdown: The calls left until the owner should ask for new restore points.
        cap: The most bytes that one env's log may hold.
    """

    def __init__(self, layout: Layout, num_envs: int) -> None:
        self._layout = layout
        self._every = np.arange(num_envs)
        self._flat = len(layout.leaves) == 1 and not layout.leaves[0].shapeless
        # How many items one step adds to each column of a log: bytes, or one object.
        self._widths = [
            1 if leaf.shapeless else math.prod(leaf.shape) * leaf.dtype.itemsize
            for leaf in layout.leaves
        ]
        self._logs: dict[int, _Log] = {}
        self._unsorted: list[tuple[Array | None, Any]] = []
        self.cap = max(BATCH_CAP // num_envs, LEAST_CAP)
        self.countdown = self.period = PERIOD
        self.patience = PATIENCE

    def stepped(self, ids: Array | None, actions: Sequence[Array]) -> None:
        """Records a step of these envs, or of all if ``ids`` is ``None``."""
        self.countdown -= 1
        if self._flat:
            self._unsorted.append((ids, (actions[0].tobytes(),)))
        else:
            copies = [c.tolist() if c.dtype == OBJECT else c.tobytes() for c in actions]
            self._unsorted.append((ids, copies))

    def note(self, ids: Iterable[int], changes: Iterable[Change]) -> None:
        """Records a change other than a step, one for each env."""
        self.countdown -= 1
        self._sort()
        for env_id, change in zip(ids, changes, strict=True):
            log = self._logs[env_id]
            log.events.append(Event(log.steps, change))
            log.object_bytes += _size(change)

    def is_crowded(self, ids: Iterable[int]) -> bool:
        """Whether calls are filling the log of any of these envs, as hindsight replay's do."""
        return any(i in self._logs and self._logs[i].object_bytes > _CROWDED for i in ids)

    def unknown(self, ids: Iterable[int]) -> list[int]:
        """The envs that have no log. Each needs ``begin`` before anything is done to it."""
        return [env_id for env_id in ids if env_id not in self._logs]

    def begin(self, env_id: int, point: RestorePoint | None) -> None:
        self._sort()
        self._logs[env_id] = _Log(point, self._layout)

    def resume(self, env_id: int, history: History) -> None:
        """Starts an env's log from a history that was loaded."""
        self.begin(env_id, history.point)
        log = self._logs[env_id]
        log.steps, log.events = history.steps, list(history.events)
        for own, column in zip(log.actions, history.actions, strict=True):
            own += column.tolist() if column.dtype == OBJECT else column.tobytes()
        log.recount()

    def forget(self) -> None:
        """Drops every log, after a fault or an interrupt in which envs may have moved unseen."""
        self._logs.clear()
        self._unsorted.clear()

    def positions(self, ids: Iterable[int]) -> dict[int, Position]:
        self._sort()
        return {i: self._logs[i].position() for i in ids if i in self._logs}

    def accept(self, offers: dict[int, Offer | None]) -> None:
        """Cuts each log at its new restore point. One that is still past the cap is emptied."""
        for env_id, offer in offers.items():
            log = self._logs[env_id]
            if offer is not None:
                self._cut(log, offer.point, offer.position)
            if log.size() > self.cap:
                self._cut(log, None, log.position())

    def point(self, env_id: int) -> RestorePoint | None:
        return self._logs[env_id].point if env_id in self._logs else None

    def history(self, env_id: int) -> History | Refusal:
        """All that is needed to bring this env back, or why that is not possible."""
        self._sort()
        log = self._logs.get(env_id)
        if log is None:
            return Refusal("it has not been reset since a fault or an interrupt")
        if log.point is None:
            return Refusal(
                f"its episode has outgrown the journal's cap of {self.cap / 2**20:.3g} MiB; an env "
                "with get_state() -> bytes and set_state(bytes) needs no journal"
            )
        steps = log.steps - log.start.steps
        actions = [
            np.fromiter(own, OBJECT, steps)
            if leaf.shapeless
            else np.frombuffer(bytes(own), leaf.dtype).reshape(steps, *leaf.shape)
            for leaf, own in zip(self._layout.leaves, log.actions, strict=True)
        ]
        events = [event._replace(after=event.after - log.start.steps) for event in log.events]
        return History(log.point, actions, events, steps)

    def _cut(self, log: _Log, point: RestorePoint | None, position: Position) -> None:
        """Drops what came before ``position``, where ``point`` was taken."""
        for column, width in zip(log.actions, self._widths, strict=True):
            del column[: (position.steps - log.start.steps) * width]
        del log.events[: position.events - log.start.events]
        log.point, log.start = point, position
        log.recount()

    def _sort(self) -> None:
        """Moves the steps that were recorded since the last time into the envs' logs."""
        if not self._unsorted:
            return
        calls, self._unsorted = self._unsorted, []
        count = len(self._every)
        ids = np.concatenate([self._every if own is None else own for own, _ in calls])
        if all(own is None for own, _ in calls):  # every step was of all envs, so transpose
            order = np.arange(len(ids)).reshape(-1, count).T.ravel()
        else:
            order = ids.argsort(kind="stable")
        counts = np.bincount(ids, minlength=count)
        columns: list[Any] = []
        for index, (leaf, width) in enumerate(zip(self._layout.leaves, self._widths, strict=True)):
            if leaf.shapeless:
                cells = [cell for _, actions in calls for cell in actions[index]]
                columns.append([cells[row] for row in order.tolist()])
            else:
                data = np.frombuffer(b"".join([actions[index] for _, actions in calls]), np.uint8)
                columns.append(data.reshape(len(ids), width).take(order, 0).tobytes())
        start = 0
        for env_id in np.flatnonzero(counts).tolist():
            log, steps = self._logs[env_id], counts.item(env_id)
            log.steps += steps
            for own, column, width in zip(log.actions, columns, self._widths, strict=True):
                own += (new := column[start * width : (start + steps) * width])
                if type(new) is list:
                    log.object_bytes += sum(map(_size, new))
            start += steps


def _size(value: Any) -> int:
    if type(value) is bytes:  # as each action with no fixed shape is
        return _OBJECT_BYTES + len(value)
    parts = [value]
    if isinstance(value, Change):
        parts = [getattr(value, field.name) for field in dataclasses.fields(value)]
    return _OBJECT_BYTES + sum(len(part) for part in parts if isinstance(part, bytes | str))
