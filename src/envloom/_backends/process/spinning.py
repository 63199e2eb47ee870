"""How the caller and its workers wait for each other: they spin for a while, and then sleep.

A sleeping process takes some 50 us to wake, as long as five CartPole steps. So each side first
spins, and yields its core at every turn. But some processes never yield back, such as another job
or an OpenMP thread that waits by spinning. A yield to one loses the core for milliseconds, whereas
a sleeper would be woken ahead of it. So a side that sees a message late stops spinning for a while.

All times here are nanoseconds.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import time
from collections.abc import Callable

from envloom._util.affinity import allowed_cores

clock = time.perf_counter_ns  # it is the same clock in every process

_SPIN = 2_000_000
LATE = 500_000
_SHORTEST_PAUSE, _LONGEST_PAUSE = 4_000_000, 1_000_000_000
_CHECK_CORE_EVERY = 2_000_000  # which also bounds a tug of war with the scheduler

_current_core: Callable[[], int] | None = getattr(ctypes.PyDLL(None), "sched_getcpu", None)


class SpinPolicy:
    """Decides how long one side spins."""

    def __init__(self) -> None:
        self._paused_until = 0
        self._pause = _SHORTEST_PAUSE

    def deadline(self, now: int) -> int:
        """When to stop spinning, or 0 to sleep at once."""
        return now + _SPIN if now > self._paused_until else 0

    def note_delay(self, sent_at: int) -> None:
        """Pauses spinning if a spin has found a message only long after it was sent.

        If that happens again soon after a pause, the next pause is four times as long.
        """
        now = clock()
        if now - sent_at > LATE:
            again = now - self._paused_until < 5 * _SHORTEST_PAUSE
            self._pause = min(4 * self._pause, _LONGEST_PAUSE) if again else _SHORTEST_PAUSE
            self._paused_until = now + self._pause


def home_cores(workers: int) -> list[int]:
    """A core for each worker if there are as many of both. Otherwise -1, for any core."""
    cores = sorted(allowed_cores())
    return cores if len(cores) == workers > 1 else [-1] * workers


class HomeCore:
    """Keeps a worker on a core of its own, without pinning it there.

    The caller and the workers all look busy while they spin. So the kernel is as content with two
    workers on one core as with any other split, and a step then takes twice as long.
    """

    def __init__(self, core: int) -> None:
        self._core = core
        can_move = _current_core and hasattr(os, "sched_getaffinity")
        self.next_check: float = 0 if can_move and core >= 0 else float("inf")

    def move_back(self) -> None:
        self.next_check = clock() + _CHECK_CORE_EVERY
        if _current_core is None or _current_core() == self._core:
            return
        if self._core in (allowed := os.sched_getaffinity(0)):
            # The pin lasts only a moment, since an env's threads and children would inherit it.
            with contextlib.suppress(OSError):
                os.sched_setaffinity(0, (self._core,))
                os.sched_setaffinity(0, allowed)
