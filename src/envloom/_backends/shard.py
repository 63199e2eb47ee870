"""The one stepping loop: a range of envs, and the rows that they write."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from envloom._backends.building import fault
from envloom._backends.operations import attempt
from envloom._backends.protocol import Plan
from envloom._backends.watch import PHASES, Phase
from envloom._backends.writer import REWARD_LIMIT, ObsWriter, checked_flag, checked_reward
from envloom._errors import EnvError, Misfit
from envloom._frozen import Frozen, freeze_info, thaw
from envloom._layout import Array
from envloom._rows import FIRST, OVER, TERMINATED, TRUNCATED, Table
from envloom._sources.recipe import GymEnv

_RESET, _STEP, _APPLY, _IDLE = map(int, (Phase.RESET, Phase.STEP, Phase.APPLY, Phase.IDLE))


class _Slot:
    """An env, with its standing options and the totals of its episode."""

    __slots__ = ("env", "id", "length", "options", "row", "stepping", "total")

    def __init__(self, env_id: int, env: GymEnv, row: Any) -> None:
        self.id, self.env = env_id, env
        self.row = row  # a view of its observation in the table, if that is one array
        self.stepping = env_id * PHASES + _STEP
        self.options: Frozen = None
        self.total, self.length = 0.0, 0


class Shard:
    """Steps its envs one after another. Every back end that runs Python envs uses this class.

    ``ids`` holds ids of the whole batch, or is ``None`` for all envs of the shard. A fault raises
    ``EnvError``, and leaves the rows of the call unfit to read.
    """

    def __init__(
        self, envs: Sequence[GymEnv], ids: range, plan: Plan, table: Table, mark: memoryview
    ) -> None:
        self.span = slice(ids.start, ids.stop)
        self._plan, self._table, self._mark = plan, table, mark
        self._idle = ids.start * PHASES + _IDLE
        layout = table.obs_layout
        self._obs = ObsWriter(layout, table.obs, plan.check_nan)
        self._final_obs = ObsWriter(layout, table.final_obs, plan.check_nan)
        flat = not (layout.nested or layout.leaves[0].shapeless)
        self._form = (layout.leaves[0].shape, layout.leaves[0].dtype) if flat else (None, None)
        self._slots = [
            _Slot(i, env, table.obs[0][i, ...] if flat else None)
            for i, env in zip(ids, envs, strict=True)
        ]
        # A store through a memoryview takes a third of the time of one through NumPy.
        columns = (table.flags, table.reward, table.episode_return, table.episode_length)
        self._cells: list[Any] = [column.data for column in columns]
        mark[0] = self._idle

    def reset(
        self, ids: Array | None, seeds: Sequence[int | None], options: Sequence[Frozen]
    ) -> None:
        self._mark[1] += 1
        try:
            for slot, seed, standing in zip(self._select(ids), seeds, options, strict=True):
                slot.options = standing
                self._begin(slot, seed)
                self._table.flags[slot.id] = FIRST
        except Exception as error:
            raise fault(self._mark, error) from error
        finally:
            self._mark[0] = self._idle
        self._refuse_nan(ids)

    def step(self, ids: Array | None) -> None:
        """Steps with the actions that are in the table.

        The usual result is handled inline: a call costs 60 ns, and a CartPole step only 9 us.
        """
        mark, infos = self._mark, self._table.info
        flags, rewards, returns, lengths = self._cells
        shape, dtype = self._form
        ndarray, limit = np.ndarray, REWARD_LIMIT
        mark[1] += 1
        try:
            for slot, action in zip(self._select(ids), self._actions(ids), strict=False):
                i = slot.id
                mark[0] = slot.stepping
                obs, reward, terminated, truncated, info = slot.env.step(action)
                if type(reward) is not float or not -limit <= reward <= limit:
                    reward = checked_reward(reward, self._plan.check_nan)
                rewards[i] = reward
                returns[i] = slot.total = slot.total + reward
                lengths[i] = slot.length = slot.length + 1
                if terminated is not False or truncated is not False:
                    ended = TERMINATED * checked_flag(terminated, "terminated")
                    ended |= TRUNCATED * checked_flag(truncated, "truncated")
                    if ended:
                        flags[i] = self._end(slot, ended, obs, info)
                        continue
                flags[i] = 0
                infos[i] = None if type(info) is dict and not info else freeze_info(info)
                if type(obs) is ndarray and obs.shape == shape and obs.dtype == dtype:
                    slot.row[...] = obs
                else:
                    self._obs.write(i, obs)
        except Exception as error:
            raise fault(mark, error) from error
        finally:
            mark[0] = self._idle
        self._refuse_nan(ids)

    def apply(self, ids: Array | None, operation: str, values: Sequence[Any]) -> list[Any]:
        self._mark[1] += 1
        results: list[Any] = []
        for slot, value in zip(self._select(ids), values, strict=True):
            self._mark[0] = slot.id * PHASES + _APPLY
            if operation == "options":
                slot.options = value
                results.append(None)
            else:
                results.append(attempt(operation, slot.env, *value))
        self._mark[0] = self._idle
        return results

    def _end(self, slot: _Slot, flags: int, obs: Any, info: Any) -> int:
        """The rule for the end of an episode. Returns the row's flags."""
        table, i = self._table, slot.id
        if not self._plan.autoreset:
            self._obs.write(i, obs)
            table.info[i] = freeze_info(info)
            return flags | OVER
        # Before the reset, in which an env may reuse the array and clear the dict.
        self._final_obs.write(i, obs)
        table.final_info[i] = freeze_info(info)
        found = self._final_obs.find_nan(slice(i, i + 1))
        if found is not None:
            raise Misfit(f"{found[1]} must not hold NaN")
        self._begin(slot, None)
        return flags | OVER | FIRST

    def _begin(self, slot: _Slot, seed: int | None) -> None:
        self._mark[0] = slot.id * PHASES + _RESET
        result = slot.env.reset(seed=seed, options=thaw(slot.options))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise Misfit(f"expected (obs, info), got {result!r:.80}")
        self._obs.write(slot.id, result[0])
        self._table.info[slot.id] = freeze_info(result[1])
        slot.total, slot.length = 0.0, 0

    def _select(self, ids: Array | None) -> list[_Slot]:
        slots, start = self._slots, self.span.start
        return slots if ids is None else [slots[i - start] for i in ids.tolist()]

    def _actions(self, ids: Array | None) -> Iterable[Any]:
        """Each env's action, of the type that its space samples, and its own to keep or change."""
        layout = self._table.action_layout
        leaves: list[Iterable[Any]] = []
        for column in self._table.action:
            own = column[self.span].copy() if ids is None else column.take(ids, 0)
            leaves.append(map(thaw, own) if own.dtype.kind == "O" else own)
        return map(layout.join, zip(*leaves, strict=True)) if layout.nested else leaves[0]

    def _refuse_nan(self, ids: Array | None) -> None:
        found = self._obs.find_nan(self.span if ids is None else ids)
        if found is not None:
            env_id = self._select(ids)[found[0]].id
            where = (Phase.RESET if self._table.flags[env_id] & FIRST else Phase.STEP).where
            raise EnvError(env_id, f"returned a bad value {where}: {found[1]} must not hold NaN")
