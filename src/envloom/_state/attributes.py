"""Captures the attributes of an env and its wrappers that are plain data.

Values alone would not be enough. An env may hold one list under two names, or an array and a view
of it, or a dict that its caller holds too. So ``capture`` also records which objects are shared,
and ``restore`` makes them shared again in the new instance.
"""

from __future__ import annotations

import dataclasses
import math
import re
import sys
from collections import Counter, deque
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from envloom._state.fingerprint import quick_fingerprint
from envloom._state.set_order import was_popped
from envloom._state.walk import NO_STATE, SCALARS, Node, Path, is_space, layer_paths, walk
from envloom._util import plain
from envloom._util.pickling import GENERATORS, is_global_generator
from envloom._util.shared_memory import is_shared
from envloom._util.value_types import as_base_generator

_LARGE = 2**16  # bytes of one attribute, above which it is captured only once it has changed

_MUTABLE = (list, dict, set, deque, bytearray, np.ndarray, *GENERATORS)

# Names that suggest a handle: a value that belongs to one instance. `handles` finds most of those
# by experiment. But copying a process id may have no more visible effect than copying a hidden
# goal, and then only the name can decide.
_HANDLE = re.compile(r"(^|_)(pid|fd|fileno|handle|physics_?client(_?id)?|client_?id)$", re.I)
_PORT = re.compile(r"(^|_)port$", re.I)
_LOCATION = re.compile(
    r"(^|_)((file|full)?path|dir|directory|folder|file(name)?|url|address)$", re.I
)

Place: TypeAlias = tuple[Path, tuple[Any, ...]]  # an attribute, and the keys of an item within it


@dataclass
class Baseline:
    """What one instance was like after its constructor. The first ``capture`` fills it in.

    Attributes:
        taken: It has been filled in, or it is too late for that.
        digests: Fingerprints of the large attributes and of those that look like handles, by which
            a later capture tells whether they have changed.
        ids: The id of each mutable object that the constructor made or was given.
    """

    taken: bool = False
    digests: dict[Path, bytes | None] = field(default_factory=dict)
    ids: dict[Place, int] = field(default_factory=dict)


@dataclass
class Attributes:
    """The captured attributes of one instance. Checkpoints store the first six fields by name.

    Attributes:
        values: Each attribute's value, as ``plain.dumps`` gives it.
        links: For each place that holds the same object as an earlier place, that earlier place.
        views: Arrays that share memory with something, and so must be restored in place.
        originals: Places that still hold the constructor's object; ``None`` if that is unknown.
        deleted: Attributes that a new instance has, and this one has not.
        homes: For an object that is also an item of a list or a dict, that place. An env gets one
            from a line such as ``self.task = self.tasks[3]``.
        kinds: The class name of every attribute, captured or not.
        constants: Fingerprints of the large attributes that were left out of ``values``, because
            they are as the constructor left them.
        likely_handles: Attributes that look like a handle, and are as the constructor left them.
        missed: The indices of the layers that hold something which could not be captured.
        spaces: If spaces are the only objects that were not captured whole, their paths. There is
            then nothing to fingerprint, which spares most small envs a second walk.
    """

    values: dict[Path, bytes] = field(default_factory=dict)
    links: dict[Place, Place] = field(default_factory=dict)
    views: set[Path] = field(default_factory=set)
    originals: set[Place] | None = None
    deleted: set[Path] = field(default_factory=set)
    homes: dict[Path, Place] = field(default_factory=dict)
    kinds: dict[Path, str] = field(default_factory=dict)
    constants: dict[Path, bytes | None] = field(default_factory=dict)
    likely_handles: set[Path] = field(default_factory=set)
    missed: set[int] = field(default_factory=set)
    spaces: list[Path] | None = None

    def covers(self, path: Path) -> bool:
        """Whether a new instance gets this attribute without a replay."""
        return path in self.values or path in self.constants

    def lacks(self, path: Path, owner_class: str | None) -> bool:
        """Whether another instance's attribute is missing here, although its owner is alike."""
        same_owner = len(path) == 2 or self.kinds.get(path[:-1]) == owner_class
        return same_owner and path not in self.kinds

    def only(self, paths: Container[Path]) -> Attributes:
        values = {path: data for path, data in self.values.items() if path in paths}
        links = {a: b for a, b in self.links.items() if a[0] in values or b[0] in values}
        return Attributes(values, links, self.views & values.keys(), self.originals)

    def without(self, paths: Container[Path]) -> Attributes:
        values = {path: data for path, data in self.values.items() if path not in paths}
        return dataclasses.replace(self, values=values, deleted=set(self.deleted))


def capture(stack: Sequence[Any], baseline: Baseline | None = None) -> Attributes:
    """With no ``baseline``, the instance is taken to be as its constructor left it."""
    baseline, nodes = baseline or Baseline(), walk(stack)
    captured = Attributes(kinds={node.path: type(node.value).__name__ for node in nodes})
    _capture_values(captured, nodes, baseline, layer_paths(stack))
    _capture_sharing(captured, [x for x in nodes if type(x.value) not in SCALARS], baseline)
    baseline.taken = True
    return captured


def _capture_values(
    captured: Attributes, nodes: list[Node], baseline: Baseline, layers: dict[int, Path]
) -> None:
    def unchanged(path: Path, value: Any) -> bool:
        if not baseline.taken:
            baseline.digests[path] = quick_fingerprint(value, layers)
            return True
        return baseline.digests.get(path, False) == quick_fingerprint(value, layers)

    for node in nodes:
        path, value = node.path, node.value
        if node.expanded or node.alias or value is NO_STATE:
            continue
        try:
            if looks_like_handle(path[-1], value):
                if unchanged(path, value):
                    captured.likely_handles.add(path)
            elif _may_be_constant(node, baseline) and unchanged(path, value):
                captured.constants[path] = baseline.digests[path]
                continue
            captured.values[path] = encoded(value)
        except Exception:  # it is not plain; or, say, another thread is changing a container
            if not callable(value):
                captured.missed.add(path[0])


