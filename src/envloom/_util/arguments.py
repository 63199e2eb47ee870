"""Checks of plain arguments, each of which names the argument in its error."""

from __future__ import annotations

import math
import numbers
from typing import Any

from envloom._util.errors import UsageError


def positive(value: Any, name: str, least: int = 1) -> int:
    """An int of ``least`` or more."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise UsageError(f"{name} must be an int of {least} or more, got {value!r}")
    return int(value)


def flag(value: Any, name: str) -> bool:
    if value not in (True, False):
        raise UsageError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def seconds(value: Any, name: str) -> float | None:
    """A time limit. Both ``None`` and infinity give ``None``, for no limit."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) > 0:
        raise UsageError(f"{name} must be a number of seconds above 0, or None, got {value!r}")
    return float(value) if math.isfinite(value) else None


def one_of(value: Any, name: str, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        *others, last = (f'"{choice}"' for choice in choices)
        raise UsageError(f"{name} must be {', '.join(others)} or {last}, got {value!r:.80}")
    return value
