"""The serial back end: one runner, in the caller's process. It is the simplest to copy from."""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from envloom._backends.protocol import Loss
from envloom._data.infos import ObjectCells
from envloom._data.layout import Array
from envloom._data.rows import Rows
from envloom._data.table import Table
from envloom._envs.recipe import Recipe, recipes_of
from envloom._kernels.runner import KernelRunner
from envloom._runner.building import initialise
from envloom._runner.operations import Lost, Operation
from envloom._runner.plan import BatchSpec, Plan
from envloom._runner.runner import Runner, Trials
from envloom._runner.watchdog import Watchdog, new_mark
from envloom._util import machine
from envloom._util.frozen import Frozen
from envloom._util.interrupts import Waiting

_T = TypeVar("_T")


class SerialBackend:
    """Pass ``interruptible=False`` only for envs that cannot get stuck."""

    name = "serial"
    has_runners = True

    def __init__(self, recipes: Sequence[Recipe], plan: Plan, interruptible: bool = True) -> None:
        self.interruptible = interruptible
        ids, mark = range(plan.num_envs), new_mark()
        open_trials = functools.partial(_open_trials, recipes, plan)
        self._runner = runner = KernelRunner(ids, recipes_of(recipes, ids), plan, mark, open_trials)
        self._finalizer = weakref.finalize(self, _shut_down, runner, Watchdog([mark]), os.getpid())
        try:
            initialise(recipes[0], 0)
            self.spec = runner.build()
            self.table = Table(self.spec.table_format(plan.num_envs))
            runner.attach(self.spec, self.table)
        except BaseException:
            self.close()
            raise
        self.loop = runner.loop
        self._sent: list[Array] = []

    @property
    def worker_pids(self) -> list[int]:
        return []

    def reset(
        self, ids: Array | None, seeds: Sequence[int | None], options: Sequence[Frozen]
    ) -> Rows:
        return self._read(ids, self.loop.reset(ids, seeds, options))

    def step(self, ids: Array | None, actions: Sequence[Array]) -> Rows:
        self.table.write_actions(ids, actions)
        cells = self.loop.step(ids)
        return self.table.read(ids, [cells] if cells else [])

    def send(self, ids: Array | None, actions: Sequence[Array]) -> None:
        # The envs step in recv, so that a fault comes from the same call on every back end.
        self.table.write_actions(ids, actions)
        self._sent.append(self.table.form.env_id if ids is None else ids)

    def recv(self, min_envs: int) -> Rows:
        ids, self._sent = np.sort(np.concatenate(self._sent)), []
        return self._read(ids, self.loop.step(ids))

    def apply(self, ids: Array | None, operations: Sequence[Operation[_T]]) -> list[_T | Lost]:
        try:
            return self._runner.apply(ids, operations)
        except Waiting as waiting:  # for a trial's process, which has been ended
            waiting.rest = None
            raise

    def losses(self) -> list[Loss]:
        return []

    def recover(self) -> list[int]:
        self._sent = []
        self.loop.recover()
        return []

    def close(self) -> None:
        self._finalizer()

    def _read(self, ids: Array | None, cells: ObjectCells | None) -> Rows:
        return self.table.read(ids, [cells] if cells else [])


def _open_trials(
    recipes: Sequence[Recipe], plan: Plan, spec: BatchSpec, tick: Callable[[], None]
) -> Trials:
    from envloom._backends.process.commands import BuildOrder
    from envloom._backends.process.trial_process import TrialProcess

    if machine.WINDOWS:
        from envloom._backends.process.trial_interpreter import starters
    else:
        from envloom._backends.process.trial_worker import starters

    order = BuildOrder(range(plan.num_envs), plan)
    return TrialProcess(starters(recipes, order), order, spec, tick)


def _shut_down(runner: Runner, watchdog: Watchdog, owner: int) -> None:
    if os.getpid() != owner:  # a forked child must not close its parent's files and simulators
        return
    try:
        runner.close()
    finally:
        watchdog.stop()
