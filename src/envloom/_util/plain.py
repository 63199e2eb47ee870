"""Encodes plain data as bytes. It is exact, and unlike pickle, loading runs no code.

Plain data is numbers, text, bytes, dates, arrays, random generators, the types in ``value_types``,
and containers of those. Types are matched exactly, since a subclass would come back as its base.

The bytes are a line of JSON, followed by the raw memory of the arrays. A value that JSON lacks is
written as ``{tag: parts}``. Checkpoints hold these bytes, so a tag must keep its meaning for ever.
To add a type, take it apart in ``_taken_apart``, and put it together in ``_JOINERS``.
"""

from __future__ import annotations

import collections
import datetime
import enum
import importlib
import json
import math
import random
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.spaces import GraphInstance

from envloom._util import value_types

_JSON = json.JSONEncoder(separators=(",", ":"))
_DEPTH = 64
_NODE_BYTES = 100  # what each value counts toward a limit, as it is as slow as that many bytes
_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {
    "dict": dict,
    "OrderedDict": collections.OrderedDict,
    "Counter": collections.Counter,
}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, list, dict, set)}
_BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")


class NotPlain(Exception):
    """A value is not plain data. The message names it, as in "an object of type Foo"."""


class TooLarge(NotPlain):
    """A value is larger than the limit given to ``dumps``."""


class Scope(enum.IntEnum):
    """Which types count as plain. Each scope includes those before it."""

    BASIC = 0  # those of format version 1
    VALUES = 1  # also value types, such as a Path or the member of an Enum
    RECORDS = 2  # also dataclasses and namespaces, for data in which identity does not matter


def dumps(value: Any, limit: float = math.inf, scope: Scope = Scope.VALUES) -> bytes:
    """Equal values give equal bytes. Raises ``NotPlain``, or ``TooLarge`` past about ``limit``."""
    if type(value) is int or (type(value) is float and math.isfinite(value)):
        return b"%r\n" % value  # as below, in a tenth of the time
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


def as_base_generator(value: Any) -> Any:
    """Converts a generator of a subclass, such as old Gym's, to its base class, which is plain.

    Any other value is returned as it is.
    """
    kind = type(value)
    if issubclass(kind, np.random.Generator) and kind is not np.random.Generator:
        return np.random.Generator(value.bit_generator)
    if issubclass(kind, np.random.RandomState) and kind is not np.random.RandomState:
        return _random_state(value.get_state(legacy=False))
    if issubclass(kind, random.Random) and kind not in (random.Random, random.SystemRandom):
        version, words, gauss = value.getstate()
        return _python_random(version, np.array(words), gauss)
    return value


class _Writer:
    def __init__(self, limit: float, scope: Scope) -> None:
        self.chunks: dict[bytes, int] = {}  # each piece of raw memory once, with its offset
        self._room, self._offset, self._scope = limit, 0, scope

    def tree(self, value: Any, depth: int) -> Any:
        """The value in the types of JSON."""
        self._spend(_NODE_BYTES)
        kind = type(value)
        if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
            return value
        if depth > _DEPTH:
            raise NotPlain("a value that holds itself, or is nested too deeply")
        if kind is list:
            return [self.tree(item, depth + 1) for item in value]
        if kind is np.ndarray or isinstance(value, np.generic):
            return self._array(value, depth)
        if kind is bytes or kind is bytearray:
            return {kind.__name__: self._chunk(bytes(value))}
        tag, parts = _taken_apart(value, self._scope)
        return {tag: [self.tree(part, depth + 1) for part in parts]}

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


