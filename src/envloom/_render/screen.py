"""Takes over the terminal for ``envloom watch``, and restores it however the program ends."""

from __future__ import annotations

import os
import signal
from typing import Any, Self, TextIO

from envloom._data.layout import Array
from envloom._render import terminal

_TAKE = "\x1b[?1049h\x1b[?25l"  # the alternate screen, with no cursor
_GIVE_BACK = terminal.RESET + "\x1b[?25h\x1b[?1049l"
_ENDING_OR_STOPPING = ("SIGTERM", "SIGQUIT", "SIGTSTP")


class Screen:
    """Shows pictures with a caption: on a terminal each over the last, in a pipe one after another.

    It takes over the terminal only at the first picture, so that an earlier warning or error stays
    in view. While it is entered, it handles the signals that would end or stop the process with the
    terminal still taken, unless the program has handlers for them. So use it from the main thread.
    """

    def __init__(self, out: TextIO, scale: float | None) -> None:
        self._out, self._scale = out, scale
        self._taken = False
        self._handlers: dict[int, Any] = {}

    def draw(self, frame: Array, caption: str) -> None:
        out = self._out
        text = terminal.text_for(out, frame, self._scale, spare_rows=1)
        if terminal.is_screen(out):
            text += caption[: terminal.size_of(out).columns - 1]
            if not self._taken:
                self._taken, text = True, _TAKE + text
        else:
            text += f"{caption}\n"
        self._write(text)

    def __enter__(self) -> Self:
        for name in _ENDING_OR_STOPPING:
            number = getattr(signal, name, None)
            if number is not None and signal.getsignal(number) == signal.SIG_DFL:
                self._handlers[number] = signal.signal(number, self._on_signal)
        return self

    def __exit__(self, *exception: object) -> None:
        self._give_back()
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def _on_signal(self, number: int, _: object) -> None:
        self._give_back()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
        signal.signal(number, self._on_signal)  # reached when a stopped process continues

    def _give_back(self) -> None:
        if self._taken:
            self._taken = False
            self._write(_GIVE_BACK)

    def _write(self, text: str) -> None:
        """Bypasses the buffer: a signal handler cannot enter it, and Ctrl-C may leave it full."""
        data, taken = text.encode(self._out.encoding, "replace"), self._taken
        while data and self._taken == taken:  # the rest of a picture is dropped after Ctrl-Z
            data = data[os.write(self._out.fileno(), data) :]
