"""`VecEnv`, the batch that users hold. It checks each call, and wraps its rows in a `Step`."""

from __future__ import annotations

import copy
import functools
from collections.abc import Sequence
from typing import Any, Generic

from gymnasium.vector.utils import batch_space

from envloom._batch.actions import action_size
from envloom._batch.batch import Batch, EnvIds, Options, guarded
from envloom._batch.core import BatchCore
from envloom._batch.snapshots import Snapshot
from envloom._data.array_types import Library, Obs
from envloom._data.layout import Space
from envloom._data.normalize.normalizer import Normalizer
from envloom._data.seeds import Seed
from envloom._data.step import Step
from envloom._util.arguments import flag


class VecEnv(Batch, Generic[Library, Obs]):
    """A batch of envs that step together. `make_vec` builds one.

    The envs have the ids 0 to `num_envs - 1`. Wherever a method takes `env_ids`, that is a list,
    a range or an array of ids. A batch takes one call at a time.

    A wrong call raises `UsageError` before any env moves, and the batch stays usable. An env that
    fails raises `EnvError`, unless the batch has `on_fault="restart"`. After an `EnvError`, or a
    `KeyboardInterrupt` inside a call, every env needs a `reset`, or the batch a `load`. After the
    interrupt, the batch can still be saved.

    Attributes:
        num_envs: The number of envs.
        single_observation_space: One env's observation space, before `normalize`, `obs_dtype` and
            `transform`.
        single_action_space: One env's action space.
        action_size: The outputs that a policy network needs: `n` for a Discrete space, else the
            number of values in one action. It is `None` if actions have no fixed shape.

    Example:
        >>> with envloom.make_vec("CartPole-v1", 4, seed=0, backend="serial") as envs:
        ...     step = envs.reset()
        ...     for _ in range(100):
        ...         step = envs.step(envs.sample_actions())
        >>> envs.num_envs, envs.obs_shape, envs.action_size
        (4, (4,), 2)
    """

    def __init__(self, core: BatchCore) -> None:
        """Not for users: call `make_vec`."""
        super().__init__(core)
        self._reader, self._checker = core.reader, core.checker
        self.single_observation_space = copy.deepcopy(core.reader.raw.obs_layout.space)
        self.single_action_space = copy.deepcopy(core.reader.action_layout.space)
        self.action_size = action_size(core.reader.action_layout)

    @functools.cached_property
    def observation_space(self) -> Space:
        """The space of a whole batch of observations, as in Gymnasium."""
        return batch_space(self.single_observation_space, self.num_envs)

    @functools.cached_property
    def action_space(self) -> Space:
        """The space of a whole batch of actions, as in Gymnasium."""
        return batch_space(self.single_action_space, self.num_envs)

    @functools.cached_property
    def obs_shape(self) -> Any:
        """The shape of one env's observation, after `transform`.

        For a Dict or Tuple space it is a dict or tuple of shapes. A part with no fixed shape,
        such as text, has `None`.
        """
        return self._reader.obs_shape()

    @property
    def normalizer(self) -> Normalizer | None:
        """The running statistics, or `None` if the batch was made without `normalize=`."""
        scaler = self._core.records.scaler
        return None if scaler is None else scaler.normalizer

    def reset(
        self, seed: Seed = None, options: Options = None, env_ids: EnvIds = None
    ) -> Step[Library, Obs]:
        """Starts a new episode in every env, or in some.

        Args:
            seed: An int, from which each env's seed is derived, or a list with a seed for each env
                that is reset. With `None`, each env goes on with its own random generator.
            options: The `options` for the env's `reset`: one dict, or a list with one for each env
                that is reset. They hold for all later resets, automatic ones too. `None` keeps
                the options that an env has, and `{}` clears them.
            env_ids: The envs to reset. By default, all.

        Returns:
            A row for each env that was reset.

        Example:
            >>> with envloom.make_vec("CartPole-v1", 4, backend="serial") as envs:
            ...     print(envs.reset(seed=0).obs.shape)
            ...     print(envs.reset(env_ids=[1, 3]).env_id)
            (4, 4)
            [1 3]
        """
        return Step(self._core.move(self._reset, seed, options, env_ids), self._reader)

    def step(self, actions: Any, env_ids: EnvIds = None) -> Step[Library, Obs]:
        """Gives each running env an action, and waits for the results.

        Args:
            actions: One action for each env that steps: a list, or an array of NumPy, torch or
                JAX. For a Dict or Tuple space, a dict or tuple of those, or a list of single
                actions.
            env_ids: The envs to step, in the order of `actions`. By default, all running envs in
                the order of their ids.

        Returns:
            A row for each env that stepped, in the order of `actions`.

        Raises:
            UsageError: An action does not fit the space, or an env cannot step. No env has moved.
            EnvError: An env failed.

        Example:
            >>> with envloom.make_vec("CartPole-v1", 3, seed=0, backend="serial") as envs:
            ...     step = envs.reset()
            ...     print(envs.step([0, 1, 0]).episode_length)
            ...     print(envs.step([1], env_ids=[2]).episode_length)
            [1 1 1]
            [2]
        """
        moves = self._status.moves
        # This repeats BatchCore.move, because calling it would cost 3% of a compiled step.
        try:
            return self._guard.run(self._step, actions, env_ids)
        except BaseException:
            self._core.supervisor.pause_if_moved(moves)
            raise

    def _step(self, actions: Any, env_ids: EnvIds) -> Step[Library, Obs]:
        # The short way, for the most common call: a well-formed array of actions for every env.
        columns = self._checker.usual(actions) if env_ids is None else None
        if columns is not None and self._status.all_running:
            return Step(self._session.step(None, columns), self._reader)
        ids, columns = self._core.checked_step(actions, env_ids)
        return Step(self._session.step(ids, columns), self._reader)

    @guarded
    def send(self, actions: Any, env_ids: EnvIds = None) -> None:
        """Starts a step and returns, so that you can compute while the workers step.

        The envs are then in flight: they take no other call until `recv` has returned their rows.

        Args:
            actions: As for `step`.
            env_ids: As for `step`.

        Example:
            >>> with envloom.make_vec("CartPole-v1", 2, seed=0, backend="serial") as envs:
            ...     step = envs.reset()
            ...     envs.send([0, 1])
            ...     print(envs.recv().reward)
            [1. 1.]
        """
        self._session.send(*self._core.checked_step(actions, env_ids))

    def recv(self, min_envs: int | None = None) -> Step[Library, Obs]:
        """Waits for steps that `send` has started.

        Args:
            min_envs: Return as soon as this many envs are ready. By default, wait for all that
                are in flight.

        Returns:
            A row for each env that is ready, in the order of their ids. There may be more than
            `min_envs`, since the envs that one `send` gave to one worker become ready together.

        Example:
            >>> with envloom.make_vec("CartPole-v1", 4, seed=0, backend="serial") as envs:
            ...     step = envs.reset()
            ...     for _ in range(10):  # act for whichever envs are ready
            ...         envs.send(step.obs[:, 2] > 0, step.env_id)
            ...         step = envs.recv(min_envs=2)
            >>> len(step) >= 2
            True
        """
        return Step(self._core.move(self._recv, min_envs), self._reader)

    def restore(
        self,
        snapshots: Snapshot | Sequence[Snapshot],
        env_ids: EnvIds = None,
        *,
        reseed: Seed | bool = None,
    ) -> Step[Library, Obs]:
        """Puts envs where snapshots have them. They need no `reset`, before or after.

        Args:
            snapshots: A list with one for each env, or a single one for all. They come from
                `snapshot` on a batch of the same envs, of any size and on any back end.
            env_ids: The envs to change, in the order of `snapshots`. By default, all.
            reseed: Seeds the envs' random generators anew, so that copies of one snapshot have
                futures of their own. An int or a list, as the `seed` of `reset`, or `True` for
                seeds from the operating system.

        Returns:
            A row for each env: the one that `observe` gave when its snapshot was taken.

        Raises:
            CheckpointError: A snapshot is of another kind of env. Nothing has changed.

        Example:
            >>> with envloom.make_vec("CartPole-v1", 3, seed=0, backend="compiled") as envs:
            ...     step = envs.reset()
            ...     step = envs.step([1], env_ids=[0])
            ...     [snapshot] = envs.snapshot([0])
            ...     print(envs.restore(snapshot).episode_length)
            [1 1 1]
        """
        core = self._core
        return Step(core.move(core.snapshots.restore, snapshots, env_ids, reseed), self._reader)

    def observe(self) -> Step[Library, Obs]:
        """Returns the latest row of every env, without stepping.

        Example:
            >>> with envloom.make_vec("CartPole-v1", 2, seed=0, backend="serial") as envs:
            ...     step = envs.reset()
            ...     step = envs.step([0], env_ids=[1])
            ...     print(envs.observe().episode_length)
            [0 1]
        """
        self._core.supervisor.require_open()
        return Step(self._status.latest(), self._reader)

    @guarded
    def sample_actions(self, *, masked: bool = False) -> Any:
        """Returns a random valid action for each running env. A seeded batch repeats them.

        Args:
            masked: If true, each is one that the env's latest `Step.action_mask` allows, if it has
                a mask.

        Example:
            >>> with envloom.make_vec("Pendulum-v1", 3, seed=0, backend="serial") as envs:
            ...     step = envs.reset()
            ...     print(envs.sample_actions().shape)
            (3, 1)
        """
        self._core.supervisor.require_open()
        ids = self._status.to_sample()
        mask = self._core.action_mask(ids) if flag(masked, "masked") and len(ids) else None
        return self._core.sampler.sample(ids, mask)
