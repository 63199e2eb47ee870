"""Makes malloc keep the memory of one reply for the next."""

from __future__ import annotations

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # glibc's names for them, in mallopt
_KEPT_BYTES = 32 * 2**20


def keep_freed_memory() -> None:
    """Changes malloc for the whole process, so only the server's own processes may call it.

    By default glibc hands large blocks back to the kernel as they are freed. Every copy of a batch
    of images then faults its pages in again, which in a virtual machine takes ten times as long as
    the copy.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_THRESHOLD, _KEPT_BYTES)
        mallopt(_TRIM_THRESHOLD, 2 * _KEPT_BYTES)
