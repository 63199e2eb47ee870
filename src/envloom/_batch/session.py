"""Makes each call on the back end, and writes what came of it into the caller's records."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar, cast

from envloom._backends.protocol import Backend, Concurrent
from envloom._batch.journalling import Journalling
from envloom._batch.records import Records
from envloom._batch.restarts import Restarter
from envloom._batch.supervisor import Supervisor
from envloom._data.layout import Array
from envloom._data.rows import Rows
from envloom._runner.operations import (
    Call,
    EnvOperation,
    Failure,
    Operation,
    PinLevel,
    SetAttr,
    SetAutoreset,
    SetOptions,
)
from envloom._runner.recovery import Query
from envloom._state.history import Change, Reset
from envloom._util.frozen import Frozen, thaw
from envloom._util.interrupts import Waiting

_T = TypeVar("_T")

_HEAVY_CALL = 1024  # bytes of arguments, above which a call may be kept out of a crowded journal


class Session:
    """Its methods take arguments that ``VecEnv`` has checked, as ``Backend``'s do.

    Args:
        max_restarts: ``None`` if a fault is to raise.

    Attributes:
        last_reset: The raw rows of the latest reset, and ``EnvStatus.moves`` just after it.
        restored: For each env that has had a restore since its last reset, the raw rows of the
            latest one, and its place in them.
        options_changed_at: ``EnvStatus.moves`` when some env last got other options.
    """

    def __init__(self, backend: Backend, records: Records, max_restarts: int | None = None) -> None:
        self.backend, self.records, self.status = backend, records, records.status
        journal, self._scaler = records.journal, records.scaler
        self.last_reset: tuple[Rows | None, int] = None, 0
        self.restored: dict[int, tuple[Rows, int]] = {}
        self.options_changed_at = 0
        self.restarter = self.journalling = None
        if journal is not None and max_restarts is not None:
            self.restarter = Restarter(backend, records, max_restarts)
        self.supervisor = Supervisor(backend, records, self.restarter)
        if journal is not None:
            self.journalling = Journalling(journal, backend, self.status, self.supervisor)

    def reset(self, ids: Array | None, given: list[int | None], options: list[Frozen]) -> Rows:
        records, listed = self.records, self.status.listed(ids)

        def take_in(rows: Rows) -> Rows:
            if self.restarter is not None:
                rows = self.restarter.reset(rows, seeds, options)
            rows.opening = True
            rows.keep_reset_arguments(seeds, options)
            self.last_reset = rows, self.status.moves + 1
            for env_id in listed if self.restored else ():
                self.restored.pop(env_id, None)
            records.seeds.mark_used(seeds, listed)
            self.keep_options(options, listed)
            self.supervisor.require_open()
            if self._scaler is not None:
                rows = self._scaler.moved(rows, ids)
            self.status.record(rows, ids)
            if self.journalling is not None:
                self.journalling.journal.note(listed, map(Reset, seeds, options))
                self.journalling.ask_for_points(new)  # an engine has no state before its reset
            return rows

        try:
            new = self.prepare(ids)
            seeds = records.seeds.for_reset(given, listed)
            self.supervisor.drop_pause()
            return self.supervisor.call(take_in, self.backend.reset, ids, seeds, options)
        except BaseException as error:
            self.supervisor.fail(error)

    def step(self, ids: Array | None, actions: Sequence[Array]) -> Rows:
        try:
            if self.journalling is not None and self.journalling.journal.countdown <= 0:
                self.journalling.shorten(ids)
            try:  # as Supervisor.call does, but with no closure to make at every step
                rows = self.backend.step(ids, actions)
            except Waiting as waiting:
                self.supervisor.pause_in(waiting, lambda x: self._stepped(x, ids, x.action))
                raise
            return self._stepped(rows, ids, actions)
        except BaseException as error:
            self.supervisor.fail(error)

    def send(self, ids: Array | None, actions: Sequence[Array]) -> None:
        try:
            if self.journalling is not None and self.journalling.journal.countdown <= 0:
                self.journalling.shorten(ids)
            self.backend.send(ids, actions)
            self.status.sent(ids)
        except BaseException as error:
            self.supervisor.fail(error)

    def recv(self, min_envs: int) -> Rows:
        try:
            return self.supervisor.call(self._received, self.backend.recv, min_envs)
        except BaseException as error:
            self.supervisor.fail(error)

    def recv_only(self, ids: Array) -> Rows:
        """Only for a back end with workers."""
        try:
            backend = cast(Concurrent, self.backend)
            return self.supervisor.call(self._received, backend.recv_only, ids)
        except BaseException as error:
            self.supervisor.fail(error)

    def set_options(self, ids: Array | None, options: list[Frozen]) -> None:
        self.apply(ids, list(map(SetOptions, options)))
        self.keep_options(options, self.status.listed(ids))

    def keep_options(self, options: list[Frozen], listed: Sequence[int]) -> None:
        """Notes the options that these envs have been given."""
        settings = self.records.settings
        if options != [settings.options[env_id] for env_id in listed]:
            self.options_changed_at = self.status.moves
            settings.keep_options(options, listed)

    def pin_levels(self, ids: Array | None, levels: Sequence[int]) -> None:
        self.apply(ids, list(map(PinLevel, levels)))

    def stop_autoreset(self) -> None:
        self.apply(None, [SetAutoreset(False)] * len(self.status.every))
        self.status.autoreset = False

    def ask(self, ids: Array | None, operation: EnvOperation) -> list[Any]:
        """Runs the same operation on each env. If an env raises, its own exception is raised."""
        listed, journal = self.status.listed(ids), self.records.journal
        heavy = isinstance(operation, Call) and len(operation.arguments or "") > _HEAVY_CALL
        if heavy and journal is not None and journal.is_crowded(listed):
            results = self._query(ids, cast(Call, operation))
        else:
            results = self.apply(ids, [operation] * len(listed))
        values, failures = [], []
        for env_id, result in zip(listed, results, strict=True):
            if isinstance(result, Failure):
                failures.append((env_id, result))
                continue
            values.append(result)
            if isinstance(operation, SetAttr):
                self.records.settings.keep_attribute(env_id, operation.name, operation.value)
        for env_id, failure in failures:
            error = failure.exception()
            error.add_note(f"in env {env_id}:\n{failure.traceback}".rstrip())
            raise error
        return list(map(thaw, values))

    def apply(
        self, ids: Array | None, operations: Sequence[Operation[_T]], harmless: bool = False
    ) -> list[_T]:
        """Runs one operation on each env, and notes in the journal those that change it.

        Args:
            harmless: They touch no live env. So if they are interrupted in the caller's own
                thread, nothing is left under way, and the batch is not broken.
        """
        changes = [operation for operation in operations if isinstance(operation, Change)]
        try:
            if changes and self.journalling is not None:
                self.prepare(ids)
                results = self.supervisor.apply(ids, operations)
                self.journalling.journal.note(self.status.listed(ids), changes)
                return results
            self.supervisor.mend()
            return self.supervisor.apply(ids, operations, read_only=not changes)
        except BaseException as error:
            if harmless and not self.backend.worker_pids:
                raise
            self.supervisor.fail(error)
        finally:
            self.supervisor.update_guard()

    def prepare(self, ids: Array | None) -> list[int]:
        """Readies these envs for a change. Returns those whose journal had to be started."""
        self.supervisor.mend()
        return [] if self.journalling is None else self.journalling.prepare(ids)

    def _stepped(self, rows: Rows, ids: Array | None, actions: Sequence[Array]) -> Rows:
        if self.supervisor.closed:  # by a signal handler, so the rows may be half written
            self.supervisor.require_open()
        if self.restarter is not None:
            rows = self.restarter.stepped(rows, ids, actions)
        elif self.journalling is not None:
            self.journalling.journal.stepped(ids, actions)
        if self._scaler is not None:
            rows = self._scaler.moved(rows, ids)
        self.status.record(rows, ids)
        return rows

    def _received(self, rows: Rows) -> Rows:
        ids = None if len(rows.env_id) == len(self.status.every) else rows.env_id
        return self._stepped(rows, ids, rows.action)

    def _query(self, ids: Array | None, call: Call) -> list[Frozen | Failure]:
        """Makes a call, and journals it only for the envs that it changed."""
        assert self.journalling is not None
        listed = self.status.listed(ids)
        try:
            self.prepare(ids)
            answers = self.supervisor.apply(ids, [Query(call)] * len(listed))
            changed = [i for i, (_, did) in zip(listed, answers, strict=True) if did]
            self.journalling.journal.note(changed, [call] * len(changed))
        except BaseException as error:
            self.supervisor.fail(error)
        return [result for result, _ in answers]
