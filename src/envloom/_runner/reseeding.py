"""Gives an env a future of its own, by seeding its random generators in mid-episode."""

from __future__ import annotations

import random
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from envloom._data.seeds import for_levels
from envloom._envs.layers import layers
from envloom._runner.env_state import EnvState
from envloom._runner.operations import EnvOperation
from envloom._state.attributes import mutables_in
from envloom._state.history import Change
from envloom._state.walk import walk
from envloom._util.pickling import GENERATORS, is_global_generator


@dataclass(slots=True)
class Reseed(EnvOperation, Change):
    """Seeds every generator that the env and its wrappers hold."""

    seed: int

    def apply(self, state: EnvState) -> None:
        """Only a replay runs it. It must not run inside the env's own global generators."""
        state.sync_wrappers()
        stack = layers(state.env)
        done = {id(getattr(stack[-1], "np_random", None))}
        for place, item in mutables_in(x for x in walk(stack) if not x.alias).items():
            is_own = issubclass(type(item), GENERATORS) and not is_global_generator(item)
            if is_own and id(item) not in done:
                done.add(id(item))
                # Its place goes into its seed, so that two generators do not draw the same numbers.
                key = zlib.crc32(repr(place).encode())
                seed_in_place(item, self.seed << 32 | key)
        reseed_usual(state, self.seed)


def reseed_usual(state: EnvState, seed: int) -> None:
    """Seeds all that a built-in env draws from, without a search of its attributes."""
    seed_in_place(getattr(state.env.unwrapped, "np_random", None), seed)
    if state.engine is not None:
        state.engine.reseed(seed)
    if state.draws is not None:
        state.draws.generator = np.random.default_rng(for_levels(seed))
    if state.generators is not None:
        state.generators.seed(seed)


def seed_in_place(generator: Any, seed: int) -> None:
    """In place, since a kernel or a bound method may hold the generator too."""
    if is_global_generator(generator) or isinstance(generator, random.SystemRandom):
        return
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, np.random.RandomState):
        generator.seed(np.random.SeedSequence(seed).generate_state(4))
    elif isinstance(generator, random.Random):
        generator.seed(seed)
