"""The operations that keep the caller's journal short, and that bring a lost env back."""

from __future__ import annotations

from dataclasses import dataclass

from envloom._envs.layers import layers
from envloom._runner import restore_points
from envloom._runner.env_state import EnvState, Settings
from envloom._runner.operations import Call, Failure, Operation
from envloom._runner.runner import Runner
from envloom._runner.trial import ReplayOperation, handles_of
from envloom._runner.watchdog import fault
from envloom._state import attributes
from envloom._state.attributes import Attributes
from envloom._state.global_generators import GlobalGenerators
from envloom._state.history import History, LastRow, Offer, Position, RestorePoint
from envloom._state.restore import restore
from envloom._util.errors import EnvError
from envloom._util.frozen import Frozen

_TRUSTED_AFTER = 32  # calls in a row that changed nothing, after which a method is not checked


class Ping(Operation[None]):
    """Does nothing, but like most operations it gives ``LOST`` for an absent env."""

    def run(self, runner: Runner, state: EnvState) -> None:
        pass


class TakeFault(Operation[EnvError | None]):
    """Gives the reason why the env's last row was marked as a fault, and forgets it."""

    runs_if_absent = True

    def run(self, runner: Runner, state: EnvState) -> EnvError | None:
        error, state.fault = state.fault, None
        return error


class StartJournal(Operation[RestorePoint]):
    """Gives the restore point with which the env's journal starts, or starts over."""

    def run(self, runner: Runner, state: EnvState) -> RestorePoint:
        return restore_points.first(state)


@dataclass(slots=True)
class AskForPoint(Operation[Offer | None]):
    """Collects the env's newest restore point, if it has one, and asks for another.

    Attributes:
        position: Where the env's journal stands.
        patience: The runner works this many times as long as all its envs' points take to make.
    """

    position: Position
    patience: int

    def run(self, runner: Runner, state: EnvState) -> Offer | None:
        level = runner.table.level.item(state.id)
        restore_points.request(state, self.position, level, self.patience * len(runner.ids))
        offer, state.tracking.offer = state.tracking.offer, None
        return offer


@dataclass(slots=True)
class Query(Operation[tuple[Frozen | Failure, bool]]):
    """Makes a call, and also says whether it changed the env. If not, no replay needs it."""

    call: Call

    def run(self, runner: Runner, state: EnvState) -> tuple[Frozen | Failure, bool]:
        tracking, name = state.tracking, self.call.name
        # A save would notice if a trusted method changed the env after all. A restart would not.
        trusted = tracking.read_only_calls[name] >= _TRUSTED_AFTER and not runner.plan.restart
        before = None if trusted or state.engine is not None else restore_points.describe(state)
        request, result = tracking.request, self.call.apply(state)
        if result is None or not (trusted or (before and before == restore_points.describe(state))):
            del tracking.read_only_calls[name]
            return result, True
        tracking.request = request
        tracking.read_only_calls[name] += 1
        return result, False


@dataclass
class Restore(ReplayOperation[None]):
    """Replaces the env by a new instance that has replayed its history."""

    runs_if_absent = True
    history: History
    last_row: LastRow | None

    def attempt(self, runner: Runner, state: EnvState) -> None:
        shared = attributes.objects(layers(state.env))
        runner.drop(state.id)  # first, in case it holds a port or a licence
        handles = handles_of(runner, state, self.history).among(self.history.point.attributes)
        runner.bring_back(state.id, self.history.without(handles), self.last_row, shared)


@dataclass
class Renew(Operation[RestorePoint | EnvError]):
    """Replaces an env that cannot be restored by a new instance, which starts a new journal.

    Attributes:
        wrappers: Attributes of the old wrappers that are worth keeping, such as a normaliser's.
    """

    runs_if_absent = True
    settings: Settings
    wrappers: Attributes

    def run(self, runner: Runner, state: EnvState) -> RestorePoint | EnvError:
        runner.drop(state.id)
        try:
            with GlobalGenerators():
                new = runner.new_instance(state.id)
        except EnvError as error:
            return error
        new.settings = Settings(self.settings.autoreset, self.settings.options)
        runner.loop.adopt(new, -1)
        try:
            restore(layers(new.env), self.wrappers)
            restore_points.set_attributes(new, self.settings.attributes)
        except Exception as error:
            return fault(runner.mark, error)
        return restore_points.first(new)
