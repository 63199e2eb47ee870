"""The adapter that makes a batch a Stable-Baselines3 ``VecEnv``."""

from __future__ import annotations

import copy
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import gymnasium
import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import base_vec_env as sb3

from envloom._batch.vec_env import VecEnv
from envloom._data.action_masks import as_mask
from envloom._data.layout import Array, Space
from envloom._data.step import Step
from envloom._multi.multi_env import MultiEnv
from envloom._util.errors import UsageError
from envloom.adapters import _env_access as access
from envloom.adapters import _sb3_monitor as monitor
from envloom.adapters._stepper import Stepper
from envloom.adapters._team_stepper import TeamStepper

_MASKS = "action_masks"  # the method that sb3-contrib asks for
_Ask: TypeAlias = Callable[[list[int]], list[Any]]  # gives a result for each of some envs


class SB3Adapter(sb3.VecEnv):
    """What `to_sb3` returns. It has the methods and attributes of SB3's `VecEnv`.

    Where a method takes `indices`, that is an env id, a list of them, or `None` for all envs.

    With several agents, each agent is one of SB3's envs, in the order of env and then agent. What
    is asked of an agent goes to its env, and only once if several of its agents are named.

    Attributes:
        batch: The envloom batch.
    """

    def __init__(self, envs: VecEnv | MultiEnv, space: Space | None) -> None:
        self._stepper = (TeamStepper if isinstance(envs, MultiEnv) else Stepper)(envs, space)
        self.batch, self._agents = envs, self._stepper.agents
        count = envs.num_envs * self._agents
        self._waiting = self._has_reset = False
        self._log = monitor.EpisodeLog(count)
        # An env that records its own statistics keeps them. It may record them below wrappers that
        # cut episodes or clip rewards, so the batch's totals would be the wrong ones.
        every, kinds = range(envs.num_envs), (Monitor, gymnasium.wrappers.RecordEpisodeStatistics)
        wrapped = [access.is_wrapped(envs, kind, every) for kind in kinds]
        self._has_monitor = np.any(wrapped, axis=0).repeat(self._agents)
        metadata = access.first_attr(envs, "metadata", None)
        self._own_render_mode = access.first_attr(envs, "render_mode", None)
        # A batch draws with no render mode, but SB3 asks for one. Its make_vec_env gives this one.
        draws = metadata is None or "rgb_array" in metadata.get("render_modes", ())
        self._usual_render_mode = "rgb_array" if draws else None
        if isinstance(envs, MultiEnv):
            [actions] = envs.single_action_space.values()
        else:
            actions = envs.single_action_space
        for leaf in self._stepper.observations.layout.leaves if space is None else ():
            if isinstance(leaf.space, gymnasium.spaces.Box) and not leaf.shape:
                warnings.warn(
                    f"SB3's policies cannot flatten {leaf.name}, a Box of shape (): give it an "
                    "axis in a transform, or if it is a Discrete, pass observation_space=",
                    RuntimeWarning,
                    stacklevel=3,
                )
        super().__init__(count, self._stepper.observations.space, actions)
        self.metadata = self.metadata if metadata is None else metadata

    def seed(self, seed: int | None = None) -> Sequence[int | None]:
        """Sets the seeds of the next reset, and returns them. Agents have their env's.

        Args:
            seed: Env `i` of the batch gets `seed + i`. By default, it is drawn at random.
        """
        seeds = super().seed(seed)
        self._seeds = [seeds[i // self._agents] for i in range(self.num_envs)]
        return self._seeds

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
        """Returns a picture of each env of the batch, however many agents it has."""
        return access.render(
            self.batch, "rgb_array" if self._own_render_mode == "rgb_array" else None
        )

    def has_attr(self, attr_name: str) -> bool:
        """Returns whether every env has an attribute, even one that cannot be copied.

        For `"action_masks"` it is also true if the envs have a `Step.action_mask`. Before the first
        reset that cannot be known, and it is taken to be so.

        Args:
            attr_name: The attribute.
        """
        if attr_name == _MASKS and not self._has_mask_method:
            return not self._has_reset or self._stepper.observe().action_mask is not None
        if attr_name in monitor.NAMES or attr_name == "render_mode":
            return True
        return all(access.has(self.batch, attr_name, range(self.batch.num_envs)))

    def get_attr(self, attr_name: str, indices: sb3.VecEnvIndices = None) -> list[Any]:
        """Returns a copy of an attribute of each env.

        Args:
            attr_name: The attribute.
            indices: The envs to read.
        """
        ids = self._ids(indices)
        # SB3 and each of its wrappers ask for this one, and a served batch has no attributes.
        if attr_name == "render_mode" and self._own_render_mode is None:
            return [self._usual_render_mode] * len(ids)
        return self._ask(
            attr_name, ids, lambda some: self.batch.get_attr(attr_name, some), lambda x: x
        )

    def set_attr(self, attr_name: str, value: Any, indices: sb3.VecEnvIndices = None) -> None:
        """Sets an attribute of each env.

        Args:
            attr_name: The attribute. It is created if the env does not have it.
            value: The value, of which each env gets a copy.
            indices: The envs to change.
        """
        ids = self._ids(indices)
        if attr_name in monitor.ATTRIBUTES:  # the log has them where an env does not
            has = dict(zip(ids, self._has(attr_name, ids), strict=True))
            ids = [i for i in has if has[i]]
            for i in has.keys() - ids:
                self._log.write(i, attr_name, value)
        if envs := list(dict.fromkeys(i // self._agents for i in ids)):
            access.set_attr(self.batch, attr_name, value, envs)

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
            if (mask := self._stepper.observe().action_mask) is None:
                raise AttributeError(
                    f"the envs have no method {_MASKS!r}, and no 'action_mask' in their "
                    "observations or infos"
                )
            return list(mask[self._ids(indices)])
        ids = self._ids(indices)
        if method_name == "render" and self._own_render_mode is None and self.render_mode:
            return self._in_rounds(lambda some: [self.batch.render([i])[0] for i in some], ids)
        call = functools.partial(access.call, self.batch, method_name, method_args, method_kwargs)
        results = self._ask(
            method_name, ids, call, lambda method: method(*method_args, **method_kwargs)
        )
        if method_name == _MASKS:  # sb3-contrib cannot stack Gymnasium's tuples of arrays
            return [as_mask(x, _MASKS) if isinstance(x, tuple) else x for x in results]
        return results

    def env_is_wrapped(self, wrapper_class: type, indices: sb3.VecEnvIndices = None) -> list[bool]:
        """Returns whether each env has a wrapper of a class.

        For `Monitor` it is always true, because that is how SB3 asks whether it can rely on
        `info["episode"]`. `env_method` then has the methods of `Monitor` too.

        Args:
            wrapper_class: The class to look for.
            indices: The envs to look at.
        """
        ask = functools.partial(access.is_wrapped, self.batch, wrapper_class)
        wrapped = self._in_rounds(ask, self._ids(indices))
        return [found or wrapper_class is Monitor for found in wrapped]

    @functools.cached_property
    def _has_mask_method(self) -> bool:
        """The method of an env with several agents cannot say whose mask it gives."""
        return self._agents == 1 and all(access.has(self.batch, _MASKS, range(self.num_envs)))

    def _ids(self, indices: sb3.VecEnvIndices) -> list[int]:
        listed = [int(indices)] if isinstance(indices, np.integer) else self._get_indices(indices)
        ids = [i + self.num_envs if -self.num_envs <= i < 0 else i for i in listed]
        if stray := [i for i in ids if not 0 <= i < self.num_envs]:
            raise UsageError(
                f"there is no env {stray[0]}: env ids go from 0 to {self.num_envs - 1}"
            )
        return ids

    def _ask(
        self, name: str, ids: list[int], ask: _Ask, from_log: Callable[[Any], Any]
    ) -> list[Any]:
        """Asks the envs. For a name of ``Monitor``'s, the log answers where an env lacks it."""
        if name not in monitor.NAMES:
            return self._in_rounds(ask, ids)
        return [
            ask([i // self._agents])[0] if own else from_log(self._log.read(i, name))
            for i, own in zip(ids, self._has(name, ids), strict=True)
        ]

    def _has(self, name: str, ids: list[int]) -> list[bool]:
        return self._in_rounds(functools.partial(access.has, self.batch, name), ids)

    def _in_rounds(self, ask: _Ask, ids: list[int]) -> list[Any]:
        """Asks in the order of ``ids``. SB3 may name an env twice, which a batch's call may not."""
        results: list[Any] = []
        distinct: dict[int, None] = {}
        for i in ids:
            if i in distinct:
                results += self._once_each(ask, list(distinct))
                distinct.clear()
            distinct[i] = None
        return results + self._once_each(ask, list(distinct)) if distinct else results

    def _once_each(self, ask: _Ask, ids: list[int]) -> list[Any]:
        """The agents of one env get copies of one answer."""
        if self._agents == 1:
            return ask(ids)
        envs = list(dict.fromkeys(i // self._agents for i in ids))
        answers = dict(zip(envs, ask(envs), strict=True))
        return [copy.deepcopy(answers[i // self._agents]) for i in ids]

    def _receive(self) -> Step:
        self._waiting = False
        return self._stepper.recv()

    def _result(self, step: Step) -> sb3.VecEnvStepReturn:
        infos = list(step.final_info)
        self._log.steps += 1
        for info in infos:
            info["TimeLimit.truncated"] = False
        for i, obs, reset_info in self._stepper.reset_at_once(step):
            info, self.reset_infos[i] = infos[i], reset_info
            info["TimeLimit.truncated"] = not step.terminated[i]
            info["terminal_observation"] = obs
            if not step.episode_over[i]:
                continue
            if self._has_monitor[i] or "episode" in info:
                self._log.add_reported(i, info.get("episode"))
            else:
                totals = step.episode_return.item(i), step.episode_length.item(i)
                info["episode"] = self._log.add(i, *totals)
        return self._stepper.obs(), step.reward, step.done, infos
