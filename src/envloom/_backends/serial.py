"""The serial back end: one shard, in the caller's process."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from envloom._backends.protocol import BatchSpec, Loss, Order, Plan, Start
from envloom._data.infos import ObjectCells
from envloom._data.layout import Array
from envloom._data.rows import Rows
from envloom._data.table import Table
from envloom._envs.recipe import Recipe, recipes_of
from envloom._envs.references import References
from envloom._runner import watchdog
from envloom._runner.building import initialise
from envloom._runner.runner import Elsewhere, Runner
from envloom._util.frozen import Frozen


class SerialBackend:
    name = "serial"

    def __init__(self, recipes: Sequence[Recipe], plan: Plan) -> None:
        ids = range(plan.num_envs)
        mark = watchdog.marks(bytearray(watchdog.MARK_BYTES))
        elsewhere = functools.partial(_trial_process, recipes, plan)
        self._host = host = Runner(ids, recipes_of(recipes, ids), plan, mark, elsewhere)
        self._finalizer = weakref.finalize(self, _shut_down, host, _Watchdog(mark), os.getpid())
        try:
            initialise(recipes[0], 0)
            self.spec = host.build()
            self.table = Table(self.spec.table_format(plan.num_envs))
            host.attach(self.spec, self.table)
        except BaseException:
            self.close()
            raise
        self.shard = host.shard
        self._sent: list[Array] = []

    @property
    def worker_pids(self) -> list[int]:
        return []

    def reset(
        self, ids: Array | None, seeds: Sequence[int | None], options: Sequence[Frozen]
    ) -> Rows:
        return self._read(ids, self.shard.reset(ids, seeds, options))

    def step(self, ids: Array | None, actions: Sequence[Array]) -> Rows:
        self.table.write_actions(ids, actions)
        parcel = self.shard.step(ids)
        return self.table.read(ids, [parcel] if parcel else [])

    def send(self, ids: Array | None, actions: Sequence[Array]) -> None:
        # The envs step in recv, so that a fault comes from the same call on every back end.
        self.table.write_actions(ids, actions)
        self._sent.append(self.table.form.env_id if ids is None else ids)

    def recv(self, min_envs: int) -> Rows:
        ids, self._sent = np.sort(np.concatenate(self._sent)), []
        return self._read(ids, self.shard.step(ids))

    def apply(self, operation: str, ids: Array | None, values: Sequence[Any]) -> list[Any]:
        return self._host.apply(ids, operation, values)

    def losses(self) -> list[Loss]:
        return []

    def recover(self) -> list[int]:
        self._sent = []
        return []

    def close(self) -> None:
        self._finalizer()

    def _read(self, ids: Array | None, parcel: ObjectCells | None) -> Rows:
        return self.table.read(ids, [parcel] if parcel else [])


def _trial_process(
    recipes: Sequence[Recipe], plan: Plan, spec: BatchSpec, tick: Callable[[], None]
) -> Elsewhere:
    """These envs live in the program as it is now, so there is no template until one is needed."""
    from envloom._backends.process.launch import Launcher, launcher_for  # POSIX only
    from envloom._backends.process.trial_process import TrialProcess

    def launcher(start: Start) -> contextlib.closing[Launcher]:
        return contextlib.closing(
            launcher_for(recipes, References(recipes), start, None, for_trial=True)
        )

    # A fork is safe after all, unless the env itself uses what has spoken against it.
    starts = (
        [plan.start, "fork"] if plan.start == "auto" and sys.platform == "linux" else [plan.start]
    )
    launchers = [functools.partial(launcher, cast(Start, start)) for start in starts]
    return TrialProcess(launchers, Order(range(plan.num_envs), plan), spec, tick)


class _Watchdog(threading.Thread):
    """Warns of a stuck env. Nothing can interrupt one here, so there is no timeout."""

    def __init__(self, mark: memoryview) -> None:
        super().__init__(name="envloom-watchdog", daemon=True)
        self._watch = watchdog.CallTimer(mark, None)
        self.stopped = threading.Event()
        self.start()

    def run(self) -> None:
        while not self.stopped.wait(watchdog.WARN_AFTER / 20):
            if self._watch.look()[1] is not watchdog.Phase.IDLE:
                self._watch.overdue()


def _shut_down(host: Runner, watchdog: _Watchdog, owner: int) -> None:
    if os.getpid() != owner:  # a forked child must not close its parent's files and simulators
        return
    try:
        host.close()
    finally:
        watchdog.stopped.set()
        if watchdog is not threading.current_thread():  # the collector may run in any thread
            watchdog.join()
