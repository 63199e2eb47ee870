"""The Ray back end: workers on the nodes of a cluster, whose rows are copied to the caller."""

from __future__ import annotations

import dataclasses
import logging
import socket
from collections.abc import Sequence

from envloom._backends.process.payload import Payloads
from envloom._backends.ray import resources
from envloom._backends.ray.actors import Actors, NoActor, Remote
from envloom._backends.ray.cargo import Columns, Outline
from envloom._backends.ray.cluster import Membership
from envloom._backends.ray.options import RayOptions
from envloom._backends.ray.pool import RayPool
from envloom._backends.sharded import ShardedBackend
from envloom._data.table import Format, Table
from envloom._envs.recipe import Recipe
from envloom._envs.references import References
from envloom._runner.plan import Plan
from envloom._util.errors import UsageError

_log = logging.getLogger("envloom")


class RayBackend(ShardedBackend[Remote]):
    name = "ray"
    _pool: RayPool

    def __init__(
        self, recipes: Sequence[Recipe], plan: Plan, seeds: list[int | None], options: RayOptions
    ) -> None:
        self._options, self._hold = options, Membership()
        try:
            actor = resources.actor_options(options, self._hold.local)
            super().__init__(
                recipes, plan, seeds, resources.worker_count(options, actor, plan.num_envs)
            )
        except BaseException as error:
            self._hold.release()
            if isinstance(error, NoActor):
                raise UsageError(str(error)) from None
            raise

    def _open(
        self, shards: list[range], recipes: Sequence[Recipe], references: References
    ) -> RayPool:
        self._payload, self._start_method = Payloads(recipes, references, local=False), "fresh"
        for ids in shards:  # so that what cannot be pickled is refused before an actor starts
            self._payload(ids)
        return RayPool(Actors(shards, self._plan.timeout, self._options, self._hold))

    def _share(self, form: Format) -> Table:
        memory = bytearray(form.size)
        self._pool.columns = Columns(Outline.of(form), memory)
        return Table(form, memory)

    def _post_build(
        self, worker: Remote, seeds: list[int | None] | None, entropy: Sequence[int] = ()
    ) -> None:
        if not hasattr(self, "survey"):  # the envs must fit the nodes, and not the caller's machine
            nodes = {remote.host: remote.memory for remote in self._pool.workers}
            self._plan = dataclasses.replace(self._plan, memory=sum(nodes.values()))
        record = self._plan.record
        if record is not None and worker.host != socket.gethostname():
            for env_id in filter(worker.ids.__contains__, record.env_ids):
                _log.warning("env %d is recorded on %s, in %s", env_id, worker.host, record.folder)
        super()._post_build(worker, seeds, entropy)
