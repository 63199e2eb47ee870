"""Splits each call among worker processes, wherever they run, and gathers their rows."""

from __future__ import annotations

import bisect
import functools
import pickle
import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np

from envloom._backends.process import wire
from envloom._backends.process.messages import Order, Report
from envloom._backends.process.payload import Payload
from envloom._backends.process.pool import WHOLE_STEP, command
from envloom._backends.protocol import Loss, shards
from envloom._data.layout import Array
from envloom._data.rows import FAULT, Rows
from envloom._data.table import Format, Table
from envloom._envs.recipe import Recipe
from envloom._envs.references import References
from envloom._runner.operations import LOST, Lost, Operation
from envloom._runner.plan import BatchSpec, Plan
from envloom._state.global_generators import GlobalGenerators
from envloom._state.walk import GENERATORS
from envloom._util import pickling
from envloom._util.frozen import Frozen
from envloom._util.interrupts import resumable


class Member(Protocol):
    """The caller's handle on a worker."""

    ids: range
    span: slice
    pid: int
    result: Any

    def end(self) -> object: ...


_T = TypeVar("_T")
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


class ShardedBackend(Generic[Worker]):
    """A subclass opens the pool, and says how its workers start and where the table lives."""

    interruptible = False
    _payload: Callable[[range], Payload | None]
    _start_method: str

    def __init__(
        self, recipes: Sequence[Recipe], plan: Plan, seeds: list[int | None], workers: int
    ) -> None:
        self._plan, self._seeds = plan, seeds
        ranges = shards(plan.num_envs, workers)
        self._ranges = tuple(ranges)
        self._ready: set[int] = set()
        self._parcels: dict[int, bytes] = {}  # of rows that have not been read, by their first env
        self._losses: list[Loss] = []
        self._short = False  # of a worker, which is started before the next call
        self._sources: dict[str, bytes] = {}
        references, generators = References(recipes), GlobalGenerators()
        _warn_of_copied_generators(recipes[0].name, references, workers)
        self._pool = self._open(ranges, recipes, references)
        try:
            workers_started = self._pool.start_missing()
            reports = self._build(workers_started, generators.entropy() if None in seeds else ())
            if None in seeds:
                generators.advance({name for report in reports for name in report.drawn_from})
            _warn_of_differences(reports)
            self.spec = _joined(None, reports)
            self.spec.settings["start"] = self._start_method
            self._pickled_spec = pickling.dumps(self.spec)
            self.table = self._share(self.spec.table_format(plan.num_envs))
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
        return resumable(lambda: self._rows([share[0] for share in shares], ids))

    def step(self, ids: Array | None, actions: Sequence[Array]) -> Rows:
        workers = self._start(ids, actions, False)
        return resumable(lambda: self._rows(workers, ids))

    def send(self, ids: Array | None, actions: Sequence[Array]) -> None:
        self._start(ids, actions, True)

    def recv(self, min_envs: int) -> Rows:
        return resumable(lambda: self._receive(min_envs))

    def recv_only(self, ids: Array) -> Rows:
        return resumable(lambda: self._receive_only(ids.tolist()))

    def _receive(self, min_envs: int) -> Rows:
        self._pool.require_owner()
        # Even if enough rows are ready, or a slow env would starve.
        self._pool.take_replies(self._deliver, wait=False)
        self._wait_until(lambda: len(self._ready) >= min_envs)
        return self._take(sorted(self._ready))

    def _receive_only(self, listed: list[int]) -> Rows:
        self._pool.take_replies(self._deliver, wait=False)
        self._wait_until(lambda: self._ready.issuperset(listed))
        return self._take(listed)

    def _take(self, listed: list[int]) -> Rows:
        self._ready.difference_update(listed)
        whole = len(listed) == self._plan.num_envs
        return self._read(None if whole else np.array(listed, np.int64))

    def apply(self, ids: Array | None, operations: Sequence[Operation[_T]]) -> list[_T | Lost]:
        shares = self._split(ids)
        for worker, own, rows in shares:
            message = command("apply", own, [operations[row] for row in rows])
            worker.result = [LOST] * len(rows)
            self._pool.post(worker, message, None)
        return resumable(lambda: self._results(shares))

    def _rows(self, workers: list[Worker], ids: Array | None) -> Rows:
        self._wait(workers)
        return self._read(ids)

    def _read(self, ids: Array | None) -> Rows:
        unread = self._parcels
        firsts = list(unread) if ids is None else unread.keys() & ids.tolist()
        return self.table.read(ids, [unread.pop(env_id) for env_id in firsts])

    def _results(self, shares: list[_Share[Worker]]) -> list[Any]:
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
        self._ready, self._parcels, self._losses = set(), {}, []
        if self._plan.restart:
            self._short = True
            return []
        started = self._pool.start_missing()
        try:
            if started:
                _joined(self.spec, self._build(started))
                self._attach(started)
        except BaseException:
            for worker in started:
                worker.end()
            raise
        return [env_id for worker in started for env_id in worker.ids]

    def close(self) -> None:
        self._pool.close()
        self._payload = lambda ids: None
        vars(self).pop("table", None)  # the last hold on the shared memory

    def _open(
        self, shards: list[range], recipes: Sequence[Recipe], references: References
    ) -> Carrier[Worker]:
        raise NotImplementedError

    def _share(self, form: Format) -> Table:
        raise NotImplementedError

    def _build(self, workers: Sequence[Worker], entropy: Sequence[int] = ()) -> list[Report]:
        for worker in workers:
            self._post_build(worker, self._seeds[worker.span], entropy)
        self._wait(workers)
        return [worker.result for worker in workers]

    def _post_build(
        self, worker: Worker, seeds: list[int | None] | None, entropy: Sequence[int] = ()
    ) -> None:
        payload = self._payload(worker.ids)
        order = Order(worker.ids, self._plan, payload, seeds, entropy, self._sources)
        self._pool.post(worker, command("build", order), None)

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
            self._pool.post(worker, command("attach", self._pickled_spec), None)
        self._wait(workers)

    def _start(self, ids: Array | None, actions: Sequence[Array], later: bool) -> list[Worker]:
        """Starts a step, and returns its workers. ``later``: the rows are for ``recv``."""
        pool, table = self._pool, self.table
        self._ready_for_calls()
        table.write_actions(ids, actions)
        parts = _parts(self._ranges, None if ids is None else ids.tobytes())
        workers = [pool.workers[part.worker] for part in parts]
        for worker, (_, own, _, message) in zip(workers, parts, strict=True):
            if table.objects_in:
                where = worker.span if own is None else own
                message = command("step", own, [c[where].tolist() for c in table.objects_in])
            pool.post(worker, message, About(own, later))
        return workers

    def _split(self, ids: Array | None) -> list[_Share[Worker]]:
        self._ready_for_calls()
        parts = _parts(self._ranges, None if ids is None else ids.tobytes())
        return [(self._pool.workers[index], own, rows) for index, own, rows, _ in parts]

    def _wait(self, workers: Iterable[Worker]) -> None:
        self._pool.wait(workers, self._deliver)

    def _wait_until(self, enough: Callable[[], bool]) -> None:
        while not enough():
            self._pool.take_replies(self._deliver)

    def _deliver(self, worker: Worker, about: Any, reply: bytes) -> None:
        if reply.startswith(pickle.PROTO):
            kind, worker.result, sources = pickle.loads(reply)
            self._sources = sources | self._sources
            if kind == "error":
                (error, cause), worker.result = worker.result, None
                raise error from (cause and cause.exception())
        elif about is not None:
            own, later = about
            if reply:
                self._parcels[(own or worker.ids)[0]] = reply
            if later:
                self._ready.update(worker.ids if own is None else own)

    def _on_loss(self, worker: Worker, loss: Loss | None, owed: list[Any]) -> None:
        self._short = True
        if loss is not None:
            self._losses.append(loss)
        for about in filter(None, owed):
            about = About(None) if about is WHOLE_STEP else about
            self.table.flags[worker.span if about.own is None else about.own] = FAULT
            self._deliver(worker, about, b"")