def _capture_sharing(captured: Attributes, nodes: list[Node], baseline: Baseline) -> None:
    """Records which objects are held in several places, or were made by the constructor."""
    kept = [node for node in nodes if node.path in captured.values]
    others = [node for node in nodes if not captured.covers(node.path)]
    items = mutables_in(kept)
    has_views = any(type(item) is np.ndarray and item.base is not None for item in items.values())
    only_spaces = all(x.value is NO_STATE or (x.expanded and is_space(x.value)) for x in others)
    if only_spaces and not has_views:
        captured.spaces = [node.path for node in others if node.expanded]
    captured.links = links(kept) | {(x.path, ()): (x.alias, ()) for x in nodes if x.alias}
    captured.homes = _homes(nodes, captured.values)
    captured.views = _views([node for node in nodes if type(node.value) is np.ndarray])
    ids = {(node.path, ()): id(node.value) for node in nodes if _can_change(node)}
    ids |= {place: id(item) for place, item in items.items()}
    if not baseline.taken:
        baseline.ids = ids
    captured.originals = {place for place, own in ids.items() if baseline.ids.get(place) == own}


def _may_be_constant(node: Node, baseline: Baseline) -> bool:
    """Whether the attribute was large after the constructor.

    A space's bounds count as large, since they may be a picture's size and seldom change.
    """
    if baseline.taken:
        return node.path in baseline.digests
    if is_space(node.owner):
        return bool(node.path[-1] != "_np_random")
    try:
        plain.dumps(node.value, _LARGE)
    except plain.NotPlain as error:
        return isinstance(error, plain.TooLarge)
    return False


def looks_like_handle(name: str, value: Any) -> bool:
    if type(value) is int:
        return bool(_HANDLE.search(name) or (value > 1023 and _PORT.search(name)))
    if type(value) is str:
        return bool(_LOCATION.search(name) and re.search(r"[/\\:.]", value))
    return hasattr(type(value), "__fspath__")


def objects(stack: Sequence[Any]) -> dict[int, Any]:
    """Each mutable object that these layers hold as an attribute, by its id."""
    return {id(node.value): node.value for node in walk(stack) if _can_change(node)}


def encoded(value: Any, limit: float = math.inf) -> bytes:
    """An attribute as bytes. Raises ``plain.NotPlain``, also if a copy would act differently."""
    if type(value) in SCALARS:
        return plain.dumps(value, limit)
    data = plain.dumps(as_base_generator(value), limit)
    for _, item in _mutables(value):
        if is_global_generator(item) or is_shared(item):
            raise plain.NotPlain("an object that belongs to the whole process, or to several")
        if type(item) is set and was_popped(item):
            raise plain.NotPlain("a set whose order matters")
    return data


def holds(value: Any, data: bytes) -> bool:
    """Whether a live value equals a captured one."""
    try:
        return encoded(value) == data
    except plain.NotPlain:
        return False


def links(nodes: Iterable[Node]) -> dict[Place, Place]:
    """For each place in these plain attributes that repeats an object, where it first came."""
    firsts: dict[int, Place] = {}
    linked = {}
    for node in sorted(nodes, key=lambda node: node.path):
        for keys, item in _mutables(node.value, (), firsts):
            first = firsts.setdefault(id(item), (node.path, keys))
            if first != (node.path, keys):
                linked[node.path, keys] = first
    return linked


def mutables_in(nodes: Iterable[Node]) -> dict[Place, Any]:
    """Each mutable object in these plain attributes, at any depth, by its place."""
    return {(node.path, keys): item for node in nodes for keys, item in _mutables(node.value)}


def _mutables(
    value: Any, keys: tuple[Any, ...] = (), seen: Container[int] = ()
) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Each mutable object in a plain value, with its keys. One in ``seen`` is not entered."""
    kind, known = type(value), id(value) in seen
    if kind in SCALARS:
        return
    if is_mutable(value):
        yield keys, value
    if not known and issubclass(kind, dict | list | tuple | deque):
        for key, item in value.items() if issubclass(kind, dict) else enumerate(value):
            if type(item) not in SCALARS:
                yield from _mutables(item, (*keys, key), seen)


def is_mutable(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return issubclass(type(value), _MUTABLE) or bool(torch and type(value) is torch.Tensor)


def _can_change(node: Node) -> bool:
    return node.expanded or node.alias is not None or is_mutable(node.value)


def _homes(nodes: list[Node], plain_paths: Container[Path]) -> dict[Path, Place]:
    expanded = {id(node.value): node.path for node in nodes if node.expanded}
    homes: dict[Path, Place] = {}
    for path, _, value, _, _ in nodes:
        if type(value) in (list, tuple, dict) and path not in plain_paths:
            for key, item in value.items() if type(value) is dict else enumerate(value):
                if id(item) in expanded and type(key) in SCALARS:
                    homes.setdefault(expanded[id(item)], (path, (key,)))
    return homes


def _views(arrays: list[Node]) -> set[Path]:
    """The arrays that share memory with another of them, or with a simulator."""
    memories = {id(x.value): id(x.value if x.value.base is None else x.value.base) for x in arrays}
    users = Counter(memories.values())
    return {
        node.path
        for node in arrays
        if users[memories[id(node.value)]] > 1 or not isinstance(node.value.base, np.ndarray | None)
    }
