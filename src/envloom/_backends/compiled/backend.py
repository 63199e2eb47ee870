"""The compiled back end: a bank of records in the caller's process, with real envs on demand."""

from __future__ import annotations

import logging
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from envloom._backends.compiled.recording import Filming
from envloom._backends.compiled.reference_envs import Twins, close_states
from envloom._backends.compiled.saving import Saving
from envloom._backends.protocol import Loss
from envloom._backends.serial import SerialBackend
from envloom._data.layout import Array
from envloom._data.rows import FIRST, Rows
from envloom._envs.layers import layers, settings
from envloom._envs.recipe import Recipe
from envloom._kernels import loop
from envloom._kernels.bindings import StockTie, Tie
from envloom._kernels.classic.stock import Unfit
from envloom._kernels.kernel import row_bytes
from envloom._kernels.state_arrays import Bank
from envloom._kernels.thread_pool import Crew
from envloom._runner.building import OBS_COPIES
from envloom._runner.env_state import EnvState
from envloom._runner.operations import (
    EnvOperation,
    Failure,
    Operation,
    PinLevel,
    SetAttr,
    SetAutoreset,
    SetOptions,
)
from envloom._runner.plan import BatchSpec, Plan
from envloom._runner.saving import CommitLoad, DiscardLoad, StageLoad, Verify
from envloom._runner.watchdog import Watchdog, fault
from envloom._state.history import Change, Refusal
from envloom._util.errors import EnvError, UsageError
from envloom._util.frozen import Frozen
from envloom._util.machine import require_memory

_log = logging.getLogger("envloom")

_GENERATOR_BYTES = 1024


