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

import gymnasium
import numpy as np

from envloom import _pickling as pickling
from envloom._backends.host import Host
from envloom._backends.operations import failure
from envloom._backends.process import wire
from envloom._backends.process.mailbox import (
    ANSWERED,
    ANSWERED_AT,
    ASKED,
    ASKED_AT,
    CALLER_ASLEEP,
    LENGTH,
    POSTED,
    TOO_LONG,
    WORKER_ASLEEP,
    Mailbox,
)
from envloom._backends.process.pace import LATE, Pace, clock
from envloom._backends.process.placement import Home
from envloom._backends.protocol import Plan, Survey
from envloom._backends.shard import Shard
from envloom._errors import EnvError, UsageError, summary, traceback_of
from envloom._frozen import Frozen
from envloom._layout import Array
from envloom._parcel import Packer, Parcel
from envloom._seeds import seed_globals
from envloom._sources import registry
from envloom._table import Table

DUMP_STACK = signal.SIGUSR2


class _Commands:
    """A method for each command. It returns the reply's payload."""

    _ids: range
    _plan: Plan
    _table: Table
    _shard: Shard

    def __init__(self, mark: memoryview, table_fd: int) -> None:
        self._mark, self._table_fd = mark, table_fd
        self._host: Host | None = None
        self._packer = Packer()
        self.unsent = b""  # a reply that did not fit the mailbox

    def handle(self, message: bytes) -> bytes:
        try:
            if not message:
                parcel = self._shard.step(None)
                return b"" if parcel is None else self._packer.pack(parcel)
            command, *arguments = pickle.loads(message)
            reply: bytes = getattr(self, command)(*arguments)
            return reply
        except (EnvError, UsageError) as error:
            return pickle.dumps(("error", (error, error.__cause__ and failure(error.__cause__))))

    def build(
        self,
        ids: range,
        recipes: bytes,
        specs: registry.Packed,
        plan: Plan,
        seeds: list[int | None] | None,
    ) -> bytes:
        """``seeds`` is ``None`` for a worker that starts with its envs absent."""
        self._ids, self._plan = ids, plan
        unused = [] if seeds is None else [seeds]
        registered = registry.unpack(specs)
        gymnasium.registry.update(registered)
        try:
            loaded = pickling.adopt(recipes)
        except Exception as error:
            advice = "a worker must be able to import the modules that the factory uses"
            cause = f"could not be loaded ({summary(error)}): {advice}"
            raise EnvError(ids.start, cause, traceback_of(error)) from error

        def before_each() -> None:
            gymnasium.registry.update(registered)  # an import may have replaced some
            if unused:
                seed_globals(unused.pop(), ids.start)

        self._host = Host(ids, loaded, plan, self._mark, before_each)
        if seeds is None:
            return b""
        survey = self._host.build()
        try:
            return pickle.dumps(("survey", pickling.dumps(survey)))
        except Exception as error:
            raise EnvError(ids.start, f"has spaces that cannot be pickled: {error}") from error

    def attach(self, pickled_survey: bytes) -> bytes:
        survey: Survey = pickling.loads(pickled_survey)  # env 0's, whose key order is the batch's
        memory = mmap.mmap(self._table_fd, 0)
        self._table = Table(survey.table_format(self._plan.num_envs), memory)
        assert self._host is not None
        self._host.attach(survey, self._table)
        self._shard = self._host.shard
        return b""

    def reset(self, listed: list[int] | None, seeds: list[Any], options: list[Frozen]) -> bytes:
        ids = _array(listed)
        if len(seeds) == len(self._ids):
            seed_globals(seeds, self._ids.start)
        return self._packed(self._shard.reset(ids, seeds, options))

    def step(self, listed: list[int] | None, objects: list[list[Frozen]]) -> bytes:
        ids = _array(listed)
        for column, values in zip(self._table.objects_in, objects, strict=True):
            column[self._shard.span if ids is None else ids] = values
        return self._packed(self._shard.step(ids))

    def apply(self, listed: list[int] | None, operation: str, values: list[Any]) -> bytes:
        assert self._host is not None
        return pickle.dumps(("values", self._host.apply(_array(listed), operation, values)))

    def fetch(self) -> bytes:
        reply, self.unsent = self.unsent, b""
        return reply

    def echo(self, token: bytes) -> bytes:
        return token

    def close(self) -> None:
        if self._host is not None:
            self._host.close()

    def _packed(self, parcel: Parcel | None) -> bytes:
        return b"" if parcel is None else self._packer.pack(parcel)


