"""Redirects a process's writes to a scratch folder. Use it only in a throw-away process.

A save is tried on a second instance of the env, which runs the real constructor, ``reset``,
``step`` and ``close``. Those may empty a log or delete a folder that the live env is using. So each
path that the process writes gets a *shadow*: the same path under the scratch folder. The process
reads back what it wrote, and the user's files stay as they are.

This patches Python's file functions for the whole process. There is no other portable way to
redirect an env's own code, and the process runs nothing but such trials.
"""

from __future__ import annotations

import builtins
import contextlib
import errno
import functools
import inspect
import io
import os
import re
import shutil
import stat
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any

from envloom._util import imports

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_WINDOWS_DEVICES = "\\\\.\\"  # how the full path of NUL or of a pipe begins
_open, _stat, _mkdir = io.open, os.stat, os.mkdir  # the real ones

_diverted: list[_Shadows] = []  # empty unless `divert` was called in this process


def divert(folder: str) -> None:
    """Replaces Python's file functions in this process. It cannot be undone."""
    shadows = _Shadows(os.path.abspath(folder))
    # Temporary files are real ones, since compiled code may be given their names.
    os.environ["TMPDIR"] = tempfile.tempdir = folder
    builtins.open = io.open = shadows.open
    routes: dict[tuple[str, ...], Callable[..., Any]] = {
        ("open",): shadows.open_descriptor,
        ("stat", "lstat", "readlink", "chdir", "listdir", "scandir"): shadows.look,
        ("mkdir",): shadows.mkdir,
        ("rename", "replace", "link"): shadows.move,
        ("symlink",): shadows.symlink,
        ("remove", "unlink", "rmdir", "truncate", "chmod", "utime"): shadows.change,
    }
    for names, route in routes.items():
        vars(os).update({name: functools.partial(route, getattr(os, name)) for name in names})
    shutil.rmtree = functools.partial(shadows.change, shutil.rmtree)  # type: ignore[assignment]
    # These open their files in compiled code.
    imports.after_import("torch", functools.partial(shadows.route_argument, "save", 1))
    imports.after_import("sqlite3", functools.partial(shadows.route_argument, "connect", 0))
    vars(subprocess)["Popen"].__init__ = shadows.with_routed_command(subprocess.Popen.__init__)
    sys.addaudithook(shadows.refuse_the_rest)
    _diverted.append(shadows)


def is_scratch(path: Any) -> bool:
    """Whether this process has made or changed what is at this path."""
    return any((shadow := x.shadow(path)) is None or _mode(shadow) for x in _diverted)


def were_written() -> bool:
    """Whether any write has been redirected."""
    return any(_mode(shadows.root) for shadows in _diverted)


