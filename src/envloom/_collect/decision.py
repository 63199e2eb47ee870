"""What a policy returns, and how ``rollout`` and ``evaluate`` call one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

from envloom._batch.core import BatchCore
from envloom._batch.vec_env import VecEnv
from envloom._data.rows import Rows
from envloom._data.step import Step
from envloom._util.errors import UsageError

Policy: TypeAlias = Callable[[Step], Any]

_NO_EXTRAS: dict[str, Any] = {}


class Decision:
    """A policy's actions, together with other values that `rollout` should store for each step.

    A policy that has nothing more to store can return its actions alone.

    Args:
        actions: One action for each env that the policy saw, in any form that `VecEnv.step` takes.
        **extras: Values such as log-probabilities, value estimates or a recurrent state. Each is
            an array, or dicts and tuples of arrays, with one row for each env on the first axis.
            `rollout` copies them at once, without their gradients, and returns them in
            `Rollout.extras`. `evaluate` ignores them.

    Attributes:
        actions: The actions, as they were given.
        extras: A dict of the extras, as they were given.

    Example:
        >>> def policy(step):
        ...     angle = step.obs[:, 2]
        ...     return envloom.Decision(angle > 0, value=-np.abs(angle))
        >>> with envloom.make_vec("CartPole-v1", 2, backend="serial") as envs:
        ...     _ = envs.reset()
        ...     data = envloom.rollout(envs, policy, steps=5)
        >>> data.extras["value"].shape
        (5, 2)
    """

    __slots__ = ("actions", "extras")

    def __init__(self, actions: Any, **extras: Any) -> None:
        self.actions, self.extras = actions, extras

    def __repr__(self) -> str:
        return f"Decision({', '.join(['actions', *self.extras])})"


def decide(policy: Policy, running: Rows, core: BatchCore) -> tuple[Any, dict[str, Any]]:
    """Shows the policy the rows that await an action, and returns its actions and its extras."""
    moves = core.status.moves
    result = policy(Step(running, core.reader))
    if core.status.moves != moves:
        raise UsageError(
            "the policy stepped or reset the batch that it is playing, so steps would be missing: "
            "give it another batch to look ahead with"
        )
    return (result.actions, result.extras) if isinstance(result, Decision) else (result, _NO_EXTRAS)


def check_batch(caller: str, envs: Any) -> None:
    if not isinstance(envs, VecEnv):
        raise UsageError(f"{caller} needs a batch from make_vec, got {envs!r:.80}")


def check_policy(policy: Any) -> None:
    if not callable(policy):
        raise UsageError(f"policy must be a function from a Step to actions, got {policy!r:.80}")
