"""Runs the trials of a save in a worker of their own, which is a fork where that is safe."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator, Sequence

from envloom._backends.process.commands import BuildOrder
from envloom._backends.process.launch import Forks, Fresh, Launcher, launcher_for
from envloom._backends.process.pool import ProcessPool
from envloom._backends.process.trial_process import Link, Starter, TrialProcess
from envloom._envs.recipe import Recipe
from envloom._envs.references import References
from envloom._runner.plan import Start
from envloom._runner.runner import OpenTrials
from envloom._util.errors import EnvError
from envloom._util.machine import process_status


def trials_for_worker(forks: Forks | None, order: BuildOrder) -> OpenTrials:
    """For envs in a worker. Their trials start in the same way as that worker did."""
    launcher = forks if order.payload is None else Fresh(lambda _: order.payload, None)
    assert launcher is not None
    return functools.partial(TrialProcess, [lambda _: _started(launcher, order)], order)


def starters(recipes: Sequence[Recipe], order: BuildOrder) -> list[Starter]:
    """For envs in the caller's own process. Their trials start from the program as it is now."""

    @contextlib.contextmanager
    def start(how: Start, folder: str) -> Iterator[Link]:
        launcher = launcher_for(recipes, References(recipes), how, None, for_trial=True)
        with contextlib.closing(launcher), _started(launcher, order) as link:
            yield link

    ways = [order.plan.start]
    if order.plan.start == "auto" and sys.platform == "linux":
        ways.append("fork")  # what makes a fork unsafe does no harm if the env never uses it
    return [functools.partial(start, how) for how in ways]


@contextlib.contextmanager
def _started(launcher: Launcher, order: BuildOrder) -> Iterator[Link]:
    pool = ProcessPool([order.ids], order.plan.timeout, launcher, spin=False)
    with contextlib.closing(pool):
        [worker] = pool.start_missing()
        try:
            yield _Worker(pool, launcher)
        finally:
            worker.end()  # it closes each instance after use, so it needs no grace


class _Worker:
    """The ``Link`` to the only worker of a pool."""

    def __init__(self, pool: ProcessPool, launcher: Launcher) -> None:
        self._pool, self._worker = pool, pool.workers[0]
        self.payload, self.mark = launcher.payload(self._worker.ids), self._worker.mailbox.mark

    def size_table(self, size: int) -> None:
        self._pool.table_memory(size).close()

    def post(self, message: bytes) -> None:
        self._pool.post(self._worker, message)

    def reply(self) -> bytes | None:
        replies: list[bytes] = []
        self._pool.take_replies(lambda _worker, _tag, reply: replies.append(reply))
        return replies[0] if replies else None

    def time_used(self) -> object:
        return process_status(self._worker.pid)[11:15]

    def end_stuck(self, fault: EnvError) -> str:
        return self._worker.end_stuck(fault).error.traceback
