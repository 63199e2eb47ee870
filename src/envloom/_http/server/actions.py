"""Reads the body of a step. No model can check its actions, whose form the action space decides."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from envloom._data.layout import ARRAY_SPACES, Layout, Space, check_nesting, children
from envloom._data.space_json import decode_floats
from envloom._data.values import as_numbers, fit
from envloom._http.server.models import Actions, Move
from envloom._http.server.requests import checked, parse_json, read_body, require_known
from envloom._http.wire import tensors
from envloom._http.wire.messages import TENSORS, Call
from envloom._http.wire.spaces import leaf_names
from envloom._http.wire.values import decode_tagged
from envloom._util.errors import BadValue
from envloom._util.old_versions import OneOf


class ActionReader:
    """Reads the actions of one space, in JSON or safetensors.

    Attributes:
        names: Of the tensor for each leaf.
    """

    def __init__(self, layout: Layout, field: str = "actions") -> None:
        self._layout, self._field = layout, field
        self.names = leaf_names(layout.space, field)

    def from_json(self, value: Any, tagged: bool) -> Any:
        return self._joined(_split(self._layout.space, value, self._field), tagged)

    def from_tensors(self, given: Mapping[str, Any], tagged: bool) -> Any:
        for name in self.names:
            if name not in given:
                raise BadValue(f"a step needs the tensors {self.names}, and {name!r} is missing")
        return self._joined([given[name] for name in self.names], tagged)

    def _joined(self, columns: list[Any], tagged: bool) -> Any:
        for index, (leaf, column) in enumerate(zip(self._layout.leaves, columns, strict=True)):
            if type(column) is not list:
                continue
            if not leaf.shapeless:
                columns[index] = decode_floats(column)
            elif tagged:
                columns[index] = decode_tagged(column)
            else:
                columns[index] = [_decode(leaf.space, item, self.names[index]) for item in column]
        return self._layout.join(columns)


class GroupActionReader:
    """Reads actions by group. Whether a group may be left out is for the batch to say."""

    def __init__(self, layouts: Mapping[str, Layout]) -> None:
        self._readers = {x: ActionReader(layout, f"actions.{x}") for x, layout in layouts.items()}
        self.names = [name for reader in self._readers.values() for name in reader.names]

    def from_json(self, value: Any, tagged: bool) -> Any:
        if type(value) is not dict:
            groups = list(self._readers)
            raise BadValue(f"actions must be an object with the groups {groups}, got {value!r:.80}")
        require_known(value, self._readers, "group")
        given = {group: own for group, own in value.items() if own not in (None, [])}
        return {group: self._readers[group].from_json(own, tagged) for group, own in given.items()}

    def from_tensors(self, given: Mapping[str, Any], tagged: bool) -> Any:
        return {
            group: reader.from_tensors(given, tagged)
            for group, reader in self._readers.items()
            if not given.keys().isdisjoint(reader.names)
        }


def read_step(call: Call, reader: ActionReader | GroupActionReader, tagged: bool) -> Actions:
    """Returns the body, with ``actions`` as the batch's ``step`` takes them."""
    if call.content_type != TENSORS:
        body = read_body(call.body, call.content_type, Actions)
        body.actions = reader.from_json(body.actions, tagged)
        return body
    arrays, metadata = tensors.unpack_untrusted(call.body)
    if not metadata and len(arrays) == 1 and "actions" in arrays and reader.names == ["actions"]:
        return Actions(arrays["actions"])  # the usual body, with nothing left to check
    known = (*reader.names, *Move.__struct_fields__)
    require_known(arrays, known, "tensor")
    # Other metadata is ignored, since libraries add their own, such as "format".
    texts = {k: parse_json(text, k) for k, text in metadata.items() if k in known}
    given: dict[str, Any] = arrays | texts
    actions = reader.from_tensors(given, tagged)
    members = {name: given[name] for name in ("seq", "fields") if name in given}
    if type(seq := members.get("seq")) is np.ndarray and seq.size == 1:
        members["seq"] = seq.item()
    body = checked(members | {"actions": ()}, Actions, "member")
    # The batch checks the ids. The model would need a list, which takes 160 us for 4096.
    body.actions, body.env_ids = actions, given.get("env_ids")
    return body


