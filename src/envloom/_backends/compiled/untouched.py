"""Saves and loads the built-in envs that have only been stepped and reset, with no reference env.

Building a real env and capturing its attributes takes milliseconds. But such an env differs from a
new one only in its generator, its time limit's count, and what its kernel writes. So its restore
point lists just those attributes, and every back end loads it like any other.
"""

from __future__ import annotations

import functools
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from gymnasium.wrappers import TimeLimit

from envloom._backends.compiled.resets import Resets
from envloom._data.layout import Array
from envloom._data.levels import LevelDraws
from envloom._envs.layers import layers, set_elapsed_steps
from envloom._kernels.bindings import StockBinding
from envloom._kernels.gymnasium_internals import (
    get_generator,
    set_generator,
    time_limit_of,
)
from envloom._kernels.kernel import Unsupported
from envloom._kernels.state_arrays import StateArrays
from envloom._kernels.stock import read_checked
from envloom._runner.plan import Plan
from envloom._state.attributes import Attributes
from envloom._state.history import History, RestorePoint
from envloom._util import plain


class Parsed(NamedTuple):
    """An env's part of a checkpoint, ready to be put in place."""

    point: RestorePoint
    record: Array
    generator: np.random.Generator
    seed: int | None
    draws: LevelDraws | None


class Untouched:
    """Turns records into restore points, and back."""

    def __init__(
        self, binding: StockBinding, arrays: StateArrays, resets: Resets, plan: Plan
    ) -> None:
        self._binding, self._arrays, self._resets, self._plan = binding, arrays, resets, plan
        self._first = binding.read(binding.template)
        kinds = list(map(type, layers(binding.template)))
        self._layers = [kind.__name__ for kind in kinds]
        self._time_limit = kinds.index(TimeLimit) if TimeLimit in kinds else None
        stack = self._moving_parts(self._first.copy()[0], None, None)
        self._paths = dict.fromkeys((i, name) for i, x in enumerate(stack) for name in vars(x))

    def point(self, env_id: int) -> RestorePoint:
        """A restore point at this very moment, of an env that has been reset."""
        resets, record = self._resets, self._arrays.records[env_id].copy()
        stack = self._moving_parts(record, *resets.generator(env_id))
        values = {path: plain.dumps(getattr(stack[path[0]], path[1])) for path in self._paths}
        draws = None if self._plan.levels is None else resets.draws[env_id]
        return RestorePoint(
            "snapshot",
            self._layers,
            Attributes(values),
            [None] * len(stack),
            options=resets.options[env_id],
            autoreset=resets.autoreset,
            first_seed=resets.first_seeds[env_id],
            draws=None if draws is None else plain.dumps((draws.generator, draws.pinned)),
            level=resets.levels.item(env_id),
            total=float(record["_return"]),
            length=int(record["_length"]),
        )

    def parse(self, history: History) -> Parsed | None:
        """``None`` unless ``point`` could have made it. A replay will then load it or refuse it."""
        point, saved = history.point, history.point.attributes
        more: tuple[Any, ...] = (
            history.steps,
            history.events,
            point.given,
            point.drawn,
            *point.own,
        )
        more += (saved.links, saved.views, saved.deleted, saved.homes)
        usual = point.kind == "snapshot" and point.layers == self._layers and not any(more)
        if not usual or saved.values.keys() != self._paths.keys():
            return None
        try:
            return self._parse(point)
        except (Unsupported, ArithmeticError, TypeError, ValueError):
            return None

    def _parse(self, point: RestorePoint) -> Parsed | None:
        stack, record = self._scratch, self._first.copy()
        for (index, name), data in point.attributes.values.items():
            setattr(stack[index], name, plain.loads(data))
        read_checked(self._binding.stock.read_episode, stack[-1], record[0])
        if self._time_limit is not None:
            record["_elapsed_steps"], _ = time_limit_of(stack[self._time_limit])
        record["_return"], record["_length"] = point.total, point.length
        generator, seed = get_generator(stack[-1])
        draws, generators = None, [generator]
        if self._plan.levels is not None:
            draws = LevelDraws(self._plan.levels)
            draws.generator, draws.pinned = plain.loads(point.draws or b"")
            generators.append(draws.generator)
        is_usual = all(type(one) is np.random.Generator for one in generators)
        return Parsed(point, record, generator, seed, draws) if is_usual else None

    @functools.cached_property
    def _scratch(self) -> list[Any]:
        """The layers of one real env, through which every loaded state is read."""
        return layers(self._binding.build())

    def _moving_parts(self, record: Any, generator: Any, seed: int | None) -> list[Any]:
        """For each layer, an object with only the attributes that steps and resets change."""
        stack = [SimpleNamespace() for _ in self._layers]
        self._binding.stock.write(record, stack[-1])
        set_generator(stack[-1], generator, seed)
        if self._time_limit is not None:
            set_elapsed_steps(stack[self._time_limit], int(record["_elapsed_steps"]))
        return stack
