"""Tries a history on a second instance. Every method here is meant for a throw-away process."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from gymnasium.wrappers import TimeLimit

from envloom._data.layout import OBJECT, Layout
from envloom._envs.engine import Engine
from envloom._envs.layers import layers
from envloom._runner import restore_points
from envloom._runner.env_state import EnvState
from envloom._runner.replay import Diverged, Inexact, Replayer, advice, unbuilt, untouched_globals
from envloom._runner.watchdog import Phase
from envloom._state import global_generators, own_state, scratch_files
from envloom._state.compare import Description, changed_constants, differences, mismatches
from envloom._state.global_generators import GlobalGenerators
from envloom._state.handles import Handles, Player, find_handles
from envloom._state.history import Event, History, LastRow
from envloom._state.restore import restore
from envloom._state.walk import Path, is_stateless, spelled
from envloom._util.frozen import thaw

_STEPS = 16  # that each of a pair of instances plays
_DIVERTED = (
    "The files that it wrote went to a scratch folder, where compiled code may not "
    "find them, unless they were made by tempfile."
)
_UNSEEDED = "If its reset makes a new generator when it gets no seed, levels= seeds every episode."


class Wanted(NamedTuple):
    """Constants that another constructor makes otherwise, so that their values must be saved."""

    paths: list[Path]


class Trial:
    """Its methods raise ``Inexact``.

    Args:
        build: Makes an instance of an env, with this seed for its constructor.
    """

    def __init__(
        self,
        build: Callable[[int, int | None], EnvState],
        close: Callable[[EnvState], None],
        replayer: Replayer,
        actions: Layout,
    ) -> None:
        self._build, self._close, self._replayer, self._actions = build, close, replayer, actions

    def handles(self, env_id: int, history: History) -> Handles:
        saved = history.point.attributes
        try:
            return find_handles(functools.partial(self._player, env_id, history), saved)
        except Exception:  # it may allow one instance at a time; else the replay will say why
            return Handles()

    def load(self, env_id: int, history: History, seen: LastRow | None) -> None:
        with self._second(env_id, history) as twin:
            self._replayer.replay(twin, history, seen)

    def save(
        self, env_id: int, history: History, seen: LastRow | None, live: Description
    ) -> History | Wanted:
        """``history``, with what more it takes to make a second instance like the live one."""
        before = GlobalGenerators()
        with self._second(env_id, history) as twin:
            drew, stack = before.moved(), layers(twin.env)
            if wanted := changed_constants(live.attributes, stack):
                return Wanted(wanted)
            try:
                return self._verified(twin, history, seen, live)
            except Inexact as error:
                reasons = [str(error)]
                if drew and "isolate_random" not in str(error):
                    reasons += [
                        f"Its constructor draws from {drew[0]}: {global_generators.ADVICE}."
                    ]
                if scratch_files.were_written():
                    reasons += [_DIVERTED]
                raise Inexact(" ".join(reasons)) from error

    def _verified(
        self, twin: EnvState, history: History, seen: LastRow | None, live: Description
    ) -> History:
        stack, point, wanted = layers(twin.env), history.point, live.attributes
        try:
            self._replayer.replay(twin, history, seen)
        except Diverged as error:
            raise Inexact(f"{error}. {_blame(live, twin)}") from error
        self._replayer.busy(twin)
        twin.leave_short_cut()
        if paths := differences(stack, twin.baseline, wanted):
            patch = wanted.only(paths)
            patch.links, patch.deleted = wanted.links, paths - wanted.kinds.keys()
            patch.homes = wanted.homes
            restore(stack, patch, twin.baseline)
            events = [*history.events, Event(history.steps, "patch", patch)]
            history = dataclasses.replace(history, events=events)
            paths = differences(stack, twin.baseline, wanted)
        unlike = restore_points.unlike(twin, live.digests, live.drawn) + changed_constants(
            wanted, stack
        )
        for path in sorted({*unlike, *paths}, key=lambda path: (-path[0], len(path), path)):
            if not own_state.vouches(stack[path[0]], point.own[path[0]]):
                raise unbuilt(stack, path)
        if twin.generators is not None and twin.generators.dumps() != live.generators:
            raise Inexact("a replay leaves its random generators in another state")
        if point.kind == "snapshot" and twin.engine is None:
            _probe(twin)
        return history

    @contextlib.contextmanager
    def _second(self, env_id: int, history: History) -> Iterator[EnvState]:
        twin = self._build(env_id, history.point.build_seed)
        try:
            yield twin
        finally:
            self._close(twin)

    def _player(self, env_id: int, history: History) -> Player:
        point = history.point
        slot, closing = self._build(env_id, point.build_seed), contextlib.ExitStack()
        closing.callback(self._close, slot)  # which runs only once
        slot.options = point.options

        def play() -> Iterator[Any]:
            self._replayer.busy(slot, Phase.RESET)
            yield slot.reset(seed)[0]
            for action in self._some_actions(history):
                self._replayer.busy(slot, Phase.STEP)
                obs, reward, terminated, truncated, _ = slot.run(slot.env.step, action)
                yield obs, reward
                if terminated or truncated:
                    yield slot.reset(None)[0]

        seed = point.first_seed or 0
        try:
            restore_points.give(
                slot, point.given | dict(x.value for x in history.events if x.kind == "set")
            )
            next(play())
        except BaseException:
            closing.close()
            raise
        return Player(layers(slot.env), play, closing.close)

    def _some_actions(self, history: History) -> Iterator[Any]:
        """The env's latest, which are more likely to be legal; then random ones."""
        for step in range(min(history.steps, _STEPS)):
            cells = (
                thaw(c[step]) if c.dtype == OBJECT else c[step].copy() for c in history.actions
            )
            yield self._actions.join(list(cells))
        space = copy.deepcopy(self._actions.space)
        space.seed(0)
        for _ in range(history.steps, _STEPS):
            yield space.sample()


def _probe(twin: EnvState) -> None:
    """A snapshot is not replayed, so the spent twin is moved to see what it draws from."""
    with untouched_globals(twin):
        with contextlib.suppress(Exception):  # the action may be illegal, or the episode over
            twin.run(twin.env.step, copy.deepcopy(twin.env.action_space).sample())
        with contextlib.suppress(Exception):
            twin.reset(None)


def _blame(live: Description, twin: EnvState) -> str:
    """The innermost layer that differs, since those around it then differ by its fault."""
    stack = layers(twin.env)
    if isinstance(stack[-1], Engine) and own_state.get(stack[-1], begun=True) is None:
        return "With these settings the engine gives no state, so it needs a seed."
    paths = mismatches(live.digests, stack)
    paths += sorted(differences(stack, twin.baseline, live.attributes))
    if paths:
        index = max(path[0] for path in paths)
        names = [spelled(stack, path) for path in paths if path[0] == index]
        listed = ", ".join(names[:4]) + (", ..." if names[4:] else "")
        why = f"It differs in {listed}. {advice(type(stack[index]).__name__)}"
        return f"{why} {_UNSEEDED}" if any(path[-1] == "np_random" for path in paths) else why
    suspects = [x for x in reversed(stack) if not is_stateless(x) and type(x) is not TimeLimit]
    return f"No attribute shows why. {advice(' or '.join(type(x).__name__ for x in suspects))}"
