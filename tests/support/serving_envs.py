"""Envs for the server's tests. Its processes import this module, so it stays light."""

import os
import pickle
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from envs import Counter
from gymnasium import spaces

LARGE = 2**62 + 1  # no float64 holds it


def filed(number, **kwargs):
    """The operator's factory, which builds whatever a test has put in the server's folder."""
    return pickle.loads(Path(f"{number}.factory").read_bytes())(**kwargs)


class Puppet(Counter):
    """Action 1 waits for the file `gate`, and says so in `gate.reached`; 2 raises; 3 exits."""

    action_space = spaces.Discrete(4)

    def __init__(self, gate=None, length=1000, closed=None):
        super().__init__(length, closed=closed)
        self.gate = gate

    def reset(self, *, seed=None, options=None):
        obs, _ = super().reset(seed=seed)
        return obs, {"options": options} if options else {}

    def step(self, action):
        if action == 1:
            Path(f"{self.gate}.reached").touch()
            while not os.path.exists(self.gate):
                time.sleep(0.005)
        if action == 2:
            raise ZeroDivisionError("the env broke")
        if action == 3:
            os._exit(3)
        return super().step(action)


class DiesDrawing(Counter):
    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def render(self):
        os._exit(3)

    def step(self, action):
        return *super().step(action)[:4], {"huge": 10**5000} if action else {}


class Talker(gym.Env):
    """Its info has as many quotation marks as the action says."""

    observation_space, action_space = spaces.Text(4), spaces.Box(0, 10**9, (1,), np.int64)

    def reset(self, *, seed=None, options=None):
        return "new", {}

    def step(self, action):
        return "said", 0.0, False, False, {"text": '"' * int(action[0])}


class Exotic(gym.Env):
    """What is hard to carry: infinite bounds, nesting, a large int64, an image, bools and text."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    observation_space = spaces.Dict(
        [
            ("image", spaces.Box(0, 255, (5, 4, 3), np.uint8)),
            ("far", spaces.Box(np.array([-np.inf, 0]), np.inf, (2,), np.float64)),
            ("pair", spaces.Tuple([spaces.Box(0, LARGE + 9, (), np.int64), spaces.Discrete(3)])),
            ("lit", spaces.Box(0, 1, (2,), bool)),
            ("word", spaces.Text(8)),
        ]
    )
    action_space = spaces.Dict(
        [("push", spaces.Box(-np.inf, np.inf, (2,))), ("say", spaces.Tuple([spaces.Text(4)]))]
    )

    def __init__(self, length=2):
        self.length = length

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return self.observe(), {}

    def step(self, action):
        self.count += 1
        info = {"heard": action, "gap": float("nan"), 7: np.int32(self.count), "odd": range(3)}
        return self.observe(), 0.1, self.count == self.length, False, info

    def observe(self):
        return {
            "image": self.render(),
            "far": np.array([-np.inf, 0.1 * self.count]),
            "pair": (np.int64(LARGE + self.count), self.count % 3),
            "lit": np.array([True, self.count == 1]),
            "word": f"w{self.count}",
        }

    def render(self):
        return (np.arange(60, dtype=np.uint8) * 4 + self.count).reshape(5, 4, 3)
