"""What a built-in engine tells the stepping loop, beyond Gymnasium's API."""

from __future__ import annotations

from typing import Any

import gymnasium

from envloom._data.layout import Array


class Engine(gymnasium.Env[Any, Any]):
    """A Gymnasium env, so that wrappers work on it. The loop talks to it past those wrappers.

    A module of engines offers ``names() -> list[str]``, which imports nothing heavy, and
    ``recipe(game, kwargs, autoreset, levels) -> Recipe``, which raises ``UsageError`` for a bad
    game, argument or level, or a missing extra.

    Attributes:
        score: The raw total of the game so far, if that is not the sum of the episode's rewards.
        game_goes_on: The last step ended the episode by a lost life, and the game is not over.
        resume: Set by the loop before an automatic reset that must go on with the same game.
            Any other reset starts a new game. ``reset`` clears it.
        level: The level that the last reset began, or ``None`` for an engine that has no levels.
            One that has them starts at -1.
        next_level: Set by the loop before a reset that must begin this level. Otherwise the
            engine draws one, as its seed decides. ``reset`` clears it.
    """

    score: float | None = None
    game_goes_on: bool = False
    resume: bool = False
    level: int | None = None
    next_level: int | None = None

    def draw_into(self, row: Array) -> None:
        """With no wrapper on it, an engine may write observations to ``row`` and return that."""

    def settings(self) -> dict[str, Any]:
        """Plain values for ``describe()``, with ``time_limit``, ``frame_skip``, ``clip_reward``."""
        raise NotImplementedError
