"""The caller's handle on one worker process: starting it, writing to it, ending it."""

from __future__ import annotations

import contextlib
import linecache
import os
import re
import select
import signal
import subprocess
import time
import warnings
from collections import deque
from collections.abc import Sequence
from typing import Any

from envloom._backends.process import wire
from envloom._backends.process.launch import Launcher
from envloom._backends.process.mailbox import ANSWERED, ASKED, ASKED_AT, POSTED, Mailbox
from envloom._backends.process.pace import clock
from envloom._backends.protocol import Loss
from envloom._runner.watchdog import PHASES, CallTimer, Phase
from envloom._util.errors import EnvError

_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP)
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in .*$', re.MULTILINE)  # as faulthandler writes it

# Seconds of grace in close(). A busy worker is interrupted, and then killed, so that a caller
# that is on its way out is gone within 2 s; an env's own close() may be writing a file.
_INTERRUPT_AFTER, _KILL_AFTER, _CLOSE_SECONDS = 0.5, 1.0, 10.0


class Worker:
    """One process, in a process group of its own: Ctrl-C reaches the caller alone."""

    def __init__(
        self,
        index: int,
        ids: range,
        mailbox: Mailbox,
        shared: tuple[int, int],
        timeout: float | None,
        launcher: Launcher,
        core: int,
    ) -> None:
        self.ids = ids
        self.span = slice(ids.start, ids.stop)
        self.watch = CallTimer(mailbox.mark, timeout)
        self.words, self.reply = mailbox.words, mailbox.reply
        self.pending: deque[Any] = deque()  # what each reply that is due will be about
        self.result: Any = None
        self.outbox = bytearray()
        self.torn = False  # an interrupt may have cut a command in two
        self.ended = False
        mailbox.clear()
        mailbox.mark[0] = ids.start * PHASES + Phase.LOAD
        self._fds: list[int] = []
        theirs: list[int] = []
        try:
            for ours_reads in (False, True, True):
                reading, writing = wire.pipe()
                self._fds.append(reading if ours_reads else writing)
                theirs.append(writing if ours_reads else reading)
            self._process = launcher.spawn((index, core), (*theirs, *shared))
        except BaseException:
            self.release()
            raise
        finally:
            for fd in theirs:
                os.close(fd)
        self.pid = self._process.pid
        self.commands, replies, self._lifeline = self._fds
        self.inbox = wire.Inbox(replies)
        # Never block on a write: the worker may be stuck, or itself waiting to be read.
        os.set_blocking(self.commands, False)
        os.set_blocking(self._lifeline, False)

    def write(self, data: bytes) -> bool:
        """Sends what the pipe takes. True if some is left in the outbox, for a later write."""
        self.words[ASKED_AT] = clock()
        if not self.outbox and len(data) <= select.PIPE_BUF:
            try:
                os.write(self.commands, data)  # all or nothing, so no interrupt can tear it
            except OSError:
                pass
            else:
                self.words[POSTED] += 1
                return False
        self.torn = True
        self.outbox += data
        try:
            del self.outbox[: os.write(self.commands, self.outbox)]
        except BlockingIOError:
            pass
        except BrokenPipeError:  # it has died, which the wait for its reply will find
            self.outbox.clear()
        self.torn = False
        self.words[POSTED] += 1
        return bool(self.outbox)

    def busy(self) -> bool:
        """Whether it owes a reply, by pipe or by mailbox."""
        return not self.ended and (bool(self.pending) or self.words[ASKED] != self.words[ANSWERED])

    def alive(self) -> bool:
        return not self.ended and self._process.poll() is None

    def death(self) -> Loss:
        """Clears up after a worker that has died, and says how it did."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_KILL_AFTER)
        env_id, phase = self.watch.position()
        stack = self.end()
        code = self._process.returncode
        how = f"exited with code {code}" if code >= 0 else f"was ended by {_signal_name(-code)}"
        if phase in (Phase.IDLE, Phase.EXIT):
            envs = f"envs {self.ids.start} to {self.ids.stop - 1}"
            cause = f"lost its worker between calls: that of {envs} {how}"
            return Loss(EnvError(env_id, cause, stack), outside=True, in_call=False)
        error = EnvError(env_id, f"lost its worker {phase.where}: the process {how}", stack)
        return Loss(error, -code in _FROM_OUTSIDE, phase is not Phase.LOAD)

    def end_overdue(self, late: EnvError) -> Loss:
        """Kills a stuck worker, and adds to the fault where it was stuck."""
        self._process.send_signal(wire.DUMP_STACK)
        time.sleep(0.05)
        stopped = self.watch.position()[1] is Phase.IDLE  # as by SIGSTOP
        return Loss(EnvError(late.env_id, late.cause, self.end()), stopped, not stopped)

    def end(self) -> str:
        """Kills the worker and its children. Returns the last stack that it reported."""
        if self.ended:
            return ""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self._process.send_signal(signal.SIGKILL)  # in case an env has left the group
        self._process.wait()
        stack = b""
        with contextlib.suppress(BlockingIOError):
            stack = os.read(self._lifeline, 65536)
        self.release()
        return _FRAME.sub(_with_source, stack.decode(errors="replace")).strip()

    def release(self) -> None:
        """Closes the pipes. A forked child does only this, so that it keeps no worker alive."""
        self.ended = True
        self.pending.clear()
        while self._fds:
            os.close(self._fds.pop())

    def hang_up(self) -> None:
        """Tells the worker to close its envs and exit. Only the lifeline stays open."""
        while len(self._fds) > 1:
            os.close(self._fds.pop(0))

    def interrupt(self) -> None:
        self._process.send_signal(signal.SIGINT)


def shut_down(workers: Sequence[Worker], timeout: float | None) -> None:
    """Lets every worker close its envs, within bounds, and leaves no process."""
    problems = []
    try:
        waiting = [worker for worker in workers if not worker.ended]
        for worker in waiting:
            worker.hang_up()
            worker.watch.restart()
        start = time.monotonic()
        interrupted = False
        while waiting:
            time.sleep(0.002)
            elapsed = time.monotonic() - start
            interrupt = elapsed > _INTERRUPT_AFTER and not interrupted
            interrupted |= interrupt
            for worker in waiting:
                env_id, phase, seconds = worker.watch.look()
                if not worker.alive():
                    worker.end()
                elif phase is Phase.CLOSE:
                    if seconds > max(timeout or 0, _CLOSE_SECONDS):
                        problems.append(f"env {env_id} was stuck in close(); its worker was killed")
                        worker.end()
                elif (seconds if phase is Phase.EXIT else elapsed) > _KILL_AFTER:
                    worker.end()
                    if phase not in (Phase.EXIT, Phase.LOAD):
                        problems.append(
                            f"env {env_id} was still busy {phase.where}, so its worker was killed "
                            f"and envs {worker.ids.start} to {worker.ids.stop - 1} were not closed"
                        )
                elif interrupt and phase not in (Phase.EXIT, Phase.LOAD):
                    worker.interrupt()
            waiting = [worker for worker in waiting if not worker.ended]
    finally:
        for worker in workers:
            worker.end()
    for problem in problems:
        warnings.warn(problem, RuntimeWarning, stacklevel=2)


def _with_source(frame: re.Match[str]) -> str:
    return f"{frame[0]}\n    {linecache.getline(frame[1], int(frame[2])).strip()}".rstrip()


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
