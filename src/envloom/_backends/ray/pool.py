"""Posts commands to workers under actors, and waits for their replies without hanging."""

from __future__ import annotations

import atexit
import os
import pickle
import select
import time
import warnings
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from ray.exceptions import RayError

from envloom._backends.protocol import Loss
from envloom._backends.ray import cargo, links
from envloom._backends.ray.actors import Actors, Remote
from envloom._backends.ray.cargo import Columns, Where
from envloom._backends.sharded import About
from envloom._util import interrupts
from envloom._util.errors import EnvError, UsageError, summary

_LOOK_EVERY = 0.25  # seconds
_ANY_NEWS = cargo.pack((None, None, None))

_Deliver: TypeAlias = Callable[[Remote, Any, bytes], None]

_pools: weakref.WeakSet[RayPool] = weakref.WeakSet()


class RayPool:
    """As ``process.pool.Pool``, but the actions go with a command, and the rows with its reply.

    An actor answers each message soon, with the replies that it has, maybe none. So while a worker
    owes a reply, one message at least is kept on its way.

    Attributes:
        columns: Those of the caller's table, once there is one.
    """

    columns: Columns | None = None
    _unread: list[Remote]  # may have answers, or a broken link, that a poll would not show

    def __init__(self, actors: Actors) -> None:
        self._actors, self.workers = actors, list(actors.remotes)
        self.on_loss: Callable[[Remote, Loss | None, list[Any]], None] | None = None
        self._owner = os.getpid()
        self._broken: dict[Remote, Exception] = {}  # links that failed in a write
        self._looked = time.monotonic()
        # The collector may run inside Ray's own code, where it must not wait for Ray.
        self._finalizer = weakref.finalize(self, actors.close, False)
        self._finalizer.atexit = False
        _pools.add(self)
        atexit.unregister(_close_all)
        atexit.register(_close_all)  # last, so that it runs before Ray is shut down
        self._listen()

    def start_missing(self) -> list[Remote]:
        missing = [worker for worker in self.workers if worker.link is None]
        try:
            self._actors.start(missing)
        except BaseException:
            for worker in missing:
                worker.end()
            raise
        finally:
            self._listen()
        return missing

    def post(self, worker: Remote, message: bytes, about: About | None) -> None:
        self._require_open()
        if worker.link is None:
            assert self.on_loss is not None
            self.on_loss(worker, None, [about])
            return
        outline = where = None
        actions = []
        if self.columns is not None:
            if not worker.has_outline:
                outline, worker.has_outline = self.columns.outline, True
            if about is not None:
                actions = self.columns.actions(where := _where(worker, about))
        worker.pending.append(about)
        self._send(worker, cargo.pack((message, where, outline), actions))

    def wait(self, workers: Iterable[Remote], deliver: _Deliver) -> None:
        for worker in workers:
            while worker.pending:
                self.take_replies(deliver)

    def take_replies(self, deliver: _Deliver, wait: bool = True) -> None:
        self._require_open()
        if self._unread:
            ready, self._unread = self._unread, []
        else:
            if wait:
                interrupts.check()
            events = self._poller.poll(_LOOK_EVERY * 1000 if wait else 0)
            self._require_open()
            ready = [self._readers[fd] for fd, _ in events]
        for worker in ready:
            self._read(worker, deliver)
        if wait and time.monotonic() - self._looked >= _LOOK_EVERY:
            self._look()

    def settle(self) -> None:
        self.require_owner()
        try:
            self._actors.settle()
        finally:
            self._broken.clear()
            self._listen()

    def require_owner(self) -> None:
        if os.getpid() != self._owner:
            raise UsageError("this batch belongs to the process that made it, not to a fork of it")

    def close(self) -> None:
        if self._finalizer.detach():
            self.workers, self.columns = [], None
            self._actors.close()

    def _require_open(self) -> None:
        """A signal handler may close the batch in the middle of a wait."""
        if not self.workers:
            raise UsageError("the envs have been closed")

    def _listen(self) -> None:
        self._poller = select.poll()
        self._readers = {worker.link.fd: worker for worker in self.workers if worker.link}
        for fd in self._readers:
            self._poller.register(fd, select.POLLIN)
        self._unread = [worker for worker in self._readers.values() if worker.asked]

    def _send(self, worker: Remote, message: bytes) -> None:
        """Raises nothing: a broken link is for the next wait to report."""
        assert worker.link is not None
        worker.asked += 1
        try:
            if worker not in self._broken and not worker.link.send(message):
                return
        except (OSError, RayError) as error:
            self._broken[worker] = error
        self._unread.append(worker)

    def _read(self, worker: Remote, deliver: _Deliver) -> None:
        link, filled = worker.link, False
        while link is not None and link is worker.link:
            try:
                if not filled:
                    if worker in self._broken:
                        raise self._broken.pop(worker)
                    link.fill()
                    filled, worker.silence = True, 0.0
                answer = link.take()
            except (OSError, RayError) as error:
                self._lose_actor(worker, summary(error).splitlines()[0])
                return
            if answer is None:
                if worker.pending and not worker.asked:
                    self._send(worker, _ANY_NEWS)
                return
            worker.asked -= 1
            self._take(worker, answer, deliver)

    def _take(self, worker: Remote, answer: bytes | memoryview, deliver: _Deliver) -> None:
        (replies, loss, notes), rows = cargo.unpack(answer)
        for reply in replies:
            about = worker.pending.popleft()
            if about is not None and not reply.startswith(pickle.PROTO):  # as an error does
                assert self.columns is not None
                rows = self.columns.put_results(_where(worker, about), rows)
            deliver(worker, about, reply)
        for note in notes:
            warnings.warn(note, RuntimeWarning, stacklevel=2)
        if loss is not None:
            self._lose(worker, loss)

    def _look(self) -> None:
        """Counts looks and not seconds, as the caller may have been away or stopped meanwhile."""
        self._looked = time.monotonic()
        for worker in self.workers:
            if worker.asked:
                worker.silence += _LOOK_EVERY
                if worker.silence > links.SILENCE:
                    self._lose_actor(worker, f"it has not answered for {links.SILENCE:g} s")

    def _lose_actor(self, worker: Remote, why: str) -> None:
        """No env can have done this but by running the node out of memory."""
        envs = f"envs {worker.ids.start} to {worker.ids.stop - 1}"
        cause = f"lost its worker: the Ray actor of {envs}, on {worker.host}, is gone ({why})"
        self._actors.kill(worker)
        self._lose(worker, Loss(EnvError(worker.ids.start, cause), outside=True, in_call=False))

    def _lose(self, worker: Remote, loss: Loss) -> None:
        owed = list(worker.pending)
        worker.end()
        self._broken.pop(worker, None)
        self._listen()
        if self.on_loss is None:
            raise loss.error from None
        self.on_loss(worker, loss, owed)


def _where(worker: Remote, about: About) -> Where:
    return worker.span if about.own is None else about.own


def _close_all() -> None:
    for pool in list(_pools):
        pool.close()
