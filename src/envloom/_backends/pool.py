"""What a pool of workers does, whether they are on this machine or on a Ray cluster.

A pool sends commands to its workers, waits for their replies without ever hanging, and deals with
a worker that is lost. ``process/pool.py`` and ``ray/pool.py`` add how the bytes travel.
"""

from __future__ import annotations

import abc
import os
import select
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from envloom._backends.protocol import Loss
from envloom._util import interrupts
from envloom._util.errors import UsageError


class Tag(NamedTuple):
    """Says which rows a step or a reset writes. The tag of any other command is ``None``.

    Attributes:
        own: The ids of the envs, or ``None`` for all of the worker's.
        for_recv: The step was started by ``send``, so its rows wait for ``recv``.
    """

    own: list[int] | None
    for_recv: bool = False


class Handle(abc.ABC):
    """The caller's handle on the worker of one shard. A replacement takes over the same handle.

    Attributes:
        ended: The shard has no worker just now.
        pending: The tag of each command that the worker has yet to answer, oldest first.
        result: The value of the latest reply that had one.
    """

    def __init__(self, ids: range) -> None:
        self.ids, self.span = ids, slice(ids.start, ids.stop)
        self.pid, self.ended = 0, True
        self.pending: deque[Tag | None] = deque()
        self.result: Any = None

    @property
    def envs(self) -> str:
        """The shard, in the words of an error message."""
        return f"envs {self.ids.start} to {self.ids.stop - 1}"

    def index(self, own: list[int] | None) -> slice | list[int]:
        """Selects these envs, or with ``None`` the whole shard, in a column of the table."""
        return self.span if own is None else own

    @abc.abstractmethod
    def polled(self) -> dict[int, int]:
        """The descriptors to wait on for a live worker, each with its ``select.POLL*`` event."""

    @abc.abstractmethod
    def end(self) -> object:
        """Gives the worker up: sets ``ended``, and clears ``pending``."""

    def cancel_step(self) -> list[Tag]:
        """After ``end``: drops any step that was started without a command, and returns its tag."""
        return []


Worker = TypeVar("Worker", bound=Handle)
Events: TypeAlias = list[tuple[int, int]]  # as ``select.poll`` returns them
Deliver: TypeAlias = Callable[[Worker, Tag | None, bytes], None]  # takes a worker's reply

_pools: weakref.WeakSet[Pool[Any]] = weakref.WeakSet()


class Pool(abc.ABC, Generic[Worker]):
    """One worker for each shard. Each answers its commands in order, with one reply to each.

    Args:
        check_every: Seconds between checks that no worker is dead or stuck.
        free: Ends the workers. It runs even if the pool is never closed, so it must not refer to
            the pool.

    Attributes:
        on_loss: If ``None``, a lost worker raises ``EnvError``. Otherwise this is called with the
            worker, the cause (``None`` if it has been given before), and the tags of the commands
            that will get no reply.
        forked: This process is a fork of the one that made the pool.
    """

    def __init__(self, workers: list[Worker], check_every: float, free: Callable[[], None]) -> None:
        self.workers, self.forked = workers, False
        self.on_loss: Callable[[Worker, Loss | None, list[Tag | None]], None] | None = None
        self._check_every, self._next_check = check_every, 0.0
        self._finalizer = weakref.finalize(self, free)
        self._listen()
        _pools.add(self)

    def start_missing(self, prepare: Callable[[list[Worker]], None] | None = None) -> list[Worker]:
        """Starts a worker for each shard that has none, and returns the new workers.

        If that or ``prepare`` fails, they are all ended, so that none is left half ready.
        """
        missing = [worker for worker in self.workers if worker.ended]
        try:
            self._start(missing)
            self._listen()
            if missing and prepare is not None:
                prepare(missing)
        except BaseException:
            for worker in missing:
                worker.end()
            self._listen()
            raise
        return missing

    def post(self, worker: Worker, command: bytes, tag: Tag | None = None) -> None:
        """Sends a command, and does not wait. The tag is delivered with the reply."""
        if worker.ended:
            self._require_open()
            assert self.on_loss is not None
            self.on_loss(worker, None, [tag])
        else:
            self._send(worker, command, tag)
            worker.pending.append(tag)

    def wait(self, workers: Iterable[Worker], deliver: Deliver[Worker]) -> None:
        """Delivers replies until these workers have answered every command."""
        for worker in workers:
            while worker.pending:
                self.take_replies(deliver)

    @abc.abstractmethod
    def take_replies(self, deliver: Deliver[Worker], wait: bool = True) -> None:
        """Delivers the replies that have come, maybe none. It waits ``check_every`` at most."""

    @abc.abstractmethod
    def settle(self) -> None:
        """Drops all that is under way. Afterwards each worker is idle, or has been ended."""

    def require_owner(self) -> None:
        if self.forked:
            raise UsageError("this batch belongs to the process that made it, not to a fork of it")

    def disown(self) -> None:
        """Runs in each fork of the caller, which must neither use the workers nor end them."""
        self.forked = True
        self._finalizer.detach()

    def close(self) -> None:
        self._finalizer()
        self.workers.clear()
        self._listen()

    @abc.abstractmethod
    def _start(self, workers: list[Worker]) -> None:
        """Gives each of these handles a new worker."""

    @abc.abstractmethod
    def _send(self, worker: Worker, command: bytes, tag: Tag | None) -> None:
        """Raises nothing if the worker has died: the wait for the reply finds that out."""

    @abc.abstractmethod
    def _on_ready(self, worker: Worker, fd: int, deliver: Deliver[Worker]) -> None:
        """Acts on an event of one of the descriptors that ``worker.polled`` gave."""

    @abc.abstractmethod
    def _check(self, worker: Worker) -> None:
        """Calls ``_lose`` if the worker is dead or stuck."""

    def _require_open(self) -> None:
        # A signal handler may close the batch in the middle of a wait.
        if not self._finalizer.alive:
            raise UsageError("the envs have been closed")

    def _listen(self) -> None:
        """Must be called whenever a worker starts or ends, or its ``polled`` changes."""
        self._poller = select.poll()
        self._by_fd: dict[int, Worker] = {}
        for worker in self.workers:
            for fd, event in () if worker.ended else worker.polled().items():
                self._poller.register(fd, event)
                self._by_fd[fd] = worker

    def _sleep(self) -> Events:
        interrupts.check()
        events = self._poller.poll(self._check_every * 1000)
        self._require_open()
        return events

    def _handle(self, events: Events, deliver: Deliver[Worker]) -> None:
        for fd, _ in events:
            if (worker := self._by_fd.get(fd)) is not None:  # else an earlier event has lost it
                self._on_ready(worker, fd, deliver)
        # By the clock, or one worker could be stuck unseen while the others keep answering.
        if time.monotonic() > self._next_check:
            self._next_check = time.monotonic() + self._check_every
            for worker in self.workers:
                self._check(worker)

    def _lose(self, worker: Worker, explain: Callable[[], Loss]) -> None:
        """Ends a worker, and raises or reports the cause that ``explain`` gives."""
        unanswered = list(worker.pending)  # first, since ``explain`` may have to end the worker
        loss = explain()
        worker.end()
        self._listen()
        if self.on_loss is None:
            raise loss.error from None
        self.on_loss(worker, loss, [*unanswered, *worker.cancel_step()])


def _after_fork() -> None:
    for pool in _pools:
        pool.disown()


os.register_at_fork(after_in_child=_after_fork)
