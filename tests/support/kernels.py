"""A user's kernel for the tests: a random walk, whose param `trap` makes its step go wrong."""

import numpy as np
from gymnasium import spaces

from envloom import compiled


def _toward(goal, position):
    return goal - position


def walk_reset(env, options, rng, obs):
    env.goal, env.size = options.goal, rng.integers(2, 9)
    env.position[0], env.position[1] = rng.normal(), rng.random()
    obs[0, 0], obs[0, 1] = env.position[0], env.position[1]


def walk_step(env, action, rng, obs):
    if action[0] == 2:
        env.position[0] += env.pace * rng.standard_normal()
    env.position[1] += action[1]
    env.size -= 1
    obs[0, 0], obs[1, 1] = env.position[0], env.position[1]
    if env.trap == 1:
        raise KeyError("sprung")
    if env.trap == 2:
        obs[1, 0] = np.nan
    if env.trap == 3:
        obs[env.trap, 0] = 1.0
    reward = np.nan if env.trap == 4 else 1e39 if env.trap == 5 else 1.0
    return reward * _toward(env.goal, env.position[0]), env.size == 0


def walk_picture(env):
    return np.full((16, 16, 3), env.size, np.uint8)


WALK = {
    "reset": walk_reset,
    "step": walk_step,
    "observation_space": spaces.Box(-np.inf, np.inf, (2, 2), np.float64),
    "action_space": spaces.MultiDiscrete([3, 2, 2], np.int8),
    "state": {"position": np.zeros(2), "goal": 0.0, "size": 0},
    "params": {"pace": 0.5, "trap": 0},
    "options": {"goal": 50.0},
    "max_episode_steps": 6,
    "render": walk_picture,
}


def register_walk(name="Walk-v0", **changes):
    compiled.register(name, **{**WALK, **changes})
    return name
