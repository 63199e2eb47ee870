"""What the machine offers this process: cores, memory, packages and environment variables."""

from __future__ import annotations

import contextlib
import importlib.util
import math
import os
import sys
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path

from envloom._util import ranks
from envloom._util.affinity import allowed_cores, unbinding
from envloom._util.errors import UsageError

WINDOWS = sys.platform == "win32"

_CGROUPS = Path("/sys/fs/cgroup")
_PROCESSES = Path("/proc")
_SURELY_FREE = 16 * 2**20  # bytes; to ask the system about less would slow a small rollout


def usable_cores() -> int:
    """The cores that this process may use, or its share of them if it is one rank of several."""
    cores = _cores_of(0)
    share = ranks.slurm_cores(cores) or cores
    if local := ranks.local():
        count, launcher = local
        # The launcher has what all its ranks have together. So a rank that has been given its own
        # part of that, by affinity or by a quota, does not divide that part again.
        with contextlib.suppress(OSError):
            if allowed_cores() <= allowed_cores(launcher):
                _warn_if_bound(launcher)
                together = _cores_of(launcher)
                share = min(together, ranks.slurm_cores(together) or together) // count
    return max(min(cores, share), 1)


def _cores_of(pid: int) -> int:
    """The cores in a process's affinity mask, or fewer if its container has a quota."""
    cores = len(allowed_cores(pid))
    for folder in _cgroup_folders("cpu", pid):
        quota = _numbers(folder / "cpu.max") or [
            *_numbers(folder / "cpu.cfs_quota_us"),
            *_numbers(folder / "cpu.cfs_period_us"),
        ]
        if len(quota) == 2:  # "max" and -1, for no quota, are not read as numbers
            cores = min(cores, math.ceil(quota[0] / quota[1]))
    return cores


def _warn_if_bound(launcher: int) -> None:
    """torchrun imports torch, so OpenMP binds it too. Its earlier cores are then past finding."""
    if "TORCHELASTIC_RUN_ID" in os.environ and unbinding(ranks.variables_of(launcher)):
        warnings.warn(
            f"OpenMP has bound torchrun itself, so all its ranks and their workers share the cores "
            f"{sorted(allowed_cores(launcher))}: unset OMP_PROC_BIND and OMP_PLACES for torchrun",
            RuntimeWarning,
            stacklevel=1,
        )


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


def _cgroup_folders(controller: str, pid: int = 0) -> Iterator[Path]:
    """A process's control group and those above it, in cgroup v1 or v2."""
    for line in _text(_PROCESSES / str(pid or "self") / "cgroup").splitlines():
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


def process_status(pid: int) -> list[bytes]:
    """The fields of ``/proc/PID/stat`` from the state on. Empty if there is no such file."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return []
