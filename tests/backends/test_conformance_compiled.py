"""The compiled back end, on one thread and on several, against a plain loop over bare envs.

`test_conformance.py` cannot include it, because the envs there have no kernels.
"""

import copy
import functools
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from conformance import CALLS, N, Twin, play
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from kernels import WALK
from oracle import PlainLoop

from envloom import compiled
from envloom._envs import catalogue
from envloom._kernels import thread_pool
from envloom._kernels.classic import STOCK


class Interpreted(gym.Env):
    """A user's kernel as a bare env. It runs the functions as Python, and uses none of envloom."""

    def __init__(self, kernel):
        self.kernel = kernel
        self.observation_space = kernel["observation_space"]
        self.action_space = kernel["action_space"]
        self.fields = SimpleNamespace(**copy.deepcopy(kernel["state"] | kernel["params"]))

    def call(self, name, argument):
        space = self.observation_space
        obs = np.zeros(space.shape or 1, space.dtype)
        result = self.kernel[name](self.fields, argument, self.np_random, obs)
        return obs.reshape(space.shape), result

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        options = SimpleNamespace(**self.kernel["options"] | (options or {}))
        return self.call("reset", options)[0], {}

    def step(self, action):
        obs, (reward, terminated) = self.call("step", action)
        return obs, reward, bool(terminated), False, {}


@pytest.fixture(params=[1, 3], ids=["1 thread", "3 threads"])
def pair(request, build, monkeypatch):
    """Builds a compiled batch and its plain loop, from a stock id or a kernel's declaration."""
    monkeypatch.setattr(catalogue, "_registered", dict(catalogue._registered))
    monkeypatch.setattr(thread_pool, "SECONDS_PER_THREAD", 1e-9)  # every step is worth sharing
    helpers, sizes, work = set(), [], thread_pool.ThreadPool._help

    def counted(pool, number, lock):
        helpers.add(number)
        work(pool, number, lock)

    monkeypatch.setattr(thread_pool.ThreadPool, "_help", counted)

    def pair(env, num_envs, limit, autoreset=True, seed=None):
        def bare():
            if isinstance(env, str):
                return gym.make(env, max_episode_steps=limit)
            return gym.wrappers.TimeLimit(Interpreted(env), limit)

        name = env if isinstance(env, str) else "Mine-v0"
        if not isinstance(env, str):
            compiled.register(name, **env)
        layout = {"backend": "compiled", "workers": request.param}
        kwargs = {"max_episode_steps": limit}
        envs = build(name, num_envs, seed=seed, autoreset=autoreset, env_kwargs=kwargs, **layout)
        sizes.append(num_envs)
        return envs, functools.partial(PlainLoop, bare, num_envs, autoreset)

    yield pair
    assert 1 + len(helpers) == min(request.param, max(sizes)), "the threads never ran"


@pytest.mark.parametrize("autoreset", [True, False])
@pytest.mark.parametrize("env_id", [*STOCK, "FrozenLake8x8-v1", "Taxi-v4"])
def test_stock_kernels(pair, env_id, autoreset):
    envs, plain_loop = pair(env_id, N, 30, autoreset, seed=7)
    assert play(envs, plain_loop(), 7, 70) >= 2 * N


@pytest.mark.parametrize("num_envs", [1, 2, 11, 12, 13, 257])  # three threads split a step in 12
def test_any_size(pair, num_envs):
    envs, plain_loop = pair("CartPole-v1", num_envs, 14, seed=1)
    assert play(envs, plain_loop(), 1, 30) >= 2 * num_envs


@pytest.mark.parametrize("autoreset", [True, False])
@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1", WALK], ids=["cart", "rod", "walk"])
def test_random_calls(pair, env, autoreset):
    envs, plain_loop = pair(env, N, 3, autoreset)
    envs.single_action_space.seed(0)

    @settings(max_examples=20)
    @given(st.lists(CALLS, min_size=15, max_size=30))
    def check(calls):
        both = Twin(envs, plain_loop())
        both.reset(None, 0, {})
        both.step(None)  # threads start only after some steps of the whole batch
        both.make_calls(calls)

    check()


def kernel_for(observation_space, action_space):
    """Its observations are random zeros and ones. Its reward depends on every cell of an action."""

    def of_array(action):
        total = 0.0
        for value in action.flat:
            total = 2 * total + float(value)
        return total

    def of_scalar(action):
        return float(action)

    reward_of = of_array if action_space.shape else of_scalar

    def reset(env, options, rng, obs):
        for index in range(obs.size):
            if rng.random() < 0.5:  # the other cells must be zero already
                obs.flat[index] = 1

    def step(env, action, rng, obs):
        reset(env, None, rng, obs)
        return reward_of(action), rng.random() < 0.2

    declared = {"observation_space": observation_space, "action_space": action_space}
    return {"reset": reset, "step": step, "state": {}, "params": {}, "options": {}, **declared}


@pytest.mark.parametrize("autoreset", [True, False])
@pytest.mark.parametrize(
    ("observation_space", "action_space"),
    [
        (spaces.Discrete(5, start=-2), spaces.Box(-1, 1, (2, 3))),
        (spaces.Box(0, 255, (3, 3, 3), np.uint8), spaces.Discrete(4, start=-1)),
        (spaces.MultiBinary((2, 3)), spaces.MultiBinary(3)),
        (spaces.MultiDiscrete([[2, 3], [4, 5]]), spaces.Box(-1, 1, (), np.float64)),
        (spaces.Box(0, 1, (), np.float32), spaces.Box(-9, 9, (3,), np.int16)),
        (spaces.Box(0, 1, (3,), bool), spaces.MultiDiscrete([[2, 3], [4, 5]])),
    ],
    ids=lambda space: f"{type(space).__name__}{space.shape}",
)
def test_every_kind_of_space(pair, observation_space, action_space, autoreset):
    envs, plain_loop = pair(kernel_for(observation_space, action_space), N, 5, autoreset, seed=3)
    assert (envs.single_observation_space, envs.single_action_space) == (
        observation_space,
        action_space,
    )
    assert play(envs, plain_loop(), 3, 50) >= 5 * N
