"""``call``, ``get_attr`` and ``set_attr``, from the env's side. Values go both ways frozen."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from envloom._backends.protocol import Failure
from envloom._envs.layers import layers, owner
from envloom._envs.recipe import GymEnv
from envloom._render.picture import picture
from envloom._util.errors import BadValue, summary, traceback_of
from envloom._util.frozen import Frozen, freeze, freeze_result, thaw
from envloom._util.imports import module_of


def _call(env: GymEnv, name: str, arguments: Frozen) -> Frozen:
    args, kwargs = thaw(arguments)
    method = getattr(owner(env, name), name)
    if not callable(method):
        raise TypeError(f"{name!r} is not a method; read it with get_attr")
    return freeze_result(method(*args, **kwargs), f"the result of {name}()")


def _get(env: GymEnv, name: str, _: Frozen) -> Frozen:
    return freeze_result(getattr(owner(env, name), name), f"the attribute {name!r}")


def _can_set(env: GymEnv, name: str, _: Frozen) -> None:
    owner(env, name, to_set=True)


def _set(env: GymEnv, name: str, value: Frozen) -> None:
    setattr(owner(env, name, to_set=True), name, thaw(value))


def _render(env: GymEnv, name: str, _: Frozen) -> Frozen:
    return freeze_result(picture(env), "the picture")


def _wrapped(env: GymEnv, name: str, _: Frozen) -> Frozen:
    """Whether a layer is an instance of the class with this module and qualified name."""
    kinds = (kind for layer in layers(env) for kind in type(layer).__mro__)
    return freeze_result(any(f"{module_of(k)}.{k.__qualname__}" == name for k in kinds), name)


OPERATIONS: dict[str, Callable[[GymEnv, str, Frozen], Frozen]] = {
    "call": _call,
    "get": _get,
    "can_set": _can_set,
    "set": _set,
    "render": _render,
    "wrapped": _wrapped,
}


def attempt(operation: str, env: GymEnv, name: str, value: Frozen) -> Frozen | Failure:
    try:
        return OPERATIONS[operation](env, name, value)
    except Exception as error:
        return failure(TypeError(error) if isinstance(error, BadValue) else error)


def failure(error: BaseException) -> Failure:
    try:
        frozen = freeze(error, "error")
    except BadValue:
        frozen = None
    return Failure(frozen, summary(error), traceback_of(error))


def revive(failed: Failure) -> BaseException:
    """The env's own exception, or a ``RuntimeError`` with its text if it did not travel."""
    try:
        error: Any = thaw(failed.error)
    except Exception:  # many exception classes cannot be made again from their args
        error = None
    return error if isinstance(error, BaseException) else RuntimeError(failed.summary)
