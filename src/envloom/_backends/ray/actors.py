"""The caller's handles on the actors of a batch: starting them, linking to them, ending them."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import time
import warnings
from collections import deque
from collections.abc import Sequence
from typing import Any

import ray
from ray.exceptions import RayError

from envloom._backends.ray import links, resources
from envloom._backends.ray.cluster import Membership
from envloom._backends.ray.links import CallLink, DirectLink
from envloom._backends.ray.options import RayOptions
from envloom._backends.ray.relay import Relay, Status, Surroundings
from envloom._util import interrupts
from envloom._util.errors import EnvError, UsageError, summary
from envloom._util.version import __version__

_log = logging.getLogger("envloom")

_START_SECONDS = 60.0
_TRIES = 3  # Ray may place an actor on a node that it does not yet know to be dead
_ENV_CALL_SECONDS = 10.0  # the most that a worker is given for an abandoned call, or a close()


class Remote:
    """One shard's worker, and the actor that it runs under. Either may be replaced."""

    def __init__(self, ids: range) -> None:
        self.ids, self.span = ids, slice(ids.start, ids.stop)
        self.actor: Any = None
        self.link: DirectLink | CallLink | None = None  # None while there is no worker
        self.pid, self.host, self.memory = 0, "", 0
        self.result: Any = None
        self.pending: deque[Any] = deque()  # what each reply that is due will be about
        self.asked = 0  # messages that the actor has yet to answer
        self.silence = 0.0  # seconds for which the caller has waited on it in vain
        self.has_outline = False

    def end(self) -> None:
        """Gives up on the worker. Its actor ends it when it is asked for another."""
        link, self.link = self.link, None
        self.pending.clear()
        self.asked, self.silence, self.has_outline = 0, 0.0, False
        if link is not None:
            link.close()


