"""The reader of framed messages, which the pipes of workers and the sockets of Ray share."""

import contextlib
import os

import pytest

from envloom._backends.process import wire


def read_in_pieces(data, size, skip_to=None):
    """The messages that an Inbox finds if each read brings `size` bytes."""
    reading, writing = os.pipe()
    inbox, messages = wire.Inbox(reading), []
    if skip_to:
        inbox.skip_to(skip_to)
    with open(reading, "rb"):
        with open(writing, "wb", buffering=0) as pipe:
            for start in range(0, len(data), size):
                pipe.write(data[start : start + size])
                messages += inbox.read()
        with contextlib.suppress(EOFError):  # which is the only way out of this loop
            while True:
                messages += inbox.read()
    return messages


@pytest.mark.parametrize("size", [7, 8, 4096])
def test_messages_come_whole_and_without_nudges(size):
    messages = [b"", b"a", b"", bytes(65_500), b"bc" * 70_000, b"", b"d"]
    data = wire.NUDGE + b"".join(map(wire.frame, messages)) + wire.NUDGE
    assert read_in_pieces(data, size) == messages


@pytest.mark.parametrize("size", [7, 8, 4096])
def test_skipping_finds_its_token_after_a_message_that_was_cut(size):
    stale = bytes(8) + b"\xff" * 70_001  # as lengths, these would be 0 and far too large
    data = stale + wire.frame(b"token") + wire.frame(b"next")
    assert read_in_pieces(data, size, skip_to=b"token") == [b"token", b"next"]
