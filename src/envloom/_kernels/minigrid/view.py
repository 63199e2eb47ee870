"""A compiled ``gen_obs``, for any env that has MiniGrid's view. The rest of its step is Python."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from minigrid.core.grid import Grid
from minigrid.core.world_object import Door, Wall, WorldObj
from minigrid.minigrid_env import MiniGridEnv

from envloom._data.layout import Array
from envloom._kernels import probe
from envloom._kernels.kernel import Kernel, Unsupported
from envloom._kernels.minigrid import sight, trials
from envloom._kernels.minigrid.tasks import is_minigrids, task_of
from envloom._kernels.stock import Alone, Stock

# The methods whose work `_image` does.
_OF_ENV = ("gen_obs", "gen_obs_grid", "get_view_exts")
_OF_GRID = ("__init__", "get", "set", "slice", "rotate_left", "process_vis", "encode")
_env_methods, _grid_methods = operator.attrgetter(*_OF_ENV), operator.attrgetter(*_OF_GRID)
_HELPERS = frozenset(_OF_ENV[1:])
_INTEGERS = (int, np.int64)
_IN_ORDER = np.arange(sight.VIEW_SIZES[-1] ** 2, dtype=np.uint16)


class View(Stock):
    """It reads only the cells in view, and looks at each object anew at every call."""

    name = "MiniGrid view"
    kernel: Kernel | None = None
    alone = Alone.PYTHON
    steps_to_repay = 2

    def verify(self, env: Any) -> None:
        for name in _OF_ENV:
            if getattr(type(env), name) is not getattr(MiniGridEnv, name):
                raise Unsupported(f"{type(env).__name__} has its own {name}")
        probe.once(trials.compare_views, _image, unpatched=_functions(MiniGridEnv))

    def methods(self, env: Any) -> dict[str, Callable[..., Any]]:
        tried = _functions(type(env))

        def gen_obs(self: Any) -> Any:
            kind = type(self)
            if _functions(kind) == tried and _HELPERS.isdisjoint(vars(self)):
                try:
                    image = _image(self)
                    return {"image": image, "direction": self.agent_dir, "mission": self.mission}
                except Exception:  # the original copes with this state, or raises its own error
                    pass
            return kind.gen_obs(self)

        is_known = is_minigrids(type(env)) or task_of(type(env)) is not None
        return {"gen_obs": gen_obs, "step": step} if is_known else {"gen_obs": gen_obs}


def _functions(kind: type) -> tuple[Any, ...]:
    """All that the original view runs, for an env of this class with MiniGrid's own objects."""
    of_objects = WorldObj.encode, WorldObj.see_behind, Door.encode, Door.see_behind
    of_walls = Wall.__init__, Wall.encode, Wall.see_behind
    return _env_methods(kind) + _grid_methods(Grid) + of_objects + of_walls


def step(self: Any, action: Any) -> Any:
    """MiniGrid compares the action with members of an enum, which is slow for NumPy's integers."""
    return type(self).step(self, int(action) if type(action) is np.int64 else action)


class _Looks(dict[Any, bytes]):
    """The bytes of a look, by what an object's ``encode`` and ``see_behind`` return."""

    def __missing__(self, key: tuple[Any, Any]) -> bytes:
        (kind, color, state), is_clear = key
        look = int.from_bytes(bytes([kind, color, state]), "little")
        self[key] = np.uint32(look if is_clear else look | sight.OPAQUE).tobytes()
        return self[key]


class _LooksByClass(dict[type, _Looks]):
    """It refuses a class whose methods may have effects: the original asks only what it can see."""

    def __missing__(self, kind: Any) -> _Looks:
        if (
            kind.encode not in (WorldObj.encode, Door.encode)
            or kind.see_behind not in (WorldObj.see_behind, Wall.see_behind, Door.see_behind)
            or any(hasattr(kind, name) for name in ("__bool__", "__len__"))
        ):
            raise Unsupported(f"{kind.__name__} has a look of its own")
        return self.setdefault(kind, _Looks())


_looks = _LooksByClass()
_NOTHING, _WALL = np.uint32(sight.EMPTY).tobytes(), np.uint32(sight.GREY_WALL).tobytes()
# Most objects in view are plain walls, and comparing attributes is faster than calling methods.
_OF_A_WALL = {"type": "wall", "color": "grey", "contains": None, "init_pos": None, "cur_pos": None}


def _image(env: Any) -> Array:
    """The image of the env's observation. Raises if there is anything unusual in it."""
    grid, size, direction = env.grid, env.agent_view_size, env.agent_dir
    x, y = env.agent_pos
    if not (type(x) in _INTEGERS and type(y) in _INTEGERS and type(direction) in _INTEGERS):
        raise Unsupported("the agent's position and direction must be ints")
    x, y, direction, width, height = int(x), int(y), int(direction), grid.width, grid.height
    if not (type(grid) is Grid and len(vars(grid)) == 3 and len(grid.grid) == width * height):
        raise Unsupported("its grid is not a plain Grid")
    if not (0 <= x < width and 0 <= y < height and 0 <= direction < 4):
        raise Unsupported("the agent is not on the grid")
    west, north, east, south = _reach(size, direction)
    left, top = x - west if x > west else 0, y - north if y > north else 0
    across = (x + east if x + east < width else width) - left
    down = (y + south if y + south < height else height) - top
    cells, first, things = grid.grid, top * width + left, []
    for start in range(first, first + down * width, width):
        things += cells[start : start + across]
    things.append(env.carrying)
    looks = [
        _NOTHING
        if thing is None
        else _WALL
        if type(thing) is Wall and thing.__dict__ == _OF_A_WALL
        else _looks[type(thing)][thing.encode(), thing.see_behind()]
        for thing in things
    ]
    image, packed = np.zeros((size, size, 3), np.uint8), np.frombuffer(b"".join(looks), np.uint32)
    see_through = bool(env.see_through_walls)
    _compiled()(image, packed, across, down, x - left, y - top, direction, see_through)
    return image


@functools.lru_cache(maxsize=None, typed=True)
def _reach(size: int, direction: int) -> tuple[int, int, int, int]:
    """How far the view goes to the west and north, and one more than it goes east and south."""
    if type(size) is not int or size not in sight.VIEW_SIZES:
        raise Unsupported(f"agent_view_size is {size!r:.80}")
    dx, dy = sight.heading(direction)
    west, north = size // 2 * (1 - dx), size // 2 * (1 - dy)
    return west, north, size - west, size - north


def _draw(
    image: Array, looks: Array, width: int, height: int, x: int, y: int, facing: int, through: bool
) -> None:
    """``looks`` has those of a part of the grid, and then that of what the agent carries."""
    sight.draw(image, _IN_ORDER, looks, (width, height), (x, y, facing), looks[-1], through)


@functools.cache
def _compiled() -> Callable[..., None]:
    from envloom._kernels.jit import compile_function  # imports Numba

    image, looks = np.zeros((3, 3, 3), np.uint8), np.frombuffer(_NOTHING, np.uint32)
    return compile_function(_draw, image, looks, 0, 0, 0, 0, 0, False)
