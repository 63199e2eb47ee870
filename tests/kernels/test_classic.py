"""The five built-in kernels against Gymnasium's own envs, in every bit."""

import gymnasium as gym
import numba
import numpy as np
import pytest
from oracle import derived_seed, same

from envloom._envs.layers import layers
from envloom._kernels import exact, jit, thread_pool
from envloom._kernels.classic import STOCK
from envloom._util.old_versions import GYMNASIUM_0

F64 = np.float64
# Each dict holds one env's parameters. They cover every type that changes how NumPy rounds.
SETTINGS = {
    "CartPole-v1": [
        {"gravity": F64(3.71), "length": 0.83, "polemass_length": 0.07, "force_mag": 7},
        {"kinematics_integrator": "semi-implicit", "tau": 0.031, "_sutton_barto_reward": True},
        {"theta_threshold_radians": 9.0, "x_threshold": 0.7, "total_mass": 1.9, "masspole": 0.3},
    ],
    "Pendulum-v1": [
        {"g": 9.81, "m": 0.73, "l": 1.19, "dt": 0.07, "max_speed": 5.5, "max_torque": 1.7},
        {"m": F64(0.73), "g": F64(3.3)},
        {"max_torque": F64(1.7), "l": np.int64(2)},
        {"l": 3, "max_torque": 1, "_max_episode_steps": 13},
    ],
    "MountainCar-v0": [
        {"force": 0.013, "gravity": F64(0.0031)},
        {"force": 0.02, "goal_velocity": 0.09, "max_speed": 0.06, "min_position": -0.9},
    ],
    "MountainCarContinuous-v0": [
        {"power": 0.013},
        {"power": F64(0.013), "min_action": -0.7, "max_action": 0.9},
        {"power": 0.03, "goal_velocity": 0.09, "max_speed": 0.06, "min_position": -0.9},
    ],
    "Acrobot-v1": [
        {"book_or_nips": "nips", "AVAIL_TORQUE": [-9.5, 1, 11.0], "MAX_VEL_1": 3.0},
        {"torque_noise_max": 4.0, "LINK_MASS_2": 0.37, "LINK_MOI": F64(0.21), "dt": 0.13},
        {"LINK_LENGTH_1": 1.31, "LINK_COM_POS_1": 0.43, "LINK_COM_POS_2": 0.61, "LINK_MASS_1": 2},
    ],
}
WIDE = {"low": -1.1, "high": 0.55, "x_init": 11, "y_init": 7.5}  # each env ignores some
STATE = ("state", "_elapsed_steps", "steps_beyond_terminated", "last_u", "np_random_seed")


def test_every_kernel_has_settings_to_test():
    assert set(STOCK) == set(SETTINGS)


def holder(env, name):
    """The layer that has this attribute, if any. Gymnasium 0.29 has no `set_wrapper_attr`."""
    return next((layer for layer in reversed(layers(env)) if name in dir(layer)), None)


def compare(envs, bare, steps, options=None):
    """Steps a batch and its bare envs side by side. Returns the terminations and truncations.

    Each action is held for a few steps, and some lie out of bounds, so as to reach extreme states.
    """
    rng, count = np.random.default_rng(0), len(bare)
    first = [env.reset(seed=derived_seed(3, i), options=options)[0] for i, env in enumerate(bare)]
    assert envs.reset(seed=3, options=options).obs.tobytes() == np.stack(first).tobytes()
    actions, ends = envs.sample_actions(), np.zeros(2, int)
    for index in range(steps):
        fresh = envs.sample_actions() * (1.3 if actions.ndim == 2 else 1)
        changed = rng.random(count) < 0.2
        actions[changed] = fresh[changed]
        step = envs.step(actions)
        for i, env in enumerate(bare):
            final, reward, terminated, truncated, _ = env.step(actions[i])
            obs = env.reset(options=options)[0] if terminated or truncated else final
            ours = step.final_obs[i].tobytes(), step.obs[i].tobytes(), step._rows.reward[i]
            assert ours == (final.tobytes(), obs.tobytes(), reward), (index, i)
            assert (step.terminated[i], step.truncated[i]) == (terminated, truncated)
            ends += terminated, truncated
        if index % 50 == 0:  # the state is float64, so it shows more than the observation
            for name in (name for name in STATE if holder(bare[0], name)):
                same(envs.get_attr(name), [env.get_wrapper_attr(name) for env in bare], name)
    assert envs._core.session.backend.name == "compiled"
    return ends


