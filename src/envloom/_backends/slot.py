"""One env of a shard, and what the stepping loop keeps for it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from envloom._backends.protocol import Plan
from envloom._backends.watch import PHASES, Phase
from envloom._frozen import Frozen
from envloom._layout import Array
from envloom._levels import LevelDraws
from envloom._sources.engine import Engine
from envloom._sources.layers import past_stock_wrappers
from envloom._sources.recipe import GymEnv

_NO_LIMIT = 2**62


@dataclass(slots=True, init=False)
class Slot:
    id: int
    env: GymEnv
    engine: Engine | None
    draws: LevelDraws | None
    options: Frozen
    autoreset: bool
    total: float  # of the episode so far
    length: int
    stepping: int  # its mark while it steps
    vector: Any  # see ObsWriter.vectors
    row: Array | None  # its observation in the table, where an engine may draw
    target: GymEnv  # the layer that the loop steps
    limit: int  # the length at which the loop truncates, in place of a skipped TimeLimit
    _time_limit: Any

    def __init__(self, env_id: int, env: GymEnv, vector: Any, plan: Plan) -> None:
        self.id, self.env, self.autoreset = env_id, env, plan.autoreset
        self.engine = env.unwrapped if isinstance(env.unwrapped, Engine) else None
        self.draws = None if plan.levels is None else LevelDraws(plan.levels)
        self.options, self.total, self.length = None, 0.0, 0
        self.stepping = env_id * PHASES + int(Phase.STEP)
        self.vector = vector if self.engine is None else None
        self.row = None
        self.target, self.limit, self._time_limit = env, _NO_LIMIT, None

    def take_short_cut(self) -> None:
        """Steps past Gymnasium's stock wrappers from now on, where that changes nothing."""
        self.leave_short_cut()
        if self.engine is None:  # an engine's length runs on across lives, and a TimeLimit's not
            self.target, self._time_limit = past_stock_wrappers(self.env, self.length)
            if self._time_limit is not None:
                self.limit = self._time_limit._max_episode_steps

    def leave_short_cut(self) -> None:
        """Brings the wrappers up to date. It must come before anything else looks at the env."""
        if self._time_limit is not None:
            self._time_limit._elapsed_steps = self.length
        self.target, self.limit, self._time_limit = self.env, _NO_LIMIT, None
