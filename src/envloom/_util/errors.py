"""The errors that envloom raises."""

from __future__ import annotations

import traceback as tracebacks
from typing import Any


class UsageError(ValueError):
    """A call was wrong: a bad argument or action, or a call that is not allowed just now.

    No env has moved, so the batch goes on as if the call had not been made. This is a kind of
    `ValueError`.

    Example:
        >>> envs = envloom.make_vec("Taxi-v4", 2, seed=0, backend="serial")
        >>> _ = envs.reset()
        >>> try:
        ...     envs.step([0, 7])
        ... except envloom.UsageError as error:
        ...     print(error)
        env 1: action must lie in Discrete(6), got 7
        >>> envs.step([0, 1]).episode_length.tolist()
        [1, 1]
        >>> envs.close()
    """


class EnvError(RuntimeError):
    """An env raised, returned what does not fit its space, ended its process or passed `timeout`.

    Other envs of the batch may have moved, and their rows are lost. Call `reset()` or `load()` to
    use the batch again. To go on without an error, pass `on_fault="restart"` to `make_vec`.

    Args:
        env_id: The index of the env in its batch.
        cause: What happened, in one line.
        traceback: The env's own traceback, as text.

    Attributes:
        env_id: The index of the env at fault.
        cause: What happened, in one line.
        traceback: The env's own traceback. After a crash or a timeout, it is the Python stack at
            that moment. It is `""` where there is none.

    Example:
        >>> import gymnasium as gym
        >>> class Broken(gym.Wrapper):
        ...     def step(self, action):
        ...         raise OSError("the simulator is gone")
        >>> envs = envloom.make_vec("Taxi-v4", 1, wrappers=[Broken], backend="serial")
        >>> _ = envs.reset()
        >>> try:
        ...     envs.step([0])
        ... except envloom.EnvError as error:
        ...     print(error.env_id, error.cause)
        0 raised in step(): OSError: the simulator is gone
        >>> envs.close()
    """

    def __init__(self, env_id: int, cause: str, traceback: str = "") -> None:
        super().__init__(f"env {env_id} {cause}\n\n{traceback}".rstrip())
        self.env_id = env_id
        self.cause = cause
        self.traceback = traceback

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.env_id, self.cause, self.traceback)


class CheckpointError(RuntimeError):
    """A batch cannot be saved exactly, or a checkpoint cannot be loaded into this batch.

    The message says why, and names the env and the attribute where one is to blame. The batch goes
    on as it was, unless the message says that it needs a reset.

    Example:
        >>> with envloom.make_vec("Taxi-v4", 2, backend="serial") as envs:
        ...     try:
        ...         envs.load_state_dict({"weights": [1, 2]})
        ...     except envloom.CheckpointError as error:
        ...         print(error)
        expected what state_dict() returned, got {'weights': [1, 2]}
    """


class BadValue(Exception):
    """A value does not fit its space, or cannot be pickled.

    It never reaches the user. The code that knows which env or argument the value came from turns
    it into an ``EnvError`` or a ``UsageError``.
    """

    def __init__(self, message: str, index: tuple[int, ...] = ()) -> None:
        super().__init__(message)
        self.index = index  # of the first bad element, where one is to blame


def summary(error: BaseException) -> str:
    """The type and message of an exception."""
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__


def traceback_of(error: BaseException) -> str:
    """The text that Python would print for an exception."""
    return "".join(tracebacks.format_exception(error))
