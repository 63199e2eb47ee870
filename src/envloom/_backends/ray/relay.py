"""The Ray actor. It runs one worker process on its node, and relays commands and rows.

The envs are not in the actor itself. So when one crashes or hangs, the actor is still there to name
it, to kill its worker and to start another. And no env can hold up Ray's own threads.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import socket
import sys
import time
import warnings
from typing import NamedTuple

import ray

from envloom._backends.pool import Tag
from envloom._backends.process.commands import PICKLED
from envloom._backends.process.handle import WorkerProcess
from envloom._backends.process.launch import Fresh
from envloom._backends.process.pool import ProcessPool
from envloom._backends.process.wire import Inbox
from envloom._backends.protocol import Loss
from envloom._backends.ray import links, messages
from envloom._backends.ray.links import Invitation
from envloom._backends.ray.messages import RowCopier
from envloom._data.layout import Array
from envloom._util.machine import available_memory, usable_cores
from envloom._util.version import __version__

_ANSWER_WITHIN = 0.2  # seconds, so that the caller can tell a slow env from a lost node


class CallerContext(NamedTuple):
    """What a worker on the caller's machine would inherit."""

    path: list[str]
    ahead: int  # how many of those entries come before the installed packages
    folder: str
    environment: dict[str, str] | None  # only for envloom's own Ray, which has a scratch HOME

    @staticmethod
    def of_this_process(with_environment: bool) -> CallerContext:
        path = [os.path.abspath(entry) for entry in sys.path]
        library = os.path.dirname(os.__file__)
        ahead = path.index(library) if library in path else 0
        return CallerContext(path, ahead, os.getcwd(), {**os.environ} if with_environment else None)


class Status(NamedTuple):
    """What an actor tells the caller about itself and its node."""

    pid: int | None  # of the worker, if there is one
    invitation: Invitation | None
    host: str
    memory: int
    version: str


class Relay:
    """Its public methods are called through Ray, one at a time."""

    def __init__(self, ids: range, timeout: float | None, caller: CallerContext) -> None:
        _adopt(caller)
        launcher = Fresh(lambda ids: None, usable_cores())  # the payload comes from the caller
        # The actor does not spin, since it has reserved one core and the worker needs that.
        self._pool = ProcessPool([ids], timeout, launcher, spin=False)
        [self._worker] = self._pool.workers
        self._pool.on_loss = self._on_loss
        self._copier: RowCopier | None = None
        self._listener: socket.socket | None = None
        self._invitation: Invitation | None = None
        # For the next answer:
        self._replies: list[bytes] = []
        self._rows: list[Array] = []
        self._loss: Loss | None = None
        self._warnings: list[str] = []
        warnings.filterwarnings("always", category=RuntimeWarning, module="envloom")
        warnings.showwarning = lambda message, *_, **__: self._warnings.append(str(message))

    def open(self, new_worker: bool, direct: bool) -> Status:
        """Drops all that is under way, and makes ready for a new link."""
        if new_worker:
            self._worker.end()
            self._pool.start_missing()
        else:
            self._pool.settle()
        self._replies, self._rows, self._loss = [], [], None
        self._stop_listening()
        if direct:
            with contextlib.suppress(OSError):
                self._listen()
        pid = None if self._worker.ended else self._worker.pid
        node = socket.gethostname(), available_memory(), __version__
        return Status(pid, self._invitation, *node)

    def serve(self) -> None:
        """Answers over a direct link, until the caller closes it."""
        assert self._listener is not None
        assert self._invitation is not None
        with (
            contextlib.suppress(OSError, EOFError),
            links.accept(self._listener, self._invitation) as connection,
        ):
            self._stop_listening()
            inbox = Inbox(connection.fileno())
            while True:
                while (request := inbox.take()) is None:
                    inbox.fill()
                connection.sendall(self.exchange(request))

    def exchange(self, request: bytes | memoryview) -> bytes:
        """Posts the command, if there is one, and answers with any replies that come soon."""
        self._stop_listening()
        (command, tag_fields, layout), actions = messages.unpack(request)
        pool, worker, tag = self._pool, self._worker, tag_fields and Tag(*tag_fields)
        if layout is not None and self._copier is None:
            self._copier = RowCopier(layout, pool.table_memory(layout.size))
        if tag is not None:
            assert self._copier is not None
            self._copier.put_actions(worker.index(tag.own), actions)
        if command is not None:
            pool.post(worker, command, tag)
        deadline = time.monotonic() + _ANSWER_WITHIN
        while worker.pending and not self._replies and time.monotonic() < deadline:
            pool.take_replies(self._deliver)
        answer = messages.pack((self._replies, self._loss, self._warnings), self._rows)
        self._replies, self._rows, self._loss, self._warnings = [], [], None, []
        return answer

    def close(self) -> list[str]:
        """Closes the envs, and returns the warnings that this gave."""
        self._stop_listening()
        self._pool.close()
        return self._warnings

    def _deliver(self, worker: WorkerProcess, tag: Tag | None, reply: bytes) -> None:
        self._replies.append(reply)
        if tag is not None and not reply.startswith(PICKLED):  # an error brings no rows
            assert self._copier is not None
            self._rows += self._copier.results(worker.index(tag.own))

    def _on_loss(self, worker: WorkerProcess, loss: Loss | None, tags: list[Tag | None]) -> None:
        self._loss = self._loss or loss

    def _listen(self) -> None:
        host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host, 0), family=family)
        keys = secrets.token_bytes(links.KEY_BYTES), secrets.token_bytes(links.KEY_BYTES)
        self._invitation = Invitation(host, self._listener.getsockname()[1], *keys)

    def _stop_listening(self) -> None:
        if self._listener is not None:
            self._listener.close()
            self._listener = self._invitation = None


def _adopt(caller: CallerContext) -> None:
    """Takes on the caller's context, for the worker to inherit. A ``runtime_env`` overrides it."""
    sent = ray.get_runtime_context().runtime_env
    ahead = [] if sent.get("working_dir") or sent.get("py_modules") else caller.path[: caller.ahead]
    sys.path[:] = filter(os.path.exists, dict.fromkeys([*ahead, *sys.path, *caller.path]))
    if not sent.get("working_dir"):
        with contextlib.suppress(OSError):
            os.chdir(caller.folder)
    if caller.environment is not None:
        given = sent.get("env_vars", {})
        gpus = {"CUDA_VISIBLE_DEVICES"} if ray.get_gpu_ids() else set()
        kept = {name: os.environ[name] for name in {*given, *gpus} & os.environ.keys()}
        os.environ.update(caller.environment | kept)
