"""This process's place in a job of torchrun, SLURM or MPI, from the variables that those set."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

_RANK = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")  # innermost launcher first
_LOCAL_SIZE = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
_JOB = ("MASTER_ADDR", "MASTER_PORT", "PMIX_NAMESPACE", "SLURM_JOB_ID", "SLURM_STEP_ID")


def rank() -> int | None:
    return next((found for name in _RANK if (found := _number(name)) is not None), None)


def job() -> str:
    """A text that the ranks of one job on this machine share, and those of another do not."""
    found = local()
    names = [os.environ.get(name) for name in _JOB]
    return repr(names if any(names) or not found else found[1])


def local() -> tuple[int, int] | None:
    """How many ranks torchrun or mpirun has started on this machine, and that launcher's id."""
    for name in _LOCAL_SIZE:
        if (count := _number(name) or 0) > 1:
            pid = os.getppid()
            with contextlib.suppress(OSError):
                while name in variables_of(pid):  # a wrapper script, or the rank that forked us
                    pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
            return count, pid
    return None


def slurm_tasks() -> int:
    """How many tasks ``srun`` has started on this machine. A batch script is only one."""
    node = _number("SLURM_NODEID") or 0
    listed = os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")  # such as "8(x2),4"
    for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", listed):
        if (node := node - int(nodes or 1)) < 0:
            return int(tasks)
    return 1


def slurm_cores(on_machine: int) -> int | None:
    """The cores that SLURM means one of several tasks to have, whether or not it binds them."""
    if (tasks := slurm_tasks()) < 2:
        return None
    each = _number("SLURM_CPUS_PER_TASK") or (_number("SLURM_CPUS_ON_NODE") or on_machine) // tasks
    return max(each, 1)


def variables_of(pid: int) -> dict[str, str]:
    """The environment with which a process started. Empty if it cannot be read."""
    try:
        entries = Path(f"/proc/{pid}/environ").read_text(errors="replace").split("\0")
    except OSError:
        return {}
    return dict(entry.partition("=")[::2] for entry in entries)


def _number(name: str) -> int | None:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else None
