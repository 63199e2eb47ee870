"""Owns some of a batch's envs: builds them, runs operations on them, replaces and closes them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Container, Sequence
from typing import Protocol, TypeAlias, TypeVar

from envloom._data.layout import Array
from envloom._data.table import Table
from envloom._envs.recipe import Recipe
from envloom._runner.building import build_envs, close_envs
from envloom._runner.env_state import AbsentEnv, EnvState
from envloom._runner.loop import StepLoop
from envloom._runner.operations import LOST, Lost, Operation
from envloom._runner.plan import BatchSpec, Plan
from envloom._runner.replay import Inexact, Replayer
from envloom._runner.watchdog import Phase, enter
from envloom._state.global_generators import GlobalGenerators
from envloom._state.handles import Handles
from envloom._state.history import History, LastRow, Refusal
from envloom._util.errors import EnvError, UsageError

_T = TypeVar("_T")


class Trials(Protocol):
    """A runner for the same envs in a throw-away process: see ``process.trial_process``."""

    def apply(self, env_id: int, operation: Operation[_T]) -> _T | Refusal: ...

    def close(self) -> None: ...


OpenTrials: TypeAlias = Callable[[BatchSpec, Callable[[], None]], Trials]


class Runner:
    """Each worker has one, and so does the serial back end.

    Args:
        recipes: One for each of ``ids``.
        mark: Where it shows which env call is under way. See ``watchdog``.
        open_trials: Gives a process for trials. Its second argument is to be called while waiting
            for that process, so that this one is not taken to be stuck.
        before_each: Called before each constructor.

    Attributes:
        loop: Steps and resets the envs. It exists once ``attach`` has been called.
        drawn_from: Names the global generators that the envs are known to draw from as they play.
        staged: The loads that have passed their trial and await ``CommitLoad``, by env id.
        handles: The attributes that must not be copied, by the classes of an env's layers.
    """

    loop: StepLoop
    table: Table
    _spec: BatchSpec

    def __init__(
        self,
        ids: range,
        recipes: Sequence[Recipe],
        plan: Plan,
        mark: memoryview,
        open_trials: OpenTrials,
        before_each: Callable[[], None] | None = None,
    ) -> None:
        self.ids, self.plan, self.mark = ids, plan, mark
        self._recipes, self._open_trials, self._before_each = recipes, open_trials, before_each
        self._states: list[EnvState] = []
        self.drawn_from: Callable[[], list[str]] = list
        self.staged: dict[int, tuple[History, LastRow | None]] = {}
        self.handles: dict[tuple[str, ...], Handles] = {}

    @property
    def recipes(self) -> Sequence[Recipe]:
        return self._recipes

    def build(self) -> BatchSpec:
        """A replacement worker skips this, so its envs are absent until they are restored."""
        arguments = (self.ids, self._recipes, self.plan, self.mark, self._before_each)
        return build_envs(self._states, *arguments)

    def attach(self, spec: BatchSpec, table: Table) -> None:
        """Takes the table, which can be made only once every runner has reported its spaces."""
        self._spec, self.table = spec, table
        self.loop = self._new_loop(spec, table)
        for state in self._states or [EnvState(i, AbsentEnv(), self.plan) for i in self.ids]:
            self.loop.adopt(state, -1)
        self._states = self.loop.states

    def apply(self, ids: Array | None, operations: Sequence[Operation[_T]]) -> list[_T | Lost]:
        """Runs one operation on each of these envs."""
        self._show_progress()
        results: list[_T | Lost] = []
        try:
            if operations:
                operations[0].prepare(self)
            for state, operation in zip(list(self.loop.select(ids)), operations, strict=True):
                enter(self.mark, state.id, Phase.APPLY)
                can_run = operation.runs_if_absent or not state.absent
                results.append(operation.run(self, state) if can_run else LOST)
        except Exception:  # after a SystemExit, the mark must still show which env raised it
            self.loop.mark_idle()
            raise
        finally:
            vars(self).pop("replayer", None)
            if (trials := vars(self).pop("trials", None)) is not None:
                trials.close()
        self.loop.mark_idle()
        return results

    @functools.cached_property
    def replayer(self) -> Replayer:
        """It lasts until the end of the ``apply`` under way."""
        return Replayer(self.plan, self.table.form, self.mark)

    @functools.cached_property
    def trials(self) -> Trials:
        """It lasts until the end of the ``apply`` under way."""
        return self._open_trials(self._spec, self._show_progress)

    def new_instance(self, env_id: int, build_seed: int | None = None) -> EnvState:
        """Builds an env again, but does not put it in the loop. Raises ``EnvError``."""
        built: list[EnvState] = []
        ids, recipes = range(env_id, env_id + 1), [self._recipes[env_id - self.ids.start]]
        plan = self.plan
        if build_seed is not None:
            plan = dataclasses.replace(plan, build_seeds={env_id: build_seed})
        try:
            spec = build_envs(built, ids, recipes, plan, self.mark, self._before_each)
            self._spec.joined(env_id, spec.observation_space, spec.action_space)
        except UsageError as error:
            close_envs(built, self.mark)
            raise EnvError(env_id, f"is not like the first: {error}") from None
        return built[0]

    def instance_for(self, env_id: int, history: History) -> EnvState:
        """A new instance on which to replay this history. Raises ``Inexact``."""
        try:
            return self.new_instance(env_id, history.point.build_seed)
        except EnvError as error:
            raise Inexact(f"a second instance {error.cause}") from error

    def bring_back(
        self,
        env_id: int,
        history: History,
        last_row: LastRow | None,
        shared: Container[int] | None = None,
    ) -> None:
        """Replays a history on a new instance, which then takes the env's place in the loop."""
        with GlobalGenerators():
            state = self.instance_for(env_id, history)
            try:
                self.replayer.replay(state, history, last_row, shared)
            except BaseException:
                close_envs([state], self.mark)
                raise
        self.loop.adopt(state, self.replayer.level(env_id))

    def drop(self, env_id: int) -> None:
        """Closes an env, which is absent from then on."""
        state = self._states[env_id - self.ids.start]
        self.loop.adopt(EnvState(env_id, AbsentEnv(), self.plan), -1)
        close_envs([state], self.mark)

    def close(self) -> None:
        states, self._states, self.staged = self._states, [], {}
        try:
            close_envs(states, self.mark)
        finally:
            enter(self.mark, self.ids.start, Phase.EXIT)

    def _new_loop(self, spec: BatchSpec, table: Table) -> StepLoop:
        return StepLoop(self.ids, self.plan, table, self.mark)

    def _show_progress(self) -> None:
        self.mark[1] += 1
