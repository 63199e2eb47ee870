"""Makes the descriptors that a worker is given: its pipes, and the memory that it shares."""

from __future__ import annotations

import ctypes
import fcntl
import os
import tempfile

from envloom._util.shared_memory import OWN_NAME

# From the C library, since conda builds its Pythons for an old Linux, without os.memfd_create.
_memfd_create = getattr(ctypes.PyDLL(None), "memfd_create", None)
_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC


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
    fd = -1 if _memfd_create is None else _memfd_create(OWN_NAME.encode(), _CLOSE_ON_EXEC)
    if fd < 0:
        fd, path = tempfile.mkstemp(prefix=OWN_NAME)
        os.unlink(path)
    os.ftruncate(fd, size)
    return past_standard(fd)
