"""The errors that envloom raises."""

from __future__ import annotations

import traceback as tracebacks
from typing import Any


class UsageError(ValueError):
    """A call was wrong. No env moved, and the batch goes on as if it had not been made."""


class EnvError(RuntimeError):
    """An env raised, broke its space, ended its process or passed ``timeout``.

    ``reset()`` makes the batch usable again.

    Attributes:
        env_id: The env at fault.
        cause: What happened, in a line.
        traceback: The env's own traceback, or ``""`` where there is none.
    """

    def __init__(self, env_id: int, cause: str, traceback: str = "") -> None:
        super().__init__(f"env {env_id} {cause}\n\n{traceback}".rstrip())
        self.env_id = env_id
        self.cause = cause
        self.traceback = traceback

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.env_id, self.cause, self.traceback)


class CheckpointError(RuntimeError):
    """A state cannot be saved exactly, or loaded. The batch goes on as it was."""


class BadValue(Exception):
    """A value does not fit its space. Whoever knows the env turns it into a public error."""

    def __init__(self, message: str, index: tuple[int, ...] = ()) -> None:
        super().__init__(message)
        self.index = index  # of the first bad element, where one is to blame


def summary(error: BaseException) -> str:
    """The type and message of an exception."""
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__


def traceback_of(error: BaseException) -> str:
    """The text that Python would print for an exception."""
    return "".join(tracebacks.format_exception(error))
