"""The throw-away process in which second instances of a host's envs are tried."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import pickle
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from envloom._backends.process.handle import Worker
from envloom._backends.process.launch import Launcher, launcher_for
from envloom._backends.process.messages import Order
from envloom._backends.process.pool import Pool, command
from envloom._envs.recipe import Recipe
from envloom._envs.references import References
from envloom._runner.operations import Operation
from envloom._runner.plan import BatchSpec, Plan, Start
from envloom._runner.replay import Inexact
from envloom._state.history import Refusal
from envloom._util import pickling
from envloom._util.errors import EnvError, UsageError

_T = TypeVar("_T")

_MOST_IDLE = 60.0  # seconds in which a trial does no work, after which it is taken to be stuck


class TrialProcess:
    """A worker whose envs are all absent, and whose writes go to a scratch folder.

    It starts at the first ``apply``, and again at the next if it is lost.

    Args:
        launchers: Each gives what starts it. The next is used if a trial fails in a fresh
            interpreter whose modules differ from this process's.
        tick: Called while waiting, to show that this process is not stuck.
    """

    def __init__(
        self,
        launchers: Sequence[Callable[[], contextlib.AbstractContextManager[Launcher]]],
        order: Order,
        spec: BatchSpec,
        tick: Callable[[], None],
    ) -> None:
        self._launchers, self._order, self._spec, self._tick = launchers, order, spec, tick
        self._closing = contextlib.ExitStack()
        self._pool: Pool | None = None

    def apply(self, env_id: int, operation: Operation[_T]) -> _T | Refusal:
        """As ``Backend.apply``, for one env. Raises ``Inexact`` if the process fails."""
        try:
            if self._pool is None:
                self._start()
            result: _T | Refusal = self._ask(command("apply", [env_id], [operation]))[0]
            names = self._ask(command("unmatched")) if isinstance(result, Refusal) else ()
        except (EnvError, UsageError) as error:
            self.close()
            cause = error.cause if isinstance(error, EnvError) else f"could not start: {error}"
            raise Inexact(f"a second instance {cause}") from error
        if not names or not isinstance(result, Refusal):
            return result
        if self._launchers[1:]:
            self.close()
            self._launchers = self._launchers[1:]
            return self.apply(env_id, operation)
        note = f"It was tried in a fresh interpreter, which differs in {', '.join(names)}."
        return Refusal(f"{result.reason} {note}")

    def close(self) -> None:
        self._pool = None
        self._closing.close()

    def _start(self) -> None:
        closing, order = self._closing, self._order
        scratch = tempfile.TemporaryDirectory(prefix="envloom-trial-", ignore_cleanup_errors=True)
        folder = closing.enter_context(scratch)
        launcher = closing.enter_context(self._launchers[0]())
        self._pool = pool = Pool([order.ids], order.plan.timeout, launcher, spin=False)
        closing.callback(pool.close)
        [worker] = pool.start_missing()
        closing.callback(worker.end)  # it has closed each instance, and has nothing else to finish
        plan: Plan = dataclasses.replace(order.plan, record=None, restart=False)
        own = order._replace(plan=plan, payload=launcher.payload(order.ids), scratch=folder)
        self._ask(command("build", own._replace(seeds=None)))
        pool.share(self._spec.table_format(plan.num_envs).size).close()
        self._ask(command("attach", pickling.dumps(self._spec)))

    def _ask(self, message: bytes) -> Any:
        assert self._pool is not None
        [worker] = self._pool.workers
        self._pool.post(worker, message, None)
        used, since = None, time.monotonic()
        while worker.pending:
            self._tick()
            if used != (used := _processor_time(worker.pid)) or used is None:
                since = time.monotonic()
            elif time.monotonic() - since > (self._order.plan.timeout or 0) + _MOST_IDLE:
                env_id, phase = worker.watch.position()
                cause = (
                    f"waited {phase.where} for {_MOST_IDLE:g} s, perhaps for one of your threads"
                )
                stack = worker.end_overdue(EnvError(env_id, cause)).error.traceback
                raise EnvError(env_id, f"{cause}:\n{stack}")
            self._pool.take_replies(_keep_result)
        return worker.result


def trials_for_caller(
    recipes: Sequence[Recipe], plan: Plan, spec: BatchSpec, tick: Callable[[], None]
) -> TrialProcess:
    """For envs in the caller's own process. Their trials start from the program as it is now."""

    def launcher(start: Start) -> contextlib.closing[Launcher]:
        found = launcher_for(recipes, References(recipes), start, None, for_trial=True)
        return contextlib.closing(found)

    starts = [plan.start]
    if plan.start == "auto" and sys.platform == "linux":
        starts.append("fork")  # which is safe unless the env itself uses what spoke against it
    launchers = [functools.partial(launcher, start) for start in starts]
    return TrialProcess(launchers, Order(range(plan.num_envs), plan), spec, tick)


def _processor_time(pid: int) -> list[bytes] | None:
    """In clock ticks; ``None`` except on Linux."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[11:15]
    except OSError:
        return None


def _keep_result(worker: Worker, about: Any, reply: bytes) -> None:
    kind, worker.result, _ = pickle.loads(reply) if reply else (None, None, None)
    if kind == "error":
        raise worker.result[0]
