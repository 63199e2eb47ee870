"""``rollout``: runs a policy on a batch, with the collector that fits the batch."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable
from typing import Any, overload

from envloom._batch.batch import core_of
from envloom._batch.vec_env import VecEnv
from envloom._collect.agent_rollout import AgentCollector, AgentRollout
from envloom._collect.buffer import bytes_per_step
from envloom._collect.collectors import Collector, OverlappingCollector
from envloom._collect.decision import Policies, check_batch, check_policy
from envloom._collect.rollout import Rollout
from envloom._data.array_types import Library, Obs
from envloom._data.step import Step
from envloom._multi.multi_env import MultiEnv
from envloom._util.arguments import flag, positive
from envloom._util.errors import UsageError
from envloom._util.machine import require_rollout_memory

_NO_OVERLAP = (
    "overlap=True has no effect on a batch that updates its normalizer: each half would be "
    "normalised before the other is known, which gives other numbers"
)


@overload
def rollout(
    envs: VecEnv[Library, Obs],
    policy: Callable[[Step[Library, Obs]], Any],
    steps: int | None = None,
    *,
    overlap: bool = False,
) -> Rollout[Library, Obs]: ...
@overload
def rollout(
    envs: MultiEnv, policy: Policies, steps: int | None = None, *, overlap: bool = False
) -> dict[str, AgentRollout]: ...
def rollout(
    envs: VecEnv | MultiEnv, policy: Any, steps: int | None = None, *, overlap: bool = False
) -> Any:
    """Runs a policy on a batch, and returns the transitions as `[T, N, ...]` arrays.

    It continues from the batch's latest step and resets nothing itself, so two rollouts in a row
    lose no transition.

    If the policy raises, or returns actions or extras that are refused, each env stays where its
    last good step left it. If any step was taken, the exception has an attribute `rollout` with
    the steps so far.

    Args:
        envs: A batch that has been reset.
        policy: A function that takes `step.running`, the `Step` of the envs that await an action,
            and returns their actions or a `Decision`. With several agents it is called for each
            group in which some must act, and may be a dict with a function for each group.
        steps: `T`, the length of the time axis. With `autoreset=False` you may leave it out, to
            run every episode to its end.
        overlap: If true, one half of the envs steps while the policy decides for the other half.
            This is faster if the policy mostly waits, as it does for a GPU. The result is the
            same, provided that each action depends only on its own row. A batch without worker
            processes, or with several agents, ignores this argument. So does one that updates its
            own `normalizer`, with a warning.

    Returns:
        A `Rollout`. With several agents, a dict with an `AgentRollout` for each group.

    Raises:
        UsageError: The batch has no env that awaits an action, the rollout cannot fit in memory,
            or the policy returned something invalid or stepped the batch itself.
        EnvError: An env failed, and the batch does not have `on_fault="restart"`.

    Example:
        >>> with envloom.make_vec("CartPole-v1", 4, seed=0, backend="serial") as envs:
        ...     _ = envs.reset()
        ...     data = envloom.rollout(envs, lambda step: step.obs[:, 2] > 0, steps=16)
        >>> data.obs.shape, data.reward.shape
        ((16, 4, 4), (16, 4))
    """
    check_batch("rollout", envs)
    check_policy(policy, envs)
    steps, overlap = None if steps is None else positive(steps, "steps"), flag(overlap, "overlap")
    autoreset = core_of(envs).description["autoreset"]
    if autoreset and steps is None:
        raise UsageError("with autoreset=True a rollout has no end of its own: pass steps=")
    longest = steps if autoreset else None  # otherwise the episodes may end long before `steps`
    if isinstance(envs, MultiEnv):
        agents = AgentCollector(envs, policy, steps)
        if longest:
            require_rollout_memory(longest, agents.bytes_per_step())
        return _run(agents, lambda: agents.time, agents.result, steps)
    if longest:
        require_rollout_memory(longest, bytes_per_step(envs.num_envs, core_of(envs).reader))
    overlaps = overlap and envs.worker_pids and envs.num_envs > 1
    if overlaps and envs.normalizer is not None and not envs.normalizer.is_frozen:
        warnings.warn(_NO_OVERLAP, RuntimeWarning, stacklevel=2)
        overlaps = False
    collector = (OverlappingCollector if overlaps else Collector)(envs, policy, steps)
    buffer, extras = collector.buffer, collector.extras
    return _run(
        collector, buffer.__len__, lambda n: Rollout(buffer, n, extras, envs.observe()), steps
    )


def _run(
    collector: Collector | AgentCollector,
    taken: Callable[[], int],
    result: Callable[[int], Any],
    steps: int | None,
) -> Any:
    """``taken`` counts the steps so far, and ``result`` makes a rollout of a given length."""
    try:
        collector.run()
    except Exception as error:
        error.add_note(f"at step {taken()} of a rollout")
        if taken() and collector.has_every_step():
            # A broken batch cannot be observed, and a frozen exception takes no new attribute.
            with contextlib.suppress(UsageError, AttributeError):
                error.rollout = result(taken())  # type: ignore[attr-defined]
        raise
    return result(steps or taken())
