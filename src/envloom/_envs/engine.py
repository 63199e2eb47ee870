"""The base class of built-in envs. ``catalogue.py`` says how to add a family of them."""

from __future__ import annotations

from typing import Any

import gymnasium

from envloom._data.layout import Array


class Engine(gymnasium.Env[Any, Any]):
    """A built-in env, which tells the step loop more than Gymnasium's API can.

    The loop (``_runner/loop.py``) calls ``step`` and ``reset`` through the user's wrappers, as for
    any env. It uses the members below directly, past those wrappers. Only ``settings`` is required.

    - **Once, before the first reset**, it calls ``draw_into``, if the engine has no wrapper and its
      observation is one array.
    - **Before each reset** it sets ``resume``, and ``next_level`` if it has drawn a level.
    - **After each reset** it reads ``level``.
    - **After each step** it reads ``score``, and if the episode has ended, ``game_goes_on``.

    The rest of envloom also treats an engine in its own way:

    - **Saving** ignores its attributes. It uses ``get_state() -> bytes`` and ``set_state(bytes)``,
      which must cover the engine's whole future, and ``set_state`` must need no reset before it.
      ``engine_state.py`` has a format for them. If ``get_state`` is missing or raises, a save
      replays every step since the engine was built, and so needs a seed.
    - **Snapshots** of an engine with no wrapper are its ``get_state``, which a restore gives to the
      live engine. So ``set_state`` must work at any moment.
    - **Pictures** come from a plain call of ``render()``. It must return uint8 ``[H, W, 3]`` and
      leave the future as it is. Declare ``render_mode = "rgb_array"``, and ``render_modes`` and
      ``render_fps`` in ``metadata``.

    Attributes:
        score: The game's raw total so far, which the loop reports as ``episode_return``. With
            ``None``, the loop adds up the rewards.
        game_goes_on: The last step ended the episode by a lost life. Unless that step was also
            truncated, the row is then not ``episode_over``, and the episode's length, its level and
            its recording carry on after the automatic reset.
        resume: True only for the automatic reset after such a step, which must go on with the same
            game. Any other reset starts a new game. ``reset`` must clear it.
        level: The level that the last reset began, which becomes ``Step.level``. An engine with
            levels of its own starts at -1. With ``None``, a drawn level is passed as reset's seed.
        next_level: The level that this reset must begin. With ``None``, the engine chooses one, as
            its seed decides. ``reset`` must clear it.
        version: That of its simulator. A snapshot from another version is tried before it is used.
    """

    version: str = ""
    score: float | None = None
    game_goes_on: bool = False
    resume: bool = False
    level: int | None = None
    next_level: int | None = None

    def draw_into(self, row: Array) -> None:
        """Offers the engine its row of the batch's observations, to save a copy at each step.

        An engine that takes the offer copies its present observation there, writes every later one
        there, and returns ``row`` itself. The row is contiguous, and keeps its content between
        calls.
        """

    def expect_restores(self) -> None:
        """Says that snapshots are in use, so a faster ``set_state`` is worth a slower step."""

    def reseed(self, seed: int) -> None:
        """Seeds whatever it draws from besides ``np_random``, and leaves its episode as it is."""

    def settings(self) -> dict[str, Any]:
        """Plain values for ``describe()``, with ``time_limit``, ``frame_skip``, ``clip_reward``.

        They only describe. The engine itself must truncate, skip frames and clip.
        """
        raise NotImplementedError
