"""Puts the caller's OpenMP threads to sleep while it waits for the workers.

After each operation, the threads of GNU's OpenMP, which torch uses, spin for some 10 ms in case
another follows. They never yield, so a worker on the same core runs at half speed or waits its
turn. The wait is therefore made a parallel region of its own, whose work is to sleep on a
semaphore. No setting changes, and the threads spin again when the policy next needs them.

Telling them never to spin would slow each small operation of the learner, and ending them at each
step takes about 100 us. The runtimes of LLVM and Intel yield as they spin, and are left alone.
"""

from __future__ import annotations

import ctypes
import os
import sys
import time
from pathlib import Path
from threading import get_ident, get_native_id
from time import perf_counter_ns as clock

from envloom._util.machine import process_status

# All in nanoseconds.
_SAMPLE = 10_000_000  # how long the threads' use of the processor is measured for
_SPIN_OUT = 30_000_000  # how long they take to stop spinning, if nothing uses them
_PARK_FOR = 4_000_000_000  # between measurements, which must pause parking, as that makes them spin
_SEARCH_EVERY = 500_000_000  # between searches for teams, which take milliseconds. It doubles.

_BUSY = 0.1  # a thread that runs for more than this share of the time counts as spinning
SOFT_PAUSE = 1  # omp_pause_soft, with which omp_pause_resource_all ends the threads
_SEMAPHORE_WORDS = 8  # room for a sem_t
_FORKED = 0x40  # PF_FORKNOEXEC, among the flags of a process


class ParkedThreads:
    """A context in which the calling thread's OpenMP threads sleep, if they are in the way.

    They are in the way if they have been running lately, and outnumber the spare cores.
    """

    def __init__(self, spare_cores: int) -> None:
        self._spare_cores = spare_cores
        self._thread = get_native_id()
        self._teams: list[_Team] = []
        self._spinning: list[_Team] = []
        self._sample: tuple[int, list[int]] | None = None
        self._next_measurement = self._next_search = 0
        self._search_every = _SEARCH_EVERY

    def __enter__(self) -> None:
        if self._thread != (thread := get_native_id()):  # another thread, or a fork, lacks them
            self._thread, self._teams, self._spinning, self._sample = thread, [], [], None
        if (now := clock()) > self._next_measurement:
            self._measure(now)
        for team in self._spinning:
            team.park()

    def wake(self) -> None:
        """Lets the threads start to wake, which takes some 15 us, ahead of the context's end."""
        for team in self._spinning:
            team.wake()

    def __exit__(self, *exception: object) -> None:
        for team in self._spinning:
            team.join()

    def _measure(self, now: int) -> None:
        """Decides which teams to park, from the processor time that they have used."""
        self._next_measurement = now + _SAMPLE
        if self._spinning:
            self.__exit__()  # in case a second Ctrl-C cut the last one short
            self._spinning, self._next_measurement = [], now + _SPIN_OUT
            return
        used = [time.process_time_ns() - time.thread_time_ns()]
        used += [team.time_used() for team in self._teams]
        sample, self._sample = self._sample, (now, used)
        if sample is None:
            return
        any_thread, *each_team = (
            after - before > _BUSY * (now - sample[0])
            for before, after in zip(sample[1], used, strict=True)
        )
        busy = [team for team, is_busy in zip(self._teams, each_team, strict=True) if is_busy]
        self._spinning = [team for team in busy if team.others > self._spare_cores]
        if self._spinning:
            self._sample, self._next_measurement = None, now + _PARK_FOR
            self._search_every = _SEARCH_EVERY
        elif any_thread and not busy and now > self._next_search:
            self._teams, self._sample = _teams(), None
            self._next_search = now + self._search_every
            self._search_every *= 2


class _Team:
    """The threads that one loaded copy of GNU's OpenMP keeps for the calling thread.

    Attributes:
        others: How many there are, besides the calling thread.
    """

    def __init__(self, path: str, clocks: list[int]) -> None:
        self.others, self._clock = len(clocks), clocks[0]
        # These calls are too short to be worth a release of the GIL.
        self._openmp, self._libc = ctypes.PyDLL(path), ctypes.PyDLL(None)
        self._semaphore = (ctypes.c_int64 * _SEMAPHORE_WORDS)()
        self._is_parked, self._asleep = False, 0

    def time_used(self) -> int:
        """The processor time of one of the threads in nanoseconds, or 0 once it has ended."""
        try:
            return time.clock_gettime_ns(self._clock)
        except OSError:
            return 0

    def park(self) -> None:
        if not self._is_parked:
            self._libc.sem_init(self._semaphore, 0, 0)  # a signal may have left a post unused
            # No signal handler can run between these two lines, nor between those of `join`.
            self._is_parked, self._asleep = True, self.others
            self._openmp.GOMP_parallel_start(self._libc.sem_wait, self._semaphore, 0)
            self._asleep = self._openmp.omp_get_num_threads() - 1

    def wake(self) -> None:
        while self._asleep:
            self._asleep -= 1
            self._libc.sem_post(self._semaphore)

    def join(self) -> None:
        if self._is_parked:
            self.wake()
            self._is_parked = False
            self._openmp.GOMP_parallel_end()


def may_have_lost_threads() -> bool:
    """Whether this Linux process is a fork that has GNU's OpenMP loaded.

    If the parent had started its threads, any call that involves them would wait for ever. Nothing
    tells whether it had.
    """
    is_fork = any(int(flags) & _FORKED for flags in process_status(os.getpid())[6:7])
    return is_fork and b"libgomp" in Path("/proc/self/maps").read_bytes()


def _teams() -> list[_Team]:
    # Only Linux lists a process's threads, and gives their clocks.
    if sys.platform != "linux" or may_have_lost_threads():
        return []
    from threadpoolctl import ThreadpoolController

    runtimes = ThreadpoolController().select(prefix="libgomp").lib_controllers
    found = ((runtime.filepath, _thread_clocks(runtime.dynlib)) for runtime in runtimes)
    return [_Team(path, clocks) for path, clocks in found if clocks]


def _thread_clocks(openmp: ctypes.CDLL) -> list[int]:
    """The processor clock of each other thread of the team, if the runtime has started one."""
    if not hasattr(openmp, "omp_pause_resource_all"):  # before OpenMP 5
        return []
    before, clocks = set(map(int, os.listdir("/proc/self/task"))), {}

    def introduce(_: object) -> None:
        clocks[get_native_id()] = time.pthread_getcpuclockid(get_ident())

    openmp.GOMP_parallel(ctypes.CFUNCTYPE(None, ctypes.c_void_p)(introduce), None, 0, 0)
    del clocks[get_native_id()]
    if clocks and before.isdisjoint(clocks):  # this call has started them, so it ends them too
        openmp.omp_pause_resource_all(SOFT_PAUSE)
        return []
    return list(clocks.values())
