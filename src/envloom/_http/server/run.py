"""Binds the socket and runs the server until a signal ends it."""

from __future__ import annotations

import asyncio
import signal
import socket
import sys

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from envloom._http.server.app import make_app
from envloom._http.server.batches import Batches
from envloom._http.server.config import MAX_HEAD, Config
from envloom._http.server.guard import is_loopback
from envloom._http.server.memory import keep_freed_memory
from envloom._http.wire.messages import Refusal
from envloom._util.errors import UsageError


def run(config: Config, token: str | None) -> None:
    """Prints the address, once requests are taken. SIGTERM and Ctrl-C close every batch."""
    if not token and not is_loopback(config.host):
        raise UsageError(
            f"--host {config.host} can be reached from other machines, so it needs a token: set "
            "ENVLOOM_TOKEN, or pass --token"
        )
    if token and not all("!" <= character <= "~" for character in token):
        raise UsageError("the token must be printable ASCII with no spaces")
    config.add_envs()  # so that a mistake shows now, and not with the first batch
    # After its shutdown uvicorn raises the signal again, and a clean stop is no failure.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    keep_freed_memory()
    with _listen(config) as listener:
        batches = Batches(config)
        _Server(_settings(make_app(config, token, batches)), batches).run([listener])


def _settings(app: ASGIApp) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        http=_BoundedHeads,
        lifespan="off",
        ws="none",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        date_header=False,
        timeout_keep_alive=75,
        timeout_graceful_shutdown=2,
    )


class _BoundedHeads(HttpToolsProtocol):
    """httptools would hold headers of any size, before any guard has seen them."""

    _held = 0

    def data_received(self, data: bytes) -> None:
        self._held += len(data)
        super().data_received(data)
        if self._held > MAX_HEAD and not self.transport.is_closing():
            body = Refusal(431, "too_large", f"the headers are over {MAX_HEAD} bytes").reply().body
            self.transport.write(
                b"HTTP/1.1 431 Request Header Fields Too Large\r\nconnection: close\r\n"
                b"content-type: application/json\r\ncontent-length: %d\r\n\r\n%s"
                % (len(body), body)
            )
            self.transport.close()

    def on_headers_complete(self) -> None:
        self._held = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._held = 0
        super().on_body(body)


class _Server(uvicorn.Server):
    def __init__(self, settings: uvicorn.Config, batches: Batches) -> None:
        super().__init__(settings)
        self._batches = batches

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._expiry = asyncio.create_task(self._batches.expire())
        for listener in sockets or ():
            host, port = listener.getsockname()[:2]
            print(f"serving at http://{f'[{host}]' if ':' in host else host}:{port}", flush=True)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # The batches first, as uvicorn waits for requests, and one may be inside a stuck env.
        self._expiry.cancel()
        await self._batches.stop()
        await super().shutdown(sockets)


def _listen(config: Config) -> socket.socket:
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    try:
        listener = socket.create_server((config.host, config.port), family=family)
    except OSError as error:
        raise UsageError(f"cannot listen on {config.host}, port {config.port}: {error}") from None
    # Connections inherit it. Without uvloop, a reply's body would wait 40 ms behind its header.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
