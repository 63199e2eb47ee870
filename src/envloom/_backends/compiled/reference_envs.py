"""A real env for each compiled one, built on first use and brought up to date at each."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from gymnasium.utils import seeding

from envloom._backends.protocol import Plan
from envloom._data.layout import Array
from envloom._data.levels import LevelDraws
from envloom._data.rows import Rows
from envloom._kernels.bindings import Tie
from envloom._kernels.state_arrays import Bank
from envloom._runner.building import close_envs, fault
from envloom._runner.env_state import EnvState
from envloom._runner.watchdog import MARK_BYTES, PHASES, Phase, marks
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
        self._slots: dict[int, EnvState] = {}
        self._seen: dict[int, bytes] = {}  # each record, when its twin last agreed with it

    def begin(self, ids: Array, seeds: Any) -> Rows:
        """Resets these envs, each with its seed or ``None``, as ``StepLoop`` would."""
        bank, levelled = self._bank, self._plan.levels is not None
        for env_id, seed in zip(ids.tolist(), seeds, strict=True):
            if env_id in self.refusals:
                raise fault(mark_of(env_id, Phase.RESET), self.refusals[env_id])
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

    def new_slot(self, env_id: int) -> EnvState:
        return EnvState(env_id, self._tie.build(), self._plan)

    def slot(self, env_id: int) -> EnvState:
        """The env as a shard would hold it now. It shares its generator with the bank."""
        slot, record = self._slots.get(env_id), self._bank.envs[env_id : env_id + 1]
        if slot is None:
            slot = self._slots[env_id] = self.new_slot(env_id)
        if env_id in self._first_seeds and not slot.begun:
            self._tie.open(slot.env)
            slot.begun, slot.first_seed = True, self._first_seeds[env_id]
            self._seen.pop(env_id, None)
        # An env that has not moved keeps what it was given, such as a state that is a list.
        if slot.begun and self._seen.get(env_id) != record.tobytes():
            self._tie.write(record, slot.env)
            self._seen[env_id] = record.tobytes()
        core = slot.env.unwrapped
        core._np_random, core._np_random_seed = self._bank.generators[env_id], self._seeds[env_id]
        slot.total, slot.length = record[["_return", "_length"]].item()
        slot.options, slot.autoreset = self._options[env_id], self.autoreset
        slot.draws = None if self._plan.levels is None else self.draws(env_id)
        return slot

    def take_generator(self, slot: EnvState) -> None:
        """Merely reading ``np_random`` makes one, where there was none."""
        core = slot.env.unwrapped
        if core._np_random is None and self._bank.generators[slot.id] is not None:
            core._np_random, core._np_random_seed = seeding.np_random()  # as its next draw would
        if core._np_random is not None:
            self._seeds[slot.id] = core._np_random_seed
            self._bank.draw_from(slot.id, core._np_random)

    def take(self, slot: EnvState) -> None:
        """Goes on from the state of this slot. Raises ``Unfit``, and then has changed nothing."""
        env_id, envs = slot.id, self._bank.envs
        record = envs[env_id : env_id + 1].copy()
        self._tie.read(slot.env, record)
        record["_return"], record["_length"] = slot.total, slot.length
        envs[env_id] = record[0]
        self._seen[env_id] = envs[env_id : env_id + 1].tobytes()
        self.take_generator(slot)

    def replace(self, slot: EnvState, level: int) -> None:
        """Goes on from another instance, which fits the kernel, in place of the one with its id."""
        env_id = slot.id
        if env_id in self._slots:
            close_slots([self._slots[env_id]])
        self._slots[env_id], self.levels[env_id], self.autoreset = slot, level, slot.autoreset
        self._first_seeds.pop(env_id, None)
        if slot.begun:
            self._first_seeds[env_id] = slot.first_seed
        if slot.draws is not None:
            self._draws[env_id] = slot.draws
        self.set_options(self._bank.every[env_id : env_id + 1], [slot.options])
        self.take(slot)

    def close(self) -> None:
        slots, self._slots = self._slots, {}
        close_slots(slots.values())

    def give_up(self, changed: EnvState) -> list[tuple[EnvState, int]]:
        """Every env and its level, ``changed`` as it is. They are now the caller's to close."""
        slots = [changed if i == changed.id else self.slot(i) for i in range(self._plan.num_envs)]
        self._slots = {}
        return list(zip(slots, self.levels.tolist(), strict=True))


def close_slots(slots: Iterable[EnvState]) -> None:
    close_envs([(slot.id, slot.env) for slot in slots], mark_of(0, Phase.CLOSE))


def mark_of(env_id: int, phase: Phase) -> memoryview:
    mark = marks(bytearray(MARK_BYTES))
    mark[0] = env_id * PHASES + phase
    return mark
