"""Sends a process's changes to files into a scratch folder. For a throw-away process only.

A trial instance runs the env's constructor, ``reset``, ``step`` and ``close`` for real, and those
may empty a log or delete a folder that the live env is using. Here each such path gets a shadow
under the scratch folder. The process reads what it wrote, and the user's files stay as they are.
"""

from __future__ import annotations

import builtins
import contextlib
import errno
import functools
import io
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable
from typing import Any

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_open, _stat, _mkdir = io.open, os.stat, os.mkdir


def divert(folder: str) -> None:
    """Replaces Python's functions for files, in this process and for good."""
    shadows = _Shadows(os.path.realpath(folder))
    # Temporary files are real ones, since compiled code may be given their names.
    os.environ["TMPDIR"] = tempfile.tempdir = folder
    builtins.open = io.open = shadows.open
    replacements: dict[str, Callable[..., Any]] = {
        "open": functools.partial(shadows.open_descriptor, os.open),
        "stat": shadows.stat,
        "mkdir": shadows.mkdir,
        **{
            name: functools.partial(shadows.move, getattr(os, name))
            for name in ("rename", "replace")
        },
        **{
            name: functools.partial(shadows.change, getattr(os, name))
            for name in ("remove", "unlink", "rmdir", "truncate", "chmod", "utime")
        },
    }
    vars(os).update(replacements)
    shutil.rmtree = functools.partial(shadows.change, shutil.rmtree)  # type: ignore[assignment]
    sys.addaudithook(shadows.refuse_the_rest)


class _Shadows:
    def __init__(self, folder: str) -> None:
        self._folder, self._root = folder, os.path.join(folder, "shadows")

    def open(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("opener") is None:  # an opener calls os.open
            file = self._route(file, bool({*mode} & {*"wax+"}), "+" in mode and "w" not in mode)
        return _open(file, mode, *args, **kwargs)

    def open_descriptor(self, call: Any, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("dir_fd") is None:
            keep = not flags & (os.O_TRUNC | os.O_APPEND | os.O_EXCL)
            path = self._route(path, bool(flags & _WRITING), keep)
        return call(path, flags, *args, **kwargs)

    def stat(self, path: Any, **kwargs: Any) -> os.stat_result:
        return _stat(path if kwargs.get("dir_fd") else self._route(path, False, False), **kwargs)

    def mkdir(self, path: Any, mode: int = 0o777, **kwargs: Any) -> None:
        shadow = None if kwargs.get("dir_fd") else self._shadow(path)
        if shadow is None:
            _mkdir(path, mode, **kwargs)
        else:
            _make_folders(shadow)

    def move(self, call: Any, source: Any, target: Any, **kwargs: Any) -> None:
        call(self._route(source, True, True), self._route(target, True, False), **kwargs)

    def change(self, call: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        """Removes or alters what this process has made, and leaves the user's own files alone."""
        shadow = None if kwargs.get("dir_fd") else self._shadow(path)
        if shadow is None or _mode(shadow):
            call(shadow or path, *args, **kwargs)

    def refuse_the_rest(self, event: str, details: tuple[Any, ...]) -> None:
        """For code that took its own reference to one of these functions before it was replaced."""
        if event == "open" and details[2] & _WRITING:
            paths = details[:1]
        elif event in ("os.rename", "os.remove", "os.rmdir", "os.truncate"):
            relative = event != "os.truncate" and details[-1] not in (None, -1)
            paths = () if relative else details[: 2 if event == "os.rename" else 1]
        else:
            return
        # With an opener, open() announces the user's path, and then calls os.open.
        if any(map(self._shadow, paths)) and sys._getframe(1).f_code is not self.open.__code__:
            raise PermissionError(errno.EACCES, "a trial instance may not change", paths[0])

    def _route(self, path: Any, writing: bool, keep_content: bool) -> Any:
        shadow = self._shadow(path)
        if shadow is None or not (writing or stat.S_ISREG(_mode(shadow)) or not _mode(path)):
            return path
        if not writing:
            return shadow if _mode(shadow) else path
        _make_folders(os.path.dirname(shadow))
        if stat.S_ISDIR(_mode(path)):
            _make_folders(shadow)
        elif keep_content and _mode(path) and not _mode(shadow):
            with _open(path, "rb") as original, _open(shadow, "wb") as copy:
                shutil.copyfileobj(original, copy)
        return shadow

    def _shadow(self, path: Any) -> str | None:
        """``None`` for a descriptor, a device, a pipe, or a path in the scratch folder."""
        if isinstance(path, int):
            return None
        real, mode = os.path.realpath(os.fsdecode(path)), _mode(path)
        special = mode and not (stat.S_ISREG(mode) or stat.S_ISDIR(mode))
        inside = os.path.commonpath([real, self._folder]) == self._folder
        return None if special or inside else self._root + real


def _mode(path: Any) -> int:
    """0 if nothing is there."""
    try:
        return _stat(path).st_mode
    except OSError:
        return 0


def _make_folders(path: str) -> None:
    if not _mode(path):
        _make_folders(os.path.dirname(path))
        with contextlib.suppress(FileExistsError):
            _mkdir(path)
