"""The workers of a batch: posting commands to them, and waiting for replies without hanging."""

from __future__ import annotations

import functools
import mmap
import os
import pickle
import select
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from envloom._backends.process import mailbox, wire
from envloom._backends.process.handle import Worker, shut_down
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
from envloom._backends.process.pace import LATE, Pace, clock
from envloom._backends.process.placement import homes
from envloom._backends.protocol import Loss
from envloom._util import interrupts
from envloom._util.errors import EnvError, UsageError

_LOOK_EVERY = 0.05  # seconds between looks at the workers that owe a reply
_SUSPENDED = 2.0  # a sleep that overran by this much means that the whole job was stopped
_ABANDONED_SECONDS = 5.0  # how long a call whose result nobody wants may go on, with no timeout
_PICKLE = pickle.PROTO[0]  # how an error begins, and no parcel does

# Takes a reply: the worker, what was posted with the command, and the payload.
Deliver: TypeAlias = Callable[[Worker, Any, bytes], None]

# Takes the news of a lost worker, if it is news, and what was posted with each unanswered command.
OnLoss: TypeAlias = Callable[[Worker, Loss | None, list[Any]], None]

WHOLE_STEP = object()  # stands for what would be posted with a step by mailbox

_pools: weakref.WeakSet[Pool] = weakref.WeakSet()


