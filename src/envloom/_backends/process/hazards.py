"""Whether this process can be forked: a fork has neither its threads nor its devices."""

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

from envloom._backends.process.inheritance import descriptors
from envloom._envs.references import References

_PLAIN_DEVICES = {1, 4, 5, *range(136, 144)}  # the major numbers of /dev/null and of terminals
# Libraries that start threads of their own as soon as they are used, or loaded.
_RUNTIMES = {
    "OpenGL": r"libOSMesa|libgallium|_dri\.so|lib(EGL|GLX)_\w+\.so",
    "Java": r"libjvm\.so",
    "Julia": r"libjulia",
    "MPI": r"libmpi\.so",
}
# Modules that can say whether they have started theirs.
_STARTED: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "JAX": ("jax._src.xla_bridge", lambda module: module.backends_are_initialized()),
    "TensorFlow": ("tensorflow.python.eager.context", lambda module: module.context_safe()),
    "Ray": ("ray", lambda module: module.is_initialized()),
    "Polars": ("polars", lambda module: True),
    "pygame": ("pygame", lambda module: module.get_init() or module.display.get_init()),
    "Numba's threads": ("numba.np.ufunc.parallel", lambda module: module._is_initialized),  # noqa: SLF001
}
_LOCKS = (type(threading.Lock()), type(threading.RLock()))


def why_not_fork(references: References) -> str | None:
    """Why a worker that runs this code must be a fresh interpreter, or ``None``."""
    if sys.platform != "linux":
        return "only on Linux is a fork safe"
    for fd, status in descriptors().items():
        if stat.S_ISCHR(status.st_mode) and os.major(status.st_rdev) not in _PLAIN_DEVICES:
            with contextlib.suppress(OSError):  # as CUDA does from its first call on
                return f"this process is using {os.readlink(f'/proc/self/fd/{fd}')}"
    mapped = Path("/proc/self/maps").read_text(errors="replace")
    started = [name for name, pattern in _RUNTIMES.items() if re.search(pattern, mapped)]
    started += [name for name, question in _STARTED.items() if _has_started(*question)]
    if started:
        return f"this process has started {started[0]}"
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


def _has_started(module: str, ask: Callable[[Any], Any]) -> bool:
    try:
        return sys.modules.get(module) is not None and bool(ask(sys.modules[module]))
    except AttributeError:  # a version that does not say
        return True
