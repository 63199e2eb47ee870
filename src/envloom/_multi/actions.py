"""Checks the actions of every group before any env moves, packs them, and samples random ones."""

from __future__ import annotations

import itertools
import pickle
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from envloom._batch.actions import ActionChecker, ActionSampler
from envloom._data.action_masks import allowed_actions, mask_of
from envloom._data.layout import Array
from envloom._data.trees import Leaves
from envloom._multi.agent_step import AgentReader, AgentRows
from envloom._multi.groups import Group
from envloom._multi.packets import object_column
from envloom._util import pickling
from envloom._util.errors import UsageError


class Known(NamedTuple):
    """A group as the caller knows it."""

    name: str
    group: Group
    reader: AgentReader
    checker: ActionChecker
    scaled: np.dtype[Any] | None  # the record of its scaler, if it has one


class Acting(NamedTuple):
    """The agents of one group that must act, and the position of each one's env in the call."""

    known: Known
    rows: AgentRows
    position: Array


def joint_actions(actions: Any, groups: Sequence[Acting], count: int) -> Array:
    """A column with a frozen joint action for each of the ``count`` envs of a call."""
    names = [acting.known.name for acting in groups]
    if not isinstance(actions, Mapping):
        raise UsageError(
            f"actions must be a dict by group, with the keys {names}, got {actions!r:.80}"
        )
    if unknown := [name for name in actions if name not in names]:
        raise UsageError(f"there is no group {unknown[0]!r}: the groups are {names}")
    data = [b""] * count
    objects: list[Sequence[Any]] = [()] * count
    for acting in sorted(groups, key=lambda acting: acting.known.group.key):
        if (columns := _checked(actions.get(acting.known.name), acting)) is None:
            continue
        codec = acting.known.group.action
        packed, shapeless = codec.pack_columns(columns)
        edges = acting.position.searchsorted(np.arange(count + 1))
        data = _extended(data, packed, edges * codec.dtype.itemsize)
        if shapeless:
            objects = _extended(objects, tuple(shapeless), edges * codec.objects)
    dumps = pickling.dumps if any(objects) else pickle.dumps  # which takes a fifth of the time
    return object_column([dumps(pair) for pair in zip(data, objects, strict=True)])


def actions_by_group(joint: Any, groups: Sequence[Acting], count: int) -> dict[str, Any]:
    """Undoes ``joint_actions`` for a list from elsewhere, whose values can then be checked."""
    ordered = sorted(groups, key=lambda acting: acting.known.group.key)
    codecs = [acting.known.group.action for acting in ordered]
    agents = [np.bincount(acting.position, minlength=count) for acting in ordered]
    data = _cut(joint, 0, [n * x.dtype.itemsize for n, x in zip(agents, codecs, strict=True)])
    objects = _cut(joint, 1, [n * x.objects for n, x in zip(agents, codecs, strict=True)])
    actions = {}
    for acting, codec, own, spare in zip(ordered, codecs, data, objects, strict=True):
        table = np.ndarray(len(acting.position), codec.dtype, b"".join(own))
        values, starts = [x for part in spare for x in part], iter(range(codec.objects))
        columns = [
            values[next(starts) :: codec.objects] if leaf.shapeless else _numbers(table[str(index)])
            for index, leaf in enumerate(codec.layout.leaves)
        ]
        actions[acting.known.name] = codec.layout.join(columns)
    return actions


def _cut(joint: Any, side: int, sizes: list[Array]) -> list[list[Any]]:
    """Cuts the bytes or the objects of each env's joint action into a part for each group."""
    edges = np.cumsum([np.zeros_like(sizes[0]), *sizes], 0).tolist()
    is_pairs = type(joint) is list and all(type(x) is tuple and len(x) == 2 for x in joint)
    wholes = [pair[side] for pair in joint] if is_pairs else []
    if [len(x) if type(x) is (bytes, tuple)[side] else -1 for x in wholes] != edges[-1]:
        raise UsageError("the packed actions are not those of the agents that must act")
    return [
        [whole[a:b] for whole, a, b in zip(wholes, starts, ends, strict=True)]
        for starts, ends in itertools.pairwise(edges)
    ]


def _numbers(column: Array) -> Array:
    """A bool's byte may hold any number, which the check would not see as a bool."""
    return (column.view(np.uint8) if column.dtype == bool else column).copy()


def _extended(parts: list[Any], values: Any, edges: Array) -> list[Any]:
    listed = edges.tolist()
    return [part + values[a:b] for part, a, b in zip(parts, listed, listed[1:], strict=False)]


def _checked(given: Any, acting: Acting) -> list[Array] | None:
    """A column for each leaf of the group's action space, or ``None`` if no agent must act."""
    name, ids = acting.known.name, acting.rows.env_id
    if given is None and len(ids):
        raise UsageError(
            f"there are no actions for the group {name!r}, of which {len(ids)} must act"
        )
    if not len(ids):
        if given is not None and not all(map(_is_empty, Leaves(given))):
            raise UsageError(f"no agent of the group {name!r} must act now, got {given!r:.80}")
        return None
    try:
        return acting.known.checker.batch(given, ids)
    except UsageError as error:
        raise UsageError(f"group {name!r}: {error}") from None


def _is_empty(leaf: Any) -> bool:
    return not leaf if isinstance(leaf, list) else bool(np.ndim(leaf)) and not len(leaf)


def sample(acting: Acting, generator: np.random.Generator, masked: bool) -> Any:
    """A random action for each of these agents."""
    reader, rows = acting.known.reader, acting.rows
    layout, count = reader.action_layout, len(rows.env_id)
    if masked and (mask := mask_of(rows, reader.obs_layout)) is not None:
        mask = mask.reshape(count, -1)
        mask = mask | ~mask.any(1, keepdims=True)  # PettingZoo lets a mask allow nothing
        actions = allowed_actions(layout.space, mask, generator, rows.env_id, None)
        return reader.arrays.adopt(actions, layout.name)
    sampler = ActionSampler(layout, count, reader.arrays)
    sampler.seed(int(generator.integers(2**63)))
    return sampler.sample(np.arange(count))
