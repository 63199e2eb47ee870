"""Keeps a back end, the ledger and the journal in agreement, through faults and interrupts."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar, cast

from envloom._backends.protocol import LOST, Backend, Concurrent, Failure, Renewal
from envloom._batch.env_settings import EnvSettings
from envloom._batch.env_status import EnvStatus
from envloom._batch.restarts import Restarter
from envloom._data.layout import Array
from envloom._data.rows import Rows
from envloom._data.seeds import Seeds
from envloom._runner.operations import revive
from envloom._state.attributes import Attributes
from envloom._state.history import CHANGES, History, Refusal
from envloom._state.journal import Journal
from envloom._util.errors import CheckpointError, EnvError, UsageError
from envloom._util.frozen import Frozen, thaw
from envloom._util.interrupts import Guard, Waiting, resumable

_T = TypeVar("_T")

_log = logging.getLogger("envloom")

_HEAVY_CALL = 1024  # bytes of arguments


class Session:
    """Makes calls that have been checked.

    If one raises, some envs may have moved whose rows nobody saw. So every env then needs a
    reset, and the back end recovers before it is next used. But a call that was only interrupted
    can be completed, and ``catch_up`` does that for a save.

    Args:
        journal: ``None`` for a back end that can give an env's state without one.
        max_restarts: ``None`` if a fault is to raise.
    """

    def __init__(
        self,
        backend: Backend,
        ledger: EnvStatus,
        seeds: Seeds,
        journal: Journal | None = None,
        max_restarts: int | None = None,
    ) -> None:
        self.backend, self.ledger, self.seeds, self._journal = backend, ledger, seeds, journal
        self.standing = EnvSettings(len(ledger.every))
        self.closed = False
        self._broken = False
        self._rebuilt: set[int] = set()
        self._unasked: set[int] = set()  # for a later anchor
        # After an interrupt: where the envs stood, and what is left to do of the call.
        self._paused: tuple[Array, set[int], Callable[[], Any] | None] | None = None
        self.guard = Guard()
        self._guard_backend()
        self._restarter = None
        if journal is not None and max_restarts is not None:
            parts = (backend, ledger, journal, seeds, self.standing)
            self._restarter = Restarter(*parts, max_restarts)

    def reset(self, ids: Array | None, given: list[int | None], options: list[Frozen]) -> Rows:
        listed = self.ledger.spelled(ids).tolist()

        def take_in(rows: Rows) -> Rows:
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
            return rows

        try:
            new = self._prepare(ids)
            seeds = self.seeds.for_reset(given, listed)
            self._paused = None
            return self._then(take_in, self.backend.reset, ids, seeds, options)
        except BaseException as error:
            self._fail(error)

    def step(self, ids: Array | None, actions: Sequence[Array]) -> Rows:
        journal = self._journal
        try:
            if journal is not None and journal.countdown <= 0:
                self._tend(ids)
            try:
                rows = self.backend.step(ids, actions)
            except Waiting as waiting:
                self._pause_in(waiting, lambda rows: self._stepped(rows, ids, rows.action))
                raise
            return self._stepped(rows, ids, actions)
        except BaseException as error:
            self._fail(error)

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
            return self._then(self._received, self.backend.recv, min_envs)
        except BaseException as error:
            self._fail(error)

    def recv_only(self, ids: Array) -> Rows:
        """Only for a back end with workers."""
        try:
            return self._then(self._received, cast(Concurrent, self.backend).recv_only, ids)
        except BaseException as error:
            self._fail(error)

    def pause(self, moves: int) -> None:
        """After a call that raised: nobody has seen the rows of any move since ``moves``."""
        if self.ledger.moves != moves and self._paused is None and not self._broken:
            self._pause(None)

    def catch_up(self) -> None:
        """Completes the call that was interrupted, if there is one. The batch can then go on."""
        if self._paused is None:
            return
        (status, unseen, rest), self._paused, self._broken = self._paused, None, False
        self.ledger.load(status, self.ledger.state()[1])
        self.ledger.unseen = unseen
        try:
            if rest is not None:
                rest()
        except BaseException as error:
            self._fail(error)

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
        values = [(name, value)] * len(listed)
        heavy = operation == "call" and len(value or "") > _HEAVY_CALL
        if heavy and self._journal is not None and self._journal.is_crowded(listed):
            results = self._query(ids, values)
        else:
            results = self.apply(operation, ids, values)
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
            if operation in CHANGES and self._journal is not None:
                self._prepare(ids)
                results = self._insist(operation, ids, values)
                self._journal.note(operation, self.ledger.spelled(ids).tolist(), values)
                return results
            self._mend()
            return self._insist(operation, ids, values, operation not in CHANGES)
        except BaseException as error:
            # A trial moves no env. With no workers, there is then nothing to recover.
            if operation in ("verify", "stage") and not self.guard.defers:
                raise
            self._fail(error)
        finally:
            self._guard_backend()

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
        """Replaces the envs by new ones, which are given the histories that were staged."""
        try:
            self._paused = None
            self.ledger.load(status, rows)
            if self._restarter is not None:
                self._restarter.forget()
            if self._journal is not None:
                for env_id, history in enumerate(histories):
                    self._journal.resume(env_id, history)
            results = self.backend.apply("commit", None, [None] * len(histories))
            self._guard_backend()
            for env_id, result in enumerate(results):
                if isinstance(result, Refusal):
                    raise CheckpointError(
                        f"env {env_id} loaded in a trial, but not in its own process, so the batch "
                        f"now needs a reset: {result.reason}"
                    )
        except BaseException as error:
            self._fail(error)

    def require_open(self) -> None:
        if self.closed:
            raise UsageError("the envs have been closed")

    def close(self) -> None:
        self.closed = True
        self._forget()
        self.guard.close()
        self.backend.close()

    def _guard_backend(self) -> None:
        """A compiled batch may have turned serial."""
        self.guard.defers = not self.closed and self.backend.name in ("process", "ray", "compiled")
        self.guard.lingers = self.guard.defers and self.backend.name == "compiled"

    def _stepped(self, rows: Rows, ids: Array | None, actions: Sequence[Array]) -> Rows:
        if self.closed:  # by a signal handler, so the rows may be half written
            self.require_open()
        if self._restarter is not None:
            rows = self._restarter.stepped(rows, ids, actions)
        elif self._journal is not None:
            self._journal.stepped(ids, actions)
        self.ledger.record(rows, ids)
        return rows

    def _received(self, rows: Rows) -> Rows:
        ids = None if len(rows.env_id) == len(self.ledger.every) else rows.env_id
        return self._stepped(rows, ids, rows.action)

    def _query(self, ids: Array | None, values: Sequence[Any]) -> list[Any]:
        """A ``call`` that is journalled only if it changes its env."""
        assert self._journal is not None
        try:
            self._prepare(ids)
            answers = self._insist("query", ids, values)
            changed = self.ledger.spelled(ids)[[needed for _, needed in answers]].tolist()
            self._journal.note("call", changed, values[: len(changed)])
        except BaseException as error:
            self._fail(error)
        return [result for result, _ in answers]

    def _then(self, take_in: Callable[[Any], _T], call: Callable[..., Any], *arguments: Any) -> _T:
        """``take_in(call(*arguments))``, which ``catch_up`` completes if it is interrupted."""
        try:
            result = call(*arguments)
        except Waiting as waiting:
            self._pause_in(waiting, take_in)
            raise
        return take_in(result)

    def _pause_in(self, waiting: Waiting, take_in: Callable[[Any], Any]) -> None:
        if (rest := waiting.rest) is not None and self._paused is None:
            self._pause(lambda: self._then(take_in, resumable, rest))
            waiting.is_paused = True

    def _pause(self, rest: Callable[[], Any] | None) -> None:
        self._paused = self.ledger.state()[0].copy(), self.ledger.unseen, rest
        self._broken = rest is not None or bool(self.ledger.in_flight())
        self.ledger.lose()

    def _insist(
        self, operation: str, ids: Array | None, values: Sequence[Any], reads: bool = False
    ) -> list[Any]:
        """``reads``: it changes no env, so after an interrupt there is only its reply to await."""
        if reads:
            results: list[Any] = self._then(list, self.backend.apply, operation, ids, values)
        else:
            results = self.backend.apply(operation, ids, values)
        if self._restarter is None or not any(result is LOST for result in results):
            return results
        self._paused = None  # an env that starts afresh does not stand where it did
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
            for env_id, point in zip(new, anchors, strict=True):
                journal.begin(env_id, point)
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
        journal = self._journal
        assert journal is not None
        if not (positions := journal.positions(ids) if ids else {}):
            return

        def take_in(offers: list[Any]) -> None:
            pairs = zip(positions, offers, strict=True)
            journal.accept({env_id: offer for env_id, offer in pairs if offer is not LOST})

        values = [(position, patience) for position in positions.values()]
        self._then(take_in, self.backend.apply, "offer", self.ledger.every[list(positions)], values)

    def _forget(self) -> None:
        self._paused = None
        self.ledger.lose()
        if self._journal is not None:
            self._journal.forget()
        if self._restarter is not None:
            self._restarter.forget()

    def _fail(self, error: BaseException) -> NoReturn:
        if not (isinstance(error, Waiting) and error.is_paused):
            self._broken = True
            self._forget()
        if self.closed and isinstance(error, Exception):
            raise UsageError("the envs were closed during this call") from None
        raise error

    def _mend(self) -> None:
        if not self._broken:
            return
        self._forget()  # of a call that was paused
        self._rebuilt.update(self.backend.recover())  # kept, in case this is interrupted too
        if self._journal is not None and self._restarter is None:
            self._rebuild_absent()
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

    def _rebuild_absent(self) -> None:
        """A load that fails or is interrupted may have closed envs, and not yet replaced them."""
        every = self.ledger.every
        for env_id, state in enumerate(self.backend.apply("present", None, [None] * len(every))):
            if state is LOST:
                self._rebuilt.add(env_id)
                renewal = Renewal(None, self.ledger.autoreset, {}, Attributes())
                [result] = self.backend.apply("renew", every[[env_id]], [renewal])
                if isinstance(result, EnvError):
                    raise result
