"""Keeps each call of a batch whole, against other threads and against signal handlers.

Python runs a signal handler between any two lines. If it raises, as Ctrl-C does, a step would be
left half recorded, and the batch could no longer be saved. So each handler is wrapped during a
call. It still runs at once, but what it raises is held until the call has ended or is only waiting.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # signal's own wrappers take 5 us a call
import signal
import threading
import time
import weakref
from collections.abc import Callable
from threading import get_ident
from types import FrameType
from typing import Any, TypeVar

from envloom._errors import UsageError

_T = TypeVar("_T")

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGALRM")
_SIGNALS = [int(getattr(signal, name)) for name in _NAMES if hasattr(signal, name)]
_GRACE = 0.2  # seconds that a call is given to end, before a wait in it is interrupted
_getsignal = _signal.getsignal

_guards: weakref.WeakSet[Guard] = weakref.WeakSet()


class Guard:
    """Lets one call at a time into a batch.

    Attributes:
        defers: No env runs Python code in this thread, so a call is sure to end or to wait.
        lingers: The handlers stay wrapped between calls, until ``close``. Wrapping them anew takes
            1 us, a tenth of a compiled step.
        held: What a handler has raised during the call under way.
    """

    def __init__(self) -> None:
        self.defers = self.lingers = False
        self.held: BaseException | None = None
        self.held_since = 0.0
        self.thread: int | None = None  # that is in a call
        self._lock = threading.RLock()
        self._handlers: list[Any] = []  # as the last call left them
        _guards.add(self)

    def run(self, call: Callable[..., _T], *arguments: Any) -> _T:
        """Waits for another thread's call. Raises what a handler raised meanwhile."""
        with self._lock:
            if self.thread is not None:
                raise UsageError(_BUSY)
            try:
                self.thread = get_ident()
                if self.defers and [*map(_getsignal, _SIGNALS)] != self._handlers:
                    self._wrap()
                return call(*arguments)
            finally:
                self.thread = None
                if self._handlers and not self.lingers:
                    self.close()
                if self.held is not None:
                    error, self.held = self.held, None
                    raise error from error.__cause__  # and with no mention of a Waiting

    def run_now(self, call: Callable[..., _T], *arguments: Any) -> _T:
        """As ``run``, but it does not wait."""
        if not self._lock.acquire(blocking=False):
            raise UsageError(_BUSY)
        try:
            return self.run(call, *arguments)
        finally:
            self._lock.release()

    def close(self) -> None:
        """Gives the signals their own handlers back."""
        handlers, self._handlers = self._handlers, []
        if handlers and get_ident() == threading.main_thread().ident:
            for number in _SIGNALS:
                if type(wrapped := _getsignal(number)) is _Wrapped:
                    _signal.signal(number, wrapped.handler)

    def _wrap(self) -> None:
        if self.thread == threading.main_thread().ident:  # no other thread runs handlers
            self._handlers = handlers = [*map(_getsignal, _SIGNALS)]
            for index, handler in enumerate(handlers):
                if callable(handler) and type(handler) is not _Wrapped:
                    handlers[index] = _Wrapped(handler)
                    _signal.signal(_SIGNALS[index], handlers[index])


_BUSY = (
    "the batch is in the middle of another call, as when a signal handler or a second thread uses "
    "it: set a flag there, and save between two steps"
)


class _Wrapped:
    def __init__(self, handler: Callable[[int, FrameType | None], Any]) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        try:
            self.handler(number, frame)
        except BaseException as error:
            guard = _current()
            if guard is None:
                raise
            if guard.held is not None:  # a second Ctrl-C does not wait
                guard.held = None
                raise
            guard.held, guard.held_since = error, time.monotonic()


class Waiting(BaseException):
    """Leaves a wait, with nothing half done, so that a handler's exception can be raised.

    Attributes:
        rest: What completes the back end's call, if it can be taken up again.
        is_paused: The session has kept that, and so has lost nothing.
    """

    rest: Callable[[], Any] | None = None
    is_paused = False


def resumable(call: Callable[[], _T]) -> _T:
    """For a wait that can be taken up again by calling it again."""
    try:
        return call()
    except Waiting as waiting:
        waiting.rest = call
        raise


def check() -> None:
    """For a loop that waits on workers, at a point from which it can be taken up again."""
    guard = _current()
    if guard is not None and guard.held and time.monotonic() - guard.held_since > _GRACE:
        raise Waiting


def _current() -> Guard | None:
    return next((x for x in list(_guards) if x.defers and x.thread == get_ident()), None)
