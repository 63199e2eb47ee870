"""Framed messages over pipes and sockets.

A *frame* is a message behind its length, which takes eight bytes.
"""

from __future__ import annotations

import os
import struct

LENGTH = struct.Struct("<Q")
_USUAL_BYTES = 65536  # what a pipe holds


def frame(message: bytes) -> bytes:
    return LENGTH.pack(len(message)) + message


# Wakes the other side, to look in its mailbox. It is neither a command nor a reply.
_NUDGE_MESSAGE = b"!"
NUDGE = frame(_NUDGE_MESSAGE)


class Inbox:
    """Cuts what comes from a pipe or a socket into frames.

    ``read`` is the simple way to use it. ``fill`` and ``take`` make no copy, which matters for the
    rows that come from a Ray actor.
    """

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._buffer = memoryview(bytearray(_USUAL_BYTES))
        self._start = self._end = 0  # of what has come and has not been taken
        self._skip_until: bytes | None = None

    def fill(self) -> None:
        """Reads once, maybe over the frames taken before. Raises ``EOFError`` at the end."""
        start, end = self._start, self._end
        if start == end:
            self._start = self._end = 0
        elif end == len(self._buffer):
            size = max(2 * (end - start), self._frame_bytes(), len(self._buffer))
            self._use_buffer(size, self._buffer[start:])
        count = os.readv(self.fd, (self._buffer[self._end :],))
        if not count:
            raise EOFError("the connection was closed")
        self._end += count

    def take(self) -> memoryview | None:
        """A view of the next frame, its length included, or ``None`` if it is not whole yet."""
        start = self._start
        stop = start + self._frame_bytes()
        if stop > self._end:
            return None
        self._start = stop
        return self._buffer[start:stop]

    def read(self) -> list[bytes]:
        """Reads once, and returns copies of the messages that are then whole, without nudges."""
        self.fill()
        if self._skip_until is not None:
            self._skip(self._skip_until)
        elif self._end == LENGTH.size and not LENGTH.unpack_from(self._buffer)[0]:
            self._end = 0
            return [b""]  # the usual command, and the usual reply
        messages = []
        while self._start < self._end and not self._skip_until and (whole := self.take()):
            if (message := whole[LENGTH.size :].tobytes()) != _NUDGE_MESSAGE:
                messages.append(message)
        if len(self._buffer) > _USUAL_BYTES and self._start == self._end:
            self._use_buffer(_USUAL_BYTES)  # or one checkpoint would hold its memory for good
        return messages

    def skip_to(self, message: bytes) -> None:
        """Makes ``read`` drop all before ``message``, even if an interrupt has lost some bytes."""
        self._use_buffer(_USUAL_BYTES)
        self._skip_until = frame(message)

    def _skip(self, wanted: bytes) -> None:
        held = self._buffer[: self._end].tobytes()
        if (found := held.find(wanted)) < 0:
            self._use_buffer(_USUAL_BYTES, held[-len(wanted) :])  # which may be its beginning
        else:
            self._start, self._skip_until = found, None

    def _frame_bytes(self) -> int:
        """The size of the next frame, as far as it is known."""
        if self._end - self._start < LENGTH.size:
            return LENGTH.size
        length: int = LENGTH.unpack_from(self._buffer, self._start)[0]
        return LENGTH.size + length

    def _use_buffer(self, size: int, held: bytes | memoryview = b"") -> None:
        buffer = memoryview(bytearray(size))
        buffer[: len(held)] = held
        self._buffer, self._start, self._end = buffer, 0, len(held)
