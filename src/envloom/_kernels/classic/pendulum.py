"""Pendulum-v1: a uniform rod on a motor, with angle 0 upright."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from envloom._kernels.classic.base import Classic, box, floats, is_numpy
from envloom._kernels.exact import clip, cos, modulo, sin, square, square32
from envloom._kernels.kernel import Kernel, Unsupported
from envloom._kernels.stock import PYTHON_NUMBERS, Alone
from envloom._util.old_versions import NUMPY_1


def _observe(env: Any, obs: Any) -> None:
    env.sine = sin(env.angle)  # the next step needs it too
    obs[0], obs[1], obs[2] = cos(env.angle), env.sine, env.spin


def reset(env: Any, options: Any, rng: Any, obs: Any) -> None:
    env.angle = rng.uniform(-options.x_init, options.x_init)
    env.spin = rng.uniform(-options.y_init, options.y_init)
    env.torque, env.plain_state = math.nan, False
    _observe(env, obs)


def step(env: Any, action: Any, rng: Any, obs: Any) -> tuple[float, bool]:
    # In Gymnasium the action is float32, and so is each term with it until it meets a NumPy
    # float64. `wide_torque` and `wide_gain` say that a parameter is such a float64, and
    # `plain_state` that the state is Python floats, which do not widen a term. In NumPy 1, the
    # clipped action is always float32, and every term with it is float64.
    if env.wide_torque:
        torque = clip(np.float64(action[0]), -env.max_torque, env.max_torque)
        effort = 0.001 * square(torque)
    else:
        most = np.float64(np.float32(env.max_torque))
        torque = clip(np.float64(action[0]), -most, most)
        narrow = np.float64(np.float32(0.001) * square32(torque))
        effort = 0.001 * square(torque) if NUMPY_1 else narrow
    if env.wide_torque or env.wide_gain or NUMPY_1:
        motor = env.gain * torque
    else:
        motor = np.float64(np.float32(env.gain) * np.float32(torque))
    tilt = modulo(env.angle + math.pi, 2 * math.pi) - math.pi
    cost = square(tilt) + 0.1 * square(env.spin)
    if env.plain_state and not (env.wide_torque or NUMPY_1):
        cost = np.float64(np.float32(cost) + np.float32(effort))
    else:
        cost += effort
    spin = env.spin + (3 * env.g / (2 * env.l) * env.sine + motor) * env.dt
    env.spin = clip(spin, -env.max_speed, env.max_speed)
    env.angle += env.spin * env.dt
    env.torque, env.plain_state = torque, False
    _observe(env, obs)
    return -cost, False


class Pendulum(Classic):
    alone = Alone.PYTHON
    entry_point = "gymnasium.envs.classic_control.pendulum:PendulumEnv"
    coordinates = ("angle", "spin")
    numbers = ("g", "m", "l", "dt", "max_speed", "max_torque")
    helpers = ("angle_normalize",)
    trials = (
        {"state": (-9.0, 7.9), "m": 0.7},
        {"state": (20.0, -7.9), "l": np.float64(1.3)},
        {"max_torque": np.float64(0.9)},
    )
    kernel = Kernel(
        "Pendulum-v1",
        reset,
        step,
        box(3),
        box(1),
        state={**floats((*coordinates, "sine", "torque")), "plain_state": False},
        params={**floats((*numbers, "gain")), "wide_gain": False, "wide_torque": False},
        options={"x_init": math.pi, "y_init": 1.0},
    )

    def read(self, env: Any, record: Any) -> None:
        super().read(env, record)
        inertia = float(env.m * env.l**2)
        if not abs(inertia) > 1e-30:
            raise Unsupported(f"m * l**2 is out of the kernel's range: {inertia}")
        record["gain"], record["sine"] = 3.0 / inertia, sin(record["angle"])
        given = getattr(env, "state", None)  # by set_attr, it may be a list of Python floats
        record["plain_state"] = given is not None and all(type(x) in PYTHON_NUMBERS for x in given)
        torque = getattr(env, "last_u", None)
        record["torque"] = torque if isinstance(torque, np.floating) else math.nan
        record["wide_gain"] = is_numpy(env.m) or is_numpy(env.l)
        record["wide_torque"] = is_numpy(env.max_torque) and not NUMPY_1

    def write(self, record: Any, env: Any) -> None:
        super().write(record, env)
        torque = record["torque"] if record["wide_torque"] else np.float32(record["torque"])
        env.last_u = None if math.isnan(torque) else torque
