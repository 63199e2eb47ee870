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

from envloom._util.errors import UsageError

_T = TypeVar("_T")

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGALRM")
_SIGNALS = [int(getattr(signal, name)) for name in _NAMES if hasattr(signal, name)]
_GRACE = 0.2  # seconds that a call is given to end, before a wait in it is interrupted
_LOOK_EVERY = 7  # calls that go by between looks for new handlers, where the wrappers linger
_getsignal, _setsignal = _signal.getsignal, _signal.signal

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
        self._main, self._unlooked = threading.main_thread().ident, 0
        self._handlers: list[Any] = []  # as the last call left them
        self._wrappers: list[tuple[int, _Wrapped]] = []  # for those that are not wrapped, by signal
        _guards.add(self)

    def run(self, call: Callable[..., _T], *arguments: Any) -> _T:
        """Waits for another thread's call. Raises what a handler raised meanwhile."""
        thread = get_ident()
        # Python changes threads only at a call or a jump back, so this needs no lock (0.3 us).
        while self.thread is not None:
            if self.thread == thread:
                raise UsageError(_BUSY)
            time.sleep(0.001)
        self.thread = thread
        try:
            if self._unlooked:
                self._unlooked -= 1
            elif self.defers and thread == self._main:  # no other thread runs handlers
                self._wrap()
            return call(*arguments)
        finally:
            self.thread = None
            if self._wrappers and thread == self._main:
                for number, wrapper in self._wrappers:
                    if _getsignal(number) is wrapper:
                        _setsignal(number, wrapper.handler)
            if self.held is not None:
                error, self.held = self.held, None
                raise error from error.__cause__  # and with no mention of a Waiting

    def run_now(self, call: Callable[..., _T], *arguments: Any) -> _T:
        """As ``run``, but it does not wait."""
        if self.thread is not None:
            raise UsageError(_BUSY)
        return self.run(call, *arguments)

    def close(self) -> None:
        """Gives the signals their own handlers back."""
        self.defers = False
        if get_ident() == self._main:
            for number in _SIGNALS:
                if type(wrapper := _getsignal(number)) is _Wrapped and wrapper.lingers:
                    _setsignal(number, wrapper.handler)

    def _wrap(self) -> None:
        if [*map(_getsignal, _SIGNALS)] != self._handlers:
            self._wrappers = [
                (number, _Wrapped(handler, self.lingers))
                for number in _SIGNALS
                if callable(handler := _getsignal(number)) and type(handler) is not _Wrapped
            ]
            while self.lingers and self._wrappers:
                _setsignal(*self._wrappers.pop())
            self._handlers = [*map(_getsignal, _SIGNALS)]
        for number, wrapper in self._wrappers:
            _setsignal(number, wrapper)
        self._unlooked = _LOOK_EVERY if self.lingers else 0


_BUSY = (
    "the batch is in the middle of another call, as when a signal handler or a second thread uses "
    "it: set a flag there, and save between two steps"
)


class _Wrapped:
    def __init__(self, handler: Callable[[int, FrameType | None], Any], lingers: bool) -> None:
        self.handler, self.lingers = handler, lingers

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
