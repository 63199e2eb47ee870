"""Acrobot-v1: two links with a motor at the elbow, moved by one Runge-Kutta step of order four."""

from __future__ import annotations

import math
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces

from envloom._kernels.classic.base import Classic, box, equals, floats
from envloom._kernels.exact import clip, cos, cos32, sin, sin32, square
from envloom._kernels.kernel import Kernel, Unsupported
from envloom._kernels.stock import number

_Four: TypeAlias = tuple[float, float, float, float]
_GRAVITY = 9.8
# These fields hold the squares of parameters, so that no step has to compute them.
_SQUARES = {"l1_2": "LINK_LENGTH_1", "c1_2": "LINK_COM_POS_1", "c2_2": "LINK_COM_POS_2"}


def reset(env: Any, options: Any, rng: Any, obs: Any) -> None:
    env.shoulder = np.float32(rng.uniform(options.low, options.high))
    env.elbow = np.float32(rng.uniform(options.low, options.high))
    obs[4] = env.shoulder_spin = np.float32(rng.uniform(options.low, options.high))
    obs[5] = env.elbow_spin = np.float32(rng.uniform(options.low, options.high))
    obs[0], obs[1] = cos32(env.shoulder), sin32(env.shoulder)
    obs[2], obs[3] = cos32(env.elbow), sin32(env.elbow)
    env.cosine, env.sine = cos(env.elbow), sin(env.elbow)


def _rates(env: Any, at: _Four, cosine: float, sine: float, torque: float) -> _Four:
    """The time derivative of a state, given the cosine and sine of its elbow."""
    shoulder, elbow, spin1, spin2 = at
    m1, m2, moi = env.LINK_MASS_1, env.LINK_MASS_2, env.LINK_MOI
    l1, c1, c2 = env.LINK_LENGTH_1, env.LINK_COM_POS_1, env.LINK_COM_POS_2
    weight2 = m2 * c2 * _GRAVITY * cos(shoulder + elbow - math.pi / 2)
    weight1 = (m1 * c1 + m2 * l1) * _GRAVITY * cos(shoulder - math.pi / 2)
    whole = m1 * env.c1_2 + m2 * (env.l1_2 + env.c2_2 + 2 * l1 * c2 * cosine) + moi + moi
    shared = m2 * (env.c2_2 + l1 * c2 * cosine) + moi
    swing = -m2 * l1 * c2 * square(spin2) * sine - 2 * m2 * l1 * c2 * spin2 * spin1 * sine
    load = swing + weight1 + weight2
    drive = torque + shared / whole * load
    if not env.nips:
        drive -= m2 * l1 * c2 * square(spin1) * sine
    turning2 = (drive - weight2) / (m2 * env.c2_2 + moi - square(shared) / whole)
    return spin1, spin2, -(shared * turning2 + load) / whole, turning2


def _plus(a: _Four, scale: float, b: _Four) -> _Four:
    return a[0] + scale * b[0], a[1] + scale * b[1], a[2] + scale * b[2], a[3] + scale * b[3]


def _wrapped(angle: float) -> float:
    if abs(angle) > 1e10:  # Gymnasium would subtract 2 pi in a loop, for hours or for ever
        raise OverflowError("an angle has grown past 1e10")
    while angle > math.pi:
        angle -= 2 * math.pi
    while angle < -math.pi:
        angle += 2 * math.pi
    return angle


def step(env: Any, action: Any, rng: Any, obs: Any) -> tuple[float, bool]:
    torque = env.torques[action]
    if env.torque_noise_max > 0:
        torque += rng.uniform(-env.torque_noise_max, env.torque_noise_max)
    start = (env.shoulder, env.elbow, env.shoulder_spin, env.elbow_spin)
    total = rate = _rates(env, start, env.cosine, env.sine, torque)
    for stage in range(3):
        at = _plus(start, env.dt if stage == 2 else env.dt / 2.0, rate)
        rate = _rates(env, at, cos(at[1]), sin(at[1]), torque)
        total = _plus(total, 1.0 if stage == 2 else 2.0, rate)
    end = _plus(start, env.dt / 6.0, total)
    env.shoulder, env.elbow = _wrapped(end[0]), _wrapped(end[1])
    env.cosine, env.sine, height = cos(env.elbow), sin(env.elbow), -cos(env.shoulder)
    obs[0], obs[1], obs[2], obs[3] = -height, sin(env.shoulder), env.cosine, env.sine
    obs[4] = env.shoulder_spin = clip(end[2], -env.MAX_VEL_1, env.MAX_VEL_1)
    obs[5] = env.elbow_spin = clip(end[3], -env.MAX_VEL_2, env.MAX_VEL_2)
    above = height > 0 and height - cos(env.elbow + env.shoulder) > 1.0
    return (0.0 if above else -1.0), above


class Acrobot(Classic):
    entry_point = "gymnasium.envs.classic_control.acrobot:AcrobotEnv"
    coordinates = ("shoulder", "elbow", "shoulder_spin", "elbow_spin")
    numbers = (
        *("LINK_LENGTH_1", "LINK_MASS_1", "LINK_MASS_2", "LINK_COM_POS_1", "LINK_COM_POS_2"),
        *("LINK_MOI", "MAX_VEL_1", "MAX_VEL_2", "dt", "torque_noise_max"),
    )
    helpers = ("rk4", "wrap", "bound")
    state_dtypes = (np.float32, np.float64)
    trials = (
        {"state": (0.1, -3.0, -12.0, 27.0), "torque_noise_max": 0.3},
        {"state": (2.0, 0.1, 5.0, 1.0), "book_or_nips": "nips"},
    )
    kernel = Kernel(
        "Acrobot-v1",
        reset,
        step,
        box(6),
        spaces.Discrete(3),
        state=floats((*coordinates, "cosine", "sine")),  # of the elbow, for the next step
        params={**floats((*numbers, *_SQUARES)), "torques": np.zeros(3), "nips": False},
        options={"low": -0.1, "high": 0.1},
    )

    def read(self, env: Any, record: Any) -> None:
        super().read(env, record)
        torques = env.AVAIL_TORQUE
        if type(torques) is np.ndarray and torques.dtype in (np.float64, np.int64):
            torques = torques.tolist()
        if type(torques) not in (list, tuple) or len(torques) != 3:
            raise Unsupported(f"AVAIL_TORQUE must be a list of 3 numbers, got {torques!r:.80}")
        record["torques"] = [number(torque, "AVAIL_TORQUE") for torque in torques]
        record["nips"] = equals(env.book_or_nips, "nips", "book_or_nips")
        for field, name in _SQUARES.items():
            record[field] = square(record[name])
        record["cosine"], record["sine"] = cos(record["elbow"]), sin(record["elbow"])

    def write(self, record: Any, env: Any) -> None:
        super().write(record, env)
        if not record["_length"]:  # Gymnasium's state is float32 until the first step
            env.state = env.state.astype(np.float32)