def _array(listed: list[int] | None) -> Array | None:
    return None if listed is None else np.array(listed, np.int64)


def _serve(host: _Commands, mailbox: Mailbox, home: Home, commands: int, replies: int) -> None:
    inbox = wire.Inbox(commands)
    poller = select.poll()
    poller.register(commands, select.POLLIN)
    words, room = mailbox.words, len(mailbox.reply)
    pace, give_way = Pace(), os.sched_yield
    answered = posted = 0
    messages: list[bytes] = []
    while True:
        # The mailbox first: the caller uses it only when no command is waiting.
        if words[ASKED] != answered:
            reply = host.handle(b"")
            length = len(reply)
            if length > room:
                length, host.unsent = TOO_LONG, reply
            elif length:
                mailbox.reply[:length] = reply
            words[LENGTH] = length
            words[ANSWERED_AT] = clock()
            words[ANSWERED] = answered = answered + 1
            if words[CALLER_ASLEEP]:
                _write(replies, wire.NUDGE)
        while messages:
            reply = host.handle(messages.pop(0))
            words[ANSWERED_AT] = clock()
            _write(replies, wire.frame(reply))
        start = now = clock()
        deadline = pace.deadline(now)
        if now > home.next_look and deadline:  # on a crowded machine, the kernel knows better
            home.look()
        while words[ASKED] == answered and words[POSTED] == posted and now < deadline:
            give_way()
            now = clock()
        if now - start > LATE and (words[ASKED] != answered or words[POSTED] != posted):
            pace.noticed(words[ASKED_AT])
        if words[ASKED] == answered:
            posted = words[POSTED]
            if poller.poll(0) or (now >= deadline and _sleep(poller, words, answered)):
                messages = inbox.read()


def _sleep(poller: select.poll, words: memoryview, answered: int) -> bool:
    """Until there is something in the pipe (true) or in the mailbox (false)."""
    words[WORKER_ASLEEP] = 1
    # The caller may just miss that store, and not nudge. So the first sleep is short.
    milliseconds = 1
    while words[ASKED] == answered and not poller.poll(milliseconds):
        milliseconds = 1000
    words[WORKER_ASLEEP] = 0
    return bool(poller.poll(0))


def _write(fd: int, data: bytes) -> None:
    written = os.write(fd, data)
    while written < len(data):
        written += os.write(fd, memoryview(data)[written:])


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
    caller, index, core, *fds = map(int, arguments.split(","))
    commands, replies, lifeline, boxes_fd, table_fd = fds
    for fd in fds:
        os.set_inheritable(fd, False)
    _die_with_caller(lifeline, caller)
    # The lifeline also carries the stack of a crashed or stuck env to the caller.
    os.set_blocking(lifeline, False)
    faulthandler.enable(lifeline, all_threads=False)
    faulthandler.register(DUMP_STACK, lifeline, all_threads=False)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # the caller's "stop and close"
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})  # a Ray actor's child inherits that
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # a background group may print to the terminal
    sys.argv[1:] = []
    mailbox = Mailbox(memoryview(mmap.mmap(boxes_fd, 0)), index)
    host = _Commands(mailbox.mark, table_fd)
    try:
        with contextlib.suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
            _serve(host, mailbox, Home(core), commands, replies)
    except SystemExit:
        # Leave the mark on the env that did it, and do not wait for that env's threads.
        code = getattr(sys.exception(), "code", None)
        sys.stdout.flush()
        os._exit(code if isinstance(code, int) else int(code is not None))
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    host.close()
