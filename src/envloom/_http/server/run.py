"""Binds the socket and runs the server until a signal ends it."""

from __future__ import annotations

import asyncio
import signal
import socket
import sys

import uvicorn
from starlette.types import ASGIApp

from envloom._http.server.app import make_app
from envloom._http.server.batches import Batches
from envloom._http.server.config import KEEP_ALIVE, Config
from envloom._http.server.connection import limited_protocol
from envloom._http.server.guard import is_loopback
from envloom._http.server.memory import keep_freed_memory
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
    protocol = limited_protocol(config.read_timeout)
    config.add_envs()  # so that a mistake shows now, and not with the first batch
    # After its shutdown uvicorn raises the signal again. This makes the exit status 0.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    keep_freed_memory()
    with _listen(config) as listener:
        batches = Batches(config)
        settings = _uvicorn_config(make_app(config, token, batches), protocol)
        _Server(settings, batches).run([listener])


def _uvicorn_config(app: ASGIApp, protocol: type[asyncio.Protocol]) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        http=protocol,
        lifespan="off",
        ws="none",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        date_header=False,
        timeout_keep_alive=KEEP_ALIVE,
        timeout_graceful_shutdown=2,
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
