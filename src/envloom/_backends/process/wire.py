"""Messages over pipes, and shared memory with no name."""

from __future__ import annotations

import fcntl
import os
import signal
import struct
import tempfile
from collections.abc import Sequence

DUMP_STACK = signal.SIGUSR2  # makes a worker report where it is

_LENGTH = struct.Struct("<Q")
_CHUNK = 65536

# The empty message is the usual one: "step all your envs" one way, "done, no objects" the other.
EMPTY = _LENGTH.pack(0)
# Wakes the other side, to look in the mailbox. It gets no reply, and is no reply.
_NUDGE_PAYLOAD = b"!"
NUDGE = _LENGTH.pack(1) + _NUDGE_PAYLOAD


def frame(payload: bytes) -> bytes:
    return _LENGTH.pack(len(payload)) + payload


def ints(numbers: Sequence[int]) -> bytes:
    return struct.pack(f"{len(numbers)}i", *numbers)


class Inbox:
    """Cuts what comes from a pipe into messages."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._buffer = bytearray()
        self._skip_until: bytes | None = None

    def read(self) -> list[bytes]:
        """The messages that one read completes. Raises ``EOFError`` once the pipe is closed."""
        data = os.read(self.fd, _CHUNK)
        buffer = self._buffer
        if not buffer and self._skip_until is None:
            if data == EMPTY:
                return [b""]
            if data == NUDGE:
                return []
        if not data:
            raise EOFError
        buffer += data
        if self._skip_until is not None:
            found = buffer.find(self._skip_until)
            if found < 0:
                del buffer[: -len(self._skip_until)]
                return []
            del buffer[:found]
            self._skip_until = None
        messages = []
        while len(buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
            if len(buffer) < end:
                break
            messages.append(bytes(buffer[_LENGTH.size : end]))
            del buffer[:end]
        return [message for message in messages if message != _NUDGE_PAYLOAD]

    def skip_to(self, message: bytes) -> None:
        """Drops all before ``message``. This works even if an interrupt has lost some bytes."""
        self._buffer.clear()
        self._skip_until = frame(message)


def pipe() -> tuple[int, int]:
    reading, writing = os.pipe()
    return past_standard(reading), past_standard(writing)


def past_standard(fd: int) -> int:
    """In a caller with a closed standard stream, a worker would take this descriptor for it."""
    if fd > 2:
        return fd
    moved = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 3)
    os.close(fd)
    return moved


def anonymous_file(size: int) -> int:
    """A descriptor to map. The file has no name, so it cannot outlive the processes."""
    if hasattr(os, "memfd_create"):
        fd = os.memfd_create("envloom")
    else:
        with tempfile.TemporaryFile() as file:
            fd = os.dup(file.fileno())
    os.ftruncate(fd, size)
    return past_standard(fd)
