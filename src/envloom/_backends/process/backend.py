"""The process back end: workers on this machine, which share the caller's table."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from envloom._backends.process import mailbox
from envloom._backends.process.handle import Worker
from envloom._backends.process.launch import launcher_for
from envloom._backends.process.openmp import Parking
from envloom._backends.process.pool import Pool
from envloom._backends.sharded import ShardedBackend
from envloom._data.layout import Array
from envloom._data.rows import Rows
from envloom._data.table import Format, Table
from envloom._envs.recipe import Recipe
from envloom._envs.references import References
from envloom._util.interrupts import resumable
from envloom._util.machine import usable_cores


class ProcessBackend(ShardedBackend[Worker]):
    name = "process"
    _pool: Pool

    def step(self, ids: Array | None, actions: Sequence[Array]) -> Rows:
        pool, table = self._pool, self.table
        if ids is not None or not self._by_mailbox or pool.forked or self._short:
            return super().step(ids, actions)
        # The whole batch is stepping, so no env is in flight and no reply is owed.
        table.write_actions(None, actions)
        pool.ask_all()
        return resumable(self._collect)

    def _collect(self) -> Rows:
        with self._parking:
            parcels = self._pool.collect_all(self._deliver)
            self._parking.wake()
            return self.table.read_all(parcels)

    def _wait(self, workers: Iterable[Worker]) -> None:
        with self._parking:
            super()._wait(workers)

    def _wait_until(self, enough: Callable[[], bool]) -> None:
        if not enough():
            with self._parking:
                super()._wait_until(enough)

    def _open(self, shards: list[range], recipes: Sequence[Recipe], references: References) -> Pool:
        threads = max(1, usable_cores() // len(shards))
        launcher = launcher_for(recipes, references, self._plan.start, threads)
        self._payload, self._start_method = launcher.payload, launcher.name
        pool = Pool(shards, self._plan.timeout, launcher, launcher.close)
        self._parking = Parking(max(0, usable_cores() - len(shards)))
        return pool

    def _share(self, form: Format) -> Table:
        table = Table(form, self._pool.share(form.size))
        self._by_mailbox = mailbox.USABLE and not table.objects_in
        return table
