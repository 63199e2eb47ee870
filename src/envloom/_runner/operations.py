"""What a back end can do to an env besides stepping and resetting it.

An operation is a small object that holds its arguments and knows how to run itself, so it can be
pickled and sent to wherever the env lives. This module has the ones that users ask for.
``recovery`` and ``saving`` have those that restarts and checkpoints need.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Final, Generic, TypeVar

from envloom._data.layout import UNROUNDED_ACTION
from envloom._envs.layers import layers, owner
from envloom._render.picture import picture
from envloom._runner.env_state import EnvState
from envloom._state.history import Change
from envloom._util.errors import BadValue, summary, traceback_of
from envloom._util.frozen import Frozen, freeze, freeze_result, thaw
from envloom._util.imports import module_of

if TYPE_CHECKING:
    from envloom._runner.runner import Runner

_Result = TypeVar("_Result", covariant=True)


class Lost(enum.Enum):
    LOST = 0


LOST: Final = Lost.LOST  # the result of an operation on an env that was lost with its worker


class Operation(Generic[_Result]):
    """Something to do to one env, which gives a ``_Result``."""

    __slots__ = ()
    runs_if_absent: ClassVar[bool] = False  # if false, the result for an absent env is LOST

    def prepare(self, runner: Runner) -> None:
        """Runs once in each runner, before the first env's ``run``."""

    def run(self, runner: Runner, state: EnvState) -> _Result:
        raise NotImplementedError


@dataclass(frozen=True)
class Failure:
    """An exception from ``call``, ``get_attr`` or ``set_attr``. It is no fault of the env."""

    error: Frozen
    summary: str
    traceback: str

    @staticmethod
    def of(error: BaseException) -> Failure:
        try:
            frozen = freeze(error, "error")
        except BadValue:
            frozen = None
        return Failure(frozen, summary(error), traceback_of(error))

    def exception(self) -> BaseException:
        """The env's own exception, or a ``RuntimeError`` with its text if it cannot be copied."""
        try:
            error: Any = thaw(self.error)
        except Exception:  # many exception classes cannot be made again from their args
            error = None
        return error if isinstance(error, BaseException) else RuntimeError(self.summary)


class EnvOperation(Operation[Frozen | Failure]):
    """An operation that a user asks for. It needs only the env, and no runner."""

    __slots__ = ()

    def run(self, runner: Runner, state: EnvState) -> Frozen | Failure:
        return self.apply(state)

    def apply(self, state: EnvState) -> Frozen | Failure:
        is_change = isinstance(self, Change)
        if is_change and (request := state.tracking.request) is not None:
            state.tracking.request = request._replace(events=request.events + 1)
        try:
            return state.run(self._perform, state) if is_change else self._perform(state)
        except Exception as error:
            return Failure.of(TypeError(error) if isinstance(error, BadValue) else error)

    def _perform(self, state: EnvState) -> Frozen:
        raise NotImplementedError


@dataclass(slots=True)
class SetOptions(EnvOperation, Change):
    options: Frozen

    def _perform(self, state: EnvState) -> None:
        state.settings.options = self.options


@dataclass(slots=True)
class SetAutoreset(EnvOperation, Change):
    autoreset: bool

    def _perform(self, state: EnvState) -> None:
        state.settings.autoreset = self.autoreset


@dataclass(slots=True)
class PinLevel(EnvOperation, Change):
    """Makes the next episode play this level. Only for a batch that has levels."""

    level: int

    def _perform(self, state: EnvState) -> None:
        assert state.draws is not None
        state.draws.pinned = self.level


@dataclass(slots=True)
class Call(EnvOperation, Change):
    name: str
    arguments: Frozen  # a pair of args and kwargs

    def _perform(self, state: EnvState) -> Frozen:
        args, kwargs = thaw(self.arguments)
        state.sync_wrappers()
        method = getattr(owner(state.env, self.name), self.name)
        if not callable(method):
            raise TypeError(f"{self.name!r} is not a method; read it with get_attr")
        state.tracking.edited |= self._may_edit(state)
        return freeze_result(method(*args, **kwargs), f"the result of {self.name}()")

    def _may_edit(self, state: EnvState) -> bool:
        """Of an env with a kernel, any other method changes only what a step or a reset does."""
        is_private = self.name.startswith("_") and not self.name.startswith("_get_")
        return is_private or self.name in ("set_wrapper_attr", *state.settings.attributes)


@dataclass(slots=True)
class GetAttr(EnvOperation):
    name: str

    def _perform(self, state: EnvState) -> Frozen:
        state.sync_wrappers()
        value = getattr(owner(state.env, self.name), self.name)
        return freeze_result(value, f"the attribute {self.name!r}")


@dataclass(slots=True)
class CheckAttr(EnvOperation):
    """Fails if ``SetAttr`` would find no such name."""

    name: str

    def _perform(self, state: EnvState) -> None:
        if self.name != UNROUNDED_ACTION:
            owner(state.env, self.name, to_set=True)


@dataclass(slots=True)
class SetAttr(EnvOperation, Change):
    name: str
    value: Frozen

    def _perform(self, state: EnvState) -> None:
        state.sync_wrappers()
        if self.name != UNROUNDED_ACTION:  # which is no attribute: the loop takes it from settings
            setattr(owner(state.env, self.name, to_set=True), self.name, thaw(self.value))
        state.tracking.copier = None
        state.settings.attributes.pop(self.name, None)
        state.settings.attributes[self.name] = self.value


class Render(EnvOperation):
    __slots__ = ()

    def _perform(self, state: EnvState) -> Frozen:
        state.sync_wrappers()
        state.tracking.rendered = True
        return freeze_result(picture(state.env), "the picture")


@dataclass(slots=True)
class IsWrapped(EnvOperation):
    """Whether some layer is an instance of the class with this module and qualified name."""

    name: str

    def _perform(self, state: EnvState) -> Frozen:
        kinds = (kind for layer in layers(state.env) for kind in type(layer).__mro__)
        found = any(f"{module_of(kind)}.{kind.__qualname__}" == self.name for kind in kinds)
        return freeze_result(found, self.name)
