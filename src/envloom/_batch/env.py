"""``Env``: one env, with no batch axis and no automatic reset."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Self

from envloom._batch.vec_env import VecEnv, core_of
from envloom._data import seeds as seeding
from envloom._data.layout import Array
from envloom._data.step import SingleStep, Step, reader_of, rows_of
from envloom._data.trees import map_leaves
from envloom._state.checkpoint_file import Where
from envloom._util.errors import UsageError


class Env:
    """One env, made by ``make``. Its methods mean what those of ``VecEnv`` mean.

    Its ``Step`` holds Python scalars for the reward (at full precision), the flags and the
    totals, and the env's own dict for ``info``.
    """

    def __init__(self, batch: VecEnv) -> None:
        """Not for users: call ``make``."""
        self._batch = batch
        self.observation_space = batch.single_observation_space
        self.action_space = batch.single_action_space
        self.action_size = batch.action_size

    @property
    def obs_shape(self) -> Any:
        """The shape of an observation after ``transform``."""
        return self._batch.obs_shape

    @property
    def worker_pids(self) -> list[int]:
        return self._batch.worker_pids

    def reset(self, seed: int | None = None, options: Mapping[str, Any] | None = None) -> Step:
        """Starts an episode. The env gets ``seed`` as given; ``options`` hold for later resets."""
        seeds = None if seed is None else [seeding.checked(seed)]
        return _single(self._batch.reset(seeds, [options]))

    def set_options(self, options: Mapping[str, Any] | None) -> None:
        self._batch.set_options([options])

    def step(self, action: Any) -> Step:
        """Takes one action. After the end of an episode, that is a ``UsageError`` until a reset."""
        return _single(self._batch.step(core_of(self._batch).checker.of_one(action)))

    def observe(self) -> Step:
        """The latest ``Step``, without stepping."""
        return _single(self._batch.observe())

    def sample_action(self) -> Any:
        """A random valid action. These repeat with the env's seed."""
        if not len(self._batch.observe().running):
            raise UsageError("the episode has finished: call reset() first")
        return map_leaves(lambda leaf: leaf[0], self._batch.sample_actions())

    sample_actions = sample_action  # the name that VecEnv has

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        return self._batch.call(name, *args, **kwargs)[0]

    def get_attr(self, name: str) -> Any:
        return self._batch.get_attr(name)[0]

    def set_attr(self, name: str, value: Any) -> None:
        self._batch.set_attr(name, value)

    def render(self) -> Array:
        """A picture of the env as it is now: a NumPy array, uint8 ``[H, W, 3]``."""
        frame: Array = self._batch.render()[0]
        return frame

    def show(self, scale: float | None = None) -> None:
        self._batch.show(0, scale)

    def state_dict(self) -> dict[str, Any]:
        return self._batch.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._batch.load_state_dict(state)

    def save(self, path: Where) -> None:
        self._batch.save(path)

    def load(self, path: Where) -> None:
        self._batch.load(path)

    def describe(self) -> dict[str, Any]:
        return self._batch.describe()

    def close(self) -> None:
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
