"""Chooses and starts the back end of a batch. A new one gets a name and a branch here."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, get_args

from envloom._backends import windows
from envloom._backends.compiled.choice import choose
from envloom._backends.protocol import Backend
from envloom._backends.ray.options import checked_options
from envloom._backends.serial import SerialBackend
from envloom._backends.threads import ThreadsBackend
from envloom._data.seeds import for_constructors
from envloom._envs.recipe import Recipe
from envloom._kernels import families
from envloom._runner.plan import Plan
from envloom._state.global_generators import GlobalGenerators
from envloom._util import machine
from envloom._util.arguments import one_of, positive
from envloom._util.errors import UsageError
from envloom._util.machine import available_memory, usable_cores

BackendName: TypeAlias = Literal["auto", "serial", "threads", "process", "compiled", "ray"]
# "auto" takes workers if there is a timeout, and "compiled" refuses one in its own words.
_TAKE_A_TIMEOUT = ("auto", "process", "compiled", "ray")


class Choice:
    """Checks the arguments at once, and starts a back end when asked.

    Attributes:
        journalled: The batch needs a journal. A back end that can read an env's state at any
            moment, as the compiled one can, needs none.
    """

    def __init__(
        self, name: Any, workers: Any, ray_options: Any, recipes: Sequence[Recipe], plan: Plan
    ) -> None:
        one_of(name, "backend", get_args(BackendName))
        count = usable_cores() if workers is None else positive(workers, "workers")
        if machine.WINDOWS:
            windows.refuse_workers(name, plan)
        if plan.timeout is not None and name not in _TAKE_A_TIMEOUT:
            raise UsageError(
                'timeout needs backend="process": nothing can stop a stuck env in the caller\'s '
                "process"
            )
        if plan.start == "fork" and (name == "ray" or sys.platform != "linux"):
            raise UsageError('start="fork" needs Linux, and workers on this machine')
        self._recipes, self._plan = recipes, plan
        self._ray = checked_options(ray_options, name, workers)
        if name == "threads" and (why := _against_threads(recipes, plan)):
            raise UsageError(f'backend="threads" {why}: use backend="auto"')
        self._compiled = None
        if name in ("auto", "compiled"):
            self._compiled = choose(recipes, plan, name == "compiled", workers)
        needs_workers = plan.timeout is not None or plan.restart or recipes[0].worker_init
        alone = plan.num_envs == 1 and not needs_workers
        is_free = (name, workers, plan.start, plan.record) == ("auto", None, "auto", None)
        # On more cores, threads are unmeasured, and a reset in Python would hold up more of them.
        self._may_stay = is_free and count <= 2 and not _against_threads(recipes, plan)
        self._name = ("serial" if alone else "process") if name == "auto" else name
        if machine.WINDOWS and self._name == "process" and self._compiled is None:
            self._name = "threads" if count > 1 and _gains_by_threads(recipes, plan) else "serial"
            if self._name == "serial":
                windows.warn_of_serial(plan, workers, recipes[0].worker_init is not None)
        self._workers = min(count, plan.num_envs)
        self.journalled = self._compiled is None

    def start(self, seeds: list[int | None], isolate_random: bool) -> Backend:
        plan = dataclasses.replace(self._plan, memory=available_memory())
        if self._compiled is not None:  # a kernel draws from its env's generator alone
            return self._compiled(plan)
        if isolate_random:
            entropy = GlobalGenerators().entropy()[0] if None in seeds else 0
            plan = dataclasses.replace(plan, build_seeds=for_constructors(seeds, entropy))
        name, recipe = self._name, self._recipes[0]
        # A worker_init may have to run before the env's module is imported.
        if name == "process" and plan.kernels and plan.start != "fresh" and not recipe.worker_init:
            stock = families.prepare(recipe, plan.num_envs)
            if stock is not None and self._may_stay:
                name = stock.fastest_backend(plan.num_envs)
            if name == "threads" and recipe.kwargs.get("render_mode"):
                name = "process"  # only workers draw their envs at the same time
        if name == "serial":
            return SerialBackend(self._recipes, plan, interruptible=self._name == "serial")
        if name == "threads":
            return ThreadsBackend(self._recipes, dataclasses.replace(plan, threads=self._workers))
        if name == "process":
            from envloom._backends.process.backend import ProcessBackend  # POSIX only

            return ProcessBackend(self._recipes, plan, seeds, self._workers)
        assert self._ray is not None, f"the back end {self._name} has no branch here"
        from envloom._backends.ray.backend import RayBackend  # imports Ray

        return RayBackend(self._recipes, plan, seeds, self._ray)


def _gains_by_threads(recipes: Sequence[Recipe], plan: Plan) -> bool:
    """Whether threads are better than the serial back end, where there are no workers."""
    if plan.record is not None or _against_threads(recipes, plan):
        return False
    stock = families.prepare(recipes[0], plan.num_envs)
    if stock is None or stock.kernel is None:
        return False
    return stock.fastest_backend(plan.num_envs) != "serial"


def _against_threads(recipes: Sequence[Recipe], plan: Plan) -> str | None:
    """Why one compiled call in the caller's process cannot step this batch, if it cannot."""
    if plan.timeout is not None or plan.restart or recipes[0].worker_init is not None:
        return "has no workers for a timeout, restarts or a worker_init"
    if not (plan.kernels and len(recipes) == 1 and families.may_hold(recipes[0], plan.num_envs)):
        return "needs two or more envs of one id that has a kernel, with no wrappers"
    return None
