"""Owns the envs of a shard: builds them, runs operations on them, replaces and closes them."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Container, Sequence
from typing import Any, Protocol

from envloom._backends.protocol import LOST, BatchSpec, Plan, Renewal
from envloom._data.layout import Array
from envloom._data.table import Table
from envloom._envs.layers import layers
from envloom._envs.recipe import Recipe
from envloom._runner import restore_points
from envloom._runner.building import build_envs, close_envs, fault
from envloom._runner.env_state import Absent, EnvState
from envloom._runner.loop import StepLoop
from envloom._runner.replay import Inexact, Replayer, drew_from
from envloom._runner.trial import Trial, Wanted
from envloom._runner.watchdog import PHASES, Phase
from envloom._state import attributes
from envloom._state.compare import Description
from envloom._state.global_generators import GlobalGenerators
from envloom._state.handles import Handles
from envloom._state.history import History, LastRow, Offer, Position, Refusal, RestorePoint
from envloom._state.restore import restore
from envloom._util.errors import EnvError, UsageError, summary
from envloom._util.frozen import Frozen, freeze_result, thaw

# The operations of recovery, each of which is a method below. The first take an absent env too.
_FOR_ANY = frozenset({"fault", "restore", "renew", "stage", "commit", "discard", "trial", "pickle"})
_FOR_PRESENT = frozenset({"present", "anchor", "offer", "verify", "query"})
_REPLAYS = frozenset({"restore", "stage", "commit", "verify", "trial"})
_TRUSTED_AFTER = 32  # calls of a method that have changed nothing


class Elsewhere(Protocol):
    """A host of the same envs in a throw-away process: see ``process.trial_process``."""

    def apply(self, env_id: int, operation: str, value: Any) -> Any: ...

    def close(self) -> None: ...


class Runner:
    """What every back end that runs Python envs puts beside them.

    Args:
        recipes: One for each of ``ids``.
        elsewhere: Gives a process for trials, from the survey and a sign of life to give meanwhile.
        before_each: Called before each constructor.

    Attributes:
        shard: There once ``attach`` has been called.
        drawn_from: Says which global generators the envs are known to draw from as they play.
    """

    shard: StepLoop
    _spec: BatchSpec
    _table: Table
    _replayer: Replayer
    _trials: Elsewhere

    def __init__(
        self,
        ids: range,
        recipes: Sequence[Recipe],
        plan: Plan,
        mark: memoryview,
        elsewhere: Callable[[BatchSpec, Callable[[], None]], Elsewhere],
        before_each: Callable[[], None] | None = None,
    ) -> None:
        self.ids, self._recipes, self._plan, self._mark = ids, recipes, plan, mark
        self._elsewhere, self._before_each = elsewhere, before_each
        self.drawn_from: Callable[[], list[str]] = list
        self._slots: list[EnvState] = []
        self._staged: dict[int, tuple[History, LastRow | None]] = {}
        self._handles: dict[tuple[str, ...], Handles] = {}  # by the classes of an env's layers

    def build(self) -> BatchSpec:
        """Without this, as after a restart, every env is absent until it is restored or renewed."""
        arguments = (self.ids, self._recipes, self._plan, self._mark, self._before_each)
        return build_envs(self._slots, *arguments)

    def attach(self, spec: BatchSpec, table: Table) -> None:
        self._spec, self._table = spec, table
        self.shard = StepLoop(self.ids, self._plan, table, self._mark)
        for slot in self._slots or [EnvState(env_id, Absent(), self._plan) for env_id in self.ids]:
            self.shard.adopt(slot, -1)
        self._slots = self.shard.slots

    def apply(self, ids: Array | None, operation: str, values: Sequence[Any]) -> list[Any]:
        """See ``Backend.apply``."""
        self._mark[1] += 1
        results: list[Any] = []
        with contextlib.ExitStack() as scope:
            if operation in _REPLAYS:
                self._replayer = Replayer(self._plan, self._table.form, self._mark)
                self._trials = self._elsewhere(self._spec, self._tick)
                scope.callback(delattr, self, "_replayer")
                scope.callback(self._trials.close)
            # All the old ones first: their close() may end what the new ones use, such as pygame.
            for env_id in self._staged if operation == "commit" else ():
                self._drop(self._slots[env_id - self.ids.start])
            try:
                for slot, value in zip(list(self.shard.select(ids)), values, strict=True):
                    self._mark[0] = slot.id * PHASES + Phase.APPLY
                    results.append(self._apply(slot, operation, value))
            except Exception:  # not SystemExit, after which the mark must say which env did it
                self.shard.rest()
                raise
        self.shard.rest()
        return results

    def close(self) -> None:
        slots, self._slots, self._staged = self._slots, [], {}
        closing = [
            (slot.id, x) for slot in slots for x in (slot.recorder, slot.env) if x is not None
        ]
        try:
            close_envs(closing, self._mark)
        finally:
            self._mark[0] = self.ids.start * PHASES + Phase.EXIT

    def _apply(self, slot: EnvState, operation: str, value: Any) -> Any:
        try:
            if slot.absent and operation not in _FOR_ANY:
                return LOST
            if operation in _FOR_ANY or operation in _FOR_PRESENT:
                return getattr(self, f"_{operation}")(slot, value)
        except Inexact as error:
            return Refusal(str(error))
        except Exception as error:
            if operation not in _REPLAYS:
                raise
            return Refusal(f"looking into it raised {summary(error)}")
        return slot.apply(operation, value)

    def _fault(self, slot: EnvState, _: None) -> EnvError | None:
        error, slot.fault = slot.fault, None
        return error

    def _present(self, slot: EnvState, _: None) -> None:
        """Nothing: the result is ``LOST`` for an absent env."""

    def _anchor(self, slot: EnvState, _: None) -> RestorePoint:
        # What an env has carried so far can be checked only by an anchor that sees the next reset.
        slot.wish, slot.offer = Position(-slot.length, 0) if slot.begun else None, None
        slot.sketch, slot.wishes_sketch = None, False  # the journal starts over
        return restore_points.before_reset(slot)

    def _offer(self, slot: EnvState, value: tuple[Position, int]) -> Offer | None:
        """The patience is for the anchors of all this host's envs together."""
        position, patience = value
        restore_points.ask(
            slot, position, self._table.level.item(slot.id), patience * len(self.ids)
        )
        taken, slot.offer = slot.offer, None
        return taken

    def _query(self, slot: EnvState, call: tuple[str, Frozen]) -> tuple[Any, bool]:
        """A ``call``, and whether a replay needs it: not if it only worked out a result."""
        # A save finds out for itself if such a method changes the env after all. A restart cannot.
        trusted = slot.readers[call[0]] >= _TRUSTED_AFTER and not self._plan.restart
        before = None if trusted or slot.engine is not None else restore_points.describe(slot)
        wish, result = slot.wish, slot.apply("call", call)
        if result is None or not (trusted or (before and before == restore_points.describe(slot))):
            del slot.readers[call[0]]
            return result, True
        slot.wish = wish
        slot.readers[call[0]] += 1
        return result, False

    def _pickle(self, slot: EnvState, frozen: Frozen) -> Frozen:
        """A loaded value, pickled anew here, where the classes of the env's objects are known."""
        return freeze_result(thaw(frozen), "a saved value")

    def _verify(self, slot: EnvState, value: tuple[History, LastRow | None]) -> History:
        """The history with which a second instance came to be like this one."""
        if generators := self.drawn_from():
            raise drew_from("it, or another env of its worker,", generators)
        history, seen = value
        handles = self._handles_of(slot, history)
        if handles.shared is not None:
            raise Inexact(handles.shared)
        live = restore_points.describe(slot)
        with contextlib.suppress(Exception):  # a sketch is only a guess
            short = slot.sketch and slot.sketch.shortened(history, slot.position, live.attributes)
            if short is not None:
                return self._tried(slot, short, seen, live, handles)
        return self._tried(slot, history, seen, live, handles)

    def _tried(
        self,
        slot: EnvState,
        history: History,
        seen: LastRow | None,
        live: Description,
        handles: Handles,
    ) -> History:
        history = history.without(handles.among(history.point.attributes))
        saved = history.point.attributes
        while True:
            live = live._replace(attributes=live.attributes.without(handles.among(live.attributes)))
            for path in live.attributes.values.keys() & saved.constants.keys():
                if path not in slot.baseline.digests:
                    saved.values[path] = live.attributes.values[path]
            result: History | Wanted = self._try(slot, "save", history, seen, live)
            if not isinstance(result, Wanted):
                return result
            for path in result.paths:
                slot.baseline.digests.pop(path, None)
            live = restore_points.describe(slot)

    def _stage(self, slot: EnvState, value: tuple[History, LastRow | None]) -> None:
        """Tries a load on a second instance, and leaves the first as it is until ``commit``."""
        history, seen = value
        history = history.without(self._handles_of(slot, history).found)
        self._try(slot, "load", history, seen)
        self._staged[slot.id] = history, seen

    def _commit(self, slot: EnvState, _: None) -> None:
        if slot.id in self._staged:  # else it was lost with its worker, and is restored when used
            self._bring_back(slot.id, *self._staged.pop(slot.id))

    def _discard(self, slot: EnvState, _: None) -> None:
        self._staged.pop(slot.id, None)

    def _restore(self, slot: EnvState, value: tuple[History, LastRow | None]) -> None:
        history, seen = value
        held = attributes.objects(layers(slot.env))
        self._drop(slot)  # first, in case it holds a port or a licence
        handles = self._handles_of(slot, history).among(history.point.attributes)
        self._bring_back(slot.id, history.without(handles), seen, held)

    def _handles_of(self, slot: EnvState, history: History) -> Handles:
        kind = tuple(history.point.layers)
        if kind not in self._handles and not history.point.bare_engine:
            try:
                self._handles[kind] = self._try(slot, "handles", history)
            except Inexact:  # two instances at once ended their process
                self._handles[kind] = Handles()
        return self._handles.get(kind, Handles())

    def _try(self, slot: EnvState, method: str, history: History, *arguments: Any) -> Any:
        """Calls a method of ``Trial`` in the throw-away process."""
        request = method, history, *arguments
        if history.point.bare_engine:  # which has no side effects, and may take seconds to load
            return self._trial(slot, request)
        self._replayer.busy(slot)
        result = self._trials.apply(slot.id, "trial", request)
        if isinstance(result, Refusal):
            raise Inexact(result.reason)
        return result

    def _trial(self, slot: EnvState, request: tuple[Any, ...]) -> Any:
        trial = Trial(self._second, self._close, self._replayer, self._table.action_layout)
        return getattr(trial, request[0])(slot.id, *request[1:])

    def _tick(self) -> None:
        self._mark[1] += 1

    def _renew(self, slot: EnvState, renewal: Renewal) -> RestorePoint | EnvError:
        """A new instance, which knows nothing of the last but what the user had set."""
        self._drop(slot)
        try:
            with GlobalGenerators():
                fresh = self._build(slot.id)
        except EnvError as error:
            return error
        fresh.options, fresh.autoreset = renewal.options, renewal.autoreset
        self.shard.adopt(fresh, -1)
        try:
            restore(layers(fresh.env), renewal.wrappers)
            restore_points.give(fresh, renewal.given)
        except Exception as error:
            return fault(self._mark, error)
        return self._anchor(fresh, None)

    def _bring_back(
        self,
        env_id: int,
        history: History,
        seen: LastRow | None,
        foreign: Container[int] | None = None,
    ) -> None:
        with GlobalGenerators():
            slot = self._second(env_id, history.point.build_seed)
            try:
                self._replayer.replay(slot, history, seen, foreign)
            except BaseException:
                self._close(slot)
                raise
        self.shard.adopt(slot, self._replayer.level(env_id))

    def _second(self, env_id: int, build_seed: int | None) -> EnvState:
        try:
            return self._build(env_id, build_seed)
        except EnvError as error:
            raise Inexact(f"a second instance {error.cause}") from error

    def _build(self, env_id: int, build_seed: int | None = None) -> EnvState:
        built: list[EnvState] = []
        ids, recipes = range(env_id, env_id + 1), [self._recipes[env_id - self.ids.start]]
        plan = self._plan
        if build_seed is not None:
            plan = dataclasses.replace(plan, build_seeds={env_id: build_seed})
        try:
            spec = build_envs(built, ids, recipes, plan, self._mark, self._before_each)
            self._spec.joined(env_id, spec.observation_space, spec.action_space)
        except UsageError as error:
            close_envs([(env_id, slot.env) for slot in built], self._mark)
            raise EnvError(env_id, f"is not like the first: {error}") from None
        return built[0]

    def _drop(self, slot: EnvState) -> None:
        self.shard.adopt(EnvState(slot.id, Absent(), self._plan), -1)
        self._close(slot)

    def _close(self, slot: EnvState) -> None:
        close_envs([(slot.id, x) for x in (slot.recorder, slot.env) if x is not None], self._mark)
