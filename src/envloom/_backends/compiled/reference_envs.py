"""A real env for each compiled one, built on first use and brought up to date at each."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from gymnasium.utils import seeding

from envloom._data.layout import Array
from envloom._data.levels import LevelDraws
from envloom._data.rows import Rows
from envloom._kernels.bindings import Tie
from envloom._kernels.state_arrays import Bank
from envloom._runner.building import close_envs
from envloom._runner.env_state import EnvState
from envloom._runner.plan import Plan
from envloom._runner.watchdog import Phase, fault, new_mark
from envloom._util.frozen import Frozen, thaw


class Twins:
    """All that a shard would keep for each env: the numbers in a bank, and the rest here.

    Attributes:
        levels: Each env's current level, or -1.
        refusals: By env id, what a reset with its standing options raises.
    """

    def __init__(self, tie: Tie, bank: Bank, plan: Plan) -> None:
        self._tie, self._bank, self._plan = tie, bank, plan
        count = plan.num_envs
        self.autoreset = plan.autoreset
        self.levels = np.full(count, -1, np.int64)
        self.refusals: dict[int, Exception] = {}
        self._options: list[Frozen] = [None] * count
        self._seeds: list[int | None] = [None] * count
        self._first_seeds: dict[int, int | None] = {}  # of the envs that have been reset
        self._draws: dict[int, LevelDraws] = {}
        self._states: dict[int, EnvState] = {}
        self._seen: dict[int, bytes] = {}  # each record, when its twin last agreed with it

    def begin(self, ids: Array, seeds: Any) -> Rows:
        """Resets these envs, each with its seed or ``None``, as ``StepLoop`` would."""
        bank, levelled = self._bank, self._plan.levels is not None
        for env_id, seed in zip(ids.tolist(), seeds, strict=True):
            if env_id in self.refusals:
                raise fault(new_mark(env_id, Phase.RESET), self.refusals[env_id])
            if levelled:
                self.levels[env_id] = seed = self.draws(env_id).draw(seed)
            self._first_seeds.setdefault(env_id, seed)
            if seed is not None or bank.generators[env_id] is None:
                generator, self._seeds[env_id] = seeding.np_random(seed)
                bank.draw_from(env_id, generator)
        rows = bank.reset(ids)
        rows.level = rows.final_level = self.levels.take(ids)
        return rows

    def set_options(self, ids: Array, options: Any) -> None:
        read: dict[Frozen, Array | Exception] = {}
        for env_id, frozen in zip(ids.tolist(), options, strict=True):
            if frozen == self._options[env_id]:
                continue
            if frozen not in read:
                try:
                    read[frozen] = self._tie.options(thaw(frozen))
                except Exception as error:
                    read[frozen] = error
            result = read[frozen]
            if isinstance(result, Exception):
                self.refusals[env_id] = result
            else:
                self._bank.options[env_id] = result[0]
                self.refusals.pop(env_id, None)
            self._options[env_id] = frozen

    def draws(self, env_id: int) -> LevelDraws:
        if env_id not in self._draws:
            assert self._plan.levels is not None
            self._draws[env_id] = LevelDraws(self._plan.levels)
        return self._draws[env_id]

    def new_state(self, env_id: int) -> EnvState:
        return EnvState(env_id, self._tie.build(), self._plan)

    def state(self, env_id: int) -> EnvState:
        """The env as a shard would hold it now. It shares its generator with the bank."""
        state, record = self._states.get(env_id), self._bank.envs[env_id : env_id + 1]
        if state is None:
            state = self._states[env_id] = self.new_state(env_id)
        if env_id in self._first_seeds and not state.begun:
            self._tie.open(state.env)
            state.begun, state.first_seed = True, self._first_seeds[env_id]
            self._seen.pop(env_id, None)
        # An env that has not moved keeps what it was given, such as a state that is a list.
        if state.begun and self._seen.get(env_id) != record.tobytes():
            self._tie.write(record, state.env)
            self._seen[env_id] = record.tobytes()
        core = state.env.unwrapped
        core._np_random, core._np_random_seed = self._bank.generators[env_id], self._seeds[env_id]  # noqa: SLF001
        state.total, state.length = record[["_return", "_length"]].item()
        state.settings.options, state.settings.autoreset = self._options[env_id], self.autoreset
        state.draws = None if self._plan.levels is None else self.draws(env_id)
        return state

    def take_generator(self, state: EnvState) -> None:
        """Merely reading ``np_random`` makes one, where there was none."""
        core = state.env.unwrapped
        if core._np_random is None and self._bank.generators[state.id] is not None:  # noqa: SLF001
            core._np_random, core._np_random_seed = seeding.np_random()  # as its next draw would  # noqa: SLF001
        if core._np_random is not None:  # noqa: SLF001
            self._seeds[state.id] = core._np_random_seed  # noqa: SLF001
            self._bank.draw_from(state.id, core._np_random)  # noqa: SLF001

    def take(self, state: EnvState) -> None:
        """Goes on from the state of this state. Raises ``Unfit``, and then has changed nothing."""
        env_id, envs = state.id, self._bank.envs
        record = envs[env_id : env_id + 1].copy()
        self._tie.read(state.env, record)
        record["_return"], record["_length"] = state.total, state.length
        envs[env_id] = record[0]
        self._seen[env_id] = envs[env_id : env_id + 1].tobytes()
        self.take_generator(state)

    def replace(self, state: EnvState, level: int) -> None:
        """Goes on from another instance, which fits the kernel, in place of the one with its id."""
        env_id = state.id
        if env_id in self._states:
            close_states([self._states[env_id]])
        self._states[env_id], self.levels[env_id], self.autoreset = (
            state,
            level,
            state.settings.autoreset,
        )
        self._first_seeds.pop(env_id, None)
        if state.begun:
            self._first_seeds[env_id] = state.first_seed
        if state.draws is not None:
            self._draws[env_id] = state.draws
        self.set_options(self._bank.every[env_id : env_id + 1], [state.settings.options])
        self.take(state)

    def close(self) -> None:
        states, self._states = self._states, {}
        close_states(states.values())

    def give_up(self, changed: EnvState) -> list[tuple[EnvState, int]]:
        """Every env and its level, ``changed`` as it is. They are now the caller's to close."""
        states = [changed if i == changed.id else self.state(i) for i in range(self._plan.num_envs)]
        self._states = {}
        return list(zip(states, self.levels.tolist(), strict=True))


def close_states(states: Iterable[EnvState]) -> None:
    close_envs(states, new_mark(0, Phase.CLOSE))
