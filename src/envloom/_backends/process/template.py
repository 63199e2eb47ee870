"""The template: an idle fork of the caller, from which workers and trials are forked in turn.

So each of them sees the program as it stood at ``make_vec``, however late it is started. Requests
reach the template over sockets that keep each message whole, and that can carry descriptors.
"""

from __future__ import annotations

import array
import contextlib
import itertools
import marshal
import multiprocessing
import os
import select
import signal
import socket
import sys
import threading
import time
import traceback
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from envloom._backends.process import fork_cleanup
from envloom._backends.process.descriptors import past_standard
from envloom._util.machine import process_status

_ANSWER_SECONDS = 60.0
_MOST_FDS = 8
_ENDED: tuple[list[bytes], ...] = ([], [b"Z"], [b"X"])  # states: gone, a zombie, or dead
# A job scheduler sends these to every process. The caller may then save, which needs the template.
_IGNORED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)

# What a child runs. It gets the arguments of ``spawn``, and its own connection to the template.
Main: TypeAlias = Callable[[list[int], list[int], "Template"], None]

_templates: weakref.WeakSet[Template] = weakref.WeakSet()


class Template:
    """A connection to a template. Its methods raise ``OSError`` once the template has gone."""

    def __init__(self, connection: socket.socket, pid: int | None = None) -> None:
        connection.settimeout(_ANSWER_SECONDS)
        self._connection, self._pid = connection, pid
        self._numbers, self._lock = itertools.count(), threading.RLock()
        _templates.add(self)

    @staticmethod
    def fork(main: Main, threads: int | None) -> Template:
        """Forks this process. The template ends when the connection that is returned closes."""
        cleanup = fork_cleanup.ForkCleanup()
        ours, theirs = _pair()
        # Signals are blocked, since no handler of the caller's may run in the child.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            with warnings.catch_warnings(action="ignore"):  # Python warns of forks with threads
                pid = os.fork()
            if not pid:
                try:
                    os.setpgid(0, 0)
                    cleanup.run_in_child(theirs.fileno(), threads)
                    _serve(theirs, main)
                except BaseException:
                    traceback.print_exc()
                finally:
                    os._exit(0)
            return Template(ours, pid)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            theirs.close()

    def spawn(self, numbers: Sequence[int], fds: Sequence[int]) -> Child:
        return Child(self._ask("spawn", list(numbers), fds), self)

    def exit_code(self, pid: int) -> int:
        """Reaps a child that has ended. Only the template can, as it is the parent."""
        return self._ask("reap", pid, ())

    def close(self) -> None:
        self._connection.close()
        pid, self._pid = self._pid, None
        if pid is not None:
            with contextlib.suppress(ProcessLookupError, ChildProcessError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)

    def disown(self) -> None:
        """Runs in each fork of this process, which must not end the template or keep it alive."""
        self._pid = None
        self.close()

    def _ask(self, request: str, argument: Any, fds: Sequence[int]) -> int:
        with self._lock:
            number = next(self._numbers)
            message = marshal.dumps((number, request, argument))
            # As socket.send_fds, which ignores its flags.
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else []
            self._connection.sendmsg([message], rights, socket.MSG_NOSIGNAL)
            while data := self._connection.recv(4096):
                answered, result = marshal.loads(data)
                if answered == number:  # else it answers a request that was interrupted
                    if isinstance(result, str):
                        raise RuntimeError(f"a worker could not be forked: {result}")
                    return int(result)
        raise ConnectionError("the template has ended")


class Child:
    """A fork of the template, with those methods of ``subprocess.Popen`` that a handle uses."""

    def __init__(self, pid: int, template: Template) -> None:
        self.pid, self._template = pid, template
        self.returncode: int | None = None

    def poll(self) -> int | None:
        if self.returncode is None and process_status(self.pid)[:1] in _ENDED:
            try:
                self.returncode = self._template.exit_code(self.pid)
            except OSError:  # whatever killed the template has most likely killed this too
                self.returncode = -signal.SIGKILL
        return self.returncode

    def wait(self, timeout: float | None = None) -> int | None:
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while self.poll() is None and time.monotonic() < deadline:
            time.sleep(0.0005)
        return self.returncode

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)


def _pair() -> tuple[socket.socket, socket.socket]:
    ends = socket.socketpair(type=socket.SOCK_SEQPACKET)
    first, second = (socket.socket(fileno=past_standard(end.detach())) for end in ends)
    second.setblocking(True)  # whatever socket.setdefaulttimeout has said
    return first, second


def _serve(to_caller: socket.socket, main: Main) -> None:
    """Answers the caller and the children, until the caller has gone."""
    for number in _IGNORED:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    multiprocessing.current_process().daemon = False  # a daemon may have no children
    connections = {to_caller.fileno(): to_caller}
    children: dict[int | None, Any] = {}
    while to_caller.fileno() in connections:
        poller = select.poll()
        for fd in connections:
            poller.register(fd, select.POLLIN)
        for fd, _ in poller.poll():
            try:
                _answer(connections[fd], connections, children, main)
            except (OSError, EOFError):
                connections.pop(fd).close()


def _answer(
    connection: socket.socket,
    connections: dict[int, socket.socket],
    children: dict[Any, Any],
    main: Main,
) -> None:
    """Serves one request. The answer is a number, or the text of an error."""
    message, fds, _, _ = socket.recv_fds(connection, 4096, _MOST_FDS)
    fds = list(map(past_standard, fds))
    number, request, argument = marshal.loads(message)
    result: int | str
    if request == "reap":
        result = -signal.SIGKILL.value
        if (child := children.pop(argument, None)) is not None:
            child.join()
            result = child.exitcode
            child.close()
    else:
        try:
            theirs, ours = _pair()
            connections[ours.fileno()] = ours
            with theirs:
                # Unlike os.fork, multiprocessing makes proxies and queues fit for use in the child.
                quiet = warnings.catch_warnings(action="ignore")  # the warning about threads
                arguments = (main, argument, fds, theirs, list(connections.values()), quiet)
                child = multiprocessing.get_context("fork").Process(target=_begin, args=arguments)
                with quiet:
                    child.start()
            children[result := child.pid or 0] = child
        except OSError as error:
            result = str(error)
    for fd in fds:
        os.close(fd)
    connection.send(marshal.dumps((number, result)), socket.MSG_NOSIGNAL)


def _begin(
    main: Main,
    numbers: list[int],
    fds: list[int],
    connection: socket.socket,
    others: list[socket.socket],
    quiet: contextlib.AbstractContextManager[Any],
) -> None:
    """Where a child of the template begins."""
    quiet.__exit__(None, None, None)  # a child never leaves the block in which it was forked
    os.setpgid(0, 0)
    for other in others:
        other.close()
    for number in _IGNORED:
        signal.signal(number, signal.SIG_DFL)
    fork_cleanup.reopen_files()
    sys.stdin = open(os.devnull)  # noqa: SIM115
    with open(os.devnull) as nothing:
        if nothing.fileno():
            os.dup2(nothing.fileno(), 0)
    try:
        main(numbers, fds, Template(connection))
    finally:
        fork_cleanup.finish()


def _after_fork() -> None:
    for template in _templates:
        template.disown()


os.register_at_fork(after_in_child=_after_fork)
