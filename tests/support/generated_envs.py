"""Envs that are put together at random from the kinds of attribute that people really use.

Each attribute changes now and then, and shows only in the reward at the end of some episodes. So a
save or a restart that loses one is not caught by the latest row.
"""

import argparse
import array
import asyncio
import collections
import dataclasses
import decimal
import enum
import fractions
import functools
import io
import itertools
import pathlib
import queue
import random
import types
import zlib
from collections.abc import Callable
from typing import NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Mode(enum.Enum):
    EASY, NORMAL, HARD = range(3)


@dataclasses.dataclass
class Config:
    level: int = 1


class Slotted:
    __slots__ = ("level",)

    def __init__(self, level=1):
        self.level = level


class Rules:
    def easy(self):
        return 1

    def hard(self):
        return 2


class Table(dict):
    level = 1


Pair = collections.namedtuple("Pair", "level history")
MAPS = ({"level": 1}, {"level": 2}, {"level": 3})  # constants, which no load may write into
PRESETS = (Config(1), Config(2), Config(3))


class Kind(NamedTuple):
    """A kind of attribute, and how an env uses it."""

    make: Callable
    change: Callable  # takes the value and a count; returns a new value, or None if done in place
    read: Callable  # gives a number that depends on the value
    saveable: bool  # a save must succeed if the env holds it directly


def _raise_level(value, count):
    value.level = count


def _closure():
    level = [1]

    def read(more=0):
        level[0] += more
        return level[0]

    return read


def _cycle_set(value, count):
    value.add(value.pop() + 8 * (count % 3))


def _in_place(function):
    return lambda value, count: (function(value, count), None)[1]


def _level(value):
    return value.level


def _text(value):
    return zlib.crc32(str(value).encode())


def _size(value):
    return value.qsize()


def _with_view(start):
    array = np.full(3, start)
    return [array, array[:1]]


def _through_view(value):
    value[0] += 1
    return value[1][0]


def _counting():
    count = 0
    while True:
        yield (count := count + 1)


KINDS = {
    "int": Kind(lambda: 1, lambda x, n: x + n, int, True),
    "list": Kind(list, _in_place(list.append), sum, True),
    "deque": Kind(
        lambda: collections.deque(maxlen=3), _in_place(collections.deque.append), sum, True
    ),
    "array": Kind(lambda: np.zeros(3), _in_place(np.ndarray.__iadd__), np.sum, True),
    "large array": Kind(lambda: np.zeros(20_000), _in_place(np.ndarray.__iadd__), np.sum, True),
    "set": Kind(set, _in_place(set.add), sum, True),
    "Namespace": Kind(lambda: argparse.Namespace(level=1), _raise_level, _level, True),
    "SimpleNamespace": Kind(lambda: types.SimpleNamespace(level=1), _raise_level, _level, True),
    "dataclass": Kind(Config, _raise_level, _level, True),
    "slots": Kind(Slotted, _raise_level, _level, True),
    "constant dict": Kind(lambda: MAPS[0], lambda x, n: MAPS[n % 3], lambda x: x["level"], True),
    "constant object": Kind(lambda: PRESETS[0], lambda x, n: PRESETS[n % 3], _level, True),
    "Enum": Kind(lambda: Mode.EASY, lambda x, n: Mode(n % 3), lambda x: x.value, True),
    "named tuple": Kind(lambda: Pair(1, []), lambda x, n: Pair(n, [*x.history, n]), _text, True),
    "Path": Kind(lambda: pathlib.Path("level1"), lambda x, n: x.with_name(f"l{n}"), _text, True),
    "Decimal": Kind(lambda: decimal.Decimal("0.1"), lambda x, n: x + n, float, True),
    "Fraction": Kind(lambda: fractions.Fraction(1, 3), lambda x, n: x + n, float, True),
    "array.array": Kind(lambda: array.array("i"), _in_place(array.array.append), sum, True),
    "PriorityQueue": Kind(
        queue.PriorityQueue, _in_place(queue.PriorityQueue.put), lambda x: sum(x.queue), True
    ),
    "Box": Kind(
        lambda: spaces.Box(0, 1, (2,)),
        lambda x, n: spaces.Box(0, n, (2,)),
        lambda x: x.high[0],
        True,
    ),
    "Box in place": Kind(
        lambda: spaces.Box(0, 1, (2,)), lambda x, n: x.high.fill(n), lambda x: x.high[0], True
    ),
    "Random": Kind(
        lambda: random.Random(0), _in_place(lambda x, n: x.random()), lambda x: x.random(), True
    ),
    "bound method": Kind(
        lambda: Rules().easy,
        lambda x, n: (x.__self__.easy, x.__self__.hard)[n % 2],
        lambda x: x(),
        False,
    ),
    "partial": Kind(
        lambda: functools.partial(max, 1, 0),
        lambda x, n: functools.partial(max, n, 0),
        lambda x: x(),
        False,
    ),
    "lambda": Kind(lambda: lambda: 1, lambda x, n: lambda: n, lambda x: x(), False),
    "closure": Kind(_closure, _in_place(lambda x, n: x(n)), lambda x: x(), False),
    "popped set": Kind(
        lambda: set(range(6)), _cycle_set, lambda x: _cycle_set(x, 0) or _text(x), False
    ),
    "iterator": Kind(itertools.count, _in_place(lambda x, n: next(x)), next, False),
    "generator": Kind(_counting, _in_place(lambda x, n: next(x)), next, False),
    "dict subclass": Kind(Table, _raise_level, _level, False),
    "masked array": Kind(
        lambda: np.ma.arange(9), lambda x, n: np.ma.masked_less(x.data, n % 7), np.ma.sum, False
    ),
    "SimpleQueue": Kind(queue.SimpleQueue, _in_place(queue.SimpleQueue.put), _size, False),
    "asyncio.Queue": Kind(asyncio.Queue, _in_place(asyncio.Queue.put_nowait), _size, True),
    "function's attribute": Kind(_closure, _raise_level, lambda x: getattr(x, "level", 1), False),
    "view in a list": Kind(lambda: _with_view(0), lambda x, n: _with_view(n), _through_view, False),
    "StringIO": Kind(io.StringIO, _in_place(lambda x, n: x.write("x")), lambda x: x.tell(), False),
    "open file": Kind(
        lambda: open(__file__, "rb"),  # noqa: SIM115
        _in_place(lambda x, n: x.read(1)),
        lambda x: x.tell(),
        False,
    ),
}
PLACES = ("directly", "in an object", "in a dict", "in a list of objects", "until deleted")


