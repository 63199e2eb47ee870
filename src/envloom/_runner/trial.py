"""Trials: replaying a history on a second instance of an env, in a throw-away process.

A second instance may open files, windows or connections, and its ``close`` may end those of the
live env. In a process of its own, it can do no harm.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from gymnasium.wrappers import TimeLimit

from envloom._data.layout import OBJECT, Layout
from envloom._envs.engine import Engine
from envloom._envs.layers import layers
from envloom._runner import restore_points
from envloom._runner.building import close_envs
from envloom._runner.env_state import EnvState
from envloom._runner.operations import Operation, SetAttr
from envloom._runner.replay import (
    Diverged,
    Inexact,
    Replayer,
    advice,
    not_rebuilt,
    untouched_globals,
)
from envloom._runner.runner import Runner
from envloom._runner.watchdog import Phase
from envloom._state import global_generators, own_state, scratch_files
from envloom._state.compare import Description, changed_constants, differences, mismatches
from envloom._state.global_generators import GlobalGenerators
from envloom._state.handles import Handles, Player, find_handles
from envloom._state.history import Event, History, LastRow, Patch, Refusal
from envloom._state.restore import restore
from envloom._state.walk import Path, is_stateless, spelled
from envloom._util.errors import summary
from envloom._util.frozen import thaw

_T = TypeVar("_T")

_STEPS = 16  # that each instance plays in the search for handles
_DIVERTED = (
    "The files that it wrote went to a scratch folder, where compiled code may not "
    "find them, unless they were made by tempfile."
)
_UNSEEDED = "If its reset makes a new generator when it gets no seed, levels= seeds every episode."


class ReplayOperation(Operation[_T | Refusal]):
    """An operation that involves a replay. If that is not exact, the result says why."""

    def run(self, runner: Runner, state: EnvState) -> _T | Refusal:
        try:
            return self.attempt(runner, state)
        except Inexact as error:
            return Refusal(str(error))
        except Exception as error:
            return Refusal(f"looking into it raised {summary(error)}")

    def attempt(self, runner: Runner, state: EnvState) -> _T:
        """Raises ``Inexact``."""
        raise NotImplementedError


@dataclass
class Trial(ReplayOperation[_T]):
    """An operation for the runner in the throw-away process, whose own envs are all absent."""

    runs_if_absent = True
    history: History

    def send(self, runner: Runner, state: EnvState) -> _T:
        """Runs this in the throw-away process of the live env's runner. Raises ``Inexact``."""
        if self.history.point.bare_engine:  # it has no side effects, and may take seconds to load
            return self.attempt(runner, state)
        runner.replayer.busy(state)
        result = runner.trials.apply(state.id, self)
        if isinstance(result, Refusal):
            raise Inexact(result.reason)
        return result

    @contextlib.contextmanager
    def _instance(self, runner: Runner, env_id: int) -> Iterator[EnvState]:
        second = runner.instance_for(env_id, self.history)
        try:
            yield second
        finally:
            close_envs([second], runner.mark)


@dataclass
class TryLoad(Trial[None]):
    last_row: LastRow | None

    def attempt(self, runner: Runner, state: EnvState) -> None:
        with self._instance(runner, state.id) as second:
            runner.replayer.replay(second, self.history, self.last_row)


class MissingConstants(NamedTuple):
    """Attributes that never change, but which each constructor makes anew. They must be saved."""

    paths: list[Path]


@dataclass
class TrySave(Trial[History | MissingConstants]):
    """Gives the history, with a patch added if the replay alone does not match the live env."""

    last_row: LastRow | None
    live: Description

    def attempt(self, runner: Runner, state: EnvState) -> History | MissingConstants:
        before = GlobalGenerators()
        with self._instance(runner, state.id) as second:
            drew = before.moved()
            if paths := changed_constants(self.live.attributes, layers(second.env)):
                return MissingConstants(paths)
            try:
                return self._verified(runner.replayer, second)
            except Inexact as error:
                reasons = [str(error)]
                if drew and "isolate_random" not in str(error):
                    reasons += [
                        f"Its constructor draws from {drew[0]}: {global_generators.ADVICE}."
                    ]
                if scratch_files.were_written():
                    reasons += [_DIVERTED]
                raise Inexact(" ".join(reasons)) from error

    def _verified(self, replayer: Replayer, second: EnvState) -> History:
        history, live, baseline = self.history, self.live, second.tracking.baseline
        stack, point, wanted = layers(second.env), history.point, live.attributes
        try:
            replayer.replay(second, history, self.last_row)
        except Diverged as error:
            raise Inexact(f"{error}. {_likely_cause(live, second)}") from error
        replayer.busy(second)
        second.sync_wrappers()
        if paths := differences(stack, baseline, wanted):
            patch = wanted.only(paths)
            patch.links, patch.deleted = wanted.links, paths - wanted.kinds.keys()
            patch.homes = wanted.homes
            restore(stack, patch, baseline)
            events = [*history.events, Event(history.steps, Patch(patch))]
            history = dataclasses.replace(history, events=events)
            paths = differences(stack, baseline, wanted)
        unlike = restore_points.unlike(second, live.digests, live.drawn)
        unlike += changed_constants(wanted, stack)
        for path in sorted({*unlike, *paths}, key=lambda path: (-path[0], len(path), path)):
            if not own_state.vouches(stack[path[0]], point.own[path[0]]):
                raise not_rebuilt(stack, path)
        if second.generators is not None and second.generators.dumps() != live.generators:
            raise Inexact("a replay leaves its random generators in another state")
        if point.kind == "snapshot" and second.engine is None:
            _require_no_global_draws(second)
        return history