@pytest.mark.parametrize("env_id", STOCK)
def test_whole_episodes_with_the_stock_settings(build, env_id):
    envs = build(env_id, 4, backend="compiled")
    steps = max(gym.spec(env_id).max_episode_steps + 10, 500)
    assert compare(envs, [gym.make(env_id) for _ in range(4)], steps).sum() >= 4


@pytest.mark.parametrize("options", [None, WIDE], ids=["usual starts", "wide starts"])
@pytest.mark.parametrize("env_id", STOCK)
def test_parameters_for_each_env(build, env_id, options):
    settings, kwargs = [*SETTINGS[env_id], {}], {"max_episode_steps": 60}
    envs = build(env_id, len(settings), backend="compiled", env_kwargs=kwargs)
    bare = [gym.make(env_id, **kwargs) for _ in settings]
    for i, own in enumerate(settings):
        for name, value in own.items():
            if GYMNASIUM_0 and name == "_sutton_barto_reward":
                continue
            envs.set_attr(name, value, [i])
            setattr(holder(bare[i], name), name, value)
            same(envs.get_attr(name, [i]), [value])
    terminations, truncations = compare(envs, bare, 400, options)
    assert terminations or env_id == "Pendulum-v1"
    assert truncations or env_id == "CartPole-v1"


@pytest.mark.parametrize(
    ("env_id", "kwargs"),
    [
        ("CartPole-v1", {"sutton_barto_reward": True, "max_episode_steps": -1}),
        ("Pendulum-v1", {"g": 3.7, "render_mode": "rgb_array", "disable_env_checker": True}),
        ("MountainCarContinuous-v0", {"goal_velocity": 0.01}),
    ],
)
def test_constructor_arguments(build, env_id, kwargs):
    envs = build(env_id, 2, env_kwargs=kwargs, workers=None)
    compare(envs, [gym.make(env_id, **kwargs) for _ in range(2)], 60, WIDE)


@pytest.mark.parametrize("workers", [2, 3])
@pytest.mark.parametrize(("env_id", "num_envs"), [("CartPole-v1", 1001), ("Acrobot-v1", 7)])
def test_threads_change_nothing(build, monkeypatch, env_id, num_envs, workers):
    monkeypatch.setattr(thread_pool, "SECONDS_PER_THREAD", 1e-9)
    alone, shared = (
        build(env_id, num_envs, seed=0, backend="compiled", workers=count) for count in (1, workers)
    )
    alone.reset(), shared.reset()
    pairs = [(alone.step(a), shared.step(a)) for a in (alone.sample_actions() for _ in range(300))]
    assert 1 + len(shared._core.session.backend._arrays.pool._helpers) == workers
    for ours, theirs in pairs:
        for name in ("obs", "final_obs", "action", "reward", "done", "episode_length"):
            assert getattr(ours, name).tobytes() == getattr(theirs, name).tobytes()


def test_arithmetic_that_a_compiler_would_round_otherwise():
    rng = np.random.default_rng(0)
    values = rng.normal(size=30_000) * 10.0 ** rng.integers(-3, 3, 30_000)
    values = [*values.tolist(), 0.0, -0.0, 1e-170, 2 * np.pi, -2 * np.pi, -1e-20, 1e17]

    def each(x):
        narrow = exact.sin32(x), exact.cos32(x), exact.square32(x)
        return exact.sin(x), exact.cos(x), exact.square(x), exact.modulo(x, 2 * np.pi), narrow

    compiled = numba.njit(jit._Linker(None).link(each).py_func)
    assert list(map(compiled, values)) == list(map(each, values))
    assert any(exact.square(x) != x * x for x in values)


def test_short_cuts_round_as_the_c_library_does():
    def misses(angles):
        return sum([exact.sin_cos(x) != (exact.sin(x), exact.cos(x)) for x in angles])

    angles = np.random.default_rng(0).uniform(-0.26, 0.26, 5_000_000)
    assert numba.njit(jit._Linker(None).link(misses).py_func)(angles) == 0
