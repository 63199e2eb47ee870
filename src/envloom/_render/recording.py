"""``Record`` says what to record, and a ``Recorder`` turns one env's episodes into files."""

from __future__ import annotations

import dataclasses
import importlib
import numbers
import os
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, TypeAlias

from envloom._data.layout import Array
from envloom._render.video import FORMATS, VideoFile
from envloom._util.arguments import one_of
from envloom._util.errors import UsageError
from envloom._util.machine import installed

Format: TypeAlias = Literal["mp4", "gif", "png"]


@dataclasses.dataclass(frozen=True, init=False)
class Record:
    """Says which envs to record, and where. Pass it to `make_vec` or `make` as `record`.

    Each episode becomes a file such as `env0-episode00000.mp4`, or with `"png"` a folder of
    numbered frames. An episode of `n` steps has `n + 1` frames. Numbers go on from the highest in
    the folder, so nothing is overwritten. Recording needs the extra `envloom[video]`.

    Args:
        folder: Where the files go. It is created if it is missing.
        env_ids: The envs to record. The others draw nothing.
        format: `"mp4"`, `"gif"` or `"png"`.

    Raises:
        UsageError: If an argument is not of that form.

    Example:
        >>> record = envloom.Record("videos", format="gif")
        >>> with envloom.make("CartPole-v1", record=record) as env:
        ...     step = env.reset(seed=0)
        ...     step = env.step(0)
        >>> [file.name for file in record.folder.iterdir()]
        ['env0-episode00000.gif']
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
        one_of(format, "Record's format", tuple(FORMATS))
        object.__setattr__(self, "folder", Path(path))
        object.__setattr__(self, "env_ids", _checked_ids(env_ids))
        object.__setattr__(self, "format", format)


def checked_record(record: Any, num_envs: int) -> Record | None:
    """Checks the argument ``record``, creates its folder, and makes sure that it takes files."""
    if record is None:
        return None
    if not isinstance(record, Record):
        raise UsageError(f'record must be an envloom.Record("folder"), or None, got {record!r:.80}')
    if max(record.env_ids) >= num_envs:
        raise UsageError(
            f"record names env {max(record.env_ids)}, but the ids are 0 to {num_envs - 1}"
        )
    if not installed(FORMATS[record.format].module):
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
        self._kind, self._folder, self._fps = FORMATS[record.format], record.folder, fps
        importlib.import_module(self._kind.module)  # here, so that it counts in no step's timeout
        self._prefix = f"env{env_id}-episode"
        self._number: int | None = None  # the next episode number to try
        self._first_frame: Array | None = None
        self._video: VideoFile | None = None

    def start(self, frame: Array) -> None:
        """Begins an episode, and ends the file of an unfinished one."""
        self.finish()
        self._first_frame = frame.copy()  # the env may draw the next one over it

    def add(self, frame: Array) -> None:
        """Appends a step's frame. With no ``start`` before it, as after a load, it opens a file."""
        if self._video is None:
            self._video = self._open()
            first, self._first_frame = self._first_frame, None
            if first is not None:
                self._video.add(first)
        self._video.add(frame)

    def finish(self) -> None:
        """Completes the episode's file, if there is one."""
        video, self._video, self._first_frame = self._video, None, None
        if video is not None:
            video.close()

    def close(self) -> None:
        self.finish()

    def _open(self) -> VideoFile:
        self._folder.mkdir(parents=True, exist_ok=True)
        number = self._first_unused() if self._number is None else self._number
        while True:
            path = self._folder / f"{self._prefix}{number:05}{self._kind.suffix}"
            try:
                video = self._kind(path, self._fps)
            except FileExistsError:  # another batch shares the folder
                number += 1
            else:
                self._number = number + 1
                return video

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
