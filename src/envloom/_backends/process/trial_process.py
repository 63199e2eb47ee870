"""The throw-away process in which second instances of a host's envs are tried."""

from __future__ import annotations

import contextlib
import dataclasses
import pickle
import tempfile
from collections.abc import Callable
from typing import Any

from envloom import _pickling as pickling
from envloom._backends.process.handle import Worker
from envloom._backends.process.launch import Launcher
from envloom._backends.process.pool import Pool, command
from envloom._backends.protocol import Order, Plan, Survey
from envloom._backends.replay import Inexact
from envloom._errors import EnvError, UsageError


class TrialProcess:
    """A worker whose envs are all absent, and whose writes go to a scratch folder.

    It starts at the first ``apply``, and again at the next if it is lost.

    Args:
        launcher: Gives what starts it, for as long as it is needed.
        tick: Called while waiting, to show that this process is not stuck.
    """

    def __init__(
        self,
        launcher: Callable[[], contextlib.AbstractContextManager[Launcher]],
        order: Order,
        survey: Survey,
        tick: Callable[[], None],
    ) -> None:
        self._launcher, self._order, self._survey, self._tick = launcher, order, survey, tick
        self._closing = contextlib.ExitStack()
        self._pool: Pool | None = None

    def apply(self, env_id: int, operation: str, value: Any) -> Any:
        """As ``Backend.apply``, for one env. Raises ``Inexact`` if the process fails."""
        try:
            if self._pool is None:
                self._start()
            return self._ask(command("apply", [env_id], operation, [value]))[0]
        except (EnvError, UsageError) as error:
            self.close()
            cause = error.cause if isinstance(error, EnvError) else f"could not start: {error}"
            raise Inexact(f"a second instance {cause}") from error

    def close(self) -> None:
        self._pool = None
        self._closing.close()

    def _start(self) -> None:
        closing, order = self._closing, self._order
        scratch = tempfile.TemporaryDirectory(prefix="envloom-trial-", ignore_cleanup_errors=True)
        folder = closing.enter_context(scratch)
        launcher = closing.enter_context(self._launcher())
        self._pool = pool = Pool([order.ids], order.plan.timeout, launcher, spin=False)
        closing.callback(pool.close)
        [worker] = pool.start_missing()
        closing.callback(worker.end)  # it has closed each instance, and has nothing else to finish
        plan: Plan = dataclasses.replace(order.plan, record=None, restart=False)
        own = order._replace(plan=plan, payload=launcher.payload(order.ids), scratch=folder)
        self._ask(command("build", own._replace(seeds=None)))
        pool.share(self._survey.table_format(plan.num_envs).size).close()
        self._ask(command("attach", pickling.dumps(self._survey)))

    def _ask(self, message: bytes) -> Any:
        assert self._pool is not None
        [worker] = self._pool.workers
        self._pool.post(worker, message, None)
        while worker.pending:
            self._tick()
            self._pool.take_replies(_keep_result)
        return worker.result


def _keep_result(worker: Worker, about: Any, reply: bytes) -> None:
    kind, worker.result = pickle.loads(reply) if reply else (None, None)
    if kind == "error":
        raise worker.result[0]
