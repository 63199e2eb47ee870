"""Makes the usual frames, grey and 84 by 84, from only the parts of the screen that changed.

Turning two whole screens grey and resizing one costs half as much as emulating a step. So screens
are read as the emulator keeps them, as indices of colours, and compared. Each tile of 5 by 40
pixels makes 2 by 21 of the frame, and only the tiles that differ are converted, pooled and resized.
"""

from __future__ import annotations

import functools

import ale_py
import cv2
import numpy as np

from envloom._data.layout import Array
from envloom._envs.atari.frames import Pixels, Stack, resized
from envloom._envs.atari.settings import Settings

_SCREEN, _SIZE = (210, 160), 84
_HEIGHT, _WIDTH, _SMALL_HEIGHT, _SMALL_WIDTH = 5, 40, 2, 21  # of a tile
_ACROSS = _SCREEN[1] // _WIDTH
_WORDS = _SCREEN[0] * _SCREEN[1] // 8  # screens are compared in words of 8 pixels
_SMALL_LINE = np.dtype(f"V{_SMALL_WIDTH}")
# The emulator's grey for each of the 128 NTSC colours, which have the even indices. ale-py has no
# call for its palette. A PAL game has another, and a taller screen.
_NTSC = bytes.fromhex(
    "004a6f8eaac0d6ec 405f7a94acc1d6e9 3f576e8396a7b8c7 3b556b8194a7b7c7"
    "2c445a6e8092a1b0 334a5f738495a4b2 273f556b7d8f9fae 16314960748899a9"
    "1129405568798999 203c556d8296a8ba 28455f788da2b6c8 2b4a657f97adc1d4"
    "2847627c93a9bdcf 294a68849db5cbdf 2f4f6b859db3c8dc 2f4f6b859db3c8dc"
)
_GREYS = np.frombuffer(_NTSC, np.uint8).repeat(2)


def _lines(height: int, of_tile: int) -> Array:
    """For each tile, the indices of its lines. A *line* is one row of one tile.

    The picture is ``height`` high, a tile is ``of_tile`` high, and lines count in memory order.
    """
    numbers = np.arange(height * _ACROSS).reshape(-1, of_tile, _ACROSS)
    return numbers.swapaxes(1, 2).reshape(-1, of_tile)


_LINES, _SMALL_LINES = _lines(_SCREEN[0], _HEIGHT), _lines(_SIZE, _SMALL_HEIGHT)
_TILE_OF_WORD = np.tile((_LINES.argsort(None) // _HEIGHT).repeat(_WIDTH // 8), 3).astype(np.uint8)


def can_tile(ale: ale_py.ALEInterface, settings: Settings) -> bool:
    """Whether ``TiledFrames`` is exact for this game, these settings and this OpenCV."""
    usual = settings.grayscale and settings.size == _SIZE and settings.frame_skip > 1
    if not (usual and tuple(ale.getScreenDims()) == _SCREEN and _tiles_resize_exactly()):
        return False
    return np.array_equal(_grey(ale.getScreen()), ale.getScreenGrayscale())


@functools.cache
def _tiles_resize_exactly() -> bool:
    """Whether tiles resize as a whole screen does. That depends on how this OpenCV rounds."""
    screen = np.random.default_rng(0).integers(256, size=_SCREEN, dtype=np.uint8)
    tiles = screen.reshape(-1, _WIDTH)[_LINES.ravel()]
    whole = resized(screen, _SIZE, _SIZE).reshape(-1, _SMALL_WIDTH)[_SMALL_LINES.ravel()]
    return np.array_equal(resized(tiles, _SMALL_WIDTH, len(whole)), whole)


class TiledFrames(Stack):
    """Gives the same frames as ``Frames``.

    A tile of the frame is unchanged if it is the same in four screens: the two of this step, and
    the two of the step before. That takes three comparisons, each of a screen with the one before
    it: within the last step, between the steps, and within this step. The first is kept.
    """

    def __init__(self, ale: ale_py.ALEInterface, settings: Settings) -> None:
        super().__init__((settings.frame_stack, _SIZE, _SIZE))
        self._grab = ale.getScreen
        # Steps take turns to put their older screen in place 0 or 2. The newer is always in place
        # 1, so either pair is one contiguous array. The comparisons have the same three places.
        screens = np.zeros((3, *_SCREEN), np.uint8)
        words = screens.reshape(3, -1).view(np.uint64)
        differs = np.ones((3, _WORDS), bool)
        self._differs, self._between = differs.reshape(-1), differs[1]
        self._newer, self._newer_words = screens[1], words[1]
        # A turn has its older screen, that screen's words, its comparison, and the pair's lines.
        self._turn, self._other_turn = (
            (screens[k], words[k], differs[k], screens[k // 2 :][:2].reshape(2, -1, _WIDTH))
            for k in (0, 2)
        )
        self._has_older = False
        # None means that it has not been needed, and can be made from the last step's screens.
        self._pooled: Pixels | None = np.zeros(_SCREEN, np.uint8)

    def move_to(self, stack: Pixels) -> None:
        super().move_to(stack)
        self._newest_lines = self._newest.reshape(-1).view(_SMALL_LINE)

    def capture_older(self) -> None:
        self._grab(self._turn[0])
        self._has_older = True

    def push(self) -> None:
        _, older, within, lines = turn = self._turn
        np.not_equal(older, self._newer_words, self._between)
        self._grab(self._newer)
        np.not_equal(older, self._newer_words, within)
        front, back = self._shift
        front[:] = back
        tiles = np.bincount(_TILE_OF_WORD.take(self._differs.nonzero()[0])).nonzero()[0]
        if count := len(tiles):
            both = _grey(lines.take(_LINES.take(tiles, 0), 1).reshape(2, -1))
            pooled = np.maximum(both[0], both[1]).reshape(-1, _WIDTH)
            small = resized(pooled, _SMALL_WIDTH, count * _SMALL_HEIGHT)
            self._newest_lines.put(_SMALL_LINES.take(tiles, 0), small.view(_SMALL_LINE))
        self._turn, self._other_turn = self._other_turn, turn
        self._has_older, self._pooled = False, None

    def push_cut_short(self) -> None:
        front, back = self._shift
        front[:] = back
        if self._has_older:
            self._set_pooled_screen(np.maximum(self._pooled_screen(), _grey(self._turn[0])))
            self._newest[:] = resized(self._pooled_screen(), _SIZE, _SIZE)

    def restart(self, pool: bool) -> None:
        if not pool:
            self.capture_older()
        self.push()
        self.stack[:-1] = self._newest

    def _pooled_screen(self) -> Pixels:
        if self._pooled is not None:
            return self._pooled
        return np.maximum(_grey(self._other_turn[0]), _grey(self._newer))

    def _set_pooled_screen(self, pooled: Pixels) -> None:
        self._pooled, self._has_older = pooled, False
        self._differs.fill(True)


def _grey(colours: Pixels) -> Pixels:
    return cv2.LUT(colours, _GREYS)  # type: ignore[return-value]
