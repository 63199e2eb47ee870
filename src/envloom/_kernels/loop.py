"""The compiled loop over a batch of envs. ``jit`` compiles a copy of it for each kernel.

One call is a *job*: it steps or resets some envs, and writes their rows. The job is described in
the *control block*, an int64 array that holds the addresses of all other arrays. So helper threads
can take parts of a job without running any Python, and the loop counts no references.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from envloom._data.layout import Array
from envloom._data.rows import FIRST, end_flags
from envloom._kernels.intrinsics import (
    add,
    array_at,
    call_python,
    clock,
    generator_at,
    load,
    read_only,
    swap,
    yield_core,
)
from envloom._kernels.kernel import NO_LIMIT
from envloom._runner.watchdog import PHASES, Phase
from envloom._runner.writer import REWARD_LIMIT
from envloom._util.errors import BadValue

# In each compiled copy, a module with the kernel's functions, dtypes and sizes: see `jit`.
kernel: Any = None

# The bits of a job's mode. STEP steps each env and writes its row. With AUTORESET, the row of an
# episode's end gets the flag FIRST, if its env is among AUTORESETS. RESET then resets each env
# whose row has that flag, whether this job wrote the row or not. So Python can do its own work
# between a step and its resets.
# UNCHECKED lets any reward through.
STEP, AUTORESET, RESET, UNCHECKED = 1, 2, 4, 8

# Indices into the control block. What one thread writes often has a LINE to itself, which is two
# cache lines, so that it does not slow the other threads.
LINE = 16
# Set once for the batch, or by the thread pool.
RECORDS, OPTIONS, GENERATORS, NUM_ENVS, CHECK_NAN, THREADS, SPIN_NS, STOP = range(8)
# The address of the first thread's mark, and the id that it shows for the first env.
MARK, FIRST_ID = 8, 9
# The first of the four numbers of `Kernel.sizes`.
SIZES = 10
# If it is not 0, ON_END is the `id` of a Python function. The leader calls it for a finished part
# of a job in which an env awaits its reset, while other parts are unfinished. ENDED is that part.
ON_END, ENDED = 14, 15
# The arguments of the current job.
MODE, COUNT, IDS, ACTIONS, OBS, FLAGS, REWARD, PACKED = range(LINE, LINE + 8)
AUTORESETS = LINE + 8  # the address of a bool for each env
JOB_NUMBER, PARTS_LEFT = 2 * LINE, 3 * LINE
# Then comes a section for each thread. Its first line is the thread's mark (see `watchdog`). Each
# further line is for one of the thread's parts of a job, and holds 1 until some thread claims it.
# The cell after that holds 1 while the part awaits ON_END.
SECTIONS = 4 * LINE
PARTS_PER_THREAD = 8
SECTION_SIZE = (1 + PARTS_PER_THREAD) * LINE

ALONE, LEADER = -1, 0  # the caller's thread, without and with helpers, whose numbers start at 1

_RESETTING, _STEPPING, _IDLE = map(int, (Phase.RESET, Phase.STEP, Phase.IDLE))


def run(
    control: Array,
    thread: int,
    mode: int,
    ids: Array,
    actions: Array,
    obs: Array,
    flags: Array,
    reward: Array,
    packed: Array,
) -> None:
    """Does a job on the envs ``ids``, and returns when all its rows are written.

    A helper thread ignores all but the first two arguments. It works on the leader's jobs, and
    returns when none has come for ``SPIN_NS``.

    Args:
        packed: Bytes for the columns that are read less often: the episode returns, the episode
            lengths, the actions, the infos of the step and of the reset, and ``final_obs``. Each
            starts at a multiple of 8.
    """
    if thread <= LEADER:
        control[MODE], control[COUNT], control[IDS] = mode, len(ids), ids.ctypes.data
        control[ACTIONS], control[OBS] = actions.ctypes.data, obs.ctypes.data
        control[FLAGS], control[REWARD] = flags.ctypes.data, reward.ctypes.data
        control[PACKED] = packed.ctypes.data
    parts = 1 if thread == ALONE else control[THREADS] * PARTS_PER_THREAD
    if thread == LEADER:
        swap(control, PARTS_LEFT, parts)
        for part in range(parts):
            control[_unclaimed(part) + 1] = 0
            swap(control, _unclaimed(part), 1)
        add(control, JOB_NUMBER, 1)
    section, hands_over = max(thread, 0), thread == LEADER and control[ON_END] != 0
    mark = control[MARK]
    if section:
        mark = np.int64(control.ctypes.data) + 8 * (SECTIONS + section * SECTION_SIZE)
    while True:
        job = load(control, JOB_NUMBER)
        # A thread takes its own parts first, since their envs are in its core's cache. Then it
        # takes other threads' parts, starting with those that their owners would reach last.
        for turn in range(parts):
            offset = turn if turn < PARTS_PER_THREAD else parts + PARTS_PER_THREAD - 1 - turn
            part = (section * PARTS_PER_THREAD + offset) % parts
            cell = _unclaimed(part)
            if thread == ALONE or (load(control, cell) and swap(control, cell, 0)):
                count = control[COUNT]
                start, stop = count * part // parts, count * (part + 1) // parts
                _advance(control, mark, start, stop)
                if control[ON_END] and _any_finished(
                    array_at(control[FLAGS] + start, (stop - start,), np.uint8)
                ):
                    swap(control, cell + 1, 1)
                add(control, PARTS_LEFT, -1)
                if hands_over:
                    _hand_over_ends(control, parts)
        if thread == ALONE:
            return
        deadline = clock() + control[SPIN_NS]
        if thread == LEADER:
            while load(control, PARTS_LEFT) and not load(control, STOP):
                # Spin first: after a yield, another process may keep the core for milliseconds.
                if clock() > deadline:
                    yield_core()
            return
        while load(control, JOB_NUMBER) == job:
            if clock() > deadline or load(control, STOP):
                return
            yield_core()


def _hand_over_ends(control: Array, parts: int) -> None:
    """Lets Python begin new episodes while the helpers go on stepping."""
    for part in range(parts):
        if load(control, _unclaimed(part) + 1) and load(control, PARTS_LEFT):
            control[_unclaimed(part) + 1], control[ENDED] = 0, part
            call_python(control[ON_END])


def _unclaimed(part: int) -> int:
    """The index of the cell that says whether this part is still free."""
    return SECTIONS + part // PARTS_PER_THREAD * SECTION_SIZE + (1 + part % PARTS_PER_THREAD) * LINE


def _advance(control: Array, mark_at: int, start: int, stop: int) -> None:
    """Does the job's rows from ``start`` to ``stop``. This is the counterpart of ``StepLoop``."""
    mode, count, check_nan = control[MODE], control[COUNT], control[CHECK_NAN]
    env_bytes, info_bytes, action_size, obs_size = kernel.sizes(control)
    action_bytes, obs_bytes = (
        action_size * kernel.ACTION_ITEM_BYTES,
        obs_size * kernel.OBS_ITEM_BYTES,
    )
    records_at = control[RECORDS]
    options = array_at(control[OPTIONS], (control[NUM_ENVS],), kernel.OPTIONS)
    generators = array_at(control[GENERATORS], (control[NUM_ENVS],), np.int64)
    autoresets = array_at(control[AUTORESETS], (control[NUM_ENVS],), np.uint8)
    ids = array_at(control[IDS], (count,), np.int64)
    flags = array_at(control[FLAGS], (count,), np.uint8)
    rewards = array_at(control[REWARD], (count,), np.float64)
    returns = array_at(control[PACKED], (count,), np.float64)
    lengths = array_at(control[PACKED] + 8 * count, (count,), np.int64)
    actions_at, obs_at, copies_at = control[ACTIONS], control[OBS], control[PACKED] + 16 * count
    infos_at = copies_at + (count * action_bytes + 7) // 8 * 8
    infos_size = (count * info_bytes + 7) // 8 * 8
    final_at = infos_at + 2 * infos_size
    mark, first_id = array_at(mark_at, (2,), np.int64), control[FIRST_ID]
    mark[1] += 1
    # The indices are unsigned, so that Numba adds no test for a negative one.
    for row in range(np.uint64(start), np.uint64(stop)):
        i = np.uint64(ids[row])
        env_at = records_at + ids[row] * env_bytes
        env = array_at(env_at, (1,), kernel.ENV)[0]
        place = obs_at + np.int64(row) * obs_bytes
        flat_obs = array_at(place, (obs_size,), kernel.OBS_ITEM)
        obs = kernel.obs_at(place, obs_size)
        info = array_at(env_at + kernel.INFO_OFFSET, (info_bytes,), np.uint8)
        info_place = infos_at + np.int64(row) * info_bytes
        if mode & STEP:
            mark[0] = (first_id + ids[row]) * PHASES + _STEPPING
            offset = np.int64(row) * action_bytes
            given = array_at(actions_at + offset, (action_size,), kernel.ACTION)
            _copy(given, array_at(copies_at + offset, (action_size,), kernel.ACTION))
            _clear(flat_obs)
            action = kernel.action_at(actions_at + offset, action_size)
            # The generator is made in the call, so a step that draws nothing never loads it.
            reward, terminated = kernel.step(env, action, generator_at(generators[i]), obs)
            rewards[row] = reward
            _copy(info, array_at(info_place, (info_bytes,), np.uint8))
            if not (abs(rewards[row]) <= REWARD_LIMIT or mode & UNCHECKED):
                if abs(rewards[row]) < np.inf:
                    raise BadValue("reward overflows float32")
                if check_nan and rewards[row] != rewards[row]:
                    raise BadValue("reward must not be NaN")
            if check_nan:
                kernel.refuse_nan(place, obs_size)
            returns[row] = env["_return"] = env["_return"] + rewards[row]
            lengths[row] = env["_length"] = env["_length"] + 1
            env["_elapsed_steps"] += 1
            truncated = env["_elapsed_steps"] >= env["_max_episode_steps"]
            autoreset = bool(mode & AUTORESET) & bool(autoresets[i])
            flags[row] = flag = end_flags(bool(terminated), truncated, True, autoreset)
        else:
            flag = flags[row]
        if flag & FIRST and mode & RESET:
            mark[0] = (first_id + ids[row]) * PHASES + _RESETTING
            final = array_at(final_at + place - obs_at, (obs_size,), kernel.OBS_ITEM)
            _copy(flat_obs, final)
            _clear(flat_obs)
            env["_return"], env["_length"], env["_elapsed_steps"] = 0.0, 0, 0
            for index in range(len(kernel.FIRST_INFO)):
                info[index] = kernel.FIRST_INFO[index]
            kernel.reset(env, options[i], generator_at(generators[i]), obs)
            _copy(info, array_at(info_place + infos_size, (info_bytes,), np.uint8))
            if check_nan:
                kernel.refuse_nan(place, obs_size)
    mark[0] = first_id * PHASES + _IDLE


