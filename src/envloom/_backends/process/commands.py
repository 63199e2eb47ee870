"""The commands that a worker obeys, and the form of its replies.

A command is a call of a method of ``Commands``. The reply to it is one of three things:

- the packed objects of the rows that a step or a reset wrote, which are often none at all;
- a pickle of a value or of an error, for ``open_reply``;
- the caller's own bytes, for ``echo``.
"""

from __future__ import annotations

import mmap
import pickle
import secrets
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVarTuple

import numpy as np

from envloom._backends.process import registry, wire
from envloom._backends.process.payload import Payload
from envloom._data.infos import pack
from envloom._data.layout import Array
from envloom._data.seeds import reseed_fork, seed_globals
from envloom._data.table import Table
from envloom._envs.recipe import Recipe, recipes_of
from envloom._kernels.runner import KernelRunner
from envloom._runner.building import initialise
from envloom._runner.loop import StepLoop
from envloom._runner.operations import Failure, Operation
from envloom._runner.plan import BatchSpec, Plan
from envloom._runner.runner import OpenTrials, Runner
from envloom._state import scratch_files
from envloom._state.global_generators import GlobalGenerators
from envloom._util import imports, pickling
from envloom._util.errors import EnvError, UsageError, summary, traceback_of
from envloom._util.frozen import Frozen
from envloom._util.shared_memory import make_private

if TYPE_CHECKING:  # this module must also load on Windows
    from envloom._backends.process.launch import Forks

_Arguments = TypeVarTuple("_Arguments")

STEP_ALL = wire.frame(b"")  # the usual command, which is too frequent to be worth a pickle
PICKLED = pickle.PROTO  # how a value or an error begins. Packed objects never begin so.


def command(method: Callable[[Commands, *_Arguments], bytes], *arguments: *_Arguments) -> bytes:
    """The frame that makes a worker call this method of its ``Commands``."""
    return wire.frame(pickle.dumps((method.__name__, *arguments)))


def open_reply(reply: bytes) -> tuple[Any, dict[str, bytes]]:
    """Raises the error in a pickled reply, or returns its value and any new module sources."""
    value, sources, error, cause = pickle.loads(reply)
    if error is not None:
        raise error from (cause and cause.exception())
    return value, sources


def _pickled_reply(
    value: Any = None, sources: dict[str, bytes] | None = None, error: Exception | None = None
) -> bytes:
    cause = None if error is None or error.__cause__ is None else Failure.of(error.__cause__)
    return pickle.dumps((value, sources or {}, error, cause))


class BuildOrder(NamedTuple):
    """What a worker is to build.

    Attributes:
        payload: ``None`` for a fork, which has the caller's program already.
        seeds: The envs' seeds, from which the worker seeds its global generators. If this is
            ``None``, it builds nothing, and its envs start absent.
        entropy: Seeds the global generators if the envs have no seeds.
        sources: The text of the user's modules, as the first workers imported them. So a
            replacement runs the same code, even if the files have been edited since.
        scratch: For a trial process, the folder that takes all its writes.
    """

    ids: range
    plan: Plan
    payload: Payload | None = None
    seeds: Sequence[int | None] | None = None
    entropy: Sequence[int] = ()
    sources: Mapping[str, bytes] = {}
    scratch: str | None = None


class BuildReport(NamedTuple):
    """What a worker says once it has built its envs.

    Attributes:
        spec: A ``BatchSpec``, pickled apart, since its spaces may be of the script's own classes.
        unmatched: The names in modules whose values differ from the caller's.
        drawn_from: The global generators that the constructors drew from.
    """

    spec: bytes
    unmatched: list[str]
    drawn_from: list[str]


