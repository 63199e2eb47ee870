"""`MultiEnv`, the batch of envs with several agents."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from gymnasium.vector.utils import batch_space

from envloom._batch.actions import action_size
from envloom._batch.batch import Batch, EnvIds, Options, guarded
from envloom._batch.core import BatchCore
from envloom._batch.snapshots import Snapshot
from envloom._data.layout import Space
from envloom._data.normalize.normalizer import Normalizer
from envloom._data.seeds import Seed
from envloom._multi.actions import sample
from envloom._multi.agents import Agents, Steps, Transform


class MultiEnv(Batch):
    """A batch of envs with several agents each. `make_multi` builds one.

    Its calls are those of `VecEnv`, but steps, actions and spaces are dicts by group. `env_ids`
    always counts envs, and never agents.

    Attributes:
        num_envs: The number of envs.
        turn_based: One agent of an env acts at a time.
        state_space: The space of the env's `state()`, or `None` if it declares none.

    Example:
        >>> with envloom.make_multi("mpe2.simple_tag_v4", 2, seed=0, backend="serial") as envs:
        ...     steps = envs.reset()
        ...     for _ in range(30):
        ...         steps = envs.step(envs.sample_actions())
        >>> envs.obs_shape, envs.action_size
        ({'adversary': (16,), 'agent': (14,)}, {'adversary': 5, 'agent': 5})
    """

    def __init__(self, core: BatchCore, transforms: Mapping[str, Transform] | None = None) -> None:
        """Not for users: call `make_multi`."""
        super().__init__(core)
        self._agents = agents = Agents(core, transforms or {})
        self.turn_based = agents.roster.turn_based
        self.state_space = copy.deepcopy(agents.roster.state_space)

    @property
    def groups(self) -> dict[str, list[Any]]:
        """The agents of each group, in the order of their ids.

        If the env makes up its agents as it goes, the lists are empty, and a group is here once
        one of its agents has appeared.
        """
        return {x.name: list(x.group.agents) for x in self._agents.known()}

    @property
    def single_observation_space(self) -> dict[str, Space]:
        """One agent's observation space in each group, as the env declares it."""
        return {x.name: copy.deepcopy(x.group.spaces[0]) for x in self._agents.known()}

    @property
    def single_action_space(self) -> dict[str, Space]:
        """One agent's action space in each group."""
        return {x.name: copy.deepcopy(x.group.spaces[1]) for x in self._agents.known()}

    @property
    def observation_space(self) -> dict[str, Space]:
        """The space of each group's observations, if all its agents in all envs have a row."""
        return self._batched(self.single_observation_space)

    @property
    def action_space(self) -> dict[str, Space]:
        """The space of each group's actions, if all its agents in all envs must act."""
        return self._batched(self.single_action_space)

    @property
    def obs_shape(self) -> dict[str, Any]:
        """The shape of one agent's observation in each group, after `transform`."""
        return {x.name: x.reader.obs_shape() for x in self._agents.known()}

    @property
    def action_size(self) -> dict[str, int | None]:
        """The outputs that each group's policy needs, as in `VecEnv`."""
        return {x.name: action_size(x.reader.action_layout) for x in self._agents.known()}

    @property
    def normalizer(self) -> dict[str, Normalizer] | None:
        """The running statistics of each group that is normalised, or `None` if none is."""
        scaler = self._core.records.scaler
        return None if scaler is None else dict(scaler.normalizer)

    def reset(self, seed: Seed = None, options: Options = None, env_ids: EnvIds = None) -> Steps:
        """Starts a new episode in every env, or in some.

        Args:
            seed: As for `VecEnv.reset`.
            options: As for `VecEnv.reset`.
            env_ids: The envs to reset. By default, all.

        Returns:
            For each group, a row for each agent that must act first.
        """
        return self._core.move(lambda: self._agents.steps(self._reset(seed, options, env_ids)))

    def step(self, actions: Mapping[str, Any], env_ids: EnvIds = None) -> Steps:
        """Gives each running agent an action, and waits for the results.

        Args:
            actions: For each group, an action for each row of its `running`, in any form that
                `VecEnv.step` takes. A group with no such row may be left out.
            env_ids: The envs to step, in the order of `actions`. An id may be repeated, as in
                `running.env_id`. By default, all running envs in the order of their ids.

        Returns:
            For each group, a row for each decision whose outcome is now known.

        Raises:
            UsageError: A group is unknown or missing, or its actions do not fit. No env has moved.
            EnvError: An env failed, or broke PettingZoo's rules.

        Example:
            >>> with envloom.make_multi("pettingzoo.classic.tictactoe_v3", 1) as envs:
            ...     steps = envs.reset()
            ...     for square in [0, 3, 1, 4, 2]:
            ...         steps = envs.step({"player": [square]})
            >>> steps["player"].agent, steps["player"].reward
            (('player_1', 'player_2'), array([ 1., -1.], dtype=float32))
        """
        agents, step = self._agents, self._session.step
        return self._core.move(lambda: agents.steps(step(*agents.checked_step(actions, env_ids))))

    @guarded
    def send(self, actions: Mapping[str, Any], env_ids: EnvIds = None) -> None:
        """Starts a step and returns, as `VecEnv.send` does.

        Args:
            actions: As for `step`.
            env_ids: As for `step`. By default, all that are running and not in flight.
        """
        self._session.send(*self._agents.checked_step(actions, env_ids))

    def recv(self, min_envs: int | None = None) -> Steps:
        """Waits for steps that `send` has started, and returns those of the envs that are ready.

        Args:
            min_envs: Return as soon as this many envs are ready. By default, wait for all.

        Example:
            >>> with envloom.make_multi("mpe2.simple_spread_v4", 4, backend="serial") as envs:
            ...     steps = envs.reset()
            ...     for _ in range(10):  # act for whichever envs are ready
            ...         envs.send(envs.sample_actions())
            ...         steps = envs.recv(min_envs=2)
            >>> len(steps["agent"]) >= 6
            True
        """
        return self._core.move(lambda: self._agents.steps(self._recv(min_envs)))

    def restore(
        self,
        snapshots: Snapshot | Sequence[Snapshot],
        env_ids: EnvIds = None,
        *,
        reseed: Seed | bool = None,
    ) -> Steps:
        """Puts envs where snapshots have them, and returns their rows.

        Args:
            snapshots: As for `VecEnv.restore`.
            env_ids: The envs to change. By default, all.
            reseed: As for `VecEnv.restore`.
        """
        core, steps = self._core, self._agents.steps
        return core.move(lambda: steps(core.snapshots.restore(snapshots, env_ids, reseed)))

    def observe(self) -> Steps:
        """Returns the rows that each env's latest call gave, without stepping."""
        self._core.supervisor.require_open()
        return self._agents.steps(self._status.latest())

    @guarded
    def sample_actions(self, *, masked: bool = True) -> dict[str, Any]:
        """Returns a random action for each running agent, by group. A seeded batch repeats them.

        Args:
            masked: If true, each is one that the agent's `action_mask` allows, if that allows
                any.
        """
        self._core.supervisor.require_open()
        ids, generator = self._status.to_sample(), self._core.sampler.generator()
        groups = self._agents.acting(ids) if len(ids) else []
        return {x.known.name: sample(x, generator, masked) for x in groups if len(x.position)}

    def describe(self) -> dict[str, Any]:
        """Returns the settings in effect, as `VecEnv.describe` does, with the groups' sizes."""
        sizes = {name: len(agents) or None for name, agents in self.groups.items()}
        return super().describe() | {"groups": sizes, "turn_based": self.turn_based}

    def _batched(self, singles: dict[str, Space]) -> dict[str, Space]:
        sizes = {name: self.num_envs * len(agents) for name, agents in self.groups.items()}
        return {name: batch_space(singles[name], size) for name, size in sizes.items() if size}


def agents_of(envs: MultiEnv) -> Agents:
    """For what is built on a batch, as ``core_of`` is."""
    return envs._agents  # noqa: SLF001
