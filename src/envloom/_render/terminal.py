"""Turns a picture into text for a terminal, and prints it for ``show``."""

from __future__ import annotations

import math
import numbers
import os
import shutil
import sys
import time
from typing import Any, Literal, TextIO, TypeAlias

import numpy as np

from envloom._data.layout import Array
from envloom._render.pixels import resized
from envloom._util.errors import UsageError

Colours: TypeAlias = Literal["true", "256", "none"]

RESET = "\x1b[0m"

_HOME, _ERASE_LINE, _ERASE_BELOW = "\x1b[H", "\x1b[K", "\x1b[J"
_HALF_BLOCK = "▀"
_RAMP = np.array(list(" .:-=+*#%@"))
_CUBE = np.array([0, 95, 135, 175, 215, 255])  # each channel's levels in colours 16 to 231
_MOST_PIXELS = 2048  # on a side
_PAUSE = 2.0  # seconds between pictures, after which show() saves the screen before it draws

_last_shown = -math.inf


def to_text(
    frame: Array,
    colours: Colours = "true",
    *,
    columns: int = 80,
    rows: int = 24,
    scale: float | None = None,
) -> str:
    """uint8 ``[H, W, 3]`` as lines of text, with no newline at the end and no cursor movement.

    A character stands for two pixels, one above the other.

    Args:
        colours: Half-blocks in ``"true"`` or ``"256"`` colours, or ASCII for ``"none"``.
        columns, rows: The room into which the picture is fitted, if there is no ``scale``.
        scale: Columns of text for each pixel of the picture's width.
    """
    return "\n".join(_lines(_scaled(frame, columns, rows, scale), colours))


def show(frame: Array, scale: float | None = None) -> None:
    """Draws on standard output: on a terminal at the top of the screen, over the last picture."""
    global _last_shown
    out = sys.stdout
    text = text_for(out, frame, scale, spare_rows=2)  # for a line of the caller's, and the cursor
    if is_screen(out) and time.monotonic() - _last_shown > _PAUSE:
        text = "\n" * size_of(out).lines + text  # moves what is there into the scrollback
    try:
        out.write(text)
        out.flush()
    except KeyboardInterrupt:
        if is_screen(out):
            print(RESET, file=out, flush=True)
        raise
    _last_shown = time.monotonic()


def text_for(out: TextIO, frame: Array, scale: float | None, spare_rows: int) -> str:
    """The picture in the colours and size of ``out``, with a newline at the end.

    On a screen it is drawn from the top left, over what was there, and cut where it overflows.
    """
    columns, rows = size_of(out)
    rows = max(rows - spare_rows, 1)
    pixels = _scaled(frame, columns, rows, scale)
    if not is_screen(out):
        return "".join(f"{line}\n" for line in _lines(pixels, colours_of(out)))
    lines = _lines(pixels[: 2 * rows, :columns], colours_of(out))
    # Erasing first would flicker; erasing after a full line would take its last character.
    end = _ERASE_LINE if pixels.shape[1] < columns else ""
    return _HOME + "".join(f"{line}{end}\n" for line in lines) + _ERASE_BELOW


def is_screen(out: TextIO) -> bool:
    """Whether ``out`` is a terminal whose cursor can be moved."""
    return out.isatty() and os.environ.get("TERM") not in ("dumb", "unknown")


def colours_of(out: TextIO) -> Colours:
    term = os.environ.get("TERM", "")
    has_blocks = _HALF_BLOCK.encode(out.encoding or "utf-8", "ignore")
    if os.environ.get("NO_COLOR") or not is_screen(out) or not has_blocks:
        return "none"
    if os.environ.get("COLORTERM", "").lower() in ("truecolor", "24bit"):
        return "true"
    if term.endswith(("-direct", "-truecolor", "-kitty", "-ghostty")):  # ssh drops COLORTERM
        return "true"
    return "none" if term.startswith("vt") and term[2:3].isdigit() else "256"


