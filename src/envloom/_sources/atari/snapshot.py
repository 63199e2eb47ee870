"""The bytes of a saved state: JSON and raw buffers, compressed, behind a checksum."""

from __future__ import annotations

import hashlib
import itertools
import json
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from envloom._errors import UsageError

_MAGIC = b"envloom atari state 1\n"
_BODY = len(_MAGIC) + hashlib.sha256().digest_size


def pack(identity: Mapping[str, Any], values: Mapping[str, Any], buffers: Sequence[bytes]) -> bytes:
    """``identity`` is whatever must be the same in the env that takes this state."""
    header = json.dumps([identity, values, [len(buffer) for buffer in buffers]]).encode()
    body = zlib.compress(b"".join([header, b"\n", *buffers]), 1)
    return _MAGIC + hashlib.sha256(body).digest() + body


def unpack(state: bytes, identity: Mapping[str, Any]) -> tuple[dict[str, Any], list[bytes]]:
    """The values and buffers. The emulator checks nothing that it loads, so all is checked here."""
    if not isinstance(state, bytes | bytearray | memoryview):
        raise UsageError(f"a state must be the bytes from get_state(), got {type(state).__name__}")
    state = bytes(state)
    if not state.startswith(_MAGIC):
        raise UsageError("these bytes are not a state from get_state() of an envloom Atari env")
    if hashlib.sha256(state[_BODY:]).digest() != state[len(_MAGIC) : _BODY]:
        raise UsageError("this Atari state is corrupt or cut short: its checksum does not match")
    header, _, rest = zlib.decompress(state[_BODY:]).partition(b"\n")
    theirs, values, sizes = json.loads(header)
    differences = [
        f"{name} is {theirs.get(name)!r} there and {ours!r} here"
        for name, ours in identity.items()
        if theirs.get(name) != ours
    ]
    if differences:
        raise UsageError(f"this state is from another kind of Atari env: {'; '.join(differences)}")
    edges = itertools.accumulate(sizes, initial=0)
    return values, [rest[start:stop] for start, stop in itertools.pairwise(edges)]
