"""The engine's C interface (gym3's ``libenv.h``), through ctypes. Nothing here checks a value."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from envloom._data.layout import Array
from envloom._util.errors import UsageError

NUM_ACTIONS = 15
FRAME_SHAPE = (64, 64, 3)
PICTURE_SHAPE = (512, 512, 3)
LIBRARY = Path("data", "prebuilt", "libenv.dylib" if sys.platform == "darwin" else "libenv.so")
ASSETS = Path("data", "assets")

_UINT8, _INT32 = 1, 2  # of enum libenv_dtype
_MOST_STATE_BYTES = 2**20  # as much as the engine's own Python package allows


class _Option(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char * 128),
        ("dtype", ctypes.c_int),
        ("count", ctypes.c_int),
        ("data", ctypes.c_char_p),
    )


class _Options(ctypes.Structure):
    _fields_ = (("items", ctypes.POINTER(_Option)), ("count", ctypes.c_int))


class _Buffers(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_void_p) for name in ("ob", "rew", "first", "info", "ac"))


@functools.cache
def load(folder: Path) -> ctypes.CDLL:
    """Opens the library, which is cheap: it reads its images when the first handle is made."""
    try:
        library = ctypes.CDLL(str(folder / LIBRARY))
    except OSError as error:
        raise UsageError(
            f"the Procgen engine in {folder} cannot be loaded ({error}). It needs an x86-64 "
            "system with glib: run `apt-get install libglib2.0-0` or `dnf install glib2`"
        ) from None
    # A step is too short to be worth giving up the GIL, which adds 1.5% to one of Starpilot.
    library.libenv_act = ctypes.PyDLL(str(folder / LIBRARY)).libenv_act  # type: ignore[attr-defined]
    pointer, integer = ctypes.c_void_p, ctypes.c_int
    signatures: dict[str, tuple[Any, ...]] = {
        "libenv_make": (pointer, integer, _Options),
        "libenv_set_buffers": (None, pointer, ctypes.POINTER(_Buffers)),
        "libenv_act": (None, pointer),
        "libenv_observe": (None, pointer),
        "libenv_close": (None, pointer),
        "get_state": (integer, pointer, integer, pointer, integer),
        "set_state": (None, pointer, integer, ctypes.c_char_p, integer),
    }
    for name, (result, *arguments) in signatures.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


@functools.cache
def read_images(folder: Path) -> None:
    """Has the engine read its images now. The first handle of a process takes seconds for that."""
    Handle(folder, {"env_name": "bigfish", "start_level": 0}).close()


class Handle:
    """``count`` games, which the engine steps in the calling thread. They need no first reset.

    The attributes are the buffers that the engine reads and writes, with one row per game.

    Attributes:
        act: Steps every game with its ``action``. A game that ends starts anew in the same call.
        ended: The last ``act`` ended an episode, so that ``frames`` shows the next one.
        won: The last ``act`` completed a level.
    """

    def __init__(
        self, folder: Path, options: Mapping[str, bool | int | str], count: int = 1
    ) -> None:
        self._library = library = load(folder)
        self.frames = np.zeros((count, *FRAME_SHAPE), np.uint8)
        self.frame_bytes = self.frames.data.cast("B")
        self.action = np.zeros(count, np.int32).data
        self.reward = np.zeros(count, np.float32).data
        self.ended = np.zeros(count, np.uint8).data
        self.won = np.zeros(count, np.uint8).data
        self.level = np.zeros(count, np.int32).data
        self._infos: list[Any] = [np.zeros(count, np.int32), self.won, self.level]
        if options.get("render_human"):
            self._infos.append(np.zeros((count, *PICTURE_SHAPE), np.uint8))

        fixed = {"num_actions": NUM_ACTIONS, "num_threads": 0}
        given = {**options, **fixed, "resource_root": f"{folder / ASSETS}{os.sep}"}
        items = [_option(name, value) for name, value in given.items()]
        packed = _Options((_Option * len(items))(*items), len(items))
        self._pointer = ctypes.c_void_p(library.libenv_make(count, packed))
        self._free = weakref.finalize(self, library.libenv_close, self._pointer)
        self._free.atexit = False  # another thread may still be stepping
        self.act: Callable[[], None] = functools.partial(library.libenv_act, self._pointer)

        tables = [_rows(self.frames), _rows(*self._infos), _rows(self.action)]
        frames, infos, actions = map(_address, tables)
        buffers = _Buffers(frames, _address(self.reward), _address(self.ended), infos, actions)
        library.libenv_set_buffers(self._pointer, buffers)

    def picture(self) -> Array:
        """The first game, drawn large. Only for a handle made with ``render_human``."""
        self._library.libenv_observe(self._pointer)
        return np.array(self._infos[-1][0])

    def get_state(self) -> bytes:
        buffer = np.empty(_MOST_STATE_BYTES, np.uint8)
        size = self._library.get_state(self._pointer, 0, _address(buffer), buffer.size)
        return buffer[:size].tobytes()

    def set_state(self, state: bytes) -> None:
        """Restores the first game. The engine also rewrites its row of every buffer."""
        self._library.set_state(self._pointer, 0, state, len(state))

    def close(self) -> None:
        """Nothing but ``close`` may be called afterwards."""
        self._free()


def _option(name: str, value: bool | int | str) -> _Option:
    if isinstance(value, str):
        text = os.fsencode(value)
        return _Option(name.encode(), _UINT8, len(text), text)
    if isinstance(value, bool):
        return _Option(name.encode(), _UINT8, 1, bytes([value]))
    return _Option(name.encode(), _INT32, 1, value.to_bytes(4, sys.byteorder, signed=True))


def _address(buffer: Any) -> int:
    return int(np.asarray(buffer).ctypes.data)


def _rows(*buffers: Any) -> Array:
    """The addresses of all the rows of these buffers, as the table that the engine expects."""
    starts = [(_address(buffer), np.asarray(buffer).strides[0], len(buffer)) for buffer in buffers]
    return np.array([at + i * size for at, size, n in starts for i in range(n)], np.uintp)
