"""Which seed each env gets, and the seeds of everything else that is random."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from envloom._util.errors import UsageError

Seed: TypeAlias = int | Sequence[int | None] | None

# Each stream other than an env's has a spawn key of two elements, which starts with one of these.
# An env's key has one element, so no two streams collide.
_ACTIONS, _GLOBALS, _REBUILT, _LEVELS = range(4)


def expand(seed: Any, ids: Sequence[int]) -> list[int | None]:
    """A seed for each of ``ids``, from one int or a list."""
    if seed is None:
        return [None] * len(ids)
    if hasattr(seed, "tolist"):
        seed = seed.tolist()
    if not isinstance(seed, list | tuple | range):
        root = checked(seed)
        return [_draw(root, i) for i in ids]
    if len(seed) != len(ids):
        raise UsageError(f"seed must be an int or a list of {len(ids)}, got {len(seed)} seeds")
    return [None if one is None else checked(one) for one in seed]


def checked(seed: Any) -> int:
    if isinstance(seed, bool) or not isinstance(seed, int | np.integer) or seed < 0:
        raise UsageError(f"a seed must be an int of 0 or more, got {seed!r:.80}")
    return int(seed)


class Seeds:
    """The latest seed of each env, and whether a reset has used it yet.

    Attributes:
        are_overridden: An evaluation is seeding the envs.
    """

    def __init__(self, seeds: list[int | None]) -> None:
        self.latest = list(seeds)
        self.unused = list(seeds)
        self.are_overridden = False

    def for_reset(self, given: list[int | None], ids: Sequence[int]) -> list[int | None]:
        pairs = zip(given, ids, strict=True)
        return [self.unused[i] if seed is None else seed for seed, i in pairs]

    def mark_used(self, seeds: list[int | None], ids: Sequence[int]) -> None:
        for seed, i in zip(seeds, ids, strict=True):
            if seed is not None:
                self.latest[i], self.unused[i] = seed, None

    def renew(self, ids: Iterable[int]) -> None:
        """Gives rebuilt envs new seeds. With their old ones, they would repeat their episodes."""
        for i in ids:
            seed = self.latest[i]
            if seed is not None and self.unused[i] is None:
                self.unused[i] = _draw(seed, _REBUILT, i)

    @contextlib.contextmanager
    def overridden(self) -> Iterator[None]:
        """Lets an evaluation seed the envs. They get new seeds afterwards, independent of those."""
        latest, unused = list(self.latest), list(self.unused)
        try:
            self.are_overridden = True
            yield
        finally:
            self.are_overridden = False
            ids = range(len(latest))
            fresh = expand(np.random.SeedSequence().entropy, ids)
            self.latest = latest
            self.unused = [fresh[i] if latest[i] is None else unused[i] for i in ids]
            self.renew(ids)

    def for_actions(self) -> int | None:
        known = [seed for seed in self.latest if seed is not None]
        return _draw(known, _ACTIONS, 0) if known else None


def for_levels(seed: int | None) -> np.random.SeedSequence:
    return np.random.SeedSequence(seed, spawn_key=(_LEVELS, 0))


def for_constructors(seeds: Sequence[int | None], entropy: int) -> dict[int, int]:
    """Under ``isolate_random``: each env's own seed, or else one that follows from ``entropy``."""
    return {
        i: _draw(entropy, _GLOBALS, i) if seed is None else seed for i, seed in enumerate(seeds)
    }


def seed_globals(seeds: Sequence[int | None], first_id: int, entropy: Sequence[int] = ()) -> None:
    """Seeds a worker's global generators from its envs' seeds. Never call it in the caller.

    Args:
        entropy: Used if some env has no seed: a number each for NumPy, Python and torch.
    """
    known = [seed for seed in seeds if seed is not None]
    if len(known) == len(seeds):
        own = np.random.SeedSequence(known, spawn_key=(_GLOBALS, first_id)).generate_state(3)
    elif entropy:
        own = np.array([_draw(number, _GLOBALS, first_id) for number in entropy])
    else:
        return
    numpy_seed, python_seed, torch_seed = own.tolist()
    np.random.seed(numpy_seed)
    random.seed(python_seed)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(torch_seed)


def reseed_fork(generator: Any, first_id: int) -> None:
    """Gives a forked worker's copy of a generator a stream of its own, which a rerun repeats."""
    if isinstance(generator, random.SystemRandom):
        return
    seed = _draw(int(generator.random() * 2**53), _GLOBALS, first_id)
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed)


def _draw(entropy: int | list[int], *key: int) -> int:
    return int(np.random.SeedSequence(entropy, spawn_key=key).generate_state(1)[0])
