"""Keeps the journal short, by asking the workers for newer restore points now and then."""

from __future__ import annotations

from envloom._backends.protocol import Backend
from envloom._batch.env_status import EnvStatus
from envloom._batch.supervisor import Supervisor
from envloom._data.layout import Array
from envloom._runner.operations import LOST, Lost
from envloom._runner.recovery import AskForPoint, StartJournal
from envloom._state.history import Offer
from envloom._state.journal import Journal


class Journalling:
    def __init__(
        self, journal: Journal, backend: Backend, status: EnvStatus, supervisor: Supervisor
    ) -> None:
        self.journal, self._backend = journal, backend
        self._status, self._supervisor = status, supervisor
        self._unasked: set[int] = set()  # the envs that this round of asking has yet to reach

    def prepare(self, ids: Array | None) -> list[int]:
        """Call it before changing these envs. Returns those whose journal it had to start."""
        journal = self.journal
        if new := journal.unknown(self._status.listed(ids)):
            points = self._supervisor.apply(self._status.every[new], [StartJournal()] * len(new))
            for env_id, point in zip(new, points, strict=True):
                journal.begin(env_id, point)
        if journal.countdown <= 0:
            self.shorten(ids)
        return new

    def shorten(self, ids: Array | None) -> None:
        """Call it before a call on ``ids``, once the journal's countdown has run out.

        While other envs are in flight, only ``ids`` are asked, so that the caller does not wait
        for any other worker. The rest are asked at their own next call.
        """
        journal, status = self.journal, self._status
        if not self._unasked or journal.countdown <= -journal.period:
            journal.countdown, self._unasked = 0, set(status.listed(None))
        now = self._unasked.intersection(status.listed(ids if status.in_flight() else None))
        self._unasked -= now
        self.ask_for_points(sorted(now), journal.patience)
        if not self._unasked:
            journal.countdown = journal.period

    def ask_for_points(self, ids: list[int], patience: int = 0) -> None:
        if not (positions := self.journal.positions(ids) if ids else {}):
            return

        def take_in(offers: list[Offer | Lost | None]) -> None:
            pairs = zip(positions, offers, strict=True)
            self.journal.accept({env_id: offer for env_id, offer in pairs if offer is not LOST})

        operations = [AskForPoint(position, patience) for position in positions.values()]
        asked = self._status.every[list(positions)]
        self._supervisor.call(take_in, self._backend.apply, asked, operations)
