"""Puts a kernel under the wrappers of an env that the user's code can reach.

A wrapper may copy or pickle the env, or restore its ``__dict__``. A method that was set on the
instance would go along, and stay bound to the wrong env. So the innermost wrapper gets a stand-in
for the env instead, and the env itself is a plain one whenever a wrapper's code runs.
"""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable
from typing import Any

from envloom._kernels.families import methods_of
from envloom._kernels.kernel import Unsupported
from envloom._kernels.kernel_step import KernelStep


class StandIn:
    """Steps an unwrapped env by ``kernel``, or else by its own code with ``methods`` in place.

    ``methods`` are bound to the env. Any other attribute is read from the env, and set on it. Only
    ``type``, ``id`` and ``is`` can tell the two apart.
    """

    __slots__ = ("env", "reset", "step")
    env: Any
    # Wrappers read these at every step, and the way to __getattr__ takes a microsecond.
    action_space = property(operator.attrgetter("env.action_space"))
    observation_space = property(operator.attrgetter("env.observation_space"))
    unwrapped = property(operator.attrgetter("env.unwrapped"))

    def __init__(self, env: Any, kernel: KernelStep | None, methods: dict[str, Any]) -> None:
        for name, value in zip(StandIn.__slots__, _calls(env, kernel, methods), strict=True):
            object.__setattr__(self, name, value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.env, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.env, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.env, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.env)

    def __str__(self) -> str:
        return str(self.env)

    def __copy__(self) -> Any:
        return copy.copy(self.env)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.env, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A pickle holds the bare env in place of this."""
        return operator.getitem, ((self.env,), 0)


def _calls(env: Any, kernel: KernelStep | None, bound: dict[str, Any]) -> tuple[Any, ...]:
    """The values of a stand-in's slots. Closures keep its attributes from hiding the env's."""
    kind: type = type(env)
    has_no_method = methods_of(kind).isdisjoint

    def reduce(protocol: Any) -> Any:
        """An env that copies itself in its own step takes the rest of that step in Python."""
        _remove_methods(env, bound)
        return env.__reduce_ex__(protocol)

    if bound:
        bound["__reduce_ex__"] = reduce  # copy and pickle look for it on the instance

    def is_usual() -> bool:
        return env.render_mode != "human" and type(env) is kind and has_no_method(env.__dict__)

    def with_methods(name: str, /, *args: Any, **kwargs: Any) -> Any:
        if not (bound and is_usual()):
            return getattr(env, name)(*args, **kwargs)
        env.__dict__.update(bound)
        try:
            return getattr(env, name)(*args, **kwargs)
        finally:
            _remove_methods(env, bound)

    def by_kernel(action: Any) -> Any:
        if is_usual():
            try:
                return kernel_step(env, action)
            except Unsupported:
                pass
        return env.step(action)

    step: Callable[..., Any] = functools.partial(with_methods, "step")
    if kernel is not None:
        step, kernel_step = by_kernel, kernel.step
    return env, functools.partial(with_methods, "reset"), step


def undo(wrappers: list[Any], env: Any, methods: dict[str, Any]) -> None:
    """Takes away the env's stand-in and these methods, as far as they are in place."""
    if wrappers and type(wrappers[-1].env) is StandIn:
        wrappers[-1].env = wrappers[-1].env.env
    _remove_methods(env, methods)


def _remove_methods(env: Any, methods: dict[str, Any]) -> None:
    own = env.__dict__
    for name, method in methods.items():
        if own.get(name) is method:  # or else the env has put its own there
            del own[name]
