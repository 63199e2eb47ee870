"""Checkpoints of compiled envs. They describe real envs, so they load anywhere.

No journal is needed: a kernel's whole state is plain data, so it can be saved in mid-episode.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from envloom._backends.compiled.reference_envs import ReferenceEnvs, close_states
from envloom._backends.compiled.untouched import Parsed, Untouched
from envloom._backends.snapshots import CheckRestore
from envloom._kernels.bindings import Binding
from envloom._kernels.kernel import Unsupported, row_shape
from envloom._runner import restore_points
from envloom._runner.env_state import EnvState
from envloom._runner.plan import BatchSpec, Plan
from envloom._runner.recovery import Restore
from envloom._runner.replay import Inexact, Replayer
from envloom._runner.saving import StageLoad
from envloom._runner.watchdog import Phase, new_mark
from envloom._state.global_generators import GlobalGenerators
from envloom._state.history import History, Refusal, RestorePoint


def snapshot(state: EnvState, level: int, spec: BatchSpec) -> History:
    """The history of a real env, from a restore point at this very moment."""
    point = restore_points.right_now(state, level)
    state.sync_wrappers()
    return history_at(point, spec)


def history_at(point: RestorePoint, spec: BatchSpec) -> History:
    """A history with no steps to replay after its restore point."""
    no_actions = np.zeros((0, *row_shape(spec.action_space)), spec.action_space.dtype)
    return History(point, [no_actions], [], 0)


class Loader:
    """Loads a checkpoint into new instances, so that a load that is refused changes nothing.

    Attributes:
        staged: Those instances, each with its level, until the load is committed or discarded.
        parsed: By env id, the states that needed no instance.
        unsupported: The id of the first one whose state the kernel does not support, and why.
    """

    def __init__(
        self,
        binding: Binding,
        envs: ReferenceEnvs,
        untouched: Untouched | None,
        plan: Plan,
        spec: BatchSpec,
    ) -> None:
        self._untouched = untouched
        self._binding, self._envs, self._plan, self._spec = binding, envs, plan, spec
        self.staged: list[tuple[EnvState, int]] = []
        self.parsed: dict[int, Parsed] = {}
        self.unsupported: tuple[int, Unsupported] | None = None

    def stage(self, loads: Sequence[StageLoad]) -> list[Refusal | None]:
        """Brings a new instance of each env to the end of its history."""
        self.discard()
        replayer = self._new_replayer()
        refusals: list[Refusal | None] = [None] * len(loads)
        with GlobalGenerators():
            for env_id, load in enumerate(loads):
                if self._untouched and (parsed := self._untouched.parse(load.history)):
                    self.parsed[env_id] = parsed
                else:
                    refusals[env_id] = self._stage(replayer, env_id, load)
            if self.unsupported:  # the batch will go on serially, so it needs every real env
                for env_id in self.parsed:
                    refusals[env_id] = self._stage(replayer, env_id, loads[env_id])
                self.parsed = {}
                self.staged.sort(key=lambda pair: pair[0].id)
        return refusals

    def stage_some(
        self, ids: Sequence[int], loads: Sequence[CheckRestore | Restore]
    ) -> list[Refusal | None]:
        """As ``stage``, for the snapshots of some envs. Each gets a new instance."""
        self.discard()
        replayer = self._new_replayer()
        with GlobalGenerators():
            return [self._stage(replayer, *pair) for pair in zip(ids, loads, strict=True)]

    def discard(self) -> None:
        staged, self.staged, self.unsupported = self.staged, [], None
        self.parsed = {}
        close_states(state for state, _ in staged)

    def _new_replayer(self) -> Replayer:
        form = self._spec.table_format(self._plan.num_envs)
        return Replayer(self._plan, form, new_mark(0, Phase.LOAD))

    def _stage(
        self, replayer: Replayer, env_id: int, load: StageLoad | CheckRestore | Restore
    ) -> Refusal | None:
        state = self._envs.build(env_id)
        try:
            replayer.replay(state, load.history, load.last_row)
        except Inexact as error:
            close_states([state])
            return Refusal(str(error))
        state.sync_wrappers()
        self.staged.append((state, replayer.level(env_id)))
        try:
            self._binding.read(state.env)
        except Unsupported as why:
            self.unsupported = self.unsupported or (env_id, why)
        return None
