"""Makes the descriptors that a worker is given: its pipes, and the memory that it shares."""

from __future__ import annotations

import fcntl
import os
import tempfile


def pipe() -> tuple[int, int]:
    reading, writing = os.pipe()
    return past_standard(reading), past_standard(writing)


def past_standard(fd: int) -> int:
    """Moves a descriptor above 2.

    A caller that has closed a standard stream is given that number again, and a worker would then
    print into the descriptor.
    """
    if fd > 2:
        return fd
    moved = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 3)
    os.close(fd)
    return moved


def anonymous_file(size: int) -> int:
    """A descriptor to map as shared memory. The file has no name, so it cannot be left behind."""
    if hasattr(os, "memfd_create"):
        fd = os.memfd_create("envloom")
    else:
        with tempfile.TemporaryFile() as file:
            fd = os.dup(file.fileno())
    os.ftruncate(fd, size)
    return past_standard(fd)
