"""What a back end is given, and what it must do."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from envloom._errors import UsageError
from envloom._frozen import Frozen
from envloom._layout import Array, Layout, Space, same_space
from envloom._rows import Rows
from envloom._sources.recipe import Recipe
from envloom._table import Format


@dataclass(frozen=True)
class Plan:
    """The settings that hold for all envs of a batch."""

    num_envs: int
    autoreset: bool
    check_nan: bool
    levels: Sequence[int] | None
    timeout: float | None
    memory: int  # bytes that the batch may take


@dataclass(frozen=True)
class Survey:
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

    def require_same(self, env_id: int, observation_space: Space, action_space: Space) -> None:
        for kind, ours, theirs in (
            ("observation", self.observation_space, observation_space),
            ("action", self.action_space, action_space),
        ):
            if not same_space(ours, theirs):
                raise UsageError(
                    f"the envs of a batch need equal spaces, but env {self.env_id} has the {kind} "
                    f"space {ours} and env {env_id} has {theirs}"
                )


@dataclass(frozen=True)
class Failure:
    """An exception from ``call``, ``get_attr`` or ``set_attr``, which is no fault."""

    error: Frozen
    summary: str
    traceback: str


class Backend(Protocol):
    """Carries calls to the envs. ``VecEnv`` has checked every argument.

    ``ids`` is ``None`` for the whole batch, and results follow its order. Once a method has
    raised, only ``recover`` and ``close`` may be called.
    """

    name: str
    survey: Survey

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
        value.
        """

    def recover(self) -> list[int]:
        """Drops all that is under way, and returns the envs that had to be built again."""

    def close(self) -> None: ...


def recipes_of(recipes: Sequence[Recipe], ids: range) -> list[Recipe]:
    """A recipe for each of ``ids``, from one for all envs or one for each."""
    return [recipes[0]] * len(ids) if len(recipes) == 1 else list(recipes[ids.start : ids.stop])
