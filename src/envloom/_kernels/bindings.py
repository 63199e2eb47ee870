"""Copies state between a kernel's record and the Gymnasium env that the kernel stands in for."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import gymnasium
from gymnasium.wrappers import TimeLimit

from envloom._data.layout import Array
from envloom._envs.layers import STOCK_WRAPPERS, layers, set_elapsed_steps
from envloom._envs.recipe import GymEnv, Recipe, own_kwargs
from envloom._kernels.families import require_plain
from envloom._kernels.gymnasium_internals import time_limit_of
from envloom._kernels.kernel import Kernel, Unsupported
from envloom._kernels.resetting import Resetting
from envloom._kernels.stock import read_checked


class Binding:
    """The binding of a user's kernel. Its env is a ``KernelEnv``, which holds a record itself.

    Attributes:
        template: An env as the recipe builds it. It is never stepped.
    """

    queries: tuple[str, ...] = ()  # as in Stock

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
            require_plain(layer)
        record = self.kernel.new_record()
        if base is not None:
            record[:] = base
        read_checked(self._read, env, record)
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

    def __init__(self, stock: Resetting, recipe: Recipe) -> None:
        self.stock, self.queries = stock, stock.queries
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
        if inner.render_mode not in (None, "rgb_array", "ansi"):
            raise Unsupported(f"it has render_mode={inner.render_mode!r}")
        for layer in wrappers:
            if type(layer) is TimeLimit:
                record["_elapsed_steps"], record["_max_episode_steps"] = time_limit_of(layer)
            elif type(layer) not in STOCK_WRAPPERS:
                raise Unsupported(f"it has the wrapper {type(layer).__name__}")
        self.stock.read(inner, record[0])
