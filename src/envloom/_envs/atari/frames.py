"""Turns the emulator's screens into a stack of small frames.

A *screen* is one picture of the emulator. To *pool* a step's last two screens, the older and the
newer, is to take their maximum, which removes flicker. A *frame* is a pooled screen, resized.
"""

from __future__ import annotations

import abc
from typing import TypeAlias

import ale_py
import cv2
import numpy as np
from numpy.typing import NDArray

from envloom._envs.atari.settings import Settings

Pixels: TypeAlias = NDArray[np.uint8]


def resized(screen: Pixels, width: int, height: int) -> Pixels:
    small = cv2.resize(screen, (width, height), interpolation=cv2.INTER_AREA)
    return small  # type: ignore[return-value]


class Stack(abc.ABC):
    """Keeps the latest frames in the array ``stack``, oldest first."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.move_to(np.zeros(shape, np.uint8))

    def move_to(self, stack: Pixels) -> None:
        """Makes this contiguous array the stack, with the frames that it holds."""
        self.stack, self._newest = stack, stack[-1]
        flat, one = stack.reshape(-1).data, self._newest.size
        # Copying the second view to the first moves every frame one place toward the oldest.
        self._shift = flat[: len(flat) - one], flat[one:]

    @abc.abstractmethod
    def capture_older(self) -> None:
        """Keeps the present screen as the older of this step's two."""

    @abc.abstractmethod
    def push(self) -> None:
        """Adds a frame, with the present screen as the newer of this step's two."""

    @abc.abstractmethod
    def push_cut_short(self) -> None:
        """Adds a frame for a step that ended early, with the last pooled screen as the newer."""

    @abc.abstractmethod
    def restart(self, pool: bool) -> None:
        """Fills the stack from the emulator's screen: alone, or pooled with the older one."""

    def save(self) -> tuple[bytes, bytes]:
        return self._pooled_screen().tobytes(), self.stack.tobytes()

    def load(self, pooled: bytes, stack: bytes) -> None:
        screen = np.frombuffer(pooled, np.uint8).reshape(self._pooled_screen().shape)
        self._set_pooled_screen(screen.copy())
        self.stack.reshape(-1)[:] = np.frombuffer(stack, np.uint8)

    @abc.abstractmethod
    def _pooled_screen(self) -> Pixels:
        """The newest frame, before resizing."""

    @abc.abstractmethod
    def _set_pooled_screen(self, pooled: Pixels) -> None:
        """Replaces the pooled screen, and forgets any older screen that was captured."""


class Frames(Stack):
    """The stack for any settings. ``TiledFrames`` is faster for the usual ones."""

    def __init__(self, ale: ale_py.ALEInterface, settings: Settings) -> None:
        height, width = ale.getScreenDims()
        size, colours = settings.size, () if settings.grayscale else (3,)
        super().__init__((settings.frame_stack, size, size, *colours))
        self._grab = ale.getScreenGrayscale if settings.grayscale else ale.getScreenRGB
        # With no frame skip, the older screen stays black, so pooling changes nothing.
        self._older: Pixels = np.zeros((height, width, *colours), np.uint8)
        self._newer, self._pooled = self._older.copy(), self._older.copy()
        self._size = size
        # At the usual size, each band of 5 screen rows makes 2 frame rows, by weights that are
        # exact in binary. So a band that is resized alone gives the same pixels.
        self._bands = size // 2 if 2 * height == 5 * size and width >= size else 0
        self._rows = (-1, width, *colours)

    def capture_older(self) -> None:
        self._grab(self._older)

    def push(self) -> None:
        self._grab(self._newer)
        self._add(self._newer)

    def push_cut_short(self) -> None:
        self._add(self._pooled)

    def restart(self, pool: bool) -> None:
        self._grab(self._pooled)
        if pool:
            np.maximum(self._older, self._pooled, out=self._pooled)
        self._older.fill(0)
        self.stack[:] = resized(self._pooled, self._size, self._size)

    def _add(self, newer: Pixels) -> None:
        before, now = self._pooled, np.maximum(self._older, newer, out=self._newer)
        self._pooled, self._newer = now, before
        front, back = self._shift
        front[:] = back
        if not self._bands:
            self._newest[:] = resized(now, self._size, self._size)
            return
        # Resizing a whole screen costs nearly as much as emulating it, and little of it changes.
        # So only the bands that changed are resized.
        bands = now.reshape(self._bands, -1)
        differs = bands.view(np.uint64) != before.reshape(self._bands, -1).view(np.uint64)
        changed = np.logical_or.reduce(differs, 1).nonzero()[0]
        if count := len(changed):
            small = resized(bands.take(changed, 0).reshape(self._rows), self._size, 2 * count)
            self._newest.reshape(self._bands, -1)[changed] = small.reshape(count, -1)

    def _pooled_screen(self) -> Pixels:
        return self._pooled

    def _set_pooled_screen(self, pooled: Pixels) -> None:
        self._older.fill(0)  # it is nowhere brighter than pooled, so it has no more effect
        self._pooled = pooled
