"""Puts what an env's ``action_masks()`` returns into its infos, where every back end carries it.

That method is sb3-contrib's convention. It tells only of the present, so it is called after each
step and reset, and a ``Step`` can then be read at any later time.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Mapping
from typing import Any

from envloom._data.action_masks import KEY
from envloom._data.values import is_nothing
from envloom._envs.layers import layers
from envloom._envs.safety import five_values

METHOD = "action_masks"


def masking_layer(env: Any) -> Any:
    """The outermost layer whose class has the method, or ``None``."""
    kinds: list[tuple[Any, Any]] = [(type(layer), layer) for layer in layers(env)]
    return next((layer for kind, layer in kinds if _has_method(kind)), None)


class WithMask:
    """The loop steps this in place of an env that has the method, so that others pay nothing."""

    def __init__(self, target: Any, layer: Any) -> None:
        self._target, self._layer = target, layer

    def step(self, action: Any) -> Any:
        result = self._target.step(action)
        try:
            obs, reward, terminated, truncated, info = result
        except ValueError:
            obs, reward, terminated, truncated, info = five_values(result)
        try:
            info = self._with_mask(obs, info)
        except Exception:
            # Other libraries never ask after an episode's end, so an env need not have an answer.
            if not (terminated or truncated):
                raise
        return obs, reward, terminated, truncated, info

    def reset(self, **arguments: Any) -> Any:
        result = self._target.reset(**arguments)
        if not isinstance(result, tuple | list) or len(result) != 2:
            return result  # for the loop to refuse
        return result[0], self._with_mask(*result)

    def _with_mask(self, obs: Any, info: Any) -> Any:
        own = {} if is_nothing(info) else info
        if not isinstance(own, Mapping) or KEY in own or (isinstance(obs, Mapping) and KEY in obs):
            return info
        mask = getattr(self._layer, METHOD)()
        return info if mask is None else {**own, KEY: mask}


@functools.lru_cache(maxsize=256)
def _has_method(kind: type) -> bool:
    """A method of that name which needs arguments means something else."""
    if inspect.isfunction(method := inspect.getattr_static(kind, METHOD, None)):
        with contextlib.suppress(TypeError):
            inspect.signature(method).bind(None)
            return True
    return False
