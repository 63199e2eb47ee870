"""One game of the engine, played an episode at a time, on levels that the caller chooses."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

from envloom._envs.procgen.binding import Handle
from envloom._envs.procgen.edits import LevelStarter, without_time_limit
from envloom._envs.procgen.options import Options

RUNNING, TERMINATED, TRUNCATED = range(3)
_FORCE_RESET = -1
# In these games the engine's reset leaves some state behind. Dodgeball's player faces the way it
# last moved. Miner's exit is open for one step if the last episode left no diamond.
_KEEP_OLD_STATE = ("dodgeball", "miner")


class Game:
    """Plays each episode as a new handle would, whatever was played before.

    Attributes:
        first_level: The level at which the episode began, or -1 before the first episode.
        actions: All those of the episode. With ``first_level``, they are enough to replay it.
        level: Differs from ``first_level`` only with ``use_sequential_levels``.
        time_out: How many ``actions`` there are when time runs out on ``level``.
        moved_on: The engine has begun a level by itself, as it does when an episode ends, and
            shows that level's first frame.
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
        """Starts an episode. It costs least if the engine has just begun that level by itself."""
        if not self.moved_on:  # one reset for each episode keeps the engine's draws a LevelStream's
            self._force_reset()
        if self.handle.level[0] != level or self._options.game in _KEEP_OLD_STATE:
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
        """Finishes a step in which the handle reported an ending or a win. Returns as ``step``."""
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
        """Takes the last step that the time limit allows, with the engine's own limit lifted.

        The engine then keeps the last frame, and reports an ending only for a win or a death.
        """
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
            self.handle.set_state(_level_starter(self._folder, self._options).state_for(level))
            self._force_reset()


@functools.lru_cache(maxsize=64)
def _level_starter(folder: Path, options: Options) -> LevelStarter:
    handle = Handle(folder, options.for_engine())
    state = handle.get_state()
    handle.close()
    return LevelStarter(state)
