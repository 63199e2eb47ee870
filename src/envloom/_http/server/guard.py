"""Decides who may call the server, from ``Host``, ``Origin`` and the token.

The first two keep a web page in the user's browser from driving a server on loopback.
"""

from __future__ import annotations

import functools
import hmac
import ipaddress
import re
import socket

from starlette.types import ASGIApp, Receive, Scope, Send

from envloom._http.server.asgi import HEADERS, to_response
from envloom._http.server.config import Config
from envloom._http.wire.messages import Refusal

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9_.-]+))(?::[0-9]{1,5})?")
# These say nothing of any batch, and a browser must be able to open them with no token.
_PUBLIC_PATHS = ("/", "/openapi.json")


def is_loopback(host: str) -> bool:
    address = _address(host)
    return host.lower() == "localhost" if address is None else address.is_loopback


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


class Guard:
    """ASGI middleware that checks every request. It leaves the headers in ``scope[HEADERS]``."""

    def __init__(self, app: ASGIApp, config: Config, token: str | None) -> None:
        self._app = app
        self._token = token and token.encode()
        self._beyond_loopback = not is_loopback(config.host)
        own = (config.host, socket.gethostname()) if self._beyond_loopback else ()
        self._names = {name.lower() for name in (*config.allowed_hosts, *own)}
        self._answers_to = functools.lru_cache(maxsize=64)(self._is_own)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http":
            scope[HEADERS] = headers = dict(scope["headers"])
            try:
                self._check(scope["path"], headers)
            except Refusal as refusal:
                challenge = [(b"www-authenticate", b"Bearer")] if refusal.status == 401 else []
                app = to_response(refusal.reply()._replace(headers=challenge))
        await app(scope, receive, send)

    def _check(self, path: str, headers: dict[bytes, bytes]) -> None:
        # In DNS rebinding, a page points its own name at this machine. Host then has that name.
        host = headers.get(b"host", b"").lower()
        if not self._answers_to(host):
            message = f"this server does not answer to {_text(host)}: see --allow-host"
            raise Refusal(403, "wrong_host", message)
        origin = headers.get(b"origin")
        if origin is not None and origin.lower() not in (b"http://" + host, b"https://" + host):
            raise Refusal(
                403, "wrong_origin", f"a page from {_text(origin)} may not call this server"
            )
        if path in _PUBLIC_PATHS:
            return
        # For an <img> or a link, a browser sends no Origin.
        if headers.get(b"sec-fetch-site", b"none") not in (b"none", b"same-origin"):
            raise Refusal(403, "wrong_origin", "a page from elsewhere may not call this server")
        if self._token:
            scheme, _, given = headers.get(b"authorization", b"").partition(b" ")
            if scheme.lower() != b"bearer" or not hmac.compare_digest(given, self._token):
                message = "the token is missing or wrong: send `Authorization: Bearer TOKEN`"
                raise Refusal(401, "wrong_token", message)

    def _is_own(self, host: bytes) -> bool:
        """Whether ``Host`` names this server. Any port will do, as a tunnel may change it."""
        match = _HOST.fullmatch(host.decode("latin-1"))
        name = (match[1] or match[2]) if match else ""
        by_address = self._beyond_loopback and _address(name) is not None
        return is_loopback(name) or by_address or name in self._names


def _text(header: bytes) -> str:
    return f"{header.decode('latin-1')!r:.80}"
