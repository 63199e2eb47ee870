"""Reads the query and the body of a request. What is malformed raises ``BadValue``."""

from __future__ import annotations

import functools
import urllib.parse
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from envloom._data.layout import ARRAY_SPACES, Layout, Space, children
from envloom._data.values import as_numbers, fit
from envloom._http.wire import tensors
from envloom._http.wire.messages import JSON, TENSORS, Call, Refusal
from envloom._http.wire.spaces import suffixes
from envloom._http.wire.values import parse, untagged, with_floats
from envloom._util.errors import BadValue


@functools.lru_cache(maxsize=64)
def query_of(query: bytes, known: tuple[str, ...]) -> Mapping[str, str]:
    pairs = urllib.parse.parse_qsl(query.decode("latin-1"), keep_blank_values=True)
    given = dict(pairs)
    if len(given) != len(pairs):
        raise BadValue(
            "a query parameter is given twice: write a list with commas between its items"
        )
    _require_known(given, known, "query parameter")
    return given


def number(text: str, name: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 19):
        raise BadValue(f"{name} must be a whole number, 0 or more, got {text!r:.80}")
    return int(text)


def switch(text: str, name: str) -> bool:
    if text not in ("true", "false"):
        raise BadValue(f"{name} must be true or false, got {text!r:.80}")
    return text == "true"


def json_object(body: bytes, content_type: str, known: Collection[str]) -> dict[str, Any]:
    """The body's members, less those that are null. No body is an empty object."""
    if not body:
        return {}
    if content_type != JSON:
        message = f"send this body with `Content-Type: {JSON}`, not {content_type!r:.80}"
        raise Refusal(415, "bad_content_type", message)
    given = parse(body)
    if type(given) is not dict:
        raise BadValue(f"the body must be a JSON object, got {given!r:.80}")
    _require_known(given, known, "member")
    return {name: value for name, value in given.items() if value is not None}


def _require_known(given: Collection[str], known: Collection[str], kind: str) -> None:
    for name in given:
        if name not in known:
            takes = ", ".join(known) or "none"
            raise BadValue(f"this route has no {kind} {name!r:.80}: it takes {takes}")


class StepReader:
    """Reads the body of a step, in either format."""

    _OTHERS = ("env_ids", "seq", "fields")

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._names = ["actions" + suffix for suffix in suffixes(layout.space)]
        self._flat = not layout.nested
        self._known = (*self._names, *self._OTHERS)

    def read(self, call: Call, tagged: bool) -> dict[str, Any]:
        """Its members, with ``actions`` as ``VecEnv.step`` takes them."""
        leaves: list[Any] = []
        given: dict[str, Any]
        if call.content_type == TENSORS:
            given, texts = tensors.unpack_foreign(call.body)
            if self._flat and len(given) == 1 and "actions" in given and not texts:
                return given  # the usual body, at half the cost
            given = self._from_tensors(given, texts)
            leaves += map(given.pop, self._names)
        else:
            given = json_object(call.body, call.content_type, ("actions", *self._OTHERS))
            if "actions" not in given:
                raise BadValue('a step needs a body with "actions"')
            _split(self._layout.space, given["actions"], "actions", leaves)
        for index, (leaf, batch) in enumerate(zip(self._layout.leaves, leaves, strict=True)):
            if type(batch) is not list:
                continue
            if not leaf.shapeless:
                leaves[index] = with_floats(batch)
            elif tagged:
                leaves[index] = untagged(batch)
            else:
                leaves[index] = [_value(leaf.space, item, self._names[index]) for item in batch]
        given["actions"] = self._layout.join(leaves)
        return given

    def _from_tensors(self, arrays: dict[str, Any], texts: dict[str, str]) -> dict[str, Any]:
        _require_known(arrays, self._known, "tensor")
        given: dict[str, Any] = arrays
        # Other metadata is the library's own, such as "format".
        given.update(
            {name: parse(text, name) for name, text in texts.items() if name in self._known}
        )
        for name in self._names:
            if name not in given:
                raise BadValue(f"a step needs the tensors {self._names}, and {name!r} is missing")
        if isinstance(given.get("seq"), np.ndarray) and given["seq"].size == 1:
            given["seq"] = given["seq"].item()
        return given


def _split(space: Space, value: Any, name: str, found: list[Any]) -> None:
    """As ``Layout.split``, where keys are text and tuples are lists."""
    parts = children(space)
    if parts is None:
        found.append(value)
        return
    keys = [key for key, _ in parts]
    if isinstance(space, spaces.Dict):
        keys = [str(key) for key in keys]
        if type(value) is not dict or value.keys() != set(keys):
            raise BadValue(f"{name} must be an object with the keys {keys}, got {value!r:.80}")
    elif type(value) is not list or len(value) != len(keys):
        raise BadValue(f"{name} must be a list of the tuple's {len(keys)} parts, got {value!r:.80}")
    for key, (_, part) in zip(keys, parts, strict=True):
        _split(part, value[key], f"{name}.{key}", found)


def _value(space: Space, value: Any, name: str, stacked: bool = False) -> Any:
    """One value of ``space`` from plain JSON, or with ``stacked`` any number along a first axis."""
    if isinstance(space, ARRAY_SPACES):
        numbers = with_floats(value)
        count = as_numbers(numbers, name).shape[:1] if stacked else ()
        shape = (*count, *(space.shape or ()))
        if count == (0,):
            return np.zeros(shape, space.dtype)
        array = fit(numbers, shape, np.dtype(space.dtype), name)
        return array[()] if isinstance(space, spaces.Discrete) else array
    if children(space) is not None:
        layout, parts = Layout(space, name), list[Any]()
        _split(space, value, name, parts)
        pairs = zip(layout.leaves, parts, strict=True)
        return layout.join([_value(leaf.space, part, leaf.name, stacked) for leaf, part in pairs])
    if stacked:
        return tuple(_value(space, item, name) for item in _list(value, name))
    if isinstance(space, spaces.Sequence):
        if space.stack:
            return _value(space.feature_space, value, name, stacked=True)
        return tuple(_value(space.feature_space, item, name) for item in _list(value, name))
    if isinstance(space, spaces.OneOf):
        pair, count = _list(value, name), (len(space.spaces),)
        if len(pair) != 2 or type(pair[0]) is not int or not 0 <= pair[0] < count[0]:
            raise BadValue(f"{name} must be [index below {count[0]}, value], got {value!r:.80}")
        return np.int64(pair[0]), _value(space.spaces[pair[0]], pair[1], name)
    if isinstance(space, spaces.Graph):
        return _graph(space, value, name)
    return value


def _graph(space: spaces.Graph, value: Any, name: str) -> spaces.GraphInstance:
    keys = spaces.GraphInstance._fields
    if type(value) is not dict or value.keys() != set(keys):
        raise BadValue(f"{name} must be an object with the keys {list(keys)}, got {value!r:.80}")
    nodes = _value(space.node_space, value["nodes"], f"{name}.nodes", stacked=True)
    if space.edge_space is None or value["edges"] is None:
        return spaces.GraphInstance(nodes, None, None)
    edges = _value(space.edge_space, value["edges"], f"{name}.edges", stacked=True)
    link = spaces.Box(0, 2**31 - 1, (2,), np.int32)
    links = _value(link, value["edge_links"], f"{name}.edge_links", stacked=True)
    return spaces.GraphInstance(nodes, edges, links)


def _list(value: Any, name: str) -> list[Any]:
    if type(value) is not list:
        raise BadValue(f"{name} must be a list, got {value!r:.80}")
    return value