class Actors:
    """Every use of Ray by a batch, other than to carry its messages."""

    def __init__(
        self, shards: Sequence[range], timeout: float | None, options: RayOptions, hold: Membership
    ) -> None:
        self.remotes = [Remote(ids) for ids in shards]
        self._timeout, self._hold, self._owner = timeout, hold, os.getpid()
        self._options = resources.actor_options(options, hold.local)
        self._patience = _START_SECONDS if options.start_timeout is None else options.start_timeout
        encrypted = os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true")
        client = ray.util.client.ray.is_connected()  # type: ignore[no-untyped-call]
        self._direct = options.direct and not encrypted and not client
        path = [os.path.abspath(entry) for entry in sys.path]
        library = os.path.dirname(os.__file__)
        ahead = path.index(library) if library in path else 0
        environment = {**os.environ} if hold.local else None
        self._surroundings = Surroundings(path, ahead, os.getcwd(), environment)
        self._class: Any = ray.remote(Relay)
        # The nodes that are left after a loss may be full, and a crowded core beats a dead run.
        self._for_replacements = {**self._options, "num_cpus": options.actor.get("num_cpus", 0)}

    def start(self, remotes: Sequence[Remote]) -> None:
        """Gives each a new worker, and first a new actor if it has none or that has died."""
        self._require_connected()
        left, deadline = list(remotes), time.monotonic() + self._patience
        for _ in range(_TRIES):
            for remote in left:
                if remote.actor is None:
                    remote.actor = self._new_actor(remote.ids)
            failures = self._open(left, True, max(deadline - time.monotonic(), 0))
            left = list(failures)
            if not left:
                self._options = self._for_replacements
                return
            if isinstance(error := failures[left[0]], TimeoutError):
                cause = resources.shortage(self._options, self._patience)
                self._drop(left)
                raise NoActor(left[0].ids.start, f"has no worker: {cause}")
            self._drop(left)
        cause = "has no worker: its Ray actor could not start. Every node needs envloom installed"
        raise NoActor(left[0].ids.start, cause, str(error))

    def settle(self) -> None:
        """Links anew, since an interrupt may have cut a message. Workers that live on are idle."""
        self._require_connected()
        linked = [remote for remote in self.remotes if remote.link is not None]
        self._drop(list(self._open(linked, False, self._longest_wait())))

    def kill(self, remote: Remote) -> None:
        actor, remote.actor, remote.pid = remote.actor, None, 0
        if actor is not None and self._hold.connected():
            with contextlib.suppress(RayError):
                ray.kill(actor)

    def close(self, wait: bool = True) -> None:
        """Without ``wait``, Ray ends each actor once its envs have closed."""
        if os.getpid() != self._owner:
            return
        notes = []
        try:
            for remote in self.remotes:
                remote.end()
            held = [r for r in self.remotes if r.actor is not None and self._hold.connected()]
            calls = [remote.actor.close.remote() for remote in held if remote.pid]
            if wait:
                for result in _results(calls, self._longest_wait()):
                    notes += result if isinstance(result, list) else []
        finally:
            self._drop([remote for remote in self.remotes if wait or not remote.pid])
            for remote in self.remotes:
                remote.actor = None
            self._hold.release(may_stop=wait)
        for note in notes:
            warnings.warn(note, RuntimeWarning, stacklevel=2)

    def _new_actor(self, ids: range) -> Any:
        try:
            configured = self._class.options(enable_task_events=False, **self._options)
            return configured.remote(ids, self._timeout, self._surroundings)
        except (TypeError, ValueError) as error:
            raise UsageError(f"Ray refuses ray_options: {error}") from error

    def _open(
        self, remotes: Sequence[Remote], new_worker: bool, seconds: float
    ) -> dict[Remote, Exception]:
        """Returns those whose actors have failed."""
        calls, failures = [], {}
        for remote in remotes:
            remote.end()
            calls.append(remote.actor.open.remote(new_worker, self._direct))
        for remote, status in zip(remotes, _results(calls, seconds), strict=True):
            if isinstance(status, Exception):
                failures[remote] = status
            elif status.version != __version__:
                raise UsageError(
                    f"the node {status.host} has envloom {status.version}, and the caller "
                    f"{__version__}: install the same release on both"
                )
            elif status.pid is not None:
                remote.pid, remote.host, remote.memory = status.pid, status.host, status.memory
                remote.link = self._link(remote, status)
        return failures

    def _link(self, remote: Remote, status: Status) -> DirectLink | CallLink:
        if self._direct and status.invitation is not None:
            try:
                return DirectLink(remote.actor, status.invitation)
            except OSError as error:
                self._direct = False  # or every other actor would cost the same wait
                _log.warning(
                    "cannot connect to the actor on %s (%s), so steps use Ray's slower calls",
                    status.host,
                    summary(error),
                )
        return CallLink(remote.actor)

    def _drop(self, remotes: Sequence[Remote]) -> None:
        for remote in remotes:
            remote.end()
            self.kill(remote)

    def _longest_wait(self) -> float:
        """For an actor that is ending calls of each of its envs, which it bounds by itself."""
        each = max(self._timeout or 0, _ENV_CALL_SECONDS)
        return links.SILENCE + each * len(self.remotes[0].ids)

    def _require_connected(self) -> None:
        if not self._hold.connected():
            raise UsageError("Ray has been shut down since these envs were made")


class NoActor(EnvError):
    """The cluster gives no actor."""


def _results(calls: list[Any], seconds: float) -> list[Any]:
    """Each call's result, or Ray's error, or a ``TimeoutError``."""
    deadline, waiting = time.monotonic() + seconds, calls
    while waiting:  # in short waits, in which Ray is quick to notice Ctrl-C
        interrupts.check()
        waiting = ray.wait(waiting, num_returns=len(waiting), timeout=0.1)[1]
        if time.monotonic() > deadline:
            break
    results: list[Any] = []
    for call in calls:
        try:
            results.append(TimeoutError() if call in waiting else ray.get(call))
        except RayError as error:
            results.append(error)
    return results
