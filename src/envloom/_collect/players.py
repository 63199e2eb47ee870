"""The loops of a rollout: whole steps, or two halves of the batch that take turns."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from envloom._backends.protocol import shards
from envloom._collect.decision import Decision, Policy, meddling
from envloom._collect.extras import Extras
from envloom._collect.tape import Tape
from envloom._layout import Array
from envloom._rows import Rows
from envloom._step import Step
from envloom._vec_env import VecEnv

_NO_EXTRAS: dict[str, Any] = {}


class Player:
    """Plays a policy, and keeps what happens in ``tape`` and ``extras``."""

    def __init__(self, envs: VecEnv, policy: Policy, steps: int | None) -> None:
        self._envs, self._policy, self._steps = envs, policy, steps
        self._ledger, self._reader = envs._ledger, envs._reader
        self._start = envs.observe().running._rows
        self._ledger.to_step(None)  # refuses a batch whose episodes have all finished
        self.tape = Tape(self._start, envs.num_envs, self._reader.obs_layout.row_bytes, steps)
        self.extras = Extras(self._reader.arrays, envs.num_envs)
        self._moves = self._ledger.moves

    def has_every_step(self) -> bool:
        """False if the batch has moved in a way that is not on the tape."""
        return self._ledger.moves == self._moves

    def play(self) -> None:
        running, time = self._start, 0
        while time != self._steps and len(running.env_id):
            rows = self._envs.step(self._decide(running, time))._rows
            self.tape.add(rows)
            self._moves = self._ledger.moves
            running, time = rows.running()[0], time + 1

    def _decide(self, running: Rows, time: int) -> Any:
        actions, extras = self._policy(Step(running, self._reader)), _NO_EXTRAS
        if self._ledger.moves != self._moves:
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
        self._received: list[Rows] = []  # of the step under way
        try:
            self._take_turns()
        finally:  # if the policy has failed, the first half may be one step ahead
            if self.has_every_step() and self._ledger.in_flight():
                self._receive()
            self._record()

    def _take_turns(self) -> None:
        envs, start = self._envs, self._start
        is_early = _early(envs.num_envs, len(envs.worker_pids))[start.env_id]
        early, late = (start.take(np.flatnonzero(mask)) for mask in (is_early, ~is_early))
        # With no env in flight yet, there is nothing to gain from two calls of the policy.
        _, opening = envs._checked(self._decide(start, 0), None)
        self._send(early, [column[is_early] for column in opening])
        actions: list[Array] | None = [column[~is_early] for column in opening]
        for time in itertools.count(1):
            early = self._receive() if len(early.env_id) else early
            self._send(late, actions)
            actions = self._actions(early, time)
            late = self._receive() if len(late.env_id) else late
            self._send(early, actions)
            self._record()
            if time == self._steps or not (len(early.env_id) or len(late.env_id)):
                return
            actions = self._actions(late, time)

    def _actions(self, running: Rows, time: int) -> list[Array] | None:
        if time == self._steps or not len(running.env_id):
            return None
        return self._envs._checker.batch(self._decide(running, time), running.env_id)

    def _send(self, running: Rows, actions: list[Array] | None) -> None:
        if actions is not None and len(ids := running.env_id):
            self._envs._guard.run(self._envs._session.send, ids, actions)

    def _receive(self) -> Rows:
        rows = self._envs.recv()._rows
        self._received.append(rows)
        self._moves = self._ledger.moves
        return rows.running()[0]

    def _record(self) -> None:
        parts, self._received = self._received, []
        if parts:
            self.tape.add(Rows.merged(parts))


def _early(num_envs: int, workers: int) -> Array:
    """A mask of the first half of each worker's envs. Workers take turns to round up."""
    early = np.zeros(num_envs, bool)
    for index, ids in enumerate(shards(num_envs, workers)):
        early[ids.start : ids.start + (len(ids) + 1 - index % 2) // 2] = True
    return early
