"""Brings a new instance of an env to where another stood, and says if that is not exact."""

from __future__ import annotations

import contextlib
import dataclasses
import mmap
from collections.abc import Container, Iterator
from typing import Any

import numpy as np

from envloom._backends.protocol import Plan
from envloom._data.infos import ObjectCells
from envloom._data.table import Format, Table
from envloom._envs.layers import layers
from envloom._runner import restore_points
from envloom._runner.env_state import EnvState
from envloom._runner.loop import StepLoop
from envloom._runner.watchdog import PHASES, Phase
from envloom._state import global_generators
from envloom._state.compare import changed_constants
from envloom._state.fingerprint import alike
from envloom._state.global_generators import GlobalGenerators
from envloom._state.history import Event, History, LastRow
from envloom._state.restore import restore
from envloom._state.walk import Path, spelled
from envloom._util.errors import EnvError, summary

# A reset keeps their Box2D world, whose solver remembers earlier episodes. A replay may match what
# was seen, and part from it later.
_CARRIERS = ("BipedalWalker", "BipedalWalkerHardcore", "CarRacing")


class Inexact(Exception):
    """Says why, so as to follow "env 3 cannot be saved: "."""


class Diverged(Inexact):
    """The replay ran, or began to, but not as the env had."""


class Replayer:
    """Steps through a shard of its own, so that a replay follows the one rule for episodes."""

    def __init__(self, plan: Plan, form: Format, mark: memoryview) -> None:
        self._plan = dataclasses.replace(plan, restart=False, record=None)
        self._table = Table(form, mmap.mmap(-1, form.size))  # only the rows in use take memory
        self._mark = mark

    def level(self, env_id: int) -> int:
        return int(self._table.level[env_id])

    def replay(
        self,
        slot: EnvState,
        history: History,
        seen: LastRow | None,
        foreign: Container[int] | None = None,
    ) -> None:
        """``slot`` holds an env that has just been built. Raises ``Inexact``.

        Args:
            foreign: For a restart: the ids of objects that the lost instance held too. A restart
                has no first instance to compare with, so it is held to the anchor's fingerprints.
        """
        point, stack = history.point, layers(slot.env)
        names = [type(layer).__name__ for layer in stack]
        if names != point.layers:
            raise Inexact(f"its layers were {point.layers}, and are now {names}")
        carriers = [kind.__name__ for kind in type(stack[-1]).__mro__ if kind.__name__ in _CARRIERS]
        if type(stack[-1]).__module__ == "gym.envs.box2d.lunar_lander":
            carriers = ["old Gym's LunarLander"]
        if carriers and point.own[-1] is None:
            raise Inexact(
                f"{carriers[0]} carries its Box2D world from one episode to the next, and no "
                f"replay rebuilds that. {advice(names[-1])}"
            )
        try:
            self.busy(slot)
            restore_points.go_to(slot, point, foreign or ())
            if foreign is not None:
                for path in changed_constants(point.attributes, stack):
                    raise unbuilt(stack, path)
            digests = {} if foreign is None else point.digests
            if point.kind == "snapshot":
                _require(slot, digests, point.drawn)
                digests = {}
            with untouched_globals(slot):
                last, parcel = self._play(slot, history, digests)
        except Inexact:
            raise
        except EnvError as error:
            raise Diverged(f"in a replay it {error.cause}") from error
        except Exception as error:
            raise Diverged(f"a new instance did not take its state ({summary(error)})") from error
        if seen is not None and last is not None:
            shown = LastRow.of(self._table.read(np.array([slot.id]), [parcel] if parcel else []), 0)
            for name in LastRow._fields if last == "step" else ("obs", "level"):
                if not alike(getattr(shown, name), getattr(seen, name)):
                    raise Diverged(f"a replay of its episode gives another {name}")

    def _play(
        self, slot: EnvState, history: History, digests: dict[Path, bytes]
    ) -> tuple[str | None, ObjectCells | None]:
        """The last move, ``"reset"`` or ``"step"``, and its parcel. Its row is in the table."""
        table, i, point = self._table, slot.id, history.point
        shard = StepLoop(range(i, i + 1), self._plan, table, self._mark)
        shard.adopt(slot, point.level)
        opening = [Event(0, "reset", (None, point.options))] if point.kind == "opening" else []
        done, last, parcel = 0, None, None
        for after, kind, value in (*opening, *history.events, Event(history.steps, "", None)):
            if after > done:
                last, parcel = "step", shard.replay([c[done:after] for c in history.actions])
            done = after
            self.busy(slot)
            slot.leave_short_cut()
            if kind == "reset":
                last, parcel = "reset", shard.reset(None, [value[0]], [value[1]])
                self.busy(slot)
                _require(slot, digests, point.drawn)
                digests = {}
            elif kind == "patch":
                restore(layers(slot.env), value, slot.baseline)
            elif kind:
                slot.apply(kind, value)
        return last, parcel

    def busy(self, slot: EnvState, phase: Phase = Phase.LOAD) -> None:
        """Sets the mark. Work that is no env call is given as long as loading is."""
        self._mark[0] = slot.id * PHASES + phase
        self._mark[1] += 1


@contextlib.contextmanager
def untouched_globals(slot: EnvState) -> Iterator[None]:
    before = GlobalGenerators()
    yield
    if moved := before.moved():
        raise drew_from(f"{type(layers(slot.env)[-1]).__name__} or a wrapper", moved)


def drew_from(who: str, generators: list[str]) -> Inexact:
    return Inexact(
        f"{who} draws from a global generator ({', '.join(generators)}), which all the envs of a "
        f"process share: {global_generators.ADVICE}"
    )


def _require(slot: EnvState, digests: dict[Path, bytes], drawn: bool) -> None:
    for path in restore_points.unlike(slot, digests, drawn):
        raise unbuilt(layers(slot.env), path)


def unbuilt(stack: list[Any], path: Path) -> Inexact:
    name = type(stack[path[0]]).__name__
    return Inexact(
        f"a replay does not rebuild {spelled(stack, path)}. {advice(name)} If that attribute has "
        "no bearing on the future, list it in instance_attributes on the class that has it."
    )


def advice(name: str) -> str:
    return f"Give {name} the methods get_state() -> bytes and set_state(bytes), for all its state."
