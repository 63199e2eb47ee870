"""Copies state between a kernel's record and the Gymnasium env that the kernel stands in for."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from envloom._data.layout import Array
from envloom._envs.layers import get_time_limit, layers, set_elapsed_steps
from envloom._envs.recipe import GymEnv, Recipe, own_kwargs
from envloom._kernels.classic.stock import Stock
from envloom._kernels.gymnasium_internals import get_generator
from envloom._kernels.kernel import NO_LIMIT, Kernel, Unsupported
from envloom._util.errors import summary


class Binding:
    """The binding of a user's kernel. Its env is a ``KernelEnv``, which holds a record itself.

    Attributes:
        template: An env as the recipe builds it. It is never stepped.
    """

    def __init__(self, kernel: Kernel, recipe: Recipe) -> None:
        self.kernel, self.recipe = kernel, recipe
        self.template = self.build()

    def build(self) -> GymEnv:
        return self.recipe.build()

    def read(self, env: GymEnv, base: Array | None = None) -> Array:
        """Returns a new record with the env's state. The caller must set its episode totals.

        Args:
            base: The record that gives the fields for which the env has no attribute.

        Raises:
            Unsupported: The env is in a state in which the kernel would behave differently.
        """
        for layer in layers(env):
            kind: type = type(layer)
            if replaced := _methods(kind) & vars(layer).keys():
                raise Unsupported(f"its method {min(replaced)} has been replaced")
        generator, _ = get_generator(env.unwrapped)
        if generator is not None and type(generator) is not np.random.Generator:
            raise Unsupported(f"np_random must be a numpy Generator, got {generator!r:.80}")
        record = self.kernel.new_record()
        if base is not None:
            record[:] = base
        try:
            self._read(env, record)
        except (ArithmeticError, AttributeError, TypeError, ValueError) as error:
            raise Unsupported(summary(error)) from None
        return record

    def prepare(self, env: GymEnv) -> None:
        """Runs before the first ``write`` to an env, since some wrappers insist on a reset."""

    def write(self, record: Array, env: Any) -> None:
        """Gives the env the state of a record, which must have been reset."""
        env.envloom_record[:] = record

    def options(self, given: Mapping[str, Any] | None) -> Array:
        """The record of these reset options. Raises what the env's ``reset`` would."""
        return self.kernel.options_record(given)

    def _read(self, env: Any, record: Array) -> None:
        record[:] = env.envloom_record


class StockBinding(Binding):
    """The binding of a built-in kernel to what ``gymnasium.make`` returns, with its wrappers."""

    def __init__(self, stock: Stock, recipe: Recipe) -> None:
        self.stock = stock
        self._spec = copy.deepcopy(gymnasium.spec(recipe.name))  # the registry may change later
        super().__init__(stock.kernel, recipe)
        self._action_space = copy.deepcopy(self.template.action_space)
        self._class = type(self.template.unwrapped)

    def build(self) -> GymEnv:
        return gymnasium.make(self._spec, **own_kwargs(self.recipe.kwargs))

    def prepare(self, env: GymEnv) -> None:
        env.reset(seed=0)

    def write(self, record: Array, env: Any) -> None:
        self.stock.write(record[0], env.unwrapped)
        for layer in layers(env):
            if type(layer) is TimeLimit:
                set_elapsed_steps(layer, record["_elapsed_steps"].item())

    def options(self, given: Mapping[str, Any] | None) -> Array:
        if not given:
            return super().options(None)
        self.template.unwrapped.reset(options=dict(given))  # raises if a value is bad
        known = self.kernel.options.keys() & given.keys()  # Gymnasium ignores the others
        return super().options({name: float(given[name]) for name in known})

    def _read(self, env: Any, record: Array) -> None:
        *wrappers, inner = layers(env)
        if type(inner) is not self._class or inner.action_space != self._action_space:
            raise Unsupported("its class or its action space has been replaced")
        if inner.render_mode not in (None, "rgb_array"):
            raise Unsupported(f"it has render_mode={inner.render_mode!r}")
        for layer in wrappers:
            if type(layer) is TimeLimit:
                record["_elapsed_steps"], record["_max_episode_steps"] = _time_limit(layer)
            elif type(layer) not in (OrderEnforcing, PassiveEnvChecker):
                raise Unsupported(f"it has the wrapper {type(layer).__name__}")
        self.stock.read(inner, record[0])


def _time_limit(wrapper: Any) -> list[int]:
    """The elapsed steps and the limit of a ``TimeLimit``, as ints that fit a record."""
    elapsed, limit = get_time_limit(wrapper)
    counts = 0 if elapsed is None else elapsed, limit  # elapsed is None before the first reset
    if not all(isinstance(count, int | np.integer) and count >= -NO_LIMIT for count in counts):
        names = f"_elapsed_steps and _max_episode_steps of Gymnasium {gymnasium.__version__}"
        raise Unsupported(f"{names} must be ints, got {elapsed!r:.80} and {limit!r:.80}")
    return [min(int(count), NO_LIMIT) for count in counts]


@functools.lru_cache(maxsize=64)
def _methods(kind: type) -> frozenset[str]:
    return frozenset(name for name, _ in inspect.getmembers(kind, inspect.isfunction))
