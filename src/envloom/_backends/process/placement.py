"""Which core each worker runs on: its own, or the caller's when the machine is crowded."""

from __future__ import annotations

import contextlib
import ctypes
import os
from collections.abc import Callable, Sequence

from envloom._backends.process.mailbox import GATHER_ON, WORKED
from envloom._backends.process.pace import clock

# All in nanoseconds.
_EVERY = 2_000_000  # between a worker's looks, which also bounds a tug of war with the scheduler
_SPELL = 20_000_000  # of waiting, after which the caller reviews where the workers run

_SHORTEST_STAY, _LONGEST_STAY = 4, 128  # spells on one core, before a trial apart
_LEAST_WAITS = 3  # in a spell
_FORGETTING = 0.99  # for each spell, of what gathering cost beyond the work itself

_current_core: Callable[[], int] | None = getattr(ctypes.PyDLL(None), "sched_getcpu", None)


def homes(workers: int) -> list[int]:
    """A core for each worker if they fill the machine, else -1: the kernel has idle ones then."""
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    return cores if len(cores) == workers > 1 else [-1] * workers


def pin(core: int) -> set[int] | None:
    """Holds this thread to a core, if it may use it. Returns what ``unpin`` needs.

    A thread is pinned only while it waits, since the threads and children that an env or a policy
    starts would inherit that for good.
    """
    allowed = os.sched_getaffinity(0)
    if core in allowed:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, (core,))
            return allowed
    return None


def unpin(allowed: set[int] | None) -> None:
    if allowed is not None:
        os.sched_setaffinity(0, allowed)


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
        if _current_core is not None and _current_core() != self._core:
            unpin(pin(self._core))


class Gathering:
    """A context around each wait of the caller, which gathers the workers on its core if that pays.

    A step waits for its slowest worker. One that shares a core with a busy process, or whose core
    the host has taken away, loses milliseconds at a time. The batch is then slower than if one core
    did all the work. So the time spent waiting is compared with the processor time that the workers
    used, and the placement with the lower ratio is kept. The other is tried again now and then.

    Args:
        mailboxes: The words of each worker's mailbox.
    """

    def __init__(self, mailboxes: Sequence[memoryview]) -> None:
        self._mailboxes = mailboxes
        self._core = -1  # on which the workers are gathered
        self._allowed: set[int] | None = None
        self._since = self._waited = self._waits = self._worked = 0
        self._cost_apart, self._cost_gathered = 0.0, 1.0
        self._stay, self._spells_left = _SHORTEST_STAY, 0

    def __enter__(self) -> None:
        if self._core >= 0:
            self._follow_caller()
            self._allowed = self._allowed or pin(self._core)
        self._since = clock()

    def __exit__(self, *exception: object) -> None:
        self._waited += clock() - self._since
        self._waits += 1
        if self._allowed is not None:
            unpin(self._allowed)
            self._allowed = None
        if self._waited > _SPELL and self._waits >= _LEAST_WAITS:
            self._review()

    def _review(self) -> None:
        worked = sum(words[WORKED] for words in self._mailboxes)
        cost = self._waited / max(worked - self._worked, 1)
        self._worked, self._waited, self._waits = worked, 0, 0
        if self._core >= 0:
            self._cost_gathered += (cost - self._cost_gathered) / 2
            self._spells_left -= 1
            if self._cost_gathered > self._cost_apart or not self._spells_left:
                self._gather_on(-1)
            return
        # One slow spell may be a hiccup, so it takes two in a row.
        lasting, self._cost_apart = min(cost, self._cost_apart), cost
        if lasting > self._cost_gathered:
            self._spells_left = self._stay
            self._stay = min(2 * self._stay, _LONGEST_STAY)
            self._follow_caller()
        else:
            self._cost_gathered = 1 + (self._cost_gathered - 1) * _FORGETTING
            self._stay = max(self._stay // 2, _SHORTEST_STAY)

    def _follow_caller(self) -> None:
        if _current_core is not None and (core := _current_core()) != self._core:
            self._gather_on(core)

    def _gather_on(self, core: int) -> None:
        self._core = core
        for words in self._mailboxes:
            words[GATHER_ON] = core + 1
