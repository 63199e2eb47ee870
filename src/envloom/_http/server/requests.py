"""Turns the query and the JSON body of a request into models, or raises ``BadValue``."""

from __future__ import annotations

import functools
import json
import re
import urllib.parse
from collections.abc import Collection
from typing import Any, NoReturn, TypeVar

import msgspec

from envloom._http.server.models import Model, Object, member_schemas
from envloom._http.wire.messages import JSON, Refusal
from envloom._http.wire.values import MAX_DEPTH
from envloom._util.errors import BadValue

_M = TypeVar("_M", bound=Model)


@functools.lru_cache(maxsize=64)  # a client sends the same query with every step
def read_query(query: bytes, model: type[_M]) -> _M:
    pairs = urllib.parse.parse_qsl(query.decode("latin-1"), keep_blank_values=True)
    given = {name: _query_value(name, text) for name, text in pairs}
    if len(given) != len(pairs):
        raise BadValue(
            "a query parameter is given twice: write a list with commas between its items"
        )
    return checked(given, model, "query parameter")


def _query_value(name: str, text: str) -> Any:
    """The JSON value that a parameter stands for. msgspec's lax mode would take 1e3 or null too."""
    if name == "env_ids":
        return [_query_value("env_id", item) for item in text.split(",")]
    if name in ("tagged", "packets"):
        return {"true": True, "false": False}.get(text, text)
    return int(text) if name != "colours" and re.fullmatch("[0-9]{1,18}", text) else text


def read_body(body: bytes, content_type: str, model: type[_M]) -> _M:
    """An empty body counts as an empty object."""
    if body and content_type != JSON:
        message = f"send this body with `Content-Type: {JSON}`, not {content_type!r:.80}"
        raise Refusal(415, "bad_content_type", message)
    given = parse_json(body) if body else {}
    if type(given) is not dict:
        raise BadValue(f"the body must be a JSON object, got {given!r:.80}")
    return checked(given, model, "member")


def checked(given: Object, model: type[_M], kind: str) -> _M:
    """Builds a model from the members that a client gave. One that is null counts as absent."""
    require_known(given, model.__struct_fields__, kind)
    given = {name: value for name, value in given.items() if value is not None}
    names = [fields] if type(fields := given.get("fields")) is str else fields
    if type(names) is list and all(type(name) is str for name in names):
        given["fields"] = ",".join(names).split(",")  # any text may hold several names
    try:
        return msgspec.convert(given, model)
    except (msgspec.ValidationError, UnicodeError) as error:  # the last for half a UTF-16 pair
        message = f"a {kind} is wrong: {error!s:.200}"
        if (place := re.search(r"`\$\.(\w+)[^`]*`$", str(error))) and place[1] in given:
            advice = member_schemas(model)[place[1]].get("description", "")
            message += f". {place[1]} is {given[place[1]]!r:.80}. {advice}"
        raise BadValue(message.strip()) from None


def require_known(given: Collection[str], known: Collection[str], kind: str) -> None:
    for name in given:
        if name not in known:
            takes = ", ".join(known) or "none"
            raise BadValue(f"this route has no {kind} {name!r:.80}: it takes {takes}")


def parse_json(text: bytes | str, name: str = "the body") -> Any:
    """Parses strict JSON that is nested ``MAX_DEPTH`` levels deep at most."""
    too_deep = f"{name} is nested more than {MAX_DEPTH} levels deep"
    try:
        text = text if isinstance(text, str) else text.decode()
        value = _decode(text)
    except RecursionError:
        raise BadValue(too_deep) from None
    except ValueError as error:
        raise BadValue(f"{name} is not valid JSON: {error}") from None
    if text.count("[") + text.count("{") > MAX_DEPTH:
        level = [value]
        for _ in range(MAX_DEPTH):
            groups = (
                v.values() if type(v) is dict else v for v in level if type(v) in (dict, list)
            )
            level = [item for group in groups for item in group if type(item) in (dict, list)]
        if level:
            raise BadValue(too_deep)
    return value


def _refuse_constant(word: str) -> NoReturn:
    raise ValueError(f'write {word} as the string "{word}"')


# Python's parser and not msgspec's, which refuses half a UTF-16 pair. A Python str may hold one.
_decode = json.JSONDecoder(parse_constant=_refuse_constant).decode
