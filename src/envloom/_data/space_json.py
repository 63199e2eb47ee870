"""A space as strict JSON and back, in which a float that is not finite is a string."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from gymnasium import spaces

from envloom._data.layout import Array, Space
from envloom._util.errors import UsageError
from envloom._util.old_versions import OneOf

NON_FINITE = {"Infinity": math.inf, "-Infinity": -math.inf, "NaN": math.nan}


def encode_array(array: Array) -> Any:
    """Returns a numeric array's exact values as nested lists."""
    if array.dtype.kind != "f" or np.isfinite(array).all():
        return array.tolist()
    cells = array.astype(object)
    cells[np.isnan(array)] = "NaN"
    cells[array == np.inf] = "Infinity"
    cells[array == -np.inf] = "-Infinity"
    return cells.tolist()


def decode_floats(value: Any) -> Any:
    """Turns the strings "Infinity", "-Infinity" and "NaN" in plain JSON into floats."""
    if type(value) is str:
        return NON_FINITE.get(value, value)
    if type(value) is list:
        numeric = {*map(type, value)} <= {int, float}
        return value if numeric else [decode_floats(item) for item in value]
    if type(value) is dict:
        return {key: decode_floats(item) for key, item in value.items()}
    return value


class Opaque(spaces.Space[Any]):
    """A stand-in for a space class that the env defines, such as MiniGrid's mission."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def contains(self, x: Any) -> bool:
        return True

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Opaque) and other.name == self.name

    def __repr__(self) -> str:
        return f"Opaque({self.name!r})"


@functools.singledispatch
def encode_space(space: Space) -> dict[str, Any]:
    """Describes a space in JSON. Raises ``UsageError`` if its values cannot cross the network."""
    return {"kind": "opaque", "name": type(space).__name__}


@encode_space.register(spaces.Dict)
def _encode_dict(space: spaces.Dict) -> dict[str, Any]:
    keys = list(space.spaces)
    if not {*map(type, keys)} <= {str, int} or len({*map(str, keys)}) != len(keys):
        raise UsageError(f"the keys {keys} cannot be served: they must be distinct as text")
    parts = {str(key): encode_space(part) for key, part in space.spaces.items()}
    return {"kind": "dict", "keys": keys, "spaces": parts}


@encode_space.register(spaces.Tuple | OneOf)
def _encode_parts(space: spaces.Tuple[Any] | OneOf[Any]) -> dict[str, Any]:
    kind = "tuple" if isinstance(space, spaces.Tuple) else "one_of"
    return {"kind": kind, "spaces": [encode_space(part) for part in space.spaces]}


@encode_space.register(spaces.Sequence)
def _encode_sequence(space: spaces.Sequence) -> dict[str, Any]:
    return {"kind": "sequence", "space": encode_space(space.feature_space), "stack": space.stack}


@encode_space.register(spaces.Graph)
def _encode_graph(space: spaces.Graph) -> dict[str, Any]:
    edges = None if space.edge_space is None else encode_space(space.edge_space)
    return {"kind": "graph", "nodes": encode_space(space.node_space), "edges": edges}


@encode_space.register(spaces.Text)
def _encode_text(space: spaces.Text) -> dict[str, Any]:
    lengths = {"min_length": space.min_length, "max_length": space.max_length}
    return {"kind": "text", **lengths, "charset": "".join(space.character_list)}


@encode_space.register(spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary)
def _encode_array_space(space: Any) -> dict[str, Any]:
    dtype = np.dtype(space.dtype)
    if dtype.itemsize > 8:
        raise UsageError(f"{space} cannot be served: neither JSON nor safetensors has {dtype}")
    common = {"shape": [int(n) for n in space.shape], "dtype": dtype.name}
    if isinstance(space, spaces.Box):
        return {
            "kind": "box",
            **common,
            "low": _encode_bound(space.low),
            "high": _encode_bound(space.high),
        }
    if isinstance(space, spaces.Discrete):
        return {"kind": "discrete", **common, "n": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.MultiDiscrete):
        nvec, start = space.nvec.tolist(), space.start.tolist()
        return {"kind": "multi_discrete", **common, "nvec": nvec, "start": start}
    return {"kind": "multi_binary", **common, "n": np.asarray(space.n).tolist()}


def _encode_bound(values: Array) -> Any:
    """Encodes a bound of a Box: as one number if all are equal, as they are for an image."""
    flat = values.reshape(-1)
    return (
        encode_array(flat[:1])[0] if flat.size and (flat == flat[0]).all() else encode_array(values)
    )


def decode_space(about: dict[str, Any]) -> Space:
    """Builds the space that ``encode_space`` has described."""
    dtype = np.dtype(about.get("dtype", "int64"))
    match about["kind"]:
        case "dict":
            return spaces.Dict(
                [(key, decode_space(about["spaces"][str(key)])) for key in about["keys"]]
            )
        case "tuple":
            return spaces.Tuple([decode_space(part) for part in about["spaces"]])
        case "one_of":
            return OneOf([decode_space(part) for part in about["spaces"]])
        case "sequence":
            return spaces.Sequence(decode_space(about["space"]), stack=about["stack"])
        case "graph":
            parts: Any = [part and decode_space(part) for part in (about["nodes"], about["edges"])]
            return spaces.Graph(*parts)
        case "text":
            least, charset = about["min_length"], about["charset"]
            return spaces.Text(about["max_length"], min_length=least, charset=charset)
        case "box":
            low, high = (
                _decode_bound(about[end], about["shape"], dtype) for end in ("low", "high")
            )
            return spaces.Box(low, high, tuple(about["shape"]), dtype.type)
        case "discrete":
            # Discrete takes no dtype in older Gymnasiums, so pass one only where it is needed.
            extra: Any = {} if dtype == np.int64 else {"dtype": dtype}
            return spaces.Discrete(about["n"], start=about["start"], **extra)
        case "multi_discrete":
            return spaces.MultiDiscrete(about["nvec"], dtype.name, start=about["start"])
        case "multi_binary":
            return spaces.MultiBinary(about["n"])
    return Opaque(about["name"])


def _decode_bound(bound: Any, shape: list[int], dtype: np.dtype[Any]) -> Array:
    values = np.array(decode_floats(bound), dtype)
    return values.reshape(shape) if values.ndim else np.full(shape, values)
