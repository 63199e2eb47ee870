"""A runner and a step loop that use a built-in kernel for the envs that have one.

They serve every back end that steps real envs. An env is in one of three states:

- *held*: a record has its state, and one compiled call steps all such envs. This needs an env that
  nobody else can reach: an id with no wrappers.
- *patched*: the real env has its state, and its wrappers reach the kernel through ``patching``.
- *released*: it is a plain Python env. ``EnvState.release_kernel`` makes it so before anything but
  a step or a reset, and a later step takes it back.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

from gymnasium.wrappers import PassiveEnvChecker

from envloom._data.infos import ObjectCells
from envloom._data.layout import UNROUNDED_ACTION, Array
from envloom._data.table import Table
from envloom._envs.layers import layers, past_stock_wrappers
from envloom._kernels import families, patching
from envloom._kernels.held_loop import HeldLoop
from envloom._kernels.kernel import Unsupported
from envloom._kernels.kernel_step import KernelStep
from envloom._kernels.stock import Alone, InPlace, Stock
from envloom._runner.env_state import EnvState
from envloom._runner.loop import StepLoop
from envloom._runner.plan import BatchSpec, Plan
from envloom._runner.runner import Runner
from envloom._runner.watchdog import PHASES, Phase, enter

# If envs are released again before they have repaid the cost of taking them back, as by a get_attr
# at every step, the wait before the next try doubles, up to this many steps.
_LONGEST_WAIT = 256


class KernelRunner(Runner):
    """Adds ``kernel`` and ``kernel_reason`` to the spec's settings. They are the first env's."""

    stock: Stock | None = None  # that kernel, once the envs are built

    def build(self) -> BatchSpec:
        spec = super().build()
        name, reason = None, None
        try:
            if not self.plan.kernels:
                raise Unsupported("kernels=False was given")
            self.stock = families.find(self._states[0].env, self._may_hold)
            name = self.stock.name
        except Unsupported as why:
            reason = str(why)
        settings = {**spec.settings, "kernel": name, "kernel_reason": reason}
        return dataclasses.replace(spec, settings=settings)

    def close(self) -> None:
        if isinstance(step_loop := getattr(self, "loop", None), KernelLoop):
            step_loop.stop_threads()
        super().close()

    def _new_loop(self, spec: BatchSpec, table: Table) -> StepLoop:
        if spec.settings["kernel"] is None:
            return super()._new_loop(spec, table)
        return KernelLoop(self.ids, self.plan, table, self.mark, self._may_hold)

    @functools.cached_property
    def _may_hold(self) -> bool:
        return all(families.may_hold(recipe, self.plan.num_envs) for recipe in self._recipes)


class KernelLoop(HeldLoop):
    """Moves each env between the three states.

    Args:
        may_hold: Nothing but this loop can reach the envs, so their state may live in records.
    """

    def __init__(
        self, ids: range, plan: Plan, table: Table, mark: memoryview, may_hold: bool
    ) -> None:
        super().__init__(ids, plan, table, mark)
        self._may_hold = may_hold
        self._released: set[int] = set()
        self._undo: dict[int, Callable[[], None]] = {}  # each is noted before its env is changed
        self._shared_steps: dict[Stock, KernelStep] = {}
        self._steps = self._wait = self._next_try = self._brief = 0
        self._has_waited = False

    def adopt(self, state: EnvState, level: int) -> None:
        for old in self.states[state.id - self.span.start :][:1]:
            old.release_kernel()
        super().adopt(state, level)
        self._released.add(state.id)

    def step(self, ids: Array | None, run: Iterator[Any] | None = None) -> ObjectCells | None:
        self._steps += 1
        if self._released and self._steps >= self._next_try:
            self._take_back()
        return super().step(ids)

    def recover(self) -> None:
        """An interrupt may have come while an env was between two states, so all are released."""
        self.stop_threads()
        super().recover()
        for state in self.states:
            self._release(state)

    def _skip_wrappers(self) -> None:
        """That releases an env, so it spares those that have nothing to gain."""
        for state in self.states:
            may_gain = self._is_holdable(state) or type(state.target) is PassiveEnvChecker
            if state.id not in self._held and (may_gain or state.on_release is None):
                state.skip_wrappers()

    def _take_back(self) -> None:
        """Holds or patches each released env, as far as its present state allows."""
        tried: set[tuple[Stock, type]] = set()
        for env_id in sorted(self._released):
            state = self.states[env_id - self.span.start]
            if state.absent or not state.begun:
                continue
            enter(self._mark, env_id, Phase.LOAD)  # the first may have to compile
            state.sync_wrappers()
            self._released.remove(env_id)
            try:
                self._hold_or_patch(state, tried)
            except Unsupported as why:
                self._log(env_id, why)
            if env_id not in self._held and not isinstance(state.target, patching.StandIn):
                state.skip_wrappers()
            state.on_release = functools.partial(self._release, state)

    def _hold_or_patch(self, state: EnvState, tried: set[tuple[Stock, type]]) -> None:
        *wrappers, inner = layers(state.env)
        may_hold = self._is_holdable(state)
        stock = families.find(state.env, may_hold, tried)
        self._brief = stock.steps_to_repay
        methods = {name: MethodType(x, inner) for name, x in stock.methods(inner).items()}
        self._undo[state.id] = functools.partial(patching.undo, wrappers, inner, methods)
        if may_hold:  # so nothing can copy the env, and the methods may stay on it
            self._try_to_hold(state, stock)
            vars(inner).update(methods)
            return
        single = self._single(stock) if stock.alone is Alone.KERNEL else None
        if single is None and not methods:  # the env's own step is the kernel
            return
        stand_in = patching.StandIn(inner, single, methods)
        if wrappers:
            wrappers[-1].env = stand_in
        elif state.target is inner:
            state.target = stand_in  # until sync_wrappers sets it anew

    def _is_holdable(self, state: EnvState) -> bool:
        return self._may_hold and not state.absent

    def _single(self, stock: Stock) -> KernelStep:
        if not isinstance(stock, InPlace):
            return KernelStep(stock)
        if stock not in self._shared_steps:
            self._shared_steps[stock] = KernelStep(stock)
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
        self._start_holding(state, stock, inner, time_limit)

    def _release(self, state: EnvState) -> None:
        """It may run again, and after any part of itself or of ``_take_back``."""
        self._give_state_back(state)
        if state.id in self._undo:
            self._undo[state.id]()
            del self._undo[state.id]
        self._released.add(state.id)
        if self._mark[0] % PHASES == Phase.APPLY:  # the loop's own releases are rare
            self._back_off()

    def _back_off(self) -> None:
        """Decides when released envs are taken back. It counts once for each step."""
        if self._next_try > self._steps:
            return
        if self._has_waited:  # a wait may end just before a call, so the next interval decides
            self._has_waited, self._next_try = False, self._steps + 1
            return
        is_brief = self._steps - self._next_try + 1 < self._brief
        self._wait = min(2 * self._wait + 1, _LONGEST_WAIT) if is_brief else 0
        self._has_waited, self._next_try = self._wait > 1, self._steps + max(self._wait, 1)
