"""Lays out a batch of envs with several agents as TorchRL's ``PettingZooWrapper`` does.

Each group is a nested tensordict of the shape ``[num_envs, agents]``. A *cell* is a flat index
into that shape.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDict, TensorDictBase
from torchrl.data import Composite, Unbounded
from torchrl.envs import EnvBase

from envloom._batch.batch import core_of
from envloom._data.action_masks import KEY, mask_leaves, mask_of
from envloom._data.layout import Array, Layout, Space
from envloom._data.rows import DONE, FAULT, TERMINATED, TRUNCATED, Rows
from envloom._data.step import rows_of
from envloom._multi.actions import Known
from envloom._multi.agent_step import AgentReader, AgentRows
from envloom._multi.agents import Reading
from envloom._multi.multi_env import MultiEnv, agents_of
from envloom._multi.outcome import Records
from envloom._util.errors import EnvError, UsageError
from envloom.adapters._observations import Observations, space_for
from envloom.adapters._stepper import Options, Resets, Seeds
from envloom.adapters._torchrl_entries import DONE_KEYS, Entries, action_in, ids_in_mask
from envloom.adapters._torchrl_specs import codecs_under, composite, flag_spec, mask_shape


class Groups(Entries):
    """The entries of every group, and those at the root, which tell of whole envs."""

    def __init__(self, envs: MultiEnv, categorical: bool, given: Any, with_state: bool) -> None:
        super().__init__(Resets(envs), envs.num_envs)
        self._agents, self._status, names = agents_of(envs), core_of(envs).status, list(envs.groups)
        if not self._agents.roster.groups:
            raise UsageError(
                "TorchRL needs a fixed number of agents in each group, but the env has no "
                "possible_agents: list them in make_multi's groups="
            )
        if clash := [x for x in names if x in self._reserved or (with_state and x == "state")]:
            raise UsageError(
                f"the key {clash[0]!r} would stand for two things in one tensordict: rename that "
                "group with make_multi's groups="
            )
        if not isinstance(given, Mapping) or isinstance(given, spaces.Space):
            given = dict.fromkeys(names, given)
        if unknown := [name for name in given if name not in names]:
            raise UsageError(f"observation_space has {unknown}, but the groups are {names}")
        known = self._agents.known()
        self._groups = [_Group(x, given.get(x.name), categorical, self.device) for x in known]
        self._state = _State(envs, known[0].reader, self.device) if with_state else None
        self._ends = np.zeros(self.num_envs, np.uint8)  # the flags of each env that has ended
        self._moves = self._status.moves

    def specs(self) -> tuple[Composite, Composite, Composite]:
        obs, actions, rewards = (
            Composite(shape=(self.num_envs,), device=self.device) for _ in range(3)
        )
        for group in self._groups:
            obs[group.name], actions[group.name], rewards[group.name] = group.specs()
        if self._state is not None:
            obs.update(composite(self._state.codecs).expand(self.num_envs).to(self.device))
        return obs, actions, rewards

    def nested_done_specs(self) -> dict[str, Composite]:
        """``StepCounter`` and a collector's ``set_truncated`` reach only flags that are listed."""
        return {
            group.name: Composite({name: flag_spec(1) for name in DONE_KEYS}).expand(group.shape)
            for group in self._groups
        }

    def reset(
        self,
        env: EnvBase,
        data: TensorDictBase | None,
        seeds: Seeds | None,
        options: Options | None,
    ) -> TensorDictBase:
        ids = ids_in_mask(data, "_reset")
        if ids is None and data is not None:
            for group in self._groups:
                if data.get((group.name, "_reset"), None) is not None:
                    raise UsageError(
                        f"agents cannot be reset on their own: put '_reset' at the root, and not "
                        f"under {group.name!r}"
                    )
        self._catch_up(data)
        self.resets.reset(ids, seeds, options)
        for ends in (self._ends, *(group.ends for group in self._groups)):
            ends[... if ids is None else ids] = 0
        return self._shown(env, np.zeros_like(self._ends))

    def step(self, env: EnvBase, data: TensorDictBase, ids: Array | None) -> TensorDictBase:
        self._catch_up(data)
        rewards = {group.name: np.zeros((*group.shape, 1), np.float32) for group in self._groups}
        if ids is None or len(ids):
            acting = {x.known.name: x.rows for x in self._agents.acting(ids)}
            actions = {x.name: x.actions(data, acting[x.name]) for x in self._groups}
            steps = self.resets.move(actions, ids)
            rows: list[Any] = [rows_of(steps[group.name]) for group in self._groups]
            self._note_ends(rows)
            for group, own in zip(self._groups, rows, strict=True):
                rewards[group.name][own.env_id, own.agent_id, 0] = own.reward
        return self._shown(env, self._ends, rewards)

    def _note_ends(self, rows: list[AgentRows]) -> None:
        """An env is terminated if all its last agents are, and truncated if any of them is."""
        goes_on = np.zeros(self.num_envs, bool)
        for group, own in zip(self._groups, rows, strict=True):
            flags, last = own.flags & (DONE | FAULT), own.env_done
            group.ends[own.env_id, own.agent_id] = flags
            np.bitwise_or.at(self._ends, own.env_id[last], flags[last])
            goes_on[own.env_id[last & (flags & TERMINATED == 0)]] = True
        self._ends[goes_on] &= ~np.uint8(TERMINATED)

    def _catch_up(self, data: TensorDictBase | None) -> None:
        """A batch does not know who has ended. So after a load, the tensordict has to say it."""
        if self._moves != self._status.moves:
            self._ends = _ends_in(data, (), self._ends.shape)
            for group in self._groups:
                group.ends = _ends_in(data, (group.name,), group.shape)

    def _shown(
        self, env: EnvBase, ends: Array, rewards: dict[str, Array] | None = None
    ) -> TensorDictBase:
        self._moves, joint = self._status.moves, self.resets.shown()
        self._ends[~joint.finished()] = 0
        reading, entries = self._agents.present(joint), dict[Any, Any]()
        for group in self._groups:
            own = group.entries(env, reading, self._ends)
            if rewards is not None:
                own["reward"] = torch.from_numpy(rewards[group.name])
            entries[group.name] = TensorDict(own, batch_size=group.shape, device=self.device)
        if self._state is not None:
            entries |= self._state.entries(joint)
        return self._tensordict(entries, _flags(ends, self.flag_names))


