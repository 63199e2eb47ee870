"""Keeps the workers of a batch on different cores."""

from __future__ import annotations

import contextlib
import ctypes
import os

from envloom._backends.process.pace import clock

_EVERY = 2_000_000  # ns between looks, which also bounds a tug of war with the scheduler


def homes(workers: int) -> list[int]:
    """A core for each worker if they fill the machine, else -1: the kernel has idle ones then."""
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    return cores if len(cores) == workers > 1 else [-1] * workers


class Home:
    """Moves a worker back to its core when it has strayed.

    The caller and the workers all look busy while they spin, so the kernel is as content with two
    workers on one core as with any other split, and a step then takes twice as long. The worker
    is not pinned, since its envs' threads and children would inherit that.
    """

    def __init__(self, core: int) -> None:
        self._core = core
        self._current = getattr(ctypes.PyDLL(None), "sched_getcpu", None) if core >= 0 else None
        self.next_look: float = 0 if self._current else float("inf")

    def look(self) -> None:
        self.next_look = clock() + _EVERY
        if self._current is not None and self._current() != self._core:
            allowed = os.sched_getaffinity(0)
            if self._core in allowed:
                with contextlib.suppress(OSError):
                    os.sched_setaffinity(0, {self._core})
                    os.sched_setaffinity(0, allowed)
