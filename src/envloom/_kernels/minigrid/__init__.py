"""Kernels for MiniGrid: the whole step of its own tasks, and the view alone for any other env."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit
from minigrid.core.grid import Grid
from minigrid.core.world_object import Wall, WorldObj
from minigrid.minigrid_env import MiniGridEnv
from minigrid.wrappers import ImgObsWrapper

from envloom._kernels import probe
from envloom._kernels.kernel import Kernel, Unsupported
from envloom._kernels.minigrid import levels, rules, sight, tasks, trials, world
from envloom._kernels.minigrid.view import View
from envloom._kernels.minigrid.walls import reusing_walls
from envloom._kernels.stock import Stock

_VIEW = View()
_STOCK_WRAPPERS = {OrderEnforcing, PassiveEnvChecker, TimeLimit, ImgObsWrapper}


class MiniGrid(View):
    """One compiled loop for every task and every size of grid.

    Args:
        image_only: It does the work of an ``ImgObsWrapper`` too.
    """

    name = "MiniGrid"

    def __init__(self, view_size: int, image_only: bool) -> None:
        self._view_size, self._image_only = view_size, image_only
        image = spaces.Box(0, 255, (view_size, view_size, 3), np.uint8)
        self.kernel = Kernel(
            self.name,
            levels.reset_to_image if image_only else levels.reset_to_dict,
            rules.step_to_image if image_only else rules.step_to_dict,
            image if image_only else spaces.Dict(direction=spaces.Discrete(4), image=image),
            spaces.Discrete(7),
            rules.STATE | levels.STATE,
        )

    def verify(self, env: Any) -> None:
        super().verify(env)
        kind = type(env)
        classes = [*filter(tasks.is_minigrids, kind.__mro__), Grid, WorldObj, *world.KINDS]
        classes += [ImgObsWrapper] * self._image_only
        probe.once(trials.compare_steps, self, kind, self._view_size, unpatched=classes)

    def fastest_backend(self, num_envs: int) -> str:
        """A few envs step faster than a hand-over to workers takes."""
        return "serial" if num_envs <= 32 else "process"

    def methods(self, env: Any) -> dict[str, Callable[..., Any]]:
        return {**super().methods(env), "_gen_grid": reusing_walls(env)}

    def read(self, env: Any, record: Any) -> None:
        world.read(env, record, is_new=False)

    def read_episode(self, env: Any, record: Any) -> None:
        world.read(env, record, is_new=True)

    def read_reset(self, env: Any, record: Any) -> bool:
        return levels.read(env, record)

    def verify_reset(self, kind: type) -> None:
        trials.compare_resets(self, kind, self._view_size)

    def write(self, record: Any, env: Any) -> None:
        levels.catch_up(record, env)
        world.write(record, env)

    def observation(self, row: Any, env: Any) -> Any:
        if self._image_only:
            return row.copy()
        return {"image": row["image"].copy(), "direction": row["direction"], "mission": env.mission}

    def texts(self, env: Any) -> list[Any]:
        return [] if self._image_only else [env.mission]

    def folds(self, wrapper: Any) -> bool:
        return self._image_only and type(wrapper) is ImgObsWrapper


_shared = functools.cache(MiniGrid)


def kernel_for(env: Any, wrappers: list[Any]) -> Stock:
    if not isinstance(env, MiniGridEnv):
        raise Unsupported(f"there is no kernel for {type(env).__name__}")
    size = env.agent_view_size
    if type(size) is not int or size not in sight.VIEW_SIZES:
        most = sight.VIEW_SIZES[-1]
        raise Unsupported(f"agent_view_size must be an odd int up to {most}, got {size!r:.80}")
    # An env that may be held comes with Gymnasium's wrappers. No other needs the loop compiled.
    kinds = set(map(type, wrappers))
    if kinds and kinds <= _STOCK_WRAPPERS and _has_known_rules(env):
        return _shared(size, ImgObsWrapper in kinds)
    return _VIEW


def _has_known_rules(env: Any) -> bool:
    """A user's class may share its objects with other code, so its state stays in Python."""
    kind = type(env)
    return (
        tasks.is_minigrids(kind)
        and tasks.task_of(kind) is not None
        and getattr(env, "obstacle_type", Wall) in world.KINDS
        and env.width * env.height <= rules.MOST_CELLS
    )