class _Group:
    """The entries of one group.

    Attributes:
        ends: For each agent that has ended in its env's episode, the flags of its last row.
    """

    def __init__(
        self, known: Known, space: Space | None, categorical: bool, device: torch.device
    ) -> None:
        self.name, self.shape = known.name, known.reader.shape
        self._known, self._device, reader = known, device, known.reader
        self.ends = np.zeros(self.shape, np.uint8)
        self._observations = Observations(reader, space, keep_tensors=True)
        self._obs_codecs = codecs_under(self._observations.layout, "observation", False, device)
        self._action_codecs = codecs_under(reader.action_layout, "action", categorical, device)
        self._mask_shape, self._is_masked = mask_shape(reader.action_layout), False
        sizes = [
            math.prod(reader.obs_layout.leaves[i].shape) for i in mask_leaves(reader.obs_layout)
        ]
        if sizes and self._mask_shape and sum(sizes) != math.prod(self._mask_shape):
            self._mask_shape = None  # it means something else, and stays in the observation
        moved = mask_leaves(self._observations.layout) if sizes and self._mask_shape else []
        self._kept = [i for i in range(len(self._obs_codecs)) if i not in moved]

    def specs(self) -> list[Composite]:
        """Those of the observations, the actions and the rewards."""
        obs = composite([self._obs_codecs[i] for i in self._kept])
        obs["mask"] = flag_spec()
        if self._mask_shape:
            obs[KEY] = flag_spec(*self._mask_shape)
        each = obs, composite(self._action_codecs), Composite(reward=Unbounded((1,)))
        return [spec.expand(self.shape).to(self._device) for spec in each]

    def actions(self, data: TensorDictBase, acting: AgentRows) -> Any:
        """Those of the agents that must act. The others' are not looked at."""
        if not len(cells := self._cells(acting)):
            return None
        leaves = []
        for key, codec in self._action_codecs:
            value = action_in(data, (self.name, *key))
            if tuple(value.shape[:2]) != self.shape:
                raise UsageError(
                    f"group {self.name!r}: {codec.leaf.name} must have a row for each env and "
                    f"agent, {self.shape}, got shape {tuple(value.shape)}"
                )
            leaves.append(codec.gather(value, cells))
        return self._known.reader.action_layout.join(leaves)

    def entries(self, env: EnvBase, reading: Reading, env_ends: Array) -> dict[Any, Any]:
        """All but the reward, from a reading of every env."""
        records = Records(reading.outcome.now, self._known.group, self._known.scaled)
        cells = records.position * self.shape[1] + records.table["agent_id"]
        if len(twice := np.flatnonzero(cells[1:] == cells[:-1])):
            env_id, agent = divmod(cells.item(twice[0]), self.shape[1])
            raise UsageError(
                f"agent {self._known.group.agents[agent]!r} of env {env_id} has ended and come "
                "back within one step, but TorchRL has only one place for it: use the batch itself"
            )
        obs = self._observations.batch(records.obs(np.arange(len(cells))))
        leaves, entries = self._observations.layout.split(obs), dict[Any, Any]()
        for i in self._kept:
            key, codec = self._obs_codecs[i]
            entries[key] = codec.spread(leaves[i], cells, self.shape)

        acting = reading.rows[self.name].acting
        assert acting is not None
        mask = np.zeros(self.shape, bool)
        mask[acting.env_id, acting.agent_id] = True
        self.ends[mask] = 0  # for an agent that is born again
        # One that ends before its first turn, and unpaid, has a record but no row.
        self.ends.reshape(-1)[cells] |= records.flags & DONE
        ends = np.where(self.ends, self.ends, env_ends[:, None])
        columns = {"mask": mask, **_flags(ends[..., None], DONE_KEYS)}
        if self._mask_shape:
            columns[KEY] = self._action_mask(env, acting, self._mask_shape)
        return entries | {name: torch.from_numpy(column) for name, column in columns.items()}

    def _action_mask(self, env: EnvBase, acting: AgentRows, shape: tuple[int, ...]) -> Array:
        """Also gives the mask to the action spec, so that random actions are allowed ones."""
        mask = np.ones((*self.shape, *shape), bool)
        given = mask_of(acting, self._known.reader.obs_layout) if len(acting.env_id) else None
        if given is not None:
            if given[0].size != math.prod(shape):
                raise UsageError(
                    f"group {self.name!r}: an action mask must have {math.prod(shape)} values, got "
                    f"shape {given.shape[1:]}"
                )
            mask[acting.env_id, acting.agent_id] = given.reshape(-1, *shape)
            self._is_masked = True
        if self._is_masked:
            to_draw = mask | ~mask.any(-1, keepdims=True)  # PettingZoo lets a mask allow nothing
            spec = env.input_spec["full_action_spec", self.name, "action"]
            spec.update_mask(torch.from_numpy(to_draw).to(self._device))
        return mask

    def _cells(self, rows: AgentRows) -> Array:
        cells: Array = rows.env_id * self.shape[1] + rows.agent_id
        return cells


