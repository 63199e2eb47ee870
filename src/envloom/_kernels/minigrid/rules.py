"""The compiled step of every MiniGrid task, and the record that it works on.

A cell of the grid holds an object's *number*, which is its index into the record's tables. Walls,
floors, goals and lava never change, so all with one look share a number.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from envloom._data.layout import Array
from envloom._kernels.exact import integer_below
from envloom._kernels.kernel import Unsupported
from envloom._kernels.loop import truncate
from envloom._kernels.minigrid import sight, tasks
from envloom._kernels.minigrid.sight import BOX, DOOR, EMPTY, FLOOR, GOAL, KEY, LAVA

LEFT, RIGHT, FORWARD, PICK_UP, DROP, TOGGLE, DONE = range(7)
MOST_CELLS, MOST_OBJECTS = 128 * 128, 255
HAS_LOCK = sight.OPAQUE << 1  # a bit of a door's look, since an open door can be locked too
NOWHERE = -1

# What last set an object's `cur_pos`. Each of these leaves another type of value there.
UNTOUCHED, PICKED_UP, DROPPED, WANDERED = range(4)

_TRIES = 101  # that an obstacle has to find a free cell
_STATE_BITS = 255 << sight.STATE_SHIFT | sight.OPAQUE | HAS_LOCK
_COLOR_BITS = 255 << sight.COLOR_SHIFT


def _table(dtype: Any) -> Array:
    return np.zeros(MOST_OBJECTS, dtype)


STATE: dict[str, Any] = {
    **dict.fromkeys(("x", "y", "direction", "carrying", "step_count", "max_steps"), 0),
    **dict.fromkeys(("width", "height", "task", "door", "second_door", "obstacle_count"), 0),
    "see_through": False,
    # Since the env was read: whether the agent has moved, and whether any object has changed.
    "has_moved": False,
    "has_changes": False,
    "target": np.zeros(2, np.int64),
    "decoy": np.zeros(2, np.int64),
    "obstacles": _table(np.uint8),
    "looks": _table(np.uint32),
    "contains": _table(np.uint8),
    "wanted": _table(np.uint8),  # 1 if the task is to pick it up
    "event": _table(np.uint8),
    "place": _table(np.int16),  # the cell in which that event left it
    "grid": np.zeros(MOST_CELLS, np.uint8),
}


def step_to_dict(env: Any, action: int, rng: Any, obs: Any) -> tuple[float, bool]:
    result = step_to_image(env, action, rng, obs.image)
    obs.direction = env.direction
    return result


def step_to_image(env: Any, action: int, rng: Any, image: Array) -> tuple[float, bool]:
    dx, dy = sight.heading(env.direction)
    x, y, task = env.x + dx, env.y + dy, env.task
    if task == tasks.OBSTACLES and action > FORWARD:
        action = LEFT
    elif task == tasks.MEMORY and action == PICK_UP:
        action = TOGGLE
    if not (0 <= action <= DONE and 0 <= x < env.width and 0 <= y < env.height):
        raise Unsupported("the action is unknown, or the agent faces the edge of the grid")
    front, carried = _kind(env, env.grid[y * env.width + x]), env.carrying
    first_was_open, second_was_open = _is_open(env, env.door), _is_open(env, env.second_door)
    if task == tasks.OBSTACLES:
        for index in range(env.obstacle_count):
            _wander(env, env.obstacles[index], rng)
    env.step_count += 1
    if env.step_count >= env.max_steps:
        truncate(env)
    entered = _act(env, action, x, y)
    won, ended = entered == GOAL, entered in (GOAL, LAVA)
    agent, shown = (env.x, env.y, env.direction), env.looks[env.carrying]
    sight.draw(image, env.grid, env.looks, (env.width, env.height), agent, shown, env.see_through)

    is_wanted = env.carrying != 0 and env.wanted[env.carrying] != 0
    to_x, to_y = env.target[0], env.target[1]
    if task == tasks.PICK_UP:
        won |= action == PICK_UP and is_wanted
    elif task == tasks.FETCH and env.carrying:
        won, ended = is_wanted, True
    elif task == tasks.GO_TO:
        won |= action == DONE and abs(env.x - to_x) + abs(env.y - to_y) == 1
        ended |= action in (DONE, TOGGLE)
    elif task == tasks.MEMORY:
        won |= env.x == to_x and env.y == to_y
        if env.x == env.decoy[0] and env.y == env.decoy[1]:
            won, ended = False, True
    elif task == tasks.PUT_NEAR and action == PICK_UP:
        ended |= env.carrying != 0 and not is_wanted
    elif task == tasks.PUT_NEAR and action == DROP and carried:
        won, ended = env.carrying == 0 and abs(x - to_x) <= 1 and abs(y - to_y) <= 1, True
    elif task == tasks.RED_BLUE:
        if _is_open(env, env.second_door):
            won, ended = first_was_open, True
        elif second_was_open and _is_open(env, env.door):
            won, ended = False, True
    elif task == tasks.UNLOCK:
        won |= action == TOGGLE and _is_open(env, env.door)
    elif task == tasks.OBSTACLES and action == FORWARD and front != EMPTY and front != GOAL:
        return -1.0, True
    return (1 - 0.9 * (env.step_count / env.max_steps) if won else 0.0), won or ended


def door_look(look: int, is_open: bool, is_locked: bool) -> int:
    """A door's look in another state."""
    state = sight.OPEN if is_open else sight.LOCKED if is_locked else sight.CLOSED
    flags = (0 if is_open else sight.OPAQUE) | (HAS_LOCK if is_locked else 0)
    return look & ~_STATE_BITS | state << sight.STATE_SHIFT | flags


