"""A client's HTTP connection, on the standard library alone."""

from __future__ import annotations

import http.client
import json
import os
import socket
import time
import urllib.parse
from collections.abc import Mapping
from typing import Any, NamedTuple

from envloom._backends.protocol import Rejected
from envloom._http.wire.messages import etags_in
from envloom._util.errors import EnvError, UsageError, summary

_CONNECT_SECONDS = 10.0
# A reply may rightly take minutes, so reads have no timeout. TCP's probes find a dead server.
_KEEPALIVE = {"TCP_KEEPIDLE": 20, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 4, "TCP_USER_TIMEOUT": 60_000}
_PAUSES = (0.1, 0.5, 2.0, 4.0, 8.0)  # seconds before each new try, after a proxy's error
_NOTHING_MOVED = (400, 401, 403, 404, 409, 410, 412, 413, 415, 429)  # HTTP statuses


class Refused(Rejected, UsageError):
    """The server did not make the call."""

    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message)
        self.code = code


class Request(NamedTuple):
    """An HTTP request. It must be safe to send twice, as it is sent again if no reply comes."""

    method: str
    path: str  # appended to the transport's URL
    body: bytes = b""
    headers: Mapping[str, str] = {}


class Response(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytearray  # not bytes, since torch warns of arrays that are read-only

    @property
    def etag(self) -> str:
        """The batch's tag, or an empty string if the response has none."""
        return next(iter(etags_in(self.headers.get("etag", ""))), "")

    def error(self) -> dict[str, Any] | None:
        """The error in the body of a failure, or ``None`` if that is not envloom's."""
        try:
            error: dict[str, Any] = json.loads(self.body)["error"]
            return error if type(error["code"]) is str and "message" in error else None
        except (ValueError, KeyError, TypeError):
            return None

    def stands_for_no_reply(self) -> bool:
        """Whether the request stalled, or a proxy says that it has no reply from the server now."""
        return self.status == 408 or (
            (self.status >= 500 or self.status == 429) and self.error() is None
        )

    def leaves_it_open(self) -> bool:
        """Whether a proxy has refused the request, though an earlier try may have got through."""
        return self.status >= 300 and self.status != 413 and self.error() is None

    def describe(self) -> str:
        return f"{self.status}: {bytes(self.body[:200])!r}"

    def checked(self) -> Response:
        """Returns this response if it is a success. Otherwise raises the matching error."""
        if 200 <= self.status < 300:
            return self
        if (error := self.error()) is None:
            raise ConnectionError(f"the server answered {self.describe()}")
        code, message = error["code"], error["message"]
        if code == "env_error":
            raise EnvError(error["env_id"], error["cause"], error["traceback"])
        if code in ("moved", "swapped"):
            raise Refused(f"{message}: connect again to go on from where it stands", code)
        if code == "no_picture" or (self.status in _NOTHING_MOVED and code != "crashed"):
            raise Refused(message, code)
        raise (UsageError if code == "not_plain" else ConnectionError)(message)


class Transport:
    """Makes one request at a time. If the connection has dropped, it opens it again."""

    def __init__(self, url: str, token: str | None) -> None:
        self.url, self._token = url, token
        try:
            parts = urllib.parse.urlsplit(url)
            kinds = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}
            if parts.scheme not in kinds or not parts.hostname or "@" in parts.netloc:
                raise ValueError
            self._http = kinds[parts.scheme](parts.netloc, timeout=_CONNECT_SECONDS)
            host = parts.netloc.encode("idna").decode()
        except (ValueError, http.client.InvalidURL):
            raise UsageError(f"url must be like http://127.0.0.1:8300, got {url!r:.80}") from None
        self._prefix = urllib.parse.quote(parts.path, safe="/%")
        self._headers = f"Host: {host}\r\nAccept-Encoding: identity\r\n" + (
            f"Authorization: Bearer {token}\r\n" if token else ""
        )
        self._owner = os.getpid()

    def clone(self) -> Transport:
        return Transport(self.url, self._token)

    def ask(self, request: Request) -> Response:
        self.start(request)
        return self.finish(request)

    def start(self, request: Request) -> None:
        """Sends a request. If that fails, ``finish`` tries again and reports the failure."""
        if os.getpid() != self._owner:
            raise UsageError(
                "this batch belongs to the process that connected, not to a fork of it"
            )
        try:
            self._send(request)
        except (OSError, http.client.HTTPException):
            self._http.close()

    def finish(self, request: Request) -> Response:
        """Reads the reply to a request that was started, and sends it again if need be.

        Raises:
            ConnectionError: No reply came. The request may or may not have had its effect.
        """
        response, pauses = self._reply(request), iter(_PAUSES)
        while response.stands_for_no_reply():
            self._http.close()
            if (pause := next(pauses, None)) is None:
                raise ConnectionError(f"no answer from {self.url}, only {response.describe()}")
            time.sleep(pause)
            self.start(request)
            response = self._reply(request)
        return response

    def close(self) -> None:
        self._http.close()

    def _reply(self, request: Request) -> Response:
        """If the connection breaks, this sends the request once more on a new one."""
        if self._http.sock is not None:
            try:
                return self._receive()
            except (OSError, http.client.HTTPException):
                self._http.close()  # a server drops a connection that has been idle
        try:
            self._send(request)
            return self._receive()
        except (OSError, http.client.HTTPException) as error:
            self._http.close()
            raise ConnectionError(f"no answer from {self.url} ({summary(error)})") from error

    def _open(self) -> None:
        self._http.connect()
        link = self._http.sock
        link.settimeout(None)
        link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEPALIVE.items():
            if hasattr(socket, name):
                link.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def _send(self, request: Request) -> None:
        if self._http.sock is None:
            self._open()
        method, path, body, headers = request
        # Written by hand: http.client sends the body separately, which wakes the server twice.
        head = f"{method} {self._prefix}{path} HTTP/1.1\r\n{self._headers}"
        head += "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
        self._http.sock.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)

    def _receive(self) -> Response:
        with http.client.HTTPResponse(self._http.sock) as response:
            response.begin()
            if not response.length:
                body = bytearray(response.read())
            elif response.readinto(body := bytearray(response.length)) < len(body):
                raise http.client.IncompleteRead(b"")
        if response.will_close:
            self._http.close()
        return Response(response.status, response.headers, body)
