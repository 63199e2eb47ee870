"""Tells whether a set has been popped from, which Python does not show.

A set remembers where its last ``pop`` ended, and the next one starts there. A copy with the same
members would pop them in another order, so such a set cannot be saved as plain data. The position
is read from CPython's private layout of a set. On a Python with another layout, every set counts as
popped: a save may then be refused without need, but is never wrong.
"""

from __future__ import annotations

import ctypes
import os
import sys
from typing import Any

import numpy as np


class _Header(ctypes.Structure):
    """CPython's ``PySetObject``. ``finger`` is where the next ``pop`` starts to look."""

    _fields_ = [(name, ctypes.c_ssize_t) for name in ("fill", "used", "mask", "_", "__", "finger")]


def _header(members: set[Any]) -> _Header:
    return _Header.from_address(id(members) + object.__basicsize__)


def _layout_is_known() -> bool:
    if sys.implementation.name != "cpython":
        return False
    header = _header(members := {3, 5})
    before = header.finger
    members.pop()
    return (before, header.finger, header.fill, header.used, header.mask) == (0, 4, 2, 1, 7)


_LAYOUT_IS_KNOWN = _layout_is_known()


def was_popped(members: set[Any]) -> bool:
    return not _LAYOUT_IS_KNOWN or bool(_header(members).finger)


def pop_state(members: set[Any]) -> tuple[Any, ...]:
    """What decides the order of a set's next pops, besides its members.

    Where another process could not match that, it includes the process id, and so equals no other.
    """
    if not _LAYOUT_IS_KNOWN:
        return (os.getpid(),)
    header = _header(members)
    # The hashes of text and of objects, and so their order, differ from one run to the next.
    repeats = len(members) < 2 or all(map(_has_fixed_hash, members))
    return header.fill, header.mask, header.finger, None if repeats else os.getpid()


def _has_fixed_hash(member: Any) -> bool:
    if isinstance(member, tuple | frozenset):
        return all(map(_has_fixed_hash, member))
    return isinstance(member, int | float | np.number)
