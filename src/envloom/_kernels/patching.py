"""Puts a kernel under the wrappers of an env that the user's code can reach.

A wrapper may copy or pickle the env, or restore its ``__dict__``. A method that was set on the
instance would go along, and stay bound to the wrong env. So the kernel is one more wrapper instead,
below Gymnasium's stock ones, and the env itself is a plain one whenever a wrapper's code runs.
"""

from __future__ import annotations

import operator
from types import MethodType
from typing import Any

import gymnasium

from envloom._kernels.families import methods_of
from envloom._kernels.kernel import Unsupported
from envloom._kernels.single_step import SingleStep


class KernelWrapper(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Steps an unwrapped env by ``single``, or else by its own code with ``methods`` in place."""

    def __init__(self, env: Any, single: SingleStep | None, methods: dict[str, Any]) -> None:
        super().__init__(env)
        kind: type = type(env)
        self._env_class, self._env_methods = kind, methods_of(kind)
        self._kernel_step = None if single is None else single.step
        self._kernel_methods = {name: MethodType(x, env) for name, x in methods.items()}

    def step(self, action: Any) -> Any:
        env: Any = self.env
        if self._is_usual(env):
            if self._kernel_step is None:
                return self._with_methods("step", action)
            try:
                return self._kernel_step(env, action)
            except Unsupported:
                pass
        return env.step(action)

    def reset(self, **arguments: Any) -> Any:
        if self._kernel_methods and self._is_usual(self.env):
            return self._with_methods("reset", **arguments)
        return self.env.reset(**arguments)

    @property
    def spec(self) -> Any:  # type: ignore[override]
        return self.env.spec

    def __str__(self) -> str:
        return str(self.env)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A deep copy or a pickle holds the bare env in place of this."""
        return operator.getitem, ((self.env,), 0)

    def _is_usual(self, env: Any) -> bool:
        is_same = env.render_mode != "human" and type(env) is self._env_class
        return is_same and self._env_methods.isdisjoint(env.__dict__)

    def _with_methods(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        env, methods = self.env, self._kernel_methods
        env.__dict__.update(methods)
        try:
            return getattr(env, name)(*args, **kwargs)
        finally:
            remove_methods(env, methods)


def unwrap(outer: Any, wrapper: KernelWrapper) -> None:
    if outer.env is wrapper:
        outer.env = wrapper.env


def remove_methods(env: Any, methods: dict[str, Any]) -> None:
    own = env.__dict__
    for name, method in methods.items():
        if own.get(name) is method:  # or else the env has put its own there
            del own[name]
