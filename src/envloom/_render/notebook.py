"""Displays a picture in a Jupyter notebook, for ``show``."""

from __future__ import annotations

import base64
import math
import sys
import uuid
import warnings
from collections.abc import Hashable
from typing import Any

from envloom._data.layout import Array
from envloom._render import terminal
from envloom._render.pixels import resized
from envloom._render.video import png
from envloom._util.machine import installed

_LEAST_PIXELS, _MOST_PIXELS = 256, 2048  # on the longer side
_COLUMN_PIXELS = 8  # so that a scale gives about the size that it gives in a terminal


def kernel_shell() -> Any:
    """IPython's shell if this program runs in a kernel of Jupyter, and else ``None``."""
    shell = sys.modules["IPython"].get_ipython() if sys.modules.get("IPython") else None
    return shell if hasattr(shell, "kernel") and hasattr(shell, "get_parent") else None


class _Outputs:
    """The id of each picture that the running cell has displayed, by which it can be replaced."""

    def __init__(self) -> None:
        self._cell: Any = None
        self._ids: dict[Hashable, str] = {}

    def display(self, shell: Any, subject: Hashable, data: dict[str, str]) -> None:
        publisher = shell.display_pub
        if not hasattr(publisher, "register_hook"):  # as under %%capture
            publisher.publish(data)
            return
        if (cell := shell.get_parent().get("header")) != self._cell:
            self._cell, self._ids = cell, {}
            publisher.unregister_hook(self._notice_clearing)
            publisher.register_hook(self._notice_clearing)
        update = subject in self._ids
        transient = {"display_id": self._ids.setdefault(subject, uuid.uuid4().hex)}
        publisher.publish(data, transient=transient, update=update)

    def _notice_clearing(self, message: dict[str, Any]) -> dict[str, Any]:
        """After ``clear_output``, the update of a picture would show nothing."""
        if message["msg_type"] == "clear_output":
            self._ids = {}
        return message


_outputs = _Outputs()


def show(shell: Any, subject: Hashable, frame: Array, scale: float | None) -> None:
    """Displays a picture, in place of the last one of this subject in the same cell."""
    scale, side = terminal.checked_scale(scale), max(frame.shape[:2])
    zoom = math.ceil(_LEAST_PIXELS / side) if scale is None else scale * _COLUMN_PIXELS
    zoom = min(zoom, max(_MOST_PIXELS / side, 1))
    height, width = (max(round(size * zoom), 1) for size in frame.shape[:2])
    data = {"text/plain": terminal.to_text(frame, "none")}  # for a console, which has no pictures
    if installed("PIL"):
        data["image/png"] = base64.b64encode(png(resized(frame, height, width))).decode()
    else:
        warnings.warn(
            "show() draws with characters, since a picture needs Pillow: pip install pillow",
            RuntimeWarning,
            stacklevel=3,
        )
    _outputs.display(shell, subject, data)
