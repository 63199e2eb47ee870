"""The adapter that makes a batch a ``gymnasium.vector.VectorEnv``."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import batch_space

from envloom._batch.vec_env import VecEnv
from envloom._data import seeds as seeding
from envloom._data.layout import Array, Space
from envloom._data.step import Step, rows_of
from envloom._util.errors import UsageError
from envloom.adapters import _env_access as access
from envloom.adapters._gymnasium_infos import merge
from envloom.adapters._stepper import Infos, Stepper

_Result = tuple[Any, Array, Array, Array, dict[str, Any]]

if TYPE_CHECKING or hasattr(gymnasium.vector, "AutoresetMode"):
    from gymnasium.vector import AutoresetMode
else:  # before Gymnasium 1.1
    _MODES = {"NEXT_STEP": "NextStep", "SAME_STEP": "SameStep", "DISABLED": "Disabled"}
    AutoresetMode = enum.Enum("AutoresetMode", _MODES)


class GymnasiumAdapter(VectorEnv):  # it takes no type arguments in Gymnasium 0.29
    """What `to_gymnasium` returns. It has the methods and attributes of `SyncVectorEnv`.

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
        self._stepper = Stepper(envs, space)
        self.batch, self.num_envs, self.closed = envs, envs.num_envs, False
        self.single_observation_space = self._stepper.observations.space
        self.single_action_space = envs.single_action_space
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        metadata = access.first_attr(envs, "metadata", {})
        self.metadata = {**metadata, "autoreset_mode": self.autoreset_mode}
        self.render_mode = access.first_attr(envs, "render_mode", None)
        if self.autoreset_mode is not AutoresetMode.SAME_STEP:
            self._stepper.delay_resets()

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[np.random.Generator, ...]:  # type: ignore[override]
        """A copy of each env's generator."""
        return self.get_attr("np_random")

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        """The seed of each env's generator."""
        return self.get_attr("np_random_seed")

    def reset(
        self,
        *,
        seed: int | Sequence[int | None] | None = None,
        options: dict[str, Any] | None = None,
    ) -> tuple[Any, dict[str, Any]]:
        """Resets all envs, or those in `options["reset_mask"]`.

        Args:
            seed: An int, of which env `i` gets `seed + i`, or a list with a seed for each env.
            options: Passed to each env's `reset`, this time only.

        Returns:
            The observations of all envs, and the infos of those that were reset.
        """
        count = self.num_envs
        if isinstance(seed, int | np.integer):
            seed = range(seeding.checked(seed), int(seed) + count)
        seeds = seeding.expand(seed, range(count))
        if options is not None and not isinstance(options, Mapping):
            raise UsageError(f"options must be a dict or None, got {options!r:.80}")
        own = dict(options or {})  # a copy, because wrappers look for the mask after this call
        ids = _ids_in_mask(own.pop("reset_mask"), count) if "reset_mask" in own else None
        infos = self._stepper.reset(ids, seeds, [own] * count)
        return self._stepper.obs(), self._merged(infos)

    def step(self, actions: Any) -> _Result:
        """Steps every env, and resets ended ones as `autoreset_mode` says.

        Args:
            actions: A batch of actions, one for each env.

        Returns:
            The observations, float64 rewards, terminations, truncations and infos.
        """
        stepper = self._stepper
        if stepper.delays_resets and np.count_nonzero(ended := stepper.ended()):
            return self._step_or_reset(actions, ended)
        step = stepper.step(actions)
        infos = _infos(step)
        if not stepper.delays_resets:
            for i, obs, info in stepper.reset_at_once(step):
                infos[i] = self._with_final(info, obs, infos.get(i, {}))
        merged = self._merged(infos)
        return stepper.obs(), _rewards(step), step.terminated, step.truncated, merged

    def render(self) -> tuple[Any, ...]:
        """Returns the result of each env's `render()`, or a picture if it has no `render_mode`."""
        self._stepper.warn_if_held_back("render")
        return tuple(access.render(self.batch, self.render_mode))

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Calls a method of each env, and returns copies of the results.

        Args:
            name: The method. For an attribute that is not a method, the result is its value.
            *args: The method's positional arguments.
            **kwargs: The method's keyword arguments.
        """
        self._stepper.warn_if_held_back(f"call of {name!r}")
        return self._call(name, args, kwargs)

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Returns a copy of an attribute of each env.

        Args:
            name: The attribute. As in `SyncVectorEnv`, a method is called with no arguments.
        """
        self._stepper.warn_if_held_back(f"get_attr of {name!r}")
        # Reading is tried first, because the batch has to keep every call for later replays.
        with contextlib.suppress(TypeError):  # a method may be bound to what cannot be pickled
            values = self.batch.get_attr(name)
            if not any(map(callable, values)):
                return tuple(values)
        return self._call(name, (), {})

    def set_attr(self, name: str, values: Any) -> None:
        """Sets an attribute of each env.

        Args:
            name: The attribute. It is created if the env does not have it.
            values: A list or tuple with a value for each env. Anything else is the value for all.
        """
        self._stepper.warn_if_held_back(f"set_attr of {name!r}")
        if not isinstance(values, list | tuple):
            access.set_attr(self.batch, name, values, range(self.num_envs))
        elif len(values) != self.num_envs:
            raise UsageError(
                f"a list or tuple must have a value for each of the {self.num_envs} envs, got "
                f"{len(values)} values"
            )
        else:
            for i, value in enumerate(values):
                access.set_attr(self.batch, name, value, [i])

    def close_extras(self, **kwargs: Any) -> None:
        """Closes the batch. `VectorEnv.close` calls this, with arguments that are ignored."""
        self.batch.close()

    def _merged(self, infos: Infos) -> dict[str, Any]:
        return merge(infos, self.num_envs)

    def _with_final(self, info: dict[Any, Any], obs: Any, final_info: Any) -> dict[Any, Any]:
        """The info of a reset, joined with the last observation and info of the episode before."""
        return {"final_obs": obs, "final_info": final_info, **info}

    def _call(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        try:
            return tuple(access.call(self.batch, name, args, kwargs, None))
        except TypeError as error:
            if not str(error).startswith(f"{name!r} is not a method"):
                raise
        return tuple(self.batch.get_attr(name))

    def _step_or_reset(self, actions: Any, ended: Array) -> _Result:
        """Resets the envs that have ended, ignoring their actions, and steps the rest."""
        stepper, count = self._stepper, self.num_envs
        resetting, stepping = np.flatnonzero(ended), np.flatnonzero(~ended)
        if self.autoreset_mode is AutoresetMode.DISABLED:
            raise UsageError(
                f"env {resetting[0]} has finished its episode, and autoreset is disabled: call "
                'reset(options={"reset_mask": terminated | truncated}) first'
            )
        rewards = np.zeros(count)
        terminated, truncated = np.zeros(count, bool), np.zeros(count, bool)
        infos: Infos = {}
        if len(stepping):
            step = stepper.step(actions, stepping)
            rewards[stepping], infos = _rewards(step), _infos(step)
            terminated[stepping], truncated[stepping] = step.terminated, step.truncated
        else:
            stepper.actions.pick(actions, stepping)  # only to check that each env has an action
        infos |= stepper.reset_ended(resetting)
        return stepper.obs(), rewards, terminated, truncated, self._merged(infos)


def _rewards(step: Step) -> Array:
    """The rewards in float64, as the envs gave them. ``step.reward`` is rounded to float32."""
    return rows_of(step).reward.astype(np.float64)


def _infos(step: Step) -> Infos:
    """The infos of the step itself, from before any reset. Empty ones are left out."""
    rows = rows_of(step)
    if not (np.count_nonzero(rows.info) or np.count_nonzero(rows.final_info)):
        return {}  # making a dict for each env would take longer than a compiled step
    pairs = zip(rows.env_id.tolist(), step.final_info, strict=True)
    return {env_id: info for env_id, info in pairs if info}


def _ids_in_mask(mask: Any, count: int) -> Array:
    """The env ids in a ``reset_mask``. A wrong one raises what ``SyncVectorEnv`` raises."""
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
