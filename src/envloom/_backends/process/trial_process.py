"""The throw-away process in which a save is verified, on second instances of a runner's envs.

So the live envs are safe from what those instances do, such as quit pygame or write a log.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
import tempfile
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from envloom._backends.pool import Tag
from envloom._backends.process.commands import BuildOrder, Commands, command, open_reply
from envloom._backends.process.handle import WorkerProcess
from envloom._backends.process.launch import Launcher, launcher_for
from envloom._backends.process.pool import ProcessPool
from envloom._backends.process.template import process_status
from envloom._envs.recipe import Recipe
from envloom._envs.references import References
from envloom._runner.operations import Operation
from envloom._runner.plan import BatchSpec, Plan, Start
from envloom._runner.replay import Inexact
from envloom._runner.watchdog import CallTimer
from envloom._state.history import Refusal
from envloom._util import pickling
from envloom._util.errors import EnvError, UsageError

_T = TypeVar("_T")

_MOST_IDLE = 60.0  # seconds without use of the processor, after which a trial counts as stuck


class TrialProcess:
    """A worker whose envs are all absent, and whose writes go to a scratch folder.

    It starts at the first ``apply``, and again at the next if it is lost.

    Args:
        launchers: The ways to start it, best first. The next is tried if a trial fails in a fresh
            interpreter whose modules differ from this process's.
        tick: Called while waiting, to show that this process is not stuck.
    """

    def __init__(
        self,
        launchers: Sequence[Callable[[], contextlib.AbstractContextManager[Launcher]]],
        order: BuildOrder,
        spec: BatchSpec,
        tick: Callable[[], None],
    ) -> None:
        self._launchers, self._order, self._spec, self._tick = launchers, order, spec, tick
        self._closing = contextlib.ExitStack()
        self._pool: ProcessPool | None = None

    def apply(self, env_id: int, operation: Operation[_T]) -> _T | Refusal:
        """As ``Backend.apply``, for one env. Raises ``Inexact`` if the process fails."""
        try:
            if self._pool is None:
                self._start()
            result: _T | Refusal = self._ask(command(Commands.apply, [env_id], [operation]))[0]
            names = self._ask(command(Commands.unmatched)) if isinstance(result, Refusal) else ()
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
        self._pool = pool = ProcessPool([order.ids], order.plan.timeout, launcher, spin=False)
        closing.callback(pool.close)
        [worker] = pool.start_missing()
        closing.callback(worker.end)  # it closes each instance after use, so it needs no grace
        plan: Plan = dataclasses.replace(order.plan, record=None, restart=False)
        own = order._replace(plan=plan, payload=launcher.payload(order.ids), scratch=folder)
        self._ask(command(Commands.build, own._replace(seeds=None)))
        pool.table_memory(self._spec.table_format(plan.num_envs).size).close()
        self._ask(command(Commands.attach, pickling.dumps(self._spec)))

    def _ask(self, message: bytes) -> Any:
        assert self._pool is not None
        [worker] = self._pool.workers
        self._pool.post(worker, message)
        # A fork lacks the caller's threads, so an env that waits for one would wait for ever.
        idle, used = CallTimer(worker.mailbox.mark, None), None
        while worker.pending:
            self._tick()
            before, used = used, process_status(worker.pid)[11:15]  # its processor time
            if used != before or not used:
                idle.restart()
            env_id, phase, seconds = idle.look()
            if seconds > (self._order.plan.timeout or 0) + _MOST_IDLE:
                cause = (
                    f"waited {phase.where} for {_MOST_IDLE:g} s, perhaps for one of your threads"
                )
                stack = worker.end_stuck(EnvError(env_id, cause)).error.traceback
                raise EnvError(env_id, f"{cause}:\n{stack}")
            self._pool.take_replies(_keep_result)
        return worker.result


def trials_for_worker(
    launcher: Launcher, order: BuildOrder, spec: BatchSpec, tick: Callable[[], None]
) -> TrialProcess:
    """For envs in a worker. Their trials start in the same way as that worker did."""
    return TrialProcess([lambda: contextlib.nullcontext(launcher)], order, spec, tick)


def trials_for_caller(
    recipes: Sequence[Recipe], plan: Plan, spec: BatchSpec, tick: Callable[[], None]
) -> TrialProcess:
    """For envs in the caller's own process. Their trials start from the program as it is now."""

    def launcher(start: Start) -> contextlib.closing[Launcher]:
        found = launcher_for(recipes, References(recipes), start, None, for_trial=True)
        return contextlib.closing(found)

    starts = [plan.start]
    if plan.start == "auto" and sys.platform == "linux":
        starts.append("fork")  # what makes a fork unsafe does no harm if the env never uses it
    launchers = [functools.partial(launcher, start) for start in starts]
    return TrialProcess(launchers, BuildOrder(range(plan.num_envs), plan), spec, tick)


def _keep_result(worker: WorkerProcess, tag: Tag | None, reply: bytes) -> None:
    worker.result = open_reply(reply)[0] if reply else None
