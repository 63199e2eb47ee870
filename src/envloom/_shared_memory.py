"""Tells the objects that several processes see at once, which must never be copied."""

from __future__ import annotations

import ctypes
import mmap
import sys
from typing import Any

import numpy as np


def is_shared(value: Any) -> bool:
    """Whether this is a manager's proxy, or an array or tensor in shared or mapped memory."""
    while issubclass(type(value), np.ndarray | memoryview):
        value = value.obj if type(value) is memoryview else value.base
    kind = type(value)
    if issubclass(kind, ctypes.Array):
        return hasattr(value, "_wrapper")  # from multiprocessing's Array or RawArray
    if (torch := sys.modules.get("torch")) and issubclass(kind, torch.Tensor):
        return bool(value.is_cpu and value.layout is torch.strided and value.is_shared())
    managers = sys.modules.get("multiprocessing.managers")
    return kind is mmap.mmap or bool(managers and issubclass(kind, managers.BaseProxy))