def _act(env: Any, action: int, x: int, y: int) -> int:
    """Does an action on the cell in front. Returns the kind of what the agent walks into, or 0."""
    cell = y * env.width + x
    number = env.grid[cell]
    kind, look = _kind(env, number), env.looks[number]
    if action <= RIGHT:
        env.direction = (env.direction + (3 if action == LEFT else 1)) % 4
    elif action == FORWARD:
        if kind in (EMPTY, FLOOR, GOAL, LAVA) or (kind == DOOR and _is_open(env, number)):
            env.x, env.y, env.has_moved = x, y, True
            return kind
    elif action == PICK_UP and KEY <= kind <= BOX and not env.carrying:
        env.carrying, env.grid[cell] = number, 0
        _note(env, number, PICKED_UP, NOWHERE)
    elif action == DROP and kind == EMPTY and env.carrying:
        _note(env, env.carrying, DROPPED, cell)
        env.carrying, env.grid[cell] = 0, env.carrying
    elif action == TOGGLE and kind == BOX:
        env.grid[cell], env.has_changes = env.contains[number], True
    elif action == TOGGLE and kind == DOOR:
        has_key = env.looks[env.carrying] == KEY | look & _COLOR_BITS
        if has_key or not look & HAS_LOCK:
            opens = look & (HAS_LOCK | sight.OPAQUE) != 0
            env.looks[number], env.has_changes = door_look(look, opens, False), True
    return 0


def _wander(env: Any, number: int, rng: Any) -> None:
    """Moves an obstacle to a random free cell nearby, if it finds one."""
    old = env.place[number]
    left, top = max(old % env.width - 1, 0), max(old // env.width - 1, 0)
    for _ in range(_TRIES):
        x = left + integer_below(min(env.width - left, 3), rng)
        y = top + integer_below(min(env.height - top, 3), rng)
        cell = y * env.width + x
        if not env.grid[cell] and (x != env.x or y != env.y):
            env.grid[cell], env.grid[old] = number, 0
            _note(env, number, WANDERED, cell)
            return


def _note(env: Any, number: int, event: int, cell: int) -> None:
    env.event[number], env.place[number], env.has_changes = event, cell, True


def _kind(env: Any, number: int) -> int:
    return int(env.looks[number] & 255)


def _is_open(env: Any, door: int) -> bool:
    return not env.looks[door] & sight.OPAQUE
