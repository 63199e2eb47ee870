"""What a policy gives back, and the checks that every collector makes around a policy."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

from envloom._batch.vec_env import VecEnv
from envloom._data.step import Step
from envloom._util.errors import UsageError

Policy: TypeAlias = Callable[[Step], Any]


class Decision:
    """A policy's actions, with whatever else ``rollout`` should keep of that moment.

    Args:
        actions: As for ``VecEnv.step``.
        extras: Arrays, or dicts and tuples of them, whose first axis has a row for each action:
            log-probabilities, values, a recurrent state. They are copied, without gradients.
    """

    __slots__ = ("actions", "extras")

    def __init__(self, actions: Any, **extras: Any) -> None:
        self.actions, self.extras = actions, extras

    def __repr__(self) -> str:
        return f"Decision({', '.join(['actions', *self.extras])})"


def check_players(caller: str, envs: Any, policy: Any) -> None:
    if not isinstance(envs, VecEnv):
        raise UsageError(f"{caller} needs a batch from make_vec, got {envs!r:.80}")
    check_policy(policy)


def check_policy(policy: Any) -> None:
    if not callable(policy):
        raise UsageError(f"policy must be a function from a Step to actions, got {policy!r:.80}")


def meddling() -> UsageError:
    return UsageError(
        "the policy stepped or reset the batch that it is playing, so steps would be missing: "
        "give it another batch to look ahead with"
    )
