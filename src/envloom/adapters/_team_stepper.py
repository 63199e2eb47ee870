"""Steps a batch of envs with several agents as if each agent were an env of its own."""

from __future__ import annotations

from typing import Any

import numpy as np

from envloom._data.layout import Array
from envloom._data.reader import Reader
from envloom._data.rows import DONE, Rows
from envloom._data.spaces import same_space
from envloom._data.step import Step, rows_of
from envloom._multi.agent_step import AgentRows
from envloom._multi.multi_env import MultiEnv, agents_of
from envloom._util.errors import UsageError
from envloom.adapters._stepper import Infos, Options, Seeds, Stepper

_INSTEAD = "use to_torchrl, or the batch itself"


class TeamStepper(Stepper):
    """For a *team*: one group whose agents all act at every step of an episode.

    Ids, seeds and options count agents, in the order of env and then agent. Whether an env's agents
    are a team shows only as it runs, so every result is checked before the library gets it.
    """

    _envs: MultiEnv

    def reset(self, ids: Array | None, seeds: Seeds | None, options: Options | None) -> Infos:
        assert ids is None
        for i, own in enumerate(options or ()):
            if options and not _equal(own, options[i - i % self.agents]):
                raise UsageError(
                    f"the options differ for the agents of env {i // self.agents}, which share its "
                    f"reset: give each run of {self.agents} the same options"
                )
        super().reset(None, seeds and seeds[:: self.agents], options and options[:: self.agents])
        return dict(enumerate(self.observe().info))

    def reset_ended(self, ids: Array) -> Infos:
        super().reset_ended(ids[:: self.agents] // self.agents)
        return dict(zip(ids.tolist(), self.observe()[ids].info, strict=True))

    def _find_reader(self) -> Reader:
        self._agents, groups = agents_of(self._envs), self._envs.groups
        if self._envs.turn_based:
            raise UsageError(
                f"SB3 steps all its envs at once, but these agents take turns: {_INSTEAD}"
            )
        if not self._agents.roster.groups:
            raise UsageError(
                "SB3 needs a fixed number of agents, but the env has no possible_agents: list them "
                "in make_multi's groups="
            )
        first, *others = self._agents.known()
        if others:
            alike = all(all(map(same_space, first.group.spaces, x.group.spaces)) for x in others)
            remedy = "" if alike else "pad their spaces with SuperSuit's wrappers, and "
            raise UsageError(
                f"SB3 trains one policy, but the batch has the groups {list(groups)}: {remedy}make "
                "them one with make_multi's groups=, or use to_torchrl"
            )
        self._name, self._names = first.name, first.group.agents
        self.agents = len(self._names)
        return first.reader

    def _rows(self) -> Rows:
        return self._whole(self._agents.present(self.shown()).rows[self._name])

    def _prepared(self, actions: Any, ids: Array | None) -> Any:
        self._rows()  # a refusal stands until the next reset
        return {self._name: actions}

    def _on_host(self, result: Any) -> Step:
        rows = rows_of(result[self._name])
        assert isinstance(rows, AgentRows)
        self._whole(rows)
        return Step(rows, self._reader)

    def _whole(self, rows: AgentRows) -> AgentRows:
        """Returns the agents that must act. Raises unless every running env has all of them."""
        acting, count = rows.acting, self._envs.num_envs
        assert acting is not None
        if len(acting.env_id) == count * self.agents:
            return acting
        present = np.zeros((count, self.agents), bool)
        present[acting.env_id, acting.agent_id] = True
        present[self.ended()] = True
        if present.all():
            return acting
        env_id, agent = np.argwhere(~present)[0].tolist()
        ended = rows.flagged(DONE) & ~rows.env_done
        name = f"agent {self._names[agent]!r} of env {env_id}"
        if np.any(ended & (rows.env_id == env_id) & (rows.agent_id == agent)):
            what = f"{name} has ended while others play on"
        else:
            what = f"{name} is not there at the start of the episode"
        raise UsageError(f"{what}, but SB3 needs every agent to act at every step: {_INSTEAD}")


def _equal(a: Any, b: Any) -> bool:
    """Options may hold arrays, for which ``==`` gives no bool."""
    try:
        if a is not b:
            np.testing.assert_equal(a or None, b or None)
    except AssertionError:
        return False
    return True
