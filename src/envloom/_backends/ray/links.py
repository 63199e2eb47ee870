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

from envloom._backends.ray import cargo

SILENCE = 30.0  # seconds; an actor answers several times a second, whatever its envs do
KEY_BYTES = 32
_CONNECT_SECONDS, _GREETING_SECONDS = 2.0, 10.0


class Invitation(NamedTuple):
    """Where an actor takes one connection, and the secrets by which each end knows the other."""

    host: str
    port: int
    callers_key: bytes
    actors_key: bytes


class Stream:
    """Whole messages over a socket. Raises ``OSError`` once the other end has gone."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connection
        self._buffer = memoryview(bytearray(65536))
        self._start = self._end = 0  # of what has come and has not been taken

    def fill(self, flags: int = 0) -> None:
        """Reads once. It may overwrite the messages that were taken before."""
        held = self._end - self._start
        if not held:
            self._start = self._end = 0
        elif self._end == len(self._buffer):
            larger = memoryview(bytearray(max(2 * held, self._length(), len(self._buffer))))
            larger[:held] = self._buffer[self._start :]
            self._buffer, self._start, self._end = larger, 0, held
        count = self.socket.recv_into(self._buffer[self._end :], 0, flags)
        if not count:
            raise ConnectionResetError("the connection was closed")
        self._end += count

    def take(self) -> memoryview | None:
        start, length = self._start, self._length()
        if self._end - start < length:
            return None
        self._start += length
        return self._buffer[start : start + length]

    def _length(self) -> int:
        if self._end - self._start < cargo.HEADER_BYTES:
            return cargo.HEADER_BYTES
        return cargo.length_of(self._buffer[self._start :])


class DirectLink:
    """A TCP connection. A call of an actor costs Ray many times as much: see docs/ray.md."""

    def __init__(self, actor: Any, invitation: Invitation) -> None:
        """Raises ``OSError`` if the actor cannot be reached in this way."""
        connection = socket.create_connection(invitation[:2], _CONNECT_SECONDS)
        try:
            connection.sendall(invitation.callers_key)
            actor.serve.remote()
            if not _shows(connection, invitation.actors_key, _GREETING_SECONDS):
                raise ConnectionRefusedError("what answered there is not the actor")
        except BaseException:
            connection.close()
            raise
        self._stream, self.fd = Stream(connection), connection.fileno()
        self.take = self._stream.take

    def send(self, message: bytes) -> bool:
        """Reads while it cannot write, since the actor may be stuck on a long answer.

        Returns whether it did: there may then be answers to take, of which ``fd`` says nothing.
        """
        left, read = memoryview(message), False
        while True:
            with contextlib.suppress(BlockingIOError):
                left = left[self._stream.socket.send(left, socket.MSG_DONTWAIT) :]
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
            self._stream.fill(socket.MSG_DONTWAIT)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # a forked child may hold it open
            self._stream.socket.shutdown(socket.SHUT_RDWR)
        self._stream.socket.close()


class CallLink:
    """A call of the actor for each message. ``fd`` is readable when one has returned."""

    def __init__(self, actor: Any) -> None:
        self._actor = actor
        self._calls: deque[Future[bytes]] = deque()
        self._bell, self._button = socket.socketpair()
        self._button.setblocking(False)
        self.fd = self._bell.fileno()

    def send(self, message: bytes) -> bool:
        self._calls.append(call := self._actor.exchange.remote(message).future())
        call.add_done_callback(self._ring)
        return False

    def fill(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._bell.recv(4096, socket.MSG_DONTWAIT)

    def take(self) -> bytes | None:
        """Raises Ray's error if the actor has died."""
        return self._calls.popleft().result() if self._calls and self._calls[0].done() else None

    def close(self) -> None:
        self._button.close()
        self._bell.close()

    def _ring(self, _: object) -> None:
        with contextlib.suppress(OSError):
            self._button.send(b"!")


def accept(listener: socket.socket, invitation: Invitation) -> Stream:
    """The actor's end of a ``DirectLink``. Nothing is read from a stranger but a wrong key."""
    deadline = time.monotonic() + _GREETING_SECONDS
    while (left := deadline - time.monotonic()) > 0:
        listener.settimeout(left)
        connection = listener.accept()[0]
        if _shows(connection, invitation.callers_key, _CONNECT_SECONDS):
            connection.sendall(invitation.actors_key)
            return Stream(connection)
        connection.close()
    raise TimeoutError("the caller has not connected")


def _shows(connection: socket.socket, key: bytes, seconds: float) -> bool:
    connection.settimeout(seconds)
    shown = b""
    with contextlib.suppress(OSError):
        while len(shown) < len(key) and (more := connection.recv(len(key) - len(shown))):
            shown += more
    return hmac.compare_digest(shown, key)
