"""Splits each call among worker processes, wherever they run, and gathers their rows."""

from __future__ import annotations

import itertools
import pickle
import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np

from envloom import _pickling as pickling
from envloom._backends.operations import revive
from envloom._backends.process import wire
from envloom._backends.process.pool import WHOLE_STEP, command
from envloom._backends.protocol import LOST, Loss, Plan, Survey, recipes_of
from envloom._errors import UsageError, summary
from envloom._frozen import Frozen
from envloom._layout import Array
from envloom._rows import FAULT, Rows
from envloom._sources import registry
from envloom._sources.recipe import Recipe
from envloom._table import Format, Table


class Member(Protocol):
    """The caller's handle on a worker."""

    ids: range
    span: slice
    pid: int
    result: Any

    def end(self) -> object: ...


Worker = TypeVar("Worker", bound=Member)

# A worker, its envs in a call (None: all of them), and their positions in that call.
_Share: TypeAlias = tuple[Worker, list[int] | None, Sequence[int]]


class Carrier(Protocol[Worker]):
    """Takes commands to the workers and brings their replies. ``process.pool.Pool`` says how."""

    workers: list[Worker]
    on_loss: Callable[[Worker, Loss | None, list[Any]], None] | None

    def start_missing(self) -> list[Worker]: ...

    def post(self, worker: Worker, message: bytes, about: Any) -> None: ...

    def wait(
        self, workers: Iterable[Worker], deliver: Callable[[Worker, Any, bytes], None]
    ) -> None: ...

    def take_replies(
        self, deliver: Callable[[Worker, Any, bytes], None], wait: bool = True
    ) -> None: ...

    def settle(self) -> None: ...

    def require_owner(self) -> None: ...

    def close(self) -> None: ...


class About(NamedTuple):
    """What is posted with a command that writes rows. Any other command has ``None``."""

    own: list[int] | None
    later: bool = False  # the rows are for recv


_WHOLE, _WHOLE_LATER = About(None), About(None, True)


