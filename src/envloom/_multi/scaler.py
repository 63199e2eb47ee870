"""Normalises a batch of joint envs, with statistics of its own for each group of agents.

The packets stay raw. As for one agent (see ``_data/normalize/columns.py``), they become the second
column of the observation. The first then has, for each env, a dict from a group's key to the bytes
of a table, with the normalised reward and leaves of each record in that group's block.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import pickle
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from envloom._data.layout import Array, Layout
from envloom._data.normalize.columns import NormalizedRows, RawColumns
from envloom._data.normalize.normalizer import Normalizer
from envloom._data.normalize.scaler import Scaler, checked_normalize
from envloom._data.normalize.settings import Normalize
from envloom._data.normalize.statistics import RETURN
from envloom._data.rows import DONE, FAULT, Rows
from envloom._multi.groups import Group, Roster
from envloom._multi.outcome import Outcome, Packets, Records
from envloom._multi.packets import ACTS, ROW, WAITS, object_column
from envloom._util.errors import UsageError


class GroupScaler(Scaler):
    """Keeps a discounted return for each agent of each env.

    Attributes:
        record: The dtype of a row of its table. A leaf's field is named by its place in the layout.
    """

    def __init__(self, given: Normalize | Normalizer, group: Group, envs: int, turns: bool) -> None:
        layout = group.obs.layout
        super().__init__(given, layout, envs * len(group.agents))
        self.group, self.returns = group, self._returns.reshape(envs, -1)
        leaves = [(str(i), "<f4", layout.leaves[i].shape) for i in self.raw.leaves]
        self.record = np.dtype([("reward", "<f8"), *leaves])
        # What each agent last acted on. It stays its `prev_obs` while it waits for its next turn.
        self._seen = np.zeros(self._returns.size if turns else 0, self.record)

    def count(self, outcome: Outcome) -> None:
        if not self._counts:
            return
        joint, statistics = outcome.joint, self._statistics
        now, after = Records(outcome.now, self.group), Records(outcome.after, self.group)
        cut = joint.flagged(FAULT)
        acts = (now.flags & ACTS > 0) & ~(cut | joint.finished())[now.position]
        for name, index in self._leaves:
            statistics.count(name, now.table["obs"][str(index)][acts])
        if self._settings.reward:
            paid = (after.flags & ROW > 0) & ~(cut | joint.just_reset())[after.position]
            cells, flat = self._cells(after, joint)[paid], self.returns.reshape(-1)
            returns = flat[cells] * self._gamma + after.table["reward"][paid]
            statistics.count(RETURN, returns)
            flat[cells] = np.where(after.flags[paid] & DONE, 0, returns)
            self.returns[joint.env_id[joint.flags > 0]] = 0

    def tables(self, packets: Packets, joint: Rows, remember: bool) -> list[bytes]:
        """The table of each env. ``remember`` says that the packets follow on from the last."""
        records, statistics = Records(packets, self.group), self._statistics
        table, reward = np.empty(len(records.table), self.record), records.table["reward"]
        table["reward"] = statistics.scaled_reward(reward) if self._settings.reward else reward
        for name, index in self._leaves:
            table[str(index)] = statistics.scaled_obs(name, records.table["obs"][str(index)])
        if len(self._seen):
            cells, waits = self._cells(records, joint), (records.flags & WAITS > 0) & remember
            table[waits] = self._seen[cells[waits]]
            self._seen[cells] = table
        data, size = table.tobytes(), self.record.itemsize
        edges = (records.position.searchsorted(np.arange(len(joint.flags) + 1)) * size).tolist()
        return [data[start:end] for start, end in itertools.pairwise(edges)]

    def state(self) -> dict[str, Any]:
        return {"own": super().state(), "seen": self._seen.tobytes()}

    def loader(self, state: Any) -> Callable[[], None]:
        load_own = super().loader(state["own"])
        seen = np.frombuffer(state["seen"], self.record).reshape(self._seen.shape).copy()

        def load() -> None:
            load_own()
            self._seen, self.returns = seen, self._returns.reshape(self.returns.shape)

        return load

    def _cells(self, records: Records, joint: Rows) -> Array:
        env_ids = joint.env_id[records.position]
        cells: Array = env_ids * len(self.group.agents) + records.table["agent_id"]
        return cells


class JointScaler:
    """The ``Scaling`` of a batch of joint envs.

    Attributes:
        groups: The scaler of each group that has one, by the group's name.
    """

    def __init__(self, given: Any, layout: Layout, num_envs: int) -> None:
        roster = layout.space
        assert isinstance(roster, Roster)
        known = {group.name: group for group in roster.groups}
        if not known:
            raise UsageError("normalize needs an env with possible_agents, or groups=")
        given = given if isinstance(given, Mapping) else dict.fromkeys(known, given)
        if unknown := [name for name in given if name not in known]:
            raise UsageError(f"normalize has {unknown}, but the groups are {list(known)}")
        self.groups: dict[str, GroupScaler] = {}
        for name, group in known.items():
            try:
                if (own := given.get(name)) is not None:
                    self.groups[name] = GroupScaler(own, group, num_envs, roster.turn_based)
            except UsageError as error:
                raise UsageError(f"group {name!r}: {error}") from None
        self.normalizer = {name: scaler.normalizer for name, scaler in self.groups.items()}
        self.layout, self.raw = layout, RawColumns(layout, (0,))

    def moved(self, rows: Rows, keys: Array | None) -> Rows:
        outcome = Outcome(rows)
        for scaler in self.groups.values():
            scaler.count(outcome)
        return self._normalized(outcome, remember=True)

    def placed(self, rows: Rows, keys: Array | None, returns: Any = 0) -> Rows:
        """``returns`` has a dict by group for each env, or zeros."""
        for row, env_id in enumerate(rows.env_id.tolist()):
            own = (returns and returns[row]) or {}
            for name, scaler in self.groups.items():
                scaler.returns[env_id] = own.get(name, 0)
        outcome = Outcome(rows)
        before = self._column(outcome.before, rows, remember=False)
        normalized = self._normalized(outcome, remember=False)
        normalized.prev_obs = [before, *rows.prev_obs]
        return normalized

    def returns_of(self, keys: Array | None) -> list[Any]:
        where = ... if keys is None else keys
        each = zip(*(x.returns[where].tolist() for x in self.groups.values()), strict=True)
        return [dict(zip(self.groups, returns, strict=True)) for returns in each]

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for scaler in self.groups.values():
                stack.enter_context(scaler.paused())
            yield

    def describe(self) -> dict[str, Any]:
        return {name: scaler.describe() for name, scaler in self.groups.items()}

    def state(self) -> dict[str, Any]:
        return {name: scaler.state() for name, scaler in self.groups.items()}

    def loader(self, state: Any) -> Callable[[], None]:
        loads = [scaler.loader(state[name]) for name, scaler in self.groups.items()]

        def load() -> None:
            for load_one in loads:
                load_one()

        return load

    def _normalized(self, outcome: Outcome, remember: bool) -> Rows:
        joint = outcome.joint
        final = obs = self._column(outcome.after, joint, remember)
        if outcome.now is not outcome.after:
            obs = self._column(outcome.now, joint, remember)
        return NormalizedRows(joint, [obs, *joint.obs], [final, *joint.final_obs], joint.reward)

    def _column(self, packets: Packets, joint: Rows, remember: bool) -> Array:
        tables = {x.group.key: x.tables(packets, joint, remember) for x in self.groups.values()}
        each = zip(*tables.values(), strict=True)
        return object_column([pickle.dumps(dict(zip(tables, own, strict=True))) for own in each])


def joint_scaling(given: Any) -> Callable[[Layout, int], JointScaler] | None:
    """Checks the user's ``normalize``, as far as that can be done without an env."""
    by_group = given.values() if isinstance(given, Mapping) else [given]
    checked = [checked_normalize(own) for own in by_group]
    return functools.partial(JointScaler, given) if any(checked) else None
