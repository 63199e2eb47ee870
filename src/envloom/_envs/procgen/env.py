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
        self._keep_obs_in(np.zeros(FRAME_SHAPE, np.uint8), is_row=False)

    def draw_into(self, row: Array) -> None:
        """Taking the offer saves two copies a step, which is a tenth of Starpilot's time."""
        row[...] = self._obs
        self._keep_obs_in(row, is_row=True)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        game = self._open_game()
        level, self.next_level, self.resume = self.next_level, None, False
        if level is not None:
            level = checked_level(level)
        super().reset(seed=seed)
        if self._running:  # stop now, so that no step reaches a closed handle even after Ctrl-C
            self._sync_with(game, running=False, copy_frame=False)
        if seed is not None:
            self._levels = LevelStream(self._options.levels, seed)
            self._game = Game(self._folder, self._options, rand_seed=self._levels.rand_seed)
            game.handle.close()
            game = self._game
        game.begin(self._levels.draw() if level is None else level)
        self._sync_with(game, running=True, copy_frame=True)
        return self._obs if self._in_row else self._obs.copy(), {}

    def step(self, action: Any) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        # This repeats the usual case of Game.step, and reads all that it needs from one tuple. The
        # engine leaves the CPU's caches cold, so fewer lookups save 6% of a step of Starpilot.
        number = operator.index(action)
        actions, most, chosen, act, ended, won, reward, frame, obs, row = self._step_fields
        if not (0 <= number < NUM_ACTIONS and len(actions) < most):
            return self._result_of(self._game_for(number).step(number))
        actions.append(number)
        chosen[0] = number
        act()
        if ended[0] or won[0]:
            return self._result_of(self._game_for(number).outcome())
        obs[:] = frame
        return self._obs.copy() if row is None else row, reward[0], False, False, {}

    def render(self) -> Any:
        """Draws the moment of the last observation, as uint8 ``[512, 512, 3]``.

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
        """Saves all that decides the future, including the levels of later episodes."""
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
        if values["levels"] != [self._levels.seed, self._levels.drawn]:  # a new one takes 0.5 ms
            self._levels = LevelStream(self._options.levels, *values["levels"])
        game.restore(values["game"], saved)
        self._sync_with(game, values["running"], copy_frame=values["running"])

    def reseed(self, seed: int) -> None:
        """Seeds the levels of later episodes. What happens within a level follows from that."""
        self._levels = LevelStream(self._options.levels, seed)

    def settings(self) -> dict[str, Any]:
        common = {"time_limit": self._options.time_limit, "frame_skip": 1, "clip_reward": False}
        return common | self._identity

    def close(self) -> None:
        self._running = False
        if self._game is not None:
            self._keep_obs_in(self._obs.copy(), is_row=False)  # lets a shared row be unmapped
        games = (self._game, self._viewer)
        self._game = self._viewer = None
        for game in games:
            if game is not None:
                game.handle.close()

    def __reduce__(self) -> Any:
        # A copy would share the handle, and use it after the original had freed it.
        raise TypeError("a Procgen env cannot be copied or pickled: use get_state and set_state")

    def _game_for(self, action: int) -> Game:
        """The game, if it can take this action."""
        game = self._open_game()
        if not self._running:
            raise UsageError(f"procgen/{self._options.game} has no episode running: call reset()")
        if not 0 <= action < NUM_ACTIONS:  # the engine would take any, and reset on -1
            raise UsageError(f"a Procgen action must be from 0 to {NUM_ACTIONS - 1}, got {action}")
        return game

    def _result_of(self, outcome: int) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        """What ``step`` returns, outside its usual case."""
        game, info = self._open_game(), {}
        self._sync_with(game, outcome == RUNNING, copy_frame=not game.moved_on)
        if game.moved_on:
            info = {"last_frame_repeated": True, "level_complete": bool(game.handle.won[0])}
        obs = self._obs if self._in_row else self._obs.copy()
        return obs, game.handle.reward[0], outcome == TERMINATED, outcome == TRUNCATED, info

    def _sync_with(self, game: Game, running: bool, copy_frame: bool) -> None:
        """Brings this env up to date with the game. Call it after any change but a usual step."""
        handle = game.handle
        self._running, self.level = running, game.level
        if copy_frame:
            self._obs_bytes[:] = handle.frame_bytes
        self._step_fields = (
            game.actions,
            game.time_out - 1 if running else 0,  # from this many actions on, a step is not usual
            handle.action,
            handle.act,
            handle.ended,
            handle.won,
            handle.reward,
            handle.frame_bytes,
            self._obs_bytes,
            self._obs if self._in_row else None,
        )

    def _keep_obs_in(self, array: Array, is_row: bool) -> None:
        self._obs, self._obs_bytes, self._in_row = array, array.data.cast("B"), is_row
        self._sync_with(self._open_game(), self._running, copy_frame=False)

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
