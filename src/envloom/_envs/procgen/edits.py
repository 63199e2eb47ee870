"""Edits of the engine's serialised state, which do what its interface has no call for.

The order of the fields is that of ``Game::serialize`` in the engine's ``game.cpp``.
"""

from __future__ import annotations

import re
import struct

_INT = struct.Struct("i")
_SETTINGS = 17  # ints between the game's name and its generators
_TIMEOUT, _LEVEL, _REPLAYS = 4, 5, 7  # which ints after the generators
# A generator: the length of its text, and the 625 numbers of a Mersenne Twister (624 on macOS).
_GENERATOR = re.compile(rb"..\0\0\d+(?: \d+){623,624}", re.DOTALL)


def without_time_limit(state: bytes) -> bytes:
    edited = bytearray(state)
    _INT.pack_into(edited, _fields(state) + 4 * _TIMEOUT, 2**31 - 1)
    return bytes(edited)


class Springboard:
    """The state of a game that was never played, from which a reset leads to any chosen level."""

    def __init__(self, state: bytes) -> None:
        # Parsing the generators is half the cost of loading, and a reset reseeds those it uses.
        edited = bytearray(_GENERATOR.sub(_emptied, state))
        fields = _fields(edited)
        _INT.pack_into(edited, fields + 4 * _REPLAYS, 1)  # the next reset keeps the level
        at = fields + 4 * _LEVEL
        self._before, self._after = bytes(edited[:at]), bytes(edited[at + 4 :])

    def toward(self, level: int) -> bytes:
        return b"".join((self._before, _INT.pack(level), self._after))


def _emptied(match: re.Match[bytes]) -> bytes:
    # The pattern may run on into the next field, if that happens to begin like a digit.
    return _INT.pack(0) + match[0][_past_text(match[0], 0) :]


def _fields(state: bytes | bytearray) -> int:
    at = _past_text(state, 4) + 4 * _SETTINGS
    for _ in range(2):
        at = _past_text(state, at + 4)
    return at


def _past_text(state: bytes | bytearray, at: int) -> int:
    return at + 4 + int(_INT.unpack_from(state, at)[0])
