"""The bytes of ``get_state``, with a checksum, since a damaged state would end the process."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from typing import Any

from envloom._errors import UsageError
from envloom._sources.procgen.options import Options

_MAGIC = b"envloom procgen state 1\n"
_BODY = len(_MAGIC) + hashlib.sha256().digest_size


def seal(options: Options, values: dict[str, Any], engine_state: bytes) -> bytes:
    body = json.dumps([dataclasses.asdict(options), values]).encode() + b"\n" + engine_state
    return _MAGIC + hashlib.sha256(body).digest() + body


def unseal(options: Options, state: bytes) -> tuple[dict[str, Any], bytes]:
    """What ``seal`` was given, if that was with the same options."""
    refusal = f"procgen/{options.game} cannot load this state"
    if not isinstance(state, bytes | bytearray | memoryview):
        raise UsageError(f"{refusal}: expected bytes, got {type(state).__name__}")
    state = bytes(state)
    if not state.startswith(_MAGIC):
        raise UsageError(f"{refusal}: it is not from get_state() of one of envloom's Procgen envs")
    body = state[_BODY:]
    if hashlib.sha256(body).digest() != state[len(_MAGIC) : _BODY]:
        raise UsageError(f"{refusal}: it is damaged or cut short")
    header, _, engine_state = body.partition(b"\n")
    saved, values = json.loads(header)
    for key, own in dataclasses.asdict(options).items():
        if saved.get(key) != own:
            raise UsageError(f"{refusal}: it was saved with {key}={saved.get(key)!r}, not {own!r}")
    return values, engine_state
