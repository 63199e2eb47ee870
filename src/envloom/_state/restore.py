"""Gives the attributes that were captured of one instance to another.

An object that the constructor made or was given is changed in place, since the caller or another
env may hold it too. One that the env has replaced since is replaced here as well: the constructor's
may be a constant of its module.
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
from envloom._state.walk import GENERATORS, NO_STATE, Found, Path, parts, roots, walk
from envloom._util import plain
from envloom._util.imports import module_of
from envloom._util.pickling import global_generators
from envloom._util.shared_memory import is_shared

_MISSING = object()


def restore(
    stack: Sequence[Any],
    saved: Attributes,
    baseline: Baseline | None = None,
    foreign: Container[int] = (),
) -> None:
    """Sets the attributes that differ. One whose owner this instance lacks is left out.

    The attributes that had to be deleted are added to ``saved.deleted``.

    Args:
        baseline: That of this instance. Without it, only generators and views change in place.
        foreign: The ids of objects that belong to the caller, and are to be left alone.
    """
    _Restorer(stack, saved, baseline or Baseline(), foreign).run()


class _Restorer:
    def __init__(
        self, stack: Sequence[Any], saved: Attributes, baseline: Baseline, foreign: Container[int]
    ) -> None:
        self._stack, self._saved, self._baseline, self._foreign = stack, saved, baseline, foreign
        self._layers = dict(roots(stack))
        self._parts: dict[Path, dict[str, Any] | None] = {}

    def run(self) -> None:
        saved = self._saved
        for path, (holder, keys) in saved.homes.items():
            with contextlib.suppress(LookupError, TypeError):  # this instance lacks that place
                item, now = _item(self._get(holder), keys), self._get(path)
                fits = type(item) is type(now) or (parts(now) is None and parts(item) is not None)
                if fits and self._is_ours(path):
                    self._assign(path, item)
        found = walk(self._stack)
        owners = {path[:end] for path in saved.values for end in range(2, len(path))}
        while one := next((x for x in found if x.path in owners and self._needs_copy(x)), None):
            owners.remove(one.path)
            self._assign(one.path, copy.copy(one.value))
            found = walk(self._stack)
        self._delete(found)
        plain_ones = [x for x in found if x.path in saved.values and not (x.opened or x.alias)]
        linked = links([one for one in plain_ones if _is_plain_in_form(one.value)])
        to_part = {place[0] for place in linked if place not in saved.links}
        for path, data in saved.values.items():
            if not self._is_ours(path):
                continue
            old = self._get(path)
            if path in to_part:
                self._assign(path, plain.loads(data))
            elif not holds(old, data):
                self._assign(path, self._merged(old, plain.loads(data), (path, ())))
        for (path, keys), (first, first_keys) in saved.links.items():
            with contextlib.suppress(LookupError, TypeError):  # this instance lacks one of them
                shared = _item(self._get(first), first_keys)
                if self._is_ours(path) and shared is not _MISSING and shared is not NO_STATE:
                    self._assign(path, _with_item(self._get(path), keys, shared))

    def _needs_copy(self, one: Found) -> bool:
        """Whether to write into this object would change something else as well."""
        saved, place = self._saved, (one.path, ())
        if saved.originals is None or one.path[-1].startswith("[") or hasattr(one.value, "__del__"):
            return False
        if one.alias is not None:
            return True
        if place in saved.originals or one.path in saved.homes or not one.opened:
            return False
        within = (item for item in saved.values.items() if item[0][: len(one.path)] == one.path)
        if all(holds(self._get(path), data) for path, data in within):
            return False
        return (
            self._baseline.ids.get(place) == id(one.value) or id(one.value) in self._constants.ids
        )

    @functools.cached_property
    def _constants(self) -> References:
        """What the env's modules and classes hold."""
        kinds = [type(layer) for layer in self._layers.values()]
        homes = [getattr(sys.modules.get(module_of(k)), "__dict__", None) for k in kinds]
        installed = [home for home in homes if home and home["__name__"] != "__main__"]
        return References([*kinds, *installed], self._stack)

    def _delete(self, found: list[Found]) -> None:
        kinds, deleted = self._saved.kinds, self._saved.deleted
        for path, owner, value, _, _ in found:
            comparable = len(path) == 2 or kinds.get(path[:-1]) == type(owner).__name__
            extra = bool(kinds) and comparable and path not in kinds
            if (extra or path in deleted) and value is not NO_STATE and self._is_ours(path):
                with contextlib.suppress(AttributeError):  # a part of a space, or of a model
                    object.__delattr__(owner, path[-1])
                    deleted.add(path)
        self._parts.clear()

    def _own_parts(self, path: Path) -> dict[str, Any] | None:
        if path not in self._parts:
            self._parts[path] = parts(self._get(path))
        return self._parts[path]

    def _get(self, path: Path) -> Any:
        if len(path) == 1:
            return self._layers.get(path)
        return (self._own_parts(path[:-1]) or {}).get(path[-1], _MISSING)

    def _is_ours(self, path: Path) -> bool:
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
        if path in self._parts:  # what was known of the object that it replaces is void
            self._parts.clear()
        (self._own_parts(path[:-1]) or {})[path[-1]] = value

    def _merged(self, old: Any, new: Any, place: Place) -> Any:
        """What is to stand in this place: ``old`` with the content of ``new``, or else ``new``."""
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


def _is_plain_in_form(value: Any) -> bool:
    try:
        plain.dumps(plain.as_stock(value))
    except plain.NotPlain:
        return False
    return True


def _fill(old: Any, new: Any) -> bool:
    """Whether ``old`` could be given the content of ``new``, which is of the same type."""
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
    if not isinstance(old, type(new)) or any(old is shared for shared in global_generators()):
        return False
    if isinstance(old, random.Random):
        old.setstate(new.getstate())
    elif isinstance(old, np.random.RandomState):
        old.set_state(new.get_state(legacy=False))
    elif type(old.bit_generator) is type(new.bit_generator):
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
