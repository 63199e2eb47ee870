"""Takes and puts the copies of compiled envs. They are those of real envs, so they fit anywhere."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from envloom._backends.compiled.reference_envs import ReferenceEnvs
from envloom._backends.compiled.resets import Resets
from envloom._backends.compiled.untouched import Untouched
from envloom._backends.snapshots import PutCopy, Taken, may_copy
from envloom._data.layout import Array
from envloom._data.seeds import for_levels
from envloom._kernels.bindings import Binding, StockBinding
from envloom._kernels.copier import AttributeCopier, RecordCopier, StockCopier
from envloom._kernels.gymnasium_internals import set_generator
from envloom._kernels.state_arrays import StateArrays
from envloom._kernels.stock import read_checked
from envloom._runner import copies, restore_points
from envloom._runner.copies import Copy
from envloom._runner.plan import Plan
from envloom._runner.reseeding import seed_in_place
from envloom._state.attributes import Attributes, encoded


class Copies:
    """A built-in env that has had no ``set_attr`` is *plain*, and needs no reference env.

    Any other goes through its reference env, which holds exactly what the user has set.
    """

    def __init__(
        self,
        binding: Binding,
        arrays: StateArrays,
        resets: Resets,
        envs: ReferenceEnvs,
        untouched: Untouched | None,
        plan: Plan,
    ) -> None:
        self._binding, self._arrays, self._resets, self._envs = binding, arrays, resets, envs
        self._untouched, self._has_levels = untouched, plan.levels is not None
        self._copier: StockCopier
        if isinstance(binding, StockBinding):
            self._copier = AttributeCopier(binding.stock)
        else:
            self._copier = RecordCopier(binding.template.unwrapped)  # type: ignore[arg-type]

    def kind(self, env_id: int) -> Hashable:
        state = self._envs.existing(env_id)
        if state is None:
            return copies.kind_of(self._copier, {})
        return copies.kind_of(self._copier, state.settings.attributes) if may_copy(state) else None

    def take(self, env_id: int) -> Taken | None:
        if self.kind(env_id) is None:
            return None
        return self._take_plain(env_id) if self._is_plain(env_id) else self._take_real(env_id)

    def put(self, ids: Sequence[int], operations: Sequence[PutCopy]) -> None:
        resets, records = self._resets, dict[int, Array]()  # one copy often goes into many envs
        resets.set_options(ids, [operation.copy.options for operation in operations])
        for env_id, operation in zip(ids, operations, strict=True):
            copy, seed = operation.copy, operation.seed
            resets.levels[env_id], resets.first_seeds[env_id] = copy.level, copy.first_seed
            if self._is_plain(env_id):
                if id(copy) not in records:
                    records[id(copy)] = self._record_of(copy)
                self._put_plain(env_id, copy, records[id(copy)], seed)
            else:
                state = self._envs.get(env_id)
                copies.put(state, self._copier, copy, seed)
                self._envs.copy_back(state)
            if self._has_levels:
                resets.set_draws(env_id, resets.draws[env_id])

    def _is_plain(self, env_id: int) -> bool:
        state = self._envs.existing(env_id)
        return self._untouched is not None and (state is None or not state.settings.attributes)

    def _take_plain(self, env_id: int) -> Taken | None:
        assert self._untouched is not None
        assert isinstance(self._binding, StockBinding)
        env, resets = SimpleNamespace(), self._resets
        self._binding.stock.write(self._arrays.records[env_id].copy(), env)
        set_generator(env, *resets.generator(env_id))
        if (saved := self._copier.save(env)) is None:
            return None
        point = self._untouched.point(env_id)
        draws = copies.save_draws(resets.draws[env_id] if self._has_levels else None)
        fields = point.options, point.first_seed, point.level, point.total, point.length
        return Taken(Copy(self.kind(env_id), saved, *fields, draws), point)

    def _take_real(self, env_id: int) -> Taken | None:
        state, level = self._envs.get(env_id), self._resets.levels.item(env_id)
        if (copy := copies.take(state, self._copier, level)) is None:
            return None
        if self._untouched is None:  # the env's get_state has everything
            point = restore_points.right_now(state, level, Attributes())
            state.sync_wrappers()
            return Taken(copy, point)
        assert isinstance(self._copier, AttributeCopier)
        point, env = self._untouched.point(env_id), state.env.unwrapped
        for name in self._copier.names:  # the record has lost their types, which may matter
            point.attributes.values[len(point.layers) - 1, name] = encoded(getattr(env, name))
        return Taken(copy, dataclasses.replace(point, given=dict(state.settings.attributes)))

    def _record_of(self, copy: Copy) -> Array:
        assert isinstance(self._binding, StockBinding)
        env, first = self._scratch
        record = first.copy()
        self._copier.loads(env, copy.saved.data)
        read_checked(self._binding.stock.read_episode, env, record[0])
        record["_return"] = copy.total
        record["_length"] = record["_elapsed_steps"] = copy.length
        return record

    def _put_plain(self, env_id: int, copy: Copy, record: Array, seed: int | None) -> None:
        self._arrays.records[env_id : env_id + 1] = record
        generator = copies.with_state(self._arrays.generators[env_id], copy.saved.generator)
        self._resets.set_generator(env_id, generator, copy.saved.seed)
        draws = self._resets.draws[env_id] if self._has_levels else None
        copies.load_draws(draws, copy)
        if seed is not None:
            seed_in_place(generator, seed)
            if draws is not None:
                draws.generator = np.random.default_rng(for_levels(seed))

    @functools.cached_property
    def _scratch(self) -> tuple[Any, Array]:
        """A real env through which each copy is read, and the record of a new one."""
        env = self._binding.build()
        return env.unwrapped, self._binding.read(env)
