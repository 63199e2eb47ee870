"""A step loop that steps its *held* envs in one compiled call. A record has the state of each.

The real env gets the state back for each reset that the kernel cannot do itself. ``runner`` decides
which envs are held.
"""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import gymnasium
import numpy as np

from envloom._data.infos import FrozenInfo, ObjectCells
from envloom._data.layout import Array, Layout
from envloom._data.rows import FIRST, TERMINATED, TRUNCATED
from envloom._data.table import Table
from envloom._envs.layers import set_elapsed_steps
from envloom._kernels import loop, probe
from envloom._kernels.gymnasium_internals import get_generator, time_limit_of
from envloom._kernels.kernel import NO_LIMIT, Unsupported
from envloom._kernels.state_arrays import StateArrays
from envloom._kernels.stock import Alone, Stock, read_checked
from envloom._runner.env_state import EnvState
from envloom._runner.loop import StepLoop
from envloom._runner.plan import Plan
from envloom._runner.watchdog import fault
from envloom._util.errors import EnvError
from envloom._util.frozen import freeze_result

_log = logging.getLogger("envloom")

_NOT_STEPPED = 255  # in place of a row's flags, which the compiled loop writes last
_MODE = loop.STEP | loop.AUTORESET | loop.RESET
_MOVED = -1  # in place of an episode's length, so that it equals none


@dataclasses.dataclass(slots=True)
class _Held:
    env: Any  # unwrapped
    record: Any
    time_limit: Any  # the wrapper that the loop counts for, if there is one
    length: int = 0  # of the episode, when the record was read from the env
    may_reset: bool = False  # the kernel's reset gives the env's next episode


