"""What a back end is given, and what it must do."""

from __future__ import annotations

import dataclasses
import enum
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias, cast

from envloom._backends.process.payload import Payload
from envloom._data.layout import Array, Layout, Space, same_space
from envloom._data.rows import Rows
from envloom._data.spaces import widest
from envloom._data.table import Format
from envloom._render.recording import Record
from envloom._state.attributes import Attributes
from envloom._util.errors import EnvError, UsageError
from envloom._util.frozen import Frozen

Start: TypeAlias = Literal["auto", "fork", "fresh"]


@dataclass(frozen=True)
class Plan:
    """The settings that hold for all envs of a batch."""

    num_envs: int
    autoreset: bool
    check_nan: bool
    levels: Sequence[int] | None
    timeout: float | None
    memory: int  # bytes that the batch may take
    restart: bool = False  # faults are reported in the results; see Backend
    record: Record | None = None
    start: Start = "auto"
    build_seeds: Mapping[int, int] | None = None  # under isolate_random: each constructor's


def shards(num_envs: int, workers: int) -> list[range]:
    """The envs of each worker."""
    edges = [-(-num_envs * k // workers) for k in range(workers + 1)]
    return list(itertools.starmap(range, itertools.pairwise(edges)))


class Order(NamedTuple):
    """What a worker is to build.

    Attributes:
        payload: ``None`` for a fork, which has the caller's program already.
        seeds: Its envs', for its global generators; ``None`` if they are to start absent.
        entropy: For its global generators, if its envs have no seeds.
        sources: Those of the user's modules, as the first workers imported them.
        scratch: For a trial, the folder that takes all its writes.
    """

    ids: range
    plan: Plan
    payload: Payload | None = None
    seeds: Sequence[int | None] | None = None
    entropy: Sequence[int] = ()
    sources: Mapping[str, bytes] = {}
    scratch: str | None = None


class Report(NamedTuple):
    """What a worker says once it has built its envs.

    Attributes:
        survey: Pickled, since its spaces may be of the script's classes.
        unmatched: The names in modules that differ from the caller's.
        drawn_from: The global generators that the constructors drew from.
    """

    spec: bytes
    unmatched: list[str]
    drawn_from: list[str]


@dataclass(frozen=True)
class BatchSpec:
    """What an env turned out to be, once built."""

    env_id: int
    observation_space: Space
    action_space: Space
    settings: dict[str, Any]

    def layouts(self) -> tuple[Layout, Layout]:
        return Layout(self.observation_space, "obs"), Layout(self.action_space, "action")

    def table_format(self, num_envs: int) -> Format:
        obs, action = self.layouts()
        return Format(obs, action, num_envs)

    def joined(self, env_id: int, observation_space: Space, action_space: Space) -> BatchSpec:
        """With another env's spaces, which may differ only in the bounds of observations."""
        space = widest(self.observation_space, observation_space)
        for kind, ours, theirs, fit in (
            ("observation", self.observation_space, observation_space, space is not None),
            (
                "action",
                self.action_space,
                action_space,
                same_space(self.action_space, action_space),
            ),
        ):
            if not fit:
                raise UsageError(
                    f"the envs of a batch need equal spaces, but env {self.env_id} has the {kind} "
                    f"space {ours} and env {env_id} has {theirs}"
                )
        return dataclasses.replace(self, observation_space=cast(Space, space))


@dataclass(frozen=True)
class Failure:
    """An exception from ``call``, ``get_attr`` or ``set_attr``, which is no fault."""

    error: Frozen
    summary: str
    traceback: str


class _Lost(enum.Enum):
    LOST = 0


LOST = _Lost.LOST  # the result of an operation on an env that has gone with its worker


class Loss(NamedTuple):
    """Why a worker ended, or an env failed."""

    error: EnvError
    outside: bool  # it may well have been killed from outside
    in_call: bool  # the error's env was in a call of its own


class Renewal(NamedTuple):
    """What a new instance gets, when an env cannot be brought back."""

    options: Frozen
    autoreset: bool
    given: dict[str, Frozen]
    wrappers: Attributes


class Backend(Protocol):
    """Carries calls to the envs. ``VecEnv`` has checked every argument.

    ``ids`` is ``None`` for the whole batch, and results follow its order. Once a method has
    raised, only ``recover`` and ``close`` may be called.

    With ``Plan.restart``, a fault raises nothing. An env for which a call did not complete gets a
    row with ``FAULT``, or the result ``LOST``. A lost worker is replaced before the next call, by
    one whose envs are all absent: calls on them fail likewise until they are restored or renewed.
    """

    name: str
    spec: BatchSpec

    @property
    def worker_pids(self) -> list[int]: ...

    def reset(
        self, ids: Array | None, seeds: Sequence[int | None], options: Sequence[Frozen]
    ) -> Rows:
        """Starts an episode. The options hold for later, automatic resets too."""

    def step(self, ids: Array | None, actions: Sequence[Array]) -> Rows: ...

    def send(self, ids: Array | None, actions: Sequence[Array]) -> None:
        """Starts a step. It keeps no reference to ``actions``, and raises no env's fault."""

    def recv(self, min_envs: int) -> Rows:
        """The rows that are ready, in id order, once there are at least ``min_envs``."""

    def apply(self, operation: str, ids: Array | None, values: Sequence[Any]) -> list[Any]:
        """Runs an operation on each env, with that env's value.

        It is ``"options"``, with frozen options; ``"level"``, with the next episode's;
        ``"autoreset"``, with a bool; or one of ``operations.OPERATIONS``, with a name and a frozen
        value. ``host.Host`` has the operations of recovery.
        """

    def losses(self) -> list[Loss]:
        """The workers that were lost since the last call of this, under ``Plan.restart``."""

    def recover(self) -> list[int]:
        """Drops all that is under way, and returns the envs that had to be built again."""

    def close(self) -> None: ...


class Concurrent(Backend, Protocol):
    """A back end whose envs step while the caller does something else."""

    def recv_only(self, ids: Array) -> Rows:
        """The rows of these envs, which are in flight and in id order. Others stay in flight."""
