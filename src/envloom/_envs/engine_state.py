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
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from envloom._util.errors import UsageError

_CURRENT = b"envloom state 2"
_DIGEST = hashlib.sha256().digest_size


class _Contents(NamedTuple):
    engine: str
    identity: dict[str, Any]
    values: dict[str, Any]
    sizes: list[int]
    buffers: bytes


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
    if name not in _READERS:
        if name.startswith(b"envloom state "):
            raise UsageError(f"{refusal}: its format is unknown; a newer envloom may read it")
        raise UsageError(f"{refusal}: it is not from get_state() of one of envloom's engines")
    digest, body = rest[:_DIGEST], rest[_DIGEST:]
    if hashlib.sha256(body).digest() != digest:
        raise UsageError(f"{refusal}: it is damaged or cut short")
    saved = _READERS[name](body)
    if saved.engine != engine:
        raise UsageError(f"{refusal}: it was saved by {saved.engine}/{saved.identity['game']}")
    differences = [
        f"{key}={saved.identity.get(key)!r}, not {own!r}"
        for key, own in identity.items()
        if saved.identity.get(key) != own
    ]
    if differences:
        raise UsageError(f"{refusal}: it was saved with {'; '.join(differences)}")
    edges = itertools.pairwise(itertools.accumulate(saved.sizes, initial=0))
    return saved.values, [saved.buffers[start:stop] for start, stop in edges]


def _read_current(body: bytes) -> _Contents:
    (engine, identity, values, sizes, compressed), rest = _split(body)
    return _Contents(engine, identity, values, sizes, zlib.decompress(rest) if compressed else rest)


def _read_atari_1(body: bytes) -> _Contents:
    (identity, values, sizes), rest = _split(zlib.decompress(body))
    return _Contents("atari", identity, values, sizes, rest)


def _read_procgen_1(body: bytes) -> _Contents:
    (identity, values), rest = _split(body)
    return _Contents("procgen", identity, values, [len(rest)], rest)


def _split(body: bytes) -> tuple[Any, bytes]:
    header, _, rest = body.partition(b"\n")
    return json.loads(header), rest


_READERS: dict[bytes, Callable[[bytes], _Contents]] = {
    _CURRENT: _read_current,
    b"envloom atari state 1": _read_atari_1,
    b"envloom procgen state 1": _read_procgen_1,
}
