"""What a worker does for each command: it builds a shard, steps it, and runs operations on it."""

from __future__ import annotations

import contextlib
import functools
import mmap
import pickle
import secrets
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from envloom._backends.process import inheritance, registry
from envloom._backends.process.launch import Forks, Fresh, Launcher
from envloom._backends.process.messages import Order, Report
from envloom._backends.process.trial_process import TrialProcess
from envloom._data.infos import pack
from envloom._data.layout import Array
from envloom._data.seeds import part_ways, seed_globals
from envloom._data.table import Table
from envloom._envs.recipe import Recipe, recipes_of
from envloom._runner import recovery, saving  # noqa: F401 (now, in case envloom is upgraded in mid-run)
from envloom._runner.building import initialise
from envloom._runner.loop import StepLoop
from envloom._runner.operations import Failure, Operation
from envloom._runner.plan import BatchSpec, Plan
from envloom._runner.runner import Runner
from envloom._state import scratch_files
from envloom._state.global_generators import GlobalGenerators
from envloom._util import imports, pickling
from envloom._util.errors import EnvError, UsageError, summary, traceback_of
from envloom._util.frozen import Frozen
from envloom._util.shared_memory import make_private


class Commands:
    """A method for each command. It returns the reply's payload.

    That is a parcel, or else a pickle of "value" or "error", that itself, and any new sources.
    """

    _ids: range
    _plan: Plan
    _table: Table
    _loop: StepLoop

    def __init__(self, mark: memoryview, table_fd: int, forks: Forks | None) -> None:
        self._mark, self._table_fd, self._forks = mark, table_fd, forks
        self._at_rest: GlobalGenerators | None = None  # since the last reset that seeded them
        self._drawn_from: list[str] = []  # before that
        self._module_count = 0
        self._runner: Runner | None = None
        self.unsent = b""  # a reply that did not fit the mailbox

    def handle(self, message: bytes) -> bytes:
        try:
            if not message:
                return pack(self._loop.step(None))
            command, *arguments = pickle.loads(message)
            reply: bytes = getattr(self, command)(*arguments)
            return reply
        except (EnvError, UsageError) as error:
            return pickle.dumps(
                ("error", (error, error.__cause__ and Failure.of(error.__cause__)), {})
            )

    def build(self, order: Order) -> bytes:
        self._ids, self._plan, ids = order.ids, order.plan, order.ids
        self._modules, self._sources = {*sys.modules, *order.sources}, dict(order.sources)
        imports.keep_sources(self._sources)
        if order.scratch is not None:
            inheritance.discard_writes()
            make_private()
            scratch_files.divert(order.scratch)
        self._follower = None if order.payload is None else order.payload.install()
        recipes, launcher = self._program(order)
        initialise(recipes[0], ids.start)
        seeded: list[GlobalGenerators] = []

        def before_each() -> None:
            registry.reassert()
            if not seeded:  # only now, since an import may seed them too
                entropy = order.entropy or [secrets.randbits(128) for _ in range(3)]
                seed_globals(order.seeds or [None], ids.start, entropy)
                seeded.append(GlobalGenerators())

        trials = functools.partial(
            TrialProcess,
            [lambda: contextlib.nullcontext(launcher)],
            Order(ids, order.plan, sources=self._sources),
        )
        self._runner = Runner(ids, recipes, order.plan, self._mark, trials, before_each)
        self._runner.drawn_from = self._global_draws
        if order.seeds is None:
            return b""
        spec = self._runner.build()
        try:
            pickled = pickling.dumps(spec)
        except Exception as error:
            raise EnvError(ids.start, f"has spaces that cannot be pickled: {error}") from error
        report = Report(pickled, self._unmatched(), seeded[0].moved())
        return pickle.dumps(("value", report, self._new_sources()))

    def unmatched(self) -> bytes:
        return pickle.dumps(("value", self._unmatched(), {}))

    def _unmatched(self) -> list[str]:
        return [] if self._follower is None else self._follower.unmatched()

    def _new_sources(self) -> dict[str, bytes]:
        """Those of the user's modules that have been imported since the last such reply."""
        if len(sys.modules) == self._module_count:
            return {}
        new, self._module_count = sys.modules.keys() - self._modules, len(sys.modules)
        self._modules |= new
        self._sources.update(sources := imports.user_sources(new))
        return sources

    def _program(self, order: Order) -> tuple[Sequence[Recipe], Launcher]:
        """This worker's recipes, and what starts its trials."""
        ids, payload = order.ids, order.payload
        if payload is None:
            assert self._forks is not None
            for generator in self._forks.generators if ids.start else ():
                part_ways(generator, ids.start)
            return recipes_of(self._forks.recipes, ids), self._forks
        launcher = Fresh(lambda _: payload, None)
        try:
            return pickling.adopt(payload.recipes), launcher
        except Exception as error:
            advice = "a worker must be able to import the modules that the factory uses"
            cause = f"could not be loaded ({summary(error)}): {advice}"
            raise EnvError(ids.start, cause, traceback_of(error)) from error

    def _global_draws(self) -> list[str]:
        return self._drawn_from or (self._at_rest.moved() if self._at_rest else [])

    def attach(self, pickled_spec: bytes) -> bytes:
        spec: BatchSpec = pickling.loads(pickled_spec)  # env 0's, whose key order is the batch's
        memory = mmap.mmap(self._table_fd, 0)
        self._table = Table(spec.table_format(self._plan.num_envs), memory)
        assert self._runner is not None
        self._runner.attach(spec, self._table)
        self._loop = self._runner.loop
        return b""

    def reset(self, listed: list[int] | None, seeds: list[Any], options: list[Frozen]) -> bytes:
        ids = _array(listed)
        whole = len(seeds) == len(self._ids)
        if not (self._at_rest is None or (whole and None not in seeds)):
            return pack(self._loop.reset(ids, seeds, options))
        self._drawn_from = self._global_draws()
        if whole:
            seed_globals(seeds, self._ids.start)
        try:
            return pack(self._loop.reset(ids, seeds, options))
        finally:
            self._at_rest = GlobalGenerators()

    def step(self, listed: list[int] | None, objects: list[list[Frozen]]) -> bytes:
        ids = _array(listed)
        for column, values in zip(self._table.objects_in, objects, strict=True):
            column[self._loop.span if ids is None else ids] = values
        return pack(self._loop.step(ids))

    def apply(self, listed: list[int] | None, operations: list[Operation[Any]]) -> bytes:
        assert self._runner is not None
        results = self._runner.apply(_array(listed), operations)
        return pickle.dumps(("value", results, self._new_sources()))

    def fetch(self) -> bytes:
        reply, self.unsent = self.unsent, b""
        return reply

    def echo(self, token: bytes) -> bytes:
        return token

    def close(self) -> None:
        if self._runner is not None:
            self._runner.close()


def _array(listed: list[int] | None) -> Array | None:
    return None if listed is None else np.array(listed, np.int64)
