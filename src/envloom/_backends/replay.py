"""Brings a new instance of an env to where another stood, and says if that is not exact."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import mmap
from collections.abc import Container, Iterator
from typing import Any

from gymnasium.wrappers import TimeLimit

from envloom._backends import anchors
from envloom._backends.protocol import Plan
from envloom._backends.shard import Shard
from envloom._backends.slot import Slot
from envloom._backends.watch import PHASES, Phase
from envloom._errors import EnvError, summary
from envloom._frozen import thaw
from envloom._recovery import attributes, own_state
from envloom._recovery.compare import differences, mismatches
from envloom._recovery.fingerprint import alike
from envloom._recovery.global_generators import GlobalGenerators
from envloom._recovery.history import Event, History, Seen
from envloom._recovery.walk import Path, is_stateless, spelled
from envloom._sources.engine import Engine
from envloom._sources.layers import layers
from envloom._table import Format, Table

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
        self, slot: Slot, history: History, seen: Seen | None, foreign: Container[int] | None = None
    ) -> None:
        """``slot`` holds an env that has just been built. Raises ``Inexact``.

        Args:
            foreign: For a restart: the ids of objects that the lost instance held too. A restart
                has no first instance to compare with, so it is held to the anchor's fingerprints.
        """
        anchor, stack = history.anchor, layers(slot.env)
        names = [type(layer).__name__ for layer in stack]
        if names != anchor.layers:
            raise Inexact(f"its layers were {anchor.layers}, and are now {names}")
        carriers = [kind.__name__ for kind in type(stack[-1]).__mro__ if kind.__name__ in _CARRIERS]
        if type(stack[-1]).__module__ == "gym.envs.box2d.lunar_lander":
            carriers = ["old Gym's LunarLander"]
        if carriers and anchor.own[-1] is None:
            raise Inexact(
                f"{carriers[0]} carries its Box2D world from one episode to the next, and no "
                f"replay rebuilds that. {_advice(names[-1])}"
            )
        try:
            self._busy(slot)
            anchors.go_to(slot, anchor, foreign or ())
            if foreign is not None:
                _require(slot, {p: d for p, d in anchor.attributes.constants.items() if d})
            with _global_generators_untouched(names[-1]):
                last = self._play(slot, history, {} if foreign is None else anchor.digests)
        except Inexact:
            raise
        except EnvError as error:
            raise Diverged(f"in a replay it {error.cause}") from error
        except Exception as error:
            raise Diverged(f"a new instance did not take its state ({summary(error)})") from error
        if seen is not None and last is not None:
            shown = Seen.of(self._table, slot.id)
            for name in Seen._fields if last == "step" else ("obs", "level"):
                if not alike(getattr(shown, name), getattr(seen, name)):
                    raise Diverged(f"a replay of its episode gives another {name}")

    def verify(self, live: Slot, twin: Slot, history: History, seen: Seen | None) -> History:
        """``history``, with what more it takes to make every attribute of ``twin`` alike."""
        ours, theirs = layers(live.env), layers(twin.env)
        live.leave_short_cut()
        try:
            self.replay(twin, history, seen)
        except Diverged as error:
            raise Inexact(f"{error}. {_blame(ours, theirs)}") from error
        self._busy(twin)
        patch, unlike = differences(ours, theirs)
        for path in reversed(unlike):
            if not own_state.vouches(ours[path[0]], history.anchor.own[path[0]]):
                raise _unbuilt(ours, path)
        if history.anchor.kind == "snapshot" and twin.engine is None:
            _probe(twin)
        if patch is None:
            return history
        events = [*history.events, Event(history.steps, "patch", patch)]
        return dataclasses.replace(history, events=events)

    def _play(self, slot: Slot, history: History, digests: dict[Path, bytes]) -> str | None:
        """Returns the last move, ``"reset"`` or ``"step"``, whose row is then in the table."""
        table, i, anchor = self._table, slot.id, history.anchor
        shard = Shard(range(i, i + 1), self._plan, table, self._mark)
        shard.adopt(slot, anchor.level)
        opening = [Event(0, "reset", (None, anchor.options))] if anchor.kind == "opening" else []
        columns = list(zip(table.action, history.actions, strict=True))
        done, last, parcel = 0, None, None
        for after, kind, value in (*opening, *history.events, Event(history.steps, "", None)):
            for step in range(done, after):
                for column, actions in columns:
                    column[i] = actions[step]
                last, parcel = "step", shard.step(None)
            done = after
            self._busy(slot)
            slot.leave_short_cut()
            if kind == "reset":
                last, parcel = "reset", shard.reset(None, [value[0]], [value[1]])
                self._busy(slot)
                _require(slot, digests)
                digests = {}
            elif kind == "patch":
                attributes.restore(layers(slot.env), value)
            elif kind:
                slot.apply(kind, value)
        table.fill([i], parcel)
        return last

    def _busy(self, slot: Slot) -> None:
        """This work is not one env call, so ``timeout`` bounds it no more than it does loading."""
        self._mark[0] = slot.id * PHASES + Phase.LOAD


@contextlib.contextmanager
def _global_generators_untouched(name: str) -> Iterator[None]:
    before = GlobalGenerators()
    yield
    if before.have_moved():
        raise Inexact(
            f"{name} or a wrapper draws from a global generator, which no checkpoint holds: use "
            "the env's self.np_random"
        )


def _require(slot: Slot, digests: dict[Path, bytes]) -> None:
    stack = layers(slot.env)
    for path in mismatches(digests, stack):
        raise _unbuilt(stack, path)


def _unbuilt(stack: list[Any], path: Path) -> Inexact:
    advice = _advice(type(stack[path[0]]).__name__)
    return Inexact(f"a replay does not rebuild {spelled(stack, path)}. {advice}")


def _probe(twin: Slot) -> None:
    """A snapshot is not replayed, so the spent twin is moved to see what it draws from."""
    with _global_generators_untouched(type(layers(twin.env)[-1]).__name__):
        with contextlib.suppress(Exception):  # the action may be illegal, or the episode over
            twin.env.step(copy.deepcopy(twin.env.action_space).sample())
        with contextlib.suppress(Exception):
            twin.env.reset(options=thaw(twin.options))


def _blame(live: list[Any], twin: list[Any]) -> str:
    """The innermost layer that differs, since those around it then differ by its fault."""
    if isinstance(live[-1], Engine) and own_state.get(live[-1], begun=True) is None:
        return "With these settings the engine gives no state, so it needs a seed."
    patch, unlike = differences(live, twin)
    paths = [*unlike, *(patch.values if patch else ())]
    if paths:
        index = max(path[0] for path in paths)
        names = [spelled(live, path) for path in paths if path[0] == index]
        listed = ", ".join(names[:4]) + (", ..." if names[4:] else "")
        return f"It differs in {listed}. {_advice(type(live[index]).__name__)}"
    suspects = [x for x in reversed(live) if not is_stateless(x) and type(x) is not TimeLimit]
    return f"No attribute shows why. {_advice(' or '.join(type(x).__name__ for x in suspects))}"


def _advice(name: str) -> str:
    return f"Give {name} the methods get_state() -> bytes and set_state(bytes), for all its state."
