"""The one compiled step of all the MuJoCo envs.

It follows a *program*: a record with an env's parameters, and the addresses of the arrays in its
own ``MjModel`` and ``MjData``. No state is copied, so an edit of either shows in the next step.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from envloom._kernels.exact import (
    STACK_SIZE,
    clip,
    cos,
    multiply_add,
    pairwise_sum,
    rounded,
    sin,
    square,
)
from envloom._kernels.intrinsics import array_at, call_c, call_python
from envloom._kernels.kernel import Unsupported
from envloom._kernels.mujoco.mujoco_internals import (
    ADVANCE,
    CLEAR,
    DECLINED,
    DONE,
    FAILED,
    FORWARD,
    JOB,
)

RUN, STAND, REACH, BALANCE, BALANCE_TWO = range(5)  # the kinds of reward
COPY, CLIP, SINE, COSINE, MINUS, LENGTH, SQUARE = range(7)  # what a part does to its source
FLOAT64, FLOAT32, INT64 = range(3)  # how a part is stored

_LARGEST_ACTION = 1e15  # beyond it, NumPy may warn of an overflow in the action's cost


def _fields(**names: str) -> list[tuple[str, str]]:
    return [(name, code) for code, text in names.items() for name in text.split()]


# A stretch of numbers. A program has three tables of these. In `results`, each is written `target`
# bytes into the observation (at stage 0) or the info (at stage 1). In `sums`, each is added up to
# the address `target`, before the simulation (at stage 0) or after it. In `limits`, each must lie
# strictly between `low` and `high` for the env to be healthy.
PART = np.dtype(_fields(i8="source count operation other store stage target", f8="low high"))

PROGRAM = np.dtype(
    [
        # Addresses, of which an unused one is 0, and the lengths of the arrays that they point to.
        *_fields(i8="simulator call raise_failure call_binding"),
        *_fields(i8="timestep ctrl scratch position masses bodies goal hand"),
        *_fields(i8="speeds results result_count sums sum_count limits limit_count"),
        # Choices, which are all 0 by default.
        *_fields(i8="task narrow_cost has_contact scores_first may_end fused_dot fused_einsum"),
        # Parameters.
        *_fields(f8="frame_skip forward_weight control_weight contact_weight if_healthy if_not"),
        *_fields(f8="cost_low cost_high goal_weight hand_weight noise"),
        ("starts", "i8", (2, 3)),  # for qpos and qvel: the start's address, their own, and a length
        # The last step's sums, and its terms with the signs that they have in an info.
        *_fields(f8="mass control_sum contact_sum"),
        *_fields(f8="forward survive effort control to_goal to_hand distance spin"),
        ("contact", "f8", (2,)),  # the term, and whether `cost_high` has replaced it
        ("place", "f8", (2,)),
        ("velocity", "f8", (2,)),
    ]
)


def step(env: Any, action: Any, rng: Any, obs: Any) -> tuple[float, bool]:
    program = array_at(env.program[0], (1,), PROGRAM)[0]
    for index in range(len(action)):
        if not abs(action[index]) < _LARGEST_ACTION:
            raise Unsupported("the action is out of the kernel's range")
    ctrl = _floats(program.ctrl, len(action))
    for index in range(len(action)):
        ctrl[index] = action[index]
    # Helpers are compiled into each caller, so going round twice saves seconds of compiling.
    x = y = 0.0
    for after in range(2):
        if after:
            _call_mujoco(program, ADVANCE)
        _add_up(program, after)
        if program.task == RUN:
            x, y = program.place[0], program.place[1]
            _locate(program)
        elif program.task == REACH and after != program.scores_first:
            _charge_distances(program)
    reward, terminated = _score(program, x, y)
    _write_results(program, env, obs)
    return reward, terminated


def reset(env: Any, options: Any, rng: Any, obs: Any) -> None:
    """That of the envs in ``tasks.RESET_INFOS``, which add uniform noise to a fixed start."""
    program = array_at(env.program[0], (1,), PROGRAM)[0]
    _call_mujoco(program, CLEAR)
    for part in range(2):
        count = program.starts[part, 2]
        start = _floats(program.starts[part, 0], count)
        values = _floats(program.starts[part, 1], count)
        for index in range(count):
            values[index] = start[index] + rng.uniform(-program.noise, program.noise)
    _call_mujoco(program, FORWARD)
    _write_results(program, env, obs)


def _call_mujoco(program: Any, job: int) -> None:
    array_at(program.call, (JOB + 1,), np.int64)[JOB] = job
    outcome = call_c(program.simulator, program.call) if program.simulator else DECLINED
    if outcome != DONE:
        call_python(program.raise_failure if outcome == FAILED else program.call_binding)


def _score(program: Any, x: float, y: float) -> tuple[float, bool]:
    """``x`` and ``y`` are where a runner was before the step."""
    timestep, healthy = _floats(program.timestep, 1)[0], _is_healthy(program)
    if program.task == BALANCE_TWO:
        tip, speeds = _floats(program.position, 3), _floats(program.speeds, 3)
        program.distance = -(0.01 * square(tip[0]) + square(tip[2] - 2))
        program.spin = -(0.001 * square(speeds[1]) + 0.005 * square(speeds[2]))
        healthy = not tip[2] <= 1
    program.survive = reward = program.if_healthy if healthy else program.if_not
    narrow, cost = program.narrow_cost != 0, program.contact_weight * program.contact_sum
    program.effort = -program.control_sum
    program.control = -rounded(
        rounded(program.control_weight, narrow) * program.control_sum, narrow
    )
    program.contact[0] = -clip(cost, program.cost_low, program.cost_high)
    program.contact[1] = cost > program.cost_high
    if program.task == RUN:
        dt = timestep * program.frame_skip
        program.velocity[0] = (program.place[0] - x) / dt
        program.velocity[1] = (program.place[1] - y) / dt
        program.forward = program.forward_weight * program.velocity[0]
        costs = -program.control + -program.contact[0] if program.has_contact else -program.control
        reward = program.forward + program.survive - costs
    elif program.task == STAND:
        program.forward = _floats(program.position, 1)[0] / timestep
        reward = program.forward + program.control + program.contact[0] + 1
    elif program.task == REACH:
        reward = program.to_goal + program.control
        reward = reward + program.to_hand if program.hand else reward
    elif program.task == BALANCE_TWO:
        reward = program.survive + program.distance + program.spin
    return reward, program.may_end != 0 and not healthy


def _locate(program: Any) -> None:
    """Finds where a runner is: at two coordinates, or at the centre of mass of all its bodies."""
    if not program.masses:
        position = _floats(program.position, 2)
        program.place[0], program.place[1] = position[0], position[1]
        return
    masses = _floats(program.masses, program.bodies)
    centres = _floats(program.position, 3 * program.bodies)
    for axis in range(2):
        moment = 0.0
        for body in range(len(masses)):
            centre = centres[3 * body + axis]
            moment = multiply_add(masses[body], centre, moment, program.fused_einsum)
        program.place[axis] = moment / program.mass


def _is_healthy(program: Any) -> bool:
    healthy, limits = True, array_at(program.limits, (program.limit_count,), PART)
    for number in range(len(limits)):
        limit = limits[number]
        values = _floats(limit.source, limit.count)
        for index in range(len(values)):
            healthy &= limit.low < values[index] < limit.high
    return healthy


def _charge_distances(program: Any) -> None:
    here, offset = _floats(program.position, 3), _floats(program.scratch, 3)
    for turn in range(2 if program.hand else 1):
        there = _floats(program.hand if turn else program.goal, 3)
        for axis in range(3):
            offset[axis] = here[axis] - there[axis]
        distance = _length(offset, program.fused_dot)
        if turn:
            program.to_hand = -distance * program.hand_weight
        else:
            program.to_goal = -distance * program.goal_weight


def _add_up(program: Any, stage: int) -> None:
    sums = array_at(program.sums, (program.sum_count,), PART)
    for number in range(len(sums)):
        part = sums[number]
        if part.stage == stage:
            values, narrow = _floats(part.source, part.count), part.store == FLOAT32
            terms = _floats(program.scratch + 8 * STACK_SIZE, part.count)
            for index in range(part.count):
                value = clip(values[index], part.low, part.high)
                terms[index] = rounded(value * value, narrow) if part.operation == SQUARE else value
            stack = _floats(program.scratch, STACK_SIZE)
            _floats(part.target, 1)[0] = pairwise_sum(terms, stack, narrow)


def _length(vector: Any, fused: int) -> float:
    total = 0.0
    for index in range(len(vector)):
        total = multiply_add(vector[index], vector[index], total, fused)
    return math.sqrt(total)


def _write_results(program: Any, env: Any, obs: Any) -> None:
    # The info's layout differs from env to env, so it is reached as what follows `env.program`.
    obs_at, info_at = np.int64(obs.ctypes.data), np.int64(env.program.ctypes.data) + 8
    results = array_at(program.results, (program.result_count,), PART)
    for number in range(len(results)):
        part = results[number]
        source = _floats(part.source, part.count)
        target: int = (info_at if part.stage else obs_at) + part.target
        for index in range(part.count):
            value = source[index]
            if part.operation == CLIP:
                value = clip(value, part.low, part.high)
            elif part.operation == SINE:
                value = sin(value)
            elif part.operation == COSINE:
                value = cos(value)
            elif part.operation == MINUS:
                value -= _floats(part.other, part.count)[index]
            elif part.operation == LENGTH:
                value = _length(_floats(part.source, 2), program.fused_dot)
            if part.store == FLOAT64:
                _floats(target, part.count)[index] = value
            elif part.store == FLOAT32:
                array_at(target, (part.count,), np.float32)[index] = value
            else:
                array_at(target, (part.count,), np.int64)[index] = value


def _floats(address: int, count: int) -> Any:
    return array_at(address, (count,), np.float64)
