"""How to build one env, in a form that can be sent to a worker."""

from __future__ import annotations

import copy
import importlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import gymnasium

from envloom._envs.old_gym import modernise
from envloom._envs.several_agents import USE_MAKE_MULTI, USE_MAKE_VEC, has_agents
from envloom._util.shared_memory import is_shared

GymEnv: TypeAlias = gymnasium.Env[Any, Any]


class Unsuitable(Exception):
    """The env that was built does not suit the arguments. The user gets it as a ``UsageError``."""


@dataclass(frozen=True)
class Recipe:
    """Builds any number of equal envs.

    Attributes:
        name: The env's name in errors and in ``describe()``.
        factory: Returns a new env, with Gymnasium's API or old Gym's, when called with ``kwargs``.
        modules: Those that the factory will import.
        wrappers: Each takes an env and returns one. The first is the innermost.
        worker_init: It travels here so that it is in one pickle with the factory, and the two
            still share their objects in a worker.
        join: For an env with several agents, makes one Gymnasium env of it, outside its wrappers.
    """

    name: str
    factory: Callable[..., Any]
    modules: tuple[str, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    wrappers: tuple[Callable[[Any], Any], ...] = ()
    worker_init: Callable[[], object] | None = None
    join: Callable[[Any], GymEnv] | None = None

    def load(self) -> None:
        """Does the slow work of a first build ahead, so that it does not count in ``timeout``."""
        for module in self.modules:
            importlib.import_module(module)
        if prepare := inspect.getattr_static(type(self.factory), "envloom_load", None):
            prepare(self.factory)  # a kernel's factory compiles it

    def build(self) -> GymEnv:
        adapt: Callable[[Any], Any] = _of_one_agent if self.join is None else _of_several
        env = adapt(self.factory(**own_kwargs(self.kwargs)))
        try:
            for wrapper in self.wrappers:
                env = adapt(wrapper(env))
            built: GymEnv = env if self.join is None else self.join(env)
        except BaseException:
            env.close()
            raise
        return built


def _of_one_agent(env: Any) -> GymEnv:
    if has_agents(env):
        raise Unsuitable(f"{type(env).__name__} {USE_MAKE_MULTI}")
    return modernise(env)


def _of_several(env: Any) -> Any:
    if not has_agents(env):
        raise Unsuitable(f"{type(env).__name__} {USE_MAKE_VEC}")
    return env


def recipes_of(recipes: Sequence[Recipe], ids: range) -> list[Recipe]:
    """The recipe of each of ``ids``. ``recipes`` has one for the batch, or one for each env."""
    return [recipes[0]] * len(ids) if len(recipes) == 1 else list(recipes[ids.start : ids.stop])


def own_kwargs(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Copies the arguments for one env.

    If the envs of a process shared a mutable argument, results would depend on the worker count.
    """
    return {name: _copy_unless_shared(value) for name, value in kwargs.items()}


def _copy_unless_shared(value: Any) -> Any:
    try:
        return value if is_shared(value) else copy.deepcopy(value)
    except Exception:  # a lock or an open file is meant to be shared
        return value
