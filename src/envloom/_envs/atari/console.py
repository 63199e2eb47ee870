"""The emulator, and a way back to any moment of it that is exact.

ale-py's ``restoreState`` alone is not. It leaves out the screen and whether a frame is half drawn,
which changes the course of Qbert and Tetris, among others. So a moment is reached by replaying
the inputs from a little earlier, or, if that ends up elsewhere, from before the game began.
"""

from __future__ import annotations

import zlib
from typing import NamedTuple

import ale_py
from ale_py import roms

from envloom._util.errors import UsageError

_MARK_EVERY = 128  # frames; a mark costs less than one
# Their saved states drop or round a variable, so a wrong moment could pass for the right one.
_ALWAYS_FROM_START = ("chopper_command", "miniature_golf", "pitfall2")


class Moment(NamedTuple):
    before_game: bytes  # the machine before its reset, which clears all that a state leaves out
    inputs: bytes  # one for each frame since
    mark: bytes  # the machine at a recent frame
    mark_frame: int
    checksum: int  # of the machine and the screen after the last input


class Console:
    """Whoever calls ``ale.act`` appends the action to ``inputs``, and often calls ``keep_up``."""

    def __init__(self, rom: str, max_frames: int | None) -> None:
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)  # first, or it prints a banner
        path = roms.get_rom_path(rom)
        if path is None or ale_py.ALEInterface.isSupportedROM(path) is None:
            raise UsageError(f"ale-py cannot run {rom}")  # loadROM would end the process
        self.ale = ale = ale_py.ALEInterface()
        # The emulator's own stickiness keeps an action that its saved states leave out.
        ale.setFloat("repeat_action_probability", 0.0)
        ale.setInt("max_num_frames_per_episode", max_frames or 0)
        ale.loadROM(path)
        self.inputs = bytearray()
        self._trusts_marks = rom not in _ALWAYS_FROM_START
        self._just_loaded = ale.cloneState()
        self.new_game(forget=True)

    def new_game(self, forget: bool) -> None:
        """The console's memory outlives a game. ``forget`` is as good as loading the ROM anew."""
        if forget:
            self.ale.restoreState(self._just_loaded)
        self._before_game = self._just_loaded if forget else self.ale.cloneState()
        self.ale.reset_game()
        self.inputs.clear()
        self._marks = [(0, self._before_game)] * 2  # frame 0 stands for no mark

    def keep_up(self) -> None:
        """Keeps two marks, so that the older is far enough back for the screen to be redrawn."""
        if len(self.inputs) >= self._marks[1][0] + _MARK_EVERY:
            self._marks = [self._marks[1], (len(self.inputs), self.ale.cloneState())]

    def moment(self) -> Moment:
        (frame, mark), start = self._marks[0], self._before_game.serialize()
        return Moment(start, bytes(self.inputs), mark.serialize(), frame, self._checksum())

    def go_to(self, moment: Moment) -> None:
        """Raises ``UsageError``, and stays where it was, if the replay does not arrive."""
        here = self.moment()
        if not self._replay(moment):
            self._replay(here)
            raise UsageError("replaying this Atari state does not lead to the moment it saved")

    def _replay(self, moment: Moment) -> bool:
        self._before_game, mark = ale_py.ALEState(moment.before_game), ale_py.ALEState(moment.mark)
        self._marks = [(moment.mark_frame, mark)] * 2
        self.inputs[:] = moment.inputs
        if moment.mark_frame and self._trusts_marks:
            self.ale.restoreState(mark)
            if self._arrives(moment, moment.mark_frame):
                return True
        self.ale.restoreState(self._before_game)
        self.ale.reset_game()
        return self._arrives(moment, 0)

    def _arrives(self, moment: Moment, start: int) -> bool:
        for action in moment.inputs[start:]:
            self.ale.act(action)
        return self._checksum() == moment.checksum

    def _checksum(self) -> int:
        return zlib.crc32(self.ale.getScreen().data, zlib.crc32(self.ale.cloneState().serialize()))
