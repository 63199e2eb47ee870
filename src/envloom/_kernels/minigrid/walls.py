"""Lets an env's own level generator reuse the walls of its last grid.

Making a ``Wall`` for each cell takes over half of a FourRooms reset, and resets take most of a
batch's time once the step is compiled. This is only for envs that no code of the user's can reach,
so that nothing still holds the last grid.
"""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType
from typing import Any

from minigrid.core.grid import Grid
from minigrid.core.world_object import Wall

from envloom._kernels.gymnasium_internals import private


def reusing_walls(env: Any) -> Callable[..., None]:
    """Returns the env's ``_gen_grid``: the same code, in which ``Grid`` names a subclass.

    It reuses only walls that it has made, and a kernel drops it before any edit of the env.
    """
    original, walls, used = private(type(env), "_gen_grid"), list[Wall](), 0

    def fill(grid: Grid, first: int, stride: int, count: int) -> None:
        nonlocal used
        while len(walls) < used + count:
            walls.append(Wall())
        grid.grid[first : first + stride * count : stride] = walls[used : used + count]
        used += count

    class Reusing(Grid):
        def horz_wall(self, x: Any, y: Any, length: Any = None, obj_type: Any = Wall) -> None:
            count = self.width - x if length is None else length
            if obj_type is Wall and 0 <= x < x + count <= self.width and 0 <= y < self.height:
                fill(self, y * self.width + x, 1, count)
            else:
                super().horz_wall(x, y, length, obj_type)

        def vert_wall(self, x: Any, y: Any, length: Any = None, obj_type: Any = Wall) -> None:
            count = self.height - y if length is None else length
            if obj_type is Wall and 0 <= y < y + count <= self.height and 0 <= x < self.width:
                fill(self, y * self.width + x, self.width, count)
            else:
                super().vert_wall(x, y, length, obj_type)

    names = {**original.__globals__, "Grid": Reusing}
    own = FunctionType(original.__code__, names, None, original.__defaults__, original.__closure__)

    def _gen_grid(self: Any, width: int, height: int) -> None:
        nonlocal used
        current = private(type(self), "_gen_grid")
        if (
            self is not env
            or current is not original
            or original.__globals__.get("Grid") is not Grid
        ):
            current(self, width, height)
            return
        used = 0
        try:
            own(self, width, height)
        finally:
            if self.grid.__class__ is Reusing:
                self.grid.__class__ = Grid  # type: ignore[assignment]

    return _gen_grid
