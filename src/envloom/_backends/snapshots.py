"""The operations behind ``snapshot`` and ``restore``, which ``_batch/snapshots.py`` sends."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from envloom._envs.engine import Engine
from envloom._kernels import families
from envloom._kernels.copier import AttributeCopier, RecordCopier
from envloom._kernels.env import KernelEnv
from envloom._kernels.kernel import Unsupported
from envloom._kernels.resetting import Resetting
from envloom._runner import copies, restore_points
from envloom._runner.copies import Copier, Copy
from envloom._runner.env_state import EnvState
from envloom._runner.operations import Operation
from envloom._runner.runner import Runner
from envloom._runner.trial import ReplayOperation, Trial, handles_of
from envloom._runner.watchdog import Phase, enter, fault
from envloom._state import own_state
from envloom._state.attributes import Attributes
from envloom._state.history import History, LastRow, RestorePoint

_T = TypeVar("_T")


class Taken(NamedTuple):
    """A copy, and a restore point of the same moment if that took little more."""

    copy: Copy
    point: RestorePoint | None = None


class TakeCopy(Operation[Taken | None]):
    """Gives ``None`` for an env that only a replay can bring back."""

    def run(self, runner: Runner, state: EnvState) -> Taken | None:
        copier, level = _copier(runner, state), runner.table.level.item(state.id)
        if copier is None:
            return None
        point = None
        if state.engine is not None:
            point = restore_points.right_now(state, level, Attributes())
        saved = point.own[-1] if point else None
        copy = _on_real_env(runner, state, lambda: copies.take(state, copier, level, saved))
        return None if copy is None else Taken(copy, point)


class KindOfCopy(Operation[Hashable]):
    """Gives the kind of the copies that fit the env, or ``None`` if none does."""

    def run(self, runner: Runner, state: EnvState) -> Hashable:
        copier = _copier(runner, state)
        return None if copier is None else copies.kind_of(copier, state.settings.attributes)


@dataclass(slots=True)
class PutCopy(Operation[None]):
    """Puts the env in the state of a copy that fits it. With a seed, it is then reseeded."""

    copy: Copy
    seed: int | None

    def run(self, runner: Runner, state: EnvState) -> None:
        copier = _copier(runner, state)
        assert copier is not None
        try:
            _on_real_env(runner, state, lambda: copies.put(state, copier, self.copy, self.seed))
        except Exception as error:
            raise fault(runner.mark, error) from error
        runner.table.level[state.id] = runner.table.final_level[state.id] = self.copy.level


@dataclass
class CheckRestore(ReplayOperation[None]):
    """Tries on a second instance what ``recovery.Restore`` would do to the env."""

    runs_if_absent = True
    history: History
    last_row: LastRow

    def attempt(self, runner: Runner, state: EnvState) -> None:
        handles = handles_of(runner, state, self.history).among(self.history.point.attributes)
        _TryRestore(self.history.without(handles), self.last_row).send(runner, state)


@dataclass
class _TryRestore(Trial[None]):
    last_row: LastRow

    def attempt(self, runner: Runner, state: EnvState) -> None:
        with self._instance(runner, state.id) as second:
            runner.replayer.replay(second, self.history, self.last_row, shared=())


class _EngineCopier:
    def __init__(self, engine: Engine) -> None:
        self.form: Hashable = "engine", engine.version
        engine.expect_restores()

    def save(self, env: Any) -> bytes | None:
        return own_state.get(env, begun=True)

    def load(self, env: Any, saved: bytes) -> None:
        env.set_state(saved)


def may_copy(state: EnvState) -> bool:
    """Whether the user has changed nothing in an env with a kernel that its kind would not show."""
    return not state.tracking.edited and "_elapsed_steps" not in state.settings.attributes


def _on_real_env(runner: Runner, state: EnvState, work: Callable[[], _T]) -> _T:
    state.sync_wrappers()
    return work()


def _copier(runner: Runner, state: EnvState) -> Copier | None:
    """The env's copier, which is found again after each ``set_attr``."""
    tracking = state.tracking
    if state.engine is None and not may_copy(state):
        return None
    if tracking.copier is None:
        enter(runner.mark, state.id, Phase.LOAD)  # it may have to compile
        try:
            tracking.copier = _find_copier(runner, state)
        except Unsupported:
            tracking.copier = False
        enter(runner.mark, state.id, Phase.APPLY)
    return tracking.copier or None


def _find_copier(runner: Runner, state: EnvState) -> Copier:
    if state.engine is not None and state.engine is state.env:
        return _EngineCopier(state.engine)
    recipe = runner.recipes[state.id - runner.ids.start]
    if not (runner.plan.kernels and families.may_hold(recipe, num_envs=2)):
        raise Unsupported("the user's code can reach it, and so change anything in it")
    state.release_kernel()
    stock, env = families.find(state.env, folding=True), state.env.unwrapped
    if isinstance(env, KernelEnv):
        return RecordCopier(env)
    if isinstance(stock, Resetting) and env.spec is not None:
        stock.require_alike(env.spec.kwargs)
        return AttributeCopier(stock)
    if type(env).__module__.startswith("minigrid."):
        from envloom._kernels.minigrid.copier import MiniGridCopier

        return MiniGridCopier(env, walls_are_alike=stock.kernel is not None)
    if type(env).__module__.startswith("gymnasium.envs.mujoco."):
        from envloom._kernels.mujoco.copier import MujocoCopier

        return MujocoCopier(env)
    raise Unsupported(f"there is no copier for {stock.name}")
