"""Copies one large array at every step, into recycled memory."""

from __future__ import annotations

import weakref
from collections.abc import Callable

import numpy as np

from envloom._data.layout import Array

_LARGE = 64 * 1024  # bytes
_BLOCKS = 4  # this step's rows, those of the Step that the user still has, their prev_obs, a spare
_PAGE = 4096


def copier(source: Array) -> Callable[[], Array]:
    """A function that does what ``source.copy`` does."""
    return source.copy if source.nbytes < _LARGE or source.dtype.hasobject else _Blocks(source).copy


class _Blocks:
    """A few blocks of memory for the copies. One is recycled once no array refers to it.

    Plain ``copy`` is slow for two reasons. malloc gives large blocks back to the system, so every
    page of a new one faults. It also places successive page-sized blocks, such as Procgen's frames,
    16 bytes apart within a page, and glibc copies between those ten times more slowly on AMD's
    Zen 3. If the user holds every block, we fall back to plain ``copy``.
    """

    def __init__(self, source: Array) -> None:
        self._source = source
        self._blocks: list[tuple[bytearray, int]] = []
        self._users: list[Callable[[], Array | None]] = []

    def copy(self) -> Array:
        source, users, index = self._source, self._users, 0
        for user in users:
            if user() is None:
                break
            index += 1
        else:
            if index == _BLOCKS:
                return source.copy()
            block = bytearray(source.nbytes + _PAGE)
            address = np.frombuffer(block, np.uint8).ctypes.data
            self._blocks[index:] = [(block, (_PAGE // 2 - address) % _PAGE)]
        # Every view of this array has it as its base, so the weak reference outlives them all.
        array: Array = np.ndarray(source.shape, source.dtype, *self._blocks[index])
        users[index : index + 1] = [weakref.ref(array)]
        array[...] = source
        return array
