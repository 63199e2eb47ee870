"""The routes."""

from __future__ import annotations

import base64
import functools
import hashlib
import importlib.resources
import re
import urllib.parse
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from envloom._http.server import openapi
from envloom._http.server.batches import Batch, Batches
from envloom._http.server.config import MAX_SPEC, Config
from envloom._http.server.guard import Guard
from envloom._http.server.responses import Sent, read_body
from envloom._http.server.specs import read_spec
from envloom._http.wire.messages import JSON, Call, Refusal, Reply, bad, to_json
from envloom._util.errors import BadValue, UsageError

Handler: TypeAlias = Callable[[Scope, Receive], Awaitable[Reply]]

# The routes under a batch's name, which its own process answers. The most used comes first.
_RELAYED = {
    "step": "POST",
    "reset": "POST",
    "observe": "GET",
    "sample": "GET",
    "render": "GET",
    "status": "GET",
    "options": "PUT",
    "next_levels": "PUT",
}


def make_app(config: Config, token: str | None, batches: Batches) -> ASGIApp:
    api = _Api(config, batches)
    paths: dict[str, dict[str, Handler]] = {
        "/v1/health": {"GET": _always(Reply(200, b"{}"))},
        **{f"/v1/envs/{{name}}/{r}": {method: api.relay(r)} for r, method in _RELAYED.items()},
        "/v1/envs/{name}": {"GET": api.describe, "PUT": api.swap, "DELETE": api.delete},
        "/v1/envs": {"GET": api.list, "POST": api.make},
        "/openapi.json": {"GET": _always(Reply(200, to_json(openapi.document(bool(token)))))},
        "/": {"GET": _always(_page())},
    }
    routes = [Route(path, _Endpoint(handlers)) for path, handlers in paths.items()]
    missing = Refusal(404, "no_such_route", "there is no such route: /openapi.json lists them")
    return Guard(
        Router(routes, redirect_slashes=False, default=Sent(missing.reply())), config, token
    )


class _Endpoint:
    """The handlers of one path, by method. Every refusal leaves here as JSON."""

    def __init__(self, handlers: dict[str, Handler]) -> None:
        self._handlers = handlers
        allowed = ", ".join(handlers)
        reply = Refusal(405, "wrong_method", f"this route takes {allowed}").reply()
        self._otherwise = _always(reply._replace(headers=[(b"allow", allowed.encode())]))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            reply = await self._handlers.get(scope["method"], self._otherwise)(scope, receive)
        except Refusal as refusal:
            reply = refusal.reply()
        except (BadValue, UsageError) as error:
            reply = bad(str(error)).reply()
        await Sent(reply)(scope, receive, send)


class _Api:
    def __init__(self, config: Config, batches: Batches) -> None:
        self._config, self._batches = config, batches

    async def list(self, scope: Scope, receive: Receive) -> Reply:
        described = [batch.describe(whole=False) for batch in self._batches.all()]
        return Reply(200, to_json({"envs": described}))

    async def make(self, scope: Scope, receive: Receive) -> Reply:
        batch = await self._batches.make(await self._spec(scope, receive))
        location = f"/v1/envs/{urllib.parse.quote(batch.name, safe='')}"
        return _described(batch, 201, (b"location", location.encode()))

    async def describe(self, scope: Scope, receive: Receive) -> Reply:
        batch = self._batches.find(scope["path_params"]["name"])
        batch.renew()
        return _described(batch, 200)

    async def swap(self, scope: Scope, receive: Receive) -> Reply:
        name, spec = scope["path_params"]["name"], await self._spec(scope, receive)
        if spec["name"] not in (None, name):
            raise bad(f"the body names {spec['name']!r}, but the path names {name!r:.80}")
        return _described(await self._batches.swap(name, spec), 200)

    async def delete(self, scope: Scope, receive: Receive) -> Reply:
        await self._batches.delete(scope["path_params"]["name"])
        return Reply(204)

    def relay(self, route: str) -> Handler:
        async def handler(scope: Scope, receive: Receive) -> Reply:
            body = await read_body(scope, receive, self._config.max_body)
            header = scope["envloom.headers"].get
            call = Call(
                route,
                scope["query_string"],
                body,
                _content_type(header(b"content-type")),
                header(b"accept", b"").decode("latin-1"),
                header(b"if-match"),
                header(b"idempotency-key"),
            )
            return await self._batches.find(scope["path_params"]["name"]).call(call)

        return handler

    async def _spec(self, scope: Scope, receive: Receive) -> dict[str, Any]:
        body = await read_body(scope, receive, min(self._config.max_body, MAX_SPEC))
        content_type = _content_type(scope["envloom.headers"].get(b"content-type"))
        return read_spec(body, content_type, self._config)


@functools.lru_cache(maxsize=16)
def _content_type(header: bytes | None) -> str:
    return header.decode("latin-1").partition(";")[0].strip().lower() if header else JSON


def _described(batch: Batch, status: int, *headers: tuple[bytes, bytes]) -> Reply:
    return Reply(status, to_json(batch.describe()), JSON, [*batch.headers(), *headers])


def _always(reply: Reply) -> Handler:
    async def handler(scope: Scope, receive: Receive) -> Reply:
        return reply

    return handler


def _page() -> Reply:
    """With a policy that lets the browser run its one script and one style, and nothing else."""
    page = importlib.resources.files(__package__).joinpath("page.html").read_bytes()
    policy = b"default-src 'none'; connect-src 'self'; img-src blob: data:; base-uri 'none'; "
    policy += b"form-action 'none'; frame-ancestors 'none'"
    for tag, code in re.findall(rb"<(script|style)>(.*?)</\1>", page, re.DOTALL):
        policy += b"; %s-src 'sha256-%s'" % (tag, base64.b64encode(hashlib.sha256(code).digest()))
    return Reply(200, page, "text/html; charset=utf-8", [(b"content-security-policy", policy)])
