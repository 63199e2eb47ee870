"""What the compiled loop needs from Python before it can reset an env: seeds, levels, options."""

from __future__ import annotations

import functools
import logging
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
from gymnasium.utils import seeding

from envloom._backends.compiled.levels import CompiledLevels, why_not
from envloom._data.layout import Array
from envloom._data.levels import LevelDraws
from envloom._data.rows import Rows
from envloom._kernels.bindings import Binding
from envloom._kernels.state_arrays import StateArrays
from envloom._runner.plan import Plan
from envloom._runner.watchdog import Phase, fault, new_mark
from envloom._util.frozen import Frozen, thaw

_log = logging.getLogger("envloom")


class Resets:
    """Keeps for each env what other back ends keep in its ``EnvState``.

    Attributes:
        autoreset: It holds for the whole batch.
        options: Each env's reset options, as the user gave them.
        option_errors: By env id, the exception that its next reset must raise for bad options.
        levels: Each env's current level, or -1.
        draws: By env id, what draws its levels. An entry is made on first use.
        first_seeds: By env id, the seed of its first reset. An env that has had none is missing.
    """

    def __init__(self, binding: Binding, arrays: StateArrays, plan: Plan) -> None:
        self._binding, self._arrays, self._plan = binding, arrays, plan
        self.autoreset = plan.autoreset
        self.options: list[Frozen] = [None] * plan.num_envs
        self.option_errors: dict[int, Exception] = {}
        self.levels = np.full(plan.num_envs, -1, np.int64)
        self.draws = defaultdict[int, LevelDraws](functools.partial(LevelDraws, plan.levels or ()))
        self._seeds: list[int | None] = [None] * plan.num_envs
        self.first_seeds: dict[int, int | None] = {}
        self._pinned: set[int] = set()
        self._compiled: CompiledLevels | None = None
        if plan.levels is not None:
            if why := why_not():
                _log.warning("levels are drawn in Python, which is slower: %s", why)
            else:
                addresses = arrays.generator_addresses
                self._compiled = CompiledLevels(plan.levels, self.levels, addresses)

    def prepare(self, ids: Array, seeds: Iterable[int | None]) -> None:
        """Draws each env's level, and seeds its generator as Gymnasium's ``reset`` would."""
        arrays, has_levels = self._arrays, self._plan.levels is not None
        for env_id, seed in zip(ids.tolist(), seeds, strict=True):
            if env_id in self.option_errors:
                raise fault(new_mark(env_id, Phase.RESET), self.option_errors[env_id])
            if has_levels:
                self.levels[env_id] = seed = self.draws[env_id].draw(seed)
                self.set_draws(env_id, self.draws[env_id])
            self.first_seeds.setdefault(env_id, seed)
            if seed is not None or arrays.generators[env_id] is None:
                self.set_generator(env_id, *seeding.np_random(seed))

    def prepare_restarts(self, rows: Rows) -> None:
        """Prepares the automatic resets of a step's rows, and gives those rows their levels."""
        if self._compiled is not None and not (self._pinned or self.option_errors):
            levels = self._compiled.begin(rows.env_id, rows.flags)
            rows.final_level, rows.level = levels[0], levels[1]
            return
        rows.final_level = self.levels.take(rows.env_id)
        restarting = rows.env_id[rows.auto_reset()]
        self.prepare(restarting, [None] * len(restarting))
        rows.level = self.levels.take(rows.env_id)

    def generator(self, env_id: int) -> tuple[np.random.Generator | None, int | None]:
        """The generator that the env draws from, and its seed."""
        if self._compiled is not None and (real := self._compiled.real_generator(env_id)):
            self.set_generator(env_id, real, self.levels.item(env_id))
        return self._arrays.generators[env_id], self._seeds[env_id]

    def set_generator(self, env_id: int, generator: np.random.Generator, seed: int | None) -> None:
        self._seeds[env_id] = seed
        self._arrays.set_generator(env_id, generator)

    def set_draws(self, env_id: int, draws: LevelDraws) -> None:
        """Call it after any change to the env's ``LevelDraws``, too."""
        self.draws[env_id] = draws
        (self._pinned.discard if draws.pinned is None else self._pinned.add)(env_id)
        if self._compiled is not None and draws.generator is not None:
            self._compiled.draw_with(env_id, draws.generator)

    def pin(self, env_id: int, level: int) -> None:
        self.draws[env_id].pinned = level
        self._pinned.add(env_id)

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
