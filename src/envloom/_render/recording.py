"""What to record, and the camera that turns one env's episodes into files."""

from __future__ import annotations

import dataclasses
import importlib.util
import itertools
import numbers
import os
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from envloom._data.layout import Array
from envloom._util.errors import UsageError
from envloom._util.machine import installed

if TYPE_CHECKING:
    from envloom._render.video import Film

Format: TypeAlias = Literal["mp4", "gif", "png"]

_MODULES = {"mp4": "av", "gif": "PIL", "png": "PIL"}  # what writes each format


@dataclasses.dataclass(frozen=True, init=False)
class Record:
    """Which envs to record, and where. Give it to ``make_vec`` as ``record``.

    Each episode becomes ``env0-episode00000.mp4`` or ``.gif``, or a folder of that name with
    numbered PNG frames. An episode of ``n`` steps has ``n + 1`` frames. Numbers go on from the
    highest in the folder, so nothing is overwritten.

    Attributes:
        folder: Created if it is missing.
        env_ids: The envs to record. The others draw nothing.
        format: ``"mp4"``, ``"gif"`` or ``"png"``.
    """

    folder: Path
    env_ids: tuple[int, ...]
    format: Format

    def __init__(
        self, folder: str | os.PathLike[str], env_ids: Iterable[int] = (0,), format: Format = "mp4"
    ) -> None:
        path = os.fspath(folder) if isinstance(folder, os.PathLike) else folder
        if not isinstance(path, str) or not path or "\0" in path:
            raise UsageError(f"Record's folder must be a path, got {folder!r:.80}")
        if not isinstance(format, str) or format not in _MODULES:
            raise UsageError(f'Record\'s format must be "mp4", "gif" or "png", got {format!r:.80}')
        object.__setattr__(self, "folder", Path(path))
        object.__setattr__(self, "env_ids", _checked_ids(env_ids))
        object.__setattr__(self, "format", format)


def checked_record(record: Any, num_envs: int) -> Record | None:
    """``record`` with an absolute folder, which now exists and takes files. ``None`` stays so."""
    if record is None:
        return None
    if not isinstance(record, Record):
        raise UsageError(f'record must be an envloom.Record("folder"), or None, got {record!r:.80}')
    if max(record.env_ids) >= num_envs:
        raise UsageError(
            f"record names env {max(record.env_ids)}, but the ids are 0 to {num_envs - 1}"
        )
    if not installed(_MODULES[record.format]):
        raise UsageError(f"recording {record.format} needs the extra envloom[video]")
    # Absolute, since the caller or an env may change its working folder later.
    folder = Path(os.path.expanduser(record.folder)).absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise UsageError(f"cannot record into {folder}: {cause}") from None
    return Record(folder, record.env_ids, record.format)


class Recorder:
    """Records one env, from the process that steps it. Frames are uint8 ``[H, W, 3]``.

    An episode gets its file at its first step, so a reset that nothing follows leaves none.
    """

    def __init__(self, record: Record, env_id: int, fps: float) -> None:
        from envloom._render.video import FILMS

        importlib.import_module(_MODULES[record.format])  # now, and not within a step's timeout
        self._kind, self._folder, self._fps = FILMS[record.format], record.folder, fps
        self._prefix = f"env{env_id}-episode"
        self._number: int | None = None  # the next to try
        self._first: Array | None = None
        self._film: Film | None = None

    def start(self, frame: Array) -> None:
        """Begins an episode, and ends the file of an unfinished one."""
        self.finish()
        self._first = frame.copy()  # the env may draw the next one over it

    def add(self, frame: Array) -> None:
        """Appends a step's frame. With no ``start`` before it, as after a load, it opens a file."""
        if self._film is None:
            self._film = self._open()
            first, self._first = self._first, None
            if first is not None:
                self._film.add(first)
        self._film.add(frame)

    def finish(self) -> None:
        """Completes the episode's file, if there is one."""
        film, self._film, self._first = self._film, None, None
        if film is not None:
            film.close()

    def close(self) -> None:
        self.finish()

    def _open(self) -> Film:
        self._folder.mkdir(parents=True, exist_ok=True)
        start = self._first_unused() if self._number is None else self._number
        for number in itertools.count(start):
            path = self._folder / f"{self._prefix}{number:05}{self._kind.suffix}"
            try:
                film = self._kind(path, self._fps)
            except FileExistsError:  # another batch shares the folder
                continue
            self._number = number + 1
            break
        return film

    def _first_unused(self) -> int:
        pattern = re.compile(rf"{self._prefix}([0-9]+)")
        found = map(pattern.match, os.listdir(self._folder))
        return max((int(match[1]) for match in found if match), default=-1) + 1


def _checked_ids(given: Any) -> tuple[int, ...]:
    listed = given.tolist() if hasattr(given, "tolist") else given
    ids = tuple(listed) if isinstance(listed, Iterable) else ()
    whole = all(isinstance(i, numbers.Integral) and not isinstance(i, bool) for i in ids)
    if not ids or not whole or min(ids) < 0 or len(set(ids)) < len(ids):
        raise UsageError(
            f"Record's env_ids must list one or more distinct ints of 0 or more, got {given!r:.80}"
        )
    return tuple(map(int, ids))
