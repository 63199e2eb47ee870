"""From the emulator's screens to a stack of small frames."""

from __future__ import annotations

from typing import TypeAlias

import cv2
import numpy as np
from numpy.typing import NDArray

from envloom._sources.atari.settings import Settings

Pixels: TypeAlias = NDArray[np.uint8]


class Frames:
    """The caller fills ``older`` and ``newer`` with screens, then calls ``push`` or ``restart``.

    Attributes:
        older: The last screen but one of a step. All zeros if steps are one frame long.
        newer: The last screen of a step. It is another array after each call.
        pooled: The newest frame of the stack, before resizing.
        stack: Oldest frame first.
    """

    def __init__(self, height: int, width: int, settings: Settings) -> None:
        size, colours = settings.size, () if settings.grayscale else (3,)
        self.older: Pixels = np.zeros((height, width, *colours), np.uint8)
        self.newer: Pixels = self.older.copy()
        self.pooled: Pixels = self.older.copy()
        self._size = size
        # Each 5 rows of the screen make 2 of the frame, by weights that are exact in binary.
        self._bands = size // 2 if 2 * height == 5 * size and width >= size else 0
        self._rows = (-1, width, *colours)
        self.keep_in(np.zeros((settings.frame_stack, size, size, *colours), np.uint8))

    def keep_in(self, stack: Pixels) -> None:
        """Makes this contiguous array the stack, with the frames that it holds."""
        self.stack, self._newest = stack, stack[-1]
        flat, one = stack.reshape(-1).data, self._newest.size
        self._shift = flat[: len(flat) - one], flat[one:]
        if self._bands:
            self._newest_bands = self._newest.reshape(self._bands, -1)

    def restart(self) -> None:
        """Fills the whole stack with ``newer``."""
        self.older.fill(0)
        self.pooled, self.newer = self.newer, self.pooled
        self.stack[:] = self._resized(self.pooled, self._size)

    def push(self) -> None:
        """Adds the maximum of ``older`` and ``newer`` to the stack."""
        before, now = self.pooled, np.maximum(self.older, self.newer, out=self.newer)
        self.pooled, self.newer = now, before
        front, back = self._shift
        front[:] = back
        if not self._bands:
            self._newest[:] = self._resized(now, self._size)
            return
        # Resizing a whole screen costs nearly as much as emulating it, and little of it changes.
        bands = now.reshape(self._bands, -1)
        differs = bands.view(np.uint64) != before.reshape(self._bands, -1).view(np.uint64)
        changed = np.logical_or.reduce(differs, 1).nonzero()[0]
        if count := len(changed):
            small = self._resized(bands.take(changed, 0).reshape(self._rows), 2 * count)
            self._newest_bands[changed] = small.reshape(count, -1)

    def save(self) -> tuple[bytes, bytes]:
        return self.pooled.tobytes(), self.stack.tobytes()

    def load(self, pooled: bytes, stack: bytes) -> None:
        self.older.fill(0)  # it is nowhere brighter than pooled, so it has no more effect
        self.pooled.reshape(-1)[:] = np.frombuffer(pooled, np.uint8)
        self.stack.reshape(-1)[:] = np.frombuffer(stack, np.uint8)

    def _resized(self, screen: Pixels, height: int) -> Pixels:
        size = (self._size, height)
        return cv2.resize(screen, size, interpolation=cv2.INTER_AREA)  # type: ignore[return-value]
