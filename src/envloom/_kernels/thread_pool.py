"""Threads that share a step, where it is long enough to pay for them.

They are plain threads that wait in compiled code. Numba's own pools would clash with torch's
OpenMP or with a fork, and make every step wait for their slowest thread to wake. Here the caller
takes any part that no helper has begun, so a helper that is late costs nothing.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import threading
import time
from collections.abc import Callable
from typing import Any

from envloom._data.layout import Array
from envloom._kernels import loop
from envloom._runner import watchdog
from envloom._runner.watchdog import fault
from envloom._util.errors import EnvError

SHARE = 12e-6  # seconds of a step that pay for one thread
_TRIALS = 8  # steps that are timed before helpers start
_SPELL = 32  # shared steps, after which their time is compared with that of one thread
_LONGEST_REST = 4096  # steps without helpers, after spells in which they did not pay
_PATIENCE = 300e-6  # for which a helper awaits the next step before it sleeps
_WORTH_WAKING = 150e-6  # a shorter step is over before a helper is awake

_current_core = getattr(ctypes.PyDLL(None), "sched_getcpu", None)  # Linux only


class Crew:
    """Runs the loop on the caller's thread, and on up to ``most - 1`` others."""

    def __init__(self, run: Callable[..., None], board: Array, most: int, idle: tuple[Any, ...]):
        """``idle``: arguments of the right types, for the helpers to call the loop with."""
        self._run, self._board, self._most, self._idle = run, board, most, idle
        self._cells = board.data
        self._helpers: list[tuple[threading.Thread, threading.Lock]] = []
        self._asleep: list[threading.Lock] = []
        self._faults: list[EnvError] = []
        self._times: list[float] = []
        self._cost = self._ended = 0.0
        self._job: tuple[Any, ...] = ()
        self._core: int | None = None  # the caller's, at its last step
        self.alone = most == 1  # if so, for good
        board[loop.PATIENCE] = _PATIENCE * 1e9
        self.dismiss()

    @property
    def threads(self) -> int:
        return 1 + len(self._helpers)

    def mark(self, seat: int) -> memoryview:
        start = loop.SEAT + seat * loop.SEAT_SIZE
        return self._cells[start : start + 2]

    def step(self, *job: Any) -> None:
        """Steps the whole batch. A fault on the caller's thread comes as the kernel raised it."""
        start = time.perf_counter()
        if self._sharing:
            if _current_core is not None and (core := _current_core()) != self._core:
                self._keep_off(core)
            if self._asleep and (self._cost > _WORTH_WAKING or start - self._ended < _PATIENCE):
                for _ in range(len(self._asleep)):
                    self._asleep.pop().release()
            self._job = job  # after a fault, helpers write to these arrays until they are dismissed
        self._run(self._board, loop.LEAD if self._sharing else loop.ALONE, *job)
        if self._faults:
            raise self._faults[0]
        self._ended = time.perf_counter()
        self._times.append(self._ended - start)
        if len(self._times) >= self._spell:
            self._review()

    def dismiss(self) -> None:
        """Ends the helpers, and drops what is left of a job. Later steps may hire others."""
        self._sharing, self._spell, self._rest = False, _TRIALS, _TRIALS
        self._cells[loop.STOP] = 1
        for thread, bell in self._helpers:
            if bell.locked():
                bell.release()
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join()
        self._helpers, self._asleep, self._faults, self._times, self._job = [], [], [], [], ()
        self._board[loop.SEAT :].reshape(-1, loop.SEAT_SIZE)[:, loop.LINE :] = 0
        self._board[loop.SEAT :: loop.SEAT_SIZE] = watchdog.Phase.IDLE

    def _review(self) -> None:
        """Chooses how to do the next spell of steps. On a busy machine, helpers are a loss."""
        times, self._times = self._times, []
        if not self._sharing:
            self._cost = sorted(times[-_TRIALS:])[_TRIALS // 2]
            if not self._helpers:
                self._hire(min(self._most, int(self._cost / SHARE)))
            self._sharing, self._spell = not self.alone, _SPELL
        elif sum(times) < self._cost * len(times):
            self._rest = max(self._rest // 2, _TRIALS)
        else:
            self._sharing, self._spell = False, self._rest
            self._rest = min(4 * self._rest, _LONGEST_REST)

    def _hire(self, seats: int) -> None:
        self.alone, self._core = seats < 2, None
        self._cells[loop.SEATS], self._cells[loop.STOP] = seats, 0
        for seat in range(1, seats):
            bell = threading.Lock()
            bell.acquire()
            thread = threading.Thread(
                target=self._help, args=(seat, bell), name="envloom-compiled", daemon=True
            )
            self._helpers.append((thread, bell))
            try:
                thread.start()
            except RuntimeError:  # the process may have no more threads; the others do its parts
                break

    def _keep_off(self, core: int) -> None:
        """Linux starts and wakes a helper on the caller's core, and leaves the two to share it."""
        self._core = core
        others = os.sched_getaffinity(0) - {core}
        for thread, _ in self._helpers:
            if others and thread.is_alive() and thread.native_id:  # none lives on after a fork
                with contextlib.suppress(OSError):
                    os.sched_setaffinity(thread.native_id, others)

    def _help(self, seat: int, bell: threading.Lock) -> None:
        while not self._cells[loop.STOP]:
            try:
                self._run(self._board, seat, *self._idle)
            except Exception as error:
                self._faults.append(fault(self.mark(seat), error))
                self._cells[loop.STOP] = 1
                return
            if not self._cells[loop.STOP]:
                self._asleep.append(bell)
                bell.acquire()
