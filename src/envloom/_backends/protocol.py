"""What a back end must do. ``tests/backends/test_conformance.py`` holds each one to it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeVar

from envloom._data.layout import Array
from envloom._data.rows import Rows
from envloom._runner.operations import Lost, Operation
from envloom._runner.plan import BatchSpec
from envloom._util.errors import EnvError
from envloom._util.frozen import Frozen

_T = TypeVar("_T")


class Backend(Protocol):
    """Carries calls to the envs, wherever they live. ``VecEnv`` has checked every argument.

    ``ids`` is an int64 array of env ids, or ``None`` for the whole batch. Results are in its order.
    ``actions`` has a column for each leaf of the action space. Once a method has raised anything
    but ``Rejected``, only ``recover`` and ``close`` may be called.

    With ``Plan.restart``, a fault raises nothing. An env whose call did not complete gets a row
    with ``FAULT``, or the result ``LOST``. A lost worker is replaced before the next call. The new
    one's envs are absent, so calls on them fail in the same way until they are restored or renewed.

    Attributes:
        name: As ``describe()`` gives it.
        has_runners: Each env is a Python object in a ``Runner``, so any value can be sent to it.
        interruptible: A call may block in this thread for any time, so Ctrl-C must cut into it.
            If false, what a signal handler raises is held until the call ends or waits.
    """

    name: str
    spec: BatchSpec
    has_runners: bool
    interruptible: bool

    @property
    def worker_pids(self) -> list[int]:
        """Empty if it has no workers. A back end that has some must be ``Concurrent`` too."""

    def reset(
        self, ids: Array | None, seeds: Sequence[int | None], options: Sequence[Frozen]
    ) -> Rows:
        """Starts an episode in each env. Its options hold for later, automatic resets too."""

    def step(self, ids: Array | None, actions: Sequence[Array]) -> Rows: ...

    def send(self, ids: Array | None, actions: Sequence[Array]) -> None:
        """Starts a step. It keeps no reference to ``actions``, and raises no env's fault."""

    def recv(self, min_envs: int) -> Rows:
        """Waits until at least ``min_envs`` rows are ready, and returns all that are, by id."""

    def apply(self, ids: Array | None, operations: Sequence[Operation[_T]]) -> list[_T | Lost]:
        """Runs one operation on each env. They are all of one class."""

    def losses(self) -> list[Loss]:
        """With ``Plan.restart``: the workers that were lost since this was last called."""

    def recover(self) -> list[int]:
        """Drops all that is under way, and returns the envs that had to be built again."""

    def close(self) -> None: ...


class Concurrent(Backend, Protocol):
    """A back end with workers, whose envs step while the caller does something else."""

    def recv_only(self, ids: Array) -> Rows:
        """Waits for these envs, which are in flight and in id order. Others stay in flight."""


class Loss(NamedTuple):
    """Why a worker ended, or an env failed."""

    error: EnvError
    outside: bool  # the worker may well have been killed from outside
    in_call: bool  # the env that the error names was in a call at the time


class Rejected(Exception):
    """A back end turned a call down, and no env moved. The user gets it as a ``UsageError``."""


def shards(num_envs: int, workers: int) -> list[range]:
    """The ids of each worker's envs."""
    edges = [-(-num_envs * k // workers) for k in range(workers + 1)]
    return list(itertools.starmap(range, itertools.pairwise(edges)))
