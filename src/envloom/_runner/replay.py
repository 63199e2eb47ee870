"""Replays a history on a new instance of an env, and checks that it ends up in the same place."""

from __future__ import annotations

import contextlib
import dataclasses
import mmap
from collections.abc import Container, Iterator
from typing import Any, Literal

import numpy as np

from envloom._data.infos import ObjectCells
from envloom._data.table import Format, Table
from envloom._envs.layers import layers
from envloom._runner import restore_points
from envloom._runner.env_state import EnvState
from envloom._runner.loop import StepLoop
from envloom._runner.operations import EnvOperation
from envloom._runner.plan import Plan
from envloom._runner.watchdog import Phase, enter
from envloom._state import global_generators
from envloom._state.compare import changed_constants
from envloom._state.fingerprint import alike
from envloom._state.global_generators import GlobalGenerators
from envloom._state.history import Change, Event, History, LastRow, Patch, Reset
from envloom._state.restore import restore
from envloom._state.walk import Path, spelled
from envloom._util.errors import EnvError, summary

# These envs keep their Box2D world through a reset, and its solver remembers earlier episodes. A
# replay of one may match every row so far and still diverge later, so no check could catch it.
_KEEP_THEIR_WORLD = ("BipedalWalker", "BipedalWalkerHardcore", "CarRacing")


class Inexact(Exception):
    """The env cannot be brought back exactly. The message follows "env 3 cannot be saved: "."""


class Diverged(Inexact):
    """The replay did not go as the env's own steps had gone."""


class Replayer:
    """Replays through a ``StepLoop`` of its own, so that episodes end just as in a live batch."""

    def __init__(self, plan: Plan, form: Format, mark: memoryview) -> None:
        self._plan = dataclasses.replace(plan, restart=False, record=None)
        self._table = Table(form, mmap.mmap(-1, form.size))  # only the rows in use take memory
        self._mark = mark

    def level(self, env_id: int) -> int:
        """The level at which the env's last replay ended."""
        return int(self._table.level[env_id])

    def replay(
        self,
        state: EnvState,
        history: History,
        last_row: LastRow | None,
        shared: Container[int] | None = None,
    ) -> None:
        """Replays on an env that has just been built. Raises ``Inexact``.

        Args:
            last_row: The row at which the replay must arrive.
            shared: Given for a restart: the ids of the objects that the lost instance held. A
                restart has no live env to compare with, so it is checked against the digests in
                the restore point.
        """
        point, stack = history.point, layers(state.env)
        names = [type(layer).__name__ for layer in stack]
        if names != point.layers:
            raise Inexact(f"its layers were {point.layers}, and are now {names}")
        if point.own[-1] is None and (name := _keeps_its_world(type(stack[-1]))):
            raise Inexact(
                f"{name} carries its Box2D world from one episode to the next, and no "
                f"replay rebuilds that. {advice(names[-1])}"
            )
        try:
            self.busy(state)
            restore_points.go_to(state, point, shared or ())
            if shared is not None:
                for path in changed_constants(point.attributes, stack):
                    raise not_rebuilt(stack, path)
            digests = {} if shared is None else point.digests
            if point.kind == "snapshot":
                _require_digests(state, digests, point.drawn)
                digests = {}
            with untouched_globals(state):
                last_move, cells = self._play(state, history, digests)
        except Inexact:
            raise
        except EnvError as error:
            raise Diverged(f"in a replay it {error.cause}") from error
        except Exception as error:
            raise Diverged(f"a new instance did not take its state ({summary(error)})") from error
        if last_row is not None and last_move is not None:
            row = LastRow.of(self._table.read(np.array([state.id]), [cells] if cells else []), 0)
            for name in LastRow._fields if last_move == "step" else ("obs", "level"):
                if not alike(getattr(row, name), getattr(last_row, name)):
                    raise Diverged(f"a replay of its episode gives another {name}")

    def busy(self, state: EnvState, phase: Phase = Phase.LOAD) -> None:
        """Shows progress. Work that is no call into the env may take as long as loading may."""
        enter(self._mark, state.id, phase)
        self._mark[1] += 1

    def _play(
        self, state: EnvState, history: History, digests: dict[Path, bytes]
    ) -> tuple[Literal["reset", "step"] | None, ObjectCells | None]:
        """Returns the kind of the last move and its object cells. Its row is in the table."""
        point = history.point
        loop = StepLoop(range(state.id, state.id + 1), self._plan, self._table, self._mark)
        loop.adopt(state, point.level)
        opening = [Event(0, Reset(None, point.options))] if point.kind == "opening" else []
        last_move: Literal["reset", "step"] | None = None
        done, cells = 0, None
        for after, change in (*opening, *history.events, Event(history.steps, Change())):
            if after > done:
                last_move, cells = "step", loop.replay([c[done:after] for c in history.actions])
            done = after
            self.busy(state)
            state.sync_wrappers()
            match change:
                case Reset(seed, options):
                    last_move, cells = "reset", loop.reset(None, [seed], [options])
                    self.busy(state)
                    _require_digests(state, digests, point.drawn)
                    digests = {}  # they hold only just after the first reset
                case Patch(attributes):
                    restore(layers(state.env), attributes, state.tracking.baseline)
                case EnvOperation():
                    change.apply(state)
        return last_move, cells


@contextlib.contextmanager
def untouched_globals(state: EnvState) -> Iterator[None]:
    """Raises ``Inexact`` if the block draws from a global generator."""
    before = GlobalGenerators()
    yield
    if moved := before.moved():
        raise drew_from(f"{type(layers(state.env)[-1]).__name__} or a wrapper", moved)


def drew_from(who: str, generators: list[str]) -> Inexact:
    return Inexact(
        f"{who} draws from a global generator ({', '.join(generators)}), which all the envs of a "
        f"process share: {global_generators.ADVICE}"
    )


def not_rebuilt(stack: list[Any], path: Path) -> Inexact:
    name = type(stack[path[0]]).__name__
    return Inexact(
        f"a replay does not rebuild {spelled(stack, path)}. {advice(name)} If that attribute has "
        "no bearing on the future, list it in instance_attributes on the class that has it."
    )


def advice(name: str) -> str:
    return f"Give {name} the methods get_state() -> bytes and set_state(bytes), for all its state."


def _keeps_its_world(kind: type) -> str | None:
    if kind.__module__ == "gym.envs.box2d.lunar_lander":
        return "old Gym's LunarLander"
    return next((x.__name__ for x in kind.__mro__ if x.__name__ in _KEEP_THEIR_WORLD), None)


def _require_digests(state: EnvState, digests: dict[Path, bytes], rendered: bool) -> None:
    for path in restore_points.unlike(state, digests, rendered):
        raise not_rebuilt(layers(state.env), path)
