"""MountainCar-v0 and MountainCarContinuous-v0: a weak car in a valley of height sin(3x)."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import spaces

from envloom._kernels.classic.base import Classic, box, floats, is_numpy
from envloom._kernels.exact import clip, cos
from envloom._kernels.kernel import Kernel, Unsupported
from envloom._kernels.stock import PYTHON_NUMBERS, Alone, number
from envloom._util.old_versions import NUMPY_1

_TRACK = ("min_position", "max_position", "max_speed", "goal_position", "goal_velocity")
_OPTIONS = {"low": -0.6, "high": -0.4}
_ENDS = ((-1.15, -0.0699), (0.4, 0.0699), (0.58, 0.05), (-0.7, 0.07), (-0.3, -0.07))

# The type that a value has in Gymnasium's code, called its kind here. The result of an operation
# has the higher of its operands' kinds. In NumPy 1, each operation here is in float64.
_PYTHON, _FLOAT32, _FLOAT64 = range(3)


def reset(env: Any, options: Any, rng: Any, obs: Any) -> None:
    obs[0] = env.x = rng.uniform(options.low, options.high)
    obs[1] = env.speed = 0.0
    env.kind = _FLOAT64


def step(env: Any, action: Any, rng: Any, obs: Any) -> tuple[float, bool]:
    speed = env.speed + ((action - 1) * env.force + cos(3 * env.x) * -env.gravity)
    speed = clip(speed, -env.max_speed, env.max_speed)
    x = clip(env.x + speed, env.min_position, env.max_position)
    if x == env.min_position and speed < 0:
        speed = 0.0
    obs[0] = env.x = x
    obs[1] = env.speed = speed
    return -1.0, x >= env.goal_position and speed >= env.goal_velocity


def _as(kind: int, value: float) -> Any:
    """Rounds to this kind. For a sum or a product, that gives what float32 arithmetic would."""
    return np.float64(np.float32(value)) if kind == _FLOAT32 and not NUMPY_1 else value


def step_continuous(env: Any, action: Any, rng: Any, obs: Any) -> tuple[float, bool]:
    # In Gymnasium, the state is float64 after a reset and float32 after a step, and a clipped
    # value becomes the bound itself, a Python float. So this tracks the kind of each value.
    asked = np.float64(action[0])
    force, kind = asked, _FLOAT32
    if force < _as(kind, env.min_action):
        force, kind = env.min_action, _PYTHON
    if force > _as(kind, env.max_action):
        force, kind = env.max_action, _PYTHON
    kind = max(kind, env.power_kind)
    slope = 0.0025 * cos(_as(env.kind, 3 * env.x))
    gain = _as(kind, _as(kind, force * _as(kind, env.power)) - _as(kind, slope))
    kind = max(kind, env.kind)
    speed = _as(kind, env.speed + _as(kind, gain))
    if speed > _as(kind, env.max_speed):
        speed, kind = env.max_speed, _PYTHON
    if speed < _as(kind, -env.max_speed):
        speed, kind = -env.max_speed, _PYTHON
    x_kind = max(kind, env.kind)
    x = _as(x_kind, env.x + _as(x_kind, speed))
    if x > _as(x_kind, env.max_position):
        x, x_kind = env.max_position, _PYTHON
    if x < _as(x_kind, env.min_position):
        x, x_kind = env.min_position, _PYTHON
    if x == _as(x_kind, env.min_position) and speed < 0:
        speed, kind = 0.0, _PYTHON
    arrived = x >= _as(x_kind, env.goal_position) and speed >= _as(kind, env.goal_velocity)
    obs[0] = env.x = np.float64(np.float32(x))
    obs[1] = env.speed = np.float64(np.float32(speed))
    env.kind = _FLOAT32
    return (100.0 if arrived else 0.0) - asked * asked * 0.1, arrived


class MountainCar(Classic):
    alone = Alone.PYTHON
    entry_point = "gymnasium.envs.classic_control.mountain_car:MountainCarEnv"
    coordinates = ("x", "speed")
    numbers = (*_TRACK, "force", "gravity")
    trials = tuple({"state": state} for state in _ENDS)
    kernel = Kernel(
        "MountainCar-v0",
        reset,
        step,
        box(2),
        spaces.Discrete(3),
        state={**floats(coordinates), "kind": _FLOAT64},
        params=floats(numbers),
        options=_OPTIONS,
    )

    def write(self, record: Any, env: Any) -> None:
        super().write(record, env)
        if record["_length"]:  # Gymnasium's step leaves a tuple, with the int 0 at the wall
            stopped = record["x"] == record["min_position"] and record["speed"] == 0
            env.state = (record["x"], 0 if stopped else record["speed"])


class MountainCarContinuous(Classic):
    alone = Alone.PYTHON
    entry_point = "gymnasium.envs.classic_control.continuous_mountain_car:Continuous_MountainCarEnv"
    coordinates = ("x", "speed")
    numbers = (*_TRACK, "min_action", "max_action", "power")
    state_dtypes = (np.float32, np.float64)
    trials = (
        *({"state": np.array(state, np.float32)} for state in _ENDS),
        {"power": np.float64(0.002)},
    )
    kernel = Kernel(
        "MountainCarContinuous-v0",
        reset,
        step_continuous,
        box(2),
        box(1),
        state={**floats(coordinates), "kind": _FLOAT64},
        params={**floats(numbers), "power_kind": _PYTHON},
        options=_OPTIONS,
    )

    def read(self, env: Any, record: Any) -> None:
        super().read(env, record)
        for name in self.numbers[:-1]:  # the step tracks the kind of no parameter but the last
            number(getattr(env, name), name, PYTHON_NUMBERS)
        record["power_kind"] = _FLOAT64 if is_numpy(env.power) else _PYTHON
        state = getattr(env, "state", None)
        if type(state) is np.ndarray:
            record["kind"] = _FLOAT32 if state.dtype == np.float32 else _FLOAT64
        elif state is not None:
            raise Unsupported(f"state must be a NumPy array, got {state!r:.80}")

    def write(self, record: Any, env: Any) -> None:
        super().write(record, env)
        if record["kind"] == _FLOAT32:
            env.state = env.state.astype(np.float32)
