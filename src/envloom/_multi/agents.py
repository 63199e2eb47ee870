"""The caller's side of the agents: their groups, their latest rows, and who must act."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from envloom._batch.actions import ActionChecker
from envloom._batch.core import BatchCore
from envloom._data.layout import Array
from envloom._data.rows import Rows
from envloom._data.values import as_numbers
from envloom._multi.actions import Acting, Known, joint_actions
from envloom._multi.agent_step import AgentReader, AgentRows, AgentStep
from envloom._multi.groups import Group, Roster
from envloom._multi.outcome import Outcome
from envloom._multi.scaler import JointScaler
from envloom._util.errors import BadValue, UsageError

Transform: TypeAlias = Callable[[Any], Any]
Steps: TypeAlias = dict[str, AgentStep]


class Reading(NamedTuple):
    """Some rows of the joint envs, read as each group's rows by its name."""

    moves: int  # of the batch, at that time
    outcome: Outcome
    rows: dict[str, AgentRows]


class Agents:
    """Stands between a batch of joint envs and the user. ``multi_env.agents_of`` gives it.

    Attributes:
        latest: It is kept because the next actions nearly always answer it.
        open_decisions: What a rollout leaves for the next one. See ``_collect/agent_rollout.py``.
    """

    def __init__(self, core: BatchCore, transforms: Mapping[str, Transform]) -> None:
        roster = core.reader.obs_layout.space
        assert isinstance(roster, Roster)
        self.roster, self._core, self._transforms = roster, core, transforms
        self._by_key: dict[str, Known] = {}
        self._made_up: list[str] | None = None
        self.latest: Reading | None = None
        self.open_decisions: Any = None
        for group in roster.groups:
            self._add(group)
        if roster.groups and (unknown := sorted(transforms.keys() - self._by_key.keys())):
            raise UsageError(f"transform has {unknown}, but the groups are {list(self._by_key)}")

    def known(self) -> list[Known]:
        """Every group so far. A load replaces the list of those that the env has made up."""
        if self._made_up is not (keys := self._core.records.made_up_groups):
            self._made_up = keys
            self._by_key = {key: x for key, x in self._by_key.items() if x.group.agents}
            for key in keys:
                self._add(Group.from_key(key))
        return list(self._by_key.values())

    def steps(self, joint: Rows) -> Steps:
        rows = self.read(joint).rows
        return {x.name: AgentStep(rows[x.name], x.reader) for x in self._by_key.values()}

    def present(self, joint: Rows) -> Reading:
        """As ``read``, for the batch's latest rows, which the call that gave them has read."""
        latest = self.latest
        return latest if latest is not None and latest.outcome.joint is joint else self.read(joint)

    def acting(self, ids: Array | None) -> list[Acting]:
        """For every group, the agents of these running envs that must act."""
        status, latest = self._core.status, self.latest
        listed = status.as_array(ids)
        if latest is None or latest.moves != status.moves or not latest.outcome.awaits(listed):
            latest = self.read(status.latest(ids))
        places = np.empty(len(status.every), np.int64)
        places[listed] = np.arange(len(listed))
        return [
            Acting(known, rows, places[rows.env_id])
            for known in self._by_key.values()
            if (rows := latest.rows[known.name].acting) is not None
        ]

    def checked_step(self, actions: Any, env_ids: Any) -> tuple[Array | None, list[Array]]:
        """As ``BatchCore.checked_step``, for actions by group."""
        status = self._core.status
        self._core.supervisor.require_open()
        ids = status.to_step(None if env_ids is None else _once_each(env_ids))
        groups = self.acting(ids)
        try:
            return ids, [joint_actions(actions, groups, len(status.as_array(ids)))]
        except UsageError as error:
            raise UsageError(f"{error}{status.idle_note()}") from None

    def read(self, joint: Rows) -> Reading:
        outcome = Outcome(joint)
        if not self.roster.groups:
            self.known()
            for key in outcome.group_keys():
                if key not in self._by_key:
                    self._core.records.made_up_groups.append(key)
                    self._add(Group.from_key(key))
        rows = {x.name: outcome.rows(x.group, x.scaled) for x in self._by_key.values()}
        self.latest = Reading(self._core.status.moves, outcome, rows)
        return self.latest

    def _add(self, group: Group) -> None:
        """Made-up agents of one name may differ in their spaces. Later kinds then get a number."""
        kin = sum(x.group.name == group.name for x in self._by_key.values())
        name, joint = f"{group.name}#{kin + 1}" if kin else group.name, self._core.reader
        form = joint.arrays, joint.obs_dtype, self._transforms.get(name, joint.transform)
        layouts = group.obs.layout, group.action.layout
        shape = len(self._core.status.every), len(group.agents)
        reader = AgentReader(name, layouts, form, shape, self.roster.state_space)
        checker = ActionChecker(group.action.layout, 0, "agents that must act")
        scaling, scaled = self._core.records.scaler, None
        if isinstance(scaling, JointScaler) and (scaler := scaling.groups.get(name)):
            reader, scaled = reader.of_normalized(scaler.layout, scaler.raw), scaler.record
        self._by_key[group.key] = Known(name, group, reader, checker, scaled)


def _once_each(env_ids: Any) -> Array:
    """Drops an id that repeats the one before it, as it does for the agents of one env."""
    try:
        ids = np.atleast_1d(as_numbers(env_ids, "env_ids"))
    except BadValue as error:
        raise UsageError(str(error)) from None
    if ids.ndim == 1 and ids.dtype.kind in "iu" and len(ids):
        ids = ids[np.append(True, ids[1:] != ids[:-1])]
    return ids
