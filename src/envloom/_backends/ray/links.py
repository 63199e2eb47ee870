"""The two ways in which messages reach an actor: a connection of their own, or Ray's calls."""

from __future__ import annotations

import contextlib
import hmac
import select
import socket
import time
from collections import deque
from concurrent.futures import Future
from typing import Any, NamedTuple

from envloom._backends.process.wire import Inbox

# An actor answers several times a second, whatever its envs do. After this many seconds it is lost.
SILENCE = 30.0
KEY_BYTES = 32
_CONNECT_SECONDS, _GREETING_SECONDS = 2.0, 10.0


class Invitation(NamedTuple):
    """Where an actor takes one connection, and the secrets by which each end knows the other."""

    host: str
    port: int
    callers_key: bytes
    actors_key: bytes


class DirectLink:
    """A TCP connection to the actor, which is about five times as fast as Ray's calls."""

    def __init__(self, actor: Any, invitation: Invitation) -> None:
        """Raises ``OSError`` if the actor cannot be reached in this way."""
        connection = socket.create_connection(invitation[:2], _CONNECT_SECONDS)
        try:
            connection.sendall(invitation.callers_key)
            actor.serve.remote()
            if not _sends_key(connection, invitation.actors_key, _GREETING_SECONDS):
                raise ConnectionRefusedError("what answered there is not the actor")
        except BaseException:
            connection.close()
            raise
        self._socket, self.fd = _tuned(connection, blocking=False), connection.fileno()
        self._inbox = Inbox(self.fd)
        self.take = self._inbox.take

    def send(self, message: bytes) -> bool:
        """Reads whenever it cannot write, since the actor may be blocked on a long answer.

        Returns:
            Whether it has read. There may then be answers to take that no poll of ``fd`` shows.
        """
        left, read = memoryview(message), False
        while True:
            with contextlib.suppress(BlockingIOError):
                left = left[self._socket.send(left) :]
            if not left:
                return read
            poller = select.poll()
            poller.register(self.fd, select.POLLIN | select.POLLOUT)
            if not poller.poll(SILENCE * 1000):
                raise TimeoutError(f"it has not answered for {SILENCE:g} s")
            self.fill()
            read = True

    def fill(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._inbox.fill()

    def close(self) -> None:
        with contextlib.suppress(OSError):  # closing alone would not end it if a fork holds it too
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()


class CallLink:
    """One of Ray's calls for each message. ``fd`` becomes readable when a call has returned."""

    def __init__(self, actor: Any) -> None:
        self._actor = actor
        self._calls: deque[Future[bytes]] = deque()
        self._done_reader, self._done_writer = socket.socketpair()
        self._done_writer.setblocking(False)
        self.fd = self._done_reader.fileno()

    def send(self, message: bytes) -> bool:
        self._calls.append(call := self._actor.exchange.remote(message).future())
        call.add_done_callback(self._on_done)
        return False

    def fill(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._done_reader.recv(4096, socket.MSG_DONTWAIT)

    def take(self) -> bytes | None:
        """Raises Ray's error if the actor has died."""
        return self._calls.popleft().result() if self._calls and self._calls[0].done() else None

    def close(self) -> None:
        self._done_writer.close()
        self._done_reader.close()

    def _on_done(self, _: object) -> None:
        with contextlib.suppress(OSError):
            self._done_writer.send(b"!")


def accept(listener: socket.socket, invitation: Invitation) -> socket.socket:
    """Gives the actor's end of a ``DirectLink``. Any client without the key is dropped."""
    deadline = time.monotonic() + _GREETING_SECONDS
    while (left := deadline - time.monotonic()) > 0:
        listener.settimeout(left)
        connection = listener.accept()[0]
        if _sends_key(connection, invitation.callers_key, _CONNECT_SECONDS):
            connection.sendall(invitation.actors_key)
            return _tuned(connection, blocking=True)
        connection.close()
    raise TimeoutError("the caller has not connected")


def _tuned(connection: socket.socket, blocking: bool) -> socket.socket:
    connection.setblocking(blocking)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def _sends_key(connection: socket.socket, key: bytes, seconds: float) -> bool:
    connection.settimeout(seconds)
    sent = b""
    with contextlib.suppress(OSError):
        while len(sent) < len(key) and (more := connection.recv(len(key) - len(sent))):
            sent += more
    return hmac.compare_digest(sent, key)
