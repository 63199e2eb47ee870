"""How a joint env's agents travel as one observation, and their actions as one action.

A *packet* is a list with a *block* for each group that has an agent to report, sorted by the
group's key. A block is ``(key, count, records, objects)``. ``records`` is bytes: for each agent, in
the order of their ids, the ``HEADER``, the latest action and the latest observation. ``objects``
has a tuple for each record, with what has no fixed shape: the agent's name, then such leaves of the
action, then those of the observation. It is ``None`` if the group's records need none of that.

A packet reports every agent that must act, every one that has just ended, and every one that waits
for the outcome of its last action. So two packets in a row hold whole transitions, and the caller
keeps nothing about agents.

A *joint action* is ``(data, objects)``: the actions of the agents that must act, in the packet's
order. Checkpoints hold packets and joint actions, so both are plain data and must not change.
"""

from __future__ import annotations

import copy
import math
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces

from envloom._data.layout import OBJECT, Array, Layout, children
from envloom._data.values import arrays_within, fit_loosely, has_nan, refuse_nan
from envloom._util.frozen import freeze_result, thaw

Block: TypeAlias = tuple[str, int, bytes, list[tuple[Any, ...]] | None]
JointAction: TypeAlias = tuple[bytes, Sequence[Any]]

# A record's flags are those of `Rows`, where FIRST means that the agent has not acted yet, and:
ROW = 32  # the user gets a row for this record
ACTS = 64  # the agent must act now
WAITS = 128  # it has acted on this observation, and the reward is only what has come so far

HEADER = struct.Struct("<qBddq")
_HEADER_FIELDS = [
    *(("agent_id", "<i8"), ("flags", "u1"), ("reward", "<f8")),
    *(("episode_return", "<f8"), ("episode_length", "<i8")),
]


class Codec:
    """Turns the values of one space into bytes and a list of objects, and back.

    Attributes:
        dtype: Of the bytes of one value. A leaf's field is named by its place in the layout.
        size: The number of those bytes.
        objects: The number of leaves with no fixed shape.
    """

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        fixed = [(str(i), x.dtype, x.shape) for i, x in enumerate(layout.leaves) if not x.shapeless]
        self.dtype = np.dtype(fixed)
        self.objects = len(layout.leaves) - len(fixed)
        self.size, self._plain = self.dtype.itemsize, not (layout.nested or self.objects)
        self._forms = [(x.shape, x.dtype, x.dtype.kind == "f") for x in layout.leaves]
        space = layout.space
        is_flat = isinstance(space, spaces.Dict) and all(
            children(x) is None for x in space.values()
        )
        self._keys = list(space.keys()) if isinstance(space, spaces.Dict) and is_flat else None

    def pack(self, value: Any, check_nan: bool) -> tuple[bytes, tuple[Any, ...]]:
        """Checks a value that an env gave. Raises ``BadValue``."""
        if self._plain:
            data = self._as_they_are((value,), check_nan)
        elif type(value) is dict and self._keys and not self.objects:
            data = self._as_they_are(map(value.get, self._keys), check_nan)
        else:
            data = None
        return self._fitted(value, check_nan) if data is None else (data, ())

    def _as_they_are(self, parts: Iterable[Any], check_nan: bool) -> bytes | None:
        """The bytes of the usual value, whose leaves are all arrays of the right form."""
        data = b""
        for (shape, dtype, is_float), part in zip(self._forms, parts):  # noqa: B905 (for speed)
            if type(part) is not np.ndarray or part.shape != shape or part.dtype != dtype:
                return None
            if is_float and check_nan and has_nan(part):
                return None
            data += part.tobytes()
        return data

    def _fitted(self, value: Any, check_nan: bool) -> tuple[bytes, tuple[Any, ...]]:
        layout, data, objects = self.layout, [], []
        parts = layout.split(value, loosely=True) if layout.nested else (value,)
        for leaf, part in zip(layout.leaves, parts, strict=False):
            if leaf.shapeless:
                for array, _, name in arrays_within(leaf.space, part, leaf.name):
                    if check_nan:
                        refuse_nan(array, name)
                objects.append(copy.deepcopy(part))
                continue
            if type(part) is not np.ndarray or part.shape != leaf.shape or part.dtype != leaf.dtype:
                part = fit_loosely(part, leaf.shape, leaf.dtype, leaf.name)
            if check_nan:
                refuse_nan(part, leaf.name)
            data.append(part.tobytes())
        return b"".join(data), tuple(objects)

    def unpack(self, data: bytes, objects: Sequence[Any]) -> Any:
        """A new value, of the type that the space samples."""
        if self._plain and not (form := self._forms[0])[0]:
            return np.frombuffer(data, form[1])[0]
        leaves, spare, offset = [], iter(objects), 0
        for leaf in self.layout.leaves:
            if leaf.shapeless:
                leaves.append(copy.deepcopy(next(spare)))
                continue
            array = np.ndarray(leaf.shape, leaf.dtype, data, offset)
            leaves.append(array.copy() if leaf.shape else array[()])
            offset += math.prod(leaf.shape) * leaf.dtype.itemsize
        return self.layout.join(leaves)

    def pack_columns(self, columns: Sequence[Array]) -> tuple[bytes, list[Any]]:
        """As ``pack``, for many checked values, one after another."""
        if self._plain:
            return columns[0].tobytes(), []
        table, shapeless = np.empty(len(columns[0]), self.dtype), []
        for index, (leaf, column) in enumerate(zip(self.layout.leaves, columns, strict=True)):
            if leaf.shapeless:
                shapeless.append(column)
            else:
                table[str(index)] = column
        return table.tobytes(), [thaw(x) for row in zip(*shapeless, strict=True) for x in row]

    def unpack_columns(self, table: Array, objects: Iterator[Sequence[Any]]) -> list[Array]:
        """A column for each leaf. ``objects`` yields the values of each shapeless leaf in turn."""
        return [
            object_column([freeze_result(x, leaf.name) for x in next(objects)])
            if leaf.shapeless
            else table[str(index)]
            for index, leaf in enumerate(self.layout.leaves)
        ]


def record_dtype(action: Codec, obs: Codec) -> np.dtype[Any]:
    return np.dtype([*_HEADER_FIELDS, ("action", action.dtype), ("obs", obs.dtype)])


def object_column(values: Sequence[Any]) -> Array:
    return np.fromiter(values, OBJECT, len(values))
