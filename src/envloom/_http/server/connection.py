"""The limits on a connection that uvicorn lacks: the size of headers, and a client's silence."""

from __future__ import annotations

import asyncio
import http
import time

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from envloom._http.server.config import KEEP_ALIVE, MAX_HEAD
from envloom._http.wire.messages import Refusal
from envloom._util.errors import UsageError


def limited_protocol(read_timeout: float) -> type[asyncio.Protocol]:
    """The protocol overrides methods that uvicorn does not document, so this checks for them."""
    hooks = [name for name in vars(_Connection) if name.startswith("on_")]
    if not all(hasattr(HttpToolsProtocol, hook) for hook in hooks):
        raise UsageError(
            f"envloom cannot limit the size and time of requests with uvicorn "
            f"{uvicorn.__version__}: install an earlier uvicorn"
        )
    return type("Connection", (_Connection,), {"read_timeout": read_timeout})


class _Connection(HttpToolsProtocol):
    """Refuses long headers, and hangs up on a client that has fallen silent.

    The app could do neither: httptools gathers any amount of headers, for any time, before the app
    sees them. One slow timer watches the connection, since a timer for each request would add to
    every round trip.
    """

    read_timeout: float
    _head_bytes = 0  # received since the end of the last headers or the last piece of a body
    _within_request = False
    _replies_owed = 0  # It is -1 while a request that was refused early is still coming.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._silent_since = time.monotonic()
        self._watch()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._silent_since = time.monotonic()
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > MAX_HEAD:
            self._hang_up(Refusal(431, "too_large", f"the headers are over {MAX_HEAD} bytes"))

    def on_message_begin(self) -> None:
        self._within_request = True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._within_request = False
        self._replies_owed += 1
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self._replies_owed -= 1
        self._silent_since = time.monotonic()
        super().on_response_complete()

    def _watch(self) -> None:
        self._timer = self.loop.call_later(min(self.read_timeout / 4, 5.0), self._watch)
        if self._replies_owed > 0:  # The client is waiting for the server.
            return
        silence = time.monotonic() - self._silent_since
        if self._within_request and silence > self.read_timeout:
            message = f"no more of the request came for {self.read_timeout:g} s (--read-timeout)"
            self._hang_up(Refusal(408, "too_slow", message))
        elif not self._within_request and silence > KEEP_ALIVE:
            self.transport.close()  # Uvicorn's own timer starts only after a reply.

    def _hang_up(self, refusal: Refusal) -> None:
        if self._replies_owed >= 0 and not self.transport.is_closing():
            body, status = refusal.reply().body, http.HTTPStatus(refusal.status)
            self.transport.write(
                b"HTTP/1.1 %d %s\r\nconnection: close\r\ncontent-type: application/json\r\n"
                b"content-length: %d\r\n\r\n%s" % (status, status.phrase.encode(), len(body), body)
            )
        self.transport.close()
