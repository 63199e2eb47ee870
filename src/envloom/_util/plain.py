"""Encodes plain data as bytes. It is exact, and unlike pickle, loading runs no code.

Plain data is numbers, text, bytes, arrays, lists, and the types in ``value_types``, such as dicts,
dates and generators. Types are matched exactly, since a subclass would come back as its base.

The bytes are a line of JSON, followed by the raw memory of the arrays. A value that JSON lacks is
written as ``{tag: parts}``. Checkpoints hold these bytes, so a tag must keep its meaning for ever.
"""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from envloom._util import value_types
from envloom._util.value_types import Scope as Scope

_JSON = json.JSONEncoder(separators=(",", ":"), check_circular=False)  # a tree has no cycles
_flat = itertools.chain.from_iterable
_DEPTH = 64
_SAME_IN_JSON = frozenset({type(None), bool, int, str})
_NODE_BYTES = 100  # what each value counts toward a limit, as it is as slow as that many bytes


class NotPlain(Exception):
    """A value is not plain data. The message names it, as in "an object of type Foo"."""


class TooLarge(NotPlain):
    """A value is larger than the limit given to ``dumps``."""


def dumps(value: Any, limit: float = math.inf, scope: Scope = Scope.VALUES) -> bytes:
    """Equal values give equal bytes. Raises ``NotPlain``, or ``TooLarge`` past about ``limit``."""
    if type(value) is int or (type(value) is float and math.isfinite(value)):
        return b"%r\n" % value  # as below, in a tenth of the time
    if value is None:
        return b"null\n"
    writer = _Writer(limit, scope)
    text = _JSON.encode(writer.tree(value, 0))
    return b"".join([text.encode(), b"\n", *writer.chunks])


def loads(data: bytes, defer: bool = False) -> Any:
    """Decodes what ``dumps`` made. Any other bytes raise ``ValueError``.

    Args:
        defer: An object whose class is not loaded here becomes a ``value_types.Deferred``.
    """
    text, _, memory = data.partition(b"\n")
    try:
        return _Reader(memory, defer).value(json.loads(text))
    except (TypeError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
        raise ValueError(f"malformed data: {error!r}") from error


def is_plain(value: Any, scope: Scope = Scope.VALUES) -> bool:
    try:
        dumps(value, scope=scope)
    except NotPlain:
        return False
    return True


class _Writer:
    def __init__(self, limit: float, scope: Scope) -> None:
        self.chunks: dict[bytes, int] = {}  # each piece of raw memory once, with its offset
        self._room, self._offset, self._scope = limit, 0, scope
        # Most values are leaves, and with no limit to count them toward, they need no call.
        self._uncounted = _SAME_IN_JSON if limit == math.inf else ()

    def tree(self, value: Any, depth: int) -> Any:
        """The value in the types of JSON."""
        if not self._uncounted:
            self._spend(_NODE_BYTES)
        kind = type(value)
        if kind in _SAME_IN_JSON or (kind is float and math.isfinite(value)):
            return value
        if depth > _DEPTH:
            raise NotPlain("a value that holds itself, or is nested too deeply")
        if kind is list:
            return self._trees(value, depth + 1)
        if kind is tuple:
            return {"tuple": self._trees(value, depth + 1)}
        if kind is dict:
            return {"dict": self._trees(_flat(value.items()), depth + 1)}
        if kind is bytes or kind is bytearray:
            return {kind.__name__: self._chunk(bytes(value))}
        if kind is np.ndarray or isinstance(value, np.generic):
            return self._array(value, depth)
        if (found := value_types.taken_apart(value, self._scope)) is None:
            raise NotPlain(f"an object of type {kind.__qualname__}")
        tag, parts = found
        return {tag: self._trees(parts, depth + 1)}

    def _trees(self, values: Iterable[Any], depth: int) -> list[Any]:
        trees = []
        for value in values:  # a comprehension would cost a call, and most of these are short
            trees.append(value if type(value) in self._uncounted else self.tree(value, depth))
        return trees

    def _array(self, value: Any, depth: int) -> Any:
        dtype = value.dtype
        if dtype.kind == "O":
            return {"objects": [value.shape, self.tree(value.ravel().tolist(), depth + 1)]}
        if dtype.kind == "V":
            raise NotPlain(f"an array of {dtype}")
        if value.nbytes > self._room:
            raise TooLarge("a large array")
        tag = "array" if type(value) is np.ndarray else "scalar"
        value = np.asarray(value)
        return {tag: [value.dtype.str, value.shape, *self._chunk(value.tobytes())]}

    def _chunk(self, data: bytes) -> list[int]:
        """Adds raw memory, and returns where it starts and stops."""
        self._spend(len(data))
        if data not in self.chunks:
            self.chunks[data] = self._offset
            self._offset += len(data)
        return [self.chunks[data], self.chunks[data] + len(data)]

    def _spend(self, size: int) -> None:
        self._room -= size
        if self._room < 0:
            raise TooLarge("a large value")


class _Reader:
    def __init__(self, memory: bytes, defer: bool) -> None:
        self._memory, self._defer = memory, defer

    def value(self, tree: Any) -> Any:
        if type(tree) is list:
            return [self.value(item) for item in tree]
        if type(tree) is not dict:
            return tree
        [(tag, parts)] = tree.items()
        if tag in ("bytes", "bytearray"):
            data = self._memory[slice(*parts)]
            return data if tag == "bytes" else bytearray(data)
        if tag in ("array", "scalar"):
            dtype, shape, start, stop = parts
            array = np.frombuffer(self._memory[start:stop], dtype).reshape(shape).copy()
            return array if tag == "array" else array[()]
        joined = value_types.JOINERS[tag](*map(self.value, parts))
        if type(joined) is value_types.Deferred and not self._defer:
            raise ValueError(f"the class {joined.module}.{joined.name} is not loaded")
        return joined
