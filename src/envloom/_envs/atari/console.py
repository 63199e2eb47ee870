"""The Atari emulator, with snapshots that restore it exactly.

ale-py's ``restoreState`` alone is not exact. It leaves out the screen and whether a frame is half
drawn, which changes the course of Qbert and Tetris, among others. So a snapshot is restored by
replaying the inputs since a *keyframe*: an ale-py state from a little earlier. If a checksum shows
that this ended elsewhere, the whole game is replayed.
"""

from __future__ import annotations

import zlib
from typing import NamedTuple

import ale_py
from ale_py import roms

from envloom._util.errors import UsageError

_KEYFRAME_EVERY = 128  # frames. Taking one costs less than emulating one frame.
# These games' ale-py states drop or round a variable, so a wrong replay could pass the checksum.
_ALWAYS_FROM_START = ("chopper_command", "miniature_golf", "pitfall2")


class Snapshot(NamedTuple):
    before_game: bytes  # the state before the game's reset, which clears all that a state omits
    inputs: bytes  # one action for each frame since that reset
    keyframe: bytes
    keyframe_at: int  # how many inputs came before the keyframe; 0 if there is none
    checksum: int  # of the state and the screen after the last input


class Console:
    """An emulator with one game loaded.

    For speed, its user calls ``ale.act`` directly. It must then append each action to ``inputs``,
    and call ``update_keyframes`` once in each step.
    """

    def __init__(self, rom: str, max_frames: int | None) -> None:
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)  # first, or it prints a banner
        path = roms.get_rom_path(rom)
        if path is None or ale_py.ALEInterface.isSupportedROM(path) is None:
            raise UsageError(f"ale-py cannot run {rom}")  # loadROM would end the process
        self.ale = ale = ale_py.ALEInterface()
        # The env makes actions sticky itself, because ale-py's states omit the action that is held.
        ale.setFloat("repeat_action_probability", 0.0)
        ale.setInt("max_num_frames_per_episode", max_frames or 0)
        ale.loadROM(path)
        self.inputs = bytearray()
        self._trusts_keyframes = rom not in _ALWAYS_FROM_START
        self._just_loaded = ale.cloneState()
        self.new_game(clear_memory=True)

    def new_game(self, clear_memory: bool) -> None:
        """The console's memory outlives a game. ``clear_memory`` equals loading the ROM again."""
        if clear_memory:
            self.ale.restoreState(self._just_loaded)
        self._before_game = self._just_loaded if clear_memory else self.ale.cloneState()
        self.ale.reset_game()
        self.inputs.clear()
        self._keyframes = [(0, self._before_game)] * 2

    def update_keyframes(self) -> None:
        """Keeps the last two, so that a replay from the older is long enough to draw the screen."""
        if len(self.inputs) >= self._keyframes[1][0] + _KEYFRAME_EVERY:
            self._keyframes = [self._keyframes[1], (len(self.inputs), self.ale.cloneState())]

    def snapshot(self) -> Snapshot:
        (at, keyframe), start = self._keyframes[0], self._before_game.serialize()
        return Snapshot(start, bytes(self.inputs), keyframe.serialize(), at, self._checksum())

    def restore(self, snapshot: Snapshot) -> None:
        """Raises ``UsageError``, and stays where it was, if no replay gives the saved checksum."""
        present = self.snapshot()
        if not self._try_restore(snapshot):
            self._try_restore(present)
            raise UsageError("replaying this Atari state does not lead to the moment it saved")

    def _try_restore(self, snapshot: Snapshot) -> bool:
        self._before_game = ale_py.ALEState(snapshot.before_game)
        keyframe = ale_py.ALEState(snapshot.keyframe)
        self._keyframes = [(snapshot.keyframe_at, keyframe)] * 2
        self.inputs[:] = snapshot.inputs
        if snapshot.keyframe_at and self._trusts_keyframes:
            self.ale.restoreState(keyframe)
            if self._replay(snapshot.inputs[snapshot.keyframe_at :]) == snapshot.checksum:
                return True
        self.ale.restoreState(self._before_game)
        self.ale.reset_game()
        return self._replay(snapshot.inputs) == snapshot.checksum

    def _replay(self, inputs: bytes) -> int:
        """Emulates a frame for each input, and returns the checksum after the last."""
        for action in inputs:
            self.ale.act(action)
        return self._checksum()

    def _checksum(self) -> int:
        return zlib.crc32(self.ale.getScreen().data, zlib.crc32(self.ale.cloneState().serialize()))
