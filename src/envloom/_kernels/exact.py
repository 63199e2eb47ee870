"""Arithmetic for the built-in kernels, which must round as NumPy does, to the last bit.

Left alone, the compiler would round differently in three ways. It turns ``x ** 2`` into ``x * x``,
which differs from the C library's ``pow`` for one value in a thousand. It joins a sine and a cosine
into ``sincos``, which rounds in its own way. And it does not know NumPy's float32 sine, which is
not the C library's. So the functions here define the results, and compiled code calls what
``numba_internals.REPLACEMENTS`` has in their place.
"""

from __future__ import annotations

import math
import platform
from typing import Any

import numpy as np

from envloom._kernels.intrinsics import fma


def sin(x: float) -> float:
    return math.sin(x) if math.isfinite(x) else math.nan


def cos(x: float) -> float:
    return math.cos(x) if math.isfinite(x) else math.nan


def sin_cos(x: float) -> tuple[float, float]:
    """Compiled, this is faster than two calls if ``x`` nearly always lies within 0.25 of zero."""
    return sin(x), cos(x)


def sin32(x: float) -> np.float32:
    return np.float32(np.sin(np.float32(x)))


def cos32(x: float) -> np.float32:
    return np.float32(np.cos(np.float32(x)))


def pow_two(x: float) -> float:
    """``pow(x, 2)`` of the C library."""
    return float(np.float64(x) ** 2)


def square(x: float) -> float:
    """``x ** 2`` of a NumPy scalar. That is not ``np.square``, which is ``x * x``."""
    return pow_two(x)


def square32(x: float) -> np.float32:
    return np.float32(np.float32(x) ** 2)


def modulo(x: float, period: float) -> float:
    """The period must be above 0."""
    return x % period


def clip(x: float, low: float, high: float) -> float:
    """As ``np.clip``: NaN stays, and ``high`` wins if the bounds cross."""
    x = low if x < low else x
    return high if x > high else x


def _fast_modulo(x: float, period: float) -> float:
    # With the right quotient this rounds once, as `%` does, in a fraction of fmod's time.
    if abs(x) < 1e9 * period:
        rest = fma(-math.floor(x / period), period, x)
        if 0 < rest < period:
            return rest
    return x % period


def _fast_square(x: float) -> float:
    # glibc's `pow` errs by at most 0.54 units in the last place. So it equals the rounded product,
    # unless the true square lies nearly halfway between two floats. `fma` gives the product's
    # rounding error. If 1.1 times that error still rounds away, the square is far from halfway.
    product = x * x
    if product > 1e-200 and product + 1.1 * fma(x, x, -product) == product:
        return product
    return pow_two(x)


# Taylor's coefficients, from the powers 13 and 12 down to 3 and 4.
_SINE = tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(6, 0, -1))
_COSINE = tuple((-1) ** n / math.factorial(2 * n) for n in range(6, 1, -1))


def _fast_sin_cos(x: float) -> tuple[float, float]:
    # glibc errs by at most 0.55 units in the last place. As in `_fast_square`, a result is kept
    # only if it is far from halfway between two floats, where glibc too must round to it. The
    # factors of 1.12 leave room for glibc's error, and for the rounding of the series' tails.
    if not 1e-50 < abs(x) < 0.25:
        return sin(x), cos(x)
    z, odd, even = x * x, _SINE[0], _COSINE[0]
    for index in range(1, len(_SINE)):
        odd = fma(odd, z, _SINE[index])
    for index in range(1, len(_COSINE)):
        even = fma(even, z, _COSINE[index])
    tail = x * z * odd
    sine = x + tail
    if sine + (1.12 + 3 * z) * (x - sine + tail) != sine:
        sine = sin(x)
    head = 1 - z / 2
    tail = (1 - head - z / 2) - fma(x, x, -z) / 2 + z * z * even
    cosine = head + tail
    if cosine + 1.12 * (head - cosine + tail) != cosine:
        cosine = cos(x)
    return sine, cosine


# Functions that give the same bits in less time. They work only in compiled code.
SHORT_CUTS: dict[Any, Any] = {modulo: _fast_modulo}
if platform.libc_ver()[0] == "glibc":  # these two rely on its bounds of error
    SHORT_CUTS |= {square: _fast_square, sin_cos: _fast_sin_cos}
