"""Shows another thread or process which env call is under way, so that it can time that call.

Before each call into an env, the runner writes the env's id and the phase to a *mark*: two int64
values, which may lie in shared memory. Item 0 is ``env_id * PHASES + phase``. Item 1 counts
commands, so that two steps of the same env can be told apart. A store to the mark takes 30 ns,
whereas reading a clock in the loop would take four times that.
"""

from __future__ import annotations

import enum
import threading
import warnings
from collections.abc import Iterable

from envloom._util.errors import BadValue, EnvError, summary, traceback_of
from envloom._util.stopwatch import Stopwatch

WARN_AFTER = 60.0  # seconds in one call before a warning, when there is no timeout
_LOAD_SECONDS = 60.0  # starting a worker and importing may take this long, whatever the timeout

PHASES = 8
MARK_BYTES = 64  # a whole cache line, so that two workers never write to the same one


class Phase(enum.IntEnum):
    LOAD = 0
    BUILD = 1
    RESET = 2
    STEP = 3
    APPLY = 4
    CLOSE = 5
    IDLE = 6
    EXIT = 7

    @property
    def where(self) -> str:
        """The phase in the words of an error message."""
        return _WHERE[self]


_WHERE = (
    "while it was being loaded",
    "in its constructor",
    "in reset()",
    "in step()",
    "in call(), render(), an attribute or a checkpoint",
    "in close()",
    "between calls",
    "after close()",
)


def mark_in(buffer: memoryview | bytearray) -> memoryview:
    """Views ``MARK_BYTES`` of memory as a mark."""
    return memoryview(buffer).cast("q")


def new_mark(env_id: int = 0, phase: Phase = Phase.LOAD) -> memoryview:
    """A mark in this process's own memory."""
    mark = mark_in(bytearray(MARK_BYTES))
    enter(mark, env_id, phase)
    return mark


def enter(mark: memoryview, env_id: int, phase: Phase) -> None:
    mark[0] = env_id * PHASES + phase


def fault(mark: memoryview, error: Exception) -> EnvError:
    """Turns an exception into the fault of the env call that the mark shows."""
    env_id, phase = divmod(mark[0], PHASES)
    if isinstance(error, BadValue):
        return EnvError(env_id, f"returned a bad value {Phase(phase).where}: {error}")
    failed = EnvError(env_id, f"raised {Phase(phase).where}: {summary(error)}", traceback_of(error))
    failed.__cause__ = error
    return failed


class CallTimer:
    """Times the call that a mark shows. It starts at its first look, so it can only be late.

    It leaves out the time for which the job was stopped, since the env was then stopped too.

    Args:
        every: The most seconds between two looks, while the caller is waiting.
    """

    def __init__(self, mark: memoryview, timeout: float | None, every: float = 0.05) -> None:
        self._mark, self._timeout = mark, timeout
        self._clock = Stopwatch(min(2 * every, timeout / 3) if timeout else 2 * every)
        self.restart()

    def restart(self) -> None:
        self._seen: tuple[int, int] | None = None
        self._since = 0.0
        self._warned = False

    def restart_if_idle(self) -> None:
        if self._seen is not None and self._seen[0] % PHASES == Phase.IDLE:
            self.restart()

    def position(self) -> tuple[int, Phase]:
        env_id, phase = divmod(self._mark[0], PHASES)
        return env_id, Phase(phase)

    def look(self) -> tuple[int, Phase, float]:
        """Returns the env, its phase, and the seconds since this call was first seen."""
        now, seen = self._clock.read(), (self._mark[0], self._mark[1])
        if seen != self._seen:
            self._seen, self._since, self._warned = seen, now, False
        env_id, phase = divmod(seen[0], PHASES)
        return env_id, Phase(phase), now - self._since

    def overdue(self) -> EnvError | None:
        """Returns the fault if the call has passed the timeout. With none, warns once a call."""
        env_id, phase, seconds = self.look()
        if self._timeout is not None:
            limit = max(self._timeout, _LOAD_SECONDS) if phase is Phase.LOAD else self._timeout
            if seconds > limit:
                return EnvError(env_id, f"passed the timeout of {limit:g} s {phase.where}")
        elif seconds > WARN_AFTER and not self._warned:
            self._warned = True
            warnings.warn(
                f"env {env_id} has spent over {WARN_AFTER:g} s {phase.where}; "
                "pass timeout= to make this an error",
                RuntimeWarning,
                stacklevel=2,
            )
        return None


class Watchdog(threading.Thread):
    """Warns of an env that is stuck in the caller's own process, where nothing can stop it."""

    def __init__(self, marks: Iterable[memoryview]) -> None:
        super().__init__(name="envloom-watchdog", daemon=True)
        self._timers = [CallTimer(mark, None, WARN_AFTER / 20) for mark in marks]
        self._stopped = threading.Event()
        self.start()

    def run(self) -> None:
        while not self._stopped.wait(WARN_AFTER / 20):
            for timer in self._timers:
                if timer.look()[1] is not Phase.IDLE:
                    timer.overdue()

    def stop(self) -> None:
        self._stopped.set()
        # The garbage collector may close a batch from any thread, this one included.
        if self.is_alive() and self is not threading.current_thread():
            self.join()
