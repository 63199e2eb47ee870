"""Checks ``ray_options``. It does not import Ray, so it can run for any back end."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from envloom._util.errors import UsageError
from envloom._util.machine import installed

# Ray's options that say where an actor runs and with what. The others would break its protocol.
_FOR_ACTORS = (
    "num_cpus",
    "num_gpus",
    "memory",
    "resources",
    "accelerator_type",
    "label_selector",
    "scheduling_strategy",
    "runtime_env",
)
_OWN = ("start_timeout", "direct")


@dataclass(frozen=True)
class RayOptions:
    """The checked ``ray_options``, and ``workers``.

    Attributes:
        actor: The options that are passed to Ray for each actor.
        start_timeout: If ``None``, a batch that the live nodes cannot hold is refused at once.
    """

    actor: dict[str, Any]
    start_timeout: float | None
    direct: bool
    workers: int | None


def checked_options(given: Any, backend: str, workers: int | None) -> RayOptions | None:
    """Raises ``UsageError`` for a bad option. Returns ``None`` for any back end but Ray."""
    if backend != "ray":
        if given is not None:
            raise UsageError(f'ray_options needs backend="ray", got backend={backend!r}')
        return None
    if not installed("ray"):
        raise UsageError('backend="ray" needs the extra envloom[ray]')
    if given is not None and not isinstance(given, Mapping):
        raise UsageError(f"ray_options must be a dict, got {given!r:.80}")
    actor = dict(given or {})
    for name in actor:
        if name not in _FOR_ACTORS + _OWN:
            raise UsageError(f"ray_options takes {', '.join(_FOR_ACTORS + _OWN)}; got {name!r}")
    actor = {name: value for name, value in actor.items() if value is not None}
    for name in ("num_cpus", "num_gpus", "memory", "start_timeout"):
        _require_amount(actor.get(name, 0), name)
    resources = actor.get("resources", {})
    if not isinstance(resources, Mapping):
        raise UsageError(f"ray_options: resources must be a dict, got {resources!r:.80}")
    for name, amount in resources.items():
        _require_amount(amount, f"the resource {name!r}")
    if resources:
        actor["resources"] = dict(resources)
    seconds, direct = actor.pop("start_timeout", None), actor.pop("direct", True)
    if not isinstance(direct, bool):
        raise UsageError(f"ray_options: direct must be True or False, got {direct!r:.80}")
    return RayOptions(actor, seconds, direct, None if workers is None else int(workers))


def _require_amount(value: Any, name: str) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) >= 0:
        raise UsageError(f"ray_options: {name} must be a number of 0 or more, got {value!r:.80}")
