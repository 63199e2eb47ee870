"""The format of an engine's ``get_state``. Checkpoints hold these bytes, so old ones must load.

A state is a line that names its format, the SHA-256 of the rest, a line of JSON, and buffers.
The simulators check nothing that they load, and a bad state may end the process. So every check is
made here, before they see it.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from envloom._util.errors import UsageError

_CURRENT = b"envloom state 2"
_ATARI_1, _PROCGEN_1 = b"envloom atari state 1", b"envloom procgen state 1"  # only read
_DIGEST = hashlib.sha256().digest_size


def pack(
    engine: str,
    identity: Mapping[str, Any],
    values: Mapping[str, Any],
    buffers: Sequence[bytes],
    *,
    compress: bool = False,
) -> bytes:
    """Makes the bytes of a state.

    Args:
        engine: The family's prefix, such as ``"atari"``.
        identity: What must be the same in the env that loads this state. It includes ``"game"``.
        values: The part of the state that JSON can hold.
        buffers: The rest of it.
    """
    header = json.dumps([engine, identity, values, list(map(len, buffers)), compress]).encode()
    joined = b"".join(buffers)
    body = b"\n".join([header, zlib.compress(joined, 1) if compress else joined])
    return b"".join([_CURRENT, b"\n", hashlib.sha256(body).digest(), body])


def unpack(
    engine: str, identity: Mapping[str, Any], state: bytes
) -> tuple[dict[str, Any], list[bytes]]:
    """The values and buffers that ``pack`` was given. Raises ``UsageError`` for any other env's."""
    refusal = f"{engine}/{identity['game']} cannot load this state"
    if not isinstance(state, bytes | bytearray | memoryview):
        raise UsageError(f"{refusal}: expected bytes from get_state(), got {type(state).__name__}")
    name, _, rest = bytes(state).partition(b"\n")
    if name not in (_CURRENT, _ATARI_1, _PROCGEN_1):
        if name.startswith(b"envloom state "):
            raise UsageError(f"{refusal}: its format is unknown; a newer envloom may read it")
        raise UsageError(f"{refusal}: it is not from get_state() of one of envloom's engines")
    digest, body = rest[:_DIGEST], rest[_DIGEST:]
    if hashlib.sha256(body).digest() != digest:
        raise UsageError(f"{refusal}: it is damaged or cut short")
    saved_by, saved, values, sizes, joined = _parse(name, body)
    if saved_by != engine:
        raise UsageError(f"{refusal}: it was saved by {saved_by}/{saved['game']}")
    differences = [
        f"{key}={saved.get(key)!r}, not {own!r}"
        for key, own in identity.items()
        if saved.get(key) != own
    ]
    if differences:
        raise UsageError(f"{refusal}: it was saved with {'; '.join(differences)}")
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return values, [joined[start:stop] for start, stop in edges]


def _parse(name: bytes, body: bytes) -> tuple[Any, ...]:
    """The engine, identity, values, buffer sizes and joined buffers of a state in any format."""
    header, _, joined = (zlib.decompress(body) if name == _ATARI_1 else body).partition(b"\n")
    fields = json.loads(header)
    if name == _ATARI_1:
        return "atari", *fields, joined
    if name == _PROCGEN_1:
        return "procgen", *fields, [len(joined)], joined
    engine, identity, values, sizes, compressed = fields
    return engine, identity, values, sizes, zlib.decompress(joined) if compressed else joined
