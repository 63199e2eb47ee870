"""The pool of workers on a Ray cluster, each of which it reaches through an actor."""

from __future__ import annotations

import atexit
import functools
import select
import warnings
import weakref

from ray.exceptions import RayError

from envloom._backends.pool import Deliver, Pool, Tag
from envloom._backends.process.commands import PICKLED
from envloom._backends.protocol import Loss
from envloom._backends.ray import links, messages
from envloom._backends.ray.actors import Actors, RayWorker
from envloom._backends.ray.messages import RowCopier
from envloom._util.errors import EnvError, summary

_CHECK_EVERY = 0.25  # seconds
_NO_COMMAND = messages.pack((None, None, None))  # asks only for the replies that have come
_LINK_ERRORS = (OSError, EOFError, RayError)

_to_close: weakref.WeakSet[RayPool] = weakref.WeakSet()


class RayPool(Pool[RayWorker]):
    """The actions travel with a command, and the rows with its reply.

    An actor answers each request soon, with the replies that its worker has given, maybe none. So
    while a worker owes a reply, at least one request is kept on its way. That is also how a lost
    node is told from a slow env. The envs' calls are timed by the actor, and not here.

    Attributes:
        copier: Copies rows out of the caller's table and into it, once there is one.
    """

    copier: RowCopier | None = None
    _unread: list[int]  # links that may hold answers, or have failed, though a poll shows nothing

    def __init__(self, actors: Actors) -> None:
        self._actors = actors
        # The garbage collector may run inside Ray's own code, where it must not wait for Ray.
        free = functools.partial(actors.close, wait=False)
        super().__init__(list(actors.workers), _CHECK_EVERY, free)
        self._finalizer.atexit = False
        _to_close.add(self)
        atexit.unregister(_close_all)
        atexit.register(_close_all)  # as the latest handler, it runs before Ray is shut down

    def take_replies(self, deliver: Deliver[RayWorker], wait: bool = True) -> None:
        self._require_open()
        events, self._unread = [(fd, select.POLLIN) for fd in self._unread], []
        self._handle(events or (self._sleep() if wait else self._poller.poll(0)), deliver)

    def settle(self) -> None:
        self.require_owner()
        try:
            self._actors.settle()
        finally:
            self._listen()

    def close(self) -> None:
        if self._finalizer.detach():
            super().close()
            self.copier = None
            self._actors.close()

    def _start(self, workers: list[RayWorker]) -> None:
        self._actors.start(workers)

    def _send(self, worker: RayWorker, command: bytes, tag: Tag | None) -> None:
        layout, actions = None, []
        if self.copier is not None:
            if not worker.has_layout:
                layout, worker.has_layout = self.copier.layout, True
            if tag is not None:
                actions = self.copier.actions(worker.index(tag.own))
        self._request(worker, messages.pack((command, tag and tuple(tag), layout), actions))

    def _on_ready(self, worker: RayWorker, fd: int, deliver: Deliver[RayWorker]) -> None:
        link = worker.link
        assert link is not None
        try:
            if worker.send_error is not None:
                raise worker.send_error
            link.fill()
            worker.silence = 0.0
            while not worker.ended and (answer := link.take()) is not None:
                worker.requests -= 1
                self._on_answer(worker, answer, deliver)
        except _LINK_ERRORS as error:
            self._lose_actor(worker, summary(error).splitlines()[0])
        if worker.pending and not worker.requests:
            self._request(worker, _NO_COMMAND)

    def _check(self, worker: RayWorker) -> None:
        # It counts checks and reads no clock, since the caller may have been away or suspended.
        if worker.requests:
            worker.silence += _CHECK_EVERY
            if worker.silence > links.SILENCE:
                self._lose_actor(worker, f"it has not answered for {links.SILENCE:g} s")

    def _listen(self) -> None:
        super()._listen()
        self._unread = [fd for fd, worker in self._by_fd.items() if worker.requests]

    def _request(self, worker: RayWorker, request: bytes) -> None:
        assert worker.link is not None
        worker.requests += 1
        try:
            if worker.send_error is None and not worker.link.send(request):
                return
        except _LINK_ERRORS as error:
            worker.send_error = error
        self._unread.append(worker.link.fd)

    def _on_answer(
        self, worker: RayWorker, answer: bytes | memoryview, deliver: Deliver[RayWorker]
    ) -> None:
        (replies, loss, notes), rows = messages.unpack(answer)
        for reply in replies:
            tag = worker.pending.popleft()
            if tag is not None and not reply.startswith(PICKLED):  # an error brings no rows
                assert self.copier is not None
                rows = self.copier.put_results(worker.index(tag.own), rows)
            deliver(worker, tag, reply)
        for note in notes:
            warnings.warn(note, RuntimeWarning, stacklevel=2)
        if loss is not None:
            self._lose(worker, lambda: loss)

    def _lose_actor(self, worker: RayWorker, why: str) -> None:
        """No env is blamed, since it could end an actor only by running the node out of memory."""
        cause = (
            f"lost its worker: the Ray actor of {worker.envs}, on {worker.host}, is gone ({why})"
        )
        loss = Loss(EnvError(worker.ids.start, cause), outside=True, in_call=False)
        self._actors.kill(worker)
        self._lose(worker, lambda: loss)


def _close_all() -> None:
    for pool in list(_to_close):
        pool.close()
