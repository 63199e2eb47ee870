"""Sorts the agents of an env into groups: those with equal spaces, which one policy can serve."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from envloom._data.layout import Layout, Space
from envloom._data.space_json import decode_space, encode_space
from envloom._data.spaces import same_space
from envloom._envs.old_gym import convert_space
from envloom._envs.recipe import Unsuitable
from envloom._multi.packets import Codec, record_dtype
from envloom._util.errors import UsageError

Agent: TypeAlias = Any  # an agent's name in its env: usually a str, but any hashable value will do


class Group:
    """Some agents with equal spaces.

    Attributes:
        name: As the user sees it.
        agents: Their names, in the order of their ids. It is empty if the env makes up its agents
            as it goes. Their ids then count the births in each episode.
        key: What stands for the group in a packet. For made-up agents it describes the spaces too,
            since the caller has no other way to learn them.
        record: The dtype of an agent's record in a packet.
    """

    def __init__(self, name: str, agents: Iterable[Agent], obs: Space, action: Space) -> None:
        self.name, self.agents = name, tuple(agents)
        self.obs, self.action = Codec(Layout(obs, "obs")), Codec(Layout(action, "action"))
        self.record = record_dtype(self.action, self.obs)
        self.has_objects = bool(self.obs.objects or self.action.objects or not self.agents)
        self.key = name if self.agents else json.dumps([name, *map(encode_space, (obs, action))])

    @staticmethod
    def from_key(key: str) -> Group:
        """A group of made-up agents."""
        name, obs, action = json.loads(key)
        return Group(name, (), decode_space(obs), decode_space(action))

    @property
    def spaces(self) -> tuple[Space, Space]:
        return self.obs.layout.space, self.action.layout.space

    def has_spaces(self, pair: Sequence[Space]) -> bool:
        return all(map(same_space, self.spaces, pair))

    def __repr__(self) -> str:
        return f"{self.name!r} of {len(self.agents)} with {self.spaces}"


class Roster(spaces.Space[Any]):
    """The observation space of a joint env. It tells the caller how to read packets.

    Attributes:
        groups: It is empty if the env makes up its agents as it goes.
        spaces: Each group's two spaces, by which a checkpoint recognises its batch.
    """

    def __init__(self, groups: Sequence[Group], turn_based: bool, state: Space | None) -> None:
        super().__init__()
        self.groups, self.turn_based, self.state_space = list(groups), turn_based, state
        self.spaces = {
            f"{group.name} {list(map(str, group.agents))}": spaces.Tuple(group.spaces)
            for group in groups
        }

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Roster)
            and (self.turn_based, list(self.spaces)) == (other.turn_based, list(other.spaces))
            and all(map(same_space, self.spaces.values(), other.spaces.values()))
        )

    def __repr__(self) -> str:
        return f"of {'turn-based' if self.turn_based else 'parallel'} groups {self.groups}"


class JointActions(spaces.Space[Any]):
    """The action space of a joint env."""

    def sample(self, mask: Any = None, probability: Any = None) -> None:
        """``None`` leaves the choice to the joint env, which alone knows who must act."""


@batch_space.register(JointActions)
def _batch_joint_actions(space: JointActions, n: int = 1) -> JointActions:
    """A batch's sampler needs no more of this space than its one generator."""
    return space


def checked_groups(given: Any) -> dict[str, tuple[Agent, ...]] | None:
    """The user's ``groups``, as far as they can be checked without an env."""
    if given is None:
        return None
    if not isinstance(given, Mapping) or not given:
        raise UsageError(f"groups must be a dict from names to lists of agents, got {given!r:.80}")
    groups, seen = {}, set()
    for name, agents in given.items():
        if not isinstance(name, str):
            raise UsageError(f"a group's name must be a str, got {name!r:.80}")
        listed = isinstance(agents, Iterable) and not isinstance(agents, set | frozenset | Mapping)
        groups[name] = (agents,) if isinstance(agents, str) else tuple(agents) if listed else ()
        if not groups[name]:
            raise UsageError(f"the group {name!r} needs a list of agents, got {agents!r:.80}")
        for agent in groups[name]:
            if agent in seen:
                raise UsageError(f"the agent {agent!r} appears more than once in groups")
            seen.add(agent)
    return groups


def groups_of(env: Any, given: Mapping[str, Sequence[Agent]] | None) -> list[Group]:
    """The groups of the agents that an env declares, or that the user has listed."""
    possible = getattr(env, "possible_agents", None)
    declared = [] if possible is None else list(possible)
    if given is None:
        return _default_groups(env, declared)
    listed = [agent for agents in given.values() for agent in agents]
    if declared and (unknown := {*listed} - {*declared}):
        names = sorted(map(repr, unknown))
        raise Unsuitable(f"groups has {', '.join(names)}, but the env's agents are {declared}")
    if missing := {*declared} - {*listed}:
        raise Unsuitable(f"groups leaves out {', '.join(sorted(map(repr, missing)))}")
    groups = [Group(name, agents, *spaces_of(env, agents[0])) for name, agents in given.items()]
    for group in groups:
        for agent in group.agents[1:]:
            if not group.has_spaces(pair := spaces_of(env, agent)):
                raise Unsuitable(
                    f"the agents of the group {group.name!r} need equal spaces, but "
                    f"{group.agents[0]!r} has {group.spaces} and {agent!r} has {pair}"
                )
    return groups


def spaces_of(env: Any, agent: Agent) -> tuple[Space, Space]:
    return convert_space(env.observation_space(agent)), convert_space(env.action_space(agent))


def stem(agent: Agent) -> str:
    """An agent's name without its number: ``"red"`` for ``"red_3"`` and for ``("red", 3)``."""
    text = "_".join(map(str, agent)) if isinstance(agent, tuple) else str(agent)
    return re.sub(r"(^|_)\d+$", "", text) or "agent"


def _default_groups(env: Any, agents: Sequence[Agent]) -> list[Group]:
    """A group for each stem. Where spaces split one, each part is named after its first agent."""
    parts: dict[str, list[tuple[tuple[Space, Space], list[Agent]]]] = {}
    for agent in agents:
        pair, kin = spaces_of(env, agent), parts.setdefault(stem(agent), [])
        members = next((m for own, m in kin if all(map(same_space, own, pair))), None)
        if members is None:
            kin.append((pair, members := []))
        members.append(agent)
    groups = [
        Group(name if len(kin) == 1 else str(members[0]), members, *pair)
        for name, kin in parts.items()
        for pair, members in kin
    ]
    if len({group.name for group in groups}) < len(groups):
        raise Unsuitable(f"the names of the agents {agents} give no distinct groups: pass groups=")
    return groups
