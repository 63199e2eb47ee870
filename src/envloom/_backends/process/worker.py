"""The program that a worker process runs: it waits for each command, and answers it."""

from __future__ import annotations

import contextlib
import faulthandler
import fcntl
import functools
import mmap
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Sequence

from envloom._backends.process import fork_cleanup, wire
from envloom._backends.process.commands import Commands
from envloom._backends.process.handle import DUMP_STACK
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
from envloom._backends.process.spinning import LATE, HomeCore, SpinPolicy, clock
from envloom._backends.process.trial_worker import trials_for_worker

# Imported now, and not when an operation is unpickled, in case envloom is upgraded during the run.
from envloom._runner import recovery, saving  # noqa: F401


def _obey(handler: Commands, mailbox: Mailbox, home: HomeCore, commands: int, replies: int) -> None:
    """Answers until the caller hangs up. It is one function, since every step passes through it."""
    inbox = wire.Inbox(commands)
    poller = select.poll()
    poller.register(commands, select.POLLIN)
    words, room = mailbox.words, len(mailbox.reply)
    policy, give_way = SpinPolicy(), os.sched_yield
    answered = posted = 0
    messages: list[bytes] = []
    while True:
        # A step in the mailbox is older than any command: the caller asks only an idle worker.
        if words[ASKED] != answered:
            reply = handler.handle(b"")
            length = len(reply)
            if length > room:
                length, handler.unsent = TOO_LONG, reply
            elif length:
                mailbox.reply[:length] = reply
            words[LENGTH] = length
            words[ANSWERED_AT] = clock()
            words[ANSWERED] = answered = answered + 1
            if words[CALLER_ASLEEP]:
                _write(replies, wire.NUDGE)
        while messages:
            reply = handler.handle(messages.pop(0))
            words[ANSWERED_AT] = clock()
            _write(replies, wire.frame(reply))
            if words[POSTED] != posted or messages:  # the caller may be waiting for this core
                give_way()
        start = now = clock()
        deadline = policy.deadline(now)
        # No deadline means that the machine is crowded, and the kernel then picks cores better.
        if now > home.next_check and deadline:
            home.move_back()
        while words[ASKED] == answered and words[POSTED] == posted and now < deadline:
            give_way()
            now = clock()
        if now - start > LATE and (words[ASKED] != answered or words[POSTED] != posted):
            policy.note_delay(words[ASKED_AT])
        if words[ASKED] == answered:
            posted = words[POSTED]
            if poller.poll(0) or (now >= deadline and _sleep(poller, words, answered)):
                messages = inbox.read()


def _sleep(poller: select.poll, words: memoryview, answered: int) -> bool:
    """Sleeps until the pipe or the mailbox has something. Returns whether the pipe has."""
    words[WORKER_ASLEEP] = 1
    # A caller that asks just now may miss the flag and send no nudge, so the first sleep is short.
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
        # The kernel sends SIGKILL when the pipe's other end closes. Linux's parent-death signal
        # would not do: it comes as soon as the thread that started the worker ends.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, fcntl.fcntl(lifeline, fcntl.F_GETFL) | os.O_ASYNC)
    else:
        threading.Thread(target=_poll_caller, args=(os.getppid(),), daemon=True).start()
    poller = select.poll()
    poller.register(lifeline, select.POLLERR | select.POLLHUP)
    if poller.poll(0):  # the caller has ended already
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
    """Runs a worker to its end.

    Args:
        numbers: The index of its mailbox, and its home core.
        fds: Its three pipes, and the memory of the mailboxes and of the table.
        forks: In a forked worker, the launcher that holds the caller's recipes.
    """
    index, core = numbers
    commands, replies, lifeline, mailboxes_fd, table_fd = fds
    for fd in fds:
        os.set_inheritable(fd, False)
    _die_with_caller(lifeline)
    # The lifeline also carries the stack of a crashed or stuck env to the caller.
    os.set_blocking(lifeline, False)
    faulthandler.disable()
    faulthandler.enable(lifeline, all_threads=False)
    faulthandler.unregister(DUMP_STACK)  # a fork may have inherited a registration
    faulthandler.register(DUMP_STACK, lifeline, all_threads=False)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # how the caller stops a call
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})  # a Ray actor has it blocked
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # so that a background group may print
    mailbox = Mailbox(memoryview(mmap.mmap(mailboxes_fd, 0)), index)
    trials = functools.partial(trials_for_worker, forks)
    handler = Commands(mailbox.mark, table_fd, forks, trials, fork_cleanup.discard_writes)
    try:
        with contextlib.suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
            _obey(handler, mailbox, HomeCore(core), commands, replies)
    except SystemExit:
        # An env called sys.exit. Leave the mark on that env, and do not wait for its threads.
        code = getattr(sys.exception(), "code", None)
        sys.stdout.flush()
        os._exit(code if isinstance(code, int) else int(code is not None))
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    handler.close()
