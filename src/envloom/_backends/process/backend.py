"""The process back end: workers on this machine, which share the caller's table."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from envloom._backends.process import mailbox
from envloom._backends.process.handle import WorkerProcess
from envloom._backends.process.launch import launcher_for
from envloom._backends.process.openmp import ParkedThreads
from envloom._backends.process.pool import ProcessPool
from envloom._backends.sharded import ShardedBackend
from envloom._data.layout import Array
from envloom._data.rows import Rows
from envloom._data.table import Format, Table
from envloom._envs.recipe import Recipe
from envloom._envs.references import References
from envloom._util.interrupts import resumable
from envloom._util.machine import usable_cores


class ProcessBackend(ShardedBackend[WorkerProcess]):
    """Steps the whole batch by mailbox, and parks the caller's OpenMP threads in every wait."""

    name = "process"
    _pool: ProcessPool

    def step(self, ids: Array | None, actions: Sequence[Array]) -> Rows:
        pool, table = self._pool, self.table
        if ids is not None or not self._by_mailbox or pool.forked or self._lacks_worker:
            return super().step(ids, actions)
        # The whole batch is stepping, so no env is in flight and no reply is owed.
        table.write_actions(None, actions)
        pool.start_step()
        return resumable(self._finish_step)

    def _finish_step(self) -> Rows:
        with self._parked:
            objects = self._pool.finish_step(self._deliver)
            self._parked.wake()
            return self.table.read_all(objects)

    def _wait(self, workers: Iterable[WorkerProcess]) -> None:
        with self._parked:
            super()._wait(workers)

    def _wait_until(self, enough: Callable[[], bool]) -> None:
        if not enough():
            with self._parked:
                super()._wait_until(enough)

    def _open_pool(self, recipes: Sequence[Recipe], references: References) -> ProcessPool:
        cores, workers = usable_cores(), len(self._shards)
        self._parked = ParkedThreads(spare_cores=max(0, cores - workers))
        launcher = launcher_for(recipes, references, self._plan.start, max(1, cores // workers))
        self._payload, self._start_method = launcher.payload, launcher.name
        return ProcessPool(self._shards, self._plan.timeout, launcher, launcher.close)

    def _make_table(self, form: Format) -> Table:
        table = Table(form, self._pool.table_memory(form.size))
        self._by_mailbox = mailbox.USABLE and not table.objects_in
        return table
