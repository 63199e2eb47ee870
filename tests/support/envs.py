"""Small envs for the tests. Workers import this module, so it stays light."""

import copy
import ctypes
import os
import random
import signal
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Counter(gym.Env):
    """Its observation is its step count and its reward 1. It ends after `length` steps."""

    observation_space = spaces.Box(0, np.inf, (1,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, length=3, ending=(True, False), closed=None):
        self.length, self.ending, self.closed = length, ending, closed
        self.count = self.steps = self.resets = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        self.resets += 1
        return self.observe(), {}

    def step(self, action):
        if self.count >= self.length:
            raise RuntimeError("stepped after the end")
        self.count += 1
        self.steps += 1
        flags = self.ending if self.count == self.length else (False, False)
        return self.observe(), 1.0, *flags, {}

    def observe(self):
        return np.array([self.count], np.float32)

    def add(self, a, b=0):
        return self.count + a + b

    def close(self):
        if self.closed:
            with open(self.closed, "a") as file:
                file.write("x")


class Reuser(Counter):
    """Every instance hands out the same array and dict, and clears them in reset."""

    array = np.zeros(1, np.float32)
    info = {}  # noqa: RUF012

    def __init__(self, scale=1):
        super().__init__()
        self.scale = scale

    def reset(self, *, seed=None, options=None):
        super().reset()
        self.array[:] = 0
        self.info.clear()
        return self.array, self.info

    def step(self, action):
        obs, reward, terminated, truncated, _ = super().step(action)
        self.array[:] = obs * self.scale
        self.info.update(count=self.count * self.scale, array=self.array)
        return self.array, reward, terminated, truncated, self.info


class Goal(Counter):
    """Shows the goal of its options, which it takes out of the dict."""

    def reset(self, *, seed=None, options=None):
        self.goal = -1 if options is None else options.pop("goal")
        return super().reset(seed=seed)

    def observe(self):
        return np.array([self.goal], np.float32)


class Returns(Counter):
    """Returns what it is told to, from step `at` on; 0 is the reset."""

    def __init__(self, space=None, at=1, length=100, **fields):
        super().__init__(length)
        self.observation_space = space or Counter.observation_space
        self.at, self.fields = at, fields

    def observe(self):
        if self.count >= self.at and "obs" in self.fields:
            return self.fields["obs"]
        return self.observation_space.sample()

    def step(self, action):
        names = ("obs", "reward", "terminated", "truncated", "info")
        result = dict(zip(names, super().step(action), strict=True))
        if self.count >= self.at:
            result.update(self.fields)
        return tuple(result.values())


class Sampler(gym.Env):
    """Any spaces: random observations and endings, and its action comes back in the info."""

    def __init__(self, observation_space, action_space, quiet=False):
        self.quiet = quiet  # most infos are empty
        self.observation_space = copy.deepcopy(observation_space)
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        return self.observation_space.sample(), {"options": options} if options else {}

    def step(self, action):
        reward, end, cut = self.np_random.random(3)
        info = {} if self.quiet and reward < 0.7 else {"action": action}
        return self.observation_space.sample(), reward, end < 0.15, cut < 0.1, info


class GlobalNoise(Counter):
    def observe(self):
        return np.array([np.random.random() + random.random()], np.float32)


class Slow(Counter):
    def __init__(self, length=3, reset_seconds=0.0, step_seconds=0.0, closed=None):
        super().__init__(length, closed=closed)
        self.reset_seconds, self.step_seconds = reset_seconds, step_seconds

    def reset(self, *, seed=None, options=None):
        time.sleep(self.reset_seconds if self.resets else 0)
        return super().reset(seed=seed)

    def step(self, action):
        time.sleep(self.step_seconds)
        return super().step(action)


class Gated(Counter):
    """Its automatic reset lasts until the file `gate` exists."""

    def __init__(self, gate):
        super().__init__(1)
        self.gate = Path(gate)

    def reset(self, *, seed=None, options=None):
        while self.resets and not self.gate.exists():
            time.sleep(0.005)
        return super().reset(seed=seed)


class Faulty(Counter):
    """Fails in the way `how`, in the call `where`, if the file `armed` exists or is not given."""

    def __init__(self, how=None, where=None, armed=None, closed=None):
        super().__init__(100, closed=closed)
        self.how, self.where, self.armed = how, where, armed
        self.misbehave("constructor")

    def reset(self, *, seed=None, options=None):
        self.misbehave("reset")
        return super().reset(seed=seed)

    def step(self, action):
        self.misbehave("step")
        return super().step(action)

    def close(self):
        self.misbehave("close")
        super().close()

    def misbehave(self, where):
        if where != self.where or (self.armed and not os.path.exists(self.armed)):
            return
        if self.how == "raise":
            raise ZeroDivisionError("the env broke")
        if self.how == "exit":
            os._exit(3)
        if self.how == "sys.exit":
            sys.exit(4)
        if self.how == "segfault":
            ctypes.string_at(0)
        if self.how == "sleep":
            time.sleep(1000)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        while True:
            ctypes.PyDLL(None).sleep(1000)  # holding the interpreter's lock, as stuck C code does