class _Part(NamedTuple):
    """A ``_Share`` by its worker's index, with the command that steps it."""

    worker: int
    own: list[int] | None
    rows: Sequence[int]
    step: bytes


@functools.lru_cache(maxsize=8)  # the same groups of envs are often sent again and again
def _parts(ranges: tuple[range, ...], ids: bytes | None) -> list[_Part]:
    if ids is None:
        return [_Part(index, None, own, wire.EMPTY) for index, own in enumerate(ranges)]
    listed, parts = np.frombuffer(ids, np.int64).tolist(), []
    # In id order within a worker, whose envs may share a global generator.
    order = sorted(range(len(listed)), key=listed.__getitem__)
    ordered, start = sorted(listed), 0
    for index, shard in enumerate(ranges):
        stop = bisect.bisect_left(ordered, shard.stop, start)
        own, rows, start = ordered[start:stop], order[start:stop], stop
        if len(own) == len(shard):
            parts.append(_Part(index, None, rows, wire.EMPTY))
        elif own:
            parts.append(_Part(index, own, rows, command("step", own, [])))
    return parts


def _joined(known: BatchSpec | None, reports: list[Report]) -> BatchSpec:
    for report in reports:
        own: BatchSpec = pickling.loads(report.spec)
        known = (known or own).joined(own.env_id, own.observation_space, own.action_space)
    assert known is not None
    return known


def _warn_of_copied_generators(env: str, references: References, workers: int) -> None:
    for name, value in references.script.items() if workers > 1 else ():
        if issubclass(type(value), GENERATORS) and value not in pickling.global_generators():
            warnings.warn(
                f"{env} uses the script's generator {name!r}, and every worker gets a copy that "
                "draws the same numbers: use the env's self.np_random",
                RuntimeWarning,
                stacklevel=1,
            )


def _warn_of_differences(reports: list[Report]) -> None:
    if names := sorted({name for report in reports for name in report.unmatched}):
        warnings.warn(
            f"the workers are fresh interpreters, in which {', '.join(names)} "
            f"{'differ' if names[1:] else 'differs'} from this process's: if the env depends on "
            "that, make the same change in a function, and pass it as worker_init=",
            RuntimeWarning,
            stacklevel=1,
        )
