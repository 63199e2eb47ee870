"""Owns the envs of a shard: builds them, runs operations on them, replaces and closes them."""

from __future__ import annotations

import time
from collections.abc import Callable, Container, Sequence
from typing import Any

from envloom._backends import anchors
from envloom._backends.building import build_envs, close_envs, fault
from envloom._backends.protocol import LOST, Plan, Renewal, Survey
from envloom._backends.replay import Inexact, Replayer
from envloom._backends.shard import Shard
from envloom._backends.slot import Absent, Slot
from envloom._backends.watch import PHASES, Phase
from envloom._errors import EnvError, UsageError, summary
from envloom._layout import Array
from envloom._recovery import attributes, open_files
from envloom._recovery.global_generators import GlobalGenerators
from envloom._recovery.history import Anchor, History, Offer, Position, Refusal, Seen
from envloom._recovery.walk import spelled
from envloom._sources.layers import layers
from envloom._sources.recipe import GymEnv, Recipe
from envloom._table import Table

# The operations of recovery, each of which is a method below. The first take an absent env too.
_FOR_ANY = frozenset({"fault", "restore", "renew", "stage", "commit", "discard"})
_FOR_PRESENT = frozenset({"present", "anchor", "offer", "verify"})
_REPLAYS = frozenset({"restore", "stage", "verify"})


