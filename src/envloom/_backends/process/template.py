"""The template: an idle fork of the caller, from which workers and trials are forked in turn.

So each of them sees the program as it stood at ``make_vec``, however late it is started.
"""

from __future__ import annotations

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
from pathlib import Path
from typing import Any, TypeAlias

from envloom._backends.process import inheritance, wire

_ANSWER_SECONDS = 60.0
_MOST_FDS = 8
# A scheduler sends these to every process of a job, which may then want to save.
_IGNORED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)

# What a child runs. It is given its numbers, its descriptors, and its own line to the template.
Main: TypeAlias = Callable[[list[int], list[int], "Template"], None]

_templates: weakref.WeakSet[Template] = weakref.WeakSet()


class Template:
    """A line to a template. Its methods raise ``OSError`` once the template has gone."""

    def __init__(self, line: socket.socket, pid: int | None = None) -> None:
        line.settimeout(_ANSWER_SECONDS)
        self._line, self._pid = line, pid
        self._numbers, self._lock = itertools.count(), threading.RLock()
        _templates.add(self)

    @staticmethod
    def fork(main: Main, threads: int | None) -> Template:
        """Forks this process. The template ends when the line that is returned closes."""
        heritage = inheritance.Inheritance()
        ours, theirs = _pair()
        # No handler of the caller's may run in the child.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            with warnings.catch_warnings(action="ignore"):  # that there are threads
                pid = os.fork()
            if not pid:
                try:
                    os.setpgid(0, 0)
                    heritage.receive(theirs.fileno(), threads)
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
        """Of a child that has ended."""
        return self._ask("reap", pid, ())

    def close(self) -> None:
        self._line.close()
        pid, self._pid = self._pid, None
        if pid is not None:
            with contextlib.suppress(ProcessLookupError, ChildProcessError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)

    def _ask(self, request: str, argument: Any, fds: Sequence[int]) -> int:
        with self._lock:
            number = next(self._numbers)
            message = marshal.dumps((number, request, argument))
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, wire.ints(fds))] if fds else []
            self._line.sendmsg([message], rights, socket.MSG_NOSIGNAL)
            while data := self._line.recv(4096):
                answered, result = marshal.loads(data)
                if answered == number:  # and not one whose asker was interrupted
                    if isinstance(result, str):
                        raise RuntimeError(f"a worker could not be forked: {result}")
                    return int(result)
        raise ConnectionError("the template has ended")


class Child:
    """A fork of the template, with the part of ``subprocess.Popen``'s interface that is used."""

    def __init__(self, pid: int, template: Template) -> None:
        self.pid, self._template = pid, template
        self.returncode: int | None = None

    def poll(self) -> int | None:
        if self.returncode is None and not self._runs():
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

    def _runs(self) -> bool:
        try:
            status = Path(f"/proc/{self.pid}/stat").read_bytes()
        except OSError:
            return False
        return status.rpartition(b")")[2].split()[0] not in (b"Z", b"X")


def _pair() -> tuple[socket.socket, socket.socket]:
    ends = socket.socketpair(type=socket.SOCK_SEQPACKET)
    first, second = (socket.socket(fileno=wire.past_standard(end.detach())) for end in ends)
    second.setblocking(True)  # whatever socket.setdefaulttimeout has said
    return first, second


def _serve(callers: socket.socket, main: Main) -> None:
    """Answers the caller and the children, until the caller has gone."""
    for number in _IGNORED:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    multiprocessing.current_process().daemon = False  # a daemon may have no children
    lines = {callers.fileno(): callers}
    children: dict[int | None, Any] = {}
    while callers.fileno() in lines:
        poller = select.poll()
        for fd in lines:
            poller.register(fd, select.POLLIN)
        for fd, _ in poller.poll():
            try:
                _answer(lines[fd], lines, children, main)
            except (OSError, EOFError):
                lines.pop(fd).close()


def _answer(
    line: socket.socket, lines: dict[int, socket.socket], children: dict[Any, Any], main: Main
) -> None:
    message, fds, _, _ = socket.recv_fds(line, 4096, _MOST_FDS)
    fds = list(map(wire.past_standard, fds))
    number, request, argument = marshal.loads(message)
    result: int | str
    if request == "reap":
        child = children.pop(argument, None)
        result = -signal.SIGKILL.value if child is None else _reaped(child)
    else:
        try:
            theirs, ours = _pair()
            lines[ours.fileno()] = ours
            with theirs:
                # Through multiprocessing, which makes a manager's proxies and queues fit for use.
                quiet = warnings.catch_warnings(action="ignore")  # that there are threads
                arguments = (main, argument, fds, theirs, list(lines.values()), quiet)
                child = multiprocessing.get_context("fork").Process(target=_begin, args=arguments)
                with quiet:
                    child.start()
            children[result := child.pid or 0] = child
        except OSError as error:
            result = str(error)
    for fd in fds:
        os.close(fd)
    line.send(marshal.dumps((number, result)), socket.MSG_NOSIGNAL)


def _reaped(child: Any) -> int:
    child.join()
    code: int = child.exitcode
    child.close()
    return code


def _begin(
    main: Main,
    numbers: list[int],
    fds: list[int],
    line: socket.socket,
    others: list[socket.socket],
    quiet: contextlib.AbstractContextManager[Any],
) -> None:
    quiet.__exit__(None, None, None)  # a child never leaves the block in which it was forked
    os.setpgid(0, 0)
    for other in others:
        other.close()
    for number in _IGNORED:
        signal.signal(number, signal.SIG_DFL)
    inheritance.own_positions()
    sys.stdin = open(os.devnull)  # noqa: SIM115
    with open(os.devnull) as nothing:
        if nothing.fileno():
            os.dup2(nothing.fileno(), 0)
    try:
        main(numbers, fds, Template(line))
    finally:
        inheritance.finish()


def _after_fork() -> None:
    for template in _templates:
        template._pid = None  # noqa: SLF001
        template._line.close()  # noqa: SLF001


os.register_at_fork(after_in_child=_after_fork)
