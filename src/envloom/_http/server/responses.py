"""The two ends of an HTTP exchange: a body of bounded size in, a ``Reply`` out."""

from __future__ import annotations

from starlette.types import Receive, Scope, Send

from envloom._http.wire.messages import Refusal, Reply, bad


class Sent:
    """A ``Reply`` as an ASGI response."""

    def __init__(self, reply: Reply) -> None:
        self._reply = reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status, body, content_type, more, _ = self._reply
        headers = list(more)
        if status != 204:
            headers.append((b"content-type", content_type.encode()))
            headers.append((b"content-length", b"%d" % len(body)))
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})


async def read_body(scope: Scope, receive: Receive, limit: int) -> bytes:
    """Refuses a body that is too large unread, or if its length is not given, once it is."""
    size = int(scope["envloom.headers"].get(b"content-length", 0))
    parts: list[bytes] = []
    taken = 0
    while max(size, taken) <= limit:
        message = await receive()
        if message["type"] != "http.request":
            raise bad("the client left before its request was whole")
        parts.append(message.get("body", b""))
        taken += len(parts[-1])
        if taken <= limit and not message.get("more_body"):
            return b"".join(parts)
    raise Refusal(413, "too_large", f"the body is over this route's limit of {limit} bytes")
