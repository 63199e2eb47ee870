"""Plays a PettingZoo env, parallel or turn-based, as one Gymnasium env whose steps give packets."""

from __future__ import annotations

import copy
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np

from envloom._data.layout import Space
from envloom._data.rows import FIRST, end_flags
from envloom._data.values import is_nothing, refuse_nan
from envloom._envs.several_agents import has_agents
from envloom._multi import shortcuts
from envloom._multi.entities import entities, lasting
from envloom._multi.groups import Agent, Group, JointActions, Roster, groups_of, spaces_of, stem
from envloom._multi.packets import ACTS, HEADER, ROW, WAITS, Block, JointAction
from envloom._runner.writer import REWARD_LIMIT, checked_flag, checked_reward
from envloom._util.errors import BadValue, summary

_REALS = frozenset({int, float, np.float64})
_NUMBERS = (int, float, np.integer, np.floating)
_PLACE = operator.itemgetter(0, 1)


@dataclass(slots=True)
class LiveAgent:
    """What is kept about an agent from its birth to its end. Checkpoints may hold these.

    Attributes:
        key: Its group's.
        earned: The reward that is in no row yet. Before its first turn, it can only be kept here.
        obs: Its latest observation, as ``Codec.pack`` gives it.
        action: Its latest action in that form, or zeros until it has acted.
    """

    key: str
    id: int
    obs: tuple[bytes, tuple[Any, ...]]
    action: tuple[bytes, tuple[Any, ...]]
    has_acted: bool = False
    earned: float = 0.0
    total: float = 0.0
    length: int = 0


def joint_env(
    groups: Mapping[str, Sequence[Agent]] | None, state: bool, check_nan: bool, env: Any
) -> JointEnv:
    kind = TurnBasedAgents if hasattr(type(env), "agent_iter") else ParallelAgents
    return kind(shortcuts.trimmed(env), groups, state, check_nan)


