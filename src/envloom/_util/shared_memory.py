"""Recognises memory that several processes share, and protects it from a trial.

Such memory belongs to no single env, so a save must neither copy it nor write to it.
"""

from __future__ import annotations

import ctypes
import mmap
import re
import sys
from pathlib import Path
from typing import Any

import numpy as np

OWN_NAME = "envloom-shared-memory"  # how the list of a process's mappings shows envloom's own
_WRITABLE_AND_SHARED = re.compile(r"^(\w+)-(\w+) rw-s (\w+) \S+ \d+ +(.*)$", re.MULTILINE)
_MOST_COPIED = 2**28  # bytes of one mapping
_FIXED, _MOVE_TO_FIXED = 0x10, 3  # MAP_FIXED; MREMAP_MAYMOVE | MREMAP_FIXED


def is_shared(value: Any) -> bool:
    """Whether this is a manager's proxy, or an array or tensor in shared or mapped memory."""
    while issubclass(type(value), np.ndarray | memoryview):
        value = value.obj if type(value) is memoryview else value.base
    kind = type(value)
    if issubclass(kind, ctypes.Array):
        # multiprocessing's Array and RawArray are plain ctypes arrays but for this private
        # attribute. Without it they would count as not shared, and a save would compare them.
        return hasattr(value, "_wrapper")
    if (torch := sys.modules.get("torch")) and issubclass(kind, torch.Tensor):
        return bool(value.is_cpu and value.layout is torch.strided and value.is_shared())
    managers = sys.modules.get("multiprocessing.managers")
    return kind is mmap.mmap or bool(managers and issubclass(kind, managers.BaseProxy))


def make_private() -> None:
    """Replaces each shared mapping by a private copy at the same address, on Linux only.

    Whatever this process then writes there is seen by no other process.
    """
    if sys.platform != "linux":
        return
    libc, address, size_t = ctypes.CDLL(None), ctypes.c_void_p, ctypes.c_size_t
    libc.mmap.argtypes, libc.mmap.restype = [address, size_t, *[ctypes.c_int] * 3, size_t], address
    libc.mremap.argtypes = [address, size_t, size_t, ctypes.c_int, address]
    access = mmap.PROT_READ | mmap.PROT_WRITE
    mappings = Path("/proc/self/maps").read_text(errors="replace")
    for first, last, offset, name in _WRITABLE_AND_SHARED.findall(mappings):
        start, size = int(first, 16), int(last, 16) - int(first, 16)
        # envloom's own memory is how this process answers. A copy of a semaphore that is held
        # just now would never be released.
        if OWN_NAME in name or name.startswith("/dev/shm/sem."):
            continue
        if Path(name).is_file():
            with open(name, "rb") as file:
                flags = mmap.MAP_PRIVATE | _FIXED
                libc.mmap(start, size, access, flags, file.fileno(), int(offset, 16))
        elif name.endswith("(deleted)") and size <= _MOST_COPIED:  # there is no file to map again
            copy = libc.mmap(None, size, access, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
            ctypes.memmove(copy, start, size)
            libc.mremap(copy, size, size, _MOVE_TO_FIXED, start)