class _Shadows:
    """The replacements of the file functions. Those with ``call`` are given the real function."""

    def __init__(self, folder: str) -> None:
        self._folder, self.root = folder, os.path.join(folder, "shadows")

    def open(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("opener") is None:  # an opener calls os.open
            file = self._route(file, bool({*mode} & {*"wax+"}), "+" in mode and "w" not in mode)
        return _open(file, mode, *args, **kwargs)

    def open_descriptor(self, call: Any, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("dir_fd") is None:
            keep = not flags & (os.O_TRUNC | os.O_APPEND | os.O_EXCL)
            path = self._route(path, bool(flags & _WRITING), keep)
        return call(path, flags, *args, **kwargs)

    def look(self, call: Any, path: Any = ".", **kwargs: Any) -> Any:
        return call(path if kwargs.get("dir_fd") else self._route(path, False, False), **kwargs)

    def mkdir(self, call: Any, path: Any, mode: int = 0o777, **kwargs: Any) -> None:
        shadow = None if kwargs.get("dir_fd") else self.shadow(path)
        if shadow is None:
            call(path, mode, **kwargs)
        else:
            _make_folders(shadow)

    def symlink(self, call: Any, source: Any, link: Any, *args: Any, **kwargs: Any) -> None:
        source = self._route(source, False, False)
        call(source, self._route(link, True, False), *args, **kwargs)

    def route_argument(self, name: str, position: int, module: Any) -> None:
        """Patches a function of ``module`` that writes to the path in the given argument."""
        original = getattr(module, name)

        @functools.wraps(original)
        def routed(*args: Any, **kwargs: Any) -> Any:
            own = list(args)
            if len(own) > position and _is_path(own[position]):
                own[position] = self._route(own[position], True, True)
            return original(*own, **kwargs)

        setattr(module, name, routed)

    def with_routed_command(self, start: Any) -> Any:
        """Wraps ``Popen.__init__``, so that an argument naming a written file gives its shadow."""

        def routed(process: Any, args: Any, *more: Any, **kwargs: Any) -> None:
            if isinstance(args, list | tuple):
                args = [self._route(x, False, False) if _is_path(x) else x for x in args]
            start(process, args, *more, **kwargs)

        return routed

    def move(self, call: Any, source: Any, target: Any, **kwargs: Any) -> None:
        call(self._route(source, True, True), self._route(target, True, False), **kwargs)

    def change(self, call: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        """Removes or alters what this process has made, and leaves the user's own files alone."""
        shadow = None if kwargs.get("dir_fd") else self.shadow(path)
        if shadow is None or _mode(shadow):
            call(shadow or path, *args, **kwargs)

    def refuse_the_rest(self, event: str, details: tuple[Any, ...]) -> None:
        """An audit hook that refuses the writes which were not redirected.

        Those come from code that took a reference to a real function before ``divert`` ran.
        """
        if event == "open" and details[2] & _WRITING:
            paths = details[:1]
        elif event in ("os.rename", "os.remove", "os.rmdir", "os.truncate"):
            relative = event != "os.truncate" and details[-1] not in (None, -1)
            paths = () if relative else details[: 2 if event == "os.rename" else 1]
        else:
            return
        # Given an opener, our own open() passes on the user's path, and the opener's os.open is
        # then redirected. If Python shows no frames, that is refused like any other write.
        caller = getattr(inspect.currentframe(), "f_back", None)
        if any(map(self.shadow, paths)) and not (caller and caller.f_code is self.open.__code__):
            raise PermissionError(errno.EACCES, "a trial instance may not change", paths[0])

    def _route(self, path: Any, writing: bool, keep_content: bool) -> Any:
        """The path to use instead of ``path``: for a write its shadow, and for a read what exists.

        Args:
            keep_content: The writer expects the old content, so a new shadow starts as a copy.
        """
        shadow = self.shadow(path)
        if shadow is None or not (writing or stat.S_ISREG(_mode(shadow)) or not _mode(path)):
            return path
        if not writing:
            return shadow if _mode(shadow) else path
        _make_folders(os.path.dirname(shadow))
        if keep_content and stat.S_ISDIR(_mode(path)):
            _make_folders(shadow)
        elif keep_content and _mode(path) and not _mode(shadow):
            with _open(path, "rb") as original, _open(shadow, "wb") as copy:
                shutil.copyfileobj(original, copy)
        return shadow

    def shadow(self, path: Any) -> str | None:
        """A path's shadow. A descriptor, a device, a pipe and a scratch path have none."""
        if isinstance(path, int):
            return None
        real, mode = os.path.abspath(os.fsdecode(path)), _mode(path)
        special = mode and not (stat.S_ISREG(mode) or stat.S_ISDIR(mode))
        inside = os.path.normcase(real + os.sep).startswith(os.path.normcase(self._folder + os.sep))
        if special or inside or real.startswith(_WINDOWS_DEVICES):
            return None
        drive, rest = os.path.splitdrive(real)  # on Windows, each drive gets a folder of its own
        return self.root + (drive and os.sep + re.sub(r"\W", "_", drive)) + rest


def _is_path(value: Any) -> bool:
    """Whether it may name a file. An empty text and SQLite's ``:memory:`` do not."""
    return isinstance(value, str | os.PathLike) and os.fsdecode(value)[:1] not in ("", ":")


def _mode(path: Any) -> int:
    """The real ``st_mode`` of a path, or 0 if nothing is there."""
    try:
        return _stat(path).st_mode
    except (OSError, ValueError):
        return 0


def _make_folders(path: str) -> None:
    if not _mode(path):
        _make_folders(os.path.dirname(path))
        with contextlib.suppress(FileExistsError):
            _mkdir(path)
