"""Arithmetic for the built-in kernels, which must round as NumPy does, to the last bit.

Left alone, the compiler would round differently in three ways. It turns ``x ** 2`` into ``x * x``,
which differs from the C library's ``pow`` for one value in a thousand. It joins a sine and a cosine
into ``sincos``, which rounds in its own way. And it does not know NumPy's float32 sine, which is
not the C library's. So the functions here define the results, and compiled code calls what
``numba_internals.REPLACEMENTS`` has in their place.
"""

from __future__ import annotations

import functools
import math
import platform
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from envloom._kernels.intrinsics import fma, next_uint32
from envloom._kernels.kernel import Unsupported

STACK_SIZE = 64  # more levels than `pairwise_sum` can ever need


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


def integer_below(count: int, rng: Any) -> int:
    """``rng.integers(count)`` for a small count above 1, by Lemire's method as in NumPy."""
    while True:
        product = int(np.int64(next_uint32(rng.bit_generator))) * count
        if product & 0xFFFFFFFF >= 2**32 % count:
            return product >> 32


def clip(x: float, low: float, high: float) -> float:
    """As ``np.clip``: NaN stays, and ``high`` wins if the bounds cross."""
    x = low if x < low else x
    return high if x > high else x


def rounded(x: float, narrow: bool) -> float:
    """Rounds to float32 if ``narrow``. A sum or product of two float32s then has float32's bits."""
    return np.float64(np.float32(x)) if narrow else x


def pairwise_sum(values: Any, stack: Any, narrow: bool) -> float:
    """``np.sum`` of contiguous values, in float32 if ``narrow``. ``stack`` is room to work in.

    NumPy halves the values until at most 128 are left. Numba cannot cache a recursive function, so
    this finds each such block from the top, and keeps the sums of left halves on the stack.
    """
    start, total = 0, 0.0
    while start < len(values):
        low, size, depth, rights = 0, len(values), 0, 0
        while size > 128:
            half, depth = size // 16 * 8, depth + 1
            if start < low + half:
                size, rights = half, 0
            else:
                low, size, rights = low + half, size - half, rights + 1
        # A block is added up in eight lanes, which are joined in pairs. The rest comes last.
        total, whole = 0.0, size // 8 * 8
        if whole:
            for lane in range(8):
                stack[lane] = values[start + lane]
            for index in range(8, whole):
                stack[index % 8] = rounded(stack[index % 8] + values[start + index], narrow)
            for pair in range(7):
                stack[8 + pair] = total = rounded(stack[2 * pair] + stack[2 * pair + 1], narrow)
        for index in range(whole, size):
            total = rounded(total + values[start + index], narrow)
        for level in range(rights):
            total = rounded(stack[16 + depth - level] + total, narrow)
        stack[16 + depth - rights] = total
        start += size
    return 0.0 + total


def multiply_add(a: float, b: float, c: float, fused: int) -> float:
    return fma(a, b, c) if fused else a * b + c


@functools.cache
def dot_is_fused() -> bool:
    """For ``multiply_add``, to follow ``np.linalg.norm`` of two or three values. BLAS decides."""
    return _is_fused("dot", np.dot, (2, 3))


@functools.cache
def einsum_is_fused() -> bool:
    """For ``multiply_add``, to follow a weighted sum of the rows of three columns."""
    return _is_fused(
        "einsum", lambda a, b: np.einsum("i,ij->j", a, np.tile(b[:, None], 3))[0], (2, 14)
    )


def _is_fused(name: str, product: Callable[[Any, Any], Any], sizes: tuple[int, ...]) -> bool:
    rng, fits = np.random.default_rng(0), {False, True}
    for size in sizes * 16:
        a, b = rng.normal(size=(2, size))
        plain = fused = 0.0
        for x, y in zip(a.tolist(), b.tolist(), strict=True):
            plain, fused = x * y + plain, float(Fraction(x) * Fraction(y) + Fraction(fused))
        result = product(a, b)
        fits &= {way for way, total in ((False, plain), (True, fused)) if total == result}
    if not fits:
        raise Unsupported(f"the {name} of the NumPy installed here adds in an unknown order")
    return fits.pop()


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
