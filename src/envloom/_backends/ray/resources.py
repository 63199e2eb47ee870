"""What each actor asks of the cluster, and whether the cluster has it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import ray

from envloom._backends.ray.options import RayOptions
from envloom._util.errors import UsageError


def actor_options(options: RayOptions, local: bool) -> dict[str, Any]:
    """Adds the defaults. On envloom's own Ray no CPU is reserved, so batches share the cores."""
    return {"num_cpus": 0 if local else 1, "scheduling_strategy": "SPREAD", **options.actor}


def worker_count(options: RayOptions, actor: Mapping[str, Any], num_envs: int) -> int:
    """``workers``, or by default as many as the nodes hold, and at most one for each CPU."""
    wanted = _demand(actor)
    known = ray.nodes()  # type: ignore[no-untyped-call]
    nodes = [node["Resources"] for node in known if node["Alive"]]
    count = options.workers or max(1, _room(nodes, wanted | {"CPU": max(1, wanted.get("CPU", 0))}))
    count = int(min(count, num_envs))
    if options.start_timeout is None and (room := _room(nodes, wanted)) < count:
        raise UsageError(
            f"the Ray cluster has room for {room:g} of the {count} workers: each needs "
            f"{_listed(wanted, wanted)}, and its {len(nodes)} nodes have "
            f"{_listed(ray.cluster_resources(), wanted)} in all. Lower workers or ray_options; or, "
            'to wait for the cluster to grow, pass ray_options={"start_timeout": seconds}'
        )
    return count


def shortage(actor: Mapping[str, Any], seconds: float) -> str:
    """The message for an actor that has not started in time."""
    wanted = _demand(actor) or {"CPU": 0}
    free, total = ray.available_resources(), ray.cluster_resources()
    return (
        f"Ray did not start its actor within {seconds:g} s. It needs {_listed(wanted, wanted)}; "
        f"the cluster has {_listed(total, wanted)}, of which {_listed(free, wanted)} is free. "
        "Close other batches, lower workers or num_cpus, or raise start_timeout in ray_options"
    )


def _demand(actor: Mapping[str, Any]) -> dict[str, float]:
    """What one actor reserves, by Ray's names for the resources."""
    wanted = {
        "CPU": actor["num_cpus"],
        "GPU": actor.get("num_gpus"),
        "memory": actor.get("memory"),
        **actor.get("resources", {}),
    }
    if "accelerator_type" in actor:
        wanted[f"accelerator_type:{actor['accelerator_type']}"] = 0.001  # as Ray counts it
    return {name: amount for name, amount in wanted.items() if amount}


def _room(nodes: list[dict[str, float]], wanted: Mapping[str, float]) -> float:
    """How many such actors the nodes would hold if they were idle."""
    if not wanted:
        return math.inf
    return sum(
        min(math.floor(node.get(name, 0) / amount + 1e-9) for name, amount in wanted.items())
        for node in nodes
    )


def _listed(amounts: Mapping[str, float], names: Mapping[str, float]) -> str:
    return ", ".join(f"{name}={amounts.get(name, 0):g}" for name in names)
