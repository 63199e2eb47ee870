"""The program that a worker process runs: it builds a shard, then obeys commands."""

from __future__ import annotations

import contextlib
import faulthandler
import fcntl
import mmap
import os
import pickle
import select
import signal
import sys
import threading
import time
from typing import Any

import cloudpickle
import gymnasium
import numpy as np

from envloom._backends import watch
from envloom._backends.building import build_envs, close_envs
from envloom._backends.operations import failure
from envloom._backends.process import wire
from envloom._backends.protocol import Plan, Survey
from envloom._backends.shard import Shard
from envloom._errors import EnvError, UsageError, summary, traceback_of
from envloom._frozen import Frozen
from envloom._layout import Array
from envloom._rows import Table
from envloom._seeds import seed_globals
from envloom._sources import registry
from envloom._sources.recipe import GymEnv

DUMP_STACK = signal.SIGUSR2


class _Host:
    """A method for each command. It returns the reply's payload."""

    _plan: Plan
    _table: Table
    _shard: Shard

    def __init__(self, mark: memoryview, table_fd: int) -> None:
        self._mark, self._table_fd = mark, table_fd
        self._envs: list[GymEnv] = []
        self._ids = range(0)
        self._sent_objects = False

    def handle(self, message: bytes) -> bytes:
        try:
            if not message:
                self._shard.step(None)
                return self._objects(None)
            command, *arguments = pickle.loads(message)
            reply: bytes = getattr(self, command)(*arguments)
            return reply
        except (EnvError, UsageError) as error:
            return pickle.dumps(("error", (error, error.__cause__ and failure(error.__cause__))))

    def build(
        self,
        ids: range,
        recipes: bytes,
        specs: dict[str, bytes | str],
        plan: Plan,
        seeds: list[int | None],
    ) -> bytes:
        self._ids, self._plan = ids, plan
        registered = registry.unpack(specs)
        gymnasium.registry.update(registered)
        try:
            loaded = pickle.loads(recipes)
        except Exception as error:
            advice = "a worker must be able to import the modules that the factory uses"
            cause = f"could not be loaded ({summary(error)}): {advice}"
            raise EnvError(ids.start, cause, traceback_of(error)) from error

        def before_each() -> None:
            gymnasium.registry.update(registered)  # an import may have replaced some
            if not self._envs:
                seed_globals(seeds, ids.start)

        survey = build_envs(self._envs, ids, loaded, plan, self._mark, before_each)
        try:
            return pickle.dumps(("survey", cloudpickle.dumps(survey)))
        except Exception as error:
            raise EnvError(ids.start, f"has spaces that cannot be pickled: {error}") from error

    def attach(self, pickled_survey: bytes) -> bytes:
        survey: Survey = pickle.loads(pickled_survey)  # env 0's, whose key order is the batch's
        memory = mmap.mmap(self._table_fd, 0)
        self._table = Table(*survey.layouts(), self._plan.num_envs, memory)
        self._shard = Shard(self._envs, self._ids, self._plan, self._table, self._mark)
        return b""

    def reset(self, listed: list[int] | None, seeds: list[Any], options: list[Frozen]) -> bytes:
        ids = _array(listed)
        if len(seeds) == len(self._ids):
            seed_globals(seeds, self._ids.start)
        self._shard.reset(ids, seeds, options)
        return self._objects(ids)

    def step(self, listed: list[int] | None, objects: list[list[Frozen]]) -> bytes:
        ids = _array(listed)
        for column, values in zip(self._table.objects_in, objects, strict=True):
            column[self._shard.span if ids is None else ids] = values
        self._shard.step(ids)
        return self._objects(ids)

    def apply(self, listed: list[int] | None, operation: str, values: list[Any]) -> bytes:
        return pickle.dumps(("values", self._shard.apply(_array(listed), operation, values)))

    def echo(self, token: bytes) -> bytes:
        return token

    def close(self) -> None:
        close_envs(self._envs, self._ids, self._mark)

    def _objects(self, ids: Array | None) -> bytes:
        """The infos and shapeless leaves of these rows; nothing, until there has been one."""
        where = self._shard.span if ids is None else ids
        columns = [column[where].tolist() for column in self._table.objects_out]
        if not self._sent_objects:
            if len(columns) == 2 and not any(columns[0]) and not any(columns[1]):
                return b""
            self._sent_objects = True
        return pickle.dumps(("objects", columns))


def _array(listed: list[int] | None) -> Array | None:
    return None if listed is None else np.array(listed, np.int64)


def _serve(host: _Host, commands: int, replies: int) -> None:
    inbox = wire.Inbox(commands)
    poller = select.poll()
    poller.register(commands, select.POLLIN)
    while True:
        for message in inbox.read():
            reply = wire.frame(host.handle(message))
            written = os.write(replies, reply)
            while written < len(reply):
                written += os.write(replies, memoryview(reply)[written:])
        wire.spin(poller.poll, wire.SPIN_SECONDS)


def _die_with_caller(lifeline: int, caller: int) -> None:
    """Ends this process and its children when the caller ends, even inside a stuck env."""
    if hasattr(fcntl, "F_SETSIG"):
        # The kernel sends SIGKILL when the pipe's other end closes. Unlike the parent-death
        # signal, this does not follow the thread that started the worker.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, fcntl.fcntl(lifeline, fcntl.F_GETFL) | os.O_ASYNC)
    else:
        threading.Thread(target=_poll_caller, args=(caller,), daemon=True).start()
    if os.getppid() != caller:
        os.killpg(0, signal.SIGKILL)


def _poll_caller(caller: int) -> None:
    while os.getppid() == caller:
        time.sleep(0.2)
    os.killpg(0, signal.SIGKILL)


def main(arguments: str) -> None:
    caller, index, commands, replies, lifeline, marks_fd, table_fd = map(int, arguments.split(","))
    for fd in (commands, replies, lifeline, marks_fd, table_fd):
        os.set_inheritable(fd, False)
    _die_with_caller(lifeline, caller)
    # The lifeline also carries the stack of a crashed or stuck env to the caller.
    os.set_blocking(lifeline, False)
    faulthandler.enable(lifeline, all_threads=False)
    faulthandler.register(DUMP_STACK, lifeline, all_threads=False)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # the caller's "stop and close"
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # a background group may print to the terminal
    sys.argv[1:] = []
    start = index * watch.MARK_BYTES
    memory = memoryview(mmap.mmap(marks_fd, 0))[start : start + watch.MARK_BYTES]
    host = _Host(watch.marks(memory), table_fd)
    try:
        with contextlib.suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
            _serve(host, commands, replies)
    except SystemExit:
        # Leave the mark on the env that did it, and do not wait for that env's threads.
        code = getattr(sys.exception(), "code", None)
        sys.stdout.flush()
        os._exit(code if isinstance(code, int) else int(code is not None))
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    host.close()