class HeldLoop(StepLoop):
    """Gives the same rows as a ``StepLoop``, and leaves to it each reset that the kernel lacks."""

    def __init__(self, ids: range, plan: Plan, table: Table, mark: memoryview) -> None:
        super().__init__(ids, plan, table, mark)
        self._stock: Stock | None = None  # of the held envs
        self._held: dict[int, _Held] = {}
        self._ended: dict[int, FrozenInfo] = {}  # for each end in this step, the row's info
        self._changed: set[int] = set()  # the envs whose settings may be new since the last step
        self._reasons: set[str] = set()  # that have been logged
        count = (len(self._objects) - 2) // 2
        self._text_cells = self._objects[2 : 2 + count]  # of the shapeless leaves of obs
        self._final_text_cells = self._objects[2 + count :]
        self._texts: ObjectCells = [{} for _ in range(count)]

    def select(self, ids: Array | None) -> list[EnvState]:
        """The episode totals of the envs that it returns are up to date."""
        states = super().select(ids)
        for state in states if self._held else ():
            if (held := self._held.get(state.id)) is not None:
                _copy_totals(held.record, state)
                self._changed.add(state.id)
        return states

    def step(self, ids: Array | None, run: Iterator[Any] | None = None) -> ObjectCells | None:
        held = self._held
        if not held:
            return super().step(ids)
        if ids is None and len(held) == len(self.states):
            others = self._step_held(None)
        else:
            chosen = range(self.span.start, self.span.stop) if ids is None else ids.tolist()
            others = [i for i in chosen if i not in held]
            if len(others) < len(chosen):
                others += self._step_held(np.array([i for i in chosen if i in held]))
        if others:
            return super().step(np.array(sorted(others)))
        self._mark[0] = self._idle
        return self._take_objects() if any(self._objects) else None

    def stop_threads(self) -> None:
        if self._stock is not None:
            self._arrays.pool.stop()

    def _step_held(self, ids: Array | None) -> list[int]:
        """Returns the envs that it did not step, which it has released for Python to step."""
        table, where, arrays = self._table, self.span if ids is None else ids, self._arrays
        rows = self._all_rows if ids is None else arrays.blank_rows(ids - self.span.start)
        listed = self._all_ids if ids is None else ids.tolist()
        self._rows, self._listed, self._ended = rows, listed, {}
        self._mark[1] += 1
        if self._changed:
            self._choose_resets()
        table.flags[where] = 0
        rows.flags.fill(_NOT_STEPPED)
        for cells, texts in zip(self._text_cells, self._texts, strict=True):  # until a reset
            cells.update(texts if ids is None else {i: texts[i] for i in listed})
        left: list[int] = []
        failure = None
        try:
            run = arrays.run if arrays.pool.always_alone else arrays.share
            run(_MODE, rows, table.action[0][where])
        except Exception as error:
            failure = self._failure(error)
            left = self._release_unstepped(failure)
        except BaseException:  # from a reset in mid-step, while helpers may still be stepping
            self.stop_threads()
            raise
        table.reward[where] = rows.reward
        table.episode_return[where] = rows.episode_return
        table.episode_length[where] = rows.episode_length
        if any_flags := np.count_nonzero(rows.flags):
            finished = rows.flags.nonzero()[0].tolist()
            self._copy_resets(finished)
            self._end_held(finished)
        for column, values in zip(self._columns, rows.obs, strict=True):
            column[where] = values
        if self._has_infos:
            self._info.update(zip(listed, rows.step_infos(), strict=True))
            self._info.update(self._ended)
        for env_id in left:
            self._info.pop(env_id, None)
        if any_flags and self._obs.any_nan():
            self._refuse_nan(np.array([i for i in listed if i not in left]), True)
        if failure is not None:
            self._report(failure)
            return [env_id for env_id in left if env_id != failure.env_id]
        return left

    def _choose_resets(self) -> None:
        """Says which envs the compiled loop resets by itself. It cannot draw a level."""
        for env_id in self._changed & self._held.keys():
            state = self.states[index := env_id - self.span.start]
            is_plain = state.settings.autoreset and state.draws is None
            self._arrays.autoresets[index] = is_plain and _may_reset_now(self._held[env_id], state)
        self._changed.clear()

    def _copy_resets(self, finished: list[int]) -> None:
        """Writes the ends of those of these rows whose envs the kernel has reset itself."""
        rows = self._rows
        finals = self._all_finals if rows is self._all_rows else rows.finals()
        for row in finished:
            if (flags := rows.flags.item(row)) & FIRST:
                env_id = self._listed[row]
                self._flags[env_id], self._held[env_id].length = flags, _MOVED
                for column, values in zip(self._final_columns, finals, strict=True):
                    column[env_id] = values[row]
                for cells, texts in zip(self._final_text_cells, self._texts, strict=True):
                    cells[env_id] = texts[env_id]
                self._final_info[env_id] = rows.step_info(row)
                self._ended[env_id] = rows.reset_info(row)

    def _failure(self, error: Exception) -> EnvError | None:
        """Ends a step that has raised. Returns its first fault, unless the kernel only declined."""
        faults = [error if isinstance(error, EnvError) else fault(self._mark, error)]
        if not self._arrays.pool.always_alone:
            faults += self._arrays.pool.stop()
        real = [found for found in faults if not isinstance(found.__cause__, Unsupported)]
        return min(real, key=lambda found: found.env_id, default=None)

    def _release_unstepped(self, failure: EnvError | None) -> list[int]:
        """An env whose compiled reset has failed counts as one of them."""
        self._back_off()
        if failure is not None:
            self._rows.flags[np.equal(self._listed, failure.env_id)] = _NOT_STEPPED
        rows = (self._rows.flags == _NOT_STEPPED).nonzero()[0]
        self._rows.flags[rows] = 0
        left = [self._listed[row] for row in rows]
        for env_id in left:
            self.states[env_id - self.span.start].release_kernel()
        return left

    def _end_held(self, finished: Iterable[int]) -> None:
        """Ends the episodes of those of these rows that have flags, unless that has been done.

        Other threads may still be stepping other rows. So what the reset gives is kept in the rows
        and in ``_ended``, from where the step copies all results at once.
        """
        rows, stock = self._rows, self._stock
        assert stock is not None
        for row in finished:
            flags, env_id = rows.flags.item(row), self._listed[row]
            if not flags or flags & FIRST or env_id in self._ended:
                continue
            state, held = self.states[env_id - self.span.start], self._held[env_id]
            info = self._ended[env_id] = rows.step_info(row)
            try:
                self._mark[0] = state.step_mark
                _copy_totals(held.record, state)
                obs = stock.observation(rows.block[row], held.env)
                self._end_episode(state, obs, bool(flags & TERMINATED), bool(flags & TRUNCATED), {})
            except (Exception, KeyboardInterrupt) as error:
                self._fail(state, error)
            if self._flags[env_id] & FIRST:
                self._final_info[env_id], self._ended[env_id] = info, self._info.get(env_id)
                for column, values in zip(self._columns, rows.obs, strict=True):
                    values[row] = column[env_id]

    def _begin_episode(self, state: EnvState, seed: int | None, same_game: bool = False) -> None:
        if (held := self._held.get(state.id)) is None:
            return super()._begin_episode(state, seed)
        if state.draws is not None and state.generators is None and _may_reset_now(held, state):
            return self._begin_level(state, held, state.draws.draw(seed))
        assert self._stock is not None
        self._give_state_back(state)
        try:
            super()._begin_episode(state, seed)
            self._hold(state, held, self._stock.read_episode)
        finally:
            if state.id not in self._held:
                state.release_kernel()

    def _begin_level(self, state: EnvState, held: _Held, level: int) -> None:
        """Seeds the real env's generator, from which the kernel then makes the episode."""
        row, env_id = self._reset_row, state.id
        self._table.level[env_id], row.env_id[0] = level, env_id - self.span.start
        gymnasium.Env.reset(held.env, seed=level)
        self._arrays.set_generator(env_id - self.span.start, held.env.np_random)
        held.length = _MOVED
        self._run_reset()
        state.total, state.length = 0.0, 0
        for column, values in zip(self._columns, row.obs, strict=True):
            column[env_id] = values[0]
        for cells, texts in zip(self._text_cells, self._texts, strict=True):
            cells[env_id] = texts[env_id]
        self._info[env_id] = row.reset_info(0)

    def _start_holding(self, state: EnvState, stock: Stock, env: Any, time_limit: Any) -> None:
        """Does nothing unless this is the kernel of the other held envs, and it fits the env."""
        if self._stock is None:
            self._make_arrays(stock)
        if stock is self._stock:
            records, index = self._arrays.records, state.id - self.span.start
            records[index] = self._blank  # an interrupt may have kept its last state from the env
            record = records[index]
            self._hold(state, _Held(env, record, time_limit), stock.read)

    def _back_off(self) -> None:
        """Called when the kernel has left a step to Python."""

    def _make_arrays(self, stock: Stock) -> None:
        """Does nothing if the kernel's rows would not fit the table."""
        kernel, table = stock.kernel, self._table
        assert kernel is not None
        self._columns = [column for column in table.obs if not column.dtype.hasobject]
        self._final_columns = [column for column in table.final_obs if not column.dtype.hasobject]
        leaves = (
            Layout(kernel.observation_space, "").leaves + Layout(kernel.action_space, "").leaves
        )
        ours = [(column.shape[1:], column.dtype) for column in (*self._columns, *table.action)]
        if ours != [(leaf.shape, leaf.dtype) for leaf in leaves]:
            return
        self._all_ids = list(range(self.span.start, self.span.stop))
        first, count, check_nan = kernel.new_record(), len(self._all_ids), self._plan.check_nan
        self._arrays = arrays = StateArrays(kernel, first, count, check_nan, self._plan.threads)
        if self._plan.threads > 1:
            arrays.pool.hand_over_ends(self._end_held)
        arrays.show_on(self._mark, self.span.start)
        self._all_rows = arrays.blank_rows(arrays.all_ids)
        self._all_finals = self._all_rows.finals()
        self._reset_row = arrays.blank_rows(np.zeros(1, np.int64))
        self._reset_row.flags.fill(FIRST)
        self._run_reset = arrays.job(loop.RESET, self._reset_row, table.action[0][:0])
        self._blank, self._has_infos, self._stock = first[0], bool(kernel.info), stock

    def _hold(self, state: EnvState, held: _Held, read: Callable[[Any, Any], None]) -> None:
        """Does nothing if the kernel does not support the env's state."""
        assert self._stock is not None
        record, index = held.record, state.id - self.span.start
        try:
            read_checked(read, held.env, record)
            limit = NO_LIMIT if held.time_limit is None else time_limit_of(held.time_limit)[1]
        except Unsupported as why:
            return self._log(state.id, why)
        record["_return"] = state.total
        record["_length"] = held.length = state.length
        if self._stock.alone is not Alone.ITSELF:
            record["_elapsed_steps"], record["_max_episode_steps"] = state.length, limit
        if (generator := get_generator(held.env)[0]) is not self._arrays.generators[index]:
            self._arrays.set_generator(index, generator or held.env.np_random)
        for texts, text in zip(self._texts, self._stock.texts(held.env), strict=True):
            texts[state.id] = freeze_result(text, "obs")
        held.may_reset = self._may_reset(held)
        self._held[state.id] = held
        self._changed.add(state.id)

    def _may_reset(self, held: _Held) -> bool:
        assert self._stock is not None
        try:
            if is_possible := bool(read_checked(self._stock.read_reset, held.env, held.record)):
                probe.once(self._stock.verify_reset, type(held.env), unpatched=())
        except Unsupported:
            return False
        return is_possible

    def _give_state_back(self, state: EnvState) -> _Held | None:
        if (held := self._held.pop(state.id, None)) is not None:
            assert self._stock is not None
            _copy_totals(held.record, state)
            if state.length != held.length:  # until it moves, it keeps exactly what the user set
                self._stock.write(held.record, held.env)
            if held.time_limit is not None:
                set_elapsed_steps(held.time_limit, state.length)
        return held

    def _log(self, env_id: int, why: Unsupported) -> None:
        if len(self._reasons) < 8 and str(why) not in self._reasons:
            self._reasons.add(str(why))
            _log.warning("env %d steps in Python, without its kernel: %s", env_id, why)


def _may_reset_now(held: _Held, state: EnvState) -> bool:
    """Only the real env's reset takes options, and a restore point must see that reset."""
    return held.may_reset and state.settings.options is None and state.tracking.request is None


def _copy_totals(record: Any, state: EnvState) -> None:
    state.total, state.length = float(record["_return"]), int(record["_length"])
