"""A space as structured JSON and back, and the names of its leaves on the wire."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from envloom._data.layout import Array, Space, children
from envloom._http.wire.values import listed, with_floats
from envloom._util.errors import UsageError


class Opaque(spaces.Space[Any]):
    """Stands in a client for a space class of the env's own, such as MiniGrid's mission."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def contains(self, x: Any) -> bool:
        return True

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Opaque) and other.name == self.name

    def __repr__(self) -> str:
        return f"Opaque({self.name!r})"


def described(space: Space) -> dict[str, Any]:
    """Raises ``UsageError`` for a space whose values cannot cross the network."""
    if isinstance(space, spaces.Dict):
        keys = list(space.spaces)
        if not {*map(type, keys)} <= {str, int} or len({*map(str, keys)}) != len(keys):
            raise UsageError(f"the keys {keys} cannot be served: they must be distinct as text")
        parts = {str(key): described(part) for key, part in space.spaces.items()}
        return {"kind": "dict", "keys": keys, "spaces": parts}
    if isinstance(space, spaces.Tuple | spaces.OneOf):
        kind = "tuple" if isinstance(space, spaces.Tuple) else "one_of"
        return {"kind": kind, "spaces": [described(part) for part in space.spaces]}
    if isinstance(space, spaces.Sequence):
        return {"kind": "sequence", "space": described(space.feature_space), "stack": space.stack}
    if isinstance(space, spaces.Graph):
        edges = None if space.edge_space is None else described(space.edge_space)
        return {"kind": "graph", "nodes": described(space.node_space), "edges": edges}
    if isinstance(space, spaces.Text):
        lengths = {"min_length": space.min_length, "max_length": space.max_length}
        return {"kind": "text", **lengths, "charset": "".join(space.character_list)}
    if isinstance(space, spaces.Box):
        return _array("box", space, low=_bound(space.low), high=_bound(space.high))
    if isinstance(space, spaces.Discrete):
        return _array("discrete", space, n=int(space.n), start=int(space.start))
    if isinstance(space, spaces.MultiDiscrete):
        return _array("multi_discrete", space, nvec=listed(space.nvec), start=listed(space.start))
    if isinstance(space, spaces.MultiBinary):
        return _array("multi_binary", space, n=np.asarray(space.n).tolist())
    return {"kind": "opaque", "name": type(space).__name__}


def _array(kind: str, space: Space, **more: Any) -> dict[str, Any]:
    dtype = np.dtype(space.dtype)
    if dtype.itemsize > 8:
        raise UsageError(f"{space} cannot be served: neither JSON nor safetensors has {dtype}")
    return {"kind": kind, "shape": [int(n) for n in space.shape or ()], "dtype": dtype.name, **more}


def _bound(values: Array) -> Any:
    """One number if all are equal, as an image's are."""
    flat = values.reshape(-1)
    return listed(flat[:1])[0] if flat.size and (flat == flat[0]).all() else listed(values)


def rebuilt(about: dict[str, Any]) -> Space:
    """The space that ``described`` was given."""
    dtype = np.dtype(about.get("dtype", "int64"))
    match about["kind"]:
        case "dict":
            return spaces.Dict([(key, rebuilt(about["spaces"][str(key)])) for key in about["keys"]])
        case "tuple":
            return spaces.Tuple([rebuilt(part) for part in about["spaces"]])
        case "one_of":
            return spaces.OneOf([rebuilt(part) for part in about["spaces"]])
        case "sequence":
            return spaces.Sequence(rebuilt(about["space"]), stack=about["stack"])
        case "graph":
            parts: Any = [part and rebuilt(part) for part in (about["nodes"], about["edges"])]
            return spaces.Graph(*parts)
        case "text":
            least, charset = about["min_length"], about["charset"]
            return spaces.Text(about["max_length"], min_length=least, charset=charset)
        case "box":
            low, high = (_filled(about[end], about["shape"], dtype) for end in ("low", "high"))
            return spaces.Box(low, high, tuple(about["shape"]), dtype.type)
        case "discrete":
            rare: Any = {} if dtype == np.int64 else {"dtype": dtype}  # Gymnasium 1.1 has none
            return spaces.Discrete(about["n"], start=about["start"], **rare)
        case "multi_discrete":
            return spaces.MultiDiscrete(about["nvec"], dtype.name, start=about["start"])
        case "multi_binary":
            return spaces.MultiBinary(about["n"])
    return Opaque(about["name"])


def _filled(bound: Any, shape: list[int], dtype: np.dtype[Any]) -> Array:
    values = np.array(with_floats(bound), dtype)
    return values.reshape(shape) if values.ndim else np.full(shape, values)


def suffixes(space: Space) -> list[str]:
    """What follows a field's name for each leaf, in a ``Layout``'s order: ``.image``, ``.0``."""
    found = list(_suffixes(space, ""))
    if len(set(found)) != len(found):
        raise UsageError(f"{space} cannot be served: two of its parts have the same dotted name")
    return found


def _suffixes(space: Space, prefix: str) -> Iterator[str]:
    parts = children(space)
    if parts is None:
        yield prefix
    for key, part in parts or ():
        yield from _suffixes(part, f"{prefix}.{key}")