def _split(space: Space, value: Any, name: str) -> list[Any]:
    """Does what ``Layout.split`` does, for JSON, in which a Dict's integer keys are text."""
    parts = children(space)
    if parts is None:
        return [value]
    if type(value) is dict:
        keys = {str(key): key for key, _ in parts}
        value = {keys.get(text, text): item for text, item in value.items()}
    check_nesting(space, value, name)
    return [leaf for key, part in parts for leaf in _split(part, value[key], f"{name}.{key}")]


@functools.singledispatch
def _decode(space: Space, value: Any, name: str) -> Any:
    """Turns plain JSON into one value of a space. Text, and a space of the env's own, stay JSON."""
    return value


@_decode.register(spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary)
def _decode_array(space: Space, value: Any, name: str) -> Any:
    array = fit(decode_floats(value), space.shape or (), np.dtype(space.dtype), name)
    return array[()] if isinstance(space, spaces.Discrete) else array


@_decode.register(spaces.Dict | spaces.Tuple)
def _decode_nested(space: Space, value: Any, name: str, decode_leaf: Any = _decode) -> Any:
    layout = Layout(space, name)
    pairs = zip(layout.leaves, _split(space, value, name), strict=True)
    return layout.join([decode_leaf(leaf.space, part, leaf.name) for leaf, part in pairs])


@_decode.register(spaces.Sequence)
def _decode_sequence(space: spaces.Sequence, value: Any, name: str) -> Any:
    return (_decode_stack if space.stack else _decode_each)(space.feature_space, value, name)


@_decode.register(OneOf)
def _decode_one_of(space: OneOf[Any], value: Any, name: str) -> Any:
    count = len(space.spaces)
    is_pair = type(value) is list and len(value) == 2
    if not (is_pair and type(value[0]) is int and 0 <= value[0] < count):
        raise BadValue(f"{name} must be [index below {count}, value], got {value!r:.80}")
    return np.int64(value[0]), _decode(space.spaces[value[0]], value[1], name)


@_decode.register(spaces.Graph)
def _decode_graph(space: spaces.Graph, value: Any, name: str) -> spaces.GraphInstance:
    keys = spaces.GraphInstance._fields
    if type(value) is not dict or value.keys() != set(keys):
        raise BadValue(f"{name} must be an object with the keys {list(keys)}, got {value!r:.80}")
    nodes = _decode_stack(space.node_space, value["nodes"], f"{name}.nodes")
    if space.edge_space is None or value["edges"] is None:
        return spaces.GraphInstance(nodes, None, None)
    edges = _decode_stack(space.edge_space, value["edges"], f"{name}.edges")
    link = spaces.Box(0, 2**31 - 1, (2,), np.int32)
    links = _decode_stack(link, value["edge_links"], f"{name}.edge_links")
    return spaces.GraphInstance(nodes, edges, links)


def _decode_each(space: Space, values: Any, name: str) -> tuple[Any, ...]:
    if type(values) is not list:
        raise BadValue(f"{name} must be a list, got {values!r:.80}")
    return tuple(_decode(space, value, name) for value in values)


def _decode_stack(space: Space, values: Any, name: str) -> Any:
    """Decodes any number of values of a space, stacked along a first axis as Gymnasium does."""
    if children(space) is not None:
        return _decode_nested(space, values, name, _decode_stack)
    if not isinstance(space, ARRAY_SPACES):
        return _decode_each(space, values, name)
    numbers = decode_floats(values)
    count = as_numbers(numbers, name).shape[:1]
    shape, dtype = (*count, *(space.shape or ())), np.dtype(space.dtype)
    return np.zeros(shape, dtype) if count == (0,) else fit(numbers, shape, dtype, name)
