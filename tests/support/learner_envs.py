"""Envs for the tests of normalisation and masks, which workers and the server import."""

import gymnasium as gym
import numpy as np
from envs import Counter
from gymnasium import spaces


class Parts(Counter):
    """Episodes of random length. Its picture is large enough for a rollout to pool it."""

    observation_space = spaces.Dict(
        action_mask=spaces.Box(0, 1, (2,), np.int8),
        picture=spaces.Box(0, 255, (24, 24), np.uint8),
        place=spaces.Box(-np.inf, np.inf, (2,), np.float64),
        room=spaces.Discrete(9),
    )

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        self.length = int(self.np_random.integers(2, 6))
        return result

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, float(obs["place"][0]), *rest

    def observe(self):
        return {
            "action_mask": np.array([1, self.count % 2], np.int8),
            "picture": self.np_random.integers(0, 256, (24, 24), np.uint8),
            "place": self.np_random.normal(100, 5, 2),
            "room": self.count,
        }


class Picky(Counter):
    """It forbids the action that equals its count, and says so in the way that `source` names."""

    action_space = spaces.Discrete(4)

    def __init__(self, length=3, source="info"):
        super().__init__(length)
        self.source = source
        if source == "obs":
            parts = {"action_mask": spaces.MultiBinary(4), "count": self.observation_space}
            self.observation_space = spaces.Dict(parts)

    def reset(self, *, seed=None, options=None):
        obs, info = super().reset(seed=seed)
        return self.told(obs, info)

    def step(self, action):
        assert action != self.count
        obs, *result, info = super().step(action)
        obs, info = self.told(obs, info)
        return obs, *result, info

    def told(self, obs, info):
        mask = {"action_mask": (np.arange(4) != self.count).astype(np.int8)}
        if self.source == "obs":
            return {"count": obs, **mask}, info
        return obs, mask if self.source == "info" else info


class WithMethod(gym.Wrapper):
    def action_masks(self):
        env = self.unwrapped
        assert env.count < env.length, "asked after the end"
        return [action != env.count for action in range(4)]


def picky(source, length=3):
    env = Picky(length, source)
    return WithMethod(env) if source == "method" else env