def _taken_apart(value: Any, scope: Scope) -> tuple[str, Any]:
    """A tag of ``_JOINERS``, and the plain parts from which that makes the value again."""
    kind = type(value)
    name = kind.__name__
    if _SEQUENCES.get(name) is kind:
        return name, value if kind is tuple else sorted(value, key=repr)
    if _MAPPINGS.get(name) is kind:
        return name, (part for pair in value.items() for part in pair)
    if kind is collections.defaultdict and value.default_factory in _FACTORIES.values():
        return name, (value.default_factory.__name__, dict(value))
    if kind is collections.deque:
        return name, (list(value), value.maxlen)
    if kind is float:
        return name, (repr(value),)
    if kind is complex:
        return name, (value.real, value.imag)
    if kind is range:
        return name, (value.start, value.stop, value.step)
    if kind is datetime.date or (kind is datetime.datetime and value_types.has_fixed_zone(value)):
        return name, (value.isoformat(),)
    if kind is datetime.timedelta:
        return name, (value.days, value.seconds, value.microseconds)
    if kind is GraphInstance:
        return name, value
    if kind is np.random.Generator and type(value.bit_generator).__name__ in _BIT_GENERATORS:
        seeds = value.bit_generator.seed_seq  # from which `spawn` makes others
        spawns = seeds.state if type(seeds) is np.random.SeedSequence else None
        return name, (value.bit_generator.state, spawns)
    if kind is np.random.RandomState:
        return name, (value.get_state(legacy=False),)
    if kind is random.Random:
        version, words, gauss = value.getstate()
        return name, (version, np.array(words, np.uint32), gauss)
    torch = sys.modules.get("torch")
    if torch is not None and kind is torch.Tensor and value.is_cpu:
        try:
            return name, (value.numpy(),)
        except (TypeError, RuntimeError):  # it has gradients, or a type that NumPy lacks
            pass
    found = value_types.taken_apart(value, scope is Scope.RECORDS) if scope else None
    if found is not None:
        return found
    raise NotPlain(f"an object of type {kind.__qualname__}")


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
        joined = _JOINERS[tag](*map(self.value, parts))
        if type(joined) is value_types.Deferred and not self._defer:
            raise ValueError(f"the class {joined.module}.{joined.name} is not loaded")
        return joined


def _objects(shape: list[int], items: list[Any]) -> Any:
    return np.fromiter(items, object, len(items)).reshape(shape)


def _bits(state: dict[str, Any], spawns: dict[str, Any] | None = None) -> Any:
    # The name comes from a file. `index` raises ValueError unless it is one of ours.
    name = _BIT_GENERATORS[_BIT_GENERATORS.index(state["bit_generator"])]
    bits = getattr(np.random, name)(np.random.SeedSequence(**spawns or {"entropy": 0}))
    bits.state = state
    return bits


def _random_state(state: dict[str, Any]) -> Any:
    generator = np.random.RandomState(_bits(state))
    generator.set_state(state)
    return generator


def _python_random(version: int, words: Any, gauss: float | None) -> Any:
    generator = random.Random(0)
    generator.setstate((version, tuple(words.tolist()), gauss))
    return generator


def _sequence(kind: Any) -> Callable[..., Any]:
    return lambda *items: kind(items)


def _mapping(kind: Any) -> Callable[..., Any]:
    return lambda *flat: kind(dict(zip(flat[::2], flat[1::2], strict=True)))


_JOINERS: dict[str, Callable[..., Any]] = {
    **{name: _sequence(kind) for name, kind in _SEQUENCES.items()},
    **{name: _mapping(kind) for name, kind in _MAPPINGS.items()},
    "defaultdict": lambda factory, items: collections.defaultdict(_FACTORIES[factory], items),
    "deque": collections.deque,
    "float": float,
    "complex": complex,
    "range": range,
    "date": datetime.date.fromisoformat,
    "datetime": datetime.datetime.fromisoformat,
    "timedelta": datetime.timedelta,
    "objects": _objects,
    "GraphInstance": GraphInstance,
    "Generator": lambda state, spawns: np.random.Generator(_bits(state, spawns)),
    "RandomState": _random_state,
    "Random": _python_random,
    "Tensor": lambda array: importlib.import_module("torch").from_numpy(array),
    **value_types.JOINERS,
}
