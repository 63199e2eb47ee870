"""The pool of worker processes on this machine, which it reaches by pipes and by mailboxes."""

from __future__ import annotations

import functools
import mmap
import os
from collections.abc import Callable, Sequence

from envloom._backends.pool import Deliver, Events, Pool, Tag
from envloom._backends.process import mailbox, wire
from envloom._backends.process.commands import PICKLED, Commands, command
from envloom._backends.process.descriptors import anonymous_file
from envloom._backends.process.handle import WHOLE_STEP, WorkerProcess, shut_down
from envloom._backends.process.launch import Launcher
from envloom._backends.process.mailbox import (
    ANSWERED,
    ANSWERED_AT,
    ASKED,
    ASKED_AT,
    CALLER_ASLEEP,
    LENGTH,
    TOO_LONG,
    WORKER_ASLEEP,
    Mailbox,
)
from envloom._backends.process.spinning import LATE, SpinPolicy, clock, home_cores
from envloom._util.errors import EnvError

# All in seconds.
_CHECK_EVERY = 0.05
_ABANDONED_SECONDS = 5.0  # how long a call whose result nobody wants may go on, with no timeout

_PICKLED_BYTE = PICKLED[0]


class ProcessPool(Pool[WorkerProcess]):
    """Owns every process, descriptor and mapping of a batch's workers.

    Args:
        at_end: Called once the last worker has ended.
        spin: Whether to spin before sleeping. Pass false if this process has no core to spare.
    """

    def __init__(
        self,
        shards: Sequence[range],
        timeout: float | None,
        launcher: Launcher,
        at_end: Callable[[], None] = lambda: None,
        spin: bool = True,
    ) -> None:
        self._timeout, self._launcher, self._spins = timeout, launcher, spin
        self._spin_policy = SpinPolicy()
        self._fds: list[int] = []  # of the mailboxes' memory, and of the table's
        workers: list[WorkerProcess] = []
        free = functools.partial(_free, workers, self._fds, timeout, at_end)
        super().__init__(workers, min(_CHECK_EVERY, timeout / 4) if timeout else _CHECK_EVERY, free)
        self._fds.append(anonymous_file(len(shards) * mailbox.SIZE))
        self._fds.append(anonymous_file(0))  # its size is known once the envs are built
        memory = memoryview(mmap.mmap(self._fds[0], 0))
        workers += [WorkerProcess(ids, Mailbox(memory, i), timeout) for i, ids in enumerate(shards)]

    def table_memory(self, size: int) -> mmap.mmap:
        """Sizes and maps the memory that the workers map at the command ``attach``."""
        os.ftruncate(self._fds[1], size)
        return mmap.mmap(self._fds[1], size)

    def start_step(self) -> None:
        """Starts a step of every env by mailbox. No worker may owe a reply."""
        now = clock()
        for worker in self.workers:
            words = worker.words
            words[ASKED_AT] = now
            words[ASKED] += 1
            if words[WORKER_ASLEEP]:
                worker.write(wire.NUDGE)

    def finish_step(self, deliver: Deliver[WorkerProcess]) -> list[bytes]:
        """Waits for that step, and returns its packed objects. An error goes to ``deliver``."""
        replies = []
        waiting = self.workers
        start = now = clock()
        deadline = self._spin_policy.deadline(start)
        while True:
            if spinning := now < deadline:
                os.sched_yield()
            else:
                self._sleep_until_nudged(waiting, deliver)
            late = []
            for worker in waiting:
                words = worker.words
                if words[ANSWERED] != words[ASKED]:
                    late.append(worker)
                elif length := words[LENGTH]:
                    long = length == TOO_LONG
                    reply = self._fetch(worker) if long else worker.reply[:length].tobytes()
                    if not reply:  # the worker was lost during the fetch
                        continue
                    if reply[0] == _PICKLED_BYTE:
                        deliver(worker, WHOLE_STEP, reply)
                    replies.append(reply)
            now = clock()
            if not late:
                if spinning and now - start > LATE:
                    self._note_delay()
                return replies
            waiting = late

    def take_replies(self, deliver: Deliver[WorkerProcess], wait: bool = True) -> None:
        self._require_open()
        self._handle((self._spin() or self._sleep()) if wait else self._poller.poll(0), deliver)

    def settle(self) -> None:
        # Each worker is asked to echo a random token, and whatever comes before that is dropped.
        # So no stale reply is taken for a new one, even if an interrupt has cut one in two.
        self.require_owner()
        for worker in self.workers:
            if worker.torn or not worker.alive():
                worker.end()
                continue
            token = os.urandom(16)
            worker.pending.clear()
            worker.words[CALLER_ASLEEP] = 0
            worker.inbox.skip_to(token)
            worker.watch.restart()
            self.post(worker, command(Commands.echo, token))
        self._listen()
        while busy := [worker for worker in self.workers if worker.pending]:
            try:
                self.take_replies(lambda *reply: None)
            except EnvError:  # the user has been told of one fault already, and asks to go on
                continue
            for worker in busy:
                if self._timeout is None and worker.watch.look()[2] > _ABANDONED_SECONDS:
                    worker.end()
                    self._listen()

    def disown(self) -> None:
        super().disown()
        for worker in self.workers:
            worker.release()  # a pipe that stayed open here would keep the worker alive

    def _start(self, workers: list[WorkerProcess]) -> None:
        cores = home_cores(len(self.workers))
        for worker in workers:
            index = self.workers.index(worker)
            worker.start(self._launcher, (index, cores[index]), self._fds)

    def _send(self, worker: WorkerProcess, command: bytes, tag: Tag | None) -> None:
        if worker.write(command):
            self._listen()

    def _on_ready(self, worker: WorkerProcess, fd: int, deliver: Deliver[WorkerProcess]) -> None:
        # The worker may have waited on a full pipe while the caller was away, which is no hang.
        worker.watch.restart_if_idle()
        if fd == worker.commands:
            if not worker.write(b""):
                self._listen()
            return
        try:
            replies = worker.inbox.read()
        except EOFError:
            self._lose(worker, worker.explain_death)
            return
        for reply in replies:
            deliver(worker, worker.pending.popleft(), reply)

    def _check(self, worker: WorkerProcess) -> None:
        if not worker.busy():
            worker.watch.restart()
        elif not worker.alive():  # no end of file shows this if the env's child holds the pipe
            self._lose(worker, worker.explain_death)
        elif (fault := worker.watch.overdue()) is not None:
            self._lose(worker, functools.partial(worker.end_stuck, fault))

    def _fetch(self, worker: WorkerProcess) -> bytes:
        """Gets, through the pipe, a reply that was too long for the mailbox."""
        replies: list[bytes] = []
        if not worker.pending:  # else this is the same fetch, taken up after an interrupt
            self.post(worker, command(Commands.fetch), WHOLE_STEP)
        self.wait([worker], lambda _worker, _tag, reply: replies.append(reply))
        return b"".join(replies)

    def _spin(self) -> Events:
        start = now = clock()
        deadline = self._spin_policy.deadline(start) if self._spins else 0
        while now < deadline:
            os.sched_yield()
            now = clock()
            if events := self._poller.poll(0):
                if now - start > LATE:
                    self._note_delay()
                return events
        return []

    def _note_delay(self) -> None:
        # Only the last reply counts, as the caller may have shared a core with its worker.
        self._spin_policy.note_delay(max(worker.words[ANSWERED_AT] for worker in self.workers))

    def _sleep_until_nudged(
        self, late: list[WorkerProcess], deliver: Deliver[WorkerProcess]
    ) -> None:
        """Sleeps until one of these workers answers in its mailbox, or the next check is due."""
        self._require_open()
        for worker in late:
            worker.words[CALLER_ASLEEP] = 1
        # A worker that answers just now may miss the flag. This gives its answer time to show.
        self._poller.poll(0)
        if all(worker.busy() for worker in late):
            self._handle(self._sleep(), deliver)
        for worker in late:
            worker.words[CALLER_ASLEEP] = 0


def _free(
    workers: list[WorkerProcess], fds: list[int], timeout: float | None, at_end: Callable[[], None]
) -> None:
    try:
        shut_down(list(workers), timeout)
    finally:
        while fds:
            os.close(fds.pop())
        at_end()
