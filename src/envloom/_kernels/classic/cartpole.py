"""CartPole-v1: a pole on a cart, with no friction."""

from __future__ import annotations

from typing import Any

from gymnasium import spaces

from envloom._kernels.classic.base import Classic, box, equals, floats
from envloom._kernels.exact import sin_cos, square
from envloom._kernels.gymnasium_internals import private
from envloom._kernels.kernel import Kernel, Unsupported
from envloom._kernels.stock import Alone
from envloom._util.old_versions import GYMNASIUM_0


def reset(env: Any, options: Any, rng: Any, obs: Any) -> None:
    obs[0] = env.x = rng.uniform(options.low, options.high)
    obs[1] = env.speed = rng.uniform(options.low, options.high)
    obs[2] = env.angle = rng.uniform(options.low, options.high)
    obs[3] = env.spin = rng.uniform(options.low, options.high)
    env.falls = 0


def _squared(value: float) -> Any:
    """Gymnasium 0.29 has ``x**2`` in place of ``np.square``, which may differ in the last bit."""
    return square(value) if GYMNASIUM_0 else value * value


def step(env: Any, action: Any, rng: Any, obs: Any) -> tuple[float, bool]:
    sine, cosine = sin_cos(env.angle)
    x, speed, angle, spin, tau = env.x, env.speed, env.angle, env.spin, env.tau
    push = env.force_mag * (2 * action - 1)  # a branch here would be mispredicted half the time
    drive = (push + env.polemass_length * _squared(spin) * sine) / env.total_mass
    arm = env.length * (4.0 / 3.0 - env.masspole * _squared(cosine) / env.total_mass)
    turning = (env.gravity * sine - cosine * drive) / arm
    new_speed = speed + tau * (drive - env.polemass_length * turning * cosine / env.total_mass)
    new_spin = spin + tau * turning
    obs[0] = env.x = x = x + tau * (speed if env.euler else new_speed)
    obs[1] = env.speed = new_speed
    obs[2] = env.angle = angle = angle + tau * (spin if env.euler else new_spin)
    obs[3] = env.spin = new_spin
    if not (abs(x) > env.x_threshold or abs(angle) > env.theta_threshold_radians):
        return (0.0 if env.sutton_barto else 1.0), False
    env.falls += 1  # Gymnasium pays for the first terminated step, but not for any after it
    return (-1.0 if env.sutton_barto else 1.0 if env.falls == 1 else 0.0), True


class CartPole(Classic):
    alone = Alone.PYTHON
    entry_point = "gymnasium.envs.classic_control.cartpole:CartPoleEnv"
    coordinates = ("x", "speed", "angle", "spin")
    numbers = (
        *("gravity", "masspole", "total_mass", "length", "polemass_length", "force_mag", "tau"),
        *("x_threshold", "theta_threshold_radians"),
    )
    trials = (
        {"state": (2.3, 3.0, 0.0, 0.0), "_sutton_barto_reward": True},
        {"state": (0.0, 0.0, -0.15, -1.0), "kinematics_integrator": "semi-implicit"},
    )
    kernel = Kernel(
        "CartPole-v1",
        reset,
        step,
        box(4),
        spaces.Discrete(2),
        state={**floats(coordinates), "falls": 0},
        params={**floats(numbers), "euler": True, "sutton_barto": False},
        options={"low": -0.05, "high": 0.05},
    )

    def read(self, env: Any, record: Any) -> None:
        super().read(env, record)
        record["euler"] = equals(env.kinematics_integrator, "euler", "kinematics_integrator")
        record["sutton_barto"] = not GYMNASIUM_0 and bool(private(env, "_sutton_barto_reward"))
        beyond = env.steps_beyond_terminated
        if beyond is not None and (type(beyond) is not int or beyond < 0):
            raise Unsupported(
                f"steps_beyond_terminated must be None or a count, got {beyond!r:.80}"
            )
        record["falls"] = 0 if beyond is None else beyond + 1

    def write(self, record: Any, env: Any) -> None:
        super().write(record, env)
        if GYMNASIUM_0 and record["_length"]:  # there, a step leaves a tuple
            env.state = tuple(env.state)
        env.steps_beyond_terminated = int(record["falls"]) - 1 if record["falls"] else None