class Trait(NamedTuple):
    """One attribute of a generated env: a key of KINDS, one of PLACES, and when it changes."""

    kind: str
    place: str
    period: int  # episodes between changes
    last: int  # the last episode in which it changes
    when: str  # "reset" or "step"

    @property
    def saveable(self):
        return KINDS[self.kind].saveable and self.place in PLACES[:2]


class Generated(gym.Env):
    """Has an attribute for each trait. They show in the last reward of every third episode."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = spaces.Discrete(3)

    def __init__(self, traits):
        self.traits, self.episode = [tuple(trait) for trait in traits], 0
        for index, trait in enumerate(traits):
            setattr(self, f"a{index}", _placed(KINDS[trait.kind].make(), trait.place))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.count = self.episode + 1, 0
        self.position, self.length = self.np_random.random(), self.np_random.integers(3, 9)
        self.change("reset")
        return np.array([self.position]), {}

    def step(self, action):
        self.count += 1
        self.position += action + self.np_random.random()
        if self.count == 2:
            self.change("step")
        done = bool(self.count == self.length)
        reward = self.score() if done and self.episode % 3 == 0 else 0.0
        return np.array([self.position]), reward, done, False, {}

    def change(self, when):
        for index, trait in enumerate(map(Trait._make, self.traits)):
            if trait.when != when or self.episode % trait.period or self.episode > trait.last:
                continue
            if trait.place == "until deleted":
                vars(self).pop(f"a{index}", None)
                continue
            holder, key = self.find(index, trait)
            new = KINDS[trait.kind].change(holder[key], self.episode)
            holder[key] = holder[key] if new is None else new

    def find(self, index, trait):
        """The dict that holds a trait's value, and its key there."""
        if trait.place in ("directly", "until deleted"):
            return vars(self), f"a{index}"
        holder = vars(self)[f"a{index}"]
        if trait.place == "in a dict":
            return holder, "x"
        return vars(holder if trait.place == "in an object" else holder[0]), "x"

    def score(self):
        total = 0.0
        for index, trait in enumerate(map(Trait._make, self.traits)):
            if hasattr(self, f"a{index}"):
                holder, key = self.find(index, trait)
                total += (1 + float(KINDS[trait.kind].read(holder[key])) % 997) * (index + 1)
        return total


def _placed(value, place):
    if place == "in a dict":
        return {"x": value}
    holder = types.SimpleNamespace(x=value)
    return {"in an object": holder, "in a list of objects": [holder]}.get(place, value)


def random_traits(seed, only_saveable=False):
    choices = random.Random(seed)
    kinds = [name for name, kind in KINDS.items() if kind.saveable or not only_saveable]
    return [
        Trait(
            choices.choice(kinds),
            choices.choice(PLACES[:2] if only_saveable else PLACES),
            choices.randrange(1, 5),
            choices.choice([3, 7, 10**9]),
            choices.choice(["reset", "step"]),
        )
        for _ in range(choices.randrange(1, 7 if only_saveable else 4))
    ]
