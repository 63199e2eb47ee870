"""Everything that the caller knows about the envs of a batch. It outlives any worker."""

from __future__ import annotations

from dataclasses import dataclass, field

from envloom._batch.env_settings import EnvSettings
from envloom._batch.env_status import EnvStatus
from envloom._data.normalize.scaler import Scaling
from envloom._data.seeds import Seeds
from envloom._state.journal import Journal


@dataclass
class Records:
    status: EnvStatus
    seeds: Seeds
    settings: EnvSettings
    journal: Journal | None = None  # None for a back end that can give an env's state at any time
    scaler: Scaling | None = None  # None unless the batch normalises
    # With agents that the env makes up: the keys of their groups, in the order of first sight.
    made_up_groups: list[str] = field(default_factory=list)