class _State:
    """The entry with each env's ``state()``."""

    def __init__(self, envs: MultiEnv, reader: AgentReader, device: torch.device) -> None:
        self._reader = reader
        if not envs.describe().get("state", True):
            raise UsageError("return_state needs a batch that was not made with state=False")
        row = _any_row(envs)
        if (example := reader.states(row.info, row.env_id)) is None:
            raise UsageError("return_state needs an env with a method state()")
        self._layout = Layout(space_for(example, envs.state_space), "state")
        self.codecs = codecs_under(self._layout, "state", False, device)

    def entries(self, joint: Rows) -> dict[Any, Any]:
        """An env whose episode a fault has cut has no state, and gets a blank."""
        ids = np.flatnonzero(~(joint.flagged(FAULT) & joint.finished()))
        if len(ids):
            if (states := self._reader.states(joint.info[ids], ids)) is None:
                raise EnvError(ids.item(0), "its state() gave nothing")
            leaves = self._layout.split(states)
        else:
            leaves = [np.zeros((0, *leaf.shape), leaf.dtype) for leaf in self._layout.leaves]
        entries = {}
        for (key, codec), leaf in zip(self.codecs, leaves, strict=True):
            if tuple(leaf.shape[1:]) != codec.leaf.shape:
                raise UsageError(
                    f"TorchRL needs a state of one shape, but {codec.leaf.name} has gone from "
                    f"{codec.leaf.shape} to {tuple(leaf.shape[1:])}: leave out return_state"
                )
            entries[key] = codec.spread(leaf, ids, (len(joint.env_id), 1))[:, 0]
        return entries


def _any_row(envs: MultiEnv) -> Rows:
    """The latest row of some env. If there is none, a reset makes one and uses up no seed."""
    core = core_of(envs)
    if not len(core.status.started()):
        unused, scaler = list(core.records.seeds.unused), core.records.scaler
        with contextlib.nullcontext() if scaler is None else scaler.paused():
            envs.reset(env_ids=[0])
        core.records.seeds.unused = unused
        row = core.status.latest([0])
        core.status.set_aside(row.env_id)
        return row
    return core.status.latest(core.status.started()[:1])


def _flags(ends: Array, names: tuple[str, ...]) -> dict[str, Array]:
    bits = {"terminated": TERMINATED, "truncated": TRUNCATED, "fault": FAULT}
    return {name: ends & bits.get(name, DONE) > 0 for name in names}


def _ends_in(data: TensorDictBase | None, under: tuple[str, ...], shape: tuple[int, ...]) -> Array:
    ends = np.zeros(shape, np.uint8)
    for name, bit in (("terminated", TERMINATED), ("truncated", TRUNCATED)):
        if data is not None and (flag := data.get((*under, name), None)) is not None:
            ends[flag.numpy(force=True).reshape(shape)] |= bit
    return ends
