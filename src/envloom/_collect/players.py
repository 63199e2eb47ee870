"""The loops of a rollout: whole steps, or two halves of the batch that take turns."""

from __future__ import annotations

from collections import deque
from typing import Any, TypeAlias

import numpy as np

from envloom._backends.protocol import shards
from envloom._batch.vec_env import VecEnv, core_of
from envloom._collect.buffer import RolloutBuffer
from envloom._collect.decision import Decision, Policy, meddling
from envloom._collect.extras import Extras
from envloom._data.layout import Array
from envloom._data.rows import MergedRows, Rows
from envloom._data.step import Step, rows_of

_NO_EXTRAS: dict[str, Any] = {}

_Move: TypeAlias = tuple[int, Array, list[Array]]  # a step, the envs of one half, and their actions


class Player:
    """Plays a policy, and keeps what happens in ``tape`` and ``extras``."""

    def __init__(self, envs: VecEnv, policy: Policy, steps: int | None) -> None:
        self._envs, self._policy, self._steps = envs, policy, steps
        self._core = core = core_of(envs)
        self._status, self._reader = core.status, core.reader
        self._start = rows_of(envs.observe().running)
        self._status.to_step(None)  # refuses a batch whose episodes have all finished
        self.tape = RolloutBuffer(
            self._start, envs.num_envs, self._reader.obs_layout.row_bytes, steps
        )
        self.extras = Extras(self._reader.arrays, envs.num_envs)
        self._moves = self._status.moves

    def has_every_step(self) -> bool:
        """False if the batch has moved in a way that is not on the tape."""
        return self._status.moves == self._moves

    def play(self) -> None:
        running, time = self._start, 0
        while time != self._steps and len(running.env_id):
            rows = rows_of(self._envs.step(self._decide(running, time)))
            self.tape.add(rows)
            self._moves = self._status.moves
            running, time = rows.running()[0], time + 1

    def _decide(self, running: Rows, time: int) -> Any:
        actions, extras = self._policy(Step(running, self._reader)), _NO_EXTRAS
        if self._status.moves != self._moves:
            raise meddling()
        if isinstance(actions, Decision):
            actions, extras = actions.actions, actions.extras
        self.extras.keep(extras, time, running.env_id)
        return actions


class OverlappingPlayer(Player):
    """One half of the envs steps while the policy decides for the other.

    Every worker has envs in both halves, so that none is idle. It steps them in the order of their
    ids, as it does in a whole step, which matters if they share a global generator.
    """

    def play(self) -> None:
        self._flying: deque[tuple[int, Array]] = deque()  # each half's step and ids, oldest first
        self._received: dict[int, list[Rows]] = {}  # by step, until they go on the tape
        try:
            self._take_turns()
        finally:  # if the policy has failed, the first half may be one step ahead
            while self._flying and self.has_every_step() and self._status.in_flight():
                self._core.move(self._turn, None)
            self._record(list(self._received))

    def _take_turns(self) -> None:
        envs, start = self._envs, self._start
        is_early = _early(envs.num_envs, len(envs.worker_pids))[start.env_id]
        # With no env in flight yet, there is nothing to gain from two calls of the policy.
        _, opening = self._core.checked_step(self._decide(start, 0), None)
        for half in (is_early, ~is_early):
            if half.any():
                self._core.guard.run(self._send, 0, start.env_id[half], [c[half] for c in opening])
        move: _Move | None = None
        while self._flying or move:
            time, running = self._core.move(self._turn, move)
            # Small rows wait for the end, when the caller no longer takes a core from a worker.
            if self.tape.has_large_rows:
                self._record([step for step in self._received if step < time - 1])
            move = None
            if time != self._steps and len(ids := running.env_id):
                move = time, ids, self._core.checker.batch(self._decide(running, time), ids)

    def _turn(self, move: _Move | None) -> tuple[int, Rows]:
        """Returns the next step of the half that was sent first, and its running rows.

        The other half is sent before the wait, so that a worker goes on to it without a pause.
        """
        if move is not None:
            self._send(*move)
        time, ids = self._flying.popleft()
        rows = self._core.session.recv_only(ids)
        self._received.setdefault(time, []).append(rows)
        self._moves = self._status.moves
        return time + 1, rows.running()[0]

    def _send(self, time: int, ids: Array, actions: list[Array]) -> None:
        self._flying.append((time, ids))
        self._core.session.send(ids, actions)

    def _record(self, steps: list[int]) -> None:
        for step in steps:
            self.tape.add(MergedRows(self._received.pop(step)))


def _early(num_envs: int, workers: int) -> Array:
    """A mask of the first half of each worker's envs. Workers take turns to round up."""
    early = np.zeros(num_envs, bool)
    for index, ids in enumerate(shards(num_envs, workers)):
        early[ids.start : ids.start + (len(ids) + 1 - index % 2) // 2] = True
    return early
