"""Copies a MiniGrid env's grid, objects and agent to a record, and back."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import numpy as np
from minigrid.core.actions import Actions
from minigrid.core.grid import Grid
from minigrid.core.world_object import Ball, Box, Door, Floor, Goal, Key, Lava, Wall

from envloom._kernels.kernel import Unsupported
from envloom._kernels.minigrid import rules, sight, tasks

KINDS: dict[type, int] = {
    Wall: sight.WALL,
    Floor: sight.FLOOR,
    Door: sight.DOOR,
    Key: sight.KEY,
    Ball: sight.BALL,
    Box: sight.BOX,
    Goal: sight.GOAL,
    Lava: sight.LAVA,
}
_SCENERY = frozenset({Wall, Floor, Goal, Lava})
_LOOKS = {
    (kind, kind.__name__.lower(), color): (
        number | index << sight.COLOR_SHIFT | (sight.OPAQUE if kind is Wall else 0)
    )
    for kind, number in KINDS.items()
    for index, color in enumerate(sight.COLORS)
}
_METHODS = frozenset(
    name for kind in (Grid, Door) for name, _ in inspect.getmembers(kind, inspect.isfunction)
)
_UNNUMBERED = rules.MOST_OBJECTS
_MOST_STEPS = 2**53  # up to which a float holds every count
_task_of: Any = functools.cache(tasks.task_of)


class _Census:
    """Numbers an env's objects. It gives the same numbers for as long as the env is unchanged.

    Attributes:
        grid: Each cell's number. An empty one has 0, and a grey wall 1.
        things: By number, the objects. ``looks`` and ``contains`` are the record's tables.
    """

    def __init__(self, env: Any) -> None:
        self.things: list[Any] = [None, None]
        self.looks, self.contains = [sight.EMPTY, sight.GREY_WALL], [0, 0]
        cells = env.grid.grid
        # Nearly every cell is empty or a wall, so this is the only line that visits them all.
        self.grid = grid = bytearray(
            [
                0 if x is None else 1 if type(x) is Wall and x.color == "grey" else _UNNUMBERED
                for x in cells
            ]
        )
        scenery: dict[int, int] = {}
        cell = -1
        while (cell := grid.find(_UNNUMBERED, cell + 1)) >= 0:
            if type(thing := cells[cell]) not in _SCENERY:
                grid[cell] = self._add(thing)
            elif (look := _look(thing)) in scenery:
                grid[cell] = scenery[look]
            else:
                grid[cell] = scenery[look] = self._add(thing)
        self.carrying = 0 if env.carrying is None else self._add(env.carrying)

    def _add(self, thing: Any) -> int:
        number, look = len(self.things), _look(thing)
        if number == rules.MOST_OBJECTS:
            raise Unsupported("its grid has too many objects")
        if thing in self.things:
            raise Unsupported(f"one {thing.type} is in two places")
        self.things.append(thing)
        self.looks.append(look)
        self.contains.append(0)
        if type(thing) is Box and thing.contains is not None:
            self.contains[number] = self._add(thing.contains)
        return number


def read(env: Any, record: Any, is_new: bool) -> None:
    """``is_new`` says that MiniGrid's own code has just made the grid and all its objects."""
    grid = env.grid
    width, height, direction = grid.width, grid.height, env.agent_dir
    if type(grid) is not Grid or min(width, height) < 3 or len(grid.grid) != width * height:
        raise Unsupported("its grid is not a plain Grid")
    if len(grid.grid) > rules.MOST_CELLS:
        raise Unsupported(f"its grid has more than {rules.MOST_CELLS} cells")
    if type(direction) not in (int, np.int64) or not 0 <= direction < 4:
        raise Unsupported(f"agent_dir must be an int from 0 to 3, got {direction!r:.80}")
    for name, least in (("step_count", 0), ("max_steps", 1)):
        if type(count := getattr(env, name)) is not int or not least <= count < _MOST_STEPS:
            raise Unsupported(f"{name} must be an int of at least {least}, got {count!r:.80}")
        record[name] = count
    census = _Census(env)
    if not is_new:
        _require_plain(env, census)
    count = len(census.things)
    record["x"], record["y"] = tasks.point(env.agent_pos, "agent_pos")
    record["width"], record["height"], record["direction"] = width, height, direction
    record["carrying"], record["see_through"] = census.carrying, bool(env.see_through_walls)
    record["has_moved"] = record["has_changes"] = False
    record["grid"].data[: len(census.grid)] = census.grid
    record["looks"][:count], record["contains"][:count] = census.looks, census.contains
    record["event"] = rules.UNTOUCHED
    tasks.read(_task_of(type(env)), env, record, census.things)


def write(record: Any, env: Any) -> None:
    """The env must be as it was read. Its objects stay the same Python objects."""
    env.step_count = int(record["step_count"])
    env.agent_dir = type(env.agent_dir)(record["direction"])
    if record["has_moved"]:
        env.agent_pos = record["x"], record["y"]
    if not record["has_changes"]:
        return
    census, cells, width = _Census(env), env.grid.grid, env.grid.width
    things, grid = census.things, record["grid"][: len(cells)]
    for cell in (grid != np.frombuffer(census.grid, np.uint8)).nonzero()[0].tolist():
        cells[cell] = things[grid[cell]]
    env.carrying = things[record["carrying"]]
    tables = (record[name][: len(things)].tolist() for name in ("looks", "event", "place"))
    for thing, old, look, event, place in zip(things, census.looks, *tables, strict=True):
        if look != old:
            thing.is_open, thing.is_locked = not look & sight.OPAQUE, bool(look & rules.HAS_LOCK)
        if event == rules.PICKED_UP:
            thing.cur_pos = np.array([-1, -1])
        elif event == rules.DROPPED:
            thing.cur_pos = np.array([place % width, place // width])
        elif event == rules.WANDERED:
            thing.init_pos = thing.cur_pos = np.int64(place % width), np.int64(place // width)


def _look(thing: Any) -> int:
    kind = type(thing)
    if kind not in KINDS:
        raise Unsupported(f"its grid holds a {kind.__name__}")
    if (look := _LOOKS.get((kind, thing.type, thing.color))) is None:
        raise Unsupported(f"a {kind.__name__} on its grid is a {thing.color} {thing.type}")
    if kind is not Door:
        return look
    if type(thing.is_open) is not bool or type(thing.is_locked) is not bool:
        raise Unsupported("a door's is_open and is_locked must be bools")
    return rules.door_look(look, thing.is_open, thing.is_locked)


def _require_plain(env: Any, census: _Census) -> None:
    """Looks for what only a user's edit can have put there."""
    if env.actions is not Actions or type(env.mission) is not str:
        raise Unsupported("its actions or its mission have been replaced by another type")
    things = [thing for thing in (*env.grid.grid, *census.things) if thing is not None]
    for thing in things:
        _look(thing)
    for owner in (env.grid, *things):
        if names := _METHODS.intersection(vars(owner)):
            raise Unsupported(f"a {type(owner).__name__}'s method {min(names)} has been replaced")