class Pool:
    """Owns every process, descriptor and mapping, and frees them even if it is never closed.

    A worker answers its commands in order, with one reply each.

    Args:
        at_end: Called once the last worker has ended.
        spin: Whether to wait awake at first. Not where this process has no core to spare.

    Attributes:
        on_loss: If set, a dead or overdue worker is ended and reported to this, and raises nothing.
    """

    def __init__(
        self,
        shards: Sequence[range],
        timeout: float | None,
        launcher: Launcher,
        at_end: Callable[[], None] = lambda: None,
        spin: bool = True,
    ) -> None:
        self._shards, self._timeout, self._launcher, self._spins = shards, timeout, launcher, spin
        self.workers: list[Worker] = []
        self.forked = False
        self.on_loss: OnLoss | None = None
        self._fds: list[int] = []
        self._finalizer = weakref.finalize(self, _free, self.workers, self._fds, timeout, at_end)
        self._fds.append(wire.anonymous_file(len(shards) * mailbox.SIZE))
        self._fds.append(wire.anonymous_file(0))  # the table's; its size comes with the spaces
        memory = memoryview(mmap.mmap(self._fds[0], 0))
        self.mailboxes = [Mailbox(memory, index) for index in range(len(shards))]
        self._interval = min(_LOOK_EVERY, timeout / 4) if timeout else _LOOK_EVERY
        self._next_look = 0.0
        self._pace = Pace()
        self._listen()
        _pools.add(self)

    def start_missing(self) -> list[Worker]:
        """Starts a worker for each shard that has none, and returns the new ones."""
        started = []
        cores = homes(len(self._shards))
        for index, ids in enumerate(self._shards):
            if index < len(self.workers) and not self.workers[index].ended:
                continue
            box = self.mailboxes[index]
            shared = self._fds[0], self._fds[1]
            started.append(
                Worker(index, ids, box, shared, self._timeout, self._launcher, cores[index])
            )
            self.workers[index : index + 1] = started[-1:]
        self._listen()
        return started

    def share(self, size: int) -> mmap.mmap:
        os.ftruncate(self._fds[1], size)
        return mmap.mmap(self._fds[1], size)

    def post(self, worker: Worker, message: bytes, about: Any) -> None:
        """Sends a framed command. ``about`` comes back with its reply."""
        if worker.ended and self.on_loss is not None:
            self.on_loss(worker, None, [about])
            return
        if worker.write(message):
            self._poller.register(worker.commands, select.POLLOUT)
            self._writers[worker.commands] = worker
        worker.pending.append(about)

    def ask_all(self) -> None:
        """Starts a step of every env by mailbox. No worker may owe a reply."""
        now = clock()
        for worker in self.workers:
            words = worker.words
            words[ASKED_AT] = now
            words[ASKED] += 1
            if words[WORKER_ASLEEP]:
                worker.write(wire.NUDGE)

    def collect_all(self, deliver: Deliver) -> list[bytes]:
        """Waits for that step, and returns its parcels, unread. An error goes to ``deliver``."""
        parcels = []
        waiting = self.workers
        start = now = clock()
        deadline = self._pace.deadline(start)
        while True:
            if spinning := now < deadline:
                os.sched_yield()
            else:
                self._doze(waiting, deliver)
            late = []
            for worker in waiting:
                words = worker.words
                if words[ANSWERED] != words[ASKED]:
                    late.append(worker)
                elif length := words[LENGTH]:
                    long = length == TOO_LONG
                    reply = self._fetch(worker) if long else worker.reply[:length].tobytes()
                    if not reply:  # it was lost while it was being fetched
                        continue
                    if reply[0] == _PICKLE:
                        deliver(worker, WHOLE_STEP, reply)
                    parcels.append(reply)
            now = clock()
            if not late:
                if spinning and now - start > LATE:
                    self._noticed()
                return parcels
            waiting = late

    def wait(self, workers: Iterable[Worker], deliver: Deliver) -> None:
        """Until these workers have answered every command."""
        for worker in workers:
            while worker.pending:
                self.take_replies(deliver)

    def take_replies(self, deliver: Deliver, wait: bool = True) -> None:
        """Delivers some replies, maybe none. Raises ``EnvError`` for a dead or overdue worker."""
        self._require_open()
        self._handle((self._spin() or self._sleep()) if wait else self._poller.poll(0), deliver)

    def settle(self) -> None:
        """Drops all that is under way. Afterwards each worker is idle, or has been ended."""
        self.require_owner()
        for worker in self.workers:
            if worker.torn or not worker.alive():
                worker.end()
        self._listen()
        for worker in self._readers.values():
            token = os.urandom(16)
            worker.pending.clear()
            worker.words[CALLER_ASLEEP] = 0
            worker.inbox.skip_to(token)
            worker.watch.restart()
            self.post(worker, command("echo", token), None)
        while busy := [worker for worker in self.workers if worker.pending]:
            try:
                self.take_replies(lambda *reply: None)
            except EnvError:  # the caller has been told of one fault, and asks to go on
                self._listen()
            for worker in busy:
                if self._timeout is None and worker.watch.look()[2] > _ABANDONED_SECONDS:
                    worker.end()
                    self._listen()

    def require_owner(self) -> None:
        if self.forked:
            raise UsageError("this batch belongs to the process that made it, not to a fork of it")

    def close(self) -> None:
        self._finalizer()
        self.workers.clear()
        self._listen()
        self.mailboxes = []

    def _require_open(self) -> None:
        """A signal handler may close the batch in the middle of a wait."""
        if not self._finalizer.alive:
            raise UsageError("the envs have been closed")

    def _listen(self) -> None:
        self._poller = select.poll()
        live = [worker for worker in self.workers if not worker.ended]
        self._readers = {worker.inbox.fd: worker for worker in live}
        self._writers = {worker.commands: worker for worker in live if worker.outbox}
        for fd in self._readers:
            self._poller.register(fd, select.POLLIN)
        for fd in self._writers:
            self._poller.register(fd, select.POLLOUT)

    def _handle(self, events: list[tuple[int, int]], deliver: Deliver) -> None:
        for fd, _ in events:
            worker = self._readers.get(fd)
            if worker is None and fd not in self._writers:  # lost at an earlier event
                continue
            # It may have been waiting on a full pipe while the caller was away: that is no hang.
            (worker or self._writers[fd]).watch.restart_if_idle()
            if worker is None:
                if not self._writers[fd].write(b""):
                    self._poller.unregister(fd)
                    del self._writers[fd]
                continue
            try:
                messages = worker.inbox.read()
            except EOFError:
                self._lose(worker, worker.death)
                continue
            for message in messages:
                deliver(worker, worker.pending.popleft(), message)
        if time.monotonic() > self._next_look:
            self._look()

    def _fetch(self, worker: Worker) -> bytes:
        replies: list[bytes] = []
        if not worker.pending:  # else this is the same fetch, taken up after an interrupt
            self.post(worker, command("fetch"), WHOLE_STEP)
        self.wait([worker], lambda _worker, _about, reply: replies.append(reply))
        return b"".join(replies)

    def _doze(self, late: list[Worker], deliver: Deliver) -> None:
        """Sleeps until one of these workers has answered in its mailbox, or for one interval."""
        self._require_open()
        for worker in late:
            worker.words[CALLER_ASLEEP] = 1
        self._poller.poll(0)  # time for an answer to land that was stored just as the flag was
        if all(worker.busy() for worker in late):
            self._handle(self._sleep(), deliver)
        for worker in late:
            worker.words[CALLER_ASLEEP] = 0

    def _spin(self) -> list[tuple[int, int]]:
        start = now = clock()
        deadline = self._pace.deadline(start) if self._spins else 0
        while now < deadline:
            os.sched_yield()
            now = clock()
            if events := self._poller.poll(0):
                if now - start > LATE:
                    self._noticed()
                return events
        return []

    def _noticed(self) -> None:
        # The last reply, since the caller may rightly have waited behind the worker that gave it.
        self._pace.noticed(max(worker.words[ANSWERED_AT] for worker in self.workers))

    def _sleep(self) -> list[tuple[int, int]]:
        interrupts.check()
        start = time.monotonic()
        events = self._poller.poll(self._interval * 1000)
        if time.monotonic() - start > _SUSPENDED:
            for worker in self.workers:
                worker.watch.restart()
        return events

    def _look(self) -> None:
        self._next_look = time.monotonic() + self._interval
        for worker in self.workers:
            if not worker.busy():
                worker.watch.restart()
                continue
            if not worker.alive():  # a child of the env may be holding the pipe open
                self._lose(worker, worker.death)
            elif (late := worker.watch.overdue()) is not None:
                self._lose(worker, functools.partial(worker.end_overdue, late))

    def _lose(self, worker: Worker, end: Callable[[], Loss]) -> None:
        owed, words = list(worker.pending), worker.words
        loss = end()
        if self.on_loss is None:
            raise loss.error from None
        if words[ASKED] != words[ANSWERED]:
            words[LENGTH], words[ANSWERED] = 0, words[ASKED]
            owed.append(WHOLE_STEP)
        self._listen()
        self.on_loss(worker, loss, owed)

    def disown(self) -> None:
        self.forked = True
        self._finalizer.detach()
        for worker in self.workers:
            worker.release()


def command(name: str, *arguments: Any) -> bytes:
    """A framed call of a method of the worker's host."""
    return wire.frame(pickle.dumps((name, *arguments)))


def _free(
    workers: Iterable[Worker], fds: list[int], timeout: float | None, at_end: Callable[[], None]
) -> None:
    try:
        shut_down(list(workers), timeout)
    finally:
        while fds:
            os.close(fds.pop())
        at_end()


def _after_fork() -> None:
    for pool in _pools:
        pool.disown()


os.register_at_fork(after_in_child=_after_fork)
