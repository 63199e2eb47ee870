"""The Ray back end: workers on the nodes of a cluster, whose rows are copied to the caller."""

from __future__ import annotations

import dataclasses
import logging
import socket
from collections.abc import Sequence

from envloom._backends.process.payload import Payloads
from envloom._backends.ray import resources
from envloom._backends.ray.actors import Actors, NoActor, RayWorker
from envloom._backends.ray.cluster import ClusterLease
from envloom._backends.ray.messages import RowCopier, TableLayout
from envloom._backends.ray.options import RayOptions
from envloom._backends.ray.pool import RayPool
from envloom._backends.sharded import ShardedBackend
from envloom._data.table import Format, Table
from envloom._envs.recipe import Recipe
from envloom._envs.references import References
from envloom._runner.plan import Plan
from envloom._util.errors import UsageError

_log = logging.getLogger("envloom")


class RayBackend(ShardedBackend[RayWorker]):
    """Keeps a table of its own. Each node has another, for the worker there."""

    name = "ray"
    _pool: RayPool

    def __init__(
        self, recipes: Sequence[Recipe], plan: Plan, seeds: list[int | None], options: RayOptions
    ) -> None:
        self._options, self._lease = options, ClusterLease()
        try:
            actor = resources.actor_options(options, self._lease.local)
            super().__init__(
                recipes, plan, seeds, resources.worker_count(options, actor, plan.num_envs)
            )
        except BaseException as error:
            self._lease.release()
            if isinstance(error, NoActor):
                raise UsageError(str(error)) from None
            raise

    def _open_pool(self, recipes: Sequence[Recipe], references: References) -> RayPool:
        self._payload, self._start_method = Payloads(recipes, references, local=False), "fresh"
        for ids in self._shards:  # what cannot be pickled is refused before any actor starts
            self._payload(ids)
        return RayPool(Actors(self._shards, self._plan.timeout, self._options, self._lease))

    def _make_table(self, form: Format) -> Table:
        memory = bytearray(form.size)
        self._pool.copier = RowCopier(TableLayout.of(form), memory)
        return Table(form, memory)

    def _post_build(
        self, worker: RayWorker, seeds: list[int | None] | None, entropy: Sequence[int] = ()
    ) -> None:
        if self._pool.copier is None:  # the first build: the envs must fit the nodes' memory
            nodes = {other.host: other.memory for other in self._pool.workers}
            self._plan = dataclasses.replace(self._plan, memory=sum(nodes.values()))
        record = self._plan.record
        if record is not None and worker.host != socket.gethostname():
            for env_id in filter(worker.ids.__contains__, record.env_ids):
                _log.warning("env %d is recorded on %s, in %s", env_id, worker.host, record.folder)
        super()._post_build(worker, seeds, entropy)
