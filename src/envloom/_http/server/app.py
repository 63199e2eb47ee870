"""The ASGI app: it answers the server's own routes, and relays the rest to a batch's process."""

from __future__ import annotations

import base64
import functools
import hashlib
import importlib.resources
import re
import urllib.parse
from collections import defaultdict
from collections.abc import Awaitable, Callable
from typing import TypeAlias

from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from envloom._data import seeds as seeding
from envloom._data.levels import checked_levels
from envloom._http.server import models, openapi
from envloom._http.server.asgi import HEADERS, receive_body, to_response
from envloom._http.server.batches import Batches, NamedBatch
from envloom._http.server.config import MAX_SPEC, Config
from envloom._http.server.guard import Guard
from envloom._http.server.requests import read_body
from envloom._http.server.routes import BATCH_PATH, BATCH_ROUTES, SERVER_ROUTES
from envloom._http.server.screening import screen, screen_id
from envloom._http.wire.messages import JSON, Call, Refusal, Reply, bad_request, refusal_of, to_json
from envloom._util.errors import BadValue, UsageError

Handler: TypeAlias = Callable[[Scope, Receive], Awaitable[Reply]]


def make_app(config: Config, token: str | None, batches: Batches) -> ASGIApp:
    api = ServerApi(config, batches)
    # The router tries the paths in order, so the most used come first.
    paths: dict[str, dict[str, Handler]] = defaultdict(dict, {SERVER_ROUTES["health"].path: {}})
    for name, route in BATCH_ROUTES.items():
        paths[BATCH_PATH + route.path][route.method] = functools.partial(api.relay, name)
    for name, route in SERVER_ROUTES.items():
        paths[route.path][route.method] = getattr(api, name)
    paths["/openapi.json"]["GET"] = _always(Reply(200, to_json(openapi.document(bool(token)))))
    paths["/"]["GET"] = _always(_page())
    routes = [Route(path, _Endpoint(handlers)) for path, handlers in paths.items()]
    missing = Refusal(404, "no_such_route", "there is no such route: /openapi.json lists them")
    router = Router(routes, redirect_slashes=False, default=to_response(missing.reply()))
    return Guard(router, config, token)


class _Endpoint:
    """Picks the handler of a path by the request's method, and turns each refusal into JSON."""

    def __init__(self, handlers: dict[str, Handler]) -> None:
        self._handlers = handlers
        allowed = ", ".join(handlers)
        reply = Refusal(405, "wrong_method", f"this route takes {allowed}").reply()
        self._otherwise = _always(reply._replace(headers=[(b"allow", allowed.encode())]))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            reply = await self._handlers.get(scope["method"], self._otherwise)(scope, receive)
        except (Refusal, BadValue, UsageError) as error:
            reply = refusal_of(error).reply()
        if scope["method"] == "GET":  # A proxy's cache would answer with a batch's earlier state.
            reply = reply._replace(headers=[*reply.headers, (b"cache-control", b"no-store")])
        await to_response(reply)(scope, receive, send)


class ServerApi:
    """Has a method for each of ``SERVER_ROUTES``, and ``relay`` for all of ``BATCH_ROUTES``."""

    def __init__(self, config: Config, batches: Batches) -> None:
        self._config, self._batches = config, batches

    async def health(self, scope: Scope, receive: Receive) -> Reply:
        return Reply(200, b"{}")

    async def list(self, scope: Scope, receive: Receive) -> Reply:
        summaries = [batch.describe(models.BatchSummary) for batch in self._batches.all()]
        return models.to_reply(models.Batches(summaries))

    async def make(self, scope: Scope, receive: Receive) -> Reply:
        batch = await self._batches.make(await self._read_spec(scope, receive))
        location = BATCH_PATH.format(name=urllib.parse.quote(batch.name, safe=""))
        return _description(batch, 201, (b"location", location.encode()))

    async def describe(self, scope: Scope, receive: Receive) -> Reply:
        batch = self._batches.find(scope["path_params"]["name"])
        batch.renew_lease()
        return _description(batch, 200)

    async def swap(self, scope: Scope, receive: Receive) -> Reply:
        name, spec = scope["path_params"]["name"], await self._read_spec(scope, receive)
        if spec.name not in (None, name):
            raise bad_request(f"the body names {spec.name!r}, but the path names {name!r:.80}")
        return _description(await self._batches.swap(name, spec), 200)

    async def close(self, scope: Scope, receive: Receive) -> Reply:
        await self._batches.delete(scope["path_params"]["name"])
        return Reply(204)

    async def relay(self, route: str, scope: Scope, receive: Receive) -> Reply:
        body = await receive_body(scope, receive, self._config.max_body)
        header = scope[HEADERS].get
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

    async def _read_spec(self, scope: Scope, receive: Receive) -> models.Spec:
        """Checks all that it can here, so that a wrong request costs no process."""
        body = await receive_body(scope, receive, min(self._config.max_body, MAX_SPEC))
        spec = read_body(body, _content_type(scope[HEADERS].get(b"content-type")), models.Spec)
        screen_id(spec.id)
        if isinstance(spec.seed, list) and spec.num_envs <= self._config.max_envs:
            seeding.expand(spec.seed, range(spec.num_envs))  # Batches refuses a larger num_envs
        screen(spec.env_kwargs, "env_kwargs", self._config.trusted)
        if spec.groups:  # an env that makes up its agents is asked about these names
            screen({"groups": list(spec.groups.values())}, "the body", self._config.trusted)
        checked_levels(spec.level_sequence())
        return spec


@functools.lru_cache(maxsize=16)
def _content_type(header: bytes | None) -> str:
    return header.decode("latin-1").partition(";")[0].strip().lower() if header else JSON


def _description(batch: NamedBatch, status: int, *headers: tuple[bytes, bytes]) -> Reply:
    reply = models.to_reply(batch.describe(models.Batch), status)
    return reply._replace(headers=[(b"etag", batch.etag), *headers])


def _always(reply: Reply) -> Handler:
    async def handler(scope: Scope, receive: Receive) -> Reply:
        return reply

    return handler


def _page() -> Reply:
    """The page at ``/``, with a policy that lets a browser run only its script and its style."""
    page = importlib.resources.files(__package__).joinpath("page.html").read_bytes()
    policy = b"default-src 'none'; connect-src 'self'; img-src blob: data:; base-uri 'none'; "
    policy += b"form-action 'none'; frame-ancestors 'none'"
    for tag, code in re.findall(rb"<(script|style)>(.*?)</\1>", page, re.DOTALL):
        policy += b"; %s-src 'sha256-%s'" % (tag, base64.b64encode(hashlib.sha256(code).digest()))
    return Reply(200, page, "text/html; charset=utf-8", [(b"content-security-policy", policy)])
