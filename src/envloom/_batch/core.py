"""The parts of a ``VecEnv``, for the rollouts, adapters and servers that are built on one."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from envloom._batch.actions import ActionChecker, ActionSampler
from envloom._batch.checkpoint import Checkpoints
from envloom._batch.session import Session
from envloom._batch.snapshots import LocalSnapshots, Snapshots
from envloom._data.layout import Array
from envloom._data.reader import Reader
from envloom._runner.operations import EnvOperation
from envloom._state.identity import registered
from envloom._util.errors import UsageError

_T = TypeVar("_T")


class BatchCore:
    """``vec_env.core_of`` gives a batch's core. ``env_ids`` is always as the user gave it.

    Attributes:
        reader: Makes the fields of a ``Step`` from raw rows.
        description: What ``describe()`` gives.
    """

    def __init__(
        self,
        session: Session,
        reader: Reader,
        description: dict[str, Any],
        identity: dict[str, Any] | None = None,
    ) -> None:
        """``identity`` is what a checkpoint must match. Without it, the batch cannot be saved."""
        self.session, self.reader, self.description = session, reader, description
        self.status, self.records = session.status, session.records
        self.supervisor, self.guard = session.supervisor, session.supervisor.guard
        self._identity, num_envs = identity, len(session.status.every)
        self._registered = registered(identity["env"]) if identity else {}  # it may change later
        self.checker = ActionChecker(reader.action_layout, num_envs)
        self.sampler = ActionSampler(reader.action_layout, num_envs, reader.arrays)
        self.sampler.seed(self.records.seeds.for_actions())

    def move(self, call: Callable[..., _T], *arguments: Any) -> _T:
        """Makes a call that returns rows. If an interrupt loses them, the batch is paused."""
        moves = self.status.moves
        try:
            return self.guard.run(call, *arguments)
        except BaseException:
            self.supervisor.pause_if_moved(moves)
            raise

    def checked_step(self, actions: Any, env_ids: Any) -> tuple[Array | None, list[Array]]:
        """Returns the envs to step, and a column of actions for each leaf of the space."""
        self.supervisor.require_open()
        ids = self.status.to_step(env_ids)
        try:
            return ids, self.checker.batch(actions, self.status.as_array(ids))
        except UsageError as error:
            raise UsageError(f"{error}{self.status.idle_note()}") from None

    def at_rest(self, env_ids: Any) -> Array | None:
        """Returns the given envs, or by default all. None of them may be in flight."""
        self.supervisor.require_open()
        return self.status.at_rest(env_ids)

    def action_mask(self, env_ids: Any) -> Any:
        """The latest mask of these envs as a NumPy array, or ``None`` if they have none."""
        self.supervisor.require_open()
        return self.reader.on_host.action_mask(self.status.latest(env_ids))

    def ask(self, env_ids: Any, operation: EnvOperation) -> list[Any]:
        return self.guard.run(lambda: self.session.ask(self.at_rest(env_ids), operation))

    def stop_autoreset(self) -> None:
        """From now on, the batch acts as if it had been made with ``autoreset=False``."""
        self.at_rest(None)
        self.session.stop_autoreset()
        self.description["autoreset"] = False

    @functools.cached_property
    def snapshots(self) -> Snapshots:
        """``connect`` sets this, since its batch has no identity."""
        assert self._identity is not None
        layers, actions = self.description["layers"], self.reader.action_layout
        return LocalSnapshots(self.session, self._identity, self._registered, layers, actions)

    def checkpoints(self) -> Checkpoints:
        self.supervisor.require_open()
        if self._identity is None:
            raise UsageError("a batch that lives in a server has no checkpoints")
        return Checkpoints(self.session, self.sampler, self._identity)
