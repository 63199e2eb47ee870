"""`Env`: a batch of one env, shown with no batch axis and no automatic reset."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Generic, Self

from envloom._batch.batch import core_of
from envloom._batch.snapshots import Snapshot
from envloom._batch.vec_env import VecEnv
from envloom._data import seeds as seeding
from envloom._data.array_types import Library, Obs
from envloom._data.layout import Array
from envloom._data.normalize.normalizer import Normalizer
from envloom._data.step import SingleStep, Step, reader_of, rows_of
from envloom._data.trees import map_leaves
from envloom._state.checkpoint_file import Where
from envloom._util.errors import UsageError


class Env(Generic[Library, Obs]):
    """One env, with no batch axis and no automatic reset. `make` builds one.

    In its `Step`, the flags, the episode's totals and the reward (at full precision) are Python
    scalars, and `info` is the env's own dict. Errors are as for `VecEnv`.

    Attributes:
        observation_space: The observation space, before `obs_dtype` and `transform`.
        action_space: The action space.
        action_size: `n` for a Discrete space, else the number of values in an action. It is
            `None` if actions have no fixed shape.

    Example:
        >>> with envloom.make("CartPole-v1") as env:
        ...     step = env.reset(seed=0)
        ...     while not step.done:
        ...         step = env.step(0)
        >>> step.episode_return, step.terminated
        (11.0, True)
    """

    def __init__(self, batch: VecEnv) -> None:
        """Not for users: call `make`."""
        self._batch = batch
        self.observation_space = batch.single_observation_space
        self.action_space = batch.single_action_space
        self.action_size = batch.action_size

    @property
    def obs_shape(self) -> Any:
        """The shape of an observation, after `transform`."""
        return self._batch.obs_shape

    @property
    def normalizer(self) -> Normalizer | None:
        """The running statistics, or `None` if the env was made without `normalize=`."""
        return self._batch.normalizer

    @property
    def worker_pids(self) -> list[int]:
        """The process id of the worker in a list, or an empty list if there is no worker."""
        return self._batch.worker_pids

    def reset(
        self, seed: int | None = None, options: Mapping[str, Any] | None = None
    ) -> Step[Any, Obs]:
        """Starts an episode, and returns its first `Step`.

        Args:
            seed: The env gets it as given. With `None`, the env goes on with its own generator.
            options: The `options` for the env's `reset`. They hold for all later resets. `None`
                keeps the options that the env has, and `{}` clears them.

        Example:
            >>> with envloom.make("CartPole-v1") as env:
            ...     print(env.reset(options={"low": 0.125, "high": 0.125}).obs)
            [0.125 0.125 0.125 0.125]
        """
        seeds = None if seed is None else [seeding.checked(seed)]
        return _single(self._batch.reset(seeds, [options]))

    def set_options(self, options: Mapping[str, Any] | None) -> None:
        """Changes the reset options for later episodes, and leaves the current one running.

        Args:
            options: As for `reset`.
        """
        self._batch.set_options([options])

    def step(self, action: Any) -> Step[Any, Obs]:
        """Takes one action, and returns the transition.

        Args:
            action: An action of `action_space`, with no batch axis.

        Raises:
            UsageError: The action does not fit the space, or no episode is under way.
            EnvError: The env failed.

        Example:
            >>> with envloom.make("CliffWalking-v1") as env:
            ...     step = env.reset()
            ...     step = env.step(0)
            >>> print(step.prev_obs, step.obs, step.reward)
            36 24 -1.0
        """
        return _single(self._batch.step(core_of(self._batch).checker.of_one(action)))

    def observe(self) -> Step[Any, Obs]:
        """Returns the latest `Step`, without stepping."""
        return _single(self._batch.observe())

    def sample_action(self, *, masked: bool = False) -> Any:
        """Returns a random valid action. A seeded env repeats them.

        Args:
            masked: If true, it is one that the latest `Step.action_mask` allows.

        Example:
            >>> with envloom.make("Pendulum-v1", seed=0) as env:
            ...     step = env.reset()
            ...     print(env.sample_action() in env.action_space)
            True
        """
        if not len(self._batch.observe().running):
            raise UsageError("the episode has finished: call reset() first")
        return map_leaves(lambda leaf: leaf[0], self._batch.sample_actions(masked=masked))

    sample_actions = sample_action  # so that one policy can serve an Env and a VecEnv

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Calls a method of the env or of a wrapper, and returns its result. See `VecEnv.call`.

        Args:
            name: The method's name. It cannot be `reset`, `step` or `close`.
            *args: The method's positional arguments.
            **kwargs: The method's keyword arguments.
        """
        return self._batch.call(name, *args, **kwargs)[0]

    def get_attr(self, name: str) -> Any:
        """Returns a copy of an attribute, from the outermost wrapper or env that has it.

        Args:
            name: The attribute's name.
        """
        return self._batch.get_attr(name)[0]

    def set_attr(self, name: str, value: Any) -> None:
        """Sets an attribute, on the outermost wrapper or env that has it.

        Args:
            name: The name of an attribute that exists.
            value: The env gets a copy of it.

        Example:
            >>> with envloom.make("CartPole-v1") as env:
            ...     env.set_attr("gravity", 1.6)
            ...     print(env.get_attr("gravity"))
            1.6
        """
        self._batch.set_attr(name, value)

    def render(self) -> Array:
        """Returns a picture of the env: a NumPy array of uint8, `[height, width, 3]`."""
        frame: Array = self._batch.render()[0]
        return frame

    def show(self, scale: float | None = None) -> None:
        """Draws the env in the terminal or in a notebook, over the picture of the previous call.

        Args:
            scale: The columns of text for each pixel. By default the picture fits the terminal.
        """
        self._batch.show(0, scale)

    def snapshot(self) -> Snapshot:
        """Captures the env as it is now, for `restore`. See `VecEnv.snapshot`."""
        return self._batch.snapshot()[0]

    def restore(self, snapshot: Snapshot, *, reseed: int | bool | None = None) -> Step[Any, Obs]:
        """Puts the env where a snapshot has it, and returns the `Step` of that moment.

        Args:
            snapshot: From an env like this one, or from a batch of them with `autoreset=False`.
            reseed: A new seed for the env's random generators, or `True` for any new seed.
        """
        seeds = reseed if reseed is None or isinstance(reseed, bool) else [seeding.checked(reseed)]
        return _single(self._batch.restore(snapshot, reseed=seeds))

    def state_dict(self) -> dict[str, Any]:
        """Returns a checkpoint of the env, in mid-episode too. See `VecEnv.state_dict`."""
        return self._batch.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Puts the env back where a checkpoint has it. No `reset` is needed.

        Args:
            state: The `state_dict()` of an env like this one.
        """
        self._batch.load_state_dict(state)

    def save(self, path: Where) -> None:
        """Writes the checkpoint of `state_dict` to a safetensors file.

        Args:
            path: The file. Its folder is created, and an earlier file is replaced atomically.
        """
        self._batch.save(path)

    def load(self, path: Where) -> None:
        """Like `load_state_dict`, from a file. It runs no code from the file.

        Args:
            path: A file that `save` wrote.
        """
        self._batch.load(path)

    def describe(self) -> dict[str, Any]:
        """Returns the settings in effect, as plain values. See `VecEnv.describe`."""
        return self._batch.describe()

    def close(self) -> None:
        """Closes the env, and ends its worker if it has one. A second call does nothing."""
        self._batch.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        settings = core_of(self._batch).description
        return f"Env({settings['env']!r}, backend={settings['backend']!r})"


def _single(step: Step) -> Step:
    return SingleStep(rows_of(step), reader_of(step))
