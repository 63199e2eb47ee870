"""Envs whose state is hard to bring back, and envs that fail on cue. Workers import this."""

import ctypes
import itertools
import os
import random
import signal
import struct
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Walk(gym.Env):
    """A random walk, pushed by the action and shifted by `drift` and the option "start"."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = spaces.Discrete(3)

    def __init__(self, length=9):
        self.length, self.drift = length, 0.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count, self.position = 0, self.np_random.random() + (options or {}).get("start", 0)
        return self.observe(), {"start": self.position}

    def step(self, action):
        self.count += 1
        self.position += action - 1 + self.drift + self.np_random.normal()
        return self.observe(), self.position, self.count == self.length, False, {"at": self.count}

    def observe(self):
        return np.array([self.position, self.extra()])

    def extra(self):
        """The second value of the observation, in which a subclass shows its own state."""
        return 0.0

    def push(self, distance):
        self.position += distance


class Curriculum(Walk):
    """Its episode counter shows only from the episode `shown` on."""

    def __init__(self, shown=0):
        super().__init__()
        self.episodes, self.shown = 0, shown

    def reset(self, *, seed=None, options=None):
        self.episodes += 1
        return super().reset(seed=seed, options=options)

    def extra(self):
        return self.episodes * (self.episodes >= self.shown)


class OwnGenerators(Walk):
    """Unseeded generators of its own, one reached through a bound method."""

    def __init__(self):
        super().__init__()
        self.python, self.legacy = random.Random(), np.random.RandomState()
        self.draw = self.python.random

    def extra(self):
        return self.draw() + self.legacy.normal()


class Aliased(Walk):
    """Carries an array across episodes that it knows by three names, one of them a view."""

    def __init__(self):
        super().__init__()
        self.totals = self.same = np.zeros(4)
        self.tail = self.totals[2:]

    def extra(self):
        self.same += 1
        self.tail *= 1.01
        return self.totals.sum()


class Visits(Walk):
    """Carries a large table across episodes, and shows it late."""

    def __init__(self):
        super().__init__()
        self.visits = np.zeros(200_000)

    def extra(self):
        self.visits[0] += 1
        return float(self.visits[0] > 60)


class Thing:
    """An object that is not plain data."""

    def __init__(self):
        self.wear = 0


class Worn(gym.Wrapper):
    """Carries objects across episodes, and never shows them."""

    def __init__(self, env):
        super().__init__(env)
        self.things = [Thing()]

    def step(self, action):
        self.things[0].wear += 1
        return super().step(action)


class Iterating(Walk):
    """Carries state in an iterator, which is not plain data."""

    def __init__(self):
        super().__init__()
        self.ticks = itertools.count()

    def extra(self):
        return next(self.ticks)


class Entropy(Walk):
    """Shows numbers from the operating system, which no replay repeats."""

    def extra(self):
        return random.SystemRandom().random()


class GlobalDraws(Walk):
    """Draws from the global generator of NumPy, and never shows what it drew."""

    def extra(self):
        return 0 * np.random.random()


class Snapshots(Iterating):
    """As Iterating, but get_state and set_state cover the iterator."""

    def get_state(self):
        tick = next(self.ticks)
        self.ticks = itertools.count(tick)
        return struct.pack("q", tick)

    def set_state(self, state):
        self.ticks = itertools.count(*struct.unpack("q", state))


class Cued(Walk):
    """Fails on cue, which is while the file `cue` is not empty.

    `how` is the kind of failure. `where` is a method's name, "constructor", or the number of a step
    in the episode. Each such call uses up a character of the file; for a "-", it does not fail.
    """

    def __init__(self, cue, how="raise", where="step"):
        super().__init__()
        self.cue_path, self.how, self.where = str(cue), how, where
        self.fail("constructor")

    def reset(self, *, seed=None, options=None):
        self.fail("reset")
        return super().reset(seed=seed, options=options)

    def step(self, action):
        obs, *rest = super().step(action)
        return obs * np.nan if self.fail("step") or self.fail(self.count) else obs, *rest

    def push(self, distance):
        self.fail("push")
        super().push(distance)

    def fail(self, where):
        cue = Path(self.cue_path)
        if where != self.where or not cue.exists() or not (left := cue.read_text()):
            return False
        cue.write_text(left[1:])
        if left[0] == "-":  # a call that goes well
            return False
        if self.how == "raise":
            raise ZeroDivisionError("the env broke")
        if self.how == "exit":
            os._exit(3)
        if self.how == "segfault":
            ctypes.string_at(0)
        if self.how == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.how == "hang":
            time.sleep(1000)
        return True


class Nested(Walk):
    """Holds one list under two names, and ordinary state under names that suggest a handle."""

    def __init__(self):
        super().__init__()
        self.stats = {"a": [0], "b": [0]}
        self.current, self.profile, self.port = self.stats["a"], "easy", 0
        self.reward_window = Thing()

    def reset(self, *, seed=None, options=None):
        self.port += 1
        self.reward_window.wear += 1
        self.profile = "hard" if self.port > 2 else "easy"
        self.current = self.stats["ab"[self.port > 2]]
        return super().reset(seed=seed, options=options)

    def extra(self):
        self.current[0] += 1
        late = self.port + self.reward_window.wear + (self.profile == "hard")
        return self.stats["b"][0] + late * (self.count == self.length)


class Chain(Walk):
    """A graph of objects far deeper than Python's stack."""

    def __init__(self):
        super().__init__()
        self.nodes = [Thing() for _ in range(1500)]
        for node, following in itertools.pairwise(self.nodes):
            node.neighbours = [following, self]


class Noisy(Walk):
    """Its get_state and set_state mean something else, and the first draws a random number."""

    def get_state(self):
        return self.position + self.np_random.normal()

    def set_state(self, position):
        self.position = position
