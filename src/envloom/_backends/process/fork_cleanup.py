"""Rids a fork of what it must not keep of the caller: pipes, handlers, buffers and thread pools."""

from __future__ import annotations

import contextlib
import fcntl
import gc
import io
import itertools
import os
import queue
import signal
import stat
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from envloom._backends.process import openmp, python_internals
from envloom._backends.process.descriptors import anonymous_file
from envloom._util import pickling
from envloom._util.errors import UsageError

THREAD_POOLS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")

_inherited: set[int] = set()  # the descriptors that still lead where the caller's do
_queues: list[queue.Queue[Any]] = []  # the caller's queues, which no thread empties here
_kept_alive: list[object] = []  # the caller's objects, whose destructors must not run here


class ForkCleanup:
    """Made in the caller just before it forks. The child then calls ``run_in_child``."""

    def __init__(self) -> None:
        from threadpoolctl import ThreadpoolController

        if problem := python_internals.problem():
            raise UsageError(f'workers cannot be forked: {problem}. Pass start="fresh"')
        pickling.share_classes()
        self._pools = ThreadpoolController()
        # A child would wait for ever on OpenMP's threads, which it lacks. So they are ended, and
        # the caller starts them anew when it needs them.
        self._may_use_openmp = not openmp.may_have_lost_threads()
        pools = self._pools.select(user_api="openmp").lib_controllers
        for pool in pools if self._may_use_openmp else ():
            with contextlib.suppress(AttributeError):  # before OpenMP 5
                pool.dynlib.omp_pause_resource_all(openmp.SOFT_PAUSE)
        self._channels, self._queues = _flush_and_find_channels()

    def run_in_child(self, own: int, threads: int | None) -> None:
        """Leaves this process with the caller's program, but nothing that acts for the caller.

        Args:
            own: A descriptor to leave as it is.
            threads: The size of each thread pool, or ``None`` to leave them.
        """
        gc.freeze()  # or the collector would write to every page that is shared with the caller
        signal.set_wakeup_fd(-1)
        for number in signal.valid_signals():
            if callable(signal.getsignal(number)) or number == signal.SIGCHLD:
                signal.signal(number, signal.SIG_DFL)
        _queues.extend(self._queues)
        # The caller's exit handlers would end its loggers, and delete its temporary folders.
        _kept_alive.append(python_internals.forget_exit_handlers())
        _reopen_standard_streams()
        # If a pipe or a socket stayed open here, its reader would never see it close.
        dead = os.open(os.devnull, os.O_PATH)
        for fd, status in descriptors().items():
            is_channel = not stat.S_IFMT(status.st_mode) or _is_stream(status)
            if is_channel and fd not in (own, *self._channels):
                os.dup2(dead, fd, inheritable=False)  # any use raises, and the number stays taken
            elif fd not in (own, dead):
                _inherited.add(fd)
        os.close(dead)
        reopen_files()
        threads = threads if self._may_use_openmp else 1  # one thread waits for no other
        variables = {} if threads is None else thread_limits(threads)
        if variables or not self._may_use_openmp:
            os.environ.update(variables)
            self._pools.limit(limits=threads)
            if "torch" in sys.modules:
                sys.modules["torch"].set_num_threads(threads)


def thread_limits(threads: int) -> dict[str, str]:
    """The environment variables that size the thread pools. Empty if the user has set one."""
    if any(name in os.environ for name in THREAD_POOLS):
        return {}
    return dict.fromkeys(THREAD_POOLS, str(threads))


def descriptors() -> dict[int, os.stat_result]:
    """The open descriptors of this process, without the standard streams."""
    found = {}
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # the listing's own descriptor has been closed
            found[fd] = os.fstat(fd)
    return {fd: status for fd, status in found.items() if fd > 2}


