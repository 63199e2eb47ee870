"""``AgentStep``: the ``Step`` of one group of agents, and the rows and the reader behind it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from envloom._data import trees
from envloom._data.arrays import Arrays, Dtype
from envloom._data.infos import thaw_info
from envloom._data.layout import Array, Layout
from envloom._data.reader import Reader
from envloom._data.rows import FAULT, FIRST, Rows
from envloom._data.step import Field, Step
from envloom._util.errors import EnvError, UsageError
from envloom._util.frozen import thaw

_EXTRA = ("agent_id", "agent", "env_done", "state", "final_state")
_OF_THE_AGENT = frozenset({"env_id", "agent_id", "agent", "obs", "info", "state", "action_mask"})


@dataclass(kw_only=True)
class AgentRows(Rows):
    """Rows of the agents of one group. Every ``final_`` column is valid in every row.

    Attributes:
        agent: Frozen names.
        state: The frozen info of the row's joint env, which holds its state.
        acting: The agents that must act, some of which may have no row. ``None`` if they are just
            those rows that have not ended, as in a selection.
    """

    agent_id: Array
    agent: Array
    env_done: Array
    state: Array
    final_state: Array
    acting: AgentRows | None = None

    def columns(self) -> list[Array]:
        return [*super().columns(), *(getattr(self, name) for name in _EXTRA)]

    def with_columns(self, columns: Sequence[Array], opening: bool) -> AgentRows:
        plain = super().with_columns(columns[: -len(_EXTRA)], opening)
        extra: dict[str, Any] = dict(zip(_EXTRA, columns[-len(_EXTRA) :], strict=True))
        return AgentRows(*(getattr(plain, x.name) for x in dataclasses.fields(plain)), **extra)

    def running(self) -> tuple[Rows, Array | None]:
        if self.acting is not None:
            return self.acting, None
        kept = np.flatnonzero(~self.finished())
        rows = self.take(kept)
        assert isinstance(rows, AgentRows)
        rows.flags[rows.auto_reset()] = FIRST
        rows.opening, rows.env_done = True, np.zeros(len(kept), bool)
        rows.final_obs, rows.final_info = rows.obs, rows.info
        rows.final_level, rows.final_state = rows.level, rows.state
        return rows, kept

    def __reduce__(self) -> Any:
        return _rows_from, ({x.name: getattr(self, x.name) for x in dataclasses.fields(AgentRows)},)


def _rows_from(columns: dict[str, Any]) -> AgentRows:
    """Stored pickles call this function by its name and its module's."""
    return AgentRows(**columns)


def place_keys(envs: Array, agent_ids: Array) -> Array:
    """One number for each pair of an env and an agent, in the order of env and then agent."""
    keys: Array = (envs << 32) + agent_ids
    return keys


def find(keys: Array, among: Array) -> Array:
    """The index of each key in ``among``, which is sorted, or -1."""
    index = among.searchsorted(keys)
    return np.where(np.append(among, -1)[index] == keys, index, -1)


class AgentReader(Reader):
    """Also has a method for each field that ``AgentStep`` adds.

    Attributes:
        group: The group's name.
        shape: The number of envs, and of agents in the group. That is 0 for made-up agents.
        state_space: The env's, if it has one.
    """

    def __init__(
        self,
        group: str,
        layouts: tuple[Layout, Layout],
        form: tuple[Arrays, Dtype | None, Callable[[Any], Any] | None],
        shape: tuple[int, int],
        state_space: Any,
    ) -> None:
        super().__init__(layouts[0], layouts[1], *form)
        self.group, self.shape, self.state_space = group, shape, state_space

    def raw_rows(self, rows: Rows) -> Rows:
        raw = super().raw_rows(rows)
        if isinstance(rows, AgentRows) and rows.acting is not None and raw is not rows:
            vars(raw)["acting"] = super().raw_rows(rows.acting)
        return raw

    def agent_id(self, rows: AgentRows) -> Any:
        return self.arrays.copy(rows.agent_id, "agent_id")

    def agent(self, rows: AgentRows) -> Any:
        return trees.Objects(map(thaw, rows.agent.tolist()))

    def env_done(self, rows: AgentRows) -> Any:
        return self.arrays.copy(rows.env_done, "env_done")

    def acted(self, rows: AgentRows) -> Any:
        acted = (rows.episode_length > 0) & ~rows.just_reset() & ~rows.flagged(FAULT)
        return self.arrays.adopt(acted, "acted")

    def state(self, rows: AgentRows) -> Any:
        return self.states(rows.state, rows.env_id)

    def final_state(self, rows: AgentRows) -> Any:
        return self.states(rows.final_state, rows.env_id)

    def states(self, cells: Array, env_ids: Array) -> Any:
        """Each env's cell is thawed once, however many agents share it."""
        places: dict[int, int] = {}
        states, index, has_none, lacking = list[Any](), [], False, None
        for cell, env_id in zip(cells.tolist(), env_ids.tolist(), strict=True):
            if id(cell) not in places:
                places[id(cell)] = len(states)
                info = thaw_info(cell, env_id)
                if "state error" in info:
                    raise EnvError(env_id, f"failed in state(): {info['state error']}")
                states.append(info.get("state"))
                has_none |= states[-1] is None and "fault" not in info
                if info.get("state", 0) is None:
                    lacking = env_id
            index.append(places[id(cell)])
        example = next((state for state in states if state is not None), None)
        if example is None:
            if has_none or getattr(self.state_space, "shape", None) is None:
                return None
            example = np.zeros(self.state_space.shape, self.state_space.dtype)
        if lacking is not None:
            raise EnvError(lacking, "gave None from state(), though other rows have a state")
        # A row that a fault has cut has no final state.
        zeros = trees.map_leaves(np.zeros_like, example)
        states = [zeros if state is None else state for state in states] or [zeros]

        nesting = _nesting(zeros)
        if any(_nesting(state) != nesting for state in states):
            raise UsageError("the envs' states differ in their keys: read them apart")

        def column(*values: Any) -> Any:
            try:
                stacked = np.stack(values)
            except ValueError:
                raise UsageError("the envs' states differ in shape: read them apart") from None
            return self.arrays.adopt(stacked.take(np.array(index, np.int64), 0), "state")

        return trees.map_leaves(column, *states)


