"""Finds the work in PettingZoo's own wrappers and envs that a batch can leave out, with no change.

Each attribute of an env is looked up through every wrapper, which is a third of a board game's
step. An MPE env computes each observation three times, which is half of its step.
"""

from __future__ import annotations

import functools
import types
from typing import Any

from gymnasium.spaces import Discrete

from envloom._envs.several_agents import PACKAGES

_OF_LISTED_ENVS = tuple(f"{package}." for package in PACKAGES)


def trimmed(env: Any) -> Any:
    """The env without those outer wrappers that only repeat the batch's own checks."""
    if _stock_wrapper(env) == "aec_to_parallel_wrapper":
        inner = env.aec_env = trimmed(env.aec_env)
        if _is_mpe(inner):  # the wrapper drops what `last` observes
            inner.last = functools.partial(inner.last, observe=False)
    name = _bare_wrapper(env)
    is_check = name == "OrderEnforcingWrapper" or (
        name == "AssertOutOfBoundsWrapper" and _has_fixed_choices(env.unwrapped)
    )
    return trimmed(env.env) if is_check else env


def for_legal_moves(env: Any) -> Any:
    """The env below an outer wrapper that acts only on a move which the observed mask forbids."""
    if _bare_wrapper(env) == "TerminateIllegalWrapper" and _has_fixed_choices(game := env.env):
        spaces = (getattr(game.observation_space(x), "spaces", ()) for x in game.possible_agents)
        if all("action_mask" in parts for parts in spaces):
            return game
    return env


def state_is_observations(env: Any) -> bool:
    """Whether ``state()`` joins the observations that a step has just given."""
    return _stock_wrapper(env) == "aec_to_parallel_wrapper" and _is_mpe(env.aec_env, but="last")


def _stock_wrapper(env: Any) -> str | None:
    is_stock = type(env).__module__.startswith("pettingzoo.utils.") and not _is_patched(env)
    return type(env).__name__ if is_stock else None


def _bare_wrapper(env: Any) -> str | None:
    """As ``_stock_wrapper``, if its env answers as it does. A wrapper does not forward ``last``."""
    name = _stock_wrapper(env)
    if name is None or [key for key in vars(env) if not key.startswith("_")] != ["env"]:
        return None
    last = getattr(type(env), "last", None)
    is_same = getattr(getattr(env.env, "last", None), "__func__", None) is last
    return name if is_same else None


def _is_mpe(env: Any, but: str = "") -> bool:
    """Whether this is an env of mpe2, with that package's plain ways to observe."""
    methods = (getattr(type(env), name, None) for name in ("observe", "state"))
    homes = {getattr(method, "__module__", None) for method in methods}
    return (
        homes == {"mpe2._mpe_utils.simple_env"}
        and all(type(x).__module__.startswith("mpe2.") for x in (env, env.scenario))
        and not (_is_patched(env, but) or _is_patched(env.scenario))
    )


def _has_fixed_choices(env: Any) -> bool:
    """Whether the batch's check of an action is all there is to check. A user's space may vary."""
    return (
        type(env).__module__.startswith(_OF_LISTED_ENVS)
        and not _is_patched(env)
        and all(type(env.action_space(agent)) is Discrete for agent in env.possible_agents)
    )


def _is_patched(instance: Any, but: str = "") -> bool:
    """Whether a method other than ``but`` was replaced, on the instance or on its classes."""
    kind = type(instance)
    if any(name != but and callable(getattr(kind, name, None)) for name in vars(instance)):
        return True
    # `functools.wraps` copies a function's `__module__`, but not its globals.
    return any(
        method.__globals__.get("__name__") != base.__module__
        for base in kind.__mro__
        for method in vars(base).values()
        if type(method) is types.FunctionType
    )
