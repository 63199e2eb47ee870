"""The compiled back end: it steps and resets with a kernel, and uses real envs for the rest."""

from __future__ import annotations

import dataclasses
import logging
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from envloom._backends.compiled.copies import Copies
from envloom._backends.compiled.recording import Recorders
from envloom._backends.compiled.reference_envs import ReferenceEnvs, close_states
from envloom._backends.compiled.resets import Resets
from envloom._backends.compiled.saving import Loader, history_at, snapshot
from envloom._backends.compiled.untouched import Untouched
from envloom._backends.protocol import Loss
from envloom._backends.serial import SerialBackend
from envloom._backends.snapshots import CheckRestore, KindOfCopy, PutCopy, TakeCopy
from envloom._data.layout import Array
from envloom._data.rows import Rows
from envloom._envs.layers import layers, settings
from envloom._envs.recipe import Recipe
from envloom._kernels import loop
from envloom._kernels.bindings import Binding, StockBinding
from envloom._kernels.kernel import Unsupported, row_bytes
from envloom._kernels.state_arrays import StateArrays
from envloom._kernels.thread_pool import ThreadPool
from envloom._runner.building import OBS_COPIES
from envloom._runner.env_state import EnvState
from envloom._runner.operations import (
    Call,
    EnvOperation,
    Failure,
    Operation,
    PinLevel,
    Render,
    SetAttr,
    SetAutoreset,
    SetOptions,
)
from envloom._runner.plan import BatchSpec, Plan
from envloom._runner.recovery import Restore
from envloom._runner.saving import CommitLoad, DiscardLoad, StageLoad, Verify
from envloom._runner.watchdog import Watchdog, fault
from envloom._state.history import Change, History, Refusal
from envloom._util.errors import EnvError, UsageError, summary
from envloom._util.frozen import Frozen
from envloom._util.machine import require_memory

_log = logging.getLogger("envloom")

_GENERATOR_BYTES = 1024  # about what one env's NumPy generator takes


