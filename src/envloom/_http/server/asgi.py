"""The two ends of an HTTP exchange in ASGI: receiving a body, and sending a ``Reply``."""

from __future__ import annotations

from starlette.responses import Response
from starlette.types import Receive, Scope

from envloom._http.wire.messages import Refusal, Reply, bad_request

HEADERS = "envloom.headers"  # the key of a scope under which Guard leaves the headers, as a dict


def to_response(reply: Reply) -> Response:
    media_type = None if reply.status == 204 else reply.content_type
    response = Response(reply.body, reply.status, media_type=media_type)
    response.raw_headers += reply.headers
    return response


async def receive_body(scope: Scope, receive: Receive, limit: int) -> bytes:
    """Refuses a body as soon as its stated length, or the part that has come, passes ``limit``."""
    size = int(scope[HEADERS].get(b"content-length", 0))
    parts: list[bytes] = []
    taken = 0
    while max(size, taken) <= limit:
        message = await receive()
        if message["type"] != "http.request":
            raise bad_request("the client left before its request was whole")
        parts.append(message.get("body", b""))
        taken += len(parts[-1])
        if taken <= limit and not message.get("more_body"):
            return b"".join(parts)
    raise Refusal(413, "too_large", f"the body is over this route's limit of {limit} bytes")
