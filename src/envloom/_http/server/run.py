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
    """Serves until SIGTERM or Ctrl-C, which close every batch. Prints the address once ready."""
    if not token and not is_loopback(config.host):
        raise UsageError(
            f"--host {config.host} can be reached from other machines, so it needs a token: set "
            "ENVLOOM_TOKEN, or pass --token"
        )
    if token and not all("!" <= character <= "~" for character in token):
        raise UsageError("the token must be printable ASCII with no spaces")
    _require_parser_hooks()
    config.add_envs()  # so that a mistake shows now, and not with the first batch
    # After its shutdown uvicorn raises the signal again. This makes the exit status 0.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    keep_freed_memory()
    with _listen(config) as listener:
        batches = Batches(config)
        _Server(_uvicorn_config(make_app(config, token, batches)), batches).run([listener])


def _uvicorn_config(app: ASGIApp) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        http=_HeaderLimit,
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


class _HeaderLimit(HttpToolsProtocol):
    """Refuses long headers. httptools would gather any amount before the app could refuse it."""

    _head_bytes = 0  # received since the end of the last headers or the last piece of a body

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > MAX_HEAD and not self.transport.is_closing():
            body = Refusal(431, "too_large", f"the headers are over {MAX_HEAD} bytes").reply().body
            self.transport.write(
                b"HTTP/1.1 431 Request Header Fields Too Large\r\nconnection: close\r\n"
                b"content-type: application/json\r\ncontent-length: %d\r\n\r\n%s"
                % (len(body), body)
            )
            self.transport.close()

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)


def _require_parser_hooks() -> None:
    """``_HeaderLimit`` overrides methods that uvicorn does not document, so check for them."""
    if not all(hasattr(HttpToolsProtocol, hook) for hook in ("on_headers_complete", "on_body")):
        raise UsageError(
            f"envloom cannot limit the size of headers with uvicorn {uvicorn.__version__}: "
            "install an earlier uvicorn"
        )


class _Server(uvicorn.Server):
    """Expires idle batches while it runs, and closes all of them when it stops."""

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
        # Close the batches first: uvicorn waits for requests, and one may be in a stuck env.
        self._expiry.cancel()
        await self._batches.stop()
        await super().shutdown(sockets)


def _listen(config: Config) -> socket.socket:
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    try:
        listener = socket.create_server((config.host, config.port), family=family)
    except OSError as error:
        raise UsageError(f"cannot listen on {config.host}, port {config.port}: {error}") from None
    # Without uvloop, which sets this itself, a reply's body would wait 40 ms behind its headers.
    # Accepted connections inherit the option.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
