"""The two ends of an HTTP exchange in ASGI: receiving a body, and sending a ``Reply``."""

from __future__ import annotations

from starlette.types import Receive, Scope, Send

from envloom._http.wire.messages import Refusal, Reply, bad_request

HEADERS = "envloom.headers"  # the key of a scope under which Guard leaves the headers, as a dict


class Response:
    """An ASGI app that sends one ``Reply``."""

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
