"""Normalises a batch's rows in compiled code, to the same bits as ``Scaler`` does with NumPy.

NumPy needs some forty calls for that, which take a quarter as long as a step of 16 HalfCheetahs,
and seven times as long as one of 64 CartPoles.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from envloom._data.layout import Array, Layout
from envloom._data.normalize.columns import NormalizedRows
from envloom._data.normalize.normalizer import Normalizer
from envloom._data.normalize.scaler import Scaler
from envloom._data.normalize.settings import Normalize
from envloom._data.normalize.statistics import ACTED_ON, EPSILON, RETURN, STEPPED, Moments
from envloom._data.rows import AUTO_RESET, DONE, Rows

_FLOAT32 = np.dtype(np.float32)
_NOT_ENDED = bytes(np.flatnonzero(~AUTO_RESET).tolist())


def scaler_beside_kernel(given: Normalize | Normalizer, layout: Layout, size: int) -> Scaler:
    """For a process that steps a kernel, and so has paid for loading Numba."""
    # Numba lacks these. On Windows, longdouble's dtype equals float64's, so the types are compared.
    foreign = any(leaf.dtype.type in (np.float16, np.longdouble) for leaf in layout.leaves)
    return (Scaler if foreign else CompiledScaler)(given, layout, size)


class CompiledScaler(Scaler):
    def __init__(self, given: Normalize | Normalizer, layout: Layout, size: int) -> None:
        super().__init__(given, layout, size)
        self._every = np.arange(size, dtype=np.int64)
        self._scale_rewards = _rewards_function()
        self._plans = []
        for name, index in self._leaves:
            leaf = layout.leaves[index]
            function = _leaf_function(leaf.dtype, len(leaf.shape))
            self._plans.append((name, index, leaf.dtype, (3, *leaf.shape), function))

    def moved(self, rows: Rows, keys: Array | None) -> Rows:
        # The compiled functions check nothing, so each array is put in the form that they expect.
        dense, moments, counts = np.ascontiguousarray, self._statistics.moments, self._counts
        settings, flags = self._settings, dense(rows.flags, np.uint8)
        ended = flags.tobytes().translate(None, _NOT_ENDED)  # 2 us faster than NumPy
        obs = list(rows.obs)
        final = list(rows.final_obs) if ended else obs
        for name, index, dtype, shape, scale_leaf in self._plans:
            raw, raw_final, old = obs[index], final[index], moments[name]
            new, obs[index] = np.empty(shape), np.empty(raw.shape, _FLOAT32)
            obs.append(raw)
            if ended:
                final[index] = np.empty(raw.shape, _FLOAT32)
                final.append(raw_final)
            new[0], new[1] = old.mean, old.var
            given = dense(raw, dtype), dense(raw_final, dtype), flags, counts, settings.clip
            seen = scale_leaf(*given, old.seen, new, obs[index], final[index])
            if counts:
                moments[name] = Moments(seen, new[0], new[1], new[2])
        reward = rows.reward
        if settings.reward:
            paid, reward, new = dense(reward, np.float64), np.empty(len(flags)), np.empty(3)
            seen, new[0], new[1], _ = moments[RETURN]
            keys = self._every if keys is None else dense(keys, np.int64)
            kept = keys, self._returns, settings.gamma
            seen = self._scale_rewards(paid, *kept, flags, counts, settings.clip, seen, new, reward)
            if counts:
                moments[RETURN] = Moments(seen, new[0], new[1], new[2])
        return NormalizedRows(rows, obs, final, reward)


@functools.cache
def _leaf_function(dtype: np.dtype[Any], axes: int) -> Callable[..., float]:
    from envloom._kernels.jit import compile_function  # imports Numba

    raw, moments, scaled = (np.zeros((1,) * (axes + 1), x) for x in (dtype, np.float64, _FLOAT32))
    flags = np.zeros(1, np.uint8)
    return compile_function(_scale_leaf, raw, raw, flags, True, 0.0, 0.0, moments, scaled, scaled)


@functools.cache
def _rewards_function() -> Callable[..., float]:
    from envloom._kernels.jit import compile_function  # imports Numba

    floats, keys, flags = (np.zeros(1, dtype) for dtype in (np.float64, np.int64, np.uint8))
    arguments = floats, keys, floats, 0.0, flags, True, 0.0, 0.0, floats, floats
    return compile_function(_scale_rewards, *arguments)


def _scale_leaf(
    raw: Array,
    raw_final: Array,
    flags: Array,
    counts: bool,
    clip: float,
    seen: float,
    moments: Array,
    obs: Array,
    final: Array,
) -> float:
    """Counts one leaf as ``_count`` does, and fills ``obs`` and ``final``, which may be one."""
    shape = len(flags), moments.size // 3
    values, table = raw.reshape(shape), moments.reshape((3, shape[1]))
    final_values = raw_final.reshape(shape)
    scaled, final_scaled = obs.reshape(shape), final.reshape(shape)
    seen = _count(values, flags, ACTED_ON, counts, seen, table)
    for row in range(shape[0]):
        ended = AUTO_RESET[flags[row]]
        for item in range(shape[1]):
            mean, std = table[0, item], table[2, item]
            value = scaled[row, item] = _clipped((values[row, item] - mean) / std, clip)
            if ended:
                value = _clipped((final_values[row, item] - mean) / std, clip)
            final_scaled[row, item] = value
    return seen


def _scale_rewards(
    reward: Array,
    keys: Array,
    returns: Array,
    gamma: float,
    flags: Array,
    counts: bool,
    clip: float,
    seen: float,
    moments: Array,
    scaled: Array,
) -> float:
    """Carries ``returns`` on, counts them as ``_count`` does, and fills ``scaled``."""
    rows = len(flags)
    for row in range(rows if counts else 0):
        scaled[row] = total = returns[keys[row]] * gamma + reward[row]
        returns[keys[row]] = total if STEPPED[flags[row]] and not flags[row] & DONE else 0.0
    seen = _count(scaled.reshape((rows, 1)), flags, STEPPED, counts, seen, moments.reshape((3, 1)))
    for row in range(rows):
        scaled[row] = _clipped(reward[row] / moments[2], clip)
    return seen


def _count(
    values: Array, flags: Array, wanted: Array, counts: bool, seen: float, table: Array
) -> float:
    """``Moments.updated``, for the rows whose flags are ``wanted``. Returns the new ``seen``.

    Args:
        table: Its rows are the mean, the variance and the deviation. The last need not be given.
    """
    rows, items = values.shape
    chosen, number = np.empty(rows, np.bool_), 0
    for row in range(rows):
        chosen[row] = counts and wanted[flags[row]]
        number += chosen[row]
    if number:
        sums, squares, finite = np.zeros(items), np.zeros(items), True
        for row in range(rows):
            for item in range(items if chosen[row] else 0):
                error = values[row, item] - table[0, item]
                sums[item] += error
                squares[item] += error * error
        for item in range(items):
            finite &= math.isfinite(squares[item])
        for item in range(0 if finite else items):
            kept, sums[item], squares[item] = 0, 0.0, 0.0
            for row in range(rows):
                error = values[row, item] - table[0, item]
                if chosen[row] and math.isfinite(error * error * number):
                    kept += 1
                    sums[item] += error
                    squares[item] += error * error
            weight = number / max(kept, 1)
            sums[item] *= weight
            squares[item] = squares[item] * weight if kept else table[1, item] * number
        total = seen + number
        for item in range(items):
            shift = sums[item] / total
            table[0, item] += shift
            table[1, item] = (table[1, item] * seen + squares[item] - sums[item] * shift) / total
        seen = total
    for item in range(items):
        table[2, item] = math.sqrt(table[1, item] + EPSILON)
    return seen


def _clipped(value: float, clip: float) -> float:
    return clip if value > clip else -clip if value < -clip else value  # so a NaN stays one