class ShardedBackend(Generic[Worker]):
    """A subclass opens the pool, and says where the caller's table lives."""

    def __init__(
        self, recipes: Sequence[Recipe], plan: Plan, seeds: list[int | None], workers: int
    ) -> None:
        self._plan, self._seeds = plan, seeds
        edges = [-(-plan.num_envs * k // workers) for k in range(workers + 1)]
        shards = list(itertools.starmap(range, itertools.pairwise(edges)))
        self._worker_of = [index for index, ids in enumerate(shards) for _ in ids]
        self._recipes = {ids: _pickled(recipes_of(recipes, ids), workers) for ids in shards}
        self._ready: list[int] = []
        self._losses: list[Loss] = []
        self._short = False  # of a worker, which is started before the next call
        self._pool = self._open(shards)
        try:
            workers_started = self._pool.start_missing()
            self._specs = registry.pack()  # while the interpreters start
            self._pickled_survey = self._build(workers_started)
            self.survey: Survey = pickling.loads(self._pickled_survey)
            self.table = self._share(self.survey.table_format(plan.num_envs))
            self._attach(workers_started)
            if plan.restart:
                # Weakly, or a batch that is dropped unclosed would wait for the collector.
                on_loss = weakref.WeakMethod(self._on_loss)
                self._pool.on_loss = lambda *news: on_loss()(*news)  # type: ignore[misc]
        except BaseException:
            self._pool.close()
            raise

    @property
    def worker_pids(self) -> list[int]:
        return [worker.pid for worker in self._pool.workers]

    def reset(
        self, ids: Array | None, seeds: Sequence[int | None], options: Sequence[Frozen]
    ) -> Rows:
        shares = self._split(ids)
        for worker, own, rows in shares:
            message = command("reset", own, [seeds[r] for r in rows], [options[r] for r in rows])
            self._pool.post(worker, message, About(own))
        self._wait(share[0] for share in shares)
        return self.table.read(ids)

    def step(self, ids: Array | None, actions: Sequence[Array]) -> Rows:
        self._wait(self._start(ids, actions, False))
        return self.table.read(ids)

    def send(self, ids: Array | None, actions: Sequence[Array]) -> None:
        self._start(ids, actions, True)

    def recv(self, min_envs: int) -> Rows:
        self._pool.require_owner()
        # Even if enough rows are ready, or a slow env would starve.
        self._pool.take_replies(self._deliver, wait=False)
        while len(self._ready) < min_envs:
            self._pool.take_replies(self._deliver)
        ids, self._ready = np.array(sorted(self._ready), np.int64), []
        return self.table.read(None if len(ids) == self._plan.num_envs else ids)

    def apply(self, operation: str, ids: Array | None, values: Sequence[Any]) -> list[Any]:
        shares = self._split(ids)
        for worker, own, rows in shares:
            message = command("apply", own, operation, [values[row] for row in rows])
            worker.result = [LOST] * len(rows)
            self._pool.post(worker, message, None)
        self._wait(share[0] for share in shares)
        results = {r: v for w, _, rows in shares for r, v in zip(rows, w.result, strict=True)}
        for worker, _, _ in shares:
            worker.result = None
        return [results[row] for row in range(len(results))]

    def losses(self) -> list[Loss]:
        losses, self._losses = self._losses, []
        return losses

    def recover(self) -> list[int]:
        self._pool.settle()
        self._ready, self._losses = [], []
        if self._plan.restart:
            self._short = True
            return []
        started = self._pool.start_missing()
        try:
            if started:
                self._build(started)
                self._attach(started)
        except BaseException:
            for worker in started:
                worker.end()
            raise
        return [env_id for worker in started for env_id in worker.ids]

    def close(self) -> None:
        self._pool.close()
        self._specs, self._recipes = ({}, {}), {}
        vars(self).pop("table", None)  # the last hold on the shared memory

    def _open(self, shards: list[range]) -> Carrier[Worker]:
        raise NotImplementedError

    def _share(self, form: Format) -> Table:
        raise NotImplementedError

    def _build(self, workers: Sequence[Worker]) -> bytes:
        """Has the workers build their envs. Returns the first one's survey, pickled."""
        for worker in workers:
            self._post_build(worker, self._seeds[worker.span])
        self._wait(workers)
        surveys: list[Survey] = [pickling.loads(worker.result) for worker in workers]
        known = getattr(self, "survey", surveys[0])
        for survey in surveys:
            known.require_same(survey.env_id, survey.observation_space, survey.action_space)
        first: bytes = workers[0].result
        return first

    def _post_build(self, worker: Worker, seeds: list[int | None] | None) -> None:
        recipes = self._recipes[worker.ids]
        message = command("build", worker.ids, recipes, self._specs, self._plan, seeds)
        self._pool.post(worker, message, None)

    def _ready_for_calls(self) -> None:
        """Replaces the workers that were lost. One that is lost again waits for the next call."""
        self._pool.require_owner()
        if self._short:
            self._short = False
            started = self._pool.start_missing()
            try:
                for worker in started:
                    self._post_build(worker, None)
                self._attach(started)
            except BaseException:
                for worker in started:
                    worker.end()
                raise

    def _attach(self, workers: Sequence[Worker]) -> None:
        for worker in workers:
            self._pool.post(worker, command("attach", self._pickled_survey), None)
        self._wait(workers)

    def _start(self, ids: Array | None, actions: Sequence[Array], later: bool) -> list[Worker]:
        """Starts a step, and returns its workers. ``later``: the rows are for ``recv``."""
        pool, table = self._pool, self.table
        self._ready_for_calls()
        table.write_actions(ids, actions)
        if ids is None and not table.objects_in:
            about = _WHOLE_LATER if later else _WHOLE
            for worker in pool.workers:
                pool.post(worker, wire.EMPTY, about)
            return pool.workers
        shares = self._split(ids)
        for worker, own, _ in shares:
            where = worker.span if own is None else own
            objects = [column[where].tolist() for column in table.objects_in]
            message = wire.EMPTY if own is None and not objects else command("step", own, objects)
            pool.post(worker, message, About(own, later))
        return [share[0] for share in shares]

    def _split(self, ids: Array | None) -> list[_Share[Worker]]:
        self._ready_for_calls()
        workers = self._pool.workers
        if ids is None:
            return [(worker, None, worker.ids) for worker in workers]
        listed = ids.tolist()
        rows_of: dict[int, list[int]] = {}
        # In id order within a worker, whose envs may share a global generator.
        for row in sorted(range(len(listed)), key=listed.__getitem__):
            rows_of.setdefault(self._worker_of[listed[row]], []).append(row)
        return [
            (
                workers[k],
                None if len(rows) == len(workers[k].ids) else [listed[r] for r in rows],
                rows,
            )
            for k, rows in rows_of.items()
        ]

    def _wait(self, workers: Iterable[Worker]) -> None:
        self._pool.wait(workers, self._deliver)

    def _deliver(self, worker: Worker, about: Any, reply: bytes) -> None:
        if reply.startswith(pickle.PROTO):
            kind, worker.result = pickle.loads(reply)
            if kind == "error":
                (error, cause), worker.result = worker.result, None
                raise error from (cause and revive(cause))
        elif about is not None:
            own, later = about
            self.table.fill(worker.span if own is None else own, reply)
            if later:
                self._ready.extend(worker.ids if own is None else own)

    def _on_loss(self, worker: Worker, loss: Loss | None, owed: list[Any]) -> None:
        self._short = True
        if loss is not None:
            self._losses.append(loss)
        for about in filter(None, owed):
            about = _WHOLE if about is WHOLE_STEP else about
            self.table.flags[worker.span if about.own is None else about.own] = FAULT
            self._deliver(worker, about, b"")


def _pickled(recipes: list[Recipe], workers: int) -> bytes:
    pickler = pickling.Pickler()
    try:
        data = pickler.dumps(recipes)
    except Exception as error:
        raise UsageError(
            f"{recipes[0].name} cannot be sent to a worker: its factory, env_kwargs and wrappers "
            f'must be picklable ({summary(error)}); backend="serial" needs no pickling'
        ) from error
    if pickler.generators and workers > 1:
        warnings.warn(
            f"{recipes[0].name} uses the script's generator {pickler.generators[0]!r}, and every "
            "worker gets a copy that draws the same numbers: use the env's self.np_random",
            RuntimeWarning,
            stacklevel=1,
        )
    return data
