"""The private parts of the standard library that a forked worker needs, behind one check.

Python has no public way to drop or run the exit handlers, or to find the pipe of multiprocessing's
resource tracker without starting it. Use the functions here only if ``problem`` gives ``None``.
"""

from __future__ import annotations

import atexit
import operator
import platform
import sys
import weakref
from typing import Any

_TRACKER = "multiprocessing.resource_tracker"
_NEEDED = {
    "atexit": ("_clear", "_run_exitfuncs"),
    "weakref": ("finalize._registry", "finalize._registered_with_atexit"),
    _TRACKER: ("_resource_tracker._fd",),
}


def problem() -> str | None:
    """Why a worker cannot be forked in this version of Python, or ``None``."""
    for module in _NEEDED.keys() & sys.modules.keys():
        try:
            operator.attrgetter(*_NEEDED[module])(sys.modules[module])
        except AttributeError as error:
            python = f"{platform.python_implementation()} {platform.python_version()}"
            return f"the module {module} of {python} has no {error.name}, which a fork needs"
    return None


def forget_exit_handlers() -> object:
    """Drops those of ``atexit`` and of ``weakref.finalize``. Returns what the latter held."""
    finalize: Any = weakref.finalize
    registry = finalize._registry  # noqa: SLF001
    held = dict(registry)
    registry.clear()
    finalize._registered_with_atexit = False  # noqa: SLF001
    atexit._clear()  # noqa: SLF001
    return held


def run_exit_handlers() -> None:
    atexit._run_exitfuncs()  # noqa: SLF001


def resource_tracker_fd() -> int | None:
    module = sys.modules.get(_TRACKER)
    return None if module is None else module._resource_tracker._fd  # noqa: SLF001
