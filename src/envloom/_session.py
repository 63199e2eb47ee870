"""Keeps a back end, the ledger and the journal in agreement, through faults and interrupts."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any, NoReturn

from envloom._backends.operations import revive
from envloom._backends.protocol import LOST, Backend, Failure
from envloom._errors import CheckpointError, EnvError, UsageError
from envloom._frozen import Frozen, thaw
from envloom._layout import Array
from envloom._ledger import Ledger
from envloom._recovery.history import CHANGES, History, Refusal
from envloom._recovery.journal import Journal
from envloom._restarts import Restarter
from envloom._rows import Rows
from envloom._seeds import Seeds
from envloom._standing import Standing

_log = logging.getLogger("envloom")


class Session:
    """Makes calls that have been checked.

    If one raises, some envs may have moved whose rows nobody saw. So every env then needs a
    reset, and the back end recovers before it is next used.

    Args:
        journal: ``None`` for a back end that can give an env's state without one.
        max_restarts: ``None`` if a fault is to raise.
    """

    def __init__(
        self,
        backend: Backend,
        ledger: Ledger,
        seeds: Seeds,
        journal: Journal | None = None,
        max_restarts: int | None = None,
    ) -> None:
        self.backend, self.ledger, self.seeds, self._journal = backend, ledger, seeds, journal
        self.standing = Standing(len(ledger.every))
        self.closed = False
        self._broken = False
        self._rebuilt: set[int] = set()
        self._unasked: set[int] = set()  # for a later anchor
        self._restarter = None
        if journal is not None and max_restarts is not None:
            parts = (backend, ledger, journal, seeds, self.standing)
            self._restarter = Restarter(*parts, max_restarts)

    def reset(self, ids: Array | None, given: list[int | None], options: list[Frozen]) -> Rows:
        listed = self.ledger.spelled(ids).tolist()
        try:
            new = self._prepare(ids)
            seeds = self.seeds.for_reset(given, listed)
            rows = self.backend.reset(ids, seeds, options)
            if self._restarter is not None:
                rows = self._restarter.reset(rows, seeds, options)
            rows.opening = True
            self.seeds.spend(seeds, listed)
            self.standing.keep_options(options, listed)
            self.require_open()
            self.ledger.record(rows, ids)
            if self._journal is not None:
                self._journal.note("reset", listed, zip(seeds, options, strict=True))
                self._ask_for_anchors(new)  # an engine has no state to give before its first reset
        except BaseException as error:
            self._fail(error)
        return rows

    def step(self, ids: Array | None, actions: Sequence[Array]) -> Rows:
        journal = self._journal
        try:
            if journal is not None and journal.countdown <= 0:
                self._tend(ids)
            rows = self.backend.step(ids, actions)
            if self.closed:  # by a signal handler, so the rows may be half written
                self.require_open()
            if self._restarter is not None:
                rows = self._restarter.stepped(rows, ids, actions)
            elif journal is not None:
                journal.stepped(ids, actions)
            self.ledger.record(rows, ids)
        except BaseException as error:
            self._fail(error)
        return rows

    def send(self, ids: Array | None, actions: Sequence[Array]) -> None:
        try:
            if self._journal is not None and self._journal.countdown <= 0:
                self._tend(ids)
            self.backend.send(ids, actions)
            self.ledger.sent(ids)
        except BaseException as error:
            self._fail(error)

    def recv(self, min_envs: int) -> Rows:
        try:
            rows = self.backend.recv(min_envs)
            ids = None if len(rows.env_id) == len(self.ledger.every) else rows.env_id
            self.require_open()
            if self._restarter is not None:
                rows = self._restarter.stepped(rows, ids, rows.action)
            elif self._journal is not None:
                self._journal.stepped(ids, rows.action)
            self.ledger.record(rows, ids)
        except BaseException as error:
            self._fail(error)
        return rows

    def set_options(self, ids: Array | None, options: list[Frozen]) -> None:
        self.apply("options", ids, options)
        self.standing.keep_options(options, self.ledger.spelled(ids).tolist())

    def pin_levels(self, ids: Array | None, levels: Sequence[int]) -> None:
        """Each env's next episode plays this level. Only for a batch that has levels."""
        self.apply("level", ids, levels)

    def stop_autoreset(self) -> None:
        self.apply("autoreset", None, [False] * len(self.ledger.every))
        self.ledger.autoreset = False

    def ask(self, operation: str, ids: Array | None, name: str, value: Frozen) -> list[Any]:
        """The result of an operation on each env. An env's exception is raised as it is."""
        listed = self.ledger.spelled(ids).tolist()
        results = self.apply(operation, ids, [(name, value)] * len(listed))
        for env_id, result in zip(listed, results, strict=True):
            if operation == "set" and not isinstance(result, Failure):
                self.standing.keep_attribute(env_id, name, value)
        for env_id, result in zip(listed, results, strict=True):
            if isinstance(result, Failure):
                error = revive(result)
                error.add_note(f"in env {env_id}:\n{result.traceback}".rstrip())
                raise error
        return [thaw(result) for result in results]

    def apply(self, operation: str, ids: Array | None, values: Sequence[Any]) -> list[Any]:
        """``Backend.apply``, with restarts, and a note in the journal if it changes the envs."""
        try:
            if operation not in CHANGES or self._journal is None:
                self._mend()
                return self._insist(operation, ids, values)
            self._prepare(ids)
            results = self._insist(operation, ids, values)
            self._journal.note(operation, self.ledger.spelled(ids).tolist(), values)
        except BaseException as error:
            self._fail(error)
        return results

    def histories(self) -> list[History | Refusal]:
        """What brings each env back, each tried on a second instance."""
        every, journal = self.ledger.every.tolist(), self._journal
        if self.ledger.unseen:
            raise CheckpointError(
                f"env {min(self.ledger.unseen)} cannot be saved: it has not been reset since a "
                "fault or an interrupt"
            )
        if journal is None:
            return self.apply("verify", None, [(None, self.ledger.seen(i)) for i in every])
        try:
            self._prepare(None)
            self._insist("present", None, [None] * len(every))  # brings back any that are absent
            self._ask_for_anchors(every)
        except BaseException as error:
            self._fail(error)
        found = [journal.history(env_id) for env_id in every]
        if not any(isinstance(history, Refusal) for history in found):
            values = [(history, self.ledger.seen(i)) for i, history in enumerate(found)]
            found = self.apply("verify", None, values)
        for env_id, cause in (self._restarter.doomed if self._restarter else {}).items():
            found[env_id] = Refusal(f"it {cause}")
        return found

    def resume(self, histories: Sequence[History], status: Array, rows: Rows | None) -> None:
        """Puts the envs that were staged with these histories in place of the present ones."""
        try:
            self.ledger.load(status, rows)
            if self._restarter is not None:
                self._restarter.forget()
            if self._journal is not None:
                for env_id, history in enumerate(histories):
                    self._journal.resume(env_id, history)
            self.backend.apply("commit", None, [None] * len(histories))
        except BaseException as error:
            self._fail(error)

    def require_open(self) -> None:
        if self.closed:
            raise UsageError("the envs have been closed")

    def close(self) -> None:
        self.closed = True
        self._forget()
        self.backend.close()

    def _insist(self, operation: str, ids: Array | None, values: Sequence[Any]) -> list[Any]:
        results = self.backend.apply(operation, ids, values)
        if self._restarter is None or not any(result is LOST for result in results):
            return results
        return self._restarter.applied(
            results, operation, self.ledger.spelled(ids).tolist(), values
        )

    def _prepare(self, ids: Array | None) -> list[int]:
        """Before a change to these envs. Returns those that it had to start a journal for."""
        self._mend()
        journal = self._journal
        if journal is None:
            return []
        if new := journal.unknown(self.ledger.spelled(ids).tolist()):
            anchors = self._insist("anchor", self.ledger.every[new], [None] * len(new))
            for env_id, anchor in zip(new, anchors, strict=True):
                journal.begin(env_id, anchor)
        if journal.countdown <= 0:
            self._tend(ids)
        return new

    def _tend(self, ids: Array | None) -> None:
        """Before a call on ``ids``. With others in flight, it waits on no worker but theirs."""
        journal, every = self._journal, self.ledger.every
        assert journal is not None
        if not self._unasked or journal.countdown <= -journal.period:
            journal.countdown, self._unasked = 0, set(every.tolist())
        free = self.ledger.spelled(ids) if self.ledger.in_flight() else every
        now = self._unasked.intersection(free.tolist())
        self._unasked -= now
        self._ask_for_anchors(sorted(now), journal.patience)
        if not self._unasked:
            journal.countdown = journal.period

    def _ask_for_anchors(self, ids: list[int], patience: int = 0) -> None:
        assert self._journal is not None
        if positions := ids and self._journal.positions(ids):
            known = self.ledger.every[list(positions)]
            offers = self.backend.apply("offer", known, [(p, patience) for p in positions.values()])
            present = {i: one for i, one in zip(positions, offers, strict=True) if one is not LOST}
            self._journal.accept(present)

    def _forget(self) -> None:
        self.ledger.lose()
        if self._journal is not None:
            self._journal.forget()
        if self._restarter is not None:
            self._restarter.forget()

    def _fail(self, error: BaseException) -> NoReturn:
        self._broken = True
        self._forget()
        if self.closed and isinstance(error, Exception):
            raise UsageError("the envs were closed during this call") from None
        raise error

    def _mend(self) -> None:
        if not self._broken:
            return
        self._rebuilt.update(self.backend.recover())  # kept, in case this is interrupted too
        rebuilt = sorted(self._rebuilt)
        for env_id in rebuilt:
            for setting in self.standing.attributes.get(env_id, {}).items():
                [result] = self.backend.apply("set", self.ledger.every[[env_id]], [setting])
                if isinstance(result, Failure):
                    cause = f"refused {setting[0]!r} after it was built again: {result.summary}"
                    del self.standing.attributes[env_id][setting[0]]
                    raise EnvError(env_id, cause, result.traceback)
        if rebuilt:
            ids, options = self.ledger.every[rebuilt], self.standing.options
            self.backend.apply("autoreset", ids, [self.ledger.autoreset] * len(rebuilt))
            self.backend.apply("options", ids, [options[env_id] for env_id in rebuilt])
            _log.warning("envs %s lost their worker, and were built again", rebuilt)
        self.seeds.renew(rebuilt)
        self._rebuilt.clear()
        self._broken = False
