"""Reaches the attributes, methods and pictures of envs, by the rules of Gymnasium and SB3."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from envloom._batch.batch import Batch, core_of
from envloom._runner.inspection import Has
from envloom._runner.operations import IsWrapped
from envloom._util.errors import UsageError


def render(envs: Batch, render_mode: str | None) -> list[Any]:
    """The result of each env's ``render()``, or a picture if the envs have no render mode."""
    if render_mode in (None, "rgb_array"):
        try:
            return list(envs.render())  # unlike a call, this is known to change no env
        except UsageError:  # the pictures may differ in size, or not be uint8
            if render_mode is None:
                raise
    return envs.call("render")


def call(
    envs: Batch, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], ids: list[int] | None
) -> list[Any]:
    if "env_ids" in kwargs:
        raise UsageError(f"the batch takes env_ids for itself: pass it to {name}() by position")
    return envs.call(name, *args, env_ids=ids, **kwargs)


def set_attr(envs: Batch, name: str, value: Any, ids: Sequence[int]) -> None:
    """As ``Batch.set_attr``, but an attribute that no layer has is made on the outermost one."""
    try:
        envs.set_attr(name, value, ids)
    except AttributeError:
        if len(ids) == 1:
            envs.call("__setattr__", name, value, env_ids=ids)
            envs.set_attr(name, value, ids)  # so that the batch sets it again after a restart
        else:  # some of the envs may have it
            for i in ids:
                set_attr(envs, name, value, [i])


def first_attr(envs: Batch, name: str, default: Any) -> Any:
    """An attribute of env 0, or ``default`` if the env has none or the batch is a served one."""
    try:
        return envs.get_attr(name, [0])[0]
    except (AttributeError, UsageError):
        return default


def has(envs: Batch, name: str, ids: Sequence[int]) -> list[bool]:
    """Whether each env has an attribute. The envs of a served batch have none."""
    core = core_of(envs)
    core.at_rest(ids)
    return (
        core.ask(ids, Has(name)) if core.description["backend"] != "remote" else [False] * len(ids)
    )


def is_wrapped(envs: Batch, kind: type, ids: Sequence[int]) -> list[bool]:
    core = core_of(envs)
    try:
        return core.ask(ids, IsWrapped(f"{kind.__module__}.{kind.__qualname__}"))
    except UsageError:  # a served batch cannot be asked, but it names the layers of env 0
        core.at_rest(ids)
        return [kind.__name__ in core.description.get("layers", ())] * len(ids)
