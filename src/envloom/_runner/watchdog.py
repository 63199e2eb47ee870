"""Sees from outside which env call a shard is in, and how long that has lasted."""

from __future__ import annotations

import enum
import time
import warnings

from envloom._util.errors import EnvError

WARN_AFTER = 60.0  # seconds in one call, when there is no timeout
_LOAD_SECONDS = 60.0  # the least that starting a worker and importing may take

PHASES = 8
MARK_BYTES = 64  # two int64, on a cache line of their own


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


def marks(buffer: memoryview | bytearray) -> memoryview:
    """A shard writes ``env_id * PHASES + phase`` to item 0, and counts its commands in item 1.

    One store per env call costs 30 ns; reading a clock there would cost four times that.
    """
    return memoryview(buffer).cast("q")


class CallTimer:
    """Times a call from when it is first seen, so it is late by up to the time between looks."""

    def __init__(self, mark: memoryview, timeout: float | None) -> None:
        self._mark, self._timeout = mark, timeout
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
        """The env, its phase, and for how many seconds that call has been seen."""
        now, seen = time.monotonic(), (self._mark[0], self._mark[1])
        if seen != self._seen:
            self._seen, self._since, self._warned = seen, now, False
        env_id, phase = divmod(seen[0], PHASES)
        return env_id, Phase(phase), now - self._since

    def overdue(self) -> EnvError | None:
        """The fault, if the call has passed the timeout. With no timeout, warns once a call."""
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
