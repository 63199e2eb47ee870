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
from envloom._util.shared_memory import is_shared

GymEnv: TypeAlias = gymnasium.Env[Any, Any]


@dataclass(frozen=True)
class Recipe:
    name: str
    factory: Callable[..., Any]
    modules: tuple[str, ...] = ()  # what the factory will import
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    wrappers: tuple[Callable[[Any], Any], ...] = ()
    worker_init: Callable[[], object] | None = None  # here, to share one pickle with the factory

    def load(self) -> None:
        """Does the imports, so that they do not count toward the constructor's ``timeout``."""
        for module in self.modules:
            importlib.import_module(module)
        if prepare := inspect.getattr_static(type(self.factory), "envloom_load", None):
            prepare(self.factory)  # a kernel's compilation

    def build(self) -> GymEnv:
        env = modernise(self.factory(**own_kwargs(self.kwargs)))
        try:
            for wrapper in self.wrappers:
                env = modernise(wrapper(env))
        except BaseException:
            env.close()
            raise
        return env


def recipes_of(recipes: Sequence[Recipe], ids: range) -> list[Recipe]:
    """A recipe for each of ``ids``, from one for all envs or one for each."""
    return [recipes[0]] * len(ids) if len(recipes) == 1 else list(recipes[ids.start : ids.stop])


def own_kwargs(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Envs that shared a mutable argument would behave differently on another worker layout."""
    return {name: _own(value) for name, value in kwargs.items()}


def _own(value: Any) -> Any:
    try:
        return value if is_shared(value) else copy.deepcopy(value)
    except Exception:  # a lock or an open file is meant to be shared
        return value
