"""The adapter that makes a batch a Stable-Baselines3 ``VecEnv``."""

from __future__ import annotations

import functools
import time
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import base_vec_env as sb3

from envloom._batch.vec_env import VecEnv, core_of
from envloom._data.layout import Array, Space
from envloom._data.step import Step
from envloom._util.errors import UsageError
from envloom.adapters import _env_access as access
from envloom.adapters._stepper import Stepper

_MASKS = "action_masks"  # the method that sb3-contrib asks for


class SB3Adapter(sb3.VecEnv):
    """What `to_sb3` returns. It has the methods and attributes of SB3's `VecEnv`.

    Where a method takes `indices`, that is an env id, a list of them, or `None` for all envs.

    Attributes:
        batch: The envloom batch.
    """

    def __init__(self, envs: VecEnv, space: Space | None) -> None:
        self._stepper = Stepper(envs, space)
        self.batch = envs
        self._waiting = self._has_reset = False
        self._start = time.time()
        # An env that records its own statistics keeps them. It may record them below wrappers that
        # cut episodes or clip rewards, so the batch's totals would be the wrong ones.
        every, kinds = range(envs.num_envs), (Monitor, gymnasium.wrappers.RecordEpisodeStatistics)
        self._has_monitor = np.any([access.is_wrapped(envs, kind, every) for kind in kinds], axis=0)
        self._lacks_render_mode = access.first_attr(envs, "render_mode", ...) is ...
        super().__init__(envs.num_envs, self._stepper.observations.space, envs.single_action_space)
        self.metadata = access.first_attr(envs, "metadata", self.metadata)

    def reset(self) -> Any:
        """Resets every env, and returns the observations.

        What was given to `seed` and `set_options` holds for this reset only.
        """
        if self._waiting:
            self._receive()
        if len(self._options) != self.num_envs:
            raise UsageError(
                f"set_options needs one dict, or a list of {self.num_envs}, got a list of "
                f"{len(self._options)}"
            )
        self.reset_infos = list(self._stepper.reset(None, self._seeds, self._options).values())
        self._has_reset = True
        self._reset_seeds()
        self._reset_options()
        return self._stepper.obs()

    def step(self, actions: Array) -> sb3.VecEnvStepReturn:
        """Steps every env, and at once resets those whose episodes end.

        Args:
            actions: A batch of actions, one for each env.

        Returns:
            The observations, rewards, done flags and a list of infos.
        """
        return self._result(self._stepper.step(actions))

    def step_async(self, actions: Array) -> None:
        """Starts a `step`, which `step_wait` completes.

        Args:
            actions: A batch of actions, one for each env.
        """
        self._stepper.send(actions)
        self._waiting = True

    def step_wait(self) -> sb3.VecEnvStepReturn:
        """Waits for the step that `step_async` started, and returns what `step` would."""
        if not self._waiting:
            raise UsageError("no step is under way: call step_async() before step_wait()")
        return self._result(self._receive())

    def close(self) -> None:
        """Closes the batch."""
        self.batch.close()

    def get_images(self) -> Sequence[Array | None]:
        """Returns a picture of each env."""
        return access.render(self.batch, "rgb_array" if self.render_mode == "rgb_array" else None)

    def has_attr(self, attr_name: str) -> bool:
        """Returns whether every env has an attribute, even one that cannot be copied.

        For `"action_masks"` it is also true if the envs have a `Step.action_mask`. Before the first
        reset that cannot be known, and it is taken to be so.

        Args:
            attr_name: The attribute.
        """
        if attr_name == _MASKS and not self._has_mask_method:
            return not self._has_reset or core_of(self.batch).action_mask(None) is not None
        try:
            return super().has_attr(attr_name)
        except TypeError as error:
            if "cannot be pickled" not in str(error):
                raise
        return True

    def get_attr(self, attr_name: str, indices: sb3.VecEnvIndices = None) -> list[Any]:
        """Returns a copy of an attribute of each env.

        Args:
            attr_name: The attribute.
            indices: The envs to read.
        """
        ids = self._ids(indices)
        # SB3 and each of its wrappers ask for this one, and a served batch has no attributes.
        if attr_name == "render_mode" and self._lacks_render_mode:
            return [None] * len(ids)
        return self.batch.get_attr(attr_name, ids)

    def set_attr(self, attr_name: str, value: Any, indices: sb3.VecEnvIndices = None) -> None:
        """Sets an attribute of each env.

        Args:
            attr_name: The attribute. It is created if the env does not have it.
            value: The value, of which each env gets a copy.
            indices: The envs to change.
        """
        access.set_attr(self.batch, attr_name, value, self._ids(indices))

    def env_method(
        self,
        method_name: str,
        *method_args: Any,
        indices: sb3.VecEnvIndices = None,
        **method_kwargs: Any,
    ) -> list[Any]:
        """Calls a method of each env, and returns copies of the results.

        If the envs have no method `"action_masks"`, that name gives their `Step.action_mask`.

        Args:
            method_name: The method.
            *method_args: Its positional arguments.
            indices: The envs to call.
            **method_kwargs: Its keyword arguments.
        """
        if method_name == _MASKS and not self._has_mask_method:
            if (mask := core_of(self.batch).action_mask(None)) is None:
                raise AttributeError(
                    f"the envs have no method {_MASKS!r}, and no 'action_mask' in their "
                    "observations or infos"
                )
            return list(mask[self._ids(indices)])
        return access.call(self.batch, method_name, method_args, method_kwargs, self._ids(indices))

    def env_is_wrapped(self, wrapper_class: type, indices: sb3.VecEnvIndices = None) -> list[bool]:
        """Returns whether each env has a wrapper of a class.

        For `Monitor` it is always true, because that is how SB3 asks whether it can rely on
        `info["episode"]`.

        Args:
            wrapper_class: The class to look for.
            indices: The envs to look at.
        """
        wrapped = access.is_wrapped(self.batch, wrapper_class, self._ids(indices))
        return [found or wrapper_class is Monitor for found in wrapped]

    @functools.cached_property
    def _has_mask_method(self) -> bool:
        try:
            self.batch.get_attr(_MASKS)
        except (AttributeError, UsageError):  # a served batch cannot be asked
            return False
        except TypeError:  # it is there, but is bound to what cannot be pickled
            pass
        return True

    def _ids(self, indices: sb3.VecEnvIndices) -> list[int]:
        listed = [int(indices)] if isinstance(indices, np.integer) else self._get_indices(indices)
        return [i + self.num_envs if -self.num_envs <= i < 0 else i for i in listed]

    def _receive(self) -> Step:
        self._waiting = False
        return self._stepper.recv()

    def _result(self, step: Step) -> sb3.VecEnvStepReturn:
        infos = list(step.final_info)
        for info in infos:
            info["TimeLimit.truncated"] = False
        for i, obs, reset_info in self._stepper.reset_at_once(step):
            info, self.reset_infos[i] = infos[i], reset_info
            info["TimeLimit.truncated"] = not step.terminated[i]
            info["terminal_observation"] = obs
            if step.episode_over[i] and not self._has_monitor[i] and "episode" not in info:
                info["episode"] = {
                    "r": round(step.episode_return.item(i), 6),
                    "l": step.episode_length.item(i),
                    "t": round(time.time() - self._start, 6),
                }
        return self._stepper.obs(), step.reward, step.done, infos