def _nesting(state: Any) -> Any:
    return trees.map_leaves(lambda _: None, state)


class AgentStep(Step):
    """The `Step` of one group of agents: a row for each decision whose outcome is now known.

    Rows are in the order of env, and then agent. In a turn-based game, a decision's row comes at
    the agent's next turn or at its end, with all the reward since. `terminated`, `truncated`,
    `episode_return` and `episode_length` are the agent's own. `obs` is what the agent acts on
    next, or `final_obs` if it does not act now.

    Attributes:
        agent_id: int64. The agent's place in its group.
        agent: A tuple with each agent's name in its env.
        acted: bool. The row is a real transition. It is false after a reset or a fault, and for an
            agent that got a reward but ended before its first turn, as when its rival folds.
        env_done: bool. The last agent of this row's env ended in this step.
        state: The env's `state()` that goes with `obs`, or `None` if the env has none. If that
            call failed, reading this raises an `EnvError`.
        final_state: The env's `state()` that goes with `final_obs`.
        running: An `AgentStep` with a row for each agent that must act now. One that has not acted
            yet has `first` set, and may have no row in this step.

    Example:
        >>> with envloom.make_multi("mpe2.simple_spread_v4", 2, seed=0, backend="serial") as envs:
        ...     step = envs.reset()["agent"]
        >>> step.env_id, step.agent_id
        (array([0, 0, 0, 1, 1, 1]), array([0, 1, 2, 0, 1, 2]))
        >>> step.obs.shape, step.state.shape
        ((6, 18), (6, 54))
    """

    _rows: AgentRows
    _reader: AgentReader

    agent_id: Field[Any] = Field()
    agent: Field[Any] = Field()
    acted: Field[Any] = Field()
    env_done: Field[Any] = Field()
    state: Field[Any] = Field()
    final_state: Field[Any] = Field()
    running: Field[AgentStep] = Field()

    @property
    def group(self) -> str:
        """The name of the group."""
        return self._reader.group

    def dense(self, field: str, fill: Any = 0) -> tuple[Any, Any]:
        """Lays a field out as `[num_envs, agents, ...]`, as a central critic needs it.

        Args:
            field: The field's name, such as `"obs"`.
            fill: The value for an agent that has no row in this step. Objects get `None`.

        Returns:
            The field, and a `[num_envs, agents]` mask of the agents that have a row.

        Example:
            >>> with envloom.make_multi("pettingzoo.classic.tictactoe_v3", 2) as envs:
            ...     step = envs.reset()["player"]
            >>> step.dense("first")[1]
            array([[ True, False],
                   [ True, False]])
        """
        if field not in self._fields:
            raise UsageError(f"there is no field {field!r}: the fields are {list(self._fields)}")
        if (value := getattr(self, field)) is None:
            raise UsageError(f"these agents have no {field}")
        rows, reader, (num_envs, agents) = self._rows, self._reader, self._reader.shape
        shape = num_envs, agents or int(rows.agent_id.max(initial=-1)) + 1
        cells = rows.env_id * shape[1] + rows.agent_id
        mask = np.zeros(shape, bool)
        mask.reshape(-1)[cells] = True
        if np.count_nonzero(mask) < len(cells):
            raise UsageError("an agent has several rows in this step, so they have no one place")
        laid_out = reader.outside_modes(trees.lay_out, value, shape, cells, fill)
        return laid_out, reader.arrays.adopt(mask, "mask")

    def as_dict(self) -> dict[str, Any]:
        """Returns the fields of `Step.as_dict`, and those that this class adds, by name."""
        added = ("agent_id", "agent", "acted", "env_done", "action_mask", "state", "final_state")
        return super().as_dict() | {name: getattr(self, name) for name in added}

    def to(self, device: Any) -> Self:
        """Returns a copy with every array on another device.

        Args:
            device: A device of the step's array library, or its name, such as `"cpu"`.
        """
        moved = super().to(device)
        if self._rows.acting is not None and self._reader.transform is not None:
            vars(moved)["running"] = self.running.to(device)  # the transform may need its device
        return moved

    def _running(self) -> Step:
        rows, acting = self._rows, self._rows.acting
        if acting is None or not self._replaced:
            return super()._running()
        keys = place_keys(rows.env_id, rows.agent_id)
        order = keys.argsort(kind="stable")
        kept = np.append(order, -1)[find(place_keys(acting.env_id, acting.agent_id), keys[order])]
        if (kept < 0).any() and (names := sorted(self._replaced & _OF_THE_AGENT)):
            raise UsageError(
                f"{names} were replaced, but some agents that must act have no row in this step: "
                "replace them on step.running instead"
            )
        running = AgentStep(acting, self._reader)
        given = {name: getattr(self, name) for name in self._replaced}
        values = self._reader.outside_modes(self._carried_over, running, kept, given=given)
        return running.replace(**values)