class Commands:
    """Lives in a worker. ``build`` comes first, then ``attach``, and then the others in any order.

    Args:
        forks: In a forked worker, the launcher that holds the caller's recipes.
        trials_for: Gives the way to open trials of the envs in an order.
        discard_writes: In a trial, cuts this process off from the files that it has inherited.

    Attributes:
        unsent: A reply that did not fit the mailbox, and waits for ``fetch``.
    """

    _ids: range
    _plan: Plan
    _table: Table
    _loop: StepLoop

    def __init__(
        self,
        mark: memoryview,
        table_fd: int,
        forks: Forks | None,
        trials_for: Callable[[BuildOrder], OpenTrials],
        discard_writes: Callable[[], None],
    ) -> None:
        self._mark, self._table_fd, self._forks = mark, table_fd, forks
        self._trials_for, self._discard_writes = trials_for, discard_writes
        # The global generators as the last reset that seeded them left them, and those that the
        # envs drew from before that reset.
        self._after_seeding: GlobalGenerators | None = None
        self._drawn_before: list[str] = []
        self._module_count = 0
        self._runner: Runner | None = None
        self.unsent = b""

    def handle(self, message: bytes) -> bytes:
        """Runs a command, and returns the reply."""
        try:
            if not message:
                return pack(self._loop.step(None))
            name, *arguments = pickle.loads(message)
            reply: bytes = getattr(self, name)(*arguments)
            return reply
        except (EnvError, UsageError) as error:
            return _pickled_reply(error=error)

    def build(self, order: BuildOrder) -> bytes:
        """Makes this process like the caller's, builds the envs, and gives a ``BuildReport``."""
        self._ids, self._plan, ids = order.ids, order.plan, order.ids
        self._modules, self._sources = {*sys.modules, *order.sources}, dict(order.sources)
        imports.keep_sources(self._sources)
        if order.scratch is not None:
            self._discard_writes()
            make_private()
            scratch_files.divert(order.scratch)
        self._matcher = None if order.payload is None else order.payload.install()
        recipes = self._recipes(order)
        initialise(recipes[0], ids.start)
        seeded: list[GlobalGenerators] = []

        def before_each() -> None:
            registry.reassert()
            if not seeded:  # as late as possible, since an import may seed the generators too
                entropy = order.entropy or [secrets.randbits(128) for _ in range(3)]
                seed_globals(order.seeds or [None], ids.start, entropy)
                seeded.append(GlobalGenerators())

        trials = self._trials_for(BuildOrder(ids, order.plan, order.payload, sources=self._sources))
        self._runner = KernelRunner(ids, recipes, order.plan, self._mark, trials, before_each)
        self._runner.drawn_from = self._global_draws
        if order.seeds is None:
            return b""
        spec = self._runner.build()
        try:
            pickled = pickling.dumps(spec)
        except Exception as error:
            raise EnvError(ids.start, f"has spaces that cannot be pickled: {error}") from error
        report = BuildReport(pickled, self._unmatched(), seeded[0].moved())
        return _pickled_reply(report, self._new_sources())

    def attach(self, pickled_spec: bytes) -> bytes:
        """Maps the table. Its layout comes from the batch's spec, with env 0's order of keys."""
        spec: BatchSpec = pickling.loads(pickled_spec)
        memory = mmap.mmap(self._table_fd, 0)
        self._table = Table(spec.table_format(self._plan.num_envs), memory)
        assert self._runner is not None
        self._runner.attach(spec, self._table)
        self._loop = self._runner.loop
        return b""

    def reset(self, own: list[int] | None, seeds: list[int | None], options: list[Frozen]) -> bytes:
        """A reset of the whole shard also seeds the global generators, if it is first or seeded."""
        ids = _array(own)
        whole = len(seeds) == len(self._ids)
        if not (self._after_seeding is None or (whole and None not in seeds)):
            return pack(self._loop.reset(ids, seeds, options))
        self._drawn_before = self._global_draws()
        if whole:
            seed_globals(seeds, self._ids.start)
        try:
            return pack(self._loop.reset(ids, seeds, options))
        finally:
            self._after_seeding = GlobalGenerators()

    def step(self, own: list[int] | None, objects: list[list[Frozen]]) -> bytes:
        """The actions are in the table, but for those that are ``objects``."""
        ids = _array(own)
        for column, values in zip(self._table.objects_in, objects, strict=True):
            column[self._loop.span if ids is None else ids] = values
        return pack(self._loop.step(ids))

    def apply(self, own: list[int] | None, operations: Sequence[Operation[Any]]) -> bytes:
        assert self._runner is not None
        results = self._runner.apply(_array(own), operations)
        return _pickled_reply(results, self._new_sources())

    def unmatched(self) -> bytes:
        """Gives the names in modules whose values differ from the caller's."""
        return _pickled_reply(self._unmatched())

    def fetch(self) -> bytes:
        reply, self.unsent = self.unsent, b""
        return reply

    def echo(self, token: bytes) -> bytes:
        return token

    def close(self) -> None:
        if self._runner is not None:
            self._runner.close()

    def _unmatched(self) -> list[str]:
        return [] if self._matcher is None else self._matcher.unmatched()

    def _new_sources(self) -> dict[str, bytes]:
        """The text of the user's modules that have been imported since this was last called."""
        if len(sys.modules) == self._module_count:
            return {}
        new, self._module_count = sys.modules.keys() - self._modules, len(sys.modules)
        self._modules |= new
        self._sources.update(sources := imports.user_sources(new))
        return sources

    def _recipes(self, order: BuildOrder) -> Sequence[Recipe]:
        ids, payload = order.ids, order.payload
        if payload is None:
            assert self._forks is not None
            for generator in self._forks.generators if ids.start else ():
                reseed_fork(generator, ids.start)
            return recipes_of(self._forks.recipes, ids)
        try:
            recipes: list[Recipe] = pickling.adopt(payload.recipes)
        except Exception as error:
            advice = "a worker must be able to import the modules that the factory uses"
            cause = f"could not be loaded ({summary(error)}): {advice}"
            raise EnvError(ids.start, cause, traceback_of(error)) from error
        return recipes

    def _global_draws(self) -> list[str]:
        """The global generators that the envs have drawn from as they played."""
        return self._drawn_before or (self._after_seeding.moved() if self._after_seeding else [])


def _array(own: list[int] | None) -> Array | None:
    return None if own is None else np.array(own, np.int64)
