"""The rules that some of MiniGrid's classes add to the step, and the attributes that they use."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from envloom._kernels.kernel import Unsupported

PLAIN, PICK_UP, FETCH, GO_TO, MEMORY, PUT_NEAR, RED_BLUE, UNLOCK, OBSTACLES = range(9)

# By the class that defines the step.
_TASKS = {
    "MiniGridEnv": PLAIN,
    "BlockedUnlockPickupEnv": PICK_UP,
    "KeyCorridorEnv": PICK_UP,
    "ObstructedMazeEnv": PICK_UP,
    "UnlockPickupEnv": PICK_UP,
    "FetchEnv": FETCH,
    "GoToDoorEnv": GO_TO,
    "GoToObjectEnv": GO_TO,
    "MemoryEnv": MEMORY,
    "PutNearEnv": PUT_NEAR,
    "RedBlueDoorEnv": RED_BLUE,
    "UnlockEnv": UNLOCK,
    "DynamicObstaclesEnv": OBSTACLES,
}


def is_minigrids(kind: type) -> bool:
    return kind.__module__.startswith("minigrid.")


def task_of(kind: type) -> int | None:
    """``None`` if the class has a step that the kernel does not know."""
    owners = [base for base in kind.__mro__ if "step" in vars(base)][:-1]  # the last is Gymnasium's
    if len(owners) > 2 or not all(map(is_minigrids, owners)):
        return None
    return _TASKS.get(owners[0].__name__)


def read(task: int, env: Any, record: Any, things: Sequence[Any]) -> None:
    """Copies what a task's step reads from the env. ``things`` has the objects by their numbers."""
    record["task"] = task
    if task == PICK_UP:
        record["wanted"][: len(things)] = [thing is env.obj for thing in things]
    elif task == FETCH:
        _read_wanted(record, things, env.targetType, env.targetColor)
    elif task == GO_TO:
        record["target"] = point(env.target_pos, "target_pos")
    elif task == MEMORY:
        record["target"] = point(env.success_pos, "success_pos", (tuple,))
        record["decoy"] = point(env.failure_pos, "failure_pos", (tuple,))
    elif task == PUT_NEAR:
        record["target"] = point(env.target_pos, "target_pos")
        _read_wanted(record, things, env.move_type, env.moveColor)
    elif task == RED_BLUE:
        record["door"] = _number(things, env.red_door, "door")
        record["second_door"] = _number(things, env.blue_door, "door")
    elif task == UNLOCK:
        record["door"] = _number(things, env.door, "door")
    elif task == OBSTACLES:
        _read_obstacles(env, record, things)


def point(value: Any, name: str, kinds: Any = (tuple, list, np.ndarray)) -> tuple[int, int]:
    if type(value) in kinds:
        x, y = value
        if type(x) in (int, np.int64) and type(y) in (int, np.int64):
            x, y = int(x), int(y)
            if abs(x) + abs(y) < 2**31:
                return x, y
    raise Unsupported(f"{name} must be a tuple of two ints, got {value!r:.80}")


def _read_wanted(record: Any, things: Sequence[Any], kind: Any, color: Any) -> None:
    record["wanted"][: len(things)] = [
        thing is not None and bool(thing.type == kind and thing.color == color) for thing in things
    ]


def _number(things: Sequence[Any], thing: Any, kind: str) -> int:
    if thing not in things or thing.type != kind:
        raise Unsupported(f"the {kind} of its task is not on its grid")
    return things.index(thing)


def _read_obstacles(env: Any, record: Any, things: Sequence[Any]) -> None:
    if env.action_space.n != 3:  # with more, the agent could carry an obstacle away
        raise Unsupported("its action space has been replaced")
    grid, numbers = env.grid, [_number(things, ball, "ball") for ball in env.obstacles]
    for number, ball in zip(numbers, env.obstacles, strict=True):
        x, y = point(ball.cur_pos, "an obstacle's cur_pos")
        if not (0 <= x < grid.width and 0 <= y < grid.height and grid.get(x, y) is ball):
            raise Unsupported("an obstacle is not at its cur_pos")
        record["place"][number] = y * grid.width + x
    record["obstacle_count"] = len(numbers)
    record["obstacles"][: len(numbers)] = numbers
