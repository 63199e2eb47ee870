"""The Atari emulator, with snapshots that restore it exactly.

ale-py's ``restoreState`` alone is not exact. It leaves out the screen and whether a frame is half
drawn, which changes the course of Qbert and Tetris, among others. So a snapshot is restored by
replaying the inputs since a *keyframe*: an ale-py state from a little earlier. If a checksum shows
that this ended elsewhere, the whole game is replayed.

Once a batch takes snapshots, each step adds a *near* keyframe, and a restore tries one of those
first. That replays four to seven frames, in place of about two hundred.
"""

from __future__ import annotations

import zlib
from collections import deque
from typing import NamedTuple

import ale_py
from ale_py import roms

from envloom._util.errors import UsageError

_KEYFRAME_EVERY = 128  # frames. Taking one costs less than emulating one frame.
_NEAR_EVERY, _NEAR_BACK = 4, 4  # frames between near keyframes, and the fewest to replay from one
# These games' ale-py states drop or round a variable, so a wrong replay could pass the checksum.
_ALWAYS_FROM_START = ("chopper_command", "miniature_golf", "pitfall2")


class Snapshot(NamedTuple):
    before_game: bytes  # the state before the game's reset, which clears all that a state omits
    inputs: bytes  # one action for each frame since that reset
    keyframe: bytes
    keyframe_at: int  # how many inputs came before the keyframe; 0 if there is none
    checksum: int  # of the state and the screen after the last input
    near: tuple[int, bytes] | None = None  # a near keyframe, after how many inputs came before it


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
        self._near: deque[tuple[int, ale_py.ALEState]] = deque(maxlen=0)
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
        self._near.clear()

    def update_keyframes(self) -> None:
        """Keeps the last two, so that a replay from the older is long enough to draw the screen."""
        if len(self.inputs) >= self._keyframes[1][0] + _KEYFRAME_EVERY:
            self._keyframes = [self._keyframes[1], (len(self.inputs), self.ale.cloneState())]
        if self._near.maxlen:
            self.update_near_keyframes()

    def update_near_keyframes(self) -> None:
        near, now = self._near, len(self.inputs)
        if near.maxlen and (not near or now >= near[-1][0] + _NEAR_EVERY):
            near.append((now, self.ale.cloneState()))

    def keep_near_keyframes(self) -> None:
        """From now on. It replays its way to this moment, so that this has one too."""
        if self._trusts_keyframes and not self._near.maxlen:
            self._near = deque(maxlen=_NEAR_BACK // _NEAR_EVERY + 1)
            self.restore(self.snapshot())

    def snapshot(self) -> Snapshot:
        (at, keyframe), start = self._keyframes[0], self._before_game.serialize()
        inputs = bytes(self.inputs)
        far_enough = [one for one in self._near if one[0] <= len(inputs) - _NEAR_BACK]
        near = (far_enough[-1][0], far_enough[-1][1].serialize()) if far_enough else None
        return Snapshot(start, inputs, keyframe.serialize(), at, self._checksum(), near)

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
        starts = [(snapshot.keyframe_at, keyframe)] if snapshot.keyframe_at else []
        if snapshot.near is not None:
            starts.insert(0, (snapshot.near[0], ale_py.ALEState(snapshot.near[1])))
        for at, start in starts if self._trusts_keyframes else ():
            self.ale.restoreState(start)
            if self._replay(snapshot.inputs, at) == snapshot.checksum:
                return True
        self.ale.restoreState(self._before_game)
        self.ale.reset_game()
        return self._replay(snapshot.inputs, 0) == snapshot.checksum

    def _replay(self, inputs: bytes, start: int) -> int:
        """Emulates a frame for each input from ``start`` on, and returns the last checksum."""
        self.inputs[:] = inputs[:start]
        self._near.clear()
        for action in inputs[start:]:
            if len(inputs) - len(self.inputs) < _NEAR_BACK + _NEAR_EVERY or not self._near:
                self.update_near_keyframes()
            self.ale.act(action)
            self.inputs.append(action)
        return self._checksum()

    def _checksum(self) -> int:
        return zlib.crc32(self.ale.getScreen().data, zlib.crc32(self.ale.cloneState().serialize()))
