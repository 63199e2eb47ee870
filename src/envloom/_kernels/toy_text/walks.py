"""FrozenLake and CliffWalking, which are nothing but their tables, and so share a compiled loop."""

from __future__ import annotations

import copy
import dataclasses
import inspect
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from envloom._kernels import probe
from envloom._kernels.kernel import Kernel, Unsupported
from envloom._kernels.resetting import Resetting
from envloom._kernels.stock import Alone
from envloom._kernels.toy_text.tables import INTEGERS, START, Table, draw, table_of

_NO_ACTION = -1


def reset(env: Any, options: Any, rng: Any, obs: Any) -> None:
    obs[0] = draw(env, START, rng).state
    env.last_action = _NO_ACTION


def step(env: Any, action: Any, rng: Any, obs: Any) -> tuple[float, bool]:
    outcome = draw(env, START + 1 + env.s * env.actions + action, rng)
    obs[0], env.last_action = outcome.state, action
    return outcome.reward, outcome.terminated


KERNEL = Kernel(
    "",
    reset,
    step,
    spaces.Discrete(1),  # the batch takes the size from Gymnasium's env
    spaces.Discrete(4),
    state={"s": 0, "last_action": _NO_ACTION, "is_numpy": True},
    params={"states": 0, "actions": 0, "outcomes_at": 0, "firsts_at": 0},
    info={"prob": 1.0},
    reset_info={"prob": 1},
)


class Walk(Resetting):
    """An env whose state is one number, ``s``.

    Attributes:
        trial: The arguments of the env on which ``verify`` plays, which make it draw the most.
        attributes: Those of the env that a step changes.
    """

    alone = Alone.PYTHON  # under a wrapper, each step would have to look for an edit of the table
    steps_to_repay = 64
    trial: Mapping[str, Any] = {"is_slippery": True}
    attributes: tuple[str, ...] = ("s", "lastaction")

    def verify(self, env: Any) -> None:
        kind = type(env)
        sample = sys.modules[kind.__module__].categorical_sample
        probe.once(self._play_trials, kind, unpatched=[kind, sample])

    def _play_trials(self, kind: type) -> None:
        taken = inspect.signature(kind).parameters  # older releases have fewer
        env = kind(**{name: value for name, value in self.trial.items() if name in taken})
        for seed in range(8):
            probe.require_same_reset(self, env, seed)
            env.s = self.trial_state(env, seed)
            twin = copy.copy(env)  # a deep copy of the table would take longer than all the rest
            twin.np_random = copy.deepcopy(env.np_random)
            probe.require_same_steps(self, env, twin, 6, seed, self.attributes)

    def trial_state(self, env: Any, seed: int) -> int:
        """Where one episode of ``verify`` starts. Some are next to the goal."""
        return int(len(env.P) - 2 - seed)

    def read(self, env: Any, record: Any) -> None:
        record["states"] = env.observation_space.n
        self.read_episode(env, record)
        self.read_table(env, record)

    def read_episode(self, env: Any, record: Any) -> None:
        state, action = getattr(env, "s", 0), getattr(env, "lastaction", None)
        if type(state) not in INTEGERS or not 0 <= state < record["states"]:
            raise Unsupported(f"s must be an int below {record['states']}, got {state!r:.80}")
        record["s"], record["is_numpy"] = state, type(state) is not int
        record["last_action"] = action if type(action) in INTEGERS else _NO_ACTION

    def read_table(self, env: Any, record: Any, *masks: Any) -> Table:
        record["actions"] = actions = int(self.kernel.action_space.n)  # type: ignore[attr-defined]
        table = table_of(env, actions, *masks)
        record["outcomes_at"] = table.outcomes.ctypes.data
        record["firsts_at"] = table.firsts.ctypes.data
        return table

    def write(self, record: Any, env: Any) -> None:
        env.s = record["s"] if record["is_numpy"] else int(record["s"])
        action: np.int64 = record["last_action"]
        env.lastaction = None if action == _NO_ACTION else action

    def observation(self, row: Any, env: Any) -> int:
        return int(row)


class FrozenLake(Walk):
    entry_point = "gymnasium.envs.toy_text.frozen_lake:FrozenLakeEnv"
    kernel = dataclasses.replace(KERNEL, name="FrozenLake-v1")
    trial: Mapping[str, Any] = {"success_rate": 0.6, "reward_schedule": (3, -2, 0.5)}

    def require_alike(self, kwargs: Mapping[str, Any]) -> None:
        if kwargs.get("desc") is None and kwargs.get("map_name", "") is None:
            raise Unsupported("with map_name=None, each env draws a map of its own")


class CliffWalking(Walk):
    entry_point = "gymnasium.envs.toy_text.cliffwalking:CliffWalkingEnv"
    kernel = dataclasses.replace(KERNEL, name="CliffWalking-v1")
