"""The server's handle on one batch's process: starting it, calling it, ending it."""

from __future__ import annotations

import asyncio
import contextlib
import marshal
import socket
import subprocess
import sys
from collections import deque
from typing import Any

from envloom._http.server.config import MAX_QUEUE
from envloom._http.wire.messages import LENGTHS, Refusal, framed

_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "__import__('envloom._http.server.batch_process', fromlist=['main']).main(int(sys.argv[1]))"
)
_CLOSE_SECONDS = 15.0  # for all of a batch's envs to close; then its processes are killed
_INBOX = 2**16  # bytes, until a reply needs more
_BUFFER = 4 * 2**20  # of the socket, so that a batch of images passes in one write


class Link(asyncio.BufferedProtocol):
    """Messages are answered in order, and waiting for one blocks no other batch.

    Attributes:
        gone: Why no call can be answered, once that is so.
    """

    def __init__(self) -> None:
        self.gone: Refusal | None = None
        self._transport: asyncio.Transport | None = None
        self._waiting: deque[asyncio.Future[Any]] = deque()
        self._inbox, self._filled = memoryview(bytearray(_INBOX)), 0
        self._socket, theirs = socket.socketpair()
        with theirs:
            with contextlib.suppress(OSError):
                theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER)
            self._process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, str(theirs.fileno()), *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=sys.stderr.fileno(),
                pass_fds=[theirs.fileno()],
                process_group=0,  # Ctrl-C reaches the server alone
            )

    def alive(self) -> bool:
        return self._process.poll() is None

    async def open(self) -> None:
        loop = asyncio.get_running_loop()
        self._transport, _ = await loop.create_connection(lambda: self, sock=self._socket)

    def ask(self, message: Any) -> asyncio.Future[Any]:
        """Raises ``Refusal``, now or from the future, if there will be no answer."""
        if self.gone is not None:
            raise self._why()
        if len(self._waiting) >= MAX_QUEUE:
            raise Refusal(429, "busy", f"{MAX_QUEUE} requests are waiting for this batch already")
        assert self._transport is not None
        self._transport.write(framed(message))
        self._waiting.append(asyncio.get_running_loop().create_future())
        return self._waiting[-1]

    def refuse(self, why: Refusal) -> None:
        """Answers the calls under way, and all later ones, with ``why``."""
        self.gone = self.gone or why
        while self._waiting:
            if not (future := self._waiting.popleft()).done():
                future.set_exception(self._why())

    async def close(self) -> None:
        """Returns once the process and its workers have ended."""
        assert self._process.stdin is not None
        self._process.stdin.close()
        loop = asyncio.get_running_loop()
        deadline = loop.time() + _CLOSE_SECONDS
        while self.alive():
            if loop.time() > deadline:
                self._process.kill()  # its workers go with it
            await asyncio.sleep(0.005)
        (self._transport or self._socket).close()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._inbox[self._filled :]

    def buffer_updated(self, nbytes: int) -> None:
        """Hands each whole reply to its call, as the head and the body."""
        self._filled += nbytes
        while self._filled >= LENGTHS.size:
            inbox, filled = self._inbox, self._filled
            head, body = LENGTHS.unpack_from(inbox)
            middle = LENGTHS.size + head
            end = middle + body
            if end > filled:
                if end > len(inbox):
                    self._inbox = memoryview(bytearray(end + _INBOX))
                    self._inbox[:filled] = inbox[:filled]
                return
            reply = marshal.loads(inbox[LENGTHS.size : middle]), inbox[middle:end].tobytes()
            self._filled = filled - end
            inbox[: self._filled] = inbox[end:filled]
            if self._waiting and not (future := self._waiting.popleft()).done():
                future.set_result(reply)

    def connection_lost(self, exc: Exception | None) -> None:
        message = "this batch's process has died: swap in a new batch with PUT, or DELETE it"
        self.refuse(Refusal(410, "crashed", message))

    def _why(self) -> Refusal:
        """A new exception each time, as one that is raised again keeps its old tracebacks."""
        assert self.gone is not None
        return Refusal(self.gone.status, self.gone.code, str(self.gone))
