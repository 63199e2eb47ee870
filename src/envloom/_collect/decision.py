"""What a policy returns, and how ``rollout`` and ``evaluate`` call one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from envloom._batch.core import BatchCore
from envloom._batch.vec_env import VecEnv
from envloom._data.step import Step
from envloom._multi.actions import Acting
from envloom._multi.agent_step import AgentStep
from envloom._multi.multi_env import MultiEnv
from envloom._util.errors import UsageError

Policy: TypeAlias = Callable[[Step], Any]
Policies: TypeAlias = Callable[[AgentStep], Any] | Mapping[str, Callable[[AgentStep], Any]]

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


def decide(
    policy: Callable[[Any], Any], running: Step, core: BatchCore
) -> tuple[Any, dict[str, Any]]:
    """Shows the policy the rows that await an action, and returns its actions and its extras."""
    moves = core.status.moves
    result = policy(running)
    if core.status.moves != moves:
        raise UsageError(
            "the policy stepped or reset the batch that it is playing, so steps would be missing: "
            "give it another batch to look ahead with"
        )
    return (result.actions, result.extras) if isinstance(result, Decision) else (result, _NO_EXTRAS)


def decide_by_group(
    policies: Policies, groups: Sequence[Acting], core: BatchCore
) -> Iterator[tuple[Acting, Any, dict[str, Any]]]:
    """As ``decide``, for each group in which some agent must act."""
    for acting in groups:
        if not len(acting.position):
            continue
        name = acting.known.name
        policy = policies.get(name) if isinstance(policies, Mapping) else policies
        if policy is None:
            raise UsageError(f"there is no policy for the group {name!r}")
        yield acting, *decide(policy, AgentStep(acting.rows, acting.known.reader), core)


def check_batch(caller: str, envs: Any) -> None:
    if not isinstance(envs, VecEnv | MultiEnv):
        raise UsageError(f"{caller} needs a batch from make_vec or make_multi, got {envs!r:.80}")


def check_policy(policy: Any, envs: Any = None) -> None:
    """For a batch with several agents, there may be a policy for each group."""
    by_group = isinstance(envs, MultiEnv) and isinstance(policy, Mapping)
    if not all(map(callable, policy.values() if by_group else [policy])):
        raise UsageError(f"policy must be a function from a Step to actions, got {policy!r:.80}")
    if by_group and any((groups := envs.groups).values()):
        if unknown := [name for name in policy if name not in groups]:
            raise UsageError(f"there is no group {unknown[0]!r}: the groups are {list(groups)}")
        if missing := [name for name in groups if name not in policy]:
            raise UsageError(f"there is no policy for the group {missing[0]!r}")
