"""A Procgen game as a Gymnasium env."""

from __future__ import annotations

import dataclasses
import operator
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from envloom._data.layout import Array
from envloom._envs import engine_state
from envloom._envs.engine import Engine
from envloom._envs.procgen.binding import FRAME_SHAPE, NUM_ACTIONS
from envloom._envs.procgen.game import RUNNING, TERMINATED, TRUNCATED, Game
from envloom._envs.procgen.levels import LevelStream
from envloom._envs.procgen.options import Options, checked_level
from envloom._util.errors import UsageError


class ProcgenEnv(Engine):
    """Observations are uint8 ``[64, 64, 3]``, and there are 15 actions.

    The engine starts the next episode within the step that ends one, before it draws. That step
    repeats the frame before it, with ``last_frame_repeated`` in its info. A time-out has its true
    last frame, except with ``use_generated_assets``.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 15}  # noqa: RUF012 (Gymnasium's)
    render_mode = "rgb_array"

    def __init__(self, folder: Path, options: Options) -> None:
        self.observation_space = spaces.Box(0, 255, FRAME_SHAPE, np.uint8)
        self.action_space = spaces.Discrete(NUM_ACTIONS)
        self.level = -1
        self._folder, self._options = folder, options
        self._identity = dataclasses.asdict(options)
        self._levels = LevelStream(options.levels, int(self.np_random.integers(2**32)))
        self._game: Game | None = Game(folder, options, rand_seed=self._levels.rand_seed)
        self._running = False  # the game awaits an action
        self._viewer: Game | None = None
        self._show_in(np.zeros(FRAME_SHAPE, np.uint8), lent=False)

    def draw_into(self, row: Array) -> None:
        """From now on, every observation is written to ``row``, and is ``row`` itself.

        This spares two copies a step, a tenth of Starpilot's time. It is for a loop that has no
        wrapper on this env, and that leaves the contiguous ``row`` as it is between calls.
        """
        row[...] = self._shown
        self._show_in(row, lent=True)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        game = self._open_game()
        level, self.next_level, self.resume = self.next_level, None, False
        if level is not None:
            level = checked_level(level)
        super().reset(seed=seed)
        if self._running:  # no step may reach a handle that is closed below, even after Ctrl-C
            self._follow(game, running=False, show=False)
        if seed is not None:
            self._levels = LevelStream(self._options.levels, seed)
            self._game = Game(self._folder, self._options, rand_seed=self._levels.rand_seed)
            game.handle.close()
            game = self._game
        game.begin(self._levels.draw() if level is None else level)
        self._follow(game, running=True, show=True)
        return self._shown if self._lent else self._shown.copy(), {}

    def step(self, action: Any) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        # The usual case is Game.step, inline and with all that it needs in one tuple. The engine
        # leaves the caches cold, so that this saves 6% of a step of Starpilot.
        number = operator.index(action)
        actions, room, chosen, act, ended, won, reward, frame, shown, lent = self._at_hand
        if not (0 <= number < NUM_ACTIONS and len(actions) < room):
            return self._concluded(self._awaiting(number).step(number))
        actions.append(number)
        chosen[0] = number
        act()
        if ended[0] or won[0]:
            return self._concluded(self._awaiting(number).outcome())
        shown[:] = frame
        return self._shown.copy() if lent is None else lent, reward[0], False, False, {}

    def render(self) -> Any:
        """The moment of the last observation, as uint8 ``[512, 512, 3]``.

        A second game replays the episode, from where the last call left it. A copy of the state
        would not do: there is none with generated assets, and none once the engine has moved on.
        """
        game = self._begun_game("render")
        if self._viewer is None:
            self._viewer = Game(self._folder, self._options, render_human=True)
        viewer = self._viewer
        actions = game.actions[:-1] if game.moved_on else game.actions
        if viewer.first_level != game.first_level or not actions.startswith(viewer.actions):
            viewer.begin(game.first_level)
        for action in actions[len(viewer.actions) :]:
            viewer.step(action)
        return viewer.handle.picture()

    def get_state(self) -> bytes:
        """All that decides the future, later episodes' levels included."""
        self._require_states()
        game = self._begun_game("get_state")
        values = {
            "levels": [self._levels.seed, self._levels.drawn],
            "game": game.progress(),
            "running": self._running,
        }
        return engine_state.pack("procgen", self._identity, values, [game.handle.get_state()])

    def set_state(self, state: bytes) -> None:
        """Needs no ``reset``. A state that is refused leaves the env as it was."""
        self._require_states()
        game = self._open_game()
        values, (saved,) = engine_state.unpack("procgen", self._identity, state)
        self._levels = LevelStream(self._options.levels, *values["levels"])
        game.restore(values["game"], saved)
        self._follow(game, values["running"], show=values["running"])

    def settings(self) -> dict[str, Any]:
        common = {"time_limit": self._options.time_limit, "frame_skip": 1, "clip_reward": False}
        return common | self._identity

    def close(self) -> None:
        self._running = False
        if self._game is not None:
            self._show_in(self._shown.copy(), lent=False)  # so that a shared row can be unmapped
        games = (self._game, self._viewer)
        self._game = self._viewer = None
        for game in games:
            if game is not None:
                game.handle.close()

    def __reduce__(self) -> Any:
        # A copy would share the handle, and use it after the original had freed it.
        raise TypeError("a Procgen env cannot be copied or pickled: use get_state and set_state")

    def _awaiting(self, action: int) -> Game:
        """The game, if it can take this action."""
        game = self._open_game()
        if not self._running:
            raise UsageError(f"procgen/{self._options.game} has no episode running: call reset()")
        if not 0 <= action < NUM_ACTIONS:  # the engine would take any, and reset on -1
            raise UsageError(f"a Procgen action must be from 0 to {NUM_ACTIONS - 1}, got {action}")
        return game

    def _concluded(self, outcome: int) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        game, info = self._open_game(), {}
        self._follow(game, outcome == RUNNING, show=not game.moved_on)
        if game.moved_on:
            info = {"last_frame_repeated": True, "level_complete": bool(game.handle.won[0])}
        obs = self._shown if self._lent else self._shown.copy()
        return obs, game.handle.reward[0], outcome == TERMINATED, outcome == TRUNCATED, info

    def _follow(self, game: Game, running: bool, show: bool) -> None:
        """After any change but a usual step."""
        handle, shown = game.handle, self._shown_bytes
        self._running, self.level = running, game.level
        if show:
            shown[:] = handle.frame_bytes
        self._at_hand = (
            game.actions,
            game.time_out - 1 if running else 0,
            handle.action,
            handle.act,
            handle.ended,
            handle.won,
            handle.reward,
            handle.frame_bytes,
            shown,
            self._shown if self._lent else None,
        )

    def _show_in(self, array: Array, lent: bool) -> None:
        self._shown, self._shown_bytes, self._lent = array, array.data.cast("B"), lent
        self._follow(self._open_game(), self._running, show=False)

    def _open_game(self) -> Game:
        if self._game is None:
            raise UsageError(f"procgen/{self._options.game} is closed")
        return self._game

    def _begun_game(self, method: str) -> Game:
        game = self._open_game()
        if game.first_level < 0:
            raise UsageError(f"call reset() before {method}() of procgen/{self._options.game}")
        return game

    def _require_states(self) -> None:
        if self._options.use_generated_assets:
            raise UsageError(
                "the Procgen engine cannot save or load a state with use_generated_assets=True"
            )
