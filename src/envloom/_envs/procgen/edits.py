"""Edits the engine's serialised state, to do what its interface has no call for.

The order of the fields is private to the engine: see ``Game::serialize`` in its ``game.cpp``. Only
this module knows it, and ``locate.py`` accepts only the version for which it holds.
"""

from __future__ import annotations

import re
import struct

_INT = struct.Struct("i")
_SETTINGS = 17  # ints between the game's name and its generators
_TIMEOUT, _LEVEL, _REPLAYS = 4, 5, 7  # positions among the ints after the generators
# A generator is saved as a length, and a text of a Mersenne Twister's 625 numbers (624 on macOS).
_GENERATOR = re.compile(rb"..\0\0\d+(?: \d+){623,624}", re.DOTALL)


def without_time_limit(state: bytes) -> bytes:
    edited = bytearray(state)
    _INT.pack_into(edited, _after_generators(state) + 4 * _TIMEOUT, 2**31 - 1)
    return bytes(edited)


class LevelStarter:
    """Edits the state of a game that was never played, so that a reset begins a chosen level."""

    def __init__(self, state: bytes) -> None:
        # The generators are emptied. Parsing them is half the cost of loading a state, and a reset
        # seeds those that it uses.
        edited = bytearray(_GENERATOR.sub(_emptied, state))
        fields = _after_generators(edited)
        _INT.pack_into(edited, fields + 4 * _REPLAYS, 1)  # the next reset keeps the level
        at = fields + 4 * _LEVEL
        self._before, self._after = bytes(edited[:at]), bytes(edited[at + 4 :])

    def state_for(self, level: int) -> bytes:
        return b"".join((self._before, _INT.pack(level), self._after))


def _emptied(match: re.Match[bytes]) -> bytes:
    # The pattern may run on into the next field, if that happens to begin like a digit.
    return _INT.pack(0) + match[0][_past_text(match[0], 0) :]


def _after_generators(state: bytes | bytearray) -> int:
    """The offset of the ints that follow the game's name, its settings and two generators."""
    at = _past_text(state, 4) + 4 * _SETTINGS
    for _ in range(2):
        at = _past_text(state, at + 4)
    return at


def _past_text(state: bytes | bytearray, at: int) -> int:
    """The offset of the end of a text, whose length is at ``at``."""
    return at + 4 + int(_INT.unpack_from(state, at)[0])
