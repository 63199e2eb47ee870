"""Copies the state of one built-in env straight into another, with no replay.

Envloom knows all the state of its engines, and of the envs that have kernels. A *copy* holds just
what their steps and resets change. So it fits only an env that is alike in everything else, which
its ``kind`` describes. A snapshot has a ``History`` too, for any other env and for the journal.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple, Protocol

import numpy as np
from gymnasium.wrappers import TimeLimit

from envloom._data.levels import LevelDraws
from envloom._envs.layers import layers, set_elapsed_steps
from envloom._render.picture import picture
from envloom._runner.env_state import EnvState
from envloom._runner.reseeding import reseed_usual
from envloom._util.frozen import Frozen


class Copier(Protocol):
    """Saves and loads what the steps and resets of an unwrapped env change.

    Attributes:
        form: Equal for two copiers if each can load what the other saves.
    """

    form: Hashable

    def save(self, env: Any) -> Any:
        """Returns a value that nothing changes later, or ``None`` if it cannot."""

    def load(self, env: Any, saved: Any) -> None: ...


class Copy(NamedTuple):
    """One env at one moment. Its other fields are as in ``RestorePoint``.

    Attributes:
        kind: What ``kind_of`` gave for the env.
        saved: What its ``Copier`` gave.
        draws: The state of the generator of its levels, and the level pinned next.
    """

    kind: Hashable
    saved: Any
    options: Frozen
    first_seed: int | None
    level: int
    total: float
    length: int
    draws: tuple[Any, int | None] | None = None
    generators: bytes | None = None


def kind_of(copier: Copier, given: dict[str, Frozen]) -> Hashable:
    """``given`` is what ``set_attr`` has given the env."""
    return copier.form, *given.items()


def take(state: EnvState, copier: Copier, level: int, saved: Any = None) -> Copy | None:
    """``saved`` is what the copier would give, if that is already known."""
    if (saved := saved or copier.save(state.env.unwrapped)) is None:
        return None
    return Copy(
        kind_of(copier, state.settings.attributes),
        saved,
        state.settings.options,
        state.first_seed,
        level,
        state.total,
        state.length,
        save_draws(state.draws),
        None if state.generators is None else state.generators.dumps(),
    )


def put(state: EnvState, copier: Copier, copy: Copy, seed: int | None) -> None:
    """The env must be of the copy's kind. With a ``seed``, it is then reseeded."""
    if not state.begun and state.engine is None:
        state.reset(copy.first_seed)  # Gymnasium's wrappers insist on one
    copier.load(state.env.unwrapped, copy.saved)
    state.begun, state.first_seed, state.settings.options = True, copy.first_seed, copy.options
    state.total, state.length = copy.total, copy.length
    for layer in layers(state.env):
        if type(layer) is TimeLimit:
            set_elapsed_steps(layer, copy.length)
    load_draws(state.draws, copy)
    if state.generators is not None and copy.generators is not None:
        state.generators.load(copy.generators)
    if seed is not None:
        reseed_usual(state, seed)
    # These describe a past that the env no longer has.
    tracking = state.tracking
    tracking.request = tracking.offer = tracking.sketch = tracking.sketcher = None
    if state.recorder is not None:
        state.recorder.start(picture(state.env))


def save_draws(draws: LevelDraws | None) -> tuple[Any, int | None] | None:
    if draws is None or draws.generator is None:
        return None
    return draws.generator.bit_generator.state, draws.pinned


def load_draws(draws: LevelDraws | None, copy: Copy) -> None:
    if draws is not None and copy.draws is not None:
        draws.generator, draws.pinned = with_state(draws.generator, copy.draws[0]), copy.draws[1]


def is_usual(generator: Any) -> bool:
    is_numpys = type(generator) is np.random.Generator
    return is_numpys and type(generator.bit_generator) is np.random.PCG64


def with_state(generator: Any, state: Any) -> np.random.Generator:
    """A PCG64 generator in this state. It is the given one if possible, which takes less time."""
    usual: np.random.Generator = generator if is_usual(generator) else np.random.default_rng(0)
    usual.bit_generator.state = state
    return usual
