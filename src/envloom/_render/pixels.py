"""Resizes pictures with NumPy alone, so that the terminal view needs no other package."""

from __future__ import annotations

import numpy as np

from envloom._data.layout import Array


def resized(frame: Array, height: int, width: int) -> Array:
    """uint8 ``[height, width, 3]``. Shrinking averages, to keep thin lines; growing repeats."""
    if frame.shape[:2] == (height, width):
        return frame
    tops = np.arange(height) * frame.shape[0] // height
    lefts = np.arange(width) * frame.shape[1] // width
    # When growing, a start repeats, and reduceat then gives the one pixel at that start.
    sums = np.add.reduceat(np.add.reduceat(frame, tops, 0, np.uint32), lefts, 1, np.uint64)
    counts = np.outer(
        np.diff(tops, append=frame.shape[0]).clip(1), np.diff(lefts, append=frame.shape[1]).clip(1)
    )
    means: Array = np.rint(sums / counts[..., None]).astype(np.uint8)
    return means