def truncate(env: Any) -> None:
    """For the ``step`` of an env with a time limit of its own: this step is the last."""
    env["_elapsed_steps"] = NO_LIMIT


# These are plain loops, since a slice assignment adds seconds to the time that compiling takes.


def _copy(source: Array, target: Array) -> None:
    for index in range(len(source)):
        target[index] = source[index]


def _clear(values: Array) -> None:
    for index in range(len(values)):
        values[index] = 0


def _any_finished(flags: Array) -> bool:
    found = False
    for index in range(len(flags)):
        found |= (flags[index] != 0) & (flags[index] & FIRST == 0)
    return found


def _has_nan(values: Array) -> bool:
    found = False
    for index in range(len(values)):
        found |= values[index] != values[index]
    return found


# `kernel.refuse_nan` is the first of these. For a Dict, it is a chain with a link for each leaf of
# floats, since Numba needs the type of each leaf and the text of each error as constants.


def refuse_nan(address: int, size: int) -> None:
    if _has_nan(array_at(address, (size,), kernel.OBS_ITEM)):
        raise BadValue("obs must not hold NaN")


def refuse_nothing(address: int, size: int) -> None:
    pass


def leaf_check(name: str, offset: int, leaf: Array, rest: Callable[[int, int], None]) -> Any:
    """Returns a function that checks one leaf like this example, and then calls ``rest``."""
    message, count, dtype = f"{name} must not hold NaN", leaf.size, leaf.dtype

    def refuse_nan_in_leaf(address: int, size: int) -> None:
        if _has_nan(array_at(address + offset, (count,), dtype)):
            raise BadValue(message)
        rest(address, size)

    return refuse_nan_in_leaf


# `kernel.sizes` is one of these two, as the kernel has `any_size` or not.


def given_sizes(control: Array) -> Any:
    return control[SIZES], control[SIZES + 1], control[SIZES + 2], control[SIZES + 3]


def fixed_sizes(control: Array) -> Any:
    return kernel.SIZES


# `kernel.obs_at` is one of these three: for `any_size`, for a Dict, and for any other space.


def sized_obs(address: int, size: int) -> Any:
    return array_at(address, (size,), kernel.OBS)


def dict_obs(address: int, size: int) -> Any:
    return array_at(address, (1,), kernel.OBS)[0]


def array_obs(address: int, size: int) -> Any:
    return array_at(address, kernel.OBS_SHAPE, kernel.OBS)


# `kernel.action_at` is one of these three: for `any_size`, for a scalar, and for an array.


def sized_action(address: int, size: int) -> Any:
    return read_only(array_at(address, (size,), kernel.ACTION))


def scalar_action(address: int, size: int) -> Any:
    return array_at(address, (1,), kernel.ACTION)[0]


def array_action(address: int, size: int) -> Any:
    return read_only(array_at(address, kernel.ACTION_SHAPE, kernel.ACTION))
