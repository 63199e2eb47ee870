"""Looks into the *layers* of an env: its wrappers, and the env itself at the bottom.

Gymnasium's wrappers have no public way to tell their counts and limits. Each such attribute is read
here with a default, so a version without it only loses a shortcut, or an entry of ``describe()``.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from typing import Any

from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from envloom._envs.engine import Engine

STOCK_WRAPPERS = (PassiveEnvChecker, OrderEnforcing, TimeLimit)  # which gymnasium.make adds
_MISSING = object()


def layers(env: Any) -> list[Any]:
    """The outermost wrapper first, the env itself last."""
    found = [env]
    while True:
        if below := getattr(type(found[-1]), "envloom_layers", None):  # a PettingZoo env's
            return [*found, *below(found[-1])]
        inner = _own_attribute(found[-1], "env")
        if not hasattr(inner, "step") or any(inner is layer for layer in found):
            return found
        found.append(inner)


def owner(env: Any, name: str, *, to_set: bool = False) -> Any:
    """The outermost layer that has ``name`` itself. Raises ``AttributeError`` if none has.

    ``hasattr`` will not do: old wrappers forward reads but not writes, so a value set on one
    would read back right and never reach the env. The adapter for old Gym owns no name.
    """
    stack = [layer for layer in layers(env) if vars(type(layer)).get("envloom_adapter") is not True]
    for layer in stack:
        found = inspect.getattr_static(layer, name, _MISSING)
        read_only = isinstance(found, property) and found.fset is None
        if found is not _MISSING and not (to_set and read_only):
            return layer
    if hasattr(stack[-1], name) and not to_set:  # made up by its __getattr__
        return stack[-1]
    kind = "attribute that can be set named" if to_set else "attribute"
    raise AttributeError(f"{type(stack[-1]).__name__} and its wrappers have no {kind} {name!r}")


def past_stock_wrappers(
    env: Any, elapsed: int, also: Callable[[Any], bool] = lambda _: False
) -> tuple[Any, Any]:
    """The outermost layer that must see each step, and the ``TimeLimit`` outside it, if any.

    ``gymnasium.make`` adds three wrappers, which cost a seventh of a CartPole step. Two of them
    check only an env's first calls, and can be skipped after those. ``TimeLimit`` only counts, and
    can be skipped if its count is ``elapsed``. The caller must then truncate in its place, and
    call ``set_elapsed_steps`` before anything else uses that wrapper.
    """
    limit = None
    while True:
        if type(env) in STOCK_WRAPPERS and "step" in vars(env):  # the user has replaced it
            return env, limit
        if type(env) is TimeLimit and limit is None and get_time_limit(env)[0] == elapsed:
            limit = env
        elif type(env) is PassiveEnvChecker:
            stepped = getattr(env, "checked_step", False)
            # Gymnasium 0.29 lacks this check, and warns if it has to forward the name.
            if not stepped or _own_attribute(env, "checked_data_reuse") is False:
                return env, limit
        elif not ((type(env) is OrderEnforcing and env.has_reset) or also(env)):
            return env, limit
        env = env.env


def get_time_limit(wrapper: Any) -> tuple[Any, Any]:
    """A ``TimeLimit``'s count and its limit. Both are ``None`` if it keeps them by other names."""
    try:
        return wrapper._elapsed_steps, wrapper._max_episode_steps  # noqa: SLF001 (checked here)
    except AttributeError:
        return None, None


def set_elapsed_steps(wrapper: Any, count: int) -> None:
    """Sets the count of a ``TimeLimit`` in which ``get_time_limit`` has found one."""
    wrapper._elapsed_steps = count  # noqa: SLF001 (checked in get_time_limit)


def after_a_failure(env: Any) -> None:
    """Makes Gymnasium's checker check the next reset again, if the env has not yet stepped.

    It counts a first reset as checked even if that raised, and would then fail in the first step.
    """
    for layer in layers(env):
        if type(layer) is PassiveEnvChecker and not getattr(layer, "checked_step", True):
            layer.checked_reset = False


def settings(env: Any) -> dict[str, Any]:
    """The time limit, frame skip and reward clipping that the layers set, for ``describe()``."""
    stack = layers(env)
    engine = stack[-1].settings() if isinstance(stack[-1], Engine) else {}
    outer = [layer for layer in stack if not isinstance(layer, Engine)]
    names = [type(layer).__name__ for layer in stack]

    def numbers(of_engine: Any, *keys: str) -> list[int]:
        found = [of_engine, *(_own_attribute(layer, key) for layer in outer for key in keys)]
        return [number for number in found if isinstance(number, int)]

    limits = numbers(engine.get("time_limit"), "_max_episode_steps")
    skips = numbers(engine.get("frame_skip"), "frame_skip", "_frameskip", "_skip")
    return {
        **engine,
        "time_limit": min(limits, default=None),
        "frame_skip": math.prod(skips) if skips else None,
        "clip_reward": engine.get("clip_reward") or any(n.startswith("ClipReward") for n in names),
        "layers": names,
    }


def _own_attribute(layer: Any, name: str) -> Any:
    """An attribute that is not forwarded from another layer, or ``None``.

    It avoids ``vars``: once an object's dict has been asked for, Python reads its attributes
    more slowly, which costs CartPole 3%.
    """
    try:
        return object.__getattribute__(layer, name)
    except AttributeError:
        return None
