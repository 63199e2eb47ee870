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
NAMES = frozenset({*METHODS, *METHODS.values(), "t_start"})


class EpisodeLog:
    """The figures of every finished episode. They take 24 bytes each, since runs last for days.

    Attributes:
        steps: The steps that each env has taken.
    """

    def __init__(self, num_envs: int) -> None:
        self.steps, self._start = 0, time.time()
        self._episodes = [array.array("d") for _ in range(num_envs)]

    def add(self, env_id: int, total: float, length: int) -> dict[str, Any]:
        """Notes an episode, and returns its ``info["episode"]``."""
        seconds = time.time() - self._start
        self._episodes[env_id].extend((total, length, seconds))
        return {"r": round(total, 6), "l": length, "t": round(seconds, 6)}

    def add_reported(self, env_id: int, episode: Any) -> None:
        """Notes the ``info["episode"]`` that an env has written itself, if it is of that form."""
        if isinstance(episode, dict) and {"r", "l"} <= episode.keys():
            self.add(env_id, np.asarray(episode["r"]).item(), np.asarray(episode["l"]).item())

    def read(self, env_id: int, name: str) -> Any:
        """The attribute or the method of ``Monitor`` that has one of ``NAMES``."""
        if name in METHODS:
            return lambda: self.read(env_id, METHODS[name])
        figures = self._episodes[env_id]
        return {
            "episode_returns": figures[0::3].tolist(),
            "episode_lengths": list(map(int, figures[1::3])),
            "episode_times": figures[2::3].tolist(),
            "total_steps": self.steps,
            "t_start": self._start,
        }[name]
