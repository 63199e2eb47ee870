"""``rollout`` for envs with several agents: pairs each outcome with the decision that led to it.

In a turn-based game the two are some steps apart, and a rollout may end between them. The open
decisions are then left with the batch, for the next rollout.
"""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from envloom._batch.batch import core_of
from envloom._collect.decision import Policies, decide_by_group
from envloom._collect.extras import Extras
from envloom._collect.rollout import Rollout, field
from envloom._data.layout import OBJECT, Array
from envloom._data.rows import FAULT, TERMINATED, Lazy, Rows
from envloom._data.step import reader_of
from envloom._data.trees import lay_out
from envloom._multi.agent_step import AgentReader, AgentRows, AgentStep, place_keys
from envloom._multi.multi_env import MultiEnv, agents_of
from envloom._util import pickling

# Copies of an agent's record that a step keeps: frozen, thawed, and in its group's table.
_COPIES = 3


class AgentRollout(Rollout):
    """The `Rollout` of one group of agents, with arrays of the shape `[T, num_envs, agents, ...]`.

    Entry `[t, n, a]` is the decision of agent `a` in env `n` whose outcome came in step `t`. In a
    turn-based game it was made earlier, perhaps in the rollout before. So an agent's entries with
    `mask` set follow one another in time, and the `final_obs` of each is the `obs` of the next.
    Where an agent has no row, every field is zero.

    Attributes:
        mask: bool. This entry is a real transition, as `AgentStep.acted` says.
        state: The env's `state()` that goes with `obs`, or `None` if the env has none.
        final_state: The env's `state()` that goes with `final_obs`.
        env_done: bool. The last agent of this env ended in this step.
        last: The group's `AgentStep` for the batch's latest step.
        shape: `(T, num_envs, agents)`.

    Example:
        >>> with envloom.make_multi("mpe2.simple_tag_v4", 2, seed=0, backend="serial") as envs:
        ...     _ = envs.reset()
        ...     data = envloom.rollout(envs, lambda step: [0] * len(step), steps=8)
        >>> data["adversary"].obs.shape, data["agent"].reward.shape
        ((8, 2, 3, 16), (8, 2, 1))
    """

    last: AgentStep

    state = field("state", "before")
    final_state = field("final_state")
    env_done = field("env_done")
    mask = field("acted")
    action_mask = field("action_mask", "before")

    def __init__(self, pairs: _Pairs, shape: tuple[int, ...], extras: Any, last: AgentStep) -> None:
        """Not for users: call `rollout`."""
        vars(self).update(_buffer=pairs, shape=shape, extras=extras, last=last)

    def as_dict(self) -> dict[str, Any]:
        """Returns the fields of `Rollout.as_dict`, and those that this class adds, by name."""
        added = ("action_mask", "state", "final_state", "env_done")
        return super().as_dict() | {name: getattr(self, name) for name in added}

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (pickling.dumps(vars(self)),)

    def __repr__(self) -> str:
        steps, envs, agents = self.shape
        sizes = f"steps={steps}, envs={envs}, agents={agents}"
        return f"AgentRollout({self.last.group!r}, {sizes}, extras={list(self.extras)})"


def _unpickle(data: bytes) -> AgentRollout:
    """Stored pickles call this function by its name and its module's, so neither may change."""
    made = AgentRollout.__new__(AgentRollout)
    vars(made).update(pickling.loads(data))
    return made


@dataclasses.dataclass
class _Pairs:
    """Takes the place of a ``RolloutBuffer``: the rows before and after each entry's action."""

    before: Rows
    after: Rows
    cells: Array
    has_large_rows = False

    @property
    def count(self) -> int:
        return len(self.cells)

    def view(self, obs: Any, rows: Callable[[Rows], Rows]) -> _Pairs:
        return _Pairs(rows(self.before), rows(self.after), self.cells)

    def obs(self, entries: Array | None) -> list[Array]:
        return [c.copy() if entries is None else c.take(entries, 0) for c in self.before.obs]

    def final_obs(self, entries: Array | None) -> list[Array]:
        return [c.copy() if entries is None else c.take(entries, 0) for c in self.after.final_obs]


class _Gathered(AgentRows):
    """Some rows of several steps. A column is made on first use, and is blank at the index -1."""

    def __init__(self, parts: Sequence[AgentRows], index: Array) -> None:
        self._parts, self._index, self.opening = parts, index, False
        self.flags = np.where(index < 0, np.uint8(TERMINATED), self.gathered("flags"))

    def gathered(self, name: str) -> Any:
        return self._gather([getattr(part, name) for part in self._parts])

    def _gather(self, columns: Sequence[Any]) -> Any:
        if isinstance(first := columns[0], list):
            return list(map(self._gather, zip(*columns, strict=True)))
        blank = np.full((1, *first.shape[1:]), None if first.dtype == OBJECT else 0, first.dtype)
        return np.concatenate([*columns, blank])[self._index]


for _name in {x.name for x in dataclasses.fields(AgentRows)} - {"flags", "opening", "acting"}:
    setattr(_Gathered, _name, Lazy(operator.methodcaller("gathered", _name), _name))


class _Open(NamedTuple):
    """Decisions of one group whose outcome is not known yet, and their extras."""

    rows: AgentRows
    extras: Extras


