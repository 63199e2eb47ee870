"""What a runner is told about its batch, and what it reports once it has built the envs."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NoReturn, TypeAlias

from envloom._data.layout import Layout, Space
from envloom._data.spaces import same_space, widest
from envloom._data.table import Format
from envloom._render.recording import Record
from envloom._util.errors import UsageError

Start: TypeAlias = Literal["auto", "fork", "fresh"]


@dataclass(frozen=True)
class Plan:
    """The checked arguments of ``make_vec`` that hold for every env of the batch."""

    num_envs: int
    autoreset: bool
    check_nan: bool
    levels: Sequence[int] | None
    timeout: float | None
    memory: int  # bytes that the batch may take
    restart: bool = False  # on_fault="restart": a fault is reported in the results, and not raised
    record: Record | None = None
    start: Start = "auto"
    kernels: bool = True
    threads: int = 1  # the most that may share a runner's step of held envs
    build_seeds: Mapping[int, int] | None = None  # with isolate_random: each constructor's seed


@dataclass(frozen=True)
class BatchSpec:
    """The spaces of a batch, and the settings of its first env, which has the id ``env_id``."""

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
        """A spec that covers one more env, whose spaces may differ only in observation bounds."""

        def refuse(kind: str, ours: Space, theirs: Space) -> NoReturn:
            raise UsageError(
                f"the envs of a batch need equal spaces, but env {self.env_id} has the {kind} "
                f"space {ours} and env {env_id} has {theirs}"
            )

        space = widest(self.observation_space, observation_space)
        if space is None:
            refuse("observation", self.observation_space, observation_space)
        if not same_space(self.action_space, action_space):
            refuse("action", self.action_space, action_space)
        return dataclasses.replace(self, observation_space=space)
