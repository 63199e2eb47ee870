"""Writes one episode to disk, as mp4, gif or a folder of PNGs.

Every frame is written as it comes, so memory stays flat and a killed process leaves a file that
plays. A constructor claims its path atomically, and raises ``FileExistsError`` if it is taken.
"""

from __future__ import annotations

import abc
import io
import os
import struct
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from envloom._data.layout import Array
from envloom._render.pixels import resized


class VideoFile(abc.ABC):
    """One episode's recording, open for writing."""

    suffix: ClassVar[str]
    module: ClassVar[str]  # the package that it needs

    @abc.abstractmethod
    def __init__(self, path: Path, fps: float) -> None: ...

    @abc.abstractmethod
    def add(self, frame: Array) -> None:
        """Appends uint8 ``[H, W, 3]``, and keeps no reference to it."""

    @abc.abstractmethod
    def close(self) -> None: ...


class Mp4(VideoFile):
    """H.264 in 4:2:0, the one form that every player and browser takes."""

    suffix, module = ".mp4", "av"

    def __init__(self, path: Path, fps: float) -> None:
        from fractions import Fraction

        import av

        path.touch(exist_ok=False)
        # Each frame is a fragment that can be played at once. Closing makes it an ordinary file.
        options = {"movflags": "hybrid_fragmented+frag_every_frame", "flush_packets": "1"}
        self._container = av.open(f"file:{path}", "w", format="mp4", container_options=options)
        self._from_array = av.VideoFrame.from_ndarray
        self._rate = Fraction(fps).limit_denominator(1001)
        self._stream: Any = None
        self._size, self._count = (0, 0), 0

    def add(self, frame: Array) -> None:
        if self._stream is None:
            self._begin(*frame.shape[:2])
        height, width = self._size
        frame = resized(frame, height, width)
        if height % 2 or width % 2:  # 4:2:0 has one colour for each 2x2 pixels
            frame = np.pad(frame, ((0, height % 2), (0, width % 2), (0, 0)), "edge")
        picture = self._from_array(np.ascontiguousarray(frame), format="rgb24")
        picture.pts, self._count = self._count, self._count + 1
        self._container.mux(self._stream.encode(picture))

    def close(self) -> None:
        with self._container:
            if self._stream is not None:
                self._container.mux(self._stream.encode(None))

    def _begin(self, height: int, width: int) -> None:
        # With zerolatency the encoder holds back no frame. More threads would take the envs' cores.
        options = {"crf": "18", "preset": "veryfast", "tune": "zerolatency", "threads": "1"}
        # Without these tags, players guess the colour matrix from the picture's size.
        options |= {"colorspace": "smpte170m", "color_range": "tv"}
        stream: Any = self._container.add_stream("libx264", self._rate, options)
        codec = stream.codec_context
        codec.height, codec.width = height + height % 2, width + width % 2
        codec.pix_fmt = "yuv420p"
        self._stream, self._size = stream, (height, width)


class Gif(VideoFile):
    """Pillow's own writer holds every frame until the end, so it is given one at a time."""

    suffix, module = ".gif", "PIL"

    _LOOP_FOR_EVER = b"!\xff\x0bNETSCAPE2.0\x03\x01\x00\x00\x00"
    _TRAILER = b";"
    _LEAST_DELAY = 2  # hundredths of a second; browsers show anything shorter for a tenth

    def __init__(self, path: Path, fps: float) -> None:
        self._file = path.open("xb")
        self._delay = min(max(100 / fps, self._LEAST_DELAY), 0xFFFF)
        self._shown: Array | None = None
        self._count = 0

    def add(self, frame: Array) -> None:
        from PIL import GifImagePlugin, Image

        if self._shown is None:
            height, width = frame.shape[:2]
            header = b"GIF89a" + struct.pack("<HHBBB", width, height, 0x70, 0, 0)
            parts, rows, columns = [header, self._LOOP_FOR_EVER], slice(0, height), slice(0, width)
        else:
            frame = resized(frame, *self._shown.shape[:2])
            parts, (rows, columns) = [], _changed(self._shown, frame)
            self._file.seek(-len(self._TRAILER), os.SEEK_END)
        # A delay is a whole number. Rounding the total time keeps the errors from adding up.
        delay = round((self._count + 1) * self._delay) - round(self._count * self._delay)
        parts += GifImagePlugin.getdata(
            Image.fromarray(frame[rows, columns]).quantize(),
            (columns.start, rows.start),
            duration=10 * delay,
            disposal=1,  # the next frame is drawn over this one
            include_color_table=True,
        )
        self._file.write(b"".join([*parts, self._TRAILER]))
        self._file.flush()
        self._shown, self._count = frame.copy(), self._count + 1

    def close(self) -> None:
        self._file.close()


class Pngs(VideoFile):
    """A folder of numbered frames, each exact."""

    suffix, module = "", "PIL"

    def __init__(self, path: Path, fps: float) -> None:
        path.mkdir()
        self._folder, self._count = path, 0

    def add(self, frame: Array) -> None:
        partial = self._folder / ".partial"
        partial.write_bytes(png(frame))
        partial.rename(self._folder / f"{self._count:06}.png")
        self._count += 1

    def close(self) -> None:
        pass


FORMATS: dict[str, type[VideoFile]] = {"mp4": Mp4, "gif": Gif, "png": Pngs}


def png(frame: Array) -> bytes:
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(frame).save(file, "PNG", compress_level=3)
    return file.getvalue()


def _changed(before: Array, after: Array) -> tuple[slice, slice]:
    """The rows and columns that hold every difference; one pixel if there is none."""
    differs = (before != after).reshape(len(after), -1)
    rows, columns = np.flatnonzero(differs.any(1)), np.flatnonzero(differs.any(0)) // 3
    if not len(rows):
        return slice(0, 1), slice(0, 1)
    return slice(int(rows[0]), int(rows[-1]) + 1), slice(int(columns[0]), int(columns[-1]) + 1)
