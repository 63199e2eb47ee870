"""The caller's handles on the actors of a batch: starting them, linking to them, ending them."""

from __future__ import annotations

import contextlib
import logging
import os
import select
import time
import warnings
from collections.abc import Sequence
from typing import Any

import ray
from ray.exceptions import RayError

from envloom._backends.pool import Handle
from envloom._backends.ray import links, resources
from envloom._backends.ray.cluster import ClusterLease, through_client
from envloom._backends.ray.links import CallLink, DirectLink
from envloom._backends.ray.options import RayOptions
from envloom._backends.ray.relay import CallerContext, Relay, Status
from envloom._util import interrupts
from envloom._util.errors import EnvError, UsageError, summary
from envloom._util.stopwatch import Stopwatch
from envloom._util.version import __version__

_log = logging.getLogger("envloom")

_START_SECONDS = 60.0
_TRIES = 3  # Ray may place an actor on a node that it does not yet know to be dead
_ENV_CALL_SECONDS = 10.0  # the longest that a worker is given for an abandoned call, or a close()


class RayWorker(Handle):
    """One shard's worker, and the actor that it runs under. Either may be replaced.

    Attributes:
        link: The way to the actor. It is ``None`` while there is no worker.
        memory: The bytes that were free on the actor's node.
        requests: How many the actor has yet to answer.
        silence: The seconds for which the caller has waited for an answer in vain.
        send_error: How the link failed in a write. The next wait reports it.
        has_layout: The layout of the table has been sent over this link.
    """

    def __init__(self, ids: range) -> None:
        super().__init__(ids)
        self.actor: Any = None
        self.link: DirectLink | CallLink | None = None
        self.host, self.memory = "", 0
        self.requests, self.silence, self.has_layout = 0, 0.0, False
        self.send_error: Exception | None = None

    def polled(self) -> dict[int, int]:
        return {self.link.fd: select.POLLIN} if self.link else {}

    def end(self) -> None:
        """Closes the link. The actor ends the process when it is asked for another."""
        link, self.link, self.ended = self.link, None, True
        self.pending.clear()
        self.requests, self.silence, self.has_layout, self.send_error = 0, 0.0, False, None
        if link is not None:
            link.close()