class Host:
    """What every back end that runs Python envs puts beside them.

    Args:
        recipes: One for each of ``ids``.
        before_each: Called before each constructor.

    Attributes:
        shard: There once ``attach`` has been called.
    """

    shard: Shard
    _survey: Survey
    _table: Table
    _replayer: Replayer

    def __init__(
        self,
        ids: range,
        recipes: Sequence[Recipe],
        plan: Plan,
        mark: memoryview,
        before_each: Callable[[], None] | None = None,
    ) -> None:
        self.ids, self._recipes, self._plan, self._mark = ids, recipes, plan, mark
        self._before_each = before_each
        self._built: list[GymEnv] = []  # until they have slots
        self._slots: list[Slot] = []
        self._staged: dict[int, tuple[Slot, int]] = {}

    def build(self) -> Survey:
        """Without this, as after a restart, every env is absent until it is restored or renewed."""
        arguments = (self.ids, self._recipes, self._plan, self._mark, self._before_each)
        return build_envs(self._built, *arguments)

    def attach(self, survey: Survey, table: Table) -> None:
        self._survey, self._table = survey, table
        self.shard = Shard(self.ids, self._plan, table, self._mark)
        for env_id, env in zip(self.ids, self._built or [Absent()] * len(self.ids), strict=True):
            self.shard.adopt(Slot(env_id, env, self._plan), -1)
        self._slots, self._built = self.shard.slots, []

    def apply(self, ids: Array | None, operation: str, values: Sequence[Any]) -> list[Any]:
        """See ``Backend.apply``."""
        self._mark[1] += 1
        if operation in _REPLAYS:
            self._replayer = Replayer(self._plan, self._table.form, self._mark)
        results: list[Any] = []
        try:
            for slot, value in zip(list(self.shard.select(ids)), values, strict=True):
                self._mark[0] = slot.id * PHASES + Phase.APPLY
                results.append(self._apply(slot, operation, value))
        except Exception:  # not SystemExit, after which the mark must say which env did it
            self.shard.rest()
            raise
        finally:
            vars(self).pop("_replayer", None)
        self.shard.rest()
        return results

    def close(self) -> None:
        slots = [*self._slots, *(slot for slot, _ in self._staged.values())]
        built, self._built, self._slots, self._staged = self._built, [], [], {}
        closing: list[tuple[int, Any]] = list(zip(self.ids, built, strict=False))
        closing += [
            (slot.id, x) for slot in slots for x in (slot.camera, slot.env) if x is not None
        ]
        try:
            close_envs(closing, self._mark)
        finally:
            self._mark[0] = self.ids.start * PHASES + Phase.EXIT

    def _apply(self, slot: Slot, operation: str, value: Any) -> Any:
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

    def _fault(self, slot: Slot, _: None) -> EnvError | None:
        error, slot.fault = slot.fault, None
        return error

    def _present(self, slot: Slot, _: None) -> None:
        """Nothing: the result is ``LOST`` for an absent env."""

    def _anchor(self, slot: Slot, _: None) -> Anchor:
        slot.wish = slot.offer = None
        return anchors.before_reset(slot)

    def _offer(self, slot: Slot, value: tuple[Position, int]) -> Offer | None:
        """No new anchor until this process has worked for ``patience`` times what all take."""
        position, patience = value
        now = time.process_time()
        if now >= slot.asked_at + patience * slot.anchor_seconds * len(self.ids):
            slot.asked_at = now
            anchors.ask(slot, position, self._table.level.item(slot.id))
        taken, slot.offer = slot.offer, None
        return taken

    def _verify(self, slot: Slot, value: tuple[History, Seen | None]) -> History:
        slot.leave_short_cut()
        stack = layers(slot.env)
        before = attributes.capture(stack)
        with GlobalGenerators(), open_files.set_aside(stack):
            twin = self._second(slot.id)
            try:
                history = self._replayer.verify(slot, twin, *value)
            finally:
                self._close(twin)
                after = attributes.capture(stack).values
                shared = [path for path, data in before.values.items() if after.get(path) != data]
                attributes.restore(stack, before.only(shared))
        if shared:
            raise Inexact(
                f"its instances share {spelled(stack, shared[0])}, so that moving one changes "
                "another: give each its own"
            )
        return history

    def _stage(self, slot: Slot, value: tuple[History, Seen | None]) -> None:
        """Makes a second instance ready, and leaves the first as it is until ``commit``."""
        self._discard(slot, None)
        self._staged[slot.id] = self._replayed(slot.id, *value)

    def _commit(self, slot: Slot, _: None) -> None:
        if slot.id in self._staged:  # else it was lost with its worker, and is restored when used
            self._drop(slot)
            self.shard.adopt(*self._staged.pop(slot.id))

    def _discard(self, slot: Slot, _: None) -> None:
        if slot.id in self._staged:
            self._close(self._staged.pop(slot.id)[0])

    def _restore(self, slot: Slot, value: tuple[History, Seen | None]) -> None:
        held = attributes.objects(layers(slot.env))
        self._drop(slot)  # first, in case it holds a port or a licence
        self.shard.adopt(*self._replayed(slot.id, *value, held))

    def _renew(self, slot: Slot, renewal: Renewal) -> Anchor | EnvError:
        """A new instance, which knows nothing of the last but what the user had set."""
        self._drop(slot)
        try:
            fresh = self._build(slot.id)
        except EnvError as error:
            return error
        fresh.options, fresh.autoreset = renewal.options, renewal.autoreset
        self.shard.adopt(fresh, -1)
        try:
            attributes.restore(layers(fresh.env), renewal.wrappers)
            anchors.give(fresh, renewal.given)
        except Exception as error:
            return fault(self._mark, error)
        return self._anchor(fresh, None)

    def _replayed(
        self,
        env_id: int,
        history: History,
        seen: Seen | None,
        foreign: Container[int] | None = None,
    ) -> tuple[Slot, int]:
        with GlobalGenerators():
            slot = self._second(env_id)
            try:
                self._replayer.replay(slot, history, seen, foreign)
            except BaseException:
                self._close(slot)
                raise
        return slot, self._replayer.level(env_id)

    def _second(self, env_id: int) -> Slot:
        try:
            slot = self._build(env_id)
        except EnvError as error:
            raise Inexact(f"a second instance {error.cause}") from error
        if layers(slot.env)[-1] is layers(self._slots[env_id - self.ids.start].env)[-1]:
            raise Inexact("its factory gives the same object again, and not a second instance")
        return slot

    def _build(self, env_id: int) -> Slot:
        built: list[GymEnv] = []
        ids, recipes = range(env_id, env_id + 1), [self._recipes[env_id - self.ids.start]]
        try:
            survey = build_envs(built, ids, recipes, self._plan, self._mark, self._before_each)
            self._survey.require_same(env_id, survey.observation_space, survey.action_space)
        except UsageError as error:
            close_envs([(env_id, env) for env in built], self._mark)
            raise EnvError(env_id, f"is not like the first: {error}") from None
        return Slot(env_id, built[0], self._plan)

    def _drop(self, slot: Slot) -> None:
        self.shard.adopt(Slot(slot.id, Absent(), self._plan), -1)
        self._close(slot)

    def _close(self, slot: Slot) -> None:
        close_envs([(slot.id, x) for x in (slot.camera, slot.env) if x is not None], self._mark)
