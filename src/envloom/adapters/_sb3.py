"""A batch as a Stable-Baselines3 ``VecEnv``."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import base_vec_env as sb3

from envloom._batch.vec_env import VecEnv
from envloom._data.layout import Array, Space
from envloom._data.step import Step
from envloom._util.errors import UsageError
from envloom.adapters._bridge import Bridge


class SB3Adapter(sb3.VecEnv):
    """Made by ``to_sb3``. Its methods are those of SB3's ``VecEnv``.

    Attributes:
        batch: The envloom batch.
    """

    def __init__(self, envs: VecEnv, space: Space | None) -> None:
        self._bridge = bridge = Bridge(envs, space)
        self.batch = envs
        self._waiting = False
        self._start = time.time()
        # An env's own statistics may lie under wrappers that cut its episodes or clip its rewards.
        every = range(envs.num_envs)
        recorders = (Monitor, gymnasium.wrappers.RecordEpisodeStatistics)
        self._records = np.any([bridge.is_wrapped(kind, every) for kind in recorders], axis=0)
        self._modeless = bridge.first_attr("render_mode", ...) is ...  # as a served batch is
        super().__init__(envs.num_envs, bridge.observations.space, envs.single_action_space)
        self.metadata = bridge.first_attr("metadata", self.metadata)

    def reset(self) -> Any:
        """Uses, once, what ``seed`` and ``set_options`` were given."""
        if self._waiting:
            self._receive()
        if len(self._options) != self.num_envs:
            raise UsageError(
                f"set_options needs one dict, or a list of {self.num_envs}, got a list of "
                f"{len(self._options)}"
            )
        self.reset_infos = self._bridge.reset(None, self._seeds, self._options)
        self._reset_seeds()
        self._reset_options()
        return self._bridge.obs()

    def step(self, actions: Array) -> sb3.VecEnvStepReturn:
        return self._result(self._bridge.step(actions))

    def step_async(self, actions: Array) -> None:
        self.batch.send(self._bridge.rounded(actions, None))
        self._waiting = True

    def step_wait(self) -> sb3.VecEnvStepReturn:
        if not self._waiting:
            raise UsageError("no step is under way: call step_async() before step_wait()")
        return self._result(self._receive())

    def close(self) -> None:
        self.batch.close()

    def get_images(self) -> Sequence[Array | None]:
        return self._bridge.frames("rgb_array" if self.render_mode == "rgb_array" else None)

    def has_attr(self, attr_name: str) -> bool:
        try:
            return super().has_attr(attr_name)
        except TypeError as error:
            if "cannot be pickled" not in str(error):
                raise
        return True

    def get_attr(self, attr_name: str, indices: sb3.VecEnvIndices = None) -> list[Any]:
        ids = self._ids(indices)
        if attr_name == "render_mode" and self._modeless:  # SB3 and each of its wrappers ask
            return [None] * len(ids)
        return self.batch.get_attr(attr_name, ids)

    def set_attr(self, attr_name: str, value: Any, indices: sb3.VecEnvIndices = None) -> None:
        self._bridge.set_attr(attr_name, value, self._ids(indices))

    def env_method(
        self,
        method_name: str,
        *method_args: Any,
        indices: sb3.VecEnvIndices = None,
        **method_kwargs: Any,
    ) -> list[Any]:
        return self._bridge.call(method_name, method_args, method_kwargs, self._ids(indices))

    def env_is_wrapped(self, wrapper_class: type, indices: sb3.VecEnvIndices = None) -> list[bool]:
        """True for ``Monitor``: by that SB3 asks whether it may rely on ``info["episode"]``."""
        wrapped = self._bridge.is_wrapped(wrapper_class, self._ids(indices))
        return [found or wrapper_class is Monitor for found in wrapped]

    def _ids(self, indices: sb3.VecEnvIndices) -> list[int]:
        listed = [int(indices)] if isinstance(indices, np.integer) else self._get_indices(indices)
        return [i + self.num_envs if -self.num_envs <= i < 0 else i for i in listed]

    def _receive(self) -> Step:
        self._waiting = False
        return self._bridge.on_host(self.batch.recv())

    def _result(self, step: Step) -> sb3.VecEnvStepReturn:
        bridge = self._bridge
        infos = list(step.final_info)
        for info in infos:
            info["TimeLimit.truncated"] = False
        for i, obs, reset_info in zip(*bridge.restart(step), strict=True):
            info, self.reset_infos[i] = infos[i], reset_info
            info["TimeLimit.truncated"] = not step.terminated[i]
            info["terminal_observation"] = obs
            if step.episode_over[i] and not self._records[i] and "episode" not in info:
                info["episode"] = {
                    "r": round(step.episode_return.item(i), 6),
                    "l": step.episode_length.item(i),
                    "t": round(time.time() - self._start, 6),
                }
        return bridge.obs(), step.reward, step.done, infos
