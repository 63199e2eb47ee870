"""Envs for safe RL, whose ``step`` returns six values: a cost follows the reward."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from typing import Any

from gymnasium.envs.registration import EnvSpec

from envloom._data.values import any_numbers
from envloom._util.errors import BadValue


def five_values(result: Any) -> tuple[Any, Any, Any, Any, Any]:
    """What a ``step`` returned that was not five values, with its cost moved into the info."""
    # An info in the fifth place would mean that the sixth value is something else.
    if len(result) != 6 or isinstance(result[4], Mapping) or not isinstance(result[5], Mapping):
        kinds = ", ".join(type(value).__name__ for value in result)
        raise BadValue(
            "expected (obs, reward, terminated, truncated, info), or six values with a cost after "
            f"the reward, got ({kinds:.200})"
        )
    obs, reward, cost, terminated, truncated, info = result
    any_numbers(cost, "cost")
    return obs, reward, terminated, truncated, {**info, "cost": cost}


def needs_own_make(spec: EnvSpec) -> bool:
    """Whether this is one of Safety-Gymnasium's ids that ``gymnasium.make`` cannot run.

    The wrappers that it adds take five values, and an id does not say how many its env returns.
    """
    module = str(spec.entry_point).partition(":")[0]
    return module.startswith("safety_gymnasium.") and ".wrappers." not in module


def make(env_id: str, /, **kwargs: Any) -> Any:
    """The env under the package's own adapter, so that the user's wrappers see five values."""
    package = importlib.import_module("safety_gymnasium")
    # Its mode cannot be set later, and in this one it draws only when it is asked to.
    kwargs.setdefault("render_mode", "rgb_array")
    return package.wrappers.SafetyGymnasium2Gymnasium(package.make(env_id, **kwargs))
