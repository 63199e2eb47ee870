"""Reads the packets that one call gave into rows for each group of agents."""

from __future__ import annotations

import collections
import functools
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from envloom._data.infos import freeze_info, thaw_info
from envloom._data.layout import OBJECT, Array
from envloom._data.reader import since_reset
from envloom._data.rows import DONE, FAULT, FIRST, OVER, TRUNCATED, Lazy, Rows, patched
from envloom._multi.agent_step import AgentRows, find, place_keys
from envloom._multi.groups import Group
from envloom._multi.packets import ACTS, ROW, WAITS, Block, object_column
from envloom._util.frozen import freeze_result, thaw

_OF_A_ROW = np.uint8(DONE | FIRST | OVER | FAULT)


class Packets:
    """One packet for each env of a call, with the info and the level that go with it.

    Attributes:
        blocks: For each group's key, its blocks, each with the position of its env in the call.
    """

    def __init__(
        self, obs: list[Array], source: Callable[[str], Array], thawed: Packets | None = None
    ) -> None:
        """``source`` gives the ``"info"`` or ``"level"`` of each env, which are seldom read.

        ``thawed`` may have most of the same packets, which are then not unpickled again.
        """
        self._source, self._columns, self._first = source, dict[str, Array](), obs[0]
        self.cells: list[bytes | None] = obs[-1].tolist()
        self.packets: list[list[Block]]
        if thawed is None:
            self.packets = [pickle.loads(cell) if cell else [] for cell in self.cells]
        else:
            known = zip(self.cells, thawed.cells, thawed.packets, strict=True)
            self.packets = [packet if a is b else thaw(a) or [] for a, b, packet in known]
        self.blocks: dict[str, list[tuple[int, Block]]] = collections.defaultdict(list)
        for position, packet in enumerate(self.packets):
            for block in packet:
                self.blocks[block[0]].append((position, block))

    def column(self, name: str) -> Array:
        if name not in self._columns:
            self._columns[name] = self._source(name)
        return self._columns[name]

    @functools.cached_property
    def infos(self) -> list[dict[str, Any]]:
        return [thaw_info(cell, 0) for cell in self.column("info").tolist()]

    @functools.cached_property
    def scaled(self) -> list[dict[str, bytes]]:
        """Only in a batch that normalises: see ``scaler.py``."""
        return list(map(thaw, self._first.tolist()))


class Records:
    """The records of one group in some packets, in the order of env and then agent.

    Attributes:
        table: A structured array, of the group's ``record``.
        position: Of each record's env in the call.
        scaled: The normalised values of each record, if the dtype of those was given.
    """

    def __init__(self, packets: Packets, group: Group, scaled: np.dtype[Any] | None = None) -> None:
        self._packets, self._group, self.scaled = packets, group, None
        self._blocks = blocks = packets.blocks.get(group.key, [])
        self.table = np.frombuffer(b"".join([block[2] for _, block in blocks]), group.record)
        counts = [block[1] for _, block in blocks]
        self.position = np.array([position for position, _ in blocks], np.int64).repeat(counts)
        self.flags = self.table["flags"]
        if scaled is not None:
            tables = [packets.scaled[position][group.key] for position, _ in blocks]
            self.scaled = np.frombuffer(b"".join(tables), scaled)

    def keys(self, index: Array) -> Array:
        return place_keys(self.position[index], self.table["agent_id"][index])

    def of_env(self, name: str, index: Array) -> Array:
        return self._packets.column(name)[self.position[index]]

    def obs(self, index: Array) -> list[Array]:
        objects = self._objects(index, 1 + self._group.action.objects)
        columns = self._group.obs.unpack_columns(self.table["obs"][index], objects)
        if self.scaled is not None:
            for name in (self.scaled.dtype.names or ())[1:]:
                columns.append(columns[int(name)])
                columns[int(name)] = self.scaled[name][index]
        return columns

    def action(self, index: Array) -> list[Array]:
        return self._group.action.unpack_columns(
            self.table["action"][index], self._objects(index, 1)
        )

    def agent(self, index: Array) -> Array:
        known = self._group.agents
        ids = self.table["agent_id"][index].tolist()
        names = [known[i] for i in ids] if known else next(self._objects(index, 0))
        return object_column([freeze_result(name, "an agent's name") for name in names])

    def info(self, index: Array) -> Array:
        cells: list[Any] = []
        for position, block in self._blocks:
            info, (key, count, _, _) = self._packets.infos[position], block
            start = sum(other[1] for other in self._packets.packets[position] if other[0] < key)
            own = info.get("agents", {})
            cut = {"fault": info["fault"]} if "fault" in info else None
            cells += [own.get(place, cut) for place in range(start, start + count)]
        return object_column([cells[i] and freeze_info(cells[i]) for i in index.tolist()])

    def _objects(self, index: Array, start: int) -> Iterator[list[Any]]:
        """Yields each column of the records' objects, from the one at ``start``."""
        rows = [row for _, block in self._blocks for row in block[3] or ()]
        while True:
            yield [rows[i][start] for i in index.tolist()]
            start += 1


