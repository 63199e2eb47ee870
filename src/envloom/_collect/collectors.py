"""The two loops of ``rollout``: one steps the whole batch, and one steps its halves in turn."""

from __future__ import annotations

from collections import deque
from typing import Any, TypeAlias

import numpy as np

from envloom._backends.protocol import shards
from envloom._batch.batch import core_of
from envloom._batch.vec_env import VecEnv
from envloom._collect.buffer import RolloutBuffer
from envloom._collect.decision import Policy, decide
from envloom._collect.extras import Extras
from envloom._data.layout import Array
from envloom._data.rows import MergedRows, Rows
from envloom._data.step import Step, rows_of

# A step of one half of the batch that is ready to be sent: its time, its env ids and its actions.
_HalfStep: TypeAlias = tuple[int, Array, list[Array]]


class Collector:
    """Asks the policy and steps the batch, in turn. ``buffer`` and ``extras`` keep the results.

    Args:
        steps: ``None`` to go on until every env has finished its episode.
    """

    def __init__(self, envs: VecEnv, policy: Policy, steps: int | None) -> None:
        self._envs, self._policy, self._steps = envs, policy, steps
        self._core = core = core_of(envs)
        self._status = core.status
        self._start = rows_of(envs.observe().running)
        core.status.to_step(None)  # raises if every env has finished its episode
        obs_bytes = core.reader.obs_layout.row_bytes
        self.buffer = RolloutBuffer(self._start, envs.num_envs, obs_bytes, steps)
        self.extras = Extras(core.reader.arrays, envs.num_envs)
        self._moves_seen = core.status.moves

    def has_every_step(self) -> bool:
        """False if the batch took a step or a reset whose rows never reached this collector."""
        return self._status.moves == self._moves_seen

    def run(self) -> None:
        running, time = self._start, 0
        while time != self._steps and len(running.env_id):
            actions, extras = decide(self._policy, Step(running, self._core.reader), self._core)
            self.extras.keep(extras, time, running.env_id)
            rows = rows_of(self._envs.step(actions))
            self.buffer.add(rows)
            self._moves_seen = self._status.moves
            running, time = rows.running()[0], time + 1


class OverlappingCollector(Collector):
    """Steps one half of the envs while the policy decides for the other half.

    Every worker has envs in both halves, so that no worker is idle. A worker still steps its envs
    in the order of their ids, as in a whole step, which matters if they share a global generator.
    """

    def run(self) -> None:
        self._in_flight: deque[tuple[int, Array]] = deque()  # times and env ids, oldest first
        self._received: dict[int, list[Rows]] = {}  # the halves not yet in the buffer, by time
        try:
            self._alternate()
        finally:
            # If the policy has raised, a half is still in flight. Its step is real, so keep it.
            while self._in_flight and self.has_every_step() and self._status.in_flight():
                self._core.move(self._exchange, None)
            self._store(list(self._received))

    def _alternate(self) -> None:
        core, start = self._core, self._start
        is_first = _first_half(self._envs.num_envs, len(self._envs.worker_pids))[start.env_id]
        # No env is in flight yet, so one call of the policy serves both halves.
        _, actions = core.checked_step(self._actions_for(start, 0), None)
        for half in (is_first, ~is_first):
            if half.any():
                core.guard.run(self._send, 0, start.env_id[half], [c[half] for c in actions])
        ready: _HalfStep | None = None
        while self._in_flight or ready:
            time, running = core.move(self._exchange, ready)
            # Small rows are stored at the end, when that takes no core away from a worker.
            if self.buffer.has_large_rows:
                self._store([earlier for earlier in self._received if earlier < time - 1])
            ready = None
            if time != self._steps and len(ids := running.env_id):
                ready = time, ids, core.checker.batch(self._actions_for(running, time), ids)

    def _actions_for(self, running: Rows, time: int) -> Any:
        actions, extras = decide(self._policy, Step(running, self._core.reader), self._core)
        self.extras.keep(extras, time, running.env_id)
        return actions

    def _exchange(self, ready: _HalfStep | None) -> tuple[int, Rows]:
        """Sends one half and waits for the other, whose next time and running rows it returns.

        Sending comes first, so that a worker goes from one half to the next without a pause.
        """
        if ready is not None:
            self._send(*ready)
        time, ids = self._in_flight.popleft()
        rows = self._core.session.recv_only(ids)
        self._received.setdefault(time, []).append(rows)
        self._moves_seen = self._status.moves
        return time + 1, rows.running()[0]

    def _send(self, time: int, ids: Array, actions: list[Array]) -> None:
        self._in_flight.append((time, ids))
        self._core.session.send(ids, actions)

    def _store(self, times: list[int]) -> None:
        for time in times:
            self.buffer.add(MergedRows(self._received.pop(time)))


def _first_half(num_envs: int, workers: int) -> Array:
    """A mask of the first half of each worker's envs. Every second worker rounds its half up."""
    mask = np.zeros(num_envs, bool)
    for index, ids in enumerate(shards(num_envs, workers)):
        mask[ids.start : ids.start + (len(ids) + 1 - index % 2) // 2] = True
    return mask
