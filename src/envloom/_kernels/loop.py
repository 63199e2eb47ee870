"""The batch loop. ``jit`` compiles a copy for each kernel, with ``kernel`` filled in.

A job is described on the board, an int64 array, by plain addresses: so other threads can take
part of it with no Python in between, and no array in the loop counts references.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from envloom._data.layout import Array
from envloom._data.rows import FIRST, OVER, TERMINATED, TRUNCATED
from envloom._kernels.intrinsics import (
    add,
    array_at,
    clock,
    generator_at,
    load,
    pause,
    read_only,
    swap,
)
from envloom._runner.watchdog import PHASES, Phase
from envloom._runner.writer import REWARD_LIMIT
from envloom._util.errors import BadValue

# A module with reset and step, and the dtypes, shapes and sizes that `jit` lists.
kernel: Any = None

RESET, STEP, STEP_ON = range(3)  # STEP_ON resets the envs that finish

# The cells of the board. What one thread writes often has a LINE, two of the cache's, to itself.
LINE = 16
ENVS, OPTIONS, STREAMS, NUM_ENVS, CHECK_NAN, SEATS, PATIENCE, STOP = range(8)
MODE, COUNT, IDS, ACTIONS, OBS, FLAGS, REWARD, REST = range(LINE, LINE + 8)
JOB, LEFT = 2 * LINE, 3 * LINE
SEAT = 4 * LINE  # each seat has a line for its mark (see `watch`), then one for each ticket
TICKETS = 4  # parts of a job for each seat
SEAT_SIZE = (1 + TICKETS) * LINE
ALONE, LEAD = -1, 0  # else the seat of a helper

_RESETTING, _STEPPING, _IDLE = map(int, (Phase.RESET, Phase.STEP, Phase.IDLE))


def run(
    board: Array,
    seat: int,
    mode: int,
    ids: Array,
    actions: Array,
    obs: Array,
    flags: Array,
    reward: Array,
    rest: Array,
) -> None:
    """Resets or steps the envs ``ids``. A helper ignores all but the first two arguments.

    ``rest`` gets the returns, the lengths, the actions and ``final_obs``, each 8-aligned.
    """
    if seat <= LEAD:
        board[MODE], board[COUNT], board[IDS] = mode, len(ids), ids.ctypes.data
        board[ACTIONS], board[OBS] = actions.ctypes.data, obs.ctypes.data
        board[FLAGS], board[REWARD] = flags.ctypes.data, reward.ctypes.data
        board[REST] = rest.ctypes.data
    parts = 1 if seat == ALONE else board[SEATS] * TICKETS
    if seat == LEAD:
        swap(board, LEFT, parts)
        for part in range(parts):
            swap(board, _ticket(part), 1)
        add(board, JOB, 1)
    home = max(seat, 0)
    while True:
        job = load(board, JOB)
        # Its own parts first, whose envs are in this core's cache; then others', from their end.
        for turn in range(parts):
            part = home * TICKETS + (turn if turn < TICKETS else parts + TICKETS - 1 - turn)
            part %= parts
            if seat == ALONE or (load(board, _ticket(part)) and swap(board, _ticket(part), 0)):
                count = board[COUNT]
                mark = SEAT + home * SEAT_SIZE
                _advance(board, mark, count * part // parts, count * (part + 1) // parts)
                add(board, LEFT, -1)
        if seat == ALONE:
            return
        deadline = clock() + board[PATIENCE]
        if seat == LEAD:
            while load(board, LEFT) and not load(board, STOP):
                if clock() > deadline:  # not at once: a rival would keep the core for milliseconds
                    pause()
            return
        while load(board, JOB) == job:
            if clock() > deadline or load(board, STOP):
                return
            pause()


def _ticket(part: int) -> int:
    return SEAT + part // TICKETS * SEAT_SIZE + (1 + part % TICKETS) * LINE


def _advance(board: Array, mark: int, start: int, stop: int) -> None:
    mode, count, check_nan = board[MODE], board[COUNT], board[CHECK_NAN]
    envs = array_at(board[ENVS], (board[NUM_ENVS],), kernel.ENV)
    options = array_at(board[OPTIONS], (board[NUM_ENVS],), kernel.OPTIONS)
    streams = array_at(board[STREAMS], (board[NUM_ENVS],), np.int64)
    ids = array_at(board[IDS], (count,), np.int64)
    flags = array_at(board[FLAGS], (count,), np.uint8)
    rewards = array_at(board[REWARD], (count,), np.float64)
    returns = array_at(board[REST], (count,), np.float64)
    lengths = array_at(board[REST] + 8 * count, (count,), np.int64)
    actions_at, obs_at, told_at = board[ACTIONS], board[OBS], board[REST] + 16 * count
    final_at = told_at + (count * kernel.ACTION_BYTES + 7) // 8 * 8
    board[mark + 1] += 1
    for row in range(np.uint64(start), np.uint64(stop)):  # unsigned: no test for index -1
        i = np.uint64(ids[row])
        env = envs[i]
        place = obs_at + np.int64(row) * kernel.OBS_BYTES
        obs = array_at(place, kernel.OBS_SHAPE, kernel.OBS)
        values = array_at(place, (kernel.OBS_SIZE,), kernel.OBS)
        flag = 0
        if mode != RESET:
            board[mark] = ids[row] * PHASES + _STEPPING
            offset = np.int64(row) * kernel.ACTION_BYTES
            given = array_at(actions_at + offset, (kernel.ACTION_SIZE,), kernel.ACTION)
            _copy(given, array_at(told_at + offset, (kernel.ACTION_SIZE,), kernel.ACTION))
            _clear(values)
            action = kernel.action_at(actions_at + offset)
            # A generator for each call, so that a step that draws nothing does not fetch one.
            reward, terminated = kernel.step(env, action, generator_at(streams[i]), obs)
            rewards[row] = reward
            if not abs(rewards[row]) <= REWARD_LIMIT:
                if abs(rewards[row]) < np.inf:
                    raise BadValue("reward overflows float32")
                if check_nan and rewards[row] != rewards[row]:
                    raise BadValue("reward must not be NaN")
            if check_nan and _has_nan(values):
                raise BadValue("obs must not hold NaN")
            returns[row] = env._return = env._return + rewards[row]  # noqa: SLF001
            lengths[row] = env._length = env._length + 1  # noqa: SLF001
            env._elapsed_steps += 1  # noqa: SLF001
            if terminated:
                flag = TERMINATED | OVER
            if env._elapsed_steps >= env._max_episode_steps:  # noqa: SLF001
                flag |= TRUNCATED | OVER
        if mode == RESET or (flag and mode == STEP_ON):
            board[mark] = ids[row] * PHASES + _RESETTING
            _copy(values, array_at(final_at + place - obs_at, (kernel.OBS_SIZE,), kernel.OBS))
            _clear(values)
            env._return, env._length, env._elapsed_steps = 0.0, 0, 0  # noqa: SLF001
            kernel.reset(env, options[i], generator_at(streams[i]), obs)
            if check_nan and _has_nan(values):
                raise BadValue("obs must not hold NaN")
            flag |= FIRST
        flags[row] = flag
    board[mark] = _IDLE


# Plain loops: a slice assignment would add seconds to the time that a kernel takes to compile.


def _copy(source: Array, target: Array) -> None:
    for index in range(len(source)):
        target[index] = source[index]


def _clear(values: Array) -> None:
    for index in range(len(values)):
        values[index] = 0


def _has_nan(values: Array) -> bool:
    found = False
    for index in range(len(values)):
        found |= values[index] != values[index]
    return found


def scalar_action(address: int) -> Any:
    return array_at(address, (1,), kernel.ACTION)[0]


def array_action(address: int) -> Any:
    return read_only(array_at(address, kernel.ACTION_SHAPE, kernel.ACTION))
