"""Operations that look at an attribute of an env, by a dotted name such as ``"ale.lives"``.

They are no changes, so no journal or checkpoint holds them. That is why ``Call`` takes no dotted
name: a checkpoint could reach any code by one.
"""

from __future__ import annotations

import contextlib
import functools
from dataclasses import dataclass
from typing import Any

from envloom._envs.layers import layers, owner
from envloom._runner.env_state import EnvState
from envloom._runner.operations import EnvOperation
from envloom._util.errors import BadValue, UsageError
from envloom._util.frozen import Frozen, freeze_result


@dataclass(slots=True)
class Has(EnvOperation):
    """Whether some layer has the attribute. Nothing is copied."""

    name: str

    def _perform(self, state: EnvState) -> Frozen:
        try:
            found = hasattr(owner(state.env, self.name), self.name)
        except AttributeError:
            found = False
        return freeze_result(found, self.name)


@dataclass(slots=True)
class Inspect(EnvOperation):
    """Gives the attribute's kind, and for a value also a copy of it.

    A ``"method"`` is what ``Call`` finds by the last name alone, and any other callable is a
    ``"query"``. An ``"object"`` is a layer, whose copy is often a new env, or what cannot be
    copied. All else is a ``"value"``.
    """

    path: str

    def _perform(self, state: EnvState) -> Frozen:
        holder, name = _holder(state, self.path)
        value, kind = getattr(holder, name), "object"
        if callable(value):
            kind = "query"
            with contextlib.suppress(AttributeError):
                kind = "method" if owner(state.env, name) is holder else kind
        elif not any(value is layer for layer in layers(state.env)):
            with contextlib.suppress(BadValue):
                return freeze_result(("value", value), self.path)
        return freeze_result((kind, None), self.path)


@dataclass(slots=True)
class Query(EnvOperation):
    """Calls a method that takes no arguments, and is trusted to change nothing."""

    path: str

    def _perform(self, state: EnvState) -> Frozen:
        holder, name = _holder(state, self.path)
        if name in ("reset", "step", "close"):
            raise UsageError(f"{self.path}() would go behind the batch's back")
        return freeze_result(getattr(holder, name)(), f"the result of {self.path}()")


def _holder(state: EnvState, path: str) -> tuple[Any, str]:
    """The object that has the last name of a path, and that name."""
    state.sync_wrappers()
    names = path.split(".")
    return functools.reduce(getattr, names[:-1], owner(state.env, names[0])), names[-1]
