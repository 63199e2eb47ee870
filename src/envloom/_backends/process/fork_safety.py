"""Decides whether workers can be forks of this process.

A fork has none of its parent's threads, and cannot use its devices. So it would hang or fail in a
library that has started either.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import os
import re
import socket
import stat
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from envloom._backends.process import openmp, python_internals
from envloom._backends.process.fork_cleanup import descriptors
from envloom._envs.references import References

_PLAIN_DEVICES = {1, 4, 5, *range(136, 144)}  # the major numbers of /dev/null and of terminals
# Libraries that start threads as soon as they are loaded or used, by the names of their files.
_RUNTIMES = {
    "OpenGL": r"libOSMesa|libgallium|_dri\.so|lib(EGL|GLX)_\w+\.so",
    "Java": r"libjvm\.so",
    "Julia": r"libjulia",
    "MPI": r"libmpi\.so",
}
# Packages that can say whether they have started their threads, each with the module to ask. For
# JAX and TensorFlow that is a private one, so ``why_not_fork`` allows for its absence.
_STARTED: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "JAX": ("jax._src.xla_bridge", lambda module: module.backends_are_initialized()),
    "TensorFlow": ("tensorflow.python.eager.context", lambda module: module.context_safe()),
    "Ray": ("ray", lambda module: module.is_initialized()),
    "Polars": ("polars", lambda module: True),
    "pygame": ("pygame", lambda module: module.get_init() or module.display.get_init()),
    "Numba's threads": ("numba", lambda module: _has_threading_layer(module)),
}
_LOCKS = (type(threading.Lock()), type(threading.RLock()))


def why_not_fork(references: References) -> str | None:
    """Why a worker that runs this code must be a fresh interpreter, or ``None``."""
    if sys.platform != "linux":
        return "only on Linux is a fork safe"
    if problem := python_internals.problem():
        return problem
    for fd, status in descriptors().items():
        if stat.S_ISCHR(status.st_mode) and os.major(status.st_rdev) not in _PLAIN_DEVICES:
            with contextlib.suppress(OSError):  # CUDA holds a device from its first call on
                return f"this process is using {os.readlink(f'/proc/self/fd/{fd}')}"
    if openmp.may_have_lost_threads():
        return "this process is itself a fork, in which OpenMP's threads cannot be ended safely"
    mapped = Path("/proc/self/maps").read_text(errors="replace")
    for name, pattern in _RUNTIMES.items():
        if re.search(pattern, mapped):
            return f"this process has started {name}"
    for name, (module, has_started) in _STARTED.items():
        package = sys.modules.get(module.partition(".")[0])
        try:
            if package is not None and has_started(sys.modules[module]):
                return f"this process has started {name}"
        except (KeyError, AttributeError):  # it counts as started, as a fresh worker is always safe
            version = getattr(package, "__version__", "unknown")
            return f"this process may have started {name}, whose version ({version}) does not say"
    for name, value in references.held(by_script_too=True):
        if what := _lost_in_a_fork(value):
            return f"{name} is {what}, which a fork could not use"
    return None


def _lost_in_a_fork(value: Any) -> str | None:
    kind = type(value)
    if issubclass(kind, threading.Thread):
        return "a thread" if value.is_alive() and value is not threading.main_thread() else None
    if issubclass(kind, socket.socket):
        return "a socket" if value.fileno() >= 0 else None
    if issubclass(kind, subprocess.Popen):
        return "a subprocess" if value.returncode is None else None
    if kind in _LOCKS:
        return "a lock that is held" if repr(value).startswith("<locked") else None
    return "an executor" if issubclass(kind, concurrent.futures.Executor) else None


def _has_threading_layer(numba: Any) -> bool:
    try:
        return bool(numba.threading_layer())
    except ValueError:  # none has been started
        return False
