"""A batch as a ``gymnasium.vector.VectorEnv``."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from envloom._batch.vec_env import VecEnv
from envloom._data import seeds as seeding
from envloom._data.layout import Array, Space
from envloom._util.errors import UsageError
from envloom.adapters._bridge import Bridge
from envloom.adapters._infos import merge

_Result = tuple[Any, Array, Array, Array, dict[str, Any]]


class GymnasiumAdapter(VectorEnv[Any, Any, Any]):
    """Made by ``to_gymnasium``. Its methods are those of ``SyncVectorEnv``.

    Attributes:
        batch: The envloom batch.
    """

    def __init__(self, envs: VecEnv, mode: AutoresetMode | str, space: Space | None) -> None:
        try:
            self.autoreset_mode = AutoresetMode(mode)
        except ValueError:
            raise UsageError(
                f"autoreset_mode must be an AutoresetMode or one of "
                f"{[known.value for known in AutoresetMode]}, got {mode!r:.80}"
            ) from None
        self._bridge = bridge = Bridge(envs, space)
        self.batch, self.num_envs = envs, envs.num_envs
        self.single_observation_space = bridge.observations.space
        self.single_action_space = envs.single_action_space
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self.metadata = {**bridge.first_attr("metadata", {}), "autoreset_mode": self.autoreset_mode}
        self.render_mode = bridge.first_attr("render_mode", None)
        if self.autoreset_mode is not AutoresetMode.SAME_STEP:
            bridge.delay_resets()

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[np.random.Generator, ...]:  # type: ignore[override]
        """A copy of each env's generator."""
        return self.get_attr("np_random")

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.get_attr("np_random_seed")

    def reset(
        self,
        *,
        seed: int | Sequence[int | None] | None = None,
        options: dict[str, Any] | None = None,
    ) -> tuple[Any, dict[str, Any]]:
        """Env ``i`` gets ``seed + i``. ``options["reset_mask"]`` picks the envs to reset."""
        bridge, count = self._bridge, self.num_envs
        if isinstance(seed, int | np.integer):
            seed = range(seeding.checked(seed), int(seed) + count)
        seeds = seeding.expand(seed, range(count))
        if options is not None and not isinstance(options, Mapping):
            raise UsageError(f"options must be a dict or None, got {options!r:.80}")
        # A copy, as wrappers look for the mask in their dict after this call.
        own, ids = dict(options or {}), None
        if "reset_mask" in own:
            ids = _masked(own.pop("reset_mask"), count)
            if len(ids) < count:
                bridge.latest()  # raises unless the others have an observation to show
        listed = (bridge.every if ids is None else ids).tolist()
        infos = bridge.reset(ids, [seeds[i] for i in listed], [own] * len(listed))
        return bridge.obs(), merge(zip(listed, infos, strict=True), count)

    def step(self, actions: Any) -> _Result:
        bridge = self._bridge
        if bridge.late and np.count_nonzero(ended := bridge.ended()):
            return self._step_or_reset(actions, ended)
        step = bridge.step(actions)
        infos = bridge.infos(step)
        if not bridge.late:
            for i, obs, info in zip(*bridge.restart(step), strict=True):
                infos[i] = {"final_obs": obs, "final_info": infos.get(i, {}), **info}
        merged = merge(sorted(infos.items()), self.num_envs)
        return bridge.obs(), bridge.rewards(step), step.terminated, step.truncated, merged

    def render(self) -> tuple[Any, ...]:
        """Each env's ``render()``; a picture if the envs were built with no ``render_mode``."""
        self._bridge.warn_if_ahead("render")
        return tuple(self._bridge.frames(self.render_mode))

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Each env's result if ``name`` is a method, and else its value."""
        self._bridge.warn_if_ahead(f"call of {name!r}")
        return self._call(name, args, kwargs)

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """As ``call`` with no arguments, so a method is called."""
        self._bridge.warn_if_ahead(f"get_attr of {name!r}")
        with contextlib.suppress(TypeError):  # a method may be bound to what cannot be pickled
            values = self.batch.get_attr(name)  # first, as a call would go into the journal
            if not any(map(callable, values)):
                return tuple(values)
        return self._call(name, (), {})

    def set_attr(self, name: str, values: Any) -> None:
        """A list or tuple has a value for each env. Anything else is the value for all."""
        bridge = self._bridge
        bridge.warn_if_ahead(f"set_attr of {name!r}")
        if not isinstance(values, list | tuple):
            bridge.set_attr(name, values, range(self.num_envs))
        elif len(values) != self.num_envs:
            raise UsageError(
                f"a list or tuple must have a value for each of the {self.num_envs} envs, got "
                f"{len(values)} values"
            )
        else:
            for i, value in enumerate(values):
                bridge.set_attr(name, value, [i])

    def close_extras(self, **kwargs: Any) -> None:
        self.batch.close()

    def _call(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        try:
            return tuple(self._bridge.call(name, args, kwargs, None))
        except TypeError as error:
            if not str(error).startswith(f"{name!r} is not a method"):
                raise
        return tuple(self.batch.get_attr(name))

    def _step_or_reset(self, actions: Any, ended: Array) -> _Result:
        """The envs that ended in the last step are reset, and their actions ignored."""
        bridge, count = self._bridge, self.num_envs
        resetting, stepping = np.flatnonzero(ended), np.flatnonzero(~ended)
        if self.autoreset_mode is AutoresetMode.DISABLED:
            raise UsageError(
                f"env {resetting[0]} has finished its episode, and autoreset is disabled: call "
                'reset(options={"reset_mask": terminated | truncated}) first'
            )
        rewards = np.zeros(count)
        terminated, truncated = np.zeros(count, bool), np.zeros(count, bool)
        infos: dict[int, Any] = {}
        if len(stepping):
            step = bridge.step(actions, stepping)
            rewards[stepping] = bridge.rewards(step)
            terminated[stepping], truncated[stepping] = step.terminated, step.truncated
            infos = bridge.infos(step)
        else:
            bridge.pick(actions, stepping)  # for its check of their number
        infos.update(zip(resetting.tolist(), bridge.reset(resetting), strict=True))
        merged = merge(sorted(infos.items()), count)
        return bridge.obs(), rewards, terminated, truncated, merged


def _masked(mask: Any, count: int) -> Array:
    """The ids in a ``reset_mask``. The kinds of error are ``SyncVectorEnv``'s."""
    name = 'options["reset_mask"]'
    if not isinstance(mask, np.ndarray):
        raise TypeError(f"{name} must be a NumPy array, got {type(mask).__name__}")
    if mask.shape != (count,):
        raise UsageError(f"{name} must have shape {(count,)}, got {mask.shape}")
    if mask.dtype != bool:
        raise TypeError(f"{name} must have dtype bool, got {mask.dtype}")
    if not mask.any():
        raise UsageError(f"{name} is all false: there is nothing to reset")
    return np.flatnonzero(mask)
