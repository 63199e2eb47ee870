"""Taxi: a table, with an action mask in each info, and a passenger who may change their mind."""

from __future__ import annotations

import marshal
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from envloom._kernels.exact import integer_below
from envloom._kernels.intrinsics import array_at
from envloom._kernels.kernel import Kernel, Unsupported
from envloom._kernels.stock import PYTHON_NUMBERS, number
from envloom._kernels.toy_text import walks
from envloom._kernels.toy_text.tables import Table

# A state's digits are the taxi's cell, the passenger's place (a stop, or aboard), and their goal.
_STATES, _ACTIONS, _STOPS, _PLACES, _ABOARD = 500, 6, 4, 5, 4
_PER_CELL = _PLACES * _STOPS


def reset(env: Any, options: Any, rng: Any, obs: Any) -> None:
    walks.reset(env, options, rng, obs)
    env.will_change = env.is_fickle and rng.random() < env.fickle_probability
    env.was_reset = True
    _copy_mask(env)


def step(env: Any, action: Any, rng: Any, obs: Any) -> tuple[float, bool]:
    before = env.s
    result = walks.step(env, action, rng, obs)
    is_riding = before // _STOPS % _PLACES == _ABOARD and before // _PER_CELL != env.s // _PER_CELL
    if env.is_fickle and env.will_change and is_riding:
        goal = integer_below(_STOPS - 1, rng)  # of the stops other than the present goal
        obs[0] = env.s = env.s // _STOPS * _STOPS + goal + (goal >= before % _STOPS)
        env.will_change, env.is_numpy = False, True
    _copy_mask(env)
    return result


def _copy_mask(env: Any) -> None:
    mask = array_at(env.masks_at + env.s * _ACTIONS, (_ACTIONS,), np.int8)
    for action in range(_ACTIONS):
        env.info.action_mask[action] = mask[action]


class Taxi(walks.Walk):
    entry_point = "gymnasium.envs.toy_text.taxi:TaxiEnv"
    trial: Mapping[str, Any] = {
        "is_rainy": True,
        "fickle_passenger": True,
        "fickle_probability": 0.7,
    }
    attributes = (*walks.Walk.attributes, "fickle_step")
    queries = ("action_mask", "decode", "encode")
    kernel = Kernel(
        "Taxi-v4",
        reset,
        step,
        spaces.Discrete(_STATES),
        spaces.Discrete(_ACTIONS),
        state={**walks.KERNEL.state, "will_change": False, "was_reset": False},
        params={
            **walks.KERNEL.params,
            "masks_at": 0,
            "fickle_probability": 0.0,
            "is_fickle": False,
        },
        info={"prob": 1.0, "action_mask": np.zeros(_ACTIONS, np.int8)},
    )

    def trial_state(self, env: Any, seed: int) -> int:
        return 3 * seed * _PER_CELL + _ABOARD * _STOPS + seed % _STOPS

    def read_episode(self, env: Any, record: Any) -> None:
        super().read_episode(env, record)
        record["will_change"] = _flag(env, "fickle_step")

    def read_table(self, env: Any, record: Any, *masks: Any) -> Table:
        if (record["states"], len(env.locs)) != (_STATES, _STOPS):
            raise Unsupported(f"it must have {_STATES} states and {_STOPS} locs")
        record["is_fickle"] = _flag(env, "fickle_passenger")
        name = "fickle_probability"
        record[name] = number(env.fickle_probability, name, PYTHON_NUMBERS)
        inputs = env.desc.dtype, env.desc.shape, env.desc.tobytes(), marshal.dumps(env.locs, 2)
        table = super().read_table(env, record, env.action_mask, inputs)
        record["masks_at"] = table.masks.ctypes.data
        return table

    def write(self, record: Any, env: Any) -> None:
        super().write(record, env)
        env.fickle_step = bool(record["will_change"])
        if record["was_reset"]:  # only drawing turns the taxi, and only a reset turns it back
            env.taxi_orientation, record["was_reset"] = 0, False


def _flag(env: Any, name: str) -> bool:
    if type(value := getattr(env, name)) is not bool:
        raise Unsupported(f"{name} must be a bool, got {value!r:.80}")
    return value
