"""One Atari game, driven through ``ALEInterface``."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import ale_py
import numpy as np
from gymnasium import spaces

from envloom._envs import engine_state
from envloom._envs.atari import games
from envloom._envs.atari.console import Console, Snapshot
from envloom._envs.atari.frames import Frames, Pixels
from envloom._envs.atari.settings import Settings
from envloom._envs.atari.tiles import TiledFrames, can_tile
from envloom._envs.engine import Engine
from envloom._util.errors import UsageError

_NOOP, _FIRE = 0, 1


class Atari(Engine):
    """Gives the same frames as Gymnasium's ``AtariPreprocessing`` in ``FrameStackObservation``."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012 (as Gymnasium declares it)
    render_mode = "rgb_array"
    version = ale_py.__version__
    score: float

    def __init__(self, rom: str, settings: Settings) -> None:
        self._console = Console(rom, settings.max_frames)
        self._ale = ale = self._console.ale
        minimal = ale.getMinimalActionSet()
        self._actions = ale.getLegalActionSet() if settings.full_action_space else minimal
        # The emulator's own number for each index of the action space.
        self._codes = {index: action.value for index, action in enumerate(self._actions)}
        self._fires = settings.fire_reset and ale_py.Action.FIRE in minimal
        self._game, self._settings = games.title(rom), settings
        self._identity = {"game": self._game, "ale-py": ale_py.__version__}
        self._identity |= dataclasses.asdict(settings)
        del self._identity["preset"]  # it only names the other settings, which are compared
        self._frames = (TiledFrames if can_tile(ale, settings) else Frames)(ale, settings)
        self._lives = ale.lives()
        self._in_row = False  # the stack is the batch's own row, so it is returned with no copy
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
            self._frames.push_cut_short()
        else:
            self._frames.push()
        self._lives = ale.lives()
        self.score += reward
        if settings.clip_reward:
            reward = (reward > 0) - (reward < 0)
        return self._obs(), float(reward), terminated, truncated, self._info()

    def draw_into(self, row: Pixels) -> None:
        row[...] = self._frames.stack
        self._frames.move_to(row)
        self._in_row = True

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
        before_game, inputs, keyframe, keyframe_at, checksum, near = self._console.snapshot()
        values = {
            "mark_frame": keyframe_at,
            "checksum": checksum,
            "generator": self.np_random.bit_generator.state,
            "score": self.score,
            "game_goes_on": self.game_goes_on,
        }
        buffers = [before_game, inputs, keyframe, *self._frames.save()]
        if near is not None:
            values["near_frame"] = near[0]
            buffers.append(near[1])
        return engine_state.pack("atari", self._identity, values, buffers, compress=True)

    def set_state(self, state: bytes) -> None:
        """Raises ``UsageError``, with nothing changed, unless an env like this one saved it."""
        values, buffers = engine_state.unpack("atari", self._identity, state)
        before_game, inputs, keyframe, *pictures = buffers
        near = (values["near_frame"], pictures.pop()) if "near_frame" in values else None
        generator = np.random.default_rng(0)
        generator.bit_generator.state = values["generator"]
        at, checksum = values["mark_frame"], values["checksum"]
        self._console.restore(Snapshot(before_game, inputs, keyframe, at, checksum, near))
        self._frames.load(*pictures)
        self.np_random, self._lives = generator, self._ale.lives()
        self.score, self.game_goes_on, self.resume = values["score"], values["game_goes_on"], False

    def expect_restores(self) -> None:
        self._console.keep_near_keyframes()

    def _new_game(self, seed: int | None) -> None:
        console, noop_max = self._console, self._settings.noop_max
        if seed is not None:
            # Derived as ale-py's own env does, so that a seed gives the same no-ops in both.
            super().reset(seed=int(np.random.SeedSequence(seed).generate_state(1)[0]))
        console.new_game(clear_memory=seed is not None)
        self.score = 0.0
        for _ in range(self.np_random.integers(1, noop_max + 1) if noop_max else 0):
            console.update_near_keyframes()
            self.score += self._ale.act(_NOOP)
            console.inputs.append(_NOOP)
            if self._ale.game_over():
                console.new_game(clear_memory=False)
                self.score = 0.0

    def _fire(self) -> bool:
        """Plays one step of FIRE, and returns whether it was kept.

        It is undone if it ends the episode, because the agent must see that end in a step.
        """
        before = self._console.snapshot()
        reward, ended = self._play(_FIRE, 0.0)
        if ended:
            self._console.restore(before)
        else:
            self.score += reward
        self._lives = self._ale.lives()
        return not ended

    def _play(self, code: int, sticky: float) -> tuple[int, bool]:
        """Emulates one step. Returns the raw reward, and whether the episode's end stopped it."""
        ale, inputs, settings, reward = self._ale, self._console.inputs, self._settings, 0
        self._console.update_keyframes()
        held = code if not sticky else inputs[-1] if inputs else _NOOP
        for left in range(settings.frame_skip, 0, -1):
            if held != code and self.np_random.random() >= sticky:
                held = code
            reward += ale.act(held)
            inputs.append(held)
            if ale.game_over():
                return reward, True
            if settings.episodic_life and (lives := ale.lives()) != self._lives:
                # Some games run on for a moment with no life left. Their episode ends at game over.
                if 0 < lives < self._lives:
                    return reward, True
                self._lives = lives
            if left == 2:
                self._frames.capture_older()
        return reward, False

    def _code(self, action: Any) -> int:
        """Looks up an action that is not a plain int, such as a 0-d array from a wrapper."""
        if np.ndim(action) == 0 and (index := np.asarray(action).item()) in self._codes:
            return self._codes[index]
        raise UsageError(f"action must be from 0 to {len(self._codes) - 1}, got {action!r:.80}")

    def _obs(self) -> Pixels:
        return self._frames.stack if self._in_row else self._frames.stack.copy()

    def _info(self) -> dict[str, Any]:
        return {"lives": self._lives, "episode_frame_number": self._ale.getEpisodeFrameNumber()}
