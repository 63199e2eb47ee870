"""What the machine offers this process: cores, memory, packages and environment variables."""

from __future__ import annotations

import contextlib
import importlib.util
import math
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from envloom._util.errors import UsageError

WINDOWS = sys.platform == "win32"

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_SURELY_FREE = 16 * 2**20  # bytes; to ask the system about less would slow a small rollout


def usable_cores() -> int:
    """The cores in this process's affinity mask, or fewer if its container has a quota."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    for folder in _cgroup_folders("cpu"):
        quota = _numbers(folder / "cpu.max") or [
            *_numbers(folder / "cpu.cfs_quota_us"),
            *_numbers(folder / "cpu.cfs_period_us"),
        ]
        if len(quota) == 2:  # "max" and -1, for no quota, are not read as numbers
            cores = min(cores, math.ceil(quota[0] / quota[1]))
    return max(cores, 1)


def available_memory() -> int:
    """Bytes that can still be allocated, on the machine and within a container's limit."""
    if WINDOWS:
        import psutil

        return int(psutil.virtual_memory().available)
    free = _entry(Path("/proc/meminfo"), "MemAvailable:") * 1024
    free = free or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for folder in _cgroup_folders("memory"):
        for limit in _numbers(folder / "memory.max") or _numbers(folder / "memory.limit_in_bytes"):
            # Not the group's whole usage: that counts page cache, which the kernel gives up.
            stat = folder / "memory.stat"
            free = min(free, limit - (_entry(stat, "anon") or _entry(stat, "total_rss")))
    return max(free, 0)


def resident_memory() -> int:
    """Bytes that this process holds, or where that cannot be read, the most it has held."""
    if WINDOWS:
        import psutil

        return int(psutil.Process().memory_info().rss)
    pages = _numbers(Path("/proc/self/statm"))
    if pages:
        return pages[1] * os.sysconf("SC_PAGE_SIZE")
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def require_memory(num_envs: int, per_env: float, available: int) -> None:
    if num_envs * per_env > available:
        raise UsageError(
            f"{num_envs:,} envs need at least {_size(num_envs * per_env)} of memory "
            f"({_size(per_env)} each), and {_size(available)} is available: lower num_envs"
        )


def require_rollout_memory(steps: int, per_step: int) -> None:
    if steps * per_step > _SURELY_FREE and steps * per_step > (available := available_memory()):
        raise UsageError(
            f"a rollout of {steps:,} steps needs at least {_size(steps * per_step)} of memory "
            f"({_size(per_step)} a step), and {_size(available)} is available: lower steps, and "
            "call rollout again to go on"
        )


def _size(amount: float) -> str:
    for unit in ("KiB", "MiB", "GiB", "TiB"):
        amount /= 1024
        if amount < 1024 or unit == "TiB":
            break
    return f"{amount:,.1f} {unit}"


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """This process's control group and those above it, in cgroup v1 or v2."""
    for line in _text(_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                yield _CGROUPS / controllers / folder


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _numbers(path: Path) -> list[int]:
    return [int(word) for word in _text(path).split() if word.isdigit()]


def _entry(path: Path, key: str) -> int:
    """The number after ``key`` in a file of "key number" lines, or 0."""
    lines = (line.split() for line in _text(path).splitlines())
    return next((int(words[1]) for words in lines if words[:1] == [key]), 0)


def installed(module: str) -> bool:
    """Whether a module can be imported. A mere folder of that name does not count."""
    spec = importlib.util.find_spec(module)
    return spec is not None and spec.origin is not None


@contextlib.contextmanager
def environment(settings: Mapping[str, str]) -> Iterator[None]:
    """Sets these environment variables for a while."""
    before = {name: os.environ.get(name) for name in settings}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
