"""Compares the spaces of a batch's envs. Those of observations may differ in their bounds."""

from __future__ import annotations

import numpy as np
from gymnasium import spaces

from envloom._data.layout import Space, children


def same_space(a: Space, b: Space) -> bool:
    """Like ``==``, except that a class with no ``__eq__`` equals any other of its name."""
    return widest(a, b) is a


def widest(a: Space, b: Space) -> Space | None:
    """A space that holds the values of both, or ``None`` if they differ in more than bounds.

    If the two are equal, it is ``a`` itself.
    """
    parts, others = children(a), children(b)
    if parts is not None and others is not None:
        by_key = dict(others)
        if dict(parts).keys() != by_key.keys():
            return None
        joined = [(key, widest(part, by_key[key])) for key, part in parts]
        wide = [(key, space) for key, space in joined if space is not None]
        if len(wide) < len(parts):
            return None
        if all(new is old for (_, new), (_, old) in zip(wide, parts, strict=True)):
            return a
        is_dict = isinstance(a, spaces.Dict)
        return spaces.Dict(wide) if is_dict else spaces.Tuple([space for _, space in wide])
    if type(a).__eq__ is object.__eq__:
        return a if type(a).__qualname__ == type(b).__qualname__ else None
    if a is b or a == b:
        return a
    if type(a) is not type(b) or (a.shape, a.dtype) != (b.shape, b.dtype):
        return None
    if isinstance(a, spaces.Box) and isinstance(b, spaces.Box):
        low, high = np.minimum(a.low, b.low), np.maximum(a.high, b.high)
        return spaces.Box(low, high, a.shape, np.dtype(a.dtype).type)
    if isinstance(a, spaces.Discrete) and isinstance(b, spaces.Discrete):
        start = min(a.start, b.start)
        return spaces.Discrete(max(a.start + a.n, b.start + b.n) - start, start=start)
    if isinstance(a, spaces.MultiDiscrete) and isinstance(b, spaces.MultiDiscrete):
        starts = np.minimum(a.start, b.start)
        counts = np.maximum(a.start + a.nvec, b.start + b.nvec) - starts
        return spaces.MultiDiscrete(counts, np.dtype(a.dtype).type, start=starts)
    return None
