"""Shares a step of the compiled loop among threads, where the step is long enough to pay for that.

The helpers are plain threads that wait in compiled code. Numba's own thread pools would clash with
torch's OpenMP or with a fork, and make every step wait for their slowest thread to wake. Here the
caller's thread takes any part that no helper has begun, so a helper that is late costs nothing.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from envloom._data.layout import Array
from envloom._kernels import loop
from envloom._runner.watchdog import Phase, fault
from envloom._util.affinity import allowed_cores
from envloom._util.errors import EnvError

SECONDS_PER_THREAD = 12e-6  # a step gets one thread for each this much of its time
# A helper waits for the next step as long as four steps take, within these bounds, and then sleeps.
_SPIN_SECONDS, _LONGEST_SPIN = 300e-6, 2e-3
_WORTH_WAKING = 150e-6  # a shorter step is over before a sleeping helper is awake

# Steps are timed in windows. After each window, the pool decides whether to share the next.
_SOLO_WINDOW = 8  # the fewest steps in a window without helpers
_LONGEST_SOLO_WINDOW = 4096  # it grows to this while sharing does not pay
_SHARED_WINDOW = 32

_current_core = ctypes.PyDLL(None).sched_getcpu if sys.platform == "linux" else None


class ThreadPool:
    """Runs the loop on the caller's thread, and on up to ``most - 1`` helper threads.

    Args:
        no_job: Arguments of the right types, which the helpers pass to ``run`` and it ignores.

    Attributes:
        always_alone: No helper will ever start, so the caller may skip ``step`` and its timing.
    """

    def __init__(
        self, run: Callable[..., None], control: Array, most: int, no_job: tuple[Any, ...]
    ) -> None:
        self._run, self._control, self._most, self._no_job = run, control, most, no_job
        self._cells = control.data
        # A helper sleeps by acquiring its lock, and is woken by a release.
        self._helpers: list[tuple[threading.Thread, threading.Lock]] = []
        self._asleep: list[threading.Lock] = []
        self._faults: list[EnvError] = []
        self._times: list[float] = []  # of the steps in this window, scaled to the whole batch
        self._solo_seconds = self._last_end = 0.0
        self._job: tuple[Any, ...] = ()
        self._core: int | None = None  # where the caller's thread ran at its last step
        self.always_alone = most == 1
        self.stop()

    def mark(self, thread: int) -> memoryview:
        """The mark that shows which env this thread is in. The caller's thread is 0."""
        start = loop.SECTIONS + thread * loop.SECTION_SIZE
        return self._cells[start : start + 2]

    def hand_over_ends(self, on_end: Callable[[range], None]) -> None:
        """Has the caller's thread do Python's work for ended episodes in the middle of a step.

        ``on_end`` gets some finished rows, of which one has flags. It need not get all such rows.
        """
        cells = self._cells

        def on_part() -> None:
            part, count = cells[loop.ENDED], cells[loop.COUNT]
            parts = cells[loop.THREADS] * loop.PARTS_PER_THREAD
            on_end(range(count * part // parts, count * (part + 1) // parts))

        self._on_part, cells[loop.ON_END] = on_part, id(on_part)

    def step(self, *job: Any) -> None:
        """Runs a job that steps envs.

        A helper's fault is raised as an ``EnvError``. One on the caller's thread comes as the
        kernel raised it. After either, call ``stop``.
        """
        start = time.perf_counter()
        if self._sharing:
            if _current_core is not None and (core := _current_core()) != self._core:
                self._keep_helpers_off(core)
            if self._asleep and (
                self._solo_seconds > _WORTH_WAKING or start - self._last_end < _SPIN_SECONDS
            ):
                for _ in range(len(self._asleep)):
                    self._asleep.pop().release()
            self._job = job  # keeps the arrays alive: after a fault, helpers may still be writing
        self._run(self._control, loop.LEADER if self._sharing else loop.ALONE, *job)
        if self._faults:
            raise self._faults[0]
        self._last_end = time.perf_counter()
        batches = self._cells[loop.COUNT] / self._cells[loop.NUM_ENVS]
        self._times.append((self._last_end - start) / batches)
        if len(self._times) >= self._window:
            self._plan_next_window()

    def stop(self) -> list[EnvError]:
        """Ends the helpers, drops what is left of a job, and returns their faults in it.

        Later steps may start new helpers.
        """
        self._sharing, self._window, self._back_off = False, _SOLO_WINDOW, _SOLO_WINDOW
        self._cells[loop.STOP] = 1
        for thread, lock in self._helpers:
            if lock.locked():
                lock.release()
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join()
        faults = self._faults
        self._helpers, self._asleep, self._faults, self._times, self._job = [], [], [], [], ()
        sections = self._control[loop.SECTIONS :].reshape(-1, loop.SECTION_SIZE)
        sections[:, 0], sections[:, loop.LINE :] = Phase.IDLE, 0
        return faults

    def _plan_next_window(self) -> None:
        """Shares steps for as long as that is faster. On a busy machine, it is slower."""
        times, self._times = self._times, []
        if not self._sharing:
            self._solo_seconds = sorted(times[-_SOLO_WINDOW:])[_SOLO_WINDOW // 2]
            if not self._helpers:
                self._start(min(self._most, int(self._solo_seconds / SECONDS_PER_THREAD)))
            self._sharing, self._window = not self.always_alone, _SHARED_WINDOW
        elif sum(times) < self._solo_seconds * len(times):
            self._back_off = max(self._back_off // 2, _SOLO_WINDOW)
        else:
            self._sharing, self._window = False, self._back_off
            self._back_off = min(4 * self._back_off, _LONGEST_SOLO_WINDOW)

    def _start(self, threads: int) -> None:
        self.always_alone, self._core = threads < 2, None
        self._cells[loop.THREADS], self._cells[loop.STOP] = threads, 0
        spin = min(max(4 * self._solo_seconds, _SPIN_SECONDS), _LONGEST_SPIN)
        self._cells[loop.SPIN_NS] = int(spin * 1e9)
        for number in range(1, threads):
            lock = threading.Lock()
            lock.acquire()
            thread = threading.Thread(
                target=self._help, args=(number, lock), name="envloom-compiled", daemon=True
            )
            self._helpers.append((thread, lock))
            try:
                thread.start()
            except RuntimeError:  # the process is out of threads, so the others do these parts
                break

    def _keep_helpers_off(self, core: int) -> None:
        """Linux starts and wakes a helper on the caller's core, and leaves the two to share it."""
        self._core = core
        others = allowed_cores() - {core}
        for thread, _ in self._helpers:
            if others and thread.is_alive() and thread.native_id:  # no helper survives a fork
                with contextlib.suppress(OSError):
                    os.sched_setaffinity(thread.native_id, others)

    def _help(self, number: int, lock: threading.Lock) -> None:
        while not self._cells[loop.STOP]:
            try:
                self._run(self._control, number, *self._no_job)
            except Exception as error:
                self._faults.append(fault(self.mark(number), error))
                self._cells[loop.STOP] = 1
                return
            if not self._cells[loop.STOP]:
                self._asleep.append(lock)
                lock.acquire()
