"""The threads back end: the serial one, with helper threads for the envs that a kernel holds.

A worker steps a fixed range of envs, so each step waits for the worker with the most contacts, the
most resets or the slowest core. Here a thread that is done takes over another's envs.
"""

from __future__ import annotations

from collections.abc import Sequence

from envloom._backends.process.openmp import ParkedThreads
from envloom._backends.serial import SerialBackend
from envloom._data.layout import Array
from envloom._data.rows import Rows
from envloom._envs.recipe import Recipe
from envloom._runner.plan import Plan
from envloom._util.errors import UsageError
from envloom._util.machine import usable_cores


class ThreadsBackend(SerialBackend):
    """It takes up to ``plan.threads`` threads. Only a stock env is held, and none gets stuck."""

    name = "threads"

    def __init__(self, recipes: Sequence[Recipe], plan: Plan) -> None:
        super().__init__(recipes, plan, interruptible=False)
        reason = self.spec.settings["kernel_reason"]
        if reason is None and self._runner.stock and self._runner.stock.kernel is None:
            reason = "only a part of this env's step is compiled"
        if reason is not None:
            self.close()
            raise UsageError(f'backend="threads" needs a kernel, but {reason}: use backend="auto"')
        self._parked = ParkedThreads(spare_cores=max(0, usable_cores() - plan.threads))

    def step(self, ids: Array | None, actions: Sequence[Array]) -> Rows:
        self.table.write_actions(ids, actions)
        with self._parked:
            cells = self.loop.step(ids)
            self._parked.wake()
            return self.table.read(ids, [cells] if cells else [])

    def recv(self, min_envs: int) -> Rows:
        with self._parked:
            return super().recv(min_envs)
