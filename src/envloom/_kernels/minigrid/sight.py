"""What an agent sees of a grid. This code is compiled, for the kernel and for the view alone.

A *look* is an object as the agent sees it, in a uint32: the three bytes of its ``encode()``, from
the lowest up, and then the bit ``OPAQUE``.
"""

from __future__ import annotations

from typing import Any

from envloom._data.layout import Array

# MiniGrid's numbers for the kinds of objects, and for the states of a door.
EMPTY, WALL, FLOOR, DOOR, KEY, BALL, BOX, GOAL, LAVA = range(1, 10)
OPEN, CLOSED, LOCKED = range(3)
COLORS = ("red", "green", "blue", "purple", "yellow", "grey")

COLOR_SHIFT, STATE_SHIFT, OPAQUE = 8, 16, 1 << 24
GREY_WALL = WALL | COLORS.index("grey") << COLOR_SHIFT | OPAQUE  # all that lies beyond the grid
VIEW_SIZES = range(3, 63, 2)  # a row of the view must fit the bits of an int64


def heading(direction: int) -> tuple[int, int]:
    """The step in x and y of a move forward. The directions go clockwise, from east."""
    return (1 - direction, 0) if direction % 2 == 0 else (0, 2 - direction)


def draw(
    image: Array,
    grid: Array,
    looks: Any,
    shape: tuple[int, int],
    agent: tuple[int, int, int],
    carried: int,
    see_through: bool,
) -> None:
    """Fills an image of zeros with the view of an agent at the middle of its bottom row.

    Args:
        grid: Row by row, each cell's index into ``looks``.
        shape: The grid's width and height.
        agent: Its x, y and direction.
        carried: The look that is shown in the agent's own cell.
    """
    size, (width, height), (x, y, direction) = len(image), shape, agent
    dx, dy = heading(direction)
    # These masks have a bit for each column of one row of the view.
    whole = (1 << size) - 1
    seen = whole if see_through else 1 << size // 2
    for ahead in range(size):
        row, clear = size - 1 - ahead, 0
        for column in range(size):
            aside = column - size // 2
            i, j = x + dx * ahead - dy * aside, y + dy * ahead + dx * aside
            look = GREY_WALL
            if 0 <= i < width and 0 <= j < height:
                look = looks[grid[j * width + i]]
            if see_through or not look & OPAQUE:
                clear |= 1 << column
            _paint(image, column, row, look)
        # Sight spreads sideways from each clear cell, and to three cells of the next row.
        while True:
            lit = seen & clear
            reached = (lit << 1 | lit | lit >> 1) & whole
            if not reached & ~seen:
                break
            seen |= reached
        for column in range(size):
            if not seen >> column & 1:
                _paint(image, column, row, 0)
        seen = reached
        if not seen:
            break
    _paint(image, size // 2, size - 1, carried)


def _paint(image: Array, column: int, row: int, look: Any) -> None:
    image[column, row, 0] = look & 255
    image[column, row, 1] = look >> COLOR_SHIFT & 255
    image[column, row, 2] = look >> STATE_SHIFT & 255
