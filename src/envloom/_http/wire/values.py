"""Python values as strict JSON, in two spellings.

The *plain* one is what any language expects: arrays and tuples are lists. The *tagged* one keeps
Python's and NumPy's types, for ``connect``. Reading either builds nothing but data.
"""

from __future__ import annotations

import base64
import json
import math
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np
from gymnasium.spaces import GraphInstance

from envloom._data.layout import Array
from envloom._util.errors import BadValue

MAX_DEPTH = 32  # of JSON

NON_FINITE = {"Infinity": math.inf, "-Infinity": -math.inf, "NaN": math.nan}

_AS_THEY_ARE = frozenset({type(None), bool, int, str})
_DTYPES = {np.dtype(code).name: np.dtype(code).newbyteorder("<") for code in "?bBhHiIqQefd"}
_NAMES = {np.dtype(name): name for name in _DTYPES}  # dtype.name takes 2 us


def parse(text: bytes | str, name: str = "the body") -> Any:
    """Raises ``BadValue`` for what is not strict JSON, or is nested too deeply."""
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


def _no_constant(word: str) -> NoReturn:
    raise ValueError(f'write {word} as the string "{word}"')


_decode = json.JSONDecoder(parse_constant=_no_constant).decode


def listed(array: Array) -> Any:
    """Nested lists of a numeric array's exact values."""
    if array.dtype.kind != "f" or np.isfinite(array).all():
        return array.tolist()
    cells = array.astype(object)
    cells[np.isnan(array)] = "NaN"
    cells[array == np.inf] = "Infinity"
    cells[array == -np.inf] = "-Infinity"
    return cells.tolist()


def with_floats(value: Any) -> Any:
    """Plain JSON, with the three spelled floats as numbers again."""
    if type(value) is str:
        return NON_FINITE.get(value, value)
    if type(value) is list:
        numeric = {*map(type, value)} <= {int, float}
        return value if numeric else [with_floats(item) for item in value]
    if type(value) is dict:
        return {key: with_floats(item) for key, item in value.items()}
    return value


class Speller:
    """Turns values into what ``json`` can write.

    Args:
        lenient: An object that is not data becomes ``{"$repr": text}``, instead of a ``BadValue``.
    """

    def __init__(self, tagged: bool, lenient: bool = False) -> None:
        self._tagged, self._lenient = tagged, lenient

    def __call__(self, value: Any, within: tuple[int, ...] = ()) -> Any:
        kind = type(value)
        if kind in _AS_THEY_ARE:
            return value
        if kind is dict and _is_flat(value):  # as most infos are
            return value
        if kind is float:
            return value if math.isfinite(value) else self._tag("$float", _spelled(value))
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
        for base in (int, float):  # an enum, say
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
        return named if len(named) == len(pairs) else {"$dict": pairs}  # as with 1 and "1"

    def _array(self, array: Array) -> Any:
        if not self._tagged:
            return listed(array)
        data = array.astype(_DTYPES[array.dtype.name], copy=False).tobytes()
        return {"$array": [array.dtype.name, list(array.shape), base64.b64encode(data).decode()]}

    def _tag(self, tag: str, content: Any) -> Any:
        return {tag: content} if self._tagged else content

    def _not_data(self, value: Any, why: str) -> Any:
        if self._lenient:
            return {"$repr": f"{value!r:.200}"}
        raise BadValue(f"a {type(value).__name__} cannot cross the network, as it {why}")


def _is_flat(value: dict[Any, Any]) -> bool:
    simple = _AS_THEY_ARE.issuperset(map(type, value.values()))
    return simple and {str}.issuperset(map(type, value)) and "$" not in "".join(value)


def _spelled(number: float) -> str:
    return "NaN" if number != number else "Infinity" if number > 0 else "-Infinity"


def untagged(value: Any) -> Any:
    """The value behind tagged JSON. Raises ``BadValue`` for a bad tag."""
    try:
        with np.errstate(over="raise"):
            return _untagged(value)
    except (TypeError, ValueError, KeyError, ArithmeticError) as error:
        raise BadValue(f"a tagged value is malformed ({error!r:.80})") from None


def _untagged(value: Any) -> Any:
    if type(value) is list:
        return [_untagged(item) for item in value]
    if type(value) is not dict:
        return value
    tag = next(iter(value)) if len(value) == 1 else None
    if tag not in _TAGS:
        return {key: _untagged(item) for key, item in value.items()}
    return _TAGS[tag](_untagged(value[tag]))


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
