"""Sets the attributes that were captured from one instance on another.

The hard question is whether to write into an existing object or to replace it. This follows what
the saved env did. If it still held the object that its constructor made or was given, the new
instance's object is filled in place, since the caller or another env may hold it too. If it had
replaced that object, it is replaced here as well: the constructor's may be a module's constant.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import random
import sys
from collections import deque
from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from envloom._envs.references import References
from envloom._state.attributes import Attributes, Baseline, Place, holds, is_mutable, links
from envloom._state.walk import NO_STATE, Node, Path, parts, roots, walk
from envloom._util import plain
from envloom._util.imports import module_of
from envloom._util.old_versions import NUMPY_1
from envloom._util.pickling import GENERATORS, is_global_generator
from envloom._util.shared_memory import is_shared
from envloom._util.value_types import as_base_generator

_MISSING = object()


def restore(
    stack: Sequence[Any],
    saved: Attributes,
    baseline: Baseline | None = None,
    foreign: Container[int] = (),
) -> None:
    """Sets each attribute that differs from ``saved``, unless this instance lacks its owner.

    The attributes that had to be deleted are added to ``saved.deleted``.

    Args:
        baseline: This instance's. Without it, only generators and views are changed in place.
        foreign: The ids of objects that belong to the caller, and are to be left alone.
    """
    restorer = _Restorer(stack, saved, baseline or Baseline(), foreign)
    restorer.pick_from_homes()
    nodes = restorer.copy_shared_owners()
    restorer.delete(nodes)
    restorer.set_values(nodes)
    restorer.link()


class _Restorer:
    def __init__(
        self, stack: Sequence[Any], saved: Attributes, baseline: Baseline, foreign: Container[int]
    ) -> None:
        self._stack, self._saved, self._baseline, self._foreign = stack, saved, baseline, foreign
        self._layers = dict(roots(stack))
        self._parts: dict[Path, dict[str, Any] | None] = {}  # a cache of `parts`

    def pick_from_homes(self) -> None:
        """Repeats assignments such as ``self.task = self.tasks[3]``."""
        for path, (holder, keys) in self._saved.homes.items():
            with contextlib.suppress(LookupError, TypeError):  # this instance lacks that place
                item, now = _item(self._get(holder), keys), self._get(path)
                fits = type(item) is type(now) or (parts(now) is None and parts(item) is not None)
                if fits and self._may_set(path):
                    self._assign(path, item)

    def copy_shared_owners(self) -> list[Node]:
        """Replaces by a copy each object that must not be written into. Returns the final walk."""
        nodes = walk(self._stack)
        owners = {path[:end] for path in self._saved.values for end in range(2, len(path))}
        while node := next((x for x in nodes if x.path in owners and self._needs_copy(x)), None):
            owners.remove(node.path)
            self._assign(node.path, copy.copy(node.value))
            nodes = walk(self._stack)
        return nodes

    def _needs_copy(self, node: Node) -> bool:
        """Whether to write into this object would change something else as well."""
        saved, path, place = self._saved, node.path, (node.path, ())
        # An inner space cannot be assigned, and a copy's destructor might close the original.
        if saved.originals is None or path[-1].startswith("[") or hasattr(node.value, "__del__"):
            return False
        if node.alias is not None:
            return True
        if place in saved.originals or path in saved.homes or not node.expanded:
            return False
        within = (item for item in saved.values.items() if item[0][: len(path)] == path)
        if all(holds(self._get(inner), data) for inner, data in within):
            return False
        own = id(node.value)
        return self._baseline.ids.get(place) == own or own in self._constants.ids

    @functools.cached_property
    def _constants(self) -> References:
        """The objects that the env's modules and classes hold."""
        kinds = [type(layer) for layer in self._layers.values()]
        modules = [getattr(sys.modules.get(module_of(k)), "__dict__", None) for k in kinds]
        imported = [names for names in modules if names and names["__name__"] != "__main__"]
        return References([*kinds, *imported], self._stack)

    def delete(self, nodes: list[Node]) -> None:
        """Deletes the attributes that the saved instance did not have."""
        saved = self._saved
        for path, owner, value, _, _ in nodes:
            # A checkpoint does not store `kinds`, so there `deleted` alone decides.
            extra = bool(saved.kinds) and saved.lacks(path, type(owner).__name__)
            if (extra or path in saved.deleted) and value is not NO_STATE and self._may_set(path):
                with contextlib.suppress(AttributeError):  # a part of a space, or of a model
                    object.__delattr__(owner, path[-1])
                    saved.deleted.add(path)
        self._parts.clear()

    def set_values(self, nodes: list[Node]) -> None:
        saved = self._saved
        leaves = (x for x in nodes if x.path in saved.values and not (x.expanded or x.alias))
        linked = links(x for x in leaves if plain.is_plain(as_base_generator(x.value)))
        # These share an object here, but did not in the saved instance. Each gets its own.
        to_separate = {place[0] for place in linked if place not in saved.links}
        for path, data in saved.values.items():
            if not self._may_set(path):
                continue
            old = self._get(path)
            if path in to_separate:
                self._assign(path, plain.loads(data))
            elif not holds(old, data):
                self._assign(path, self._merged(old, plain.loads(data), (path, ())))

    def link(self) -> None:
        """Makes the places that held one object in the saved instance hold one object here."""
        for (path, keys), (first, first_keys) in self._saved.links.items():
            with contextlib.suppress(LookupError, TypeError):  # this instance lacks one of them
                shared = _item(self._get(first), first_keys)
                if self._may_set(path) and shared is not _MISSING and shared is not NO_STATE:
                    self._assign(path, _with_item(self._get(path), keys, shared))

    def _own_parts(self, path: Path) -> dict[str, Any] | None:
        if path not in self._parts:
            self._parts[path] = parts(self._get(path))
        return self._parts[path]

    def _get(self, path: Path) -> Any:
        if len(path) == 1:
            return self._layers.get(path)
        return (self._own_parts(path[:-1]) or {}).get(path[-1], _MISSING)

    def _may_set(self, path: Path) -> bool:
        """Whether the attribute has an owner here, has state, and is in no foreign object."""
        if self._own_parts(path[:-1]) is None or self._get(path) is NO_STATE:
            return False
        originals = self._saved.originals
        return not any(
            id(self._get(path[:end])) in self._foreign
            and (originals is None or (path[:end], ()) in originals)
            for end in range(2, len(path) + 1)
        )

    def _assign(self, path: Path, value: Any) -> None:
        # A name may come from a file, and must not reach a class or a module.
        if value is self._get(path) or path[-1].startswith("__"):
            return
        object.__setattr__(self._get(path[:-1]), path[-1], value)
        if path in self._parts:  # the cache describes the object that was just replaced
            self._parts.clear()
        (self._own_parts(path[:-1]) or {})[path[-1]] = value

    def _merged(self, old: Any, new: Any, place: Place) -> Any:
        """The object to put in this place: ``old`` filled with ``new``'s content, or ``new``."""
        path, keys = place
        if isinstance(new, GENERATORS):  # always in place, as a bound method may hold it
            return old if _set_generator(old, new) else new
        if type(old) is not type(new) or is_shared(old):
            return new
        if isinstance(new, dict | list | deque):
            for key in list(new) if isinstance(new, dict) else range(min(len(old), len(new))):
                if is_mutable(new[key]) and (not isinstance(new, dict) or key in old):
                    new[key] = self._merged(old[key], new[key], (path, (*keys, key)))
        saved = self._saved
        original = place in (saved.originals or ()) and self._baseline.ids.get(place) == id(old)
        in_place = original or (not keys and path in saved.views)
        return old if in_place and _fill(old, new) else new


