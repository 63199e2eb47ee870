"""One Atari game, driven through ``ALEInterface``."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import ale_py
import numpy as np
from gymnasium import spaces

from envloom._envs import engine_state
from envloom._envs.atari import games, tiles
from envloom._envs.atari.console import Console, Moment
from envloom._envs.atari.frames import Frames, Pixels
from envloom._envs.atari.settings import Settings
from envloom._envs.engine import Engine
from envloom._util.errors import UsageError

_NOOP, _FIRE = 0, 1


class Atari(Engine):
    """Frame for frame, Gymnasium's ``AtariPreprocessing`` under ``FrameStackObservation``."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012 (as Gymnasium declares it)
    render_mode = "rgb_array"
    score: float

    def __init__(self, rom: str, settings: Settings) -> None:
        self._console = Console(rom, settings.max_frames)
        self._ale = ale = self._console.ale
        minimal = ale.getMinimalActionSet()
        self._actions = ale.getLegalActionSet() if settings.full_action_space else minimal
        self._codes = {index: action.value for index, action in enumerate(self._actions)}
        self._fires = settings.fire_reset and ale_py.Action.FIRE in minimal
        self._game, self._settings = games.title(rom), settings
        self._identity = {"game": self._game, "ale-py": ale_py.__version__}
        self._identity |= dataclasses.asdict(settings)
        del self._identity["preset"]  # only a name for the others
        self._frames = (tiles.TiledFrames if tiles.suits(ale, settings) else Frames)(ale, settings)
        self._lives = ale.lives()
        self._lent = False
        self.score = 0.0
        self.metadata = {**self.metadata, "render_fps": 60 / settings.frame_skip}
        self.observation_space = spaces.Box(0, 255, self._frames.stack.shape, np.uint8)
        self.action_space = spaces.Discrete(len(self._actions))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Pixels, dict[str, Any]]:
        resume, self.resume, self.game_goes_on = self.resume and self.game_goes_on, False, False
        if not resume:
            self._new_game(seed)
        self._lives = self._ale.lives()
        self._frames.restart(pool=self._fires and self._fire())
        return self._obs(), self._info()

    def step(self, action: Any) -> tuple[Pixels, float, bool, bool, dict[str, Any]]:
        try:
            code = self._codes[action]
        except (KeyError, TypeError):
            code = self._code(action)
        settings, ale = self._settings, self._ale
        reward, ended = self._play(code, settings.sticky)
        terminated = truncated = self.game_goes_on = False
        if ended:
            over, truncated = ale.game_over(with_truncation=False), ale.game_truncated()
            terminated = over or (settings.episodic_life and 0 < ale.lives() < self._lives)
            self.game_goes_on = not (over or truncated)
            # As in Gymnasium, the frame that ends an episode is not captured.
            self._frames.push_unseen()
        else:
            self._frames.push()
        self._lives = ale.lives()
        self.score += reward
        if settings.clip_reward:
            reward = (reward > 0) - (reward < 0)
        return self._obs(), float(reward), terminated, truncated, self._info()

    def draw_into(self, row: Pixels) -> None:
        row[...] = self._frames.stack
        self._frames.keep_in(row)
        self._lent = True

    def render(self) -> Pixels:
        """The whole screen in colour, uint8 ``[height, 160, 3]``."""
        return self._ale.getScreenRGB()

    def settings(self) -> dict[str, Any]:
        frames, skip = self._settings.max_frames, self._settings.frame_skip
        time_limit = None if frames is None else math.ceil(frames / skip)
        return {"game": self._game, **dataclasses.asdict(self._settings), "time_limit": time_limit}

    def get_action_meanings(self) -> list[str]:
        return [action.name for action in self._actions]

    def get_state(self) -> bytes:
        before_game, inputs, mark, mark_frame, checksum = self._console.moment()
        values = {
            "mark_frame": mark_frame,
            "checksum": checksum,
            "generator": self.np_random.bit_generator.state,
            "score": self.score,
            "game_goes_on": self.game_goes_on,
        }
        buffers = [before_game, inputs, mark, *self._frames.save()]
        return engine_state.pack("atari", self._identity, values, buffers, compress=True)

    def set_state(self, state: bytes) -> None:
        """Raises ``UsageError``, with nothing changed, unless an env like this one saved it."""
        values, buffers = engine_state.unpack("atari", self._identity, state)
        before_game, inputs, mark, *pictures = buffers
        generator = np.random.default_rng(0)
        generator.bit_generator.state = values["generator"]
        moment = Moment(before_game, inputs, mark, values["mark_frame"], values["checksum"])
        self._console.go_to(moment)
        self._frames.load(*pictures)
        self.np_random, self._lives = generator, self._ale.lives()
        self.score, self.game_goes_on, self.resume = values["score"], values["game_goes_on"], False

    def _new_game(self, seed: int | None) -> None:
        console, noop_max = self._console, self._settings.noop_max
        if seed is not None:
            # Derived as ale-py's own env does, so that a seed gives the same no-ops in both.
            super().reset(seed=int(np.random.SeedSequence(seed).generate_state(1)[0]))
        console.new_game(forget=seed is not None)
        self.score = 0.0
        for _ in range(self.np_random.integers(1, noop_max + 1) if noop_max else 0):
            self.score += self._ale.act(_NOOP)
            console.inputs.append(_NOOP)
            if self._ale.game_over():
                console.new_game(forget=False)
                self.score = 0.0

    def _fire(self) -> bool:
        """One step of FIRE. It is undone if it ends the episode: the agent must see that end."""
        before = self._console.moment()
        reward, ended = self._play(_FIRE, 0.0)
        if ended:
            self._console.go_to(before)
        else:
            self.score += reward
        self._lives = self._ale.lives()
        return not ended

    def _play(self, code: int, sticky: float) -> tuple[int, bool]:
        """Emulates one step. Returns the raw reward, and whether the episode's end stopped it."""
        ale, inputs, settings, reward = self._ale, self._console.inputs, self._settings, 0
        self._console.keep_up()
        held = code if not sticky else inputs[-1] if inputs else _NOOP
        for left in range(settings.frame_skip, 0, -1):
            if held != code and self.np_random.random() >= sticky:
                held = code
            reward += ale.act(held)
            inputs.append(held)
            if ale.game_over():
                return reward, True
            if settings.episodic_life and (lives := ale.lives()) != self._lives:
                # Some games run on for a moment after the last life, which is no new episode.
                if 0 < lives < self._lives:
                    return reward, True
                self._lives = lives
            if left == 2:
                self._frames.see_older()
        return reward, False

    def _code(self, action: Any) -> int:
        """The slow way, for a 0-d array from a wrapper, or a bad action."""
        if np.ndim(action) == 0 and (index := np.asarray(action).item()) in self._codes:
            return self._codes[index]
        raise UsageError(f"action must be from 0 to {len(self._codes) - 1}, got {action!r:.80}")

    def _obs(self) -> Pixels:
        return self._frames.stack if self._lent else self._frames.stack.copy()

    def _info(self) -> dict[str, Any]:
        return {"lives": self._lives, "episode_frame_number": self._ale.getEpisodeFrameNumber()}
