"""The actor: it runs one worker process on its node, and passes commands and rows to and fro.

The envs are not in the actor itself. So when one crashes or hangs, something that can read its mark
is still there to name it, to kill it and to start another; and no env holds up Ray's own threads.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import secrets
import socket
import sys
import time
import warnings
from typing import Any, NamedTuple

import ray

from envloom._backends.process.handle import Worker
from envloom._backends.process.launch import Fresh
from envloom._backends.process.pool import Pool
from envloom._backends.protocol import Loss
from envloom._backends.ray import cargo, links
from envloom._backends.ray.cargo import Columns, Where
from envloom._backends.ray.links import Invitation
from envloom._util.machine import available_memory, usable_cores
from envloom._util.version import __version__

_ANSWER_WITHIN = 0.2  # seconds, so that the caller can tell a slow env from a lost node


class Surroundings(NamedTuple):
    """What a worker on the caller's machine would inherit."""

    path: list[str]
    ahead: int  # how many of those entries override what is installed
    folder: str
    environment: dict[str, str] | None  # for envloom's own Ray, which has another home


class Status(NamedTuple):
    pid: int | None  # of the worker, if there is one
    invitation: Invitation | None
    host: str
    memory: int
    version: str


class Relay:
    def __init__(self, ids: range, timeout: float | None, surroundings: Surroundings) -> None:
        _adopt(surroundings)
        # The caller sends the payload. The actor has reserved one core, and the worker needs it.
        self._pool = Pool([ids], timeout, Fresh(lambda ids: None, usable_cores()), spin=False)
        self._pool.on_loss = self._on_loss
        self._columns: Columns | None = None
        self._listener: socket.socket | None = None
        self._invitation: Invitation | None = None
        # For the next answer:
        self._replies: list[bytes] = []
        self._rows: list[Any] = []
        self._loss: Loss | None = None
        self._warnings: list[str] = []
        warnings.filterwarnings("always", category=RuntimeWarning, module="envloom")
        warnings.showwarning = lambda message, *_, **__: self._warnings.append(str(message))

    def open(self, new_worker: bool, direct: bool) -> Status:
        """Drops all that is under way, and makes ready for a new link."""
        if new_worker:
            for worker in self._pool.workers:
                worker.end()
            self._pool.start_missing()
        else:
            self._pool.settle()
        self._replies, self._rows, self._loss = [], [], None
        self._stop_listening()
        if direct:
            with contextlib.suppress(OSError):
                self._listen()
        pid = next((worker.pid for worker in self._pool.workers if not worker.ended), None)
        node = socket.gethostname(), available_memory(), __version__
        return Status(pid, self._invitation, *node)

    def serve(self) -> None:
        """Answers over a direct link, until the caller closes it."""
        assert self._listener is not None
        assert self._invitation is not None
        with contextlib.suppress(OSError):
            stream = links.accept(self._listener, self._invitation)
            with stream.socket:
                self._stop_listening()
                while True:
                    while (request := stream.take()) is None:
                        stream.fill()
                    stream.socket.sendall(self.exchange(request))

    def exchange(self, request: bytes | memoryview) -> bytes:
        """Posts the command, if there is one, and answers with any replies that come soon."""
        self._stop_listening()
        (command, where, outline), actions = cargo.unpack(request)
        pool, [worker] = self._pool, self._pool.workers
        if outline is not None and self._columns is None:
            self._columns = Columns(outline, pool.share(outline.size))
        if where is not None:
            assert self._columns is not None
            self._columns.put_actions(where, actions)
        if command is not None:
            pool.post(worker, command, where)
        deadline = time.monotonic() + _ANSWER_WITHIN
        while worker.pending and not self._replies and time.monotonic() < deadline:
            pool.take_replies(self._deliver)
        answer = cargo.pack((self._replies, self._loss, self._warnings), self._rows)
        self._replies, self._rows, self._loss, self._warnings = [], [], None, []
        return answer

    def close(self) -> list[str]:
        """Closes the envs, and returns the warnings that this gave."""
        self._stop_listening()
        self._pool.close()
        return self._warnings

    def _deliver(self, worker: Worker, where: Where | None, reply: bytes) -> None:
        self._replies.append(reply)
        if where is not None and not reply.startswith(pickle.PROTO):  # as an error does
            assert self._columns is not None
            self._rows += self._columns.results(where)

    def _on_loss(self, worker: Worker, loss: Loss | None, owed: list[Any]) -> None:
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


def _adopt(caller: Surroundings) -> None:
    """The worker inherits these. What a ``runtime_env`` provides comes first."""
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
