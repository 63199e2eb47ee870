"""From the emulator's screens to a stack of small frames."""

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
    """Frames, oldest first. Each is the maximum of a step's last two screens, resized."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.keep_in(np.zeros(shape, np.uint8))

    def keep_in(self, stack: Pixels) -> None:
        """Makes this contiguous array the stack, with the frames that it holds."""
        self.stack, self._newest = stack, stack[-1]
        flat, one = stack.reshape(-1).data, self._newest.size
        self._shift = flat[: len(flat) - one], flat[one:]

    @abc.abstractmethod
    def see_older(self) -> None:
        """The emulator shows a step's last screen but one."""

    @abc.abstractmethod
    def push(self) -> None:
        """The emulator shows a step's last screen. Adds a frame."""

    @abc.abstractmethod
    def push_unseen(self) -> None:
        """Adds a frame for a step that was cut short. The last pooled screen stands for its own."""

    @abc.abstractmethod
    def restart(self, pool: bool) -> None:
        """Fills the stack from the emulator's screen: alone, or pooled with the older one."""

    def save(self) -> tuple[bytes, bytes]:
        return self._pooled_screen().tobytes(), self.stack.tobytes()

    def load(self, pooled: bytes, stack: bytes) -> None:
        self._keep(np.frombuffer(pooled, np.uint8).reshape(self._pooled_screen().shape).copy())
        self.stack.reshape(-1)[:] = np.frombuffer(stack, np.uint8)

    @abc.abstractmethod
    def _pooled_screen(self) -> Pixels:
        """The newest frame, before resizing."""

    @abc.abstractmethod
    def _keep(self, pooled: Pixels) -> None:
        """Makes this the pooled screen."""


class Frames(Stack):
    """For any settings."""

    def __init__(self, ale: ale_py.ALEInterface, settings: Settings) -> None:
        height, width = ale.getScreenDims()
        size, colours = settings.size, () if settings.grayscale else (3,)
        super().__init__((settings.frame_stack, size, size, *colours))
        self._grab = ale.getScreenGrayscale if settings.grayscale else ale.getScreenRGB
        self._older: Pixels = np.zeros((height, width, *colours), np.uint8)  # 0 with no frame skip
        self._newer, self._pooled = self._older.copy(), self._older.copy()
        self._size = size
        # Each 5 rows of the screen make 2 of the frame, by weights that are exact in binary.
        self._bands = size // 2 if 2 * height == 5 * size and width >= size else 0
        self._rows = (-1, width, *colours)

    def see_older(self) -> None:
        self._grab(self._older)

    def push(self) -> None:
        self._grab(self._newer)
        self._add(self._newer)

    def push_unseen(self) -> None:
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
        bands = now.reshape(self._bands, -1)
        differs = bands.view(np.uint64) != before.reshape(self._bands, -1).view(np.uint64)
        changed = np.logical_or.reduce(differs, 1).nonzero()[0]
        if count := len(changed):
            small = resized(bands.take(changed, 0).reshape(self._rows), self._size, 2 * count)
            self._newest.reshape(self._bands, -1)[changed] = small.reshape(count, -1)

    def _pooled_screen(self) -> Pixels:
        return self._pooled

    def _keep(self, pooled: Pixels) -> None:
        self._older.fill(0)  # it is nowhere brighter than pooled, so it has no more effect
        self._pooled = pooled
