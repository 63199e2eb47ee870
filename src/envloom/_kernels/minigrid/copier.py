"""Copies a MiniGrid env, by a pickle of its attributes. They are all plain Python objects."""

from __future__ import annotations

import copyreg
import io
import pickle
from typing import Any

import minigrid
from minigrid.core.world_object import Wall

from envloom._kernels.copier import StockCopier
from envloom._kernels.families import methods_of

# No step or reset changes these, or else the base class copies them.
_LEFT_ALONE = frozenset(
    {"action_space", "observation_space", "actions", "spec", "_np_random", "_np_random_seed"}
    | {"render_mode", "render_size", "window", "clock"}
)
_OF_A_WALL = vars(Wall())


class MiniGridCopier(StockCopier):
    """It serves one env.

    Args:
        walls_are_alike: Nothing but the grid refers to a wall. The plain walls, which would take
            most of the time, are then left out of the pickle.
    """

    pickles = True

    def __init__(self, env: Any, walls_are_alike: bool) -> None:
        kind: type = type(env)
        self.form = "minigrid", minigrid.__version__, walls_are_alike
        self._left_alone = _LEFT_ALONE | methods_of(kind)  # a kernel sets methods on the instance
        self._walls_are_alike = walls_are_alike
        self._walls: list[Wall] = []
        # BabyAI's instructions refer to their env.
        self._reducers = {**copyreg.dispatch_table, kind: lambda _: (_the_env, ())}

    def dumps(self, env: Any) -> bytes | None:
        own = {name: x for name, x in vars(env).items() if name not in self._left_alone}
        cells, walls = env.grid.grid, []
        if self._walls_are_alike:
            walls = [i for i, x in enumerate(cells) if type(x) is Wall and vars(x) == _OF_A_WALL]
        others = cells.copy()
        for index in walls:
            others[index] = None
        pickler = pickle.Pickler(file := io.BytesIO())
        pickler.dispatch_table = self._reducers
        env.grid.grid = others
        try:
            pickler.dump((own, walls))
        except (pickle.PicklingError, AttributeError, TypeError):  # set_attr gave it a lambda
            return None
        finally:
            env.grid.grid = cells
        return file.getvalue()

    def loads(self, env: Any, data: bytes) -> None:
        unpickler = _Unpickler(io.BytesIO(data))
        unpickler.env = env
        own, walls = unpickler.load()
        self._walls += [Wall() for _ in walls[len(self._walls) :]]
        cells = own["grid"].grid
        for index, wall in zip(walls, self._walls, strict=False):
            cells[index] = wall
        for name in vars(env).keys() - own.keys() - self._left_alone:
            delattr(env, name)
        vars(env).update(own)


def _the_env() -> None:
    """In a pickle, a call of this stands for the env that loads it."""


class _Unpickler(pickle.Unpickler):
    env: Any

    def find_class(self, module: str, name: str) -> Any:
        if module == __name__:
            env = self.env
            return lambda: env
        return super().find_class(module, name)
