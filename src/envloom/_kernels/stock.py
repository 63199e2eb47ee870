"""The base class of the built-in kernels, each of which stands in for a real env's ``step``."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from envloom._kernels.kernel import Kernel, Unsupported
from envloom._util.errors import summary

# NumPy computes in float32 if a float32 meets a Python number, and in float64 if it meets one of
# its own 64-bit scalars. So a parameter's type is part of the equations.
PYTHON_NUMBERS = (float, int, bool)
NUMPY_NUMBERS = (np.float64, np.int64)
_LARGEST = 1e30  # beyond it, Python's `**` and `math` may raise where compiled code goes on
_LARGEST_INT = 2**17  # so that a product of three is exact as a float too


class Alone(enum.Enum):
    """What steps an env whose state must be back in the real env after every step."""

    KERNEL = enum.auto()  # copying the state in and out takes less time than the env's own step
    PYTHON = enum.auto()  # that takes longer, so the env's own step runs, with `Stock.methods`
    ITSELF = enum.auto()  # a user's kernel, whose env's own step runs it and keeps its time limit


class Stock:
    """A kernel for some real envs, with the code that copies state between the two.

    The real env stays the owner: its own ``reset`` takes every seed and option, and calls, pictures
    and checkpoints all use it. One instance serves all envs with the same sizes, so it keeps no
    state. In the methods, ``env`` is unwrapped and ``record`` is a scalar record.

    The kernel's ``step`` may raise ``Unsupported`` if it has not changed anything yet. The real env
    then takes that step.

    Attributes:
        name: What ``describe()`` gives as ``kernel``.
        kernel: ``None`` if only some ``methods`` are compiled, and not the whole step. Its
            observation space lacks the shapeless leaves.
        alone: What steps an env that is not held, as under wrappers.
        steps_to_repay: About how many steps it takes to win back the cost of a ``read``.
    """

    name: str
    kernel: Kernel | None
    alone = Alone.KERNEL
    steps_to_repay = 8

    def verify(self, env: Any) -> None:
        """Tries the kernel against the installed original, with the help of ``probe``.

        It raises ``Unsupported`` at any difference, and leaves ``env`` as it is. Its verdict holds
        for the env's class. It is called often, so it should play only once in a process.
        """
        raise NotImplementedError

    def fastest_backend(self, num_envs: int) -> str:
        """The name of the back end on which this many held envs step fastest, on two cores."""
        return "process"

    def read(self, env: Any, record: Any) -> None:
        """Copies the env's state and parameters to the record. Raises ``Unsupported``."""
        raise NotImplementedError

    def read_episode(self, env: Any, record: Any) -> None:
        """As ``read``, when only the env's own ``reset`` has run since the last ``write``."""
        self.read(env, record)

    def read_reset(self, env: Any, record: Any) -> bool:
        """After a ``read``: copies what the kernel's ``reset`` needs, and says whether it can run.

        It then does each reset that is automatic or has a level, and has no options. Those are left
        to the real env if this or ``verify_reset`` raises ``Unsupported``.
        """
        return False

    def verify_reset(self, kind: type) -> None:
        """Tries the kernel's ``reset`` against that of this class, unless ``verify`` has."""

    def write(self, record: Any, env: Any) -> None:
        """Copies the record's state to the env, in the types that the env's own code leaves."""
        raise NotImplementedError

    def observation(self, row: Any, env: Any) -> Any:
        """A new observation as the env would return it, from a row that the kernel has filled."""
        return row.copy()

    def reward(self, value: float, record: Any) -> Any:
        """The last reward in the type that the env would give it, which a wrapper may depend on."""
        return value

    def texts(self, env: Any) -> list[Any]:
        """The shapeless leaves of the observation, which only a reset may change."""
        return []

    def folds(self, wrapper: Any) -> bool:
        """Whether the kernel's observation already is what this wrapper makes of the env's."""
        return False

    def methods(self, env: Any) -> dict[str, Callable[..., Any]]:
        """Faster versions of the env's methods, for its own ``step`` and ``reset`` to call.

        Each takes the env first, and must work on any env of its class, such as a deep copy. It
        reads the env anew at each call.
        """
        return {}


class InPlace(Stock):
    """A kernel whose step draws nothing, and changes the real env's own memory."""

    def watch(self, env: Any) -> Callable[[Any], bool]:
        """A quick test of whether ``read`` would still give what it has just given."""
        raise NotImplementedError

    def write(self, record: Any, env: Any) -> None:
        """There is nothing to copy."""


def read_checked(read: Callable[[Any, Any], Any], env: Any, record: Any) -> Any:
    """Runs a ``read``. An env that it cannot make sense of is ``Unsupported`` too."""
    try:
        return read(env, record)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise Unsupported(summary(error)) from None


def number(value: Any, name: str, kinds: Iterable[type] = PYTHON_NUMBERS + NUMPY_NUMBERS) -> float:
    """Returns a parameter as a float, if the kernel computes with it exactly as Python does."""
    if type(value) not in kinds:
        raise Unsupported(
            f"{name} must be a Python float, got the {type(value).__name__} {value!r:.80}"
        )
    if not abs(value) <= (_LARGEST if isinstance(value, float) else _LARGEST_INT):
        raise Unsupported(f"{name} is out of the kernel's range: {value!r:.80}")
    return float(value)
