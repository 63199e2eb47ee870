"""The part that the process and Ray back ends share: it splits each call among the workers.

Each worker runs one *shard*, a consecutive range of the envs. Actions and numeric results pass
through the table. The objects of a row, such as its info, come packed in the worker's reply.
"""

from __future__ import annotations

import abc
import bisect
import functools
import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from envloom._backends.pool import Pool, Tag, Worker
from envloom._backends.process.commands import (
    PICKLED,
    STEP_ALL,
    BuildOrder,
    BuildReport,
    Commands,
    command,
    open_reply,
)
from envloom._backends.process.payload import Payload
from envloom._backends.protocol import Loss, shards
from envloom._data.layout import Array
from envloom._data.rows import FAULT, Rows
from envloom._data.table import Format, Table
from envloom._envs.recipe import Recipe
from envloom._envs.references import References
from envloom._runner.operations import LOST, Lost, Operation
from envloom._runner.plan import BatchSpec, Plan
from envloom._state.global_generators import GlobalGenerators
from envloom._util import pickling
from envloom._util.frozen import Frozen
from envloom._util.interrupts import resumable
from envloom._util.pickling import GENERATORS

_T = TypeVar("_T")


class ShardedBackend(abc.ABC, Generic[Worker]):
    """A ``Backend`` over a pool of workers. A subclass opens the pool and makes the table."""

    has_runners = True
    interruptible = False
    _payload: Callable[[range], Payload | None]  # what the worker of a shard needs to build it
    _start_method: str  # "fork" or "fresh"

    def __init__(
        self, recipes: Sequence[Recipe], plan: Plan, seeds: list[int | None], workers: int
    ) -> None:
        self._plan, self._seeds = plan, seeds
        self._shards = tuple(shards(plan.num_envs, workers))
        self._ready: set[int] = set()  # the envs whose rows wait for recv
        self._objects: dict[int, bytes] = {}  # of the unread rows, by the first env of each reply
        self._losses: list[Loss] = []
        self._lacks_worker = False  # one was lost, and is replaced before the next call
        self._sources: dict[str, bytes] = {}  # see BuildOrder
        references, generators = References(recipes), GlobalGenerators()
        _warn_of_copied_generators(recipes[0].name, references, workers)
        self._pool = self._open_pool(recipes, references)
        try:
            started = self._pool.start_missing()
            reports = self._build(started, generators.entropy() if None in seeds else ())
            if None in seeds:  # or the next unseeded batch would be built with the same numbers
                generators.advance({name for report in reports for name in report.drawn_from})
            _warn_of_differences(reports)
            self.spec = _joined(None, reports)
            self.spec.settings["start"] = self._start_method
            self._pickled_spec = pickling.dumps(self.spec)
            self.table = self._make_table(self.spec.table_format(plan.num_envs))
            self._attach(started)
            if plan.restart:
                # With a strong reference, a batch that is dropped unclosed would be in a cycle,
                # and its workers would live until the garbage collector ran.
                on_loss = weakref.WeakMethod(self._on_loss)
                self._pool.on_loss = lambda *news: on_loss()(*news)  # type: ignore[misc]
        except BaseException:
            self._pool.close()
            raise

    @abc.abstractmethod
    def _open_pool(self, recipes: Sequence[Recipe], references: References) -> Pool[Worker]:
        """Makes a pool for ``_shards``, and sets ``_payload`` and ``_start_method``."""

    @abc.abstractmethod
    def _make_table(self, form: Format) -> Table:
        """Makes the caller's table, in memory that the pool fills with the workers' rows."""

    @property
    def worker_pids(self) -> list[int]:
        return [worker.pid for worker in self._pool.workers]

    def reset(
        self, ids: Array | None, seeds: Sequence[int | None], options: Sequence[Frozen]
    ) -> Rows:
        workers, parts = self._split(ids)
        for worker, (_, own, rows, _) in zip(workers, parts, strict=True):
            own_seeds, own_options = [seeds[r] for r in rows], [options[r] for r in rows]
            self._pool.post(worker, command(Commands.reset, own, own_seeds, own_options), Tag(own))
        return resumable(lambda: self._rows(workers, ids))

    def step(self, ids: Array | None, actions: Sequence[Array]) -> Rows:
        workers = self._start_step(ids, actions, for_recv=False)
        return resumable(lambda: self._rows(workers, ids))

    def send(self, ids: Array | None, actions: Sequence[Array]) -> None:
        self._start_step(ids, actions, for_recv=True)

    def recv(self, min_envs: int) -> Rows:
        return resumable(lambda: self._receive(lambda: len(self._ready) >= min_envs))

    def recv_only(self, ids: Array) -> Rows:
        listed = ids.tolist()
        return resumable(lambda: self._receive(lambda: self._ready.issuperset(listed), listed))

    def apply(self, ids: Array | None, operations: Sequence[Operation[_T]]) -> list[_T | Lost]:
        workers, parts = self._split(ids)
        for worker, (_, own, rows, _) in zip(workers, parts, strict=True):
            message = command(Commands.apply, own, [operations[row] for row in rows])
            worker.result = [LOST] * len(rows)  # which stands if the worker is lost
            self._pool.post(worker, message)
        return resumable(lambda: self._results(workers, parts))

    def losses(self) -> list[Loss]:
        losses, self._losses = self._losses, []
        return losses

    def recover(self) -> list[int]:
        self._pool.settle()
        self._ready, self._objects, self._losses = set(), {}, []
        if self._plan.restart:
            self._lacks_worker = True
            return []
        return [i for worker in self._pool.start_missing(self._prepare) for i in worker.ids]

    def close(self) -> None:
        self._pool.close()
        self._payload = lambda ids: None
        vars(self).pop("table", None)  # the last reference to the shared memory

    # Starting workers

    def _build(self, workers: Sequence[Worker], entropy: Sequence[int] = ()) -> list[BuildReport]:
        for worker in workers:
            self._post_build(worker, self._seeds[worker.span], entropy)
        self._wait(workers)
        return [worker.result for worker in workers]

    def _post_build(
        self, worker: Worker, seeds: list[int | None] | None, entropy: Sequence[int] = ()
    ) -> None:
        payload = self._payload(worker.ids)
        order = BuildOrder(worker.ids, self._plan, payload, seeds, entropy, self._sources)
        self._pool.post(worker, command(Commands.build, order))

    def _attach(self, workers: Sequence[Worker]) -> None:
        for worker in workers:
            self._pool.post(worker, command(Commands.attach, self._pickled_spec))
        self._wait(workers)

    def _prepare(self, replacements: list[Worker]) -> None:
        """With ``Plan.restart`` their envs start absent, to be restored. Otherwise they are new."""
        if self._plan.restart:
            for worker in replacements:
                self._post_build(worker, None)
        else:
            _joined(self.spec, self._build(replacements))  # which checks the spaces
        self._attach(replacements)

    # Sending a call

    def _split(self, ids: Array | None) -> tuple[list[Worker], list[_Part]]:
        """Replaces any lost workers, and returns the workers of these envs with their parts."""
        pool = self._pool
        pool.require_owner()
        if self._lacks_worker:
            self._lacks_worker = False  # a replacement that is lost too waits for the next call
            pool.start_missing(self._prepare)
        parts = _parts(self._shards, None if ids is None else ids.tobytes())
        return [pool.workers[part.shard] for part in parts], parts

    def _start_step(
        self, ids: Array | None, actions: Sequence[Array], for_recv: bool
    ) -> list[Worker]:
        pool, table = self._pool, self.table
        workers, parts = self._split(ids)
        table.write_actions(ids, actions)
        for worker, (_, own, _, message) in zip(workers, parts, strict=True):
            if table.objects_in:  # actions such as text, which the table's memory cannot hold
                objects = [column[worker.index(own)].tolist() for column in table.objects_in]
                message = command(Commands.step, own, objects)
            pool.post(worker, message, Tag(own, for_recv))
        return workers

    # Gathering its results

    def _rows(self, workers: list[Worker], ids: Array | None) -> Rows:
        self._wait(workers)
        return self._read(ids)

    def _results(self, workers: list[Worker], parts: list[_Part]) -> list[Any]:
        self._wait(workers)
        results: dict[int, Any] = {}
        for worker, part in zip(workers, parts, strict=True):
            results.update(zip(part.rows, worker.result, strict=True))
            worker.result = None
        return [results[row] for row in range(len(results))]

    def _receive(self, enough: Callable[[], bool], only: list[int] | None = None) -> Rows:
        """Waits until ``enough`` rows are ready, and reads them all or ``only`` these."""
        self._pool.require_owner()
        # Replies are taken even if enough rows are ready, or a slow env's would never be.
        self._pool.take_replies(self._deliver, wait=False)
        self._wait_until(enough)
        listed = sorted(self._ready) if only is None else only
        self._ready.difference_update(listed)
        whole = len(listed) == self._plan.num_envs
        return self._read(None if whole else np.array(listed, np.int64))

    def _read(self, ids: Array | None) -> Rows:
        unread = self._objects
        firsts = list(unread) if ids is None else unread.keys() & ids.tolist()
        return self.table.read(ids, [unread.pop(env_id) for env_id in firsts])

    def _wait(self, workers: Iterable[Worker]) -> None:
        self._pool.wait(workers, self._deliver)

    def _wait_until(self, enough: Callable[[], bool]) -> None:
        while not enough():
            self._pool.take_replies(self._deliver)

    def _deliver(self, worker: Worker, tag: Tag | None, reply: bytes) -> None:
        if reply.startswith(PICKLED):
            worker.result, sources = open_reply(reply)
            self._sources = sources | self._sources
        elif tag is not None:
            own, for_recv = tag
            if reply:
                self._objects[(own or worker.ids)[0]] = reply
            if for_recv:
                self._ready.update(worker.ids if own is None else own)

    def _on_loss(self, worker: Worker, loss: Loss | None, unanswered: list[Tag | None]) -> None:
        self._lacks_worker = True
        if loss is not None:
            self._losses.append(loss)
        for tag in filter(None, unanswered):
            self.table.flags[worker.index(tag.own)] = FAULT
            self._deliver(worker, tag, b"")


