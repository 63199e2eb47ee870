"""A runner and a step loop that use a built-in kernel for the envs that have one.

They serve every back end that steps real envs. An env is in one of three states:

- *held*: a record has its state, and one compiled call steps all such envs. The real env gets the
  state back for each reset. This needs an env that nobody else can reach: an id with no wrappers.
- *patched*: the real env has its state, and its wrappers reach the kernel through ``patching``.
- *released*: it is a plain Python env. ``EnvState.release_kernel`` makes it so before anything but
  a step or a reset, and a later step takes it back.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

import numpy as np
from gymnasium.wrappers import PassiveEnvChecker

from envloom._data.infos import ObjectCells, thaw_info
from envloom._data.layout import UNROUNDED_ACTION, Array, Layout
from envloom._data.rows import TERMINATED, TRUNCATED
from envloom._data.table import Table
from envloom._envs.layers import layers, past_stock_wrappers, set_elapsed_steps
from envloom._kernels import families, loop, patching
from envloom._kernels.gymnasium_internals import get_generator, time_limit_of
from envloom._kernels.kernel import NO_LIMIT, Unsupported
from envloom._kernels.single_step import SingleStep
from envloom._kernels.state_arrays import StateArrays
from envloom._kernels.stock import Stock, read_checked
from envloom._runner.env_state import EnvState
from envloom._runner.loop import StepLoop
from envloom._runner.plan import BatchSpec, Plan
from envloom._runner.runner import Runner
from envloom._runner.watchdog import PHASES, Phase, enter, fault
from envloom._util.frozen import freeze_result

_log = logging.getLogger("envloom")

# If envs are released again before they have repaid the cost of taking them back, as by a get_attr
# at every step, the wait before the next try doubles, up to this many steps.
_LONGEST_WAIT = 256


class KernelRunner(Runner):
    """Adds ``kernel`` and ``kernel_reason`` to the spec's settings. They are the first env's."""

    def build(self) -> BatchSpec:
        spec = super().build()
        name, reason = None, None
        try:
            if not self.plan.kernels:
                raise Unsupported("kernels=False was given")
            name = families.find(self._states[0].env, self._may_hold()).name
        except Unsupported as why:
            reason = str(why)
        settings = {**spec.settings, "kernel": name, "kernel_reason": reason}
        return dataclasses.replace(spec, settings=settings)

    def _new_loop(self, spec: BatchSpec, table: Table) -> StepLoop:
        if spec.settings["kernel"] is None:
            return super()._new_loop(spec, table)
        return KernelLoop(self.ids, self.plan, table, self.mark, self._may_hold())

    def _may_hold(self) -> bool:
        return all(families.may_hold(recipe, self.plan.num_envs) for recipe in self._recipes)


@dataclasses.dataclass(slots=True)
class _Held:
    env: Any  # unwrapped
    record: Any
    time_limit: Any  # the wrapper that the loop counts for, if there is one
    length: int = 0  # of the episode, when the record was read from the env


class KernelLoop(StepLoop):
    """Gives the same rows as a ``StepLoop``, and leaves the ends of episodes to it.

    Args:
        may_hold: Nothing but this loop can reach the envs, so their state may live in records.
    """

    def __init__(
        self, ids: range, plan: Plan, table: Table, mark: memoryview, may_hold: bool
    ) -> None:
        super().__init__(ids, plan, table, mark)
        self._may_hold = may_hold
        self._stock: Stock | None = None  # of the held envs
        self._held: dict[int, _Held] = {}
        self._released: set[int] = set()
        self._shared_steps: dict[Stock, SingleStep] = {}
        self._steps = self._taken_at = self._wait = self._next_try = self._brief = 0
        self._reasons: set[str] = set()  # that have been logged
        count = (len(self._objects) - 2) // 2
        self._text_cells = self._objects[2 : 2 + count]  # of the shapeless leaves of obs
        self._texts: ObjectCells = [{} for _ in range(count)]

    def adopt(self, state: EnvState, level: int) -> None:
        for old in self.states[state.id - self.span.start :][:1]:
            old.release_kernel()
        super().adopt(state, level)
        self._released.add(state.id)

    def select(self, ids: Array | None) -> list[EnvState]:
        """The episode totals of the envs that it returns are up to date."""
        states = super().select(ids)
        for state in states if self._held else ():
            if (held := self._held.get(state.id)) is not None:
                _copy_totals(held.record, state)
        return states

    def step(self, ids: Array | None, run: Iterator[Any] | None = None) -> ObjectCells | None:
        self._steps += 1
        if self._released and self._steps >= self._next_try:
            self._take_back()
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

    def _step_held(self, ids: Array | None) -> list[int]:
        """Returns the envs that it did not step, which it has released for Python to step."""
        table, where = self._table, self.span if ids is None else ids
        left: list[int] = []
        rows = self._all_rows if ids is None else self._arrays.blank_rows(ids - self.span.start)
        listed = self._all_ids if ids is None else ids.tolist()
        self._mark[1] += 1
        failure = None
        try:
            self._arrays.run(loop.STEP, rows, table.action[0][where])
        except Exception as error:
            done = listed.index(self._mark[0] // PHASES)
            rows.flags[done:], listed, left = 0, listed[:done], listed[done:]
            failure = None if isinstance(error, Unsupported) else fault(self._mark, error)
            self._back_off()
        table.flags[where] = 0
        table.reward[where] = rows.reward
        table.episode_return[where] = rows.episode_return
        table.episode_length[where] = rows.episode_length
        for column, values in zip(self._columns, rows.obs, strict=True):
            column[where] = values
        if self._has_infos:
            self._info.update(zip(listed, rows.step_infos(), strict=False))
        for cells, texts in zip(self._text_cells, self._texts, strict=True):
            cells.update(texts if ids is None else {i: texts[i] for i in listed})
        for state in super().select(np.array(left)) if left else ():
            state.release_kernel()
        if np.count_nonzero(rows.flags):
            for row in rows.flags.nonzero()[0].tolist():
                self._end_held(listed[row], rows.block[row], rows.flags.item(row))
            if self._obs.any_nan():
                self._refuse_nan(np.array(listed), True)
        if failure is not None:
            self._report(failure)
            return left[1:]
        return left

    def _end_held(self, env_id: int, row: Any, flags: int) -> None:
        state, held = self.states[env_id - self.span.start], self._held[env_id]
        assert self._stock is not None
        try:
            self._mark[0] = state.step_mark
            _copy_totals(held.record, state)
            obs = self._stock.observation(row, held.env)
            info = thaw_info(self._info.pop(env_id, None), env_id)
            self._end_episode(state, obs, bool(flags & TERMINATED), bool(flags & TRUNCATED), info)
        except (Exception, KeyboardInterrupt) as error:
            self._fail(state, error)

    def _begin_episode(self, state: EnvState, seed: int | None, same_game: bool = False) -> None:
        if (held := self._give_state_back(state)) is None:
            return super()._begin_episode(state, seed)
        assert self._stock is not None
        try:
            super()._begin_episode(state, seed)
            self._hold(state, held, self._stock.read_episode)
        finally:
            if state.id not in self._held:
                state.release_kernel()

    def _skip_wrappers(self) -> None:
        """That releases an env, so it spares those that have nothing to gain."""
        for state in self.states:
            may_gain = self._is_holdable(state) or type(state.target) is PassiveEnvChecker
            if state.id not in self._held and (may_gain or state.on_release is None):
                state.skip_wrappers()

    def _take_back(self) -> None:
        """Holds or patches each released env, as far as its present state allows."""
        self._taken_at = self._steps
        for env_id in sorted(self._released):
            state = self.states[env_id - self.span.start]
            if state.absent or not state.begun:
                continue
            enter(self._mark, env_id, Phase.LOAD)  # the first may have to compile
            state.sync_wrappers()
            self._released.remove(env_id)
            undo = None
            try:
                undo = self._hold_or_patch(state)
            except Unsupported as why:
                self._log(env_id, why)
            if env_id not in self._held and not isinstance(state.target, patching.KernelWrapper):
                state.skip_wrappers()
            state.on_release = functools.partial(self._release, state, undo)

    def _hold_or_patch(self, state: EnvState) -> Callable[[], None] | None:
        """Returns what takes the compiled methods away again."""
        *wrappers, inner = layers(state.env)
        may_hold = self._is_holdable(state)
        stock = families.find(state.env, may_hold)
        methods, self._brief = stock.methods(inner), stock.steps_to_repay
        if may_hold:  # so nothing can copy the env, and the methods may stay on it
            self._try_to_hold(state, stock)
            bound = {name: MethodType(method, inner) for name, method in methods.items()}
            vars(inner).update(bound)
            return functools.partial(patching.remove_methods, inner, bound)
        single = self._single(stock) if stock.kernel is not None and stock.pays_alone else None
        if single is None and not methods:  # the env's own step is the kernel
            return None
        wrapper = patching.KernelWrapper(inner, single, methods)
        if not wrappers:
            if state.target is inner:
                state.target = wrapper  # until sync_wrappers sets it anew
            return None
        wrappers[-1].env = wrapper
        return functools.partial(patching.unwrap, wrappers[-1], wrapper)

    def _is_holdable(self, state: EnvState) -> bool:
        return self._may_hold and not state.absent

    def _single(self, stock: Stock) -> SingleStep:
        if not stock.stateless:
            return SingleStep(stock)
        if stock not in self._shared_steps:
            self._shared_steps[stock] = SingleStep(stock)
        return copy.copy(self._shared_steps[stock])

    def _try_to_hold(self, state: EnvState, stock: Stock) -> None:
        """It fails until Gymnasium's checker has seen the env's first steps."""
        inner, time_limit = past_stock_wrappers(state.env, state.length, stock.folds)
        if inner is not inner.unwrapped or state.recorder is not None or stock.kernel is None:
            return
        if UNROUNDED_ACTION in state.settings.attributes:  # only the Python loop passes it on
            return
        for wrapper in layers(state.env)[:-1]:
            families.require_plain(wrapper)
        if self._stock is None:
            self._make_arrays(stock)
        if stock is self._stock:
            record = self._arrays.records[state.id - self.span.start]
            self._hold(state, _Held(inner, record, time_limit), stock.read)

    def _make_arrays(self, stock: Stock) -> None:
        """Does nothing if the kernel's rows would not fit the table."""
        kernel, table = stock.kernel, self._table
        assert kernel is not None
        self._columns = [column for column in table.obs if not column.dtype.hasobject]
        leaves = (
            Layout(kernel.observation_space, "").leaves + Layout(kernel.action_space, "").leaves
        )
        ours = [(column.shape[1:], column.dtype) for column in (*self._columns, *table.action)]
        if ours != [(leaf.shape, leaf.dtype) for leaf in leaves]:
            return
        self._all_ids = list(range(self.span.start, self.span.stop))
        first, check_nan = kernel.new_record(), self._plan.check_nan
        self._arrays = arrays = StateArrays(kernel, first, len(self._all_ids), check_nan)
        arrays.show_on(self._mark, self.span.start)
        self._all_rows = arrays.blank_rows(arrays.all_ids)
        self._stock, self._has_infos = stock, bool(kernel.info)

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
        if not self._stock.is_own_step:
            record["_elapsed_steps"], record["_max_episode_steps"] = state.length, limit
        if (generator := get_generator(held.env)[0]) is not self._arrays.generators[index]:
            self._arrays.set_generator(index, generator or held.env.np_random)
        for texts, text in zip(self._texts, self._stock.texts(held.env), strict=True):
            texts[state.id] = freeze_result(text, "obs")
        self._held[state.id] = held

    def _give_state_back(self, state: EnvState) -> _Held | None:
        if (held := self._held.pop(state.id, None)) is not None:
            assert self._stock is not None
            _copy_totals(held.record, state)
            if state.length != held.length:  # until it moves, it keeps exactly what the user set
                self._stock.write(held.record, held.env)
            if held.time_limit is not None:
                set_elapsed_steps(held.time_limit, state.length)
        return held

    def _release(self, state: EnvState, undo: Callable[[], None] | None) -> None:
        self._give_state_back(state)
        if undo is not None:
            undo()
        self._released.add(state.id)
        if self._mark[0] % PHASES == Phase.APPLY:  # the loop's own releases are rare
            self._back_off()

    def _back_off(self) -> None:
        """Decides when released envs are taken back. It counts once for each step."""
        if self._next_try <= self._steps:
            is_brief = self._steps - self._taken_at < self._brief
            self._wait = min(2 * self._wait + 1, _LONGEST_WAIT) if is_brief else 0
            self._next_try = self._steps + max(self._wait, 1)

    def _log(self, env_id: int, why: Unsupported) -> None:
        if len(self._reasons) < 8 and str(why) not in self._reasons:
            self._reasons.add(str(why))
            _log.warning("env %d steps in Python, without its kernel: %s", env_id, why)


def _copy_totals(record: Any, state: EnvState) -> None:
    state.total, state.length = float(record["_return"]), int(record["_length"])
