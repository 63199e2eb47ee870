"""One game of the engine, played an episode at a time, on levels that the caller chooses."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

from envloom._envs.procgen.binding import Handle
from envloom._envs.procgen.edits import Springboard, without_time_limit
from envloom._envs.procgen.options import Options

RUNNING, TERMINATED, TRUNCATED = range(3)
_FORCE_RESET = -1
# The engine's reset forgets too little in these. Dodgeball's player faces the way it last moved;
# Miner's exit is open for one step if the last episode left no diamond.
_REMEMBERING = ("dodgeball", "miner")


class Game:
    """Each episode is the one that a new handle would play, given ``first_level`` and ``actions``.

    Attributes:
        level: Differs from ``first_level`` only with ``use_sequential_levels``.
        time_out: How many ``actions`` there are when time runs out on ``level``.
        moved_on: The handle is at the first frame of a level that ``begin`` has not asked for.
    """

    def __init__(self, folder: Path, options: Options, **extra: int | bool) -> None:
        self._folder, self._options = folder, options
        self._arguments = options.for_engine() | extra
        self._time_limit = options.time_limit
        self.handle = Handle(folder, self._arguments)
        self.first_level = self.level = -1
        self.actions = bytearray()
        self.time_out = self._time_limit
        self.moved_on = True

    def begin(self, level: int) -> None:
        if not self.moved_on:  # also keeps the engine's draws in step with a LevelStream
            self._force_reset()
        if self.handle.level[0] != level or self._options.game in _REMEMBERING:
            self._jump_to(level)
        self.first_level = self.level = level
        self.actions.clear()
        self.time_out = self._time_limit
        self.moved_on = False

    def step(self, action: int) -> int:
        """Returns ``RUNNING``, ``TERMINATED`` or ``TRUNCATED``."""
        handle = self.handle
        self.actions.append(action)
        handle.action[0] = action
        if len(self.actions) == self.time_out:
            return self._last_step()
        handle.act()
        return self.outcome() if handle.ended[0] or handle.won[0] else RUNNING

    def outcome(self) -> int:
        """Of a step in which the handle reported an ending or a win."""
        if self.handle.ended[0]:
            self.moved_on = True
            return TERMINATED
        # With sequential levels, a win leads to the next level, which has its own time limit.
        self.level, self.time_out = self.handle.level[0], len(self.actions) + self._time_limit
        return RUNNING

    def progress(self) -> dict[str, Any]:
        """Plain values that, with the handle's own state, are all there is to the game."""
        return {
            "first_level": self.first_level,
            "level": self.level,
            "steps": len(self.actions) + self._time_limit - self.time_out,
            "moved_on": self.moved_on,
            "actions": self.actions.hex(),
        }

    def restore(self, progress: dict[str, Any], state: bytes) -> None:
        self.handle.set_state(state)
        self.first_level, self.level = progress["first_level"], progress["level"]
        self.moved_on, self.actions = progress["moved_on"], bytearray.fromhex(progress["actions"])
        self.time_out = len(self.actions) + self._time_limit - progress["steps"]

    def _last_step(self) -> int:
        """With the engine's limit lifted, it keeps the last frame and reports only real endings."""
        handle = self.handle
        can_lift = not self._options.use_generated_assets
        if can_lift:
            handle.set_state(without_time_limit(handle.get_state()))
        handle.act()
        if handle.won[0] or (can_lift and handle.ended[0]):
            return self.outcome()
        self.moved_on = not can_lift
        return TRUNCATED

    def _force_reset(self) -> None:
        self.handle.action[0] = _FORCE_RESET
        self.handle.act()

    def _jump_to(self, level: int) -> None:
        # Generated assets have no states, and Miner would remember the step that forces a reset.
        if self._options.use_generated_assets or self._options.game == "miner":
            only = {"start_level": level, "num_levels": 1}
            old, self.handle = self.handle, Handle(self._folder, self._arguments | only)
            old.close()
        else:  # at half the cost of a new handle
            self.handle.set_state(_springboard(self._folder, self._options).toward(level))
            self._force_reset()


@functools.lru_cache(maxsize=64)
def _springboard(folder: Path, options: Options) -> Springboard:
    handle = Handle(folder, options.for_engine())
    state = handle.get_state()
    handle.close()
    return Springboard(state)
