"""Users' kernels for the tests. Each has a param `trap`, which makes it go wrong."""

import copy

import gymnasium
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


PRIZE = 1.0


def coins_reset(env, options, rng, obs):
    env.cell = rng.integers(0, 3)
    env.info.start = env.cell
    obs.cell, obs["body"].speed[1] = env.cell, rng.random()
    if env.trap == 3:
        obs.body.speed[0] = np.nan


def coins_step(env, action, rng, obs):
    while env.trap == 4:
        pass
    env.cell += action
    found = rng.random() < 0.5
    env.info.coins += found
    env.info["luck"], env.info.won = rng.normal(), env.cell >= 4
    env.info.trail[action, 0] += 1
    obs.cell, obs["is lit"][action] = env.cell, True
    obs.map[action, 2] = 7 + env.info.coins
    speed = np.zeros(2 if env.trap == 5 else 3, np.float32)
    speed[0] = np.nan if env.trap == 1 else rng.random()
    obs.body.speed = speed
    obs["body"]["heat"] = np.nan if env.trap == 2 else env.cell / 3
    return PRIZE * found, env.info.won


# Its leaves need padding between them, and its info has every kind of value.
COINS = {
    "reset": coins_reset,
    "step": coins_step,
    "observation_space": spaces.Dict(
        map=spaces.Box(0, 255, (3, 3), np.uint8),
        cell=spaces.Discrete(6),
        **{"is lit": spaces.Box(0, 1, (3,), bool)},
        body=spaces.Dict(speed=spaces.Box(0, 1, (3,)), heat=spaces.Box(0, 9, (), np.float64)),
    ),
    "action_space": spaces.Discrete(3),
    "state": {"cell": 0},
    "params": {"trap": 0},
    "info": {
        "won": False,
        "coins": 2,
        "trail": np.ones((3, 1), np.int16),
        "luck": 0.5,
        "start": np.uint8(0),
    },
    "max_episode_steps": 4,
}


class Coins(gymnasium.Env):
    """The same game as an ordinary env. It shares no code with the kernel."""

    observation_space, action_space = COINS["observation_space"], COINS["action_space"]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell, self.steps = self.np_random.integers(0, 3), 0
        self.info = {**copy.deepcopy(COINS["info"]), "start": np.uint8(self.cell)}
        return self._obs([0, self.np_random.random(), 0], 0), copy.deepcopy(self.info)

    def step(self, action):
        rng, info = self.np_random, self.info
        self.cell, self.steps, found = self.cell + action, self.steps + 1, rng.random() < 0.5
        info.update(coins=info["coins"] + found, luck=rng.normal(), won=bool(self.cell >= 4))
        info["trail"][action] += 1
        obs = self._obs([rng.random(), 0, 0], self.cell / 3)
        obs["is lit"][action], obs["map"][action, 2] = True, 7 + info["coins"]
        return obs, float(found), info["won"], self.steps >= 4, copy.deepcopy(info)

    def _obs(self, speed, heat):
        body = {"speed": np.array(speed, np.float32), "heat": np.float64(heat)}
        blank = {"map": np.zeros((3, 3), np.uint8), "is lit": np.zeros(3, bool)}
        return {**blank, "cell": np.int64(self.cell), "body": body}


def register_coins(name="Coins-v0", **changes):
    compiled.register(name, **{**COINS, **changes})
    return name
