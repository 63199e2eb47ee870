"""What ties a kernel to the Gymnasium env that it stands for."""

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
from envloom._envs.layers import layers
from envloom._envs.recipe import GymEnv, Recipe, own_kwargs
from envloom._kernels.classic.stock import Stock, Unfit
from envloom._kernels.kernel import NO_LIMIT, Kernel
from envloom._util.errors import summary


class Tie:
    """For a user's kernel, whose env is a ``KernelEnv``. A record is an array of one.

    Attributes:
        template: An env as the recipe builds it.
    """

    def __init__(self, kernel: Kernel, recipe: Recipe) -> None:
        self.kernel, self.recipe = kernel, recipe
        self.template = self.build()

    def build(self) -> GymEnv:
        return self.recipe.build()

    def read(self, env: GymEnv, record: Array) -> None:
        """Fills the record from the env, but for its totals. Raises ``Unfit``."""
        for layer in layers(env):
            kind: type = type(layer)
            if replaced := _methods(kind) & vars(layer).keys():
                raise Unfit(f"its method {min(replaced)} has been replaced")
        core = env.unwrapped
        if core._np_random is not None and type(core._np_random) is not np.random.Generator:  # noqa: SLF001
            raise Unfit(f"np_random must be a numpy Generator, got {core._np_random!r:.80}")  # noqa: SLF001
        try:
            self._read(env, record)
        except (ArithmeticError, AttributeError, TypeError, ValueError) as error:
            raise Unfit(summary(error)) from None

    def open(self, env: GymEnv) -> None:
        """Comes before the first ``write``, for wrappers that insist on a reset."""

    def write(self, record: Array, env: GymEnv) -> None:
        """Gives the env the state of a record that has been reset."""
        core: Any = env
        core._record = record.copy()  # noqa: SLF001

    def options(self, given: Mapping[str, Any] | None) -> Array:
        """The record of these reset options. Raises what the env's ``reset`` would."""
        return self.kernel.read_options(given)

    def _read(self, env: Any, record: Array) -> None:
        totals = record[["_return", "_length"]].item()
        record[:] = env._record  # noqa: SLF001
        record["_return"], record["_length"] = totals


class StockTie(Tie):
    """For an env of Gymnasium's own, with the wrappers that ``gymnasium.make`` adds."""

    def __init__(self, stock: Stock, recipe: Recipe) -> None:
        self.stock = stock
        self._spec = copy.deepcopy(gymnasium.spec(recipe.name))  # the registry may change later
        super().__init__(stock.kernel, recipe)
        self._action_space = copy.deepcopy(self.template.action_space)
        self._core = type(self.template.unwrapped)

    def build(self) -> GymEnv:
        return gymnasium.make(self._spec, **own_kwargs(self.recipe.kwargs))

    def open(self, env: GymEnv) -> None:
        env.reset(seed=0)

    def write(self, record: Array, env: GymEnv) -> None:
        self.stock.write(record[0], env.unwrapped)
        for layer in layers(env):
            if type(layer) is TimeLimit:
                layer._elapsed_steps = record["_elapsed_steps"].item()  # noqa: SLF001

    def options(self, given: Mapping[str, Any] | None) -> Array:
        if given:
            self.template.unwrapped.reset(options=dict(given))
        known = self.kernel.options.keys() & (given or {}).keys()  # Gymnasium ignores the others
        return super().options({name: float(given[name]) for name in known} if given else None)

    def _read(self, env: Any, record: Array) -> None:
        *wrappers, core = layers(env)
        if type(core) is not self._core or core.action_space != self._action_space:
            raise Unfit("its class or its action space has been replaced")
        if core.render_mode not in (None, "rgb_array"):
            raise Unfit(f"it has render_mode={core.render_mode!r}")
        for layer in wrappers:
            if type(layer) is TimeLimit:
                for name in ("_max_episode_steps", "_elapsed_steps"):
                    record[name] = _count(getattr(layer, name), name)
            elif type(layer) not in (OrderEnforcing, PassiveEnvChecker):
                raise Unfit(f"it has the wrapper {type(layer).__name__}")
        self.stock.read(core, record[0])


def _count(value: Any, name: str) -> int:
    if value is None and name == "_elapsed_steps":
        return 0
    if not isinstance(value, int | np.integer) or value < -NO_LIMIT:
        raise Unfit(f"{name} must be an int, got {value!r:.80}")
    return min(int(value), NO_LIMIT)


@functools.lru_cache(maxsize=64)
def _methods(kind: type) -> frozenset[str]:
    return frozenset(name for name, _ in inspect.getmembers(kind, inspect.isfunction))
