"""The server's handle on one batch's process: it starts the process, calls it and ends it.

The two speak over a private socket. A call is one pickle, in which a client's query and body are
only bytes: nothing that a client sends is unpickled. An answer is ``ANSWER_SIZES``, a pickled head,
and then the body of the HTTP reply, which stays out of the pickle to save copies of it.
"""

from __future__ import annotations

import asyncio
import contextlib
import pickle
import socket
import subprocess
import sys
from collections import deque
from typing import Any

from envloom._http.server.config import MAX_QUEUE
from envloom._http.wire.messages import ANSWER_SIZES, Refusal

_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from envloom._http.server.batch_process import main; main(int(sys.argv[1]))"
)
_CLOSE_SECONDS = 15.0  # for all of a batch's envs to close; then its processes are killed
_BUFFER_BYTES = 4 * 2**20  # so that a batch of images passes in one write, and with no pause


class ProcessHandle:
    """Calls are answered in order, and waiting for an answer blocks no other batch.

    Attributes:
        refusal: What every call gets once the process has died or is being closed.
    """

    def __init__(self) -> None:
        self.refusal: Refusal | None = None
        self._writer: asyncio.StreamWriter | None = None
        self._waiting: deque[asyncio.Future[Any]] = deque()
        self._socket, theirs = socket.socketpair()
        with theirs:
            with contextlib.suppress(OSError):
                theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
            self._process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, str(theirs.fileno()), *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=sys.stderr.fileno(),
                pass_fds=[theirs.fileno()],
                process_group=0,  # so that Ctrl-C reaches the server alone
            )

    def alive(self) -> bool:
        return self._process.poll() is None

    async def open(self) -> None:
        reader, self._writer = await asyncio.open_connection(sock=self._socket, limit=_BUFFER_BYTES)
        self._reading = asyncio.create_task(self._read_answers(reader))

    def ask(self, message: Any) -> asyncio.Future[Any]:
        """Sends a call. The future gives the head and the body of the answer.

        Raises:
            Refusal: There will be no answer. The future may raise it too.
        """
        if self.refusal is not None:
            raise self.refusal.copy()
        if len(self._waiting) >= MAX_QUEUE:
            raise Refusal(429, "busy", f"{MAX_QUEUE} requests are waiting for this batch already")
        assert self._writer is not None
        self._writer.write(pickle.dumps(message))
        self._waiting.append(asyncio.get_running_loop().create_future())
        return self._waiting[-1]

    def refuse(self, refusal: Refusal) -> None:
        """Fails the calls under way, and all later ones. Only the first refusal counts."""
        self.refusal = self.refusal or refusal
        while self._waiting:
            if not (future := self._waiting.popleft()).done():
                future.set_exception(self.refusal.copy())

    async def close(self) -> None:
        """Returns once the process and its workers have ended."""
        assert self._process.stdin is not None
        self._process.stdin.close()
        loop = asyncio.get_running_loop()
        deadline = loop.time() + _CLOSE_SECONDS
        while self.alive():
            if loop.time() > deadline:
                self._process.kill()  # its workers end with it
            await asyncio.sleep(0.005)
        (self._writer or self._socket).close()

    async def _read_answers(self, reader: asyncio.StreamReader) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                head, body = ANSWER_SIZES.unpack(await reader.readexactly(ANSWER_SIZES.size))
                answer = (
                    pickle.loads(await reader.readexactly(head)),
                    await reader.readexactly(body),
                )
                if self._waiting and not (future := self._waiting.popleft()).done():
                    future.set_result(answer)
        message = "this batch's process has died: swap in a new batch with PUT, or DELETE it"
        self.refuse(Refusal(410, "crashed", message))