def _fill(old: Any, new: Any) -> bool:
    """Gives ``old`` the content of ``new``, which has its type. Returns whether that worked."""
    if isinstance(old, dict | set):
        old.clear()
        old.update(new)
    elif isinstance(old, list | bytearray | deque):
        if getattr(old, "maxlen", None) != getattr(new, "maxlen", None):
            return False
        old.clear()
        old.extend(new)
    else:  # an array or a tensor
        locked = old.requires_grad if hasattr(old, "requires_grad") else not old.flags.writeable
        if locked or (old.shape, old.dtype) != (new.shape, new.dtype):
            return False
        old[...] = new
    return True


def _set_generator(old: Any, new: Any) -> bool:
    """Gives ``old`` the state of ``new``. Returns whether that worked."""
    if not isinstance(old, type(new)) or is_global_generator(old):
        return False
    if isinstance(old, random.Random):
        old.setstate(new.getstate())
    elif isinstance(old, np.random.RandomState):
        old.set_state(new.get_state(legacy=False))
    elif type(old.bit_generator) is type(new.bit_generator):
        if NUMPY_1:  # whose state lacks the seed sequence, from which `spawn` makes others
            old.bit_generator.__init__(new.bit_generator.seed_seq)
        old.bit_generator.__setstate__(new.bit_generator.__getstate__())  # with its seed sequence
    else:
        return False
    return True


def _item(value: Any, keys: tuple[Any, ...]) -> Any:
    for key in keys:
        value = value[key]
    return value


def _with_item(value: Any, keys: tuple[Any, ...], item: Any) -> Any:
    """``value`` with ``item`` under these keys. A tuple on the way is made anew."""
    if not keys:
        return item
    inner = _with_item(value[keys[0]], keys[1:], item)
    if inner is value[keys[0]]:
        return value
    if isinstance(value, tuple):
        return tuple.__new__(type(value), (*value[: keys[0]], inner, *value[keys[0] + 1 :]))
    value[keys[0]] = inner
    return value
