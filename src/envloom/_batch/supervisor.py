"""What becomes of a batch when a call raises: it is paused, or it is broken and later mended.

After a fault, some envs may have moved whose rows nobody saw. So the batch is *broken*: every env
needs a reset, and the back end recovers before it is next used. A call that Ctrl-C merely cut
short while it waited for workers is *paused* instead, and a save can still complete it.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar, cast

from envloom._backends.protocol import Backend, Rejected
from envloom._batch.records import Records
from envloom._batch.restarts import Restarter
from envloom._data.layout import Array
from envloom._runner.env_state import Settings
from envloom._runner.operations import LOST, Failure, Operation, SetAttr, SetAutoreset, SetOptions
from envloom._runner.recovery import Ping, Renew
from envloom._state.attributes import Attributes
from envloom._util.errors import EnvError, UsageError
from envloom._util.interrupts import Guard, Waiting, resumable

_T = TypeVar("_T")

_log = logging.getLogger("envloom")


class _Pause(NamedTuple):
    """Where the envs stood at an interrupt, and what is left to do of the call, if anything."""

    status: Array
    unseen: set[int]
    rest: Callable[[], Any] | None


class Supervisor:
    """Whoever calls the back end passes every exception to ``fail``."""

    def __init__(self, backend: Backend, records: Records, restarter: Restarter | None) -> None:
        self._backend, self._records, self._restarter = backend, records, restarter
        self._status = records.status
        self.guard = Guard()
        self.closed = False
        self._broken = False
        self._paused: _Pause | None = None
        self._rebuilt: set[int] = set()  # envs that still need the user's settings again
        self.update_guard()

    def require_open(self) -> None:
        if self.closed:
            raise UsageError("the envs have been closed")

    def close(self) -> None:
        self.closed = True
        self._forget()
        self.guard.close()
        self._backend.close()

    def update_guard(self) -> None:
        """Call it after any operation, since one may have turned a compiled batch serial."""
        self.guard.defers = not (self.closed or self._backend.interruptible)
        self.guard.lingers = self.guard.defers and not self._backend.worker_pids

    def call(self, take_in: Callable[[Any], _T], method: Callable[..., Any], *arguments: Any) -> _T:
        """Returns ``take_in(method(*arguments))``. If that is interrupted, the batch is paused."""
        try:
            result = method(*arguments)
        except Waiting as waiting:
            self.pause_in(waiting, take_in)
            raise
        return take_in(result)

    def apply(
        self, ids: Array | None, operations: Sequence[Operation[_T]], read_only: bool = False
    ) -> list[_T]:
        """As ``Backend.apply``, but any env that was lost is restarted and tried again.

        Args:
            read_only: The operations change no env, so an interrupt only pauses the batch.
        """
        if read_only:
            results: list[Any] = self.call(list, self._backend.apply, ids, operations)
        else:
            results = self._backend.apply(ids, operations)
        if self._restarter is None or not any(result is LOST for result in results):
            return cast(list[_T], results)
        self._paused = None  # an env may start afresh, and would not stand where it was paused
        return self._restarter.applied(results, self._status.listed(ids), operations)

    def pause_in(self, waiting: Waiting, take_in: Callable[[Any], Any]) -> None:
        """Keeps the rest of an interrupted wait. ``take_in`` is to be given its result."""
        if (rest := waiting.rest) is not None and self._paused is None:
            self._pause(lambda: self.call(take_in, resumable, rest))
            waiting.is_paused = True

    def pause_if_moved(self, moves: int) -> None:
        """For a call that completed but still raised, so that the user never got its rows.

        Args:
            moves: ``EnvStatus.moves`` before the call.
        """
        if self._status.moves != moves and self._paused is None and not self._broken:
            self._pause(None)

    def catch_up(self) -> None:
        """Completes the call that was paused, if there is one. The batch can then go on."""
        if self._paused is None:
            return
        pause, self._paused, self._broken = self._paused, None, False
        self._status.load(pause.status, self._status.state()[1])
        self._status.unseen = pause.unseen
        try:
            if pause.rest is not None:
                pause.rest()
        except BaseException as error:
            self.fail(error)

    def drop_pause(self) -> None:
        """For a reset or a load, after which the batch can no longer go back to a pause."""
        self._paused = None

    def fail(self, error: BaseException) -> NoReturn:
        """Raises the error, and unless nothing was lost, marks the batch as broken."""
        if isinstance(error, Rejected):
            raise UsageError(str(error)) from None
        if not (isinstance(error, Waiting) and error.is_paused):
            self._broken = True
            self._forget()
        if self.closed and isinstance(error, Exception):
            raise UsageError("the envs were closed during this call") from None
        raise error

    def mend(self) -> None:
        """If the batch is broken, replaces its lost workers and gives their envs their settings."""
        if not self._broken:
            return
        self._forget()  # a call that was paused can no longer be completed
        self._rebuilt.update(self._backend.recover())  # kept, in case this is interrupted too
        if self._records.journal is not None and self._restarter is None:
            self._rebuild_absent()
        if rebuilt := sorted(self._rebuilt):
            self._repeat_settings(rebuilt)
            _log.warning("envs %s lost their worker, and were built again", rebuilt)
        self._records.seeds.renew(rebuilt)
        self._rebuilt.clear()
        self._broken = False

    def _pause(self, rest: Callable[[], Any] | None) -> None:
        status = self._status
        self._paused = _Pause(status.state()[0].copy(), status.unseen, rest)
        self._broken = rest is not None or bool(status.in_flight())
        status.lose()

    def _forget(self) -> None:
        self._paused = None
        self._status.lose()
        if self._records.journal is not None:
            self._records.journal.forget()
        if self._restarter is not None:
            self._restarter.forget()

    def _rebuild_absent(self) -> None:
        """A load that failed or was interrupted may have closed envs without replacing them."""
        every = self._status.every
        for env_id, answer in enumerate(self._backend.apply(None, [Ping()] * len(every))):
            if answer is LOST:
                self._rebuilt.add(env_id)
                renew = Renew(Settings(self._status.autoreset), Attributes())
                [result] = self._backend.apply(every[[env_id]], [renew])
                if isinstance(result, EnvError):
                    raise result

    def _repeat_settings(self, rebuilt: list[int]) -> None:
        backend, settings, every = self._backend, self._records.settings, self._status.every
        for env_id in rebuilt:
            for name, value in settings.attributes.get(env_id, {}).items():
                [result] = backend.apply(every[[env_id]], [SetAttr(name, value)])
                if isinstance(result, Failure):
                    del settings.attributes[env_id][name]
                    cause = f"refused {name!r} after it was built again: {result.summary}"
                    raise EnvError(env_id, cause, result.traceback)
        backend.apply(every[rebuilt], [SetAutoreset(self._status.autoreset)] * len(rebuilt))
        backend.apply(every[rebuilt], [SetOptions(settings.options[i]) for i in rebuilt])