class Outcome:
    """What one call on the joint envs has given.

    Attributes:
        joint: A row for each env.
        now: The packets to act on.
        after: The packets that the actions led to. They differ from ``now`` where an env was reset.
    """

    def __init__(self, joint: Rows) -> None:
        self.joint = joint
        self.now = self.after = Packets(joint.obs, functools.partial(getattr, joint))
        self.any_flags = bool(np.count_nonzero(joint.flags))
        if self.any_flags and len(index := np.flatnonzero(joint.auto_reset())):

            def final(name: str) -> Array:
                return patched(getattr(joint, name), index, getattr(joint, f"final_{name}"))

            pairs = zip(joint.obs, joint.final_obs, strict=True)
            columns = [patched(obs, index, last) for obs, last in pairs]
            self.after = Packets(columns, final, self.now)

    @functools.cached_property
    def before(self) -> Packets:
        """The packets that were acted on."""
        obs = [since_reset(self.joint, column) for column in self.joint.prev_obs]
        return Packets(obs, functools.partial(getattr, self.joint))

    def awaits(self, ids: Array) -> bool:
        """Whether the envs here that await an action are just these, in this order."""
        own = self.joint.env_id[~self.joint.finished()] if self.any_flags else self.joint.env_id
        return own.tobytes() == ids.tobytes()

    def group_keys(self) -> list[str]:
        """Those of the groups that have a record."""
        return list(self.after.blocks | self.now.blocks)

    def rows(self, group: Group, scaled: np.dtype[Any] | None) -> AgentRows:
        """The group's rows, whose ``acting`` has the agents that must act."""
        joint, now = self.joint, Records(self.now, group, scaled)
        after = now if self.after is self.now else Records(self.after, group, scaled)
        must_act, flags = now.flags & ACTS, after.flags
        if self.any_flags:
            must_act[joint.finished()[now.position]] = 0  # a fault has cut the episode
            own = joint.flags[after.position]
            flags = np.where(own == FIRST, flags | ROW, flags)
            # The last packet of an episode that was cut is the one before the failed step.
            cut = np.where(flags & (ACTS | WAITS), ROW | FAULT | TRUNCATED, 0)
            flags = np.where(own & FAULT, cut, flags).astype(np.uint8)
        acting, index = must_act.nonzero()[0], (flags & ROW).nonzero()[0]
        rows = _Lazy(self, group, after, index, flags[index] & _OF_A_ROW)
        rows.acting = _Lazy(self, group, now, acting, now.flags[acting] & _OF_A_ROW)
        rows.acting.opening = True
        rows.acting.env_done = np.zeros(len(acting), bool)
        if len(ended := (rows.flags & DONE).nonzero()[0]) and len(acting):
            places = find(after.keys(index[ended]), now.keys(acting))
            rows.begin_anew(ended[places >= 0], places[places >= 0])
        return rows


def _from_records(name: str) -> Any:
    return Lazy(lambda rows: rows.records.table[name][rows.index])


def _next(name: str) -> Any:
    """A column that is the final one, but for the agents that have begun a new episode."""

    def make(rows: _Lazy) -> Any:
        final = getattr(rows, f"final_{name}")
        if rows.anew is None:
            return final
        (where, places), new = rows.anew, getattr(rows.acting, name)
        if isinstance(final, list):
            return [_put(a, where, b[places]) for a, b in zip(final, new, strict=True)]
        return _put(final, where, new[places])

    return Lazy(make)


class _Lazy(AgentRows):
    """Some of a group's records as rows. A policy reads little but ``obs``, so the rest is lazy."""

    def __init__(
        self, outcome: Outcome, group: Group, records: Records, index: Array, flags: Array
    ) -> None:
        self.outcome, self.group, self.records, self.index = outcome, group, records, index
        self.flags, self.opening = flags, outcome.joint.opening
        self.position = records.position[index]
        self.env_id = outcome.joint.env_id[self.position]
        self.anew: tuple[Array, Array] | None = None

    def begin_anew(self, where: Array, places: Array) -> None:
        """The agents of these rows have ended, and act again at these places of ``acting``."""
        self.flags[where] |= FIRST
        self.anew = where, places

    def _uncut(self, column: Array) -> Array:
        """A row that a fault has cut has no action and no reward."""
        if self.outcome.any_flags:
            column[self.flagged(FAULT)] = None if column.dtype == OBJECT else 0
        return column

    def _actions(self) -> list[Array]:
        columns = self.records.action(self.index)
        if self.records.scaled is not None:
            columns.append(self.records.table["reward"][self.index])
        return [self._uncut(column.copy()) for column in columns]

    def _rewards(self) -> Array:
        table = self.records.table if self.records.scaled is None else self.records.scaled
        return self._uncut(table["reward"][self.index])

    def _prev_obs(self) -> list[Array]:
        """An agent that has not acted keeps its own observation."""
        scaled = None if self.records.scaled is None else self.records.scaled.dtype
        before = Records(self.outcome.before, self.group, scaled)
        decided = (before.flags & (ACTS | WAITS)).nonzero()[0]
        places = find(self.records.keys(self.index), before.keys(decided))
        where = np.flatnonzero((places >= 0) & (self.episode_length > 0))
        pairs = zip(self.final_obs, before.obs(decided[places[where]]), strict=True)
        return [_put(column, where, values) for column, values in pairs]

    agent_id = _from_records("agent_id")
    episode_return = _from_records("episode_return")
    episode_length = _from_records("episode_length")
    agent: Any = Lazy(lambda rows: rows.records.agent(rows.index))
    env_done: Any = Lazy(lambda rows: rows.outcome.joint.flagged(DONE)[rows.position])
    reward: Any = Lazy(_rewards)
    action: Any = Lazy(_actions)
    prev_obs: Any = Lazy(_prev_obs)
    final_obs: Any = Lazy(lambda rows: rows.records.obs(rows.index))
    final_info: Any = Lazy(lambda rows: rows.records.info(rows.index))
    final_level: Any = Lazy(lambda rows: rows.records.of_env("level", rows.index))
    final_state: Any = Lazy(lambda rows: rows.records.of_env("info", rows.index))
    obs = _next("obs")
    info = _next("info")
    level = _next("level")
    state = _next("state")


def _put(column: Array, where: Array, values: Array) -> Array:
    column = column.copy()
    column[where] = values
    return column
