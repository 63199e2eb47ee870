"""The one stepping loop: a range of envs, and the rows that they write."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from envloom._backends.protocol import Plan
from envloom._data.infos import FrozenInfo, ObjectCells, freeze_info
from envloom._data.layout import UNROUNDED_ACTION, Array, is_integer_box
from envloom._data.rows import FAULT, FIRST, OVER, TERMINATED, TRUNCATED
from envloom._data.table import Table
from envloom._envs.layers import after_a_failure
from envloom._render.picture import picture
from envloom._runner import restore_points
from envloom._runner.building import fault
from envloom._runner.env_state import EnvState, Gone
from envloom._runner.watchdog import PHASES, Phase
from envloom._runner.writer import REWARD_LIMIT, ObsWriter, checked_flag, checked_reward
from envloom._util.errors import BadValue, EnvError
from envloom._util.frozen import Frozen, thaw

_RESET, _IDLE = int(Phase.RESET), int(Phase.IDLE)
_REALS = frozenset({int, np.float64, np.float32})
_SHORT_CUT_EVERY = 256  # commands; for envs that started late, or were looked at since
_RUN = 256  # steps of a replay in one call of the loop
_PAIRS = (tuple, list)
_NOTHING = contextlib.nullcontext()


class StepLoop:
    """Steps its envs one after another. Every back end that runs Python envs uses this class.

    ``ids`` holds ids of the whole batch, or is ``None`` for all envs of the shard. Numbers go into
    the table. Infos and shapeless leaves come back as a parcel for ``Table.read``, or ``None``
    if there are none. A fault raises ``EnvError``, and leaves the rows of the call unfit to read;
    or, with ``Plan.restart``, gives its env a row with ``FAULT``, and the others go on.
    """

    def __init__(self, ids: range, plan: Plan, table: Table, mark: memoryview) -> None:
        """Each of ``ids`` must then be given a slot by ``adopt``, in order."""
        self.span = slice(ids.start, ids.stop)
        self._plan, self._table, self._mark = plan, table, mark
        self._idle = ids.start * PHASES + _IDLE
        layout = table.obs_layout
        # What this call has put in each of the table's objects_out, by env id.
        self._objects: ObjectCells = [{} for _ in range(table.form.objects_out)]
        self._info, self._final_info, *leaves = self._objects
        self._obs = ObsWriter(layout, table.obs, leaves[: len(leaves) // 2], ids, plan.check_nan)
        self._final_obs = ObsWriter(
            layout, table.final_obs, leaves[len(leaves) // 2 :], ids, plan.check_nan
        )
        self.slots: list[EnvState] = []
        self._integer_box = is_integer_box(table.action_layout.space)
        flat = not (table.action_layout.nested or table.objects_in or self._integer_box)
        self._flat_actions = table.action[0][self.span] if flat else None
        # A store through a memoryview takes a third of the time of one through NumPy.
        columns = (table.flags, table.reward, table.episode_return, table.episode_length)
        self._cells: list[Any] = [column.data for column in columns]
        self._no_flags = bytes(len(ids))
        self._next_short_cut = 4
        mark[0] = self._idle

    def adopt(self, slot: EnvState, level: int) -> None:
        """Takes a slot, in place of any with its id. An absent env's row is left to its reader."""
        table, index = self._table, slot.id - self.span.start
        self.slots[index : index + 1] = [slot]
        if slot.absent:
            return
        table.level[slot.id] = table.final_level[slot.id] = level
        slot.vector = self._obs.vectors.get(slot.id) if slot.engine is None else None
        if slot.engine is slot.env and not table.obs_layout.nested:
            slot.row = table.obs[0][slot.id]
            slot.engine.draw_into(slot.row)
        slot.film(self._plan)

    def reset(
        self, ids: Array | None, seeds: Sequence[int | None], options: Sequence[Frozen]
    ) -> ObjectCells | None:
        self._mark[1] += 1
        for slot, seed, standing in zip(self.select(ids), seeds, options, strict=True):
            try:
                self._mark[0] = slot.id * PHASES + _RESET
                slot.given.pop(UNROUNDED_ACTION, None)  # of a step that was interrupted
                with (
                    _NOTHING
                    if slot.wish is None
                    else restore_points.granting(slot, automatic=False)
                ):
                    slot.options = standing
                    self._begin(slot, seed)
                self._cells[0][slot.id] = FIRST
            except (Exception, KeyboardInterrupt) as error:
                self._fail(slot, error)
        self._mark[0] = self._idle
        if self._obs.any_nan():
            self._refuse_nan(ids, False)
        return self._parcel()

    def replay(self, columns: Sequence[Array]) -> ObjectCells | None:
        """For a shard of one env: a step for each row. The table gets the last one's results."""
        steps, layout = len(columns[0]), self._table.action_layout
        rows = [map(thaw, c) if c.dtype.kind == "O" else c.copy() for c in columns]
        actions = iter(map(layout.join, zip(*rows, strict=True)) if layout.nested else rows[0])
        # In runs, at half the cost. An integer Box's action may be one that was sent ahead.
        done = 0
        while done < steps:
            count = 1 if self._integer_box else max(min(done, _RUN, steps - done - 1), 1)
            done += count
            for column, values in zip(self._table.action, columns, strict=True):
                column[self.span] = values[done - 1]
            self._next_short_cut = 0
            parcel = self.step(None, None if self._integer_box else self._counted(actions, count))
        return parcel

    def _counted(self, actions: Iterator[Any], count: int) -> Iterator[Any]:
        for action in itertools.islice(actions, count):
            self._mark[1] += 1  # each is a call of its own, as far as the timeout goes
            yield action

    def step(self, ids: Array | None, run: Iterator[Any] | None = None) -> ObjectCells | None:
        """Steps with the actions that are in the table, or its one env with each of ``run``.

        The usual result is handled inline, with no call into NumPy. An env's own code leaves the
        processor's caches cold, so that each line here costs three times what it would alone.
        """
        mark, write_obs, infos = self._mark, self._obs.write, self._info
        flags, rewards, returns, lengths = self._cells
        low, high, any_ended = -REWARD_LIMIT, REWARD_LIMIT, False
        actions: Any = self._flat_actions
        slots: Iterable[EnvState]
        if run is not None:
            slots, actions = itertools.repeat(self.slots[0]), run
            flags[self.span] = self._no_flags
        elif ids is None and actions is not None:
            slots, actions = self.slots, actions.copy()
            flags[self.span] = self._no_flags
        else:
            slots, actions = self.select(ids), self._actions(ids)
            self._table.flags[self.span if ids is None else ids] = 0
        mark[1] = count = mark[1] + 1
        if count >= self._next_short_cut:
            self._next_short_cut = count + min(count, _SHORT_CUT_EVERY)
            for slot in self.slots:
                slot.take_short_cut()
        for slot, action in zip(slots, actions):  # noqa: B905 (strict= costs 0.4 us)
            try:
                mark[0] = slot.stepping
                obs, reward, terminated, truncated, info = slot.target.step(action)
                if type(reward) is not float:
                    reward = float(reward) if type(reward) in _REALS else self._reward(reward)
                if not low <= reward <= high:
                    reward = self._reward(reward)
                i = slot.id
                rewards[i] = reward
                returns[i] = slot.total = slot.total + reward
                lengths[i] = slot.length = length = slot.length + 1
                if length >= slot.limit:
                    truncated = True
                if (terminated is not False or truncated is not False) and self._end(
                    slot, obs, terminated, truncated, info
                ):
                    any_ended = True
                    continue
                if type(info) is not dict or info:
                    infos[i] = freeze_info(info)
                if slot.vector is None:
                    if obs is not slot.row or obs is None:
                        write_obs(i, obs)
                    if slot.engine is not None and slot.engine.score is not None:
                        returns[i] = slot.engine.score
                    continue
                try:
                    slot.vector[:] = obs
                except Exception:
                    slot.vector = None  # this env needs a cast; do not try again
                    write_obs(i, obs)
            except (Exception, KeyboardInterrupt) as error:
                self._fail(slot, error)
        mark[0] = self._idle
        if self._obs.any_nan() or (any_ended and self._final_obs.any_nan()):
            self._refuse_nan(ids, True)
        return self._parcel() if any(self._objects) else None

    def select(self, ids: Array | None) -> list[EnvState]:
        slots, start = self.slots, self.span.start
        return slots if ids is None else [slots[i - start] for i in ids.tolist()]

    def rest(self) -> None:
        self._mark[0] = self._idle

    def _parcel(self) -> ObjectCells:
        """Hands over this call's objects."""
        frozen = [*map(dict.copy, self._objects)]
        for column in self._objects:
            column.clear()
        return frozen

    def _fail(self, slot: EnvState, error: Exception | KeyboardInterrupt) -> None:
        """Not for ``SystemExit``, after which the mark must still say which env ended a worker."""
        after_a_failure(slot.env)
        if isinstance(error, Gone):
            self._cells[0][slot.id] = FAULT
        else:
            self._report(fault(self._mark, error) if isinstance(error, Exception) else error)

    def _report(self, error: EnvError | KeyboardInterrupt) -> None:
        if isinstance(error, KeyboardInterrupt) or not self._plan.restart:
            self.rest()
            self._parcel()
            raise error
        self.slots[error.env_id - self.span.start].fault = error
        self._cells[0][error.env_id] = FAULT

    def _reward(self, reward: Any) -> float:
        return checked_reward(reward, self._plan.check_nan)

    def _end(self, slot: EnvState, obs: Any, terminated: Any, truncated: Any, info: Any) -> bool:
        """The rule for the end of an episode. Writes the row and returns true, if this is one."""
        if type(terminated) is not bool:
            terminated = checked_flag(terminated, "terminated")
        if type(truncated) is not bool:
            truncated = checked_flag(truncated, "truncated")
        if not (terminated or truncated):
            return False
        table, i, engine = self._table, slot.id, slot.engine
        flags = TERMINATED * terminated | TRUNCATED * truncated
        if engine is not None and engine.score is not None:
            table.episode_return[i] = engine.score
        lost_life = engine is not None and engine.game_goes_on and not truncated
        if not lost_life:
            flags |= OVER
            if slot.recorder is not None:
                slot.recorder.finish()
        if slot.autoreset:
            # Before the reset, in which an env may reuse the array and clear the dict.
            self._write(self._final_obs, self._final_info, i, obs, info)
            if engine is not None or slot.draws is not None:
                table.final_level[i] = table.level[i]
            if slot.wish is None or lost_life:
                self._begin(slot, None, lost_life)
            else:
                with restore_points.granting(slot, automatic=True):
                    self._begin(slot, None)
            flags |= FIRST
        else:
            self._write(self._obs, self._info, i, obs, info)
        self._cells[0][i] = flags
        return True

    def _begin(self, slot: EnvState, seed: int | None, same_game: bool = False) -> None:
        """Resets an env. ``same_game``: after a lost life, with the level and totals kept."""
        self._mark[0] = slot.id * PHASES + _RESET
        table, engine = self._table, slot.engine
        if engine is not None:
            engine.resume = same_game
        if slot.draws is not None and not same_game:
            table.level[slot.id] = level = slot.draws.draw(seed)
            if engine is not None and engine.level is not None:
                engine.next_level = level
            else:
                seed = level
        if not slot.begun:
            slot.begun, slot.first_seed = True, seed
        result = slot.reset(seed)
        if not isinstance(result, _PAIRS) or len(result) != 2:
            raise BadValue(f"expected (obs, info), got {result!r:.80}")
        self._write(self._obs, self._info, slot.id, result[0], result[1])
        if engine is not None and engine.level is not None:
            table.level[slot.id] = engine.level
        if not same_game:
            slot.total, slot.length = 0.0, 0
            if slot.recorder is not None:
                slot.recorder.start(picture(slot.env))

    def _write(
        self, writer: ObsWriter, infos: dict[int, FrozenInfo], env_id: int, obs: Any, info: Any
    ) -> None:
        writer.write(env_id, obs)
        if type(info) is not dict or info:
            infos[env_id] = freeze_info(info)

    def _actions(self, ids: Array | None) -> Iterable[Any]:
        """Each env's action, of the type that its space samples, and its own to keep or change."""
        layout = self._table.action_layout
        leaves: list[Iterable[Any]] = []
        for column in self._table.action:
            own = column[self.span].copy() if ids is None else column.take(ids, 0)
            leaves.append(map(thaw, own) if own.dtype.kind == "O" else own)
        if self._integer_box:
            return [
                thaw(slot.given.pop(UNROUNDED_ACTION)) if UNROUNDED_ACTION in slot.given else whole
                for slot, whole in zip(self.select(ids), leaves[0], strict=True)
            ]
        return map(layout.join, zip(*leaves, strict=True)) if layout.nested else leaves[0]

    def _refuse_nan(self, ids: Array | None, stepped: bool) -> None:
        """Looks at just the rows of this call: others may hold NaN from an earlier fault."""
        flags = self._table.flags
        for i in (slot.id for slot in self.select(ids) if flags[slot.id] < FAULT):
            began = flags[i] & FIRST
            phase, leaf = Phase.STEP, self._final_obs.find_nan(i) if stepped and began else None
            if leaf is None:
                phase, leaf = Phase.RESET if began else Phase.STEP, self._obs.find_nan(i)
            if leaf is not None:
                cause = f"returned a bad value {phase.where}: {leaf} must not hold NaN"
                self._report(EnvError(i, cause))
        for column in self._table.final_obs:  # or every later step would come here
            if column.dtype.kind == "f":
                np.nan_to_num(column[self.span], False, 0, np.inf, -np.inf)