class FindHandles(Trial[Handles]):
    """Finds the attributes that belong to one instance, such as the number of a connection."""

    def attempt(self, runner: Runner, state: EnvState) -> Handles:
        try:
            saved = self.history.point.attributes
            return find_handles(lambda: self._player(runner, state.id), saved)
        except Exception:  # it may allow one instance at a time; if not, the replay will say why
            return Handles()

    def _player(self, runner: Runner, env_id: int) -> Player:
        point, seed = self.history.point, self.history.point.first_seed or 0
        closing = contextlib.ExitStack()  # so that the env is closed only once
        state = closing.enter_context(self._instance(runner, env_id))
        state.settings.options = point.options

        def play() -> Iterator[Any]:
            runner.replayer.busy(state, Phase.RESET)
            yield state.reset(seed)[0]
            for action in _some_actions(self.history, runner.table.action_layout):
                runner.replayer.busy(state, Phase.STEP)
                obs, reward, *_, terminated, truncated, _ = state.run(state.env.step, action)
                yield obs, reward
                if terminated or truncated:
                    yield state.reset(seed)[0]  # with no seed, some envs do not repeat themselves

        try:
            changes = (event.change for event in self.history.events)
            later = {x.name: x.value for x in changes if isinstance(x, SetAttr)}
            restore_points.set_attributes(state, point.given | later)
            next(play())
        except BaseException:
            closing.close()
            raise
        return Player(layers(state.env), play, closing.close)


def handles_of(runner: Runner, state: EnvState, history: History) -> Handles:
    """The result of ``FindHandles``, which runs once for each kind of env in a runner."""
    kind = tuple(history.point.layers)
    if kind not in runner.handles and not history.point.bare_engine:
        try:
            runner.handles[kind] = FindHandles(history).send(runner, state)
        except Inexact:  # two instances at once ended their process
            runner.handles[kind] = Handles()
    return runner.handles.get(kind, Handles())


def _some_actions(history: History, layout: Layout) -> Iterator[Any]:
    """The env's own recent actions, which are likely to be legal, and then random ones."""
    for step in range(min(history.steps, _STEPS)):
        cells = (thaw(c[step]) if c.dtype == OBJECT else c[step].copy() for c in history.actions)
        yield layout.join(list(cells))
    space = copy.deepcopy(layout.space)
    space.seed(0)
    for _ in range(history.steps, _STEPS):
        yield space.sample()


def _require_no_global_draws(second: EnvState) -> None:
    """Loading a snapshot takes no step, so the instance is moved to see what it draws from."""
    with untouched_globals(second):
        with contextlib.suppress(Exception):  # the action may be illegal, or the episode over
            second.run(second.env.step, copy.deepcopy(second.env.action_space).sample())
        with contextlib.suppress(Exception):
            second.reset(None)


def _likely_cause(live: Description, second: EnvState) -> str:
    """Names the innermost layer that differs, since it makes the layers around it differ too."""
    stack = layers(second.env)
    if isinstance(stack[-1], Engine) and own_state.get(stack[-1], begun=True) is None:
        return "With these settings the engine gives no state, so it needs a seed."
    paths = mismatches(live.digests, stack)
    paths += sorted(differences(stack, second.tracking.baseline, live.attributes))
    if paths:
        index = max(path[0] for path in paths)
        names = [spelled(stack, path) for path in paths if path[0] == index]
        listed = ", ".join(names[:4]) + (", ..." if names[4:] else "")
        why = f"It differs in {listed}. {advice(type(stack[index]).__name__)}"
        return f"{why} {_UNSEEDED}" if any(path[-1] == "np_random" for path in paths) else why
    suspects = [x for x in reversed(stack) if not is_stateless(x) and type(x) is not TimeLimit]
    return f"No attribute shows why. {advice(' or '.join(type(x).__name__ for x in suspects))}"
