"""The program that a worker process runs: it builds a shard, then obeys commands."""

from __future__ import annotations

import contextlib
import faulthandler
import fcntl
import mmap
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Sequence

from envloom._backends.process import wire
from envloom._backends.process.commands import Commands
from envloom._backends.process.launch import Forks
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


def _obey(host: Commands, mailbox: Mailbox, home: Home, commands: int, replies: int) -> None:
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
            if words[POSTED] != posted or messages:  # the caller may be waiting behind this worker
                give_way()
        start = now = clock()
        deadline = pace.deadline(now)
        # With no deadline the machine is crowded, and the kernel knows better.
        if now > home.next_look and deadline:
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


def _die_with_caller(lifeline: int) -> None:
    """Ends this process and its children when the caller ends, even inside a stuck env."""
    if hasattr(fcntl, "F_SETSIG"):
        # The kernel sends SIGKILL when the pipe's other end closes. Unlike the parent-death
        # signal, this does not follow the thread that started the worker.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, fcntl.fcntl(lifeline, fcntl.F_GETFL) | os.O_ASYNC)
    else:
        threading.Thread(target=_poll_caller, args=(os.getppid(),), daemon=True).start()
    poller = select.poll()
    poller.register(lifeline, select.POLLERR | select.POLLHUP)
    if poller.poll(0):  # it has ended already
        os.killpg(0, signal.SIGKILL)


def _poll_caller(caller: int) -> None:
    while os.getppid() == caller:
        time.sleep(0.2)
    os.killpg(0, signal.SIGKILL)


def main(arguments: str) -> None:
    """Where a fresh interpreter begins."""
    index, core, *fds = map(int, arguments.split(","))
    sys.argv[1:] = []
    serve((index, core), fds, None)


def serve(numbers: Sequence[int], fds: Sequence[int], forks: Forks | None) -> None:
    """``forks`` is for a fork: it holds the caller's recipes, and the line to the template."""
    index, core = numbers
    commands, replies, lifeline, boxes_fd, table_fd = fds
    for fd in fds:
        os.set_inheritable(fd, False)
    _die_with_caller(lifeline)
    # The lifeline also carries the stack of a crashed or stuck env to the caller.
    os.set_blocking(lifeline, False)
    faulthandler.disable()
    faulthandler.enable(lifeline, all_threads=False)
    faulthandler.unregister(wire.DUMP_STACK)  # a fork may have the caller's
    faulthandler.register(wire.DUMP_STACK, lifeline, all_threads=False)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # the caller's "stop and close"
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})  # a Ray actor's child inherits that
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # a background group may print to the terminal
    mailbox = Mailbox(memoryview(mmap.mmap(boxes_fd, 0)), index)
    host = Commands(mailbox.mark, table_fd, forks)
    try:
        with contextlib.suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
            _obey(host, mailbox, Home(core), commands, replies)
    except SystemExit:
        # Leave the mark on the env that did it, and do not wait for that env's threads.
        code = getattr(sys.exception(), "code", None)
        sys.stdout.flush()
        os._exit(code if isinstance(code, int) else int(code is not None))
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    host.close()
