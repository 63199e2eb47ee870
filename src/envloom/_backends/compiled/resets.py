"""What the compiled loop needs from Python before it can reset an env: seeds, levels, options."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
from gymnasium.utils import seeding

from envloom._data.layout import Array
from envloom._data.levels import LevelDraws
from envloom._kernels.bindings import Binding
from envloom._kernels.state_arrays import StateArrays
from envloom._runner.plan import Plan
from envloom._runner.watchdog import Phase, fault, new_mark
from envloom._util.frozen import Frozen, thaw


class Resets:
    """Keeps for each env what other back ends keep in its ``EnvState``.

    Attributes:
        autoreset: It holds for the whole batch.
        options: Each env's reset options, as the user gave them.
        option_errors: By env id, the exception that its next reset must raise for bad options.
        levels: Each env's current level, or -1.
        draws: By env id, what draws its levels. An entry is made on first use.
        seeds: The seed of each env's current generator.
        first_seeds: By env id, the seed of its first reset. An env that has had none is missing.
    """

    def __init__(self, binding: Binding, arrays: StateArrays, plan: Plan) -> None:
        self._binding, self._arrays, self._plan = binding, arrays, plan
        self.autoreset = plan.autoreset
        self.options: list[Frozen] = [None] * plan.num_envs
        self.option_errors: dict[int, Exception] = {}
        self.levels = np.full(plan.num_envs, -1, np.int64)
        self.draws = defaultdict[int, LevelDraws](functools.partial(LevelDraws, plan.levels or ()))
        self.seeds: list[int | None] = [None] * plan.num_envs
        self.first_seeds: dict[int, int | None] = {}

    def prepare(self, ids: Array, seeds: Iterable[int | None]) -> None:
        """Draws each env's level, and seeds its generator as Gymnasium's ``reset`` would."""
        arrays, has_levels = self._arrays, self._plan.levels is not None
        for env_id, seed in zip(ids.tolist(), seeds, strict=True):
            if env_id in self.option_errors:
                raise fault(new_mark(env_id, Phase.RESET), self.option_errors[env_id])
            if has_levels:
                self.levels[env_id] = seed = self.draws[env_id].draw(seed)
            self.first_seeds.setdefault(env_id, seed)
            if seed is not None or arrays.generators[env_id] is None:
                generator, self.seeds[env_id] = seeding.np_random(seed)
                arrays.set_generator(env_id, generator)

    def set_options(self, ids: Iterable[int], options: Iterable[Frozen]) -> None:
        """Bad options raise nothing here. As on other back ends, the env's next reset fails."""
        parsed: dict[Frozen, Array | Exception] = {}  # most often, all envs get the same options
        for env_id, frozen in zip(ids, options, strict=True):
            if frozen == self.options[env_id]:
                continue
            if frozen not in parsed:
                try:
                    parsed[frozen] = self._binding.options(thaw(frozen))
                except Exception as error:
                    parsed[frozen] = error
            result = parsed[frozen]
            if isinstance(result, Exception):
                self.option_errors[env_id] = result
            else:
                self._arrays.options[env_id] = result[0]
                self.option_errors.pop(env_id, None)
            self.options[env_id] = frozen
