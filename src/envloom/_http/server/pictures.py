"""An env's picture as the body of a reply: PNG, raw RGB or terminal text."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from envloom._data.layout import Array
from envloom._http.server.bodies import number
from envloom._http.wire.messages import Reply
from envloom._render.terminal import to_text
from envloom._render.video import png
from envloom._util.errors import BadValue

FORMATS = {"png": "image/png", "rgb": "application/octet-stream", "text": "text/plain"}
COLOURS = ("true", "256", "none")
MOST_CHARACTERS = 500  # across, and down


def painter(query: Mapping[str, str], accept: str) -> Callable[[Array], Reply]:
    """Checks what the client asks for, before anything is drawn."""
    accepted = next((name for name, media in FORMATS.items() if media in accept), "png")
    chosen = query.get("format", accepted)
    if chosen not in FORMATS:
        raise BadValue(f"format must be one of {', '.join(FORMATS)}, got {chosen!r:.80}")
    colours: Any = query.get("colours", "true")
    if colours not in COLOURS:
        raise BadValue(f"colours must be one of {', '.join(COLOURS)}, got {colours!r:.80}")
    columns = number(query.get("columns", "80"), "columns")
    rows = number(query.get("rows", "24"), "rows")
    if not (1 <= columns <= MOST_CHARACTERS and 1 <= rows <= MOST_CHARACTERS):
        raise BadValue(f"columns and rows must be from 1 to {MOST_CHARACTERS}")

    def paint(frame: Array) -> Reply:
        headers = [(b"envloom-shape", b"%d,%d,%d" % frame.shape)]
        if chosen == "text":
            text = to_text(frame, colours, columns=columns, rows=rows) + "\n"
            return Reply(200, text.encode(), "text/plain; charset=utf-8", headers)
        body = png(frame) if chosen == "png" else frame.tobytes()
        return Reply(200, body, FORMATS[chosen], headers)

    return paint
