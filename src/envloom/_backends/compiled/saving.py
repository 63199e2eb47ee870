"""Checkpoints of compiled envs, which are those of their twins, and so load on any back end."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from envloom._backends.compiled.reference_envs import Twins, close_states
from envloom._kernels.bindings import Tie
from envloom._kernels.classic.stock import Unfit
from envloom._kernels.kernel import row_shape
from envloom._runner import restore_points
from envloom._runner.env_state import EnvState
from envloom._runner.plan import BatchSpec, Plan
from envloom._runner.replay import Inexact, Replayer
from envloom._runner.saving import StageLoad
from envloom._runner.watchdog import Phase, new_mark
from envloom._state.global_generators import GlobalGenerators
from envloom._state.history import History, Refusal
from envloom._util.errors import summary


class Saving:
    """It needs no journal: a kernel's whole state is plain data, in mid-episode too.

    Attributes:
        staged: The second instances of a load, each with its level, until they take over.
        misfit: A staged env that the kernel cannot follow, and why.
    """

    def __init__(self, tie: Tie, twins: Twins, plan: Plan, spec: BatchSpec) -> None:
        self._tie, self._twins, self._plan, self._spec = tie, twins, plan, spec
        self._no_actions = [np.zeros((0, *row_shape(spec.action_space)), spec.action_space.dtype)]
        self.staged: list[tuple[EnvState, int]] = []
        self.misfit: tuple[int, Unfit] | None = None

    def history(self, env_id: int) -> History | Refusal:
        twins = self._twins
        if env_id in twins.refusals:
            return Refusal(f"a reset with its options raises {summary(twins.refusals[env_id])}")
        state = twins.state(env_id)
        history = self.history_of(state, twins.levels.item(env_id))
        twins.take_generator(state)
        return history

    def history_of(self, state: EnvState, level: int) -> History:
        point = restore_points.right_now(state, level)
        state.sync_wrappers()
        return History(point, self._no_actions, [], 0)

    def stage(self, loads: Sequence[StageLoad]) -> list[Refusal | None]:
        """Brings a second instance of each env to the end of its history."""
        self.discard()
        form = self._spec.table_format(self._plan.num_envs)
        replayer = Replayer(self._plan, form, new_mark(0, Phase.LOAD))
        with GlobalGenerators():
            return [self._stage(replayer, env_id, load) for env_id, load in enumerate(loads)]

    def discard(self) -> None:
        staged, self.staged, self.misfit = self.staged, [], None
        close_states(state for state, _ in staged)

    def _stage(self, replayer: Replayer, env_id: int, load: StageLoad) -> Refusal | None:
        state = self._twins.new_state(env_id)
        try:
            replayer.replay(state, load.history, load.last_row)
        except Inexact as error:
            close_states([state])
            return Refusal(str(error))
        state.sync_wrappers()
        self.staged.append((state, replayer.level(env_id)))
        try:
            self._tie.read(state.env, self._tie.kernel.blank())
        except Unfit as why:
            self.misfit = self.misfit or (env_id, why)
        return None
