"""Puts what an env's ``action_masks()`` returns into its infos, where every back end carries it.

That method is sb3-contrib's convention. It tells only of the present, so it is called after each
step and reset, and a ``Step`` can then be read at any later time.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np

from envloom._data.action_masks import KEY, as_mask
from envloom._data.layout import Array
from envloom._data.values import is_nothing
from envloom._envs.layers import layers
from envloom._envs.safety import five_values

METHOD = "action_masks"


def masking_layer(env: Any) -> Any:
    """The outermost layer that has the method, or ``None``."""
    return next(filter(_has_method, layers(env)), None)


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
        if not isinstance(own, Mapping) or (isinstance(obs, Mapping) and KEY in obs):
            return info
        if KEY in own and self._layer is getattr(self._layer, "unwrapped", None):
            return info  # but a wrapper's method may forbid more than the env's own mask
        mask = getattr(self._layer, METHOD)()
        if isinstance(mask, list) and mask and np.isscalar(mask[0]):
            mask = np.array(mask)  # Gymnasium's vector API would join lists as objects
        if mask is not None and KEY in own:
            mask = _narrowed(own[KEY], mask)
        return info if mask is None else {**own, KEY: mask}


def _narrowed(given: Any, more: Any) -> Array | None:
    """What both masks allow, or ``None`` if the second is of another shape or forbids no more."""
    one, other = (as_mask(mask, KEY).astype(bool) for mask in (given, more))
    return one & other if one.shape == other.shape and (one > other).any() else None


def _has_method(layer: Any) -> bool:
    """Whether the layer itself has it, from its class or by assignment, and does not forward it.

    A property of that name, or a method that needs arguments, means something else.
    """
    if METHOD not in getattr(layer, "__dict__", ()) and not callable(
        getattr(type(layer), METHOD, None)
    ):
        return False
    method = getattr(layer, METHOD)
    try:
        inspect.signature(method).bind()
    except TypeError:
        return False
    except ValueError:  # a method of compiled code may not tell its signature
        pass
    return True
