"""The operations behind a checkpoint: verifying a save, and loading in two phases."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

from envloom._runner import restore_points
from envloom._runner.env_state import EnvState
from envloom._runner.operations import Operation
from envloom._runner.replay import Inexact, drew_from
from envloom._runner.runner import Runner
from envloom._runner.trial import MissingConstants, ReplayOperation, TryLoad, TrySave, handles_of
from envloom._state.compare import Description
from envloom._state.handles import Handles
from envloom._state.history import History, LastRow
from envloom._util.frozen import Frozen, freeze_result, thaw


@dataclass
class Verify(ReplayOperation[History]):
    """Gives a history that has been shown to make a second instance just like the live env.

    Attributes:
        history: The journal's. It is ``None`` for the compiled back end, which keeps no journal.
    """

    history: History | None
    last_row: LastRow | None

    def attempt(self, runner: Runner, state: EnvState) -> History:
        history, tracking = self.history, state.tracking
        assert history is not None
        if generators := runner.drawn_from():
            raise drew_from("it, or another env of its worker,", generators)
        handles = handles_of(runner, state, history)
        if handles.shared is not None:
            raise Inexact(handles.shared)
        live = restore_points.describe(state)
        with contextlib.suppress(Exception):  # a sketch is only a guess
            sketch = tracking.sketch
            short = sketch and sketch.shortened(history, tracking.position, live.attributes)
            if short is not None:
                return self._tried(runner, state, short, live, handles)
        return self._tried(runner, state, history, live, handles)

    def _tried(
        self, runner: Runner, state: EnvState, history: History, live: Description, handles: Handles
    ) -> History:
        history = history.without(handles.among(history.point.attributes))
        saved, constants = history.point.attributes, state.tracking.baseline.digests
        while True:
            live = live._replace(attributes=live.attributes.without(handles.among(live.attributes)))
            for path in live.attributes.values.keys() & saved.constants.keys():
                if path not in constants:
                    saved.values[path] = live.attributes.values[path]
            result = TrySave(history, self.last_row, live).send(runner, state)
            if not isinstance(result, MissingConstants):
                return result
            for path in result.paths:
                constants.pop(path, None)
            live = restore_points.describe(state)


@dataclass
class StageLoad(ReplayOperation[None]):
    """Tries a load on a second instance. The live env stays as it is until ``CommitLoad``."""

    runs_if_absent = True
    history: History
    last_row: LastRow | None

    def attempt(self, runner: Runner, state: EnvState) -> None:
        history = self.history.without(handles_of(runner, state, self.history).found)
        TryLoad(history, self.last_row).send(runner, state)
        runner.staged[state.id] = history, self.last_row


class CommitLoad(ReplayOperation[None]):
    """Replaces the env by a new instance with the history that was staged."""

    runs_if_absent = True

    def prepare(self, runner: Runner) -> None:
        # All the old envs close first, since their close() may end what new ones use, like pygame.
        for env_id in runner.staged:
            runner.drop(env_id)

    def attempt(self, runner: Runner, state: EnvState) -> None:
        if state.id in runner.staged:  # if not, its worker was lost, and it is restored when used
            runner.bring_back(state.id, *runner.staged.pop(state.id))


class DiscardLoad(Operation[None]):
    runs_if_absent = True

    def run(self, runner: Runner, state: EnvState) -> None:
        runner.staged.pop(state.id, None)


@dataclass
class Repickle(Operation[Frozen]):
    """Pickles a loaded value again beside the env, where the classes of its objects are known."""

    runs_if_absent = True
    value: Frozen

    def run(self, runner: Runner, state: EnvState) -> Frozen:
        return freeze_result(thaw(self.value), "a saved value")