class _Part(NamedTuple):
    """One worker's part of a call.

    Attributes:
        shard: The worker's index in the pool.
        own: The ids of its envs in the call, or ``None`` for all that it has.
        rows: The positions of those envs in the call.
        step: The command that steps them, unless some actions are objects.
    """

    shard: int
    own: list[int] | None
    rows: Sequence[int]
    step: bytes


@functools.lru_cache(maxsize=8)  # the same groups of envs are often sent again and again
def _parts(ranges: tuple[range, ...], ids: bytes | None) -> list[_Part]:
    if ids is None:
        return [_Part(index, None, own, STEP_ALL) for index, own in enumerate(ranges)]
    listed, parts = np.frombuffer(ids, np.int64).tolist(), []
    # A worker runs its envs in the order of their ids, since they may share a global generator.
    order = sorted(range(len(listed)), key=listed.__getitem__)
    ordered, start = sorted(listed), 0
    for index, shard in enumerate(ranges):
        stop = bisect.bisect_left(ordered, shard.stop, start)
        own, rows, start = ordered[start:stop], order[start:stop], stop
        if len(own) == len(shard):
            parts.append(_Part(index, None, rows, STEP_ALL))
        elif own:
            parts.append(_Part(index, own, rows, command(Commands.step, own, [])))
    return parts


def _joined(known: BatchSpec | None, reports: list[BuildReport]) -> BatchSpec:
    """One spec for all the workers. Raises ``UsageError`` if their spaces do not agree."""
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


def _warn_of_differences(reports: list[BuildReport]) -> None:
    if names := sorted({name for report in reports for name in report.unmatched}):
        warnings.warn(
            f"the workers are fresh interpreters, in which {', '.join(names)} "
            f"{'differ' if names[1:] else 'differs'} from this process's: if the env depends on "
            "that, make the same change in a function, and pass it as worker_init=",
            RuntimeWarning,
            stacklevel=1,
        )