class _GroupLog:
    """The decisions and the outcomes of one group. Decisions are numbered in the order of time."""

    def __init__(self, extras: Extras, earlier: _Open | None) -> None:
        self.extras, self._earlier = extras, earlier
        self.decisions: list[tuple[int, AgentRows]] = []
        self.outcomes: list[tuple[int, AgentRows]] = []
        self.decided = 0

    def finish(self, steps: int, last: AgentStep) -> tuple[AgentRollout, _Open | None]:
        decisions, first = self.decisions, 0
        # Another policy may have had other extras. Its decisions then have no place here.
        if self._earlier is not None and self.extras.put_first(self._earlier.extras):
            decisions, first = [(0, self._earlier.rows), *decisions], -len(self._earlier.rows.flags)
        made, known = _Timeline(decisions), _Timeline(self.outcomes)
        answers = known.rows.flagged(FAULT) | (known.rows.episode_length > 0)
        source = np.where(answers, made.latest_before(known), -1)
        # A row that answers no decision is kept only if it has none: see AgentStep.acted.
        kept = np.flatnonzero((source >= 0) | ~answers)
        after, source = _Gathered(known.parts, kept), source[kept]
        reader = reader_of(last)
        assert isinstance(reader, AgentReader)
        num_envs, agents = reader.shape
        shape = steps, num_envs, agents or int(after.agent_id.max(initial=-1)) + 1
        cells = (known.times[kept] * num_envs + after.env_id) * shape[2] + after.agent_id
        real = source >= 0
        extras = reader.outside_modes(self.extras.joined, source[real] + first)
        padded = None if np.count_nonzero(real) == math.prod(shape) else cells[real]
        extras = reader.outside_modes(lay_out, extras, shape, padded)
        pairs = _Pairs(_Gathered(made.parts, source), after, cells)
        still_open = np.setdiff1d(np.arange(len(made.times)), source, assume_unique=False)
        left = None
        if len(still_open):
            left = _Open(made.take(still_open), self.extras.only(still_open + first))
        return AgentRollout(pairs, shape, extras, last), left


class _Timeline:
    """The rows of several steps, end to end, each with its time."""

    def __init__(self, steps: Sequence[tuple[int, AgentRows]]) -> None:
        self.parts = [rows for _, rows in steps]
        self._sizes = [len(rows.flags) for rows in self.parts]
        self.times = np.repeat([time for time, _ in steps], self._sizes)
        self.rows = _Gathered(self.parts, np.arange(len(self.times)))
        self.keys = place_keys(self.rows.env_id, self.rows.agent_id)

    def latest_before(self, other: _Timeline) -> Array:
        """For each row of ``other``, the same agent's latest row here up to that time, or -1."""
        keys, count = np.concatenate([self.keys, other.keys]), len(self.keys)
        order = np.lexsort((np.concatenate([self.times, other.times]), keys))  # which is stable
        previous = np.full(len(keys), -1)
        follows = (keys[order[1:]] == keys[order[:-1]]) & (order[:-1] < count)
        previous[order[1:][follows]] = order[:-1][follows]
        return previous[count:]

    def take(self, index: Array) -> AgentRows:
        """A copy of some rows, which reads only the steps that have any."""
        starts = np.cumsum([0, *self._sizes])
        steps = starts.searchsorted(index, "right") - 1
        parts = [self.parts[k].take(index[steps == k] - starts[k]) for k in np.unique(steps)]
        rows = Rows.concat(parts)
        assert isinstance(rows, AgentRows)
        return rows


class AgentCollector:
    """Asks the policies and steps the batch, in turn.

    Args:
        steps: ``None`` to go on until every env has finished its episode.
    """

    def __init__(self, envs: MultiEnv, policies: Policies, steps: int | None) -> None:
        self._envs, self._policies, self._steps = envs, policies, steps
        self._core, self._agents = core_of(envs), agents_of(envs)
        self._status = self._core.status
        self._status.latest()  # raises unless every env has been reset and is at rest
        self._status.to_step(None)  # raises if every env has finished its episode
        moves, left = self._agents.open_decisions or (None, {})
        self._earlier: Mapping[str, _Open | None] = left if moves == self._status.moves else {}
        self._logs: dict[str, _GroupLog] = {}
        self._moves_seen = self._status.moves
        self.time = 0

    def bytes_per_step(self) -> int:
        """The least memory that a step needs, if as many agents are alive as now."""
        self._agents.acting(self._status.running())
        assert self._agents.latest is not None
        packets = self._agents.latest.outcome.now.packets
        return _COPIES * sum(len(block[2]) for packet in packets for block in packet)

    def has_every_step(self) -> bool:
        return self._status.moves == self._moves_seen

    def run(self) -> None:
        while self.time != self._steps and len(ids := self._status.running()):
            groups, actions = self._agents.acting(ids), {}
            for acting, chosen, extras in decide_by_group(self._policies, groups, self._core):
                log, count = self._log(acting.known.name), len(acting.position)
                log.extras.keep(extras, 0, np.arange(log.decided, log.decided + count))
                actions[acting.known.name] = chosen
            self._envs.step(actions)
            for known, rows, _ in groups:
                log = self._log(known.name)
                log.decisions.append((self.time, rows))
                log.decided += len(rows.flags)
            assert self._agents.latest is not None
            for name, rows in self._agents.latest.rows.items():
                self._log(name).outcomes.append((self.time, rows))
            self._moves_seen, self.time = self._status.moves, self.time + 1

    def result(self, steps: int) -> dict[str, AgentRollout]:
        rollouts, left = {}, {}
        for name, last in self._envs.observe().items():
            log = self._log(name)
            log.decisions = log.decisions or [(0, _Gathered([log.outcomes[0][1]], np.arange(0)))]
            rollouts[name], left[name] = log.finish(steps, last)
        self._agents.open_decisions = self._status.moves, left
        return rollouts

    def _log(self, name: str) -> _GroupLog:
        if name not in self._logs:
            self._logs[name] = _GroupLog(
                Extras(self._core.reader.arrays, 0), self._earlier.get(name)
            )
        return self._logs[name]
