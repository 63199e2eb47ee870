"""The level generators of Empty, DoorKey and FourRooms, compiled. Any other env resets in Python.

A trained agent ends an episode within tens of steps, and a Python reset takes as long as 500 of the
kernel's. So the kernel draws the same numbers, and lays the level out in the record alone. When the
real env is next needed, its own ``reset`` builds that level from the numbers that were drawn.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from envloom._data.layout import Array
from envloom._kernels.exact import integer_below
from envloom._kernels.gymnasium_internals import private
from envloom._kernels.minigrid import rules, sight, tasks

EMPTY, EMPTY_ANYWHERE, DOOR_KEY, FOUR_ROOMS = range(4)
_GENERATORS = {"EmptyEnv": EMPTY, "DoorKeyEnv": DOOR_KEY, "FourRoomsEnv": FOUR_ROOMS}
_LEAST_SIZE = {EMPTY: 4, DOOR_KEY: 5, FOUR_ROOMS: 9}  # below it, there may be no room to place all

_WALL, _FIRST_OBJECT = 1, 2  # numbers, as `world` gives them
_GREEN, _YELLOW = (sight.COLORS.index(name) << sight.COLOR_SHIFT for name in ("green", "yellow"))
_GOAL, _KEY = sight.GOAL | _GREEN, sight.KEY | _YELLOW
_DOOR = rules.door_look(sight.DOOR | _YELLOW, False, True)

STATE: dict[str, Any] = {
    **dict.fromkeys(("generator", "start_x", "start_y", "start_direction", "draw_count"), 0),
    "draws": np.zeros(9, np.int64),  # of this level, without those that were rejected
    "is_ahead": False,  # the real env still has an earlier level
}


def read(env: Any, record: Any) -> bool:
    """Returns whether the kernel can make the env's next levels, which must keep its mission."""
    generator, size = _GENERATORS.get(type(env).__name__), (env.width, env.height)
    if generator is None or size != (record["width"], record["height"]):
        return False
    if min(size) < _LEAST_SIZE[generator] or env.mission != private(env, "_gen_mission")():
        return False
    if generator == FOUR_ROOMS:
        if any(private(env, f"_{name}_default_pos") is not None for name in ("agent", "goal")):
            return False
    elif generator == EMPTY and env.agent_start_pos is None:
        generator = EMPTY_ANYWHERE
    elif generator == EMPTY:
        (x, y), facing = tasks.point(env.agent_start_pos, "start", (tuple,)), env.agent_start_dir
        is_inside = 0 < x < env.width - 1 and 0 < y < env.height - 1
        if not (is_inside and type(facing) is int and 0 <= facing < 4):
            return False
        record["start_x"], record["start_y"], record["start_direction"] = x, y, facing
    record["generator"] = generator
    return all(type(side) is int for side in size)


def catch_up(record: Any, env: Any) -> None:
    """Has the env build the record's level, if it lacks that. Its generator does not move."""
    if record["is_ahead"]:
        record["is_ahead"], draws = False, iter(record["draws"][: record["draw_count"]])
        own = vars(env)
        own["_rand_int"] = lambda low, high: next(draws)
        try:
            env.reset()
        finally:
            del own["_rand_int"]


def reset_to_dict(env: Any, options: Any, rng: Any, obs: Any) -> None:
    reset_to_image(env, options, rng, obs.image)
    obs.direction = env.direction


def reset_to_image(env: Any, options: Any, rng: Any, image: Array) -> None:
    width, height, generator = env.width, env.height, env.generator
    env.draw_count = env.step_count = env.carrying = 0
    env.has_moved = env.has_changes = False
    env.is_ahead = True
    for y in range(height):
        for x in range(width):
            env.grid[y * width + x] = x == 0 or y == 0 or x == width - 1 or y == height - 1
    goal, door, key, across = (height - 1) * width - 2, rules.NOWHERE, rules.NOWHERE, width
    if generator == FOUR_ROOMS:
        _divide_into_rooms(env, rng)
    else:
        env.grid[goal] = _FIRST_OBJECT
    if generator == DOOR_KEY:
        across = _note(env, _between(2, width - 2, rng))
        _wall(env, across, width, height)
    env.x, env.y, env.direction = env.start_x, env.start_y, env.start_direction
    if generator != EMPTY:
        agent = _free_cell(env, across, rules.NOWHERE, rng)
        env.x, env.y, env.direction = agent % width, agent // width, _note(env, _between(0, 4, rng))
        if generator == DOOR_KEY:
            door = _note(env, _between(1, height - 2, rng)) * width + across
            key = _free_cell(env, across, agent, rng)
        elif generator == FOUR_ROOMS:
            goal = _free_cell(env, across, agent, rng)
    for cell, look in ((goal, _GOAL), (door, _DOOR), (key, _KEY)):
        if cell != rules.NOWHERE:  # objects are numbered in the order of their cells
            number = _FIRST_OBJECT + int(goal < cell) + int(0 <= door < cell) + int(0 <= key < cell)
            env.grid[cell], env.looks[number] = number, look
            env.contains[number], env.event[number] = 0, rules.UNTOUCHED
    pose = env.x, env.y, env.direction
    sight.draw(image, env.grid, env.looks, (width, height), pose, env.looks[0], env.see_through)


def _divide_into_rooms(env: Any, rng: Any) -> None:
    width, across, down = env.width, env.width // 2, env.height // 2
    for room in range(4):
        left, top = room % 2 * across, room // 2 * down
        if not left:
            _wall(env, top * width + across, width, down)
            env.grid[_note(env, _between(top + 1, top + down, rng)) * width + across] = 0
        if not top:
            _wall(env, down * width + left, 1, across)
            env.grid[down * width + _note(env, _between(left + 1, left + across, rng))] = 0


def _wall(env: Any, first: int, stride: int, count: int) -> None:
    for index in range(count):
        env.grid[first + index * stride] = _WALL


def _free_cell(env: Any, across: int, taken: int, rng: Any) -> int:
    """As ``place_obj``, in the first ``across`` columns."""
    while True:
        x = _between(0, across, rng)
        y = _between(0, env.height, rng)
        if not env.grid[y * env.width + x] and y * env.width + x != taken:
            return int(_note(env, x) + _note(env, y) * env.width)


def _between(low: int, high: int, rng: Any) -> int:
    return low + integer_below(high - low, rng) if high - low > 1 else low


def _note(env: Any, drawn: int) -> int:
    env.draws[env.draw_count] = drawn
    env.draw_count += 1
    return drawn
