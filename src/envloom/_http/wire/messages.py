"""Requests, replies and refusals as plain objects, and the JSON text that both sides write."""

from __future__ import annotations

import json
import re
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from envloom._util.errors import EnvError

JSON = "application/json"
TENSORS = "application/x-safetensors"

ANSWER_SIZES = struct.Struct("<QQ")  # of the head and the body of an answer from a batch's process

_VERSION = re.compile(r"[0-9a-f]{16}-[0-9]+")  # a batch's instance, and its count of moves


class Call(NamedTuple):
    """An HTTP request for one batch. Only that batch's process parses the query and the body."""

    route: str  # a key of BATCH_ROUTES
    query: bytes = b""
    body: bytes = b""
    content_type: str = JSON
    accept: str = ""
    if_match: bytes | None = None
    key: bytes | None = None  # Idempotency-Key


class Reply(NamedTuple):
    """An HTTP reply."""

    status: int
    body: bytes = b""
    content_type: str = JSON
    headers: Sequence[tuple[bytes, bytes]] = ()
    arrays: Sequence[Any] = ()  # in a batch's process: the rest of the body, sent with no copy


class Refusal(Exception):
    """An error for the client, who gets ``{"error": {"code": ..., "message": ...}}``."""

    def __init__(self, status: int, code: str, message: str, **details: Any) -> None:
        super().__init__(message)
        self.status, self.code, self.details = status, code, details

    def reply(self) -> Reply:
        error = {"code": self.code, "message": str(self), **self.details}
        return Reply(self.status, to_json({"error": error}))

    def copy(self) -> Refusal:
        """For raising it many times. One exception that is raised again keeps every traceback."""
        return Refusal(self.status, self.code, str(self), **self.details)


def bad_request(message: str) -> Refusal:
    return Refusal(400, "bad_request", message)


def refusal_of(error: Exception) -> Refusal:
    """Turns an env's fault into 422, and a ``UsageError`` or a ``BadValue`` into 400."""
    if isinstance(error, EnvError):
        details = {"env_id": error.env_id, "cause": error.cause, "traceback": error.traceback}
        return Refusal(422, "env_error", f"env {error.env_id} {error.cause}", **details)
    return error if isinstance(error, Refusal) else bad_request(str(error))


def etags_in(header: str) -> list[str]:
    """The batches' tags in an ``ETag`` or ``If-Match`` header, as the server wrote them.

    A proxy that may recode a body weakens its tag, as in ``W/"..."``, or appends ``-gzip`` to it.
    A tag here stands for the state of a batch and not for those bytes, so it still holds.
    """
    return [f'"{version}"' for version in _VERSION.findall(header)]


json_text = json.JSONEncoder(allow_nan=False, separators=(",", ":"), check_circular=False).encode


def to_json(value: Any) -> bytes:
    return json_text(value).encode()
