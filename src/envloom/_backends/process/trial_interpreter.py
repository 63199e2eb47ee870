"""Runs the trials of a save in a fresh interpreter, with nothing that Windows lacks.

Commands and replies pass through the interpreter's standard input and output. Windows cannot poll
a pipe, so a thread of the caller's does the waiting. The mark and the table are files in the
scratch folder.
"""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import mmap
import os
import queue
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import psutil

from envloom._backends.process import wire
from envloom._backends.process.commands import BuildOrder, Commands
from envloom._backends.process.payload import Payload, Payloads
from envloom._backends.process.trial_process import Link, Starter, TrialProcess
from envloom._envs.recipe import Recipe
from envloom._envs.references import References
from envloom._runner.watchdog import MARK_BYTES, CallTimer, Phase, enter, mark_in
from envloom._util import interrupts
from envloom._util.errors import EnvError

_PROGRAM = (
    f"import sys; sys.path[:] = sys.argv[3:]; from {__name__} import main; main(*sys.argv[1:3])"
)
# Ends the line that comes before the replies. Whatever was printed before that is dropped.
_READY = b" is envloom's trial\n"
_MARK, _TABLE, _LOG = "envloom-mark", "envloom-table", "envloom-log"
_CHECK_EVERY = 0.05  # seconds
_NEW_GROUP = getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)  # which Ctrl-C does not reach


def starters(recipes: Sequence[Recipe], order: BuildOrder) -> list[Starter]:
    """For envs in the caller's own process. Their trials start from the program as it is now."""

    @contextlib.contextmanager
    def start(folder: str) -> Iterator[Link]:
        payload = Payloads(recipes, References(recipes))(order.ids)
        with contextlib.closing(_Interpreter(Path(folder), payload, order.ids)) as link:
            yield link

    return [start]


class _Interpreter:
    """The caller's ``Link`` to the interpreter."""

    def __init__(self, folder: Path, payload: Payload | None, ids: range) -> None:
        self.payload, self._folder = payload, folder
        (folder / _TABLE).touch()
        (folder / _MARK).write_bytes(bytes(MARK_BYTES))
        self._memory = _mapped(folder / _MARK)
        self.mark = mark_in(memoryview(self._memory))
        enter(self.mark, ids.start, Phase.LOAD)
        arguments = [sys.executable, "-c", _PROGRAM, folder, os.getpid(), *sys.path]
        with open(folder / _LOG, "wb") as log:
            self._process = subprocess.Popen(
                list(map(str, arguments)),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                creationflags=_NEW_GROUP,
            )
        # In a virtual environment, python.exe only launches the interpreter, which says who it is.
        self._pid = self._process.pid
        self._commands: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._carry, name="envloom-trial", daemon=True)
        self._thread.start()

    def size_table(self, size: int) -> None:
        os.truncate(self._folder / _TABLE, size)

    def post(self, message: bytes) -> None:
        self._commands.put(message)

    def reply(self) -> bytes | None:
        interrupts.check()
        with contextlib.suppress(queue.Empty):
            return self._replies.get(timeout=_CHECK_EVERY)
        if (code := self._process.poll()) is None:
            return None
        env_id, phase = CallTimer(self.mark, None).position()
        cause = f"lost its process {phase.where}: it exited with code {code}"
        raise EnvError(env_id, cause, (self._folder / _LOG).read_text(errors="replace").strip())

    def time_used(self) -> object:
        with contextlib.suppress(psutil.Error):
            return psutil.Process(self._pid).cpu_times()
        return None

    def end_stuck(self, fault: EnvError) -> str:
        self._end()
        return "(Windows has no signal that would make it show its stack)"

    def close(self) -> None:
        self._end()
        self._commands.put(None)
        self._thread.join(1)
        self.mark.release()
        self._memory.close()  # or Windows would not let the folder be removed

    def _end(self) -> None:
        if self._process.poll() is None:
            _end_children(self._process.pid)
            self._process.kill()
        self._process.wait()

    def _carry(self) -> None:
        """Sends each command, and reads its reply. If the process ends, ``reply`` reports that."""
        commands, replies = self._process.stdin, self._process.stdout
        assert commands is not None
        assert replies is not None
        with contextlib.suppress(OSError, EOFError, StopIteration), commands, replies:
            self._pid = int(next(line for line in replies if line.endswith(_READY)).split()[0])
            while (message := self._commands.get()) is not None:
                _write(commands, message)
                self._replies.put(_read(replies))


def main(folder: str, caller: str) -> None:
    """Where the interpreter begins."""
    sys.stdout.flush()
    commands, replies, log = open(os.dup(0), "rb"), open(os.dup(1), "wb"), os.dup(2)  # noqa: SIM115
    _discard_standard_streams()
    faulthandler.enable(log, all_threads=False)
    threading.Thread(target=_end_with, args=(psutil.Process(int(caller)),), daemon=True).start()
    handler = Commands(
        mark_in(memoryview(_mapped(Path(folder, _MARK)))),
        os.open(Path(folder, _TABLE), os.O_RDWR),
        None,
        lambda order: functools.partial(TrialProcess, [], order),  # a trial opens no trial
        lambda: None,  # it has inherited no file
    )
    _write(replies, b"\n%d%s" % (os.getpid(), _READY))
    try:
        while True:
            _write(replies, wire.frame(handler.handle(_read(commands))))
    except SystemExit as exit:  # an env has called sys.exit: do not wait for its threads
        os._exit(exit.code if isinstance(exit.code, int) else 1)
    except BaseException:
        with open(log, "w", errors="replace") as sys.stderr:
            sys.excepthook(*sys.exc_info())
        os._exit(1)


def _discard_standard_streams() -> None:
    nothing = os.open(os.devnull, os.O_RDWR)
    for fd in range(3):
        os.dup2(nothing, fd)
    os.close(nothing)


def _end_with(caller: psutil.Process) -> None:
    """Ends this process and its children once the caller has ended."""
    caller.wait()
    _end_children(os.getpid())
    os._exit(1)


def _end_children(pid: int) -> None:
    children = []
    with contextlib.suppress(psutil.Error):
        children = psutil.Process(pid).children(recursive=True)
    for child in children:
        with contextlib.suppress(psutil.Error):
            child.kill()
    if sys.platform == "win32":  # where a file that one of them has open cannot be removed
        psutil.wait_procs(children, timeout=1)


def _mapped(path: Path) -> mmap.mmap:
    with open(path, "r+b") as file:
        return mmap.mmap(file.fileno(), 0)


def _write(stream: IO[bytes], data: bytes) -> None:
    stream.write(data)
    stream.flush()


def _read(stream: IO[bytes]) -> bytes:
    """The message in the next frame."""
    if len(head := stream.read(wire.LENGTH.size)) == wire.LENGTH.size:
        [length] = wire.LENGTH.unpack(head)
        if len(message := stream.read(length)) == length:
            return message
    raise EOFError("the pipe was closed")