def checked_scale(scale: Any) -> float | None:
    if scale is None:
        return None
    if isinstance(scale, bool) or not isinstance(scale, numbers.Real) or not 0 < float(scale) < 1e6:
        raise UsageError(f"scale must be a number above 0, such as 0.25, got {scale!r:.80}")
    return float(scale)


def size_of(out: TextIO) -> os.terminal_size:
    try:
        size = os.get_terminal_size(out.fileno())
    except (OSError, ValueError):
        return shutil.get_terminal_size()
    return size if all(size) else shutil.get_terminal_size()


def _scaled(frame: Array, columns: int, rows: int, scale: float | None) -> Array:
    height, width = frame.shape[:2]
    scale = checked_scale(scale)
    if scale is None:
        scale = min(columns / width, 2 * rows / height, _MOST_PIXELS / max(height, width))
        if scale > 1:
            scale = math.floor(scale)  # or the pixels would differ in size
    height, width = max(round(height * scale), 1), max(round(width * scale), 1)
    if max(height, width) > _MOST_PIXELS:
        raise UsageError(
            f"scale {scale:g} makes the picture {width} by {height}; the most is {_MOST_PIXELS}"
        )
    return resized(frame, height, width)


def _lines(pixels: Array, colours: Colours) -> list[str]:
    if colours == "none":
        return _ascii_lines(pixels)
    if colours == "true":
        codes = [[f"2;{r};{g};{b}" for r, g, b in row] for row in pixels.tolist()]
    elif colours == "256":
        codes = [[f"5;{index}" for index in row] for row in _nearest_of_256(pixels).tolist()]
    else:
        raise UsageError(f'colours must be "true", "256" or "none", got {colours!r:.80}')
    return [_half_blocks(*codes[top : top + 2]) for top in range(0, len(codes), 2)]


def _half_blocks(upper: list[str], lower: list[str] | None = None) -> str:
    """One line of text for two rows of pixels. A colour is sent only where it changes.

    That matters over a slow link.
    """
    parts, foreground, background = [], "", ""
    for column, code in enumerate(upper):
        if code != foreground:
            parts.append(f"\x1b[38;{code}m")
            foreground = code
        if lower is not None and lower[column] != background:
            background = lower[column]
            parts.append(f"\x1b[48;{background}m")
        parts.append(_HALF_BLOCK)
    return "".join(parts) + RESET


def _nearest_of_256(pixels: Array) -> Array:
    """Each pixel's nearest colour of the 256. The first 16 are left out: themes change them."""
    wide = pixels.astype(np.int32)
    levels = np.abs(wide[..., None] - _CUBE).argmin(-1)
    greys = np.rint((wide.mean(-1) - 8) / 10).clip(0, 23).astype(np.int32)
    cube_error = np.square(wide - _CUBE[levels]).sum(-1)
    grey_error = np.square(wide - (8 + 10 * greys)[..., None]).sum(-1)
    nearest: Array = np.where(grey_error < cube_error, 232 + greys, 16 + levels @ (36, 6, 1))
    return nearest


def _ascii_lines(pixels: Array) -> list[str]:
    """The further a colour is from the background, the denser its character is.

    By brightness alone, a white background would be solid, and red on green invisible.
    """
    if len(pixels) % 2:
        pixels = np.concatenate([pixels, pixels[-1:]])
    cells = resized(pixels, len(pixels) // 2, pixels.shape[1]).astype(np.int32)
    _, where, counts = np.unique(cells @ (65536, 256, 1), return_index=True, return_counts=True)
    has_background = len(counts) > 1 and counts.max() > counts.sum() / 4
    background = cells.reshape(-1, 3)[where[counts.argmax()]] if has_background else 0
    distance = np.sqrt(np.square(cells - background).mean(-1)) / 255
    steps = np.rint(distance**0.7 * (len(_RAMP) - 1)).astype(np.intp)
    return ["".join(row) for row in _RAMP[steps].tolist()]
