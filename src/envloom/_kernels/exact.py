"""Arithmetic whose last bit must be NumPy's. In a compiled kernel, ``native`` stands in for each.

Left alone, the compiler makes ``x * x`` of ``x ** 2``, which differs from the C library's ``pow``
for one value in a thousand; it joins a sine and a cosine into ``sincos``, which rounds in its own
way; and it knows nothing of NumPy's float32 sine, which is not the C library's.
"""

from __future__ import annotations

import math

import numpy as np


def sin(x: float) -> float:
    return math.sin(x) if math.isfinite(x) else math.nan


def cos(x: float) -> float:
    return math.cos(x) if math.isfinite(x) else math.nan


def sin_cos(x: float) -> tuple[float, float]:
    """Both. It is faster than two calls where ``x`` nearly always lies within 0.25 of zero."""
    return sin(x), cos(x)


def sin32(x: float) -> np.float32:
    return np.float32(np.sin(np.float32(x)))


def cos32(x: float) -> np.float32:
    return np.float32(np.cos(np.float32(x)))


def square(x: float) -> float:
    """``x ** 2`` of a scalar. ``np.square`` is ``x * x``."""
    return float(np.float64(x) ** 2)


def square32(x: float) -> np.float32:
    return np.float32(np.float32(x) ** 2)


def modulo(x: float, period: float) -> float:
    """For a period above 0."""
    return x % period


def clip(x: float, low: float, high: float) -> float:
    """As ``np.clip``: NaN stays, and ``high`` wins if the bounds cross."""
    x = low if x < low else x
    return high if x > high else x
