"""Measures time for which this process was running, and not stopped by Ctrl-Z or a scheduler."""

from __future__ import annotations

import time


class Stopwatch:
    """It must be read often. A long gap between two readings counts only in part.

    No clock pauses for a stopped process, and only the main thread can be told of SIGCONT. So a
    gap counts for the processor time that this thread used in it, and ``longest_wait`` seconds
    more. If the thread has slept for longer than that, the stopwatch is slow, but never fast.
    """

    def __init__(self, longest_wait: float) -> None:
        self._longest_wait, self._seconds = longest_wait, 0.0
        self._last = time.monotonic(), time.thread_time()

    def read(self) -> float:
        (then, used), self._last = self._last, (time.monotonic(), time.thread_time())
        worked = max(self._last[1] - used, 0)
        self._seconds += min(self._last[0] - then, worked + self._longest_wait)
        return self._seconds
