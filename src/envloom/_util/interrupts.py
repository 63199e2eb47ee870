"""Protects each call of a batch from other threads and from signal handlers.

Python may run a signal handler between any two lines. If the handler raises, as Ctrl-C's does, a
step would be left half recorded, and the batch could no longer be saved. So ``Guard`` wraps the
handlers during a call. A handler still runs at once, but what it raises is held back until the
call has ended.

A call that is waiting for workers may not end soon. Its loop calls ``check``, which leaves the wait
by raising ``Waiting``. The batch can complete such a call later, as it does before a save.
"""

from __future__ import annotations

import signal
import sys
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
_CHECK_EVERY = 7  # calls between checks for new handlers, if the wrappers stay between calls
_BUSY = (
    "the batch is in the middle of another call, as when a signal handler or a second thread uses "
    "it: set a flag there, and save between two steps"
)

# The public functions take 5 us a call, to convert their results to enums. CPython's private module
# has the same functions without that, and `signal` has imported it if it exists.
_signal = sys.modules.get("_signal", signal)
_getsignal, _setsignal = _signal.getsignal, _signal.signal

_guards: weakref.WeakSet[Guard] = weakref.WeakSet()


class Guard:
    """Lets one call at a time into a batch.

    Attributes:
        defers: Whether to hold back what handlers raise. That is safe only if no env can get
            stuck in this thread, since it would then take a second Ctrl-C to interrupt it.
        lingers: Whether the handlers stay wrapped between calls, until ``close``. Wrapping them
            for each call takes 1 us, a tenth of a compiled step.
        held: What a handler has raised during the call under way.
        held_since: When it raised that.
        thread: The id of the thread that is in a call.
    """

    def __init__(self) -> None:
        self.defers = self.lingers = False
        self.held: BaseException | None = None
        self.held_since = 0.0
        self.thread: int | None = None
        self._main = threading.main_thread().ident
        self._until_check = 0
        self._handlers: list[Any] = []  # as the last call left them
        self._wrappers: list[tuple[int, _Wrapped]] = []  # to put in place for each call
        _guards.add(self)

    def run(self, call: Callable[..., _T], *arguments: Any) -> _T:
        """Makes the call once no other thread is in one. Then raises what was held back."""
        thread = get_ident()
        # Python changes threads only at a call or a jump back, so this needs no lock (0.3 us).
        while self.thread is not None:
            if self.thread == thread:
                raise UsageError(_BUSY)
            time.sleep(0.001)
        self.thread = thread
        try:
            if self._until_check:
                self._until_check -= 1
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
                raise error from error.__cause__  # so that no Waiting shows in the traceback

    def run_now(self, call: Callable[..., _T], *arguments: Any) -> _T:
        """As ``run``, but it raises ``UsageError`` instead of waiting for another thread."""
        if self.thread is not None:
            raise UsageError(_BUSY)
        return self.run(call, *arguments)

    def close(self) -> None:
        """Gives the signals their own handlers back, unless another batch needs the wrappers."""
        self.defers = False
        if get_ident() == self._main and not any(x.defers and x.lingers for x in list(_guards)):
            for number in _SIGNALS:
                if type(wrapper := _getsignal(number)) is _Wrapped and wrapper.lingers:
                    _setsignal(number, wrapper.handler)

    def _wrap(self) -> None:
        """Wraps the handlers. New wrappers are made only if the script has changed a handler."""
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
        self._until_check = _CHECK_EVERY if self.lingers else 0


class _Wrapped:
    """A signal handler whose exception is held back while a guarded call is under way."""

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
        rest: A function that completes the back end's call, if that is possible.
        is_paused: The batch has kept ``rest`` for later, and so has lost nothing.
    """

    rest: Callable[[], Any] | None = None
    is_paused = False


def resumable(call: Callable[[], _T]) -> _T:
    """Runs a wait. If it is interrupted, calling ``call`` again must complete it."""
    try:
        return call()
    except Waiting as waiting:
        waiting.rest = call
        raise


def check() -> None:
    """Raises ``Waiting`` if an exception has been held back for too long.

    A loop that waits for workers calls this wherever it could stop and later go on.
    """
    guard = _current()
    if guard is not None and guard.held and time.monotonic() - guard.held_since > _GRACE:
        raise Waiting


def _current() -> Guard | None:
    return next((x for x in list(_guards) if x.defers and x.thread == get_ident()), None)
