"""Requests and replies, as they pass between the server and a batch's process."""

from __future__ import annotations

import json
import marshal
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

JSON = "application/json"
TENSORS = "application/x-safetensors"

LENGTH = struct.Struct("<Q")
LENGTHS = struct.Struct("<QQ")  # of a reply's marshalled head, and of the body that follows it


class Call(NamedTuple):
    """An HTTP request for one batch. Only that batch's process parses the query and the body."""

    route: str
    query: bytes = b""
    body: bytes = b""
    content_type: str = JSON
    accept: str = ""
    if_match: bytes | None = None
    key: bytes | None = None  # Idempotency-Key


class Reply(NamedTuple):
    status: int
    body: bytes = b""
    content_type: str = JSON
    headers: Sequence[tuple[bytes, bytes]] = ()
    arrays: Sequence[Any] = ()  # in a batch's process, the rest of the body, not yet copied


class Refusal(Exception):
    """A reply other than success: ``{"error": {"code": ..., "message": ...}}``."""

    def __init__(self, status: int, code: str, message: str, **details: Any) -> None:
        super().__init__(message)
        self.status, self.code, self.details = status, code, details

    def reply(self) -> Reply:
        error = {"code": self.code, "message": str(self), **self.details}
        return Reply(self.status, to_json({"error": error}))


def bad(message: str) -> Refusal:
    return Refusal(400, "bad_request", message)


def framed(message: Any) -> bytes:
    """For the private socket between two of the server's own processes."""
    data = marshal.dumps(message)
    return LENGTH.pack(len(data)) + data


json_text = json.JSONEncoder(allow_nan=False, separators=(",", ":"), check_circular=False).encode


def to_json(value: Any) -> bytes:
    return json_text(value).encode()