def reopen_files() -> None:
    """Opens inherited files anew, so that a read moves no other's position, and no lock is kept.

    A file that is only written keeps its shared position, so that no process overwrites another.
    """
    for fd, flags in _with_flags(_inherited):
        with contextlib.suppress(OSError):
            is_locked = b"\nlock:" in Path(f"/proc/self/fdinfo/{fd}").read_bytes()
            is_read = flags & os.O_ACCMODE != os.O_WRONLY
            if (is_read or is_locked) and stat.S_ISREG(os.fstat(fd).st_mode):
                _replace(fd, f"/proc/self/fd/{fd}", flags, os.lseek(fd, 0, os.SEEK_CUR))


def discard_writes() -> None:
    """For a trial: what it prints, or writes to the caller's files and queues, goes nowhere."""
    for waiting in _queues:
        waiting.maxsize = 0  # no bound, so that a put cannot block
    for fd, flags in _with_flags({1, 2, *_inherited}):
        is_data = flags & os.O_ACCMODE == os.O_RDWR and not flags & os.O_APPEND
        if fd > 2 and is_data and stat.S_ISREG(os.fstat(fd).st_mode):  # it may be read back
            copy = anonymous_file(0)
            while os.sendfile(copy, fd, os.lseek(copy, 0, os.SEEK_CUR), 2**30):
                pass
            _replace(fd, f"/proc/self/fd/{copy}", flags, os.lseek(fd, 0, os.SEEK_CUR))
            os.close(copy)
        elif flags & os.O_ACCMODE != os.O_RDONLY or _is_stream(os.fstat(fd)):
            _replace(fd, os.devnull, os.O_RDWR, 0)


def finish() -> None:
    """Does for a fork what an interpreter does as it exits."""
    python_internals.run_exit_handlers()
    _flush_and_find_channels()  # gc.freeze has hidden the caller's files from this


def _flush_and_find_channels() -> tuple[set[int], list[queue.Queue[Any]]]:
    """Flushes the open files, or a child would write their buffers once more.

    Returns the descriptors of multiprocessing's pipes and queues, which are meant to be inherited
    and so stay open. Also returns the queues between threads.
    """
    files = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
    connection = getattr(sys.modules.get("multiprocessing.connection"), "Connection", None)
    kinds = set(map(id, (*files, connection, queue.Queue)))
    channels: set[Any] = {python_internals.resource_tracker_fd()}
    objects = gc.get_objects()  # some 300,000 with torch, so this loop is left to C
    found = [*itertools.compress(objects, map(kinds.__contains__, map(id, map(type, objects))))]
    for item in (item for item in found if type(item) is not queue.Queue):
        with contextlib.suppress(OSError, ValueError, RuntimeError):  # closed, or in use
            if type(item) is connection:
                channels.add(item.fileno())
            elif item.fileno() <= 2 or not _is_stream(os.fstat(item.fileno())):  # else it may block
                item.flush()
    return channels, [item for item in found if type(item) is queue.Queue]


def _is_stream(status: os.stat_result) -> bool:
    return stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode)


def _with_flags(fds: Iterable[int]) -> list[tuple[int, int]]:
    found = []
    for fd in fds:
        with contextlib.suppress(OSError):  # it has been closed since
            found.append((fd, fcntl.fcntl(fd, fcntl.F_GETFL)))
    return found


def _replace(fd: int, path: str, flags: int, position: int) -> None:
    new = os.open(path, flags & (os.O_ACCMODE | os.O_APPEND | os.O_NONBLOCK))
    os.lseek(new, position, os.SEEK_SET)
    os.dup2(new, fd, inheritable=fd <= 2)
    os.close(new)


def _reopen_standard_streams() -> None:
    """The caller's streams may be locked just now, or need a thread, as a notebook's do."""
    _kept_alive.append((sys.stdout, sys.stderr))
    for fd, name in ((1, "stdout"), (2, "stderr")):
        original = getattr(sys, f"__{name}__")
        encoding = getattr(original, "encoding", None)
        try:
            stream = open(fd, "w", 1, encoding, "backslashreplace", closefd=False)  # noqa: SIM115
        except OSError:  # the caller has closed it
            stream = None
        setattr(sys, name, stream)