class CompiledBackend:
    """If an env is changed in a way that its kernel cannot follow, the batch turns serial.

    Args:
        demanded: The user asked for this back end, so such a ``set_attr`` is refused instead.
    """

    name = "compiled"
    interruptible = False

    def __init__(self, tie: Tie, plan: Plan, threads: int, demanded: bool) -> None:
        self._tie, self._plan, self._demanded, self._name = tie, plan, demanded, tie.recipe.name
        env, kernel, first = tie.template, tie.kernel, tie.kernel.blank()
        rows = OBS_COPIES * (row_bytes(kernel.observation_space) + row_bytes(kernel.action_space))
        require_memory(plan.num_envs, first.nbytes + rows + _GENERATOR_BYTES, plan.memory)
        self.spec = BatchSpec(0, env.observation_space, env.action_space, settings(env))
        tie.read(env, first)
        self._bank = bank = Bank(kernel, first, plan.num_envs, plan.check_nan, threads)
        self._twins = Twins(tie, bank, plan)
        self._filming = Filming(self._twins, plan, env)
        self._saving = Saving(tie, self._twins, plan, self.spec)
        self._serial: SerialBackend | None = None
        self._sent: list[tuple[Array, Array]] = []
        self._choose_mode()
        marks = [bank.crew.mark(seat) for seat in range(threads)]
        watchdog = None if isinstance(tie, StockTie) else Watchdog(marks)
        self._finalizer = weakref.finalize(
            self, _shut_down, bank.crew, watchdog, self._filming, self._twins, os.getpid()
        )

    @property
    def worker_pids(self) -> list[int]:
        return []

    def reset(
        self, ids: Array | None, seeds: Sequence[int | None], options: Sequence[Frozen]
    ) -> Rows:
        if self._serial:
            return self._serial.reset(ids, seeds, options)
        ids = self._spelled(ids)
        self._twins.set_options(ids, options)
        self._choose_mode()
        return self._begin(ids, seeds)

    def step(self, ids: Array | None, actions: Sequence[Array]) -> Rows:
        if self._mode is None:
            return self._step_in_parts(ids, actions)
        try:
            return self._bank.step(self._mode, ids, actions[0])
        except Exception as error:
            self._fail(error)

    def send(self, ids: Array | None, actions: Sequence[Array]) -> None:
        # The envs step in recv, so that a fault comes from the same call on every back end.
        if self._serial:
            self._serial.send(ids, actions)
        else:
            self._sent.append((self._spelled(ids), actions[0].copy()))

    def recv(self, min_envs: int) -> Rows:
        if self._serial:
            return self._serial.recv(min_envs)
        sent, self._sent = self._sent, []
        ids, actions = sent[0] if len(sent) == 1 else map(np.concatenate, zip(*sent, strict=True))
        if ids is not self._bank.every:
            order = ids.argsort()
            ids, actions = ids.take(order), actions.take(order, 0)
        return self.step(None if len(ids) == self._plan.num_envs else ids, [actions])

    def apply(self, ids: Array | None, operations: Sequence[Operation[Any]]) -> list[Any]:
        ids = self._spelled(ids)
        if self._serial:
            return self._serial.apply(ids, self._with_histories(self._serial, ids, operations))
        batch: Sequence[Any] = operations  # all of one class
        match operations[0] if operations else None:
            case Verify():
                return list(map(self._saving.history, ids.tolist()))
            case StageLoad():
                return self._stage(batch)
            case CommitLoad():
                self._commit()
            case DiscardLoad():
                self._saving.discard()
            case SetOptions():
                self._twins.set_options(ids, [operation.options for operation in batch])
            case SetAutoreset(autoreset):
                self._twins.autoreset = autoreset  # a batch has one mode
            case PinLevel():
                for env_id, operation in zip(ids.tolist(), batch, strict=True):
                    self._twins.draws(env_id).pinned = operation.level
            case _:
                return self._ask(ids, batch)
        self._choose_mode()
        return [None] * len(ids)

    def losses(self) -> list[Loss]:
        return []

    def recover(self) -> list[int]:
        self._sent = []
        self._bank.crew.dismiss()
        return self._serial.recover() if self._serial else []

    def close(self) -> None:
        self._finalizer()
        if self._serial:
            self._serial.close()

    def _spelled(self, ids: Array | None) -> Array:
        return self._bank.every if ids is None else ids

    def _choose_mode(self) -> None:
        """``None`` where Python has something to do between a step and an automatic reset."""
        by_hand = self._serial or self._plan.levels or self._filming or self._twins.refusals
        self._mode = None if by_hand else loop.STEP_ON if self._twins.autoreset else loop.STEP

    def _begin(self, ids: Array, seeds: Sequence[int | None]) -> Rows:
        try:
            rows = self._twins.begin(ids, seeds)
        except Exception as error:
            self._fail(error)
        self._filming.began(rows)
        return rows

    def _step_in_parts(self, ids: Array | None, actions: Sequence[Array]) -> Rows:
        if self._serial:
            return self._serial.step(ids, actions)
        try:
            rows = self._bank.step(loop.STEP, ids, actions[0])
        except Exception as error:
            self._fail(error)
        rows.level = rows.final_level = self._twins.levels.take(rows.env_id)
        self._filming.stepped(rows)
        ended = rows.flags.nonzero()[0]
        if self._twins.autoreset and len(ended):
            fresh = self._begin(rows.env_id.take(ended), [None] * len(ended))
            rows.finals()[...] = rows.obs[0]
            rows.obs[0][ended] = fresh.obs[0]
            rows.flags[ended] |= FIRST
            rows.level = self._twins.levels.take(rows.env_id)
        return rows

    def _fail(self, error: Exception) -> NoReturn:
        failed = error if isinstance(error, EnvError) else fault(self._bank.crew.mark(0), error)
        self._bank.crew.dismiss()
        raise failed

    def _ask(self, ids: Array, operations: Sequence[EnvOperation]) -> list[Any]:
        results: list[Any] = []
        for env_id, operation in zip(ids.tolist(), operations, strict=True):
            state = self._twins.state(env_id)
            undo = _undoing(state) if isinstance(operation, SetAttr) and self._demanded else None
            results.append(operation.apply(state))
            if not isinstance(operation, Change):
                self._twins.take_generator(state)
                continue
            try:
                self._twins.take(state)
            except Unfit as why:
                if undo is None:
                    self._turn_serial(self._twins.give_up(state), env_id, why)
                    done = len(results)
                    return results + self.apply(ids[done:], operations[done:])
                undo()
                results[-1] = Failure.of(UsageError(self._cannot_follow(env_id, why)))
        return results

    def _stage(self, loads: Sequence[StageLoad]) -> list[Refusal | None]:
        refusals = self._saving.stage(loads)
        if self._demanded and (misfit := self._saving.misfit):
            refusals[misfit[0]] = Refusal(self._cannot_follow(*misfit))
        return refusals

    def _commit(self) -> None:
        staged, self._saving.staged = self._saving.staged, []
        if self._saving.misfit:
            self._filming.close()  # a load begins new files
            self._turn_serial(staged, *self._saving.misfit)
            return
        for state, level in staged:
            self._twins.replace(state, level)
            if state.begun:
                self._filming.start(state.id)

    def _cannot_follow(self, env_id: int, why: Unfit) -> str:
        return (
            f"the kernel of {self._name} cannot follow this change to env {env_id} ({why}): use "
            'backend="process"'
        )

    def _turn_serial(self, states: list[tuple[EnvState, int]], env_id: int, why: Unfit) -> None:
        """Hands every env, with its level, to the loop that steps Python envs."""
        _log.warning("%s; this batch goes on serially", self._cannot_follow(env_id, why))
        recorders = self._filming.give_up()
        self._finalizer()
        serial = SerialBackend([Recipe(self._name, self._tie.build)], self._plan)
        close_states(serial.loop.states)
        for state, level in states:
            serial.loop.adopt(state, level)
            if state.id in recorders:  # in place of a new one, so that the episode stays one file
                state.recorder = recorders[state.id]
                state.sync_wrappers()
        for ids, actions in self._sent:
            serial.send(ids, [actions])
        self._serial, self._sent = serial, []
        self.name, self.interruptible = serial.name, serial.interruptible
        self._choose_mode()

    def _with_histories(
        self, serial: SerialBackend, ids: Array, operations: Sequence[Operation[Any]]
    ) -> list[Operation[Any]]:
        """The batch began with no journal, so a save still takes a snapshot of each env."""
        states, levels = serial.loop.states, serial.table.level
        return [
            Verify(self._saving.history_of(states[i], levels.item(i)), operation.last_row)
            if isinstance(operation, Verify)
            else operation
            for i, operation in zip(ids.tolist(), operations, strict=True)
        ]


def _undoing(state: EnvState) -> Callable[[], None]:
    """What takes back a ``set_attr`` that follows."""
    dicts: list[Any] = [state.settings.attributes, *map(vars, layers(state.env))]
    kept = [(own, dict(own)) for own in dicts]

    def undo() -> None:
        for own, before in kept:
            own.clear()
            own.update(before)

    return undo


def _shut_down(
    crew: Crew, watchdog: Watchdog | None, filming: Filming, twins: Twins, pid: int
) -> None:
    if os.getpid() != pid:  # a forked child must not close its parent's files
        return
    crew.dismiss()
    if watchdog is not None:
        watchdog.stop()
    try:
        filming.close()
    finally:
        twins.close()
