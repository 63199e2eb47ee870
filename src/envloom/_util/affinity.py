"""The cores that this process may use, as they were before OpenMP bound the calling thread.

With ``OMP_PROC_BIND=true``, an OpenMP runtime divides the process's cores into *places*, and binds
the thread that loads it to the first. So after ``import torch`` the caller seems to have one core,
and every thread and process that it starts inherits that.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator, Mapping

# Each variable that makes OpenMP bind, and the setting that stops it.
_UNBOUND = {
    "OMP_PROC_BIND": ("OMP_PROC_BIND", "false"),
    "OMP_PLACES": ("OMP_PROC_BIND", "false"),
    "GOMP_CPU_AFFINITY": ("OMP_PROC_BIND", "false"),
    "KMP_AFFINITY": ("KMP_AFFINITY", "none"),
}


def unbinding(variables: Mapping[str, str] = os.environ) -> dict[str, str]:
    """The settings that keep a worker's own OpenMP from binding. Empty if it would not bind."""
    given = {name: variables[name].lower() for name in _UNBOUND if variables.get(name)}
    return dict(
        _UNBOUND[name] for name in given if given.get(_UNBOUND[name][0]) != _UNBOUND[name][1]
    )


def allowed_cores(pid: int = 0) -> set[int]:
    """The cores of this process, or of another."""
    if not hasattr(os, "sched_getaffinity"):
        return set(range(os.cpu_count() or 1))
    cores = os.sched_getaffinity(pid)
    return cores | _other_places(frozenset(cores)) if not pid and unbinding() else cores


@contextlib.contextmanager
def unbound() -> Iterator[None]:
    """A context in which new threads and processes get all the allowed cores."""
    if not (unbinding() and hasattr(os, "sched_setaffinity")):
        yield
        return
    own = os.sched_getaffinity(0)
    os.sched_setaffinity(0, allowed_cores())
    try:
        yield
    finally:
        os.sched_setaffinity(0, own)


@functools.cache  # a search of the loaded libraries takes milliseconds
def _other_places(cores: frozenset[int]) -> set[int]:
    """The cores of each loaded runtime whose first place is ``cores``."""
    from threadpoolctl import ThreadpoolController

    found: set[int] = set()
    for runtime in ThreadpoolController().select(user_api="openmp").lib_controllers:
        with contextlib.suppress(AttributeError):  # before OpenMP 4.5
            places = [_place(runtime.dynlib, i) for i in range(runtime.dynlib.omp_get_num_places())]
            if places[:1] == [cores]:
                found.update(*places)
    return found


def _place(openmp: ctypes.CDLL, number: int) -> set[int]:
    cores = (ctypes.c_int * openmp.omp_get_place_num_procs(number))()
    openmp.omp_get_place_proc_ids(number, cores)
    return set(cores)