class Actors:
    """Starts, links and ends the actors of one batch. ``pool`` does all else with them."""

    def __init__(
        self,
        shards: Sequence[range],
        timeout: float | None,
        options: RayOptions,
        lease: ClusterLease,
    ) -> None:
        self.workers = [RayWorker(ids) for ids in shards]
        self._timeout, self._lease = timeout, lease
        self._options = resources.actor_options(options, lease.local)
        seconds = options.start_timeout
        self._start_timeout = _START_SECONDS if seconds is None else seconds
        encrypted = os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true")
        self._direct = options.direct and not encrypted and not through_client()
        self._context = CallerContext.of_this_process(with_environment=lease.local)
        self._class: Any = ray.remote(Relay)
        # A replacement reserves no CPU by default, since the nodes that are left may be full.
        self._for_replacements = {**self._options, "num_cpus": options.actor.get("num_cpus", 0)}

    def start(self, workers: Sequence[RayWorker]) -> None:
        """Gives each handle a new worker, and first a new actor if it has no live one."""
        self._require_connected()
        left, deadline = list(workers), time.monotonic() + self._start_timeout
        for _ in range(_TRIES):
            for worker in left:
                if worker.actor is None:
                    worker.actor = self._new_actor(worker.ids)
            failures = self._open(left, max(deadline - time.monotonic(), 0), new_worker=True)
            left = list(failures)
            if not left:
                self._options = self._for_replacements
                return
            if isinstance(error := failures[left[0]], TimeoutError):
                cause = resources.shortage(self._options, self._start_timeout)
                self._drop(left)
                raise NoActor(left[0].ids.start, f"has no worker: {cause}")
            self._drop(left)
        cause = "has no worker: its Ray actor could not start. Every node needs envloom installed"
        raise NoActor(left[0].ids.start, cause, str(error))

    def settle(self) -> None:
        """As ``Pool.settle``. It makes new links, since an interrupt may have cut a message."""
        self._require_connected()
        linked = [worker for worker in self.workers if not worker.ended]
        self._drop(list(self._open(linked, self._longest_wait(), new_worker=False)))

    def kill(self, worker: RayWorker) -> None:
        actor, worker.actor, worker.pid = worker.actor, None, 0
        if actor is not None and self._lease.connected():
            with contextlib.suppress(RayError):
                ray.kill(actor)

    def close(self, wait: bool = True) -> None:
        """Closes the envs and ends the actors. Without ``wait``, Ray ends each once it is done."""
        notes = []
        try:
            for worker in self.workers:
                worker.end()
            held = [w for w in self.workers if w.actor is not None and self._lease.connected()]
            calls = [worker.actor.close.remote() for worker in held if worker.pid]
            if wait:
                for result in _results(calls, self._longest_wait()):
                    notes += result if isinstance(result, list) else []
        finally:
            self._drop([worker for worker in self.workers if wait or not worker.pid])
            for worker in self.workers:
                worker.actor = None
            self._lease.release(may_stop=wait)
        for note in notes:
            warnings.warn(note, RuntimeWarning, stacklevel=2)

    def _new_actor(self, ids: range) -> Any:
        try:
            configured = self._class.options(enable_task_events=False, **self._options)
            return configured.remote(ids, self._timeout, self._context)
        except (TypeError, ValueError) as error:
            raise UsageError(f"Ray refuses ray_options: {error}") from error

    def _open(
        self, workers: Sequence[RayWorker], seconds: float, new_worker: bool
    ) -> dict[RayWorker, Exception]:
        """Links to these actors, and returns the error of each that has failed."""
        calls, failures = [], {}
        for worker in workers:
            worker.end()
            calls.append(worker.actor.open.remote(new_worker, self._direct))
        for worker, status in zip(workers, _results(calls, seconds), strict=True):
            if isinstance(status, Exception):
                failures[worker] = status
            elif status.version != __version__:
                raise UsageError(
                    f"the node {status.host} has envloom {status.version}, and the caller "
                    f"{__version__}: install the same release on both"
                )
            elif status.pid is not None:
                worker.pid, worker.host, worker.memory = status.pid, status.host, status.memory
                worker.link, worker.ended = self._link(worker, status), False
        return failures

    def _link(self, worker: RayWorker, status: Status) -> DirectLink | CallLink:
        if self._direct and status.invitation is not None:
            try:
                return DirectLink(worker.actor, status.invitation)
            except OSError as error:
                self._direct = False  # or every other actor would cost the same wait
                _log.warning(
                    "cannot connect to the actor on %s (%s), so steps use Ray's slower calls",
                    status.host,
                    summary(error),
                )
        return CallLink(worker.actor)

    def _drop(self, workers: Sequence[RayWorker]) -> None:
        for worker in workers:
            worker.end()
            self.kill(worker)

    def _longest_wait(self) -> float:
        """Seconds to wait for an actor that may have to wait for each of its envs in turn."""
        each = max(self._timeout or 0, _ENV_CALL_SECONDS)
        return links.SILENCE + each * len(self.workers[0].ids)

    def _require_connected(self) -> None:
        if not self._lease.connected():
            raise UsageError("Ray has been shut down since these envs were made")


class NoActor(EnvError):
    """The cluster has not started an actor. From ``make_vec`` it is raised as a ``UsageError``."""


def _results(calls: list[Any], seconds: float) -> list[Any]:
    """Each call's result, or Ray's error, or a ``TimeoutError``."""
    stopwatch, waiting = Stopwatch(0.5), calls
    while waiting:  # the waits are short, so that Ctrl-C is noticed soon
        interrupts.check()
        waiting = ray.wait(waiting, num_returns=len(waiting), timeout=0.1)[1]
        if stopwatch.read() > seconds:
            break
    results: list[Any] = []
    for call in calls:
        try:
            results.append(TimeoutError() if call in waiting else ray.get(call))
        except RayError as error:
            results.append(error)
    return results
