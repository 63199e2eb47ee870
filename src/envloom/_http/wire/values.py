"""Python values as strict JSON, in two encodings.

The *plain* encoding is what any language expects: arrays and tuples are lists, and a float that is
not finite is a string such as ``"NaN"``. The *tagged* one, which ``connect`` uses, keeps Python's
and NumPy's types, as in ``{"$tuple": [1, 2]}``. Decoding either one runs no code of the sender's.

``_util.plain`` does a like job for checkpoints, but in a binary format that no client could read.
"""

from __future__ import annotations

import base64
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import GraphInstance

from envloom._data.layout import Array
from envloom._data.space_json import NON_FINITE, encode_array
from envloom._util.errors import BadValue

MAX_DEPTH = 32  # levels of nesting in JSON


_JSON_SCALARS = frozenset({type(None), bool, int, str})
_DTYPES = {np.dtype(code).name: np.dtype(code).newbyteorder("<") for code in "?bBhHiIqQefd"}
_NAMES = {np.dtype(name): name for name in _DTYPES}  # a table, as dtype.name takes 2 us


class ValueEncoder:
    """A function that turns a value into lists, dicts and scalars that ``json`` can write.

    Args:
        tagged: Chooses the tagged encoding over the plain one.
        lenient: An object that is not data becomes ``{"$repr": text}``, instead of a ``BadValue``.
    """

    def __init__(self, tagged: bool, lenient: bool = False) -> None:
        self._tagged, self._lenient = tagged, lenient

    def __call__(self, value: Any, within: tuple[int, ...] = ()) -> Any:
        """``within`` has the ids of the containers around ``value``, by which a cycle shows."""
        kind = type(value)
        if kind in _JSON_SCALARS:
            return value
        if kind is dict and _is_flat(value):  # as most infos are
            return value
        if kind is float:
            return value if math.isfinite(value) else self._tag("$float", _float_name(value))
        if isinstance(value, np.generic) and value.dtype in _NAMES:
            item = self(value.item())
            return {"$scalar": [_NAMES[value.dtype], item]} if self._tagged else item
        if isinstance(value, np.ndarray) and value.dtype.name in _DTYPES:
            return self._array(value)
        if id(value) in within or len(within) >= MAX_DEPTH:
            return self._not_data(value, "holds itself, or is nested too deeply")
        return self._other(value, (*within, id(value)))

    def _other(self, value: Any, within: tuple[int, ...]) -> Any:
        if isinstance(value, Mapping):
            return self._mapping(value, within)
        if isinstance(value, GraphInstance):
            return self._tag("$graph", self._mapping(value._asdict(), within))
        if isinstance(value, list | tuple | set | frozenset):
            items = [self(item, within) for item in value]
            tag = "$tuple" if isinstance(value, tuple) else "$set"
            return items if isinstance(value, list) else self._tag(tag, items)
        if isinstance(value, bytes | bytearray):
            return self._tag("$bytes", base64.b64encode(value).decode())
        if isinstance(value, str):
            return str.__str__(value)
        for base in (int, float):  # a subclass, such as an IntEnum
            if isinstance(value, base):
                return self(base(value))
        if isinstance(value, np.ndarray) and value.dtype.kind in "OUS":
            return self(value.tolist(), within)
        return self._not_data(value, "is not plain data")

    def _mapping(self, value: Mapping[Any, Any], within: tuple[int, ...]) -> Any:
        if all(type(key) is str and key[:1] != "$" for key in value):
            return {key: self(item, within) for key, item in value.items()}
        pairs = [[self(key, within), self(item, within)] for key, item in value.items()]
        if self._tagged:
            return {"$dict": pairs}
        named = {key if type(key) is str else json.dumps(key): item for key, item in pairs}
        return named if len(named) == len(pairs) else {"$dict": pairs}  # 1 and "1" would collide

    def _array(self, array: Array) -> Any:
        if not self._tagged:
            return encode_array(array)
        data = array.astype(_DTYPES[array.dtype.name], copy=False).tobytes()
        return {"$array": [array.dtype.name, list(array.shape), base64.b64encode(data).decode()]}

    def _tag(self, tag: str, content: Any) -> Any:
        return {tag: content} if self._tagged else content

    def _not_data(self, value: Any, why: str) -> Any:
        if self._lenient:
            return {"$repr": f"{value!r:.200}"}
        raise BadValue(f"a {type(value).__name__} cannot cross the network, as it {why}")


def _is_flat(value: dict[Any, Any]) -> bool:
    """Whether a dict is its own encoding: simple values, under keys that cannot be tags."""
    simple = _JSON_SCALARS.issuperset(map(type, value.values()))
    return simple and {str}.issuperset(map(type, value)) and "$" not in "".join(value)


def _float_name(number: float) -> str:
    return "NaN" if number != number else "Infinity" if number > 0 else "-Infinity"


def decode_tagged(value: Any) -> Any:
    """Returns the value that tagged JSON stands for. Raises ``BadValue`` for a malformed tag."""
    try:
        with np.errstate(over="raise"):
            return _decode(value)
    except (TypeError, ValueError, KeyError, ArithmeticError) as error:
        raise BadValue(f"a tagged value is malformed ({error!r:.80})") from None


def _decode(value: Any) -> Any:
    if type(value) is list:
        return [_decode(item) for item in value]
    if type(value) is not dict:
        return value
    tag = next(iter(value)) if len(value) == 1 else None
    if tag not in _TAGS:
        return {key: _decode(item) for key, item in value.items()}
    return _TAGS[tag](_decode(value[tag]))


def _array(name: str, shape: list[int], data: str) -> Array:
    return np.frombuffer(base64.b64decode(data), _DTYPES[name]).astype(name).reshape(shape)


def _scalar(name: str, item: Any) -> Any:
    return _DTYPES[name].type(item)


_TAGS: dict[Any, Any] = {
    "$float": NON_FINITE.__getitem__,
    "$scalar": lambda parts: _scalar(*parts),
    "$array": lambda parts: _array(*parts),
    "$graph": lambda parts: GraphInstance(**parts),
    "$tuple": tuple,
    "$set": set,
    "$dict": dict,
    "$bytes": base64.b64decode,
}
