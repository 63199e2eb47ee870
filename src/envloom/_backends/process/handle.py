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
from collections.abc import Sequence

from envloom._backends.pool import Handle, Tag
from envloom._backends.process import descriptors, wire
from envloom._backends.process.launch import Launcher
from envloom._backends.process.mailbox import ANSWERED, ASKED, ASKED_AT, LENGTH, POSTED, Mailbox
from envloom._backends.process.spinning import clock
from envloom._backends.protocol import Loss
from envloom._runner.watchdog import CallTimer, Phase, enter
from envloom._util.errors import EnvError
from envloom._util.stopwatch import Stopwatch

WHOLE_STEP = Tag(None)  # the tag of a step by mailbox
DUMP_STACK = signal.SIGUSR2  # makes a worker report where it is

_SIGNAL_NAMES = {known.value: known.name for known in signal.Signals}
_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP)
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in .*$', re.MULTILINE)  # as faulthandler writes it

# Seconds of grace when the batch closes. A busy worker is interrupted and then killed, so that a
# caller on its way out is gone within 2 s. An env's own close() gets longer, as it may write files.
_INTERRUPT_AFTER, _KILL_AFTER, _CLOSE_SECONDS = 0.5, 1.0, 10.0


class WorkerProcess(Handle):
    """A worker leads a process group of its own, so that Ctrl-C reaches only the caller.

    Three pipes lead to it: one for commands, one for replies, and the *lifeline*. The kernel kills
    the worker's group when the caller's end of the lifeline closes. A crashed or stuck worker
    writes its stack there.

    Attributes:
        watch: Times the env call that the worker is in.
        torn: An interrupt may have cut a command in two, so the worker cannot be used again.
    """

    def __init__(self, ids: range, mailbox: Mailbox, timeout: float | None) -> None:
        super().__init__(ids)
        self.mailbox, self.words, self.reply = mailbox, mailbox.words, mailbox.reply
        self.watch = CallTimer(mailbox.mark, timeout)
        self.torn = False
        self._outbox = bytearray()  # what the pipe of commands has not yet taken
        self._fds: list[int] = []

    def start(self, launcher: Launcher, numbers: tuple[int, int], shared: Sequence[int]) -> None:
        """Starts a process. ``worker.serve`` gets ``numbers``, its pipes and then ``shared``."""
        self.torn, self._outbox = False, bytearray()
        self.mailbox.clear()
        enter(self.mailbox.mark, self.ids.start, Phase.LOAD)
        self.watch.restart()
        theirs: list[int] = []
        try:
            for caller_reads in (False, True, True):
                reading, writing = descriptors.pipe()
                self._fds.append(reading if caller_reads else writing)
                theirs.append(writing if caller_reads else reading)
            self._process = launcher.spawn(numbers, (*theirs, *shared))
        except BaseException:
            self.release()
            raise
        finally:
            for fd in theirs:
                os.close(fd)
        self.commands, replies, self._lifeline = self._fds
        self.inbox = wire.Inbox(replies)
        # The caller must never block on a write: the worker may be stuck, or waiting to be read.
        os.set_blocking(self.commands, False)
        os.set_blocking(self._lifeline, False)
        self.pid, self.ended = self._process.pid, False

    def polled(self) -> dict[int, int]:
        writing = {self.commands: select.POLLOUT} if self._outbox else {}
        return {self.inbox.fd: select.POLLIN, **writing}

    def write(self, data: bytes) -> bool:
        """Sends as much as the pipe takes. Returns whether some is left for a later ``write``."""
        self.words[ASKED_AT] = clock()
        if not self._outbox and len(data) <= select.PIPE_BUF:
            try:
                os.write(self.commands, data)  # all or nothing, so no interrupt can tear it
            except OSError:
                pass
            else:
                self.words[POSTED] += 1
                return False
        self.torn = True
        self._outbox += data
        try:
            del self._outbox[: os.write(self.commands, self._outbox)]
        except BlockingIOError:
            pass
        except BrokenPipeError:  # it has died, which the wait for its reply will find
            self._outbox.clear()
        self.torn = False
        self.words[POSTED] += 1
        return bool(self._outbox)

    def busy(self) -> bool:
        """Whether it owes a reply, by pipe or by mailbox."""
        return not self.ended and (bool(self.pending) or self.words[ASKED] != self.words[ANSWERED])

    def alive(self) -> bool:
        return not self.ended and self._process.poll() is None

    def cancel_step(self) -> list[Tag]:
        words = self.words
        if words[ASKED] == words[ANSWERED]:
            return []
        words[LENGTH], words[ANSWERED] = 0, words[ASKED]
        return [WHOLE_STEP]

    def explain_death(self) -> Loss:
        """Clears up after a worker that has died, and says how it did."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_KILL_AFTER)
        env_id, phase = self.watch.position()
        stack = self.end()
        code = self._process.returncode
        assert code is not None
        name = _SIGNAL_NAMES.get(-code, f"signal {-code}")
        how = f"exited with code {code}" if code >= 0 else f"was ended by {name}"
        if phase in (Phase.IDLE, Phase.EXIT):
            cause = f"lost its worker between calls: that of {self.envs} {how}"
            return Loss(EnvError(env_id, cause, stack), outside=True, in_call=False)
        error = EnvError(env_id, f"lost its worker {phase.where}: the process {how}", stack)
        return Loss(error, outside=-code in _FROM_OUTSIDE, in_call=phase is not Phase.LOAD)

    def end_stuck(self, fault: EnvError) -> Loss:
        """Kills a stuck worker, and adds its stack to the fault."""
        self._process.send_signal(DUMP_STACK)
        time.sleep(0.05)
        stopped = self.watch.position()[1] is Phase.IDLE  # as by SIGSTOP
        error = EnvError(fault.env_id, fault.cause, self.end())
        return Loss(error, outside=stopped, in_call=not stopped)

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
        """Closes this process's ends of the pipes."""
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


def shut_down(workers: Sequence[WorkerProcess], timeout: float | None) -> None:
    """Lets every worker close its envs, for a limited time, and leaves no process behind."""
    problems = []
    try:
        waiting = [worker for worker in workers if not worker.ended]
        for worker in waiting:
            worker.hang_up()
            worker.watch.restart()
        stopwatch = Stopwatch(0.1)
        interrupted = False
        while waiting:
            time.sleep(0.002)
            elapsed = stopwatch.read()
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
                            f"and {worker.envs} were not closed"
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
    """Adds the line of code, which faulthandler leaves out."""
    return f"{frame[0]}\n    {linecache.getline(frame[1], int(frame[2])).strip()}".rstrip()