class JointEnv(gymnasium.Env[Any, Any]):
    """Keeps each agent's totals, checks what the env gives it, and writes the packets.

    Its reward is always 0, and it terminates when the last agent has ended. Its info has the
    agents' infos under ``"agents"``, by the place of their records in the packet, and the result
    of the env's ``state()`` under ``"state"`` or ``"state error"``. Checkpoints hold the names of
    the subclasses, and of the attributes that are not listed in ``instance_attributes``.
    """

    instance_attributes = (
        *("observation_space", "action_space", "metadata", "_groups", "_places", "_made_up"),
        *("_check_nan", "_wants_state", "_state_dtype", "_np_random", "_np_random_seed"),
        *("_built", "_game", "_joins_state", "_observed"),
    )

    def __init__(
        self, env: Any, groups: Mapping[str, Sequence[Agent]] | None, state: bool, check_nan: bool
    ) -> None:
        self.env, self._check_nan, self._wants_state = env, check_nan, state
        self.metadata = getattr(env, "metadata", None) or {}
        declared, state_space = groups_of(env, groups), getattr(env, "state_space", None)
        state_space = state_space if state and isinstance(state_space, gymnasium.Space) else None
        self.observation_space = Roster(declared, isinstance(self, TurnBasedAgents), state_space)
        self.action_space = JointActions()
        dtype = getattr(state_space, "dtype", None)
        self._state_dtype = dtype if dtype is not None and dtype.kind == "f" else None
        self._groups = _Groups((group.key, group) for group in declared)
        self._places = {a: (g, i) for g in declared for i, a in enumerate(g.agents)}
        self._made_up: dict[str, tuple[tuple[Space, Space], Group]] = {}  # the latest of each stem
        self.live: dict[Agent, LiveAgent] = {}
        self.acting: list[Agent] = []  # in the packet's order
        self.births: dict[str, int] = {}
        self.has_state = False
        self.reports: list[tuple[Any, ...]] = []  # for the next packet
        self._game = shortcuts.for_legal_moves(env)
        self._joins_state = state and shortcuts.state_is_observations(env)
        self._observed: Mapping[Agent, Any] = {}  # by the latest step, if the state is made of it
        self._built: list[Any] | None = entities(self.envloom_layers())

    def envloom_layers(self) -> list[Any]:
        """The layers below this one. They end at the env itself, which may hold a simulator."""
        found = [self.env]
        while found[-1] is not getattr(self.env, "unwrapped", None):
            own = getattr(found[-1], "__dict__", {})
            if not has_agents(inner := own.get("aec_env", own.get("env"))):
                break
            found.append(inner)
        return found

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self.live, self.births, self.reports, self._observed = {}, {}, [], {}
        self._begin(self.env.reset(seed=seed, options=options))
        if self._built is not None:
            self.entities, self._built = lasting(self._built, self.envloom_layers()), None
        if not self.live:
            raise BadValue("it has no live agent")
        # Only a step has rows, so an agent that ended before anyone acted is reported by the first.
        ended = [report for report in self.reports if not report[2] & ACTS]
        self.reports = [report for report in self.reports if report[2] & ACTS]
        self.has_state = self._wants_state and _has_state(self.envloom_layers())
        result = self._packet()
        self.reports = ended
        return result

    def step(self, action: JointAction | None) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._play(self._actions(action))
        packet, info = self._packet()
        return packet, 0.0, not self.live, False, info

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()

    def _begin(self, result: Any) -> None:
        """Calls ``_report`` for each agent that must act first. ``result`` is that of ``reset``."""
        raise NotImplementedError

    def _play(self, actions: dict[Agent, Any]) -> None:
        """Steps the env, and calls ``_report`` for each agent that must act next or has ended."""
        raise NotImplementedError

    def _actions(self, joint: JointAction | None) -> dict[Agent, Any]:
        actions, start, first = {}, 0, 0
        for name in self.acting:
            agent = self.live[name]
            codec = self._groups[agent.key].action
            if joint is None:
                agent.action = codec.pack(self._any_action(agent), False)
            else:
                end, last = start + codec.size, first + codec.objects
                agent.action = joint[0][start:end], tuple(joint[1][first:last])
                start, first = end, last
            agent.has_acted = True
            actions[name] = codec.unpack(*agent.action)
        return actions

    def _any_action(self, agent: LiveAgent) -> Any:
        """An action for a trial instance: always the same one, and legal if a mask says which."""
        group = self._groups[agent.key]
        obs, space = group.obs.unpack(*agent.obs), copy.deepcopy(group.action.layout.space)
        if isinstance(obs, dict) and "action_mask" in obs and space.shape == ():
            return np.argmax(obs["action_mask"]) + getattr(space, "start", 0)
        space.seed(0)
        return space.sample()

    def _report(
        self, name: Agent, obs: Any, reward: Any, terminated: Any, truncated: Any, info: Any
    ) -> None:
        """Takes in what the env gives to an agent at its birth, its turn or its end."""
        agent = self.live.get(name) or self._born(name)
        try:
            if obs is None:
                raise BadValue("it got no observation")
            agent.obs = self._groups[agent.key].obs.pack(obs, self._check_nan)
            if type(reward) not in _REALS or not -REWARD_LIMIT <= reward <= REWARD_LIMIT:
                reward = checked_reward(reward, self._check_nan)
            flags = 0
            if terminated is not False or truncated is not False:
                ends = checked_flag(terminated, "terminated"), checked_flag(truncated, "truncated")
                flags = end_flags(*ends, game_over=True, autoreset=False)
            if type(info) is not dict and not isinstance(info, Mapping) and not is_nothing(info):
                raise BadValue(f"info must be a dict, got {type(info).__name__}")
        except BadValue as error:
            raise BadValue(f"agent {name!r}: {error}") from None
        if reward:
            agent.total += float(reward)
            agent.earned += float(reward)
        agent.length += agent.has_acted
        if flags:
            del self.live[name]
            info = info and copy.deepcopy(info)  # the env may step again before the loop copies it
        # An agent that ends before its first turn has a row only to carry a reward.
        has_row = agent.has_acted or (flags and agent.earned)
        flags = (flags or (ACTS if agent.has_acted else ACTS | FIRST)) | (ROW if has_row else 0)
        self._record(name, agent, flags, agent.earned, info)
        if has_row:
            agent.earned = 0.0

    def _record(self, name: Agent, agent: LiveAgent, flags: int, reward: Any, info: Any) -> None:
        header = HEADER.pack(agent.id, flags, reward, agent.total, agent.length)
        self.reports.append(
            (agent.key, agent.id, flags, name, header, agent.action, agent.obs, info)
        )

    def _born(self, name: Agent) -> LiveAgent:
        if self._places:
            if name not in self._places:
                raise BadValue(f"agent {name!r} is not among its possible_agents, or in groups")
            group, place = self._places[name]
        else:
            group = self._made_up_group(name)
            place = self.births[group.key] = self.births.get(group.key, -1) + 1
        zeros = bytes(group.action.size), (None,) * group.action.objects
        agent = self.live[name] = LiveAgent(group.key, place, (b"", ()), zeros)
        return agent

    def _made_up_group(self, name: Agent) -> Group:
        pair, kind = spaces_of(self.env, name), stem(name)
        known, group = self._made_up.get(kind, ((None, None), None))
        if group is None or not all(map(operator.is_, known, pair)):
            group = Group(kind, (), *pair)
            self._made_up[kind] = pair, self._groups.setdefault(group.key, group)
        return group

    def _packet(self) -> tuple[list[Block], dict[str, Any]]:
        reports, self.reports, self.acting = self.reports, [], []
        reports.sort(key=_PLACE)
        blocks: list[Block] = []
        infos, data, objects, last = {}, list[bytes](), [], len(reports) - 1
        for place, (key, _, flags, name, header, action, obs, own) in enumerate(reports):
            data += header, action[0], obs[0]
            if flags & ACTS:
                self.acting.append(name)
            if own:
                infos[place] = own
            if (group := self._groups[key]).has_objects:
                objects.append((None if group.agents else name, *action[1], *obs[1]))
            if place == last or reports[place + 1][0] != key:
                blocks.append((key, len(data) // 3, b"".join(data), objects or None))
                data, objects = [], []
        info: dict[str, Any] = {"agents": infos} if infos else {}
        if self.has_state:
            self._add_state(info)
        return blocks, info

    def _add_state(self, info: dict[str, Any]) -> None:
        """A failure is kept for whoever reads the state, since a plain loop would never see it.

        Multiwalker's ``state()``, for one, raises once a walker has fallen.
        """
        try:
            if len(self._observed) == len(self._places) > 0:
                state = np.concatenate([self._observed[x] for x in self.env.possible_agents])
            else:
                state = self.env.state()
            if self._state_dtype is not None and state is not None:
                state = np.asarray(state, self._state_dtype)
            if self._check_nan and isinstance(state, np.ndarray):
                refuse_nan(state, "its result")
            info["state"] = state
        except NotImplementedError:
            self.has_state = False
        except Exception as error:
            info["state error"] = summary(error)


class ParallelAgents(JointEnv):
    """For an env in which all live agents act at once."""

    envloom_adapter = True  # owns none of the env's attributes; see layers.owner
    just_ended: Sequence[Agent] = ()  # those of `listed_dead` that ended in the latest step

    def _begin(self, result: Any) -> None:
        self.listed_dead: list[Agent] = []
        self.just_ended = ()
        obs, infos = _dicts(result, ("observations", "infos"))
        for name in self.env.agents:
            self._report(name, obs.get(name), 0.0, False, False, infos.get(name))

    def _play(self, actions: dict[Agent, Any]) -> None:
        live = self.live
        # An env may go through the dict in order, so it gets the order of its own list.
        result = self.env.step({a: actions[a] for a in self.env.agents if a in actions})
        obs, rewards, terminations, truncations, infos = _dicts(result, _OF_A_STEP)
        present, self._observed = dict.fromkeys(self.env.agents), obs if self._joins_state else {}
        reported = dict.fromkeys(live)
        for name in present if present.keys() != live.keys() else ():
            # Some envs keep listing an agent that has ended.
            is_dead = terminations.get(name) or truncations.get(name)
            if not (is_dead or (name in self.listed_dead and name not in obs)):
                if name in self.just_ended:  # a plain loop would have given it an action
                    raise BadValue(
                        f"agent {name!r} ended, but stayed in agents and played on: leave it out "
                        "of agents until it is born again, or do not end it"
                    )
                reported[name] = None
        for name in rewards.keys() - reported.keys():
            self._refuse_stray(name, rewards[name])
        for name in reported:
            ends = terminations.get(name, False), truncations.get(name, False)
            self._report(name, obs.get(name), rewards.get(name, 0.0), *ends, infos.get(name))
            if name in live and name not in present:
                raise BadValue(f"agent {name!r} left without being terminated or truncated")
        self.listed_dead = [name for name in present if name not in live]
        self.just_ended = self.listed_dead and [x for x in self.listed_dead if x in reported]

    def _refuse_stray(self, name: Agent, reward: Any) -> None:
        """A reward of 0 for an agent that is not alive loses nothing, and many envs give one."""
        if self._places and name not in self._places:
            raise BadValue(f"it gave a reward to {name!r}, which is none of its agents")
        if checked_reward(reward, self._check_nan):
            raise BadValue(f"it gave a reward of {reward} to agent {name!r}, which is not alive")


class TurnBasedAgents(JointEnv):
    """For an env in which one agent acts at a time. It takes the last turn of each dead one."""

    envloom_adapter = True
    allowed: Any = None

    def _begin(self, result: Any) -> None:
        self._go_to_next_turn(self._game)

    def _play(self, actions: dict[Agent, Any]) -> None:
        [(name, action)], env = actions.items(), self._game
        if env is not self.env and not self.allowed[action]:
            env = self.env  # whose wrapper ends the game, once it has seen the mask itself
            env.observe(name)
        env.step(action)
        self._go_to_next_turn(env)

    def _go_to_next_turn(self, env: Any) -> None:
        live, ended = self.live, set()
        while agents := env.agents:
            name = env.agent_selection
            self._report(name, *(turn := env.last()))
            if name in live:
                self.allowed = turn[0]["action_mask"] if self._game is not self.env else None
                break
            if name in ended:
                raise BadValue(f"agent {name!r} has ended, but step(None) did not remove it")
            ended.add(name)
            env.step(None)
        present, owed = set(agents), getattr(env, "_cumulative_rewards", {})
        for other, agent in live.items():
            if other not in present:
                raise BadValue(f"agent {other!r} left without a last turn that tells of its end")
            if other != name:
                reward = owed.get(other, 0.0)  # which its next turn will check, and count
                reward = reward if isinstance(reward, _NUMBERS) else 0.0
                self._record(other, agent, WAITS, reward, None)


class _Groups(dict[str, Group]):
    """Groups by key. An instance that was restored meets keys that it has not made."""

    def __missing__(self, key: str) -> Group:
        return self.setdefault(key, Group.from_key(key))


def _has_state(layers: Sequence[Any]) -> bool:
    """Whether ``state`` is a method below the wrappers that forward it. It may be any attribute."""
    core = getattr(layers[0], "unwrapped", layers[0])
    homes = (getattr(getattr(x, "state", None), "__module__", None) for x in layers[:-1])
    return callable(getattr(core, "state", None)) or any(
        home and not home.startswith(("pettingzoo.", "supersuit.")) for home in homes
    )


_OF_A_STEP = ("observations", "rewards", "terminations", "truncations", "infos")


def _dicts(result: Any, names: Sequence[str]) -> Sequence[Mapping[Agent, Any]]:
    """Checks that a parallel env has returned these dicts by agent."""
    if not isinstance(result, tuple | list) or len(result) != len(names):
        raise BadValue(f"expected ({', '.join(names)}), got {result!r:.80}")
    for name, value in zip(names, result, strict=True):
        if not (type(value) is dict or isinstance(value, Mapping) or is_nothing(value)):
            raise BadValue(f"{name} must be a dict by agent, got {value!r:.80}")
    return [value or {} for value in result]