class CompiledBackend:
    """Runs a batch on a kernel.

    A ``set_attr``, a ``call`` or a load may put an env in a state that the kernel does not support.
    The envs then move to a ``SerialBackend``, and every later call is passed on to that.

    Args:
        threads: The most threads that may share a step.
        demanded: The user asked for this back end by name, so such a ``set_attr`` or load is
            refused instead.
    """

    name = "compiled"
    has_runners = False
    interruptible = False

    def __init__(self, binding: Binding, plan: Plan, threads: int, demanded: bool) -> None:
        self._binding, self._plan, self._demanded = binding, plan, demanded
        env, kernel = binding.template, binding.kernel
        first = binding.read(env)
        rows = OBS_COPIES * (row_bytes(kernel.observation_space) + row_bytes(kernel.action_space))
        require_memory(plan.num_envs, first.nbytes + rows + _GENERATOR_BYTES, plan.memory)
        described = {**settings(env), "kernel": kernel.name, "kernel_reason": None}
        self.spec = BatchSpec(0, env.observation_space, env.action_space, described)
        self._arrays = arrays = StateArrays(kernel, first, plan.num_envs, plan.check_nan, threads)
        self._resets = Resets(binding, arrays, plan)
        self._envs = ReferenceEnvs(binding, arrays, self._resets, plan)
        self._recorders = Recorders(self._envs, plan, env)
        self._untouched = None
        if isinstance(binding, StockBinding):
            self._untouched = Untouched(binding, arrays, self._resets, plan)
        self._loader = Loader(binding, self._envs, self._untouched, plan, self.spec)
        self._copies = Copies(binding, arrays, self._resets, self._envs, self._untouched, plan)
        self._serial: SerialBackend | None = None
        self._sent: list[tuple[Array, Array]] = []
        self._choose_mode()
        marks = map(arrays.pool.mark, range(threads))
        # A built-in kernel cannot get stuck, so it needs no watchdog.
        watchdog = None if isinstance(binding, StockBinding) else Watchdog(marks)
        self._finalizer = weakref.finalize(
            self, _shut_down, arrays.pool, watchdog, self._recorders, self._envs, os.getpid()
        )

    @property
    def worker_pids(self) -> list[int]:
        return []

    def reset(
        self, ids: Array | None, seeds: Sequence[int | None], options: Sequence[Frozen]
    ) -> Rows:
        if self._serial:
            return self._serial.reset(ids, seeds, options)
        ids = self._id_array(ids)
        self._resets.set_options(ids.tolist(), options)
        self._choose_mode()
        try:
            self._resets.prepare(ids, seeds)
            rows = self._arrays.reset(ids)
        except Exception as error:
            self._fail(error)
        rows.level = rows.final_level = self._resets.levels.take(ids)
        self._recorders.start(ids.tolist())
        return rows

    def step(self, ids: Array | None, actions: Sequence[Array]) -> Rows:
        if self._serial:
            return self._serial.step(ids, actions)
        try:
            if self._two_passes:
                return self._step_in_two_passes(ids, actions[0])
            return self._arrays.step(self._mode, ids, actions[0])
        except Exception as error:
            self._fail(error)

    def send(self, ids: Array | None, actions: Sequence[Array]) -> None:
        # The envs step in recv, so that a fault comes from the same call on every back end.
        if self._serial:
            self._serial.send(ids, actions)
        else:
            self._sent.append((self._id_array(ids), actions[0].copy()))

    def recv(self, min_envs: int) -> Rows:
        if self._serial:
            return self._serial.recv(min_envs)
        sent, self._sent = self._sent, []
        ids, actions = sent[0] if len(sent) == 1 else map(np.concatenate, zip(*sent, strict=True))
        if ids is not self._arrays.all_ids:
            order = ids.argsort()
            ids, actions = ids.take(order), actions.take(order, 0)
        return self.step(None if len(ids) == self._plan.num_envs else ids, [actions])

    def apply(self, ids: Array | None, operations: Sequence[Operation[Any]]) -> list[Any]:
        ids = self._id_array(ids)
        if self._serial:
            return self._serial.apply(ids, self._with_snapshots(self._serial, ids, operations))
        batch: Sequence[Any] = operations  # all of one class
        match operations[0] if operations else None:
            case Verify():
                return list(map(self._history, ids.tolist()))
            case StageLoad():
                return self._stage(batch)
            case CommitLoad():
                self._commit()
            case DiscardLoad():
                self._loader.discard()
            case TakeCopy():
                return list(map(self._copies.take, ids.tolist()))
            case KindOfCopy():
                return list(map(self._copies.kind, ids.tolist()))
            case PutCopy():
                self._copies.put(ids.tolist(), batch)
                self._recorders.start(ids.tolist())
            case CheckRestore():
                return self._check_restores(ids.tolist(), batch)
            case Restore():
                return self._restore(ids.tolist(), batch)
            case SetOptions():
                self._resets.set_options(ids.tolist(), [operation.options for operation in batch])
            case SetAutoreset(autoreset):
                self._resets.autoreset = autoreset
            case PinLevel():
                for env_id, operation in zip(ids.tolist(), batch, strict=True):
                    self._resets.pin(env_id, operation.level)
            case _:
                return self._apply_to_reference_envs(ids, batch)
        self._choose_mode()
        return [None] * len(ids)

    def losses(self) -> list[Loss]:
        return []

    def recover(self) -> list[int]:
        self._sent = []
        self._arrays.pool.stop()
        return self._serial.recover() if self._serial else []

    def close(self) -> None:
        self._finalizer()
        if self._serial:
            self._serial.close()

    def _id_array(self, ids: Array | None) -> Array:
        return self._arrays.all_ids if ids is None else ids

    def _choose_mode(self) -> None:
        """Decides how the next steps run, so that no step has to."""
        resets = self._resets
        self._two_passes = bool(self._plan.levels or self._recorders or resets.option_errors)
        self._mode = loop.STEP
        if resets.autoreset:
            self._mode |= loop.AUTORESET if self._two_passes else loop.AUTORESET | loop.RESET

    def _step_in_two_passes(self, ids: Array | None, actions: Array) -> Rows:
        """Lets Python record frames and draw levels between a step and its automatic resets."""
        rows = self._arrays.step(self._mode, ids, actions)
        if is_recorded := self._plan.record is not None:
            self._recorders.add_frames(rows)
        self._resets.prepare_restarts(rows)
        self._arrays.reset_flagged(rows)
        if is_recorded:
            self._recorders.start(rows.env_id[rows.auto_reset()].tolist())
        return rows

    def _fail(self, error: Exception) -> NoReturn:
        failed = error if isinstance(error, EnvError) else fault(self._arrays.pool.mark(0), error)
        self._arrays.pool.stop()
        raise failed

    def _apply_to_reference_envs(self, ids: Array, operations: Sequence[EnvOperation]) -> list[Any]:
        results: list[Any] = []
        for env_id, operation in zip(ids.tolist(), operations, strict=True):
            state = self._envs.get(env_id)
            undo = _undoer(state) if isinstance(operation, SetAttr) and self._demanded else None
            is_query = isinstance(operation, Call) and operation.name in self._binding.queries
            changes = isinstance(operation, Change) and not is_query
            if changes or isinstance(operation, Render):
                self._envs.touched.add(env_id)
            results.append(operation.apply(state))
            if not changes:
                self._envs.copy_back_generator(state)
                continue
            try:
                self._envs.copy_back(state)
            except Unsupported as why:
                if undo is None:
                    changed = [(state, self._resets.levels.item(env_id))]
                    self._turn_serial(self._envs.hand_over(changed), env_id, why)
                    done = len(results)
                    return results + self.apply(ids[done:], operations[done:])
                undo()
                results[-1] = Failure.of(UsageError(self._cannot_follow(env_id, why)))
        return results

    def _history(self, env_id: int) -> History | Refusal:
        if (error := self._resets.option_errors.get(env_id)) is not None:
            return Refusal(f"a reset with its options raises {summary(error)}")
        is_plain = env_id in self._resets.first_seeds and env_id not in self._envs.touched
        if is_plain and self._untouched is not None:
            return history_at(self._untouched.point(env_id), self.spec)
        state = self._envs.get(env_id)
        history = snapshot(state, self._resets.levels.item(env_id), self.spec)
        self._envs.copy_back_generator(state)
        return history

    def _stage(self, loads: Sequence[StageLoad]) -> list[Refusal | None]:
        refusals = self._loader.stage(loads)
        if self._demanded and self._loader.unsupported:
            env_id, why = self._loader.unsupported
            refusals[env_id] = Refusal(self._cannot_follow(env_id, why))
        return refusals

    def _commit(self) -> None:
        staged, self._loader.staged = self._loader.staged, []
        if self._loader.unsupported:
            self._recorders.close()  # a load begins new files
            self._turn_serial(staged, *self._loader.unsupported)
            return
        parsed, self._loader.parsed = self._loader.parsed, {}
        for state, level in staged:
            self._envs.adopt(state, level)
        for env_id, one in parsed.items():
            self._envs.adopt_parsed(env_id, one)
        self._recorders.start([*parsed, *(state.id for state, _ in staged if state.begun)])

    def _check_restores(
        self, ids: list[int], loads: Sequence[CheckRestore]
    ) -> list[Refusal | None]:
        refusals = self._loader.stage_some(ids, loads)
        if self._demanded and self._loader.unsupported:
            env_id, why = self._loader.unsupported
            refusals[ids.index(env_id)] = Refusal(self._cannot_follow(env_id, why))
        self._loader.discard()
        return refusals

    def _restore(self, ids: list[int], loads: Sequence[Restore]) -> list[Refusal | None]:
        refusals = self._loader.stage_some(ids, loads)
        staged, self._loader.staged = self._loader.staged, []
        if self._loader.unsupported:
            states = self._envs.hand_over(staged)
            self._turn_serial(states, *self._loader.unsupported)
            for state, _ in staged:
                if state.recorder is not None:
                    state.recorder.finish()
            return refusals
        for state, level in staged:
            self._envs.adopt(state, level)
        self._recorders.start(ids)
        self._choose_mode()
        return refusals

    def _cannot_follow(self, env_id: int, why: Exception) -> str:
        return (
            f"the kernel of {self._binding.recipe.name} cannot follow this change to env {env_id} "
            f'({why}): use backend="process"'
        )

    def _turn_serial(self, states: list[tuple[EnvState, int]], env_id: int, why: Exception) -> None:
        """Moves these envs, each with its level, to a new serial back end."""
        _log.warning("%s; this batch goes on serially", self._cannot_follow(env_id, why))
        recorders = self._recorders.hand_over()
        self._finalizer()
        serial = SerialBackend(
            [Recipe(self._binding.recipe.name, self._binding.build)],
            dataclasses.replace(self._plan, kernels=False),
        )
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
        reason = f"it could not follow a change to env {env_id}: {why}"
        self.spec.settings.update(kernel=None, kernel_reason=reason)

    def _with_snapshots(
        self, serial: SerialBackend, ids: Array, operations: Sequence[Operation[Any]]
    ) -> list[Operation[Any]]:
        """Gives each ``Verify`` a snapshot: a batch that began compiled keeps no journal."""
        states, levels = serial.loop.states, serial.table.level
        return [
            Verify(snapshot(states[i], levels.item(i), self.spec), operation.last_row)
            if isinstance(operation, Verify)
            else operation
            for i, operation in zip(ids.tolist(), operations, strict=True)
        ]


def _undoer(state: EnvState) -> Callable[[], None]:
    """Returns a function that puts the env's attributes back as they are now."""
    dicts: list[Any] = [state.settings.attributes, *map(vars, layers(state.env))]
    kept = [(own, dict(own)) for own in dicts]

    def undo() -> None:
        for own, before in kept:
            own.clear()
            own.update(before)

    return undo


def _shut_down(
    pool: ThreadPool, watchdog: Watchdog | None, recorders: Recorders, envs: ReferenceEnvs, pid: int
) -> None:
    if os.getpid() != pid:  # a forked child must not close its parent's files
        return
    pool.stop()
    if watchdog is not None:
        watchdog.stop()
    try:
        recorders.close()
    finally:
        envs.close()
