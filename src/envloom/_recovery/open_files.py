"""Keeps a second instance from writing over the files that the first has open."""

from __future__ import annotations

import contextlib
import io
import os
import stat
from collections.abc import Iterator, Sequence
from typing import Any

from envloom._recovery.walk import walk


@contextlib.contextmanager
def set_aside(stack: Sequence[Any]) -> Iterator[None]:
    """Under another name meanwhile. A constructor such as SB3's ``Monitor`` would empty them."""
    with contextlib.ExitStack() as undo:
        for path in {_path(one.value) for one in walk(stack)} - {""}:
            aside = f"{path}.{os.urandom(4).hex()}.kept"
            with contextlib.suppress(OSError):
                os.rename(path, aside)
                undo.callback(os.replace, aside, path)
        yield


def _path(file: Any) -> str:
    """That of a regular file which is open for writing, else ``""``."""
    if not issubclass(type(file), io.IOBase):
        return ""
    try:
        path, status = os.path.realpath(file.name), os.fstat(file.fileno())
        written = file.writable() and stat.S_ISREG(status.st_mode)
        return str(path) if written and os.path.samestat(status, os.stat(path)) else ""
    except (OSError, ValueError, TypeError, AttributeError):
        return ""
