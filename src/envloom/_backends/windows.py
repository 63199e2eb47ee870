"""What a batch cannot have on Windows, where there are no worker processes."""

from __future__ import annotations

import warnings

from envloom._runner.plan import Plan
from envloom._util.errors import UsageError

_MISSING = "worker processes, which envloom does not have on Windows"


def refuse_workers(backend: str, plan: Plan) -> None:
    """Refuses the arguments that only workers can honour."""
    if backend in ("process", "ray"):
        raise UsageError(
            f'backend="{backend}" needs {_MISSING}: use backend="auto", or run under WSL'
        )
    if plan.timeout is not None:
        raise UsageError(f"timeout needs {_MISSING}: leave it out, or run under WSL")


def warn_of_serial(plan: Plan, workers: int | None, has_worker_init: bool) -> None:
    """Says which arguments mean less, now that ``"auto"`` has had to take the serial back end."""
    effects = {
        f"workers={workers} has no effect": min(workers or 1, plan.num_envs) > 1,
        'on_fault="restart" cannot survive a crash': plan.restart,
        "worker_init runs here": has_worker_init,
    }
    if found := [effect for effect, applies in effects.items() if applies]:
        warnings.warn(
            f"the envs run in this process, for want of {_MISSING}. So {', and '.join(found)}. "
            'Pass backend="serial" to accept that',
            RuntimeWarning,
            stacklevel=2,
        )
