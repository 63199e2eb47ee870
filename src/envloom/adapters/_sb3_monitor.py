"""What SB3's ``Monitor`` would keep for each env that has none."""

from __future__ import annotations

import array
import time
from typing import Any

import numpy as np

# Each method of Monitor, and the attribute that it returns.
METHODS = {
    "get_episode_rewards": "episode_returns",
    "get_episode_lengths": "episode_lengths",
    "get_episode_times": "episode_times",
    "get_total_steps": "total_steps",
}
ATTRIBUTES = frozenset({*METHODS.values(), "t_start"})
NAMES = ATTRIBUTES | METHODS.keys()
_LISTS = {"episode_returns": "d", "episode_lengths": "q", "episode_times": "d"}  # with typecodes


class EpisodeLog:
    """The figures of every finished episode. They take 24 bytes each, since runs last for days.

    Attributes:
        steps: The steps that each env has taken.
    """

    def __init__(self, num_envs: int) -> None:
        self.steps = 0
        self._starts, self._steps_before = [time.time()] * num_envs, [0] * num_envs
        self._lists: list[dict[str, array.array[Any]]] = [
            {k: array.array(v) for k, v in _LISTS.items()} for _ in range(num_envs)
        ]

    def add(self, env_id: int, total: float, length: int) -> dict[str, Any]:
        """Notes an episode, and returns its ``info["episode"]``."""
        seconds = time.time() - self._starts[env_id]
        lists = self._lists[env_id]
        lists["episode_returns"].append(total)
        lists["episode_lengths"].append(int(length))
        lists["episode_times"].append(seconds)
        return {"r": round(total, 6), "l": length, "t": round(seconds, 6)}

    def add_reported(self, env_id: int, episode: Any) -> None:
        """Notes the ``info["episode"]`` that an env has written itself, if it is of that form."""
        if isinstance(episode, dict) and {"r", "l"} <= episode.keys():
            self.add(env_id, np.asarray(episode["r"]).item(), np.asarray(episode["l"]).item())

    def read(self, env_id: int, name: str) -> Any:
        """The attribute or the method of ``Monitor`` that has one of ``NAMES``."""
        if name in METHODS:
            return lambda: self.read(env_id, METHODS[name])
        if name in _LISTS:
            return self._lists[env_id][name].tolist()
        return (
            self._starts[env_id] if name == "t_start" else self.steps - self._steps_before[env_id]
        )

    def write(self, env_id: int, name: str, value: Any) -> None:
        """Sets one of ``ATTRIBUTES``."""
        if name in _LISTS:
            self._lists[env_id][name] = array.array(_LISTS[name], value)
        elif name == "t_start":
            self._starts[env_id] = value
        else:
            self._steps_before[env_id] = self.steps - value
