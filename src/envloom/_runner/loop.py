"""The one loop that steps Python envs, and the rule for the end of an episode."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from envloom._data.infos import FrozenInfo, ObjectCells, freeze_info
from envloom._data.layout import UNROUNDED_ACTION, Array, is_integer_box
from envloom._data.rows import FAULT, FIRST, OVER, end_flags
from envloom._data.table import Table
from envloom._envs.layers import after_a_failure
from envloom._envs.safety import five_values
from envloom._render.picture import picture
from envloom._runner import restore_points
from envloom._runner.env_state import EnvState, IsAbsent
from envloom._runner.plan import Plan
from envloom._runner.watchdog import PHASES, Phase, fault
from envloom._runner.writer import REWARD_LIMIT, ObsWriter, checked_flag, checked_reward
from envloom._util.errors import BadValue, EnvError
from envloom._util.frozen import Frozen, thaw

_RESET, _IDLE = int(Phase.RESET), int(Phase.IDLE)
_REALS = frozenset({int, np.float64, np.float32})
_SKIP_EVERY = 256  # commands between tries to skip the stock wrappers of envs that do not yet
_REPLAY_RUN = 256  # the most steps of a replay in one call of the loop
_PAIRS = (tuple, list)
_NOTHING = contextlib.nullcontext()


class StepLoop:
    """Steps a range of envs one after another, and writes their rows.

    In each method, ``ids`` holds ids of the whole batch, or is ``None`` for all envs of this loop.
    Numbers go into the table. Infos and other Python objects are returned as cells for
    ``Table.read``, or as ``None`` if there are none.

    A fault raises ``EnvError``, and the rows of that call must then not be read. With
    ``Plan.restart``, the env's row is marked ``FAULT`` instead, and the other envs go on.
    """

    def __init__(self, ids: range, plan: Plan, table: Table, mark: memoryview) -> None:
        """The envs must then be given to ``adopt``, in the order of their ids."""
        self.span = slice(ids.start, ids.stop)
        self._plan, self._table, self._mark = plan, table, mark
        self._idle = ids.start * PHASES + _IDLE
        layout = table.obs_layout
        self._objects: ObjectCells = [{} for _ in range(table.form.objects_out)]  # of this call
        self._info, self._final_info, *leaves = self._objects
        self._obs = ObsWriter(layout, table.obs, leaves[: len(leaves) // 2], ids, plan.check_nan)
        self._final_obs = ObsWriter(
            layout, table.final_obs, leaves[len(leaves) // 2 :], ids, plan.check_nan
        )
        self.states: list[EnvState] = []
        self._integer_box = is_integer_box(table.action_layout.space)
        flat = not (table.action_layout.nested or table.objects_in or self._integer_box)
        self._flat_actions = table.action[0][self.span] if flat else None
        # A store through a memoryview takes a third of the time of one through NumPy.
        columns = (table.flags, table.reward, table.episode_return, table.episode_length)
        self._views: list[Any] = [column.data for column in columns]
        self._flags = self._views[0]
        self._no_flags = bytes(len(ids))
        self._next_skip = 4
        mark[0] = self._idle

    def adopt(self, state: EnvState, level: int) -> None:
        """Takes an env, in place of any with the same id."""
        table, index = self._table, state.id - self.span.start
        self.states[index : index + 1] = [state]
        if state.absent:  # the caller may not have read the lost env's last row yet
            return
        table.level[state.id] = table.final_level[state.id] = level
        state.vector = self._obs.vectors.get(state.id) if state.engine is None else None
        if state.engine is state.env and not table.obs_layout.nested:
            state.row = table.obs[0][state.id]
            state.engine.draw_into(state.row)
        state.start_recording(self._plan)

    def reset(
        self, ids: Array | None, seeds: Sequence[int | None], options: Sequence[Frozen]
    ) -> ObjectCells | None:
        self._mark[1] += 1
        for state, seed, own in zip(self.select(ids), seeds, options, strict=True):
            try:
                self._mark[0] = state.id * PHASES + _RESET
                state.settings.attributes.pop(UNROUNDED_ACTION, None)  # of an interrupted step
                requested = state.tracking.request is not None
                with restore_points.around_reset(state, False) if requested else _NOTHING:
                    state.settings.options = own
                    self._begin_episode(state, seed)
                self._flags[state.id] = FIRST
            except (Exception, KeyboardInterrupt) as error:
                self._fail(state, error)
        self._mark[0] = self._idle
        if self._obs.any_nan():
            self._refuse_nan(ids, False)
        return self._take_objects()

    def step(self, ids: Array | None, run: Iterator[Any] | None = None) -> ObjectCells | None:
        """Steps the envs with the actions in the table. In a replay, ``run`` gives the actions.

        The usual result is handled inline, with no call into NumPy. An env's own code leaves the
        processor's caches cold, so each line here was measured at three times its cost alone.
        """
        mark, write_obs, infos = self._mark, self._obs.write, self._info
        flags, rewards, returns, lengths = self._views
        low, high, any_ended = -REWARD_LIMIT, REWARD_LIMIT, False
        actions: Any = self._flat_actions
        states: Iterable[EnvState]
        if run is not None:
            states, actions = itertools.repeat(self.states[0]), run
            flags[self.span] = self._no_flags
        elif ids is None and actions is not None:
            states, actions = self.states, actions.copy()
            flags[self.span] = self._no_flags
        else:
            states, actions = self.select(ids), self._actions(ids)
            self._table.flags[self.span if ids is None else ids] = 0
        mark[1] = count = mark[1] + 1
        if count >= self._next_skip:
            self._next_skip = count + min(count, _SKIP_EVERY)
            self._skip_wrappers()
        for state, action in zip(states, actions):  # noqa: B905 (strict= costs 0.4 us)
            try:
                mark[0] = state.step_mark
                result = state.target.step(action)
                try:
                    obs, reward, terminated, truncated, info = result
                except ValueError:
                    obs, reward, terminated, truncated, info = five_values(result)
                if type(reward) is not float:
                    reward = float(reward) if type(reward) in _REALS else self._reward(reward)
                if not low <= reward <= high:
                    reward = self._reward(reward)
                i = state.id
                rewards[i] = reward
                returns[i] = state.total = state.total + reward
                lengths[i] = state.length = length = state.length + 1
                if length >= state.limit:
                    truncated = True
                if (terminated is not False or truncated is not False) and self._end_episode(
                    state, obs, terminated, truncated, info
                ):
                    any_ended = True
                    continue
                if type(info) is not dict or info:
                    infos[i] = freeze_info(info)
                if state.vector is None:
                    if obs is not state.row or obs is None:
                        write_obs(i, obs)
                    if state.engine is not None and state.engine.score is not None:
                        returns[i] = state.engine.score
                    continue
                try:
                    state.vector[:] = obs
                except Exception:
                    state.vector = None  # this env's observations need a cast, so do not try again
                    write_obs(i, obs)
            except (Exception, KeyboardInterrupt) as error:
                self._fail(state, error)
        mark[0] = self._idle
        if self._obs.any_nan() or (any_ended and self._final_obs.any_nan()):
            self._refuse_nan(ids, True)
        return self._take_objects() if any(self._objects) else None

    def replay(self, columns: Sequence[Array]) -> ObjectCells | None:
        """Steps this loop's one env with each row of actions. The table gets the last results."""
        steps, layout = len(columns[0]), self._table.action_layout
        rows = [map(thaw, c) if c.dtype.kind == "O" else c.copy() for c in columns]
        actions = iter(map(layout.join, zip(*rows, strict=True)) if layout.nested else rows[0])
        # Many steps to a call take half the time. The last step has a call of its own, for a clean
        # row. So does each step with an integer Box, whose action may have been sent unrounded.
        done = 0
        while done < steps:
            count = 1 if self._integer_box else max(min(done, _REPLAY_RUN, steps - done - 1), 1)
            done += count
            for column, values in zip(self._table.action, columns, strict=True):
                column[self.span] = values[done - 1]
            self._next_skip = 0
            cells = self.step(None, None if self._integer_box else self._counted(actions, count))
        return cells

    def select(self, ids: Array | None) -> list[EnvState]:
        states, start = self.states, self.span.start
        return states if ids is None else [states[i - start] for i in ids.tolist()]

    def mark_idle(self) -> None:
        """Shows on the mark that no call is under way."""
        self._mark[0] = self._idle

    def recover(self) -> None:
        """Drops what a call has left half done. The envs then await their resets."""
        self.mark_idle()
        self._take_objects()
        for state in self.states:
            state.sync_wrappers()

    def _skip_wrappers(self) -> None:
        for state in self.states:
            state.skip_wrappers()

    def _end_episode(
        self, state: EnvState, obs: Any, terminated: Any, truncated: Any, info: Any
    ) -> bool:
        """If these flags end the episode, writes the row, resets if need be, and returns true."""
        if type(terminated) is not bool:
            terminated = checked_flag(terminated, "terminated")
        if type(truncated) is not bool:
            truncated = checked_flag(truncated, "truncated")
        table, i, engine = self._table, state.id, state.engine
        game_over = engine is None or not engine.game_goes_on
        flags = end_flags(terminated, truncated, game_over, state.settings.autoreset)
        if not flags:
            return False
        if engine is not None and engine.score is not None:
            table.episode_return[i] = engine.score
        lost_life = not flags & OVER
        if state.recorder is not None and not lost_life:
            state.recorder.finish()
        if flags & FIRST:
            # This comes before the reset, in which an env may reuse the array and clear the dict.
            self._write(self._final_obs, self._final_info, i, obs, info)
            if engine is not None or state.draws is not None:
                table.final_level[i] = table.level[i]
            if state.tracking.request is None or lost_life:
                self._begin_episode(state, None, lost_life)
            else:
                with restore_points.around_reset(state, automatic=True):
                    self._begin_episode(state, None)
        else:
            self._write(self._obs, self._info, i, obs, info)
        self._flags[i] = flags
        return True

    def _begin_episode(self, state: EnvState, seed: int | None, same_game: bool = False) -> None:
        """Resets an env. After a lost life, ``same_game`` keeps the level and the totals."""
        self._mark[0] = state.id * PHASES + _RESET
        table, engine = self._table, state.engine
        if engine is not None:
            engine.resume = same_game
        if state.draws is not None and not same_game:
            table.level[state.id] = level = state.draws.draw(seed)
            if engine is not None and engine.level is not None:
                engine.next_level = level
            else:
                seed = level
        if not state.begun:
            state.begun, state.first_seed = True, seed
        result = state.reset(seed)
        if not isinstance(result, _PAIRS) or len(result) != 2:
            raise BadValue(f"expected (obs, info), got {result!r:.80}")
        self._write(self._obs, self._info, state.id, result[0], result[1])
        if engine is not None and engine.level is not None:
            table.level[state.id] = engine.level
        if not same_game:
            state.total, state.length = 0.0, 0
            if state.recorder is not None:
                state.recorder.start(picture(state.env))

    def _write(
        self, writer: ObsWriter, infos: dict[int, FrozenInfo], env_id: int, obs: Any, info: Any
    ) -> None:
        writer.write(env_id, obs)
        if type(info) is not dict or info:
            infos[env_id] = freeze_info(info)

    def _reward(self, reward: Any) -> float:
        return checked_reward(reward, self._plan.check_nan)

    def _actions(self, ids: Array | None) -> Iterable[Any]:
        """Each env's action, as a copy of the type that its space samples."""
        layout = self._table.action_layout
        leaves: list[Iterable[Any]] = []
        for column in self._table.action:
            own = column[self.span].copy() if ids is None else column.take(ids, 0)
            leaves.append(map(thaw, own) if own.dtype.kind == "O" else own)
        if self._integer_box:
            given = (state.settings.attributes for state in self.select(ids))
            return [
                thaw(ahead.pop(UNROUNDED_ACTION)) if UNROUNDED_ACTION in ahead else rounded
                for ahead, rounded in zip(given, leaves[0], strict=True)
            ]
        return map(layout.join, zip(*leaves, strict=True)) if layout.nested else leaves[0]

    def _counted(self, actions: Iterator[Any], count: int) -> Iterator[Any]:
        for action in itertools.islice(actions, count):
            self._mark[1] += 1  # the timeout applies to each step, and not to the whole run
            yield action

    def _take_objects(self) -> ObjectCells:
        cells = [*map(dict.copy, self._objects)]
        for column in self._objects:
            column.clear()
        return cells

    def _fail(self, state: EnvState, error: Exception | KeyboardInterrupt) -> None:
        """``SystemExit`` never comes here, so that the mark still shows which env raised it."""
        after_a_failure(state.env)
        if isinstance(error, IsAbsent):
            self._flags[state.id] = FAULT
        else:
            self._report(fault(self._mark, error) if isinstance(error, Exception) else error)

    def _report(self, error: EnvError | KeyboardInterrupt) -> None:
        if isinstance(error, KeyboardInterrupt) or not self._plan.restart:
            self.mark_idle()
            self._take_objects()
            raise error
        self.states[error.env_id - self.span.start].fault = error
        self._flags[error.env_id] = FAULT

    def _refuse_nan(self, ids: Array | None, stepped: bool) -> None:
        """Looks only at the rows of this call, since others may hold NaN from an earlier fault."""
        flags = self._table.flags
        for i in (state.id for state in self.select(ids) if not flags[state.id] & FAULT):
            began = flags[i] & FIRST
            phase, leaf = Phase.STEP, self._final_obs.find_nan(i) if stepped and began else None
            if leaf is None:
                phase, leaf = Phase.RESET if began else Phase.STEP, self._obs.find_nan(i)
            if leaf is not None:
                cause = f"returned a bad value {phase.where}: {leaf} must not hold NaN"
                self._report(EnvError(i, cause))
        for column in self._table.final_obs:  # a NaN left here would slow every later episode's end
            if column.dtype.kind == "f":
                np.nan_to_num(column[self.span], False, 0, np.inf, -np.inf)
