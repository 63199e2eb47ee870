"""Keeps each worker on a core of its own, without pinning it."""

from __future__ import annotations

import contextlib
import ctypes
import os
from collections.abc import Callable

from envloom._backends.process.pace import clock

_EVERY = 2_000_000  # nanoseconds between looks, which also bounds a tug of war with the scheduler

_current_core: Callable[[], int] | None = getattr(ctypes.PyDLL(None), "sched_getcpu", None)


def homes(workers: int) -> list[int]:
    """A core for each worker if they fill the machine, else -1: the kernel has idle ones then."""
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    return cores if len(cores) == workers > 1 else [-1] * workers


class Home:
    """Moves a worker back to its core when it has strayed.

    The caller and the workers all look busy while they spin, so the kernel is as content with two
    workers on one core as with any other split, and a step then takes twice as long.
    """

    def __init__(self, core: int) -> None:
        self._core = core
        self.next_look: float = 0 if _current_core and core >= 0 else float("inf")

    def look(self) -> None:
        self.next_look = clock() + _EVERY
        if _current_core is None or _current_core() == self._core:
            return
        if self._core in (allowed := os.sched_getaffinity(0)):
            # Only for a moment, since the threads and children of an env would inherit it.
            with contextlib.suppress(OSError):
                os.sched_setaffinity(0, (self._core,))
                os.sched_setaffinity(0, allowed)
