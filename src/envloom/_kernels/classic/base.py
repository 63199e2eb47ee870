"""The base class of the classic control kernels, whose envs keep a few numbers in ``state``."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from envloom._kernels import probe
from envloom._kernels.kernel import Unsupported
from envloom._kernels.resetting import Resetting
from envloom._kernels.stock import NUMPY_NUMBERS, number


class Classic(Resetting):
    """A subclass declares its env's attributes, and this class copies and tries them.

    Attributes:
        coordinates: The fields that make up ``env.state``, in order.
        numbers: The env's attributes that are copied to fields of the same name.
        helpers: The functions of the class's module that its ``step`` calls. ``verify`` checks that
            nobody has patched them.
        trials: Attributes that ``verify`` sets after a reset, so as to reach the rarer branches.
        state_dtypes: The dtypes that ``env.state`` may have.
    """

    coordinates: tuple[str, ...]
    numbers: tuple[str, ...]
    helpers: tuple[str, ...] = ()
    trials: tuple[Mapping[str, Any], ...]
    state_dtypes: tuple[type, ...] = (np.float64,)

    def verify(self, env: Any) -> None:
        kind = type(env)
        helpers = [getattr(sys.modules[kind.__module__], name) for name in self.helpers]
        probe.once(self._play_trials, kind, unpatched=[kind, *helpers])

    def _play_trials(self, kind: type) -> None:
        rng = np.random.default_rng(0)
        for seed, trial in enumerate(({}, *self.trials)):
            env = kind()
            # Round parameters would hide a change in the order of operations.
            for name in self.numbers if seed % 2 else ():
                setattr(env, name, getattr(env, name) * rng.uniform(0.99, 1.01))
            probe.require_same_reset(self, env, seed)
            for name, value in trial.items():
                setattr(env, name, copy.copy(value))
            probe.require_same_steps(self, env, copy.deepcopy(env), 12, seed, ["state"])

    def read(self, env: Any, record: Any) -> None:
        for name in self.numbers:
            record[name] = number(getattr(env, name), name)
        state = getattr(env, "state", None)
        if state is None:
            return
        typed = type(state) is np.ndarray and state.dtype in self.state_dtypes
        values = state.tolist() if typed else state
        if type(values) not in (list, tuple) or len(values) != len(self.coordinates):
            raise Unsupported(
                f"state must be {len(self.coordinates)} float64 values, got {state!r:.80}"
            )
        for name, value in zip(self.coordinates, values, strict=True):
            # A NaN that the kernel itself made must not block the set_attr that mends its cause.
            if not (isinstance(value, float) and value.hex() == record[name].hex()):
                record[name] = number(value, "state")

    def write(self, record: Any, env: Any) -> None:
        env.state = np.array([record[name] for name in self.coordinates])


def is_numpy(value: Any) -> bool:
    """Whether a parameter is a NumPy scalar, which widens a float32 that it meets."""
    return type(value) in NUMPY_NUMBERS


def equals(value: Any, text: str, name: str) -> bool:
    """Whether a parameter, which must be a string, is this one."""
    if not isinstance(value, str):
        raise Unsupported(f"{name} must be a str, got {value!r:.80}")
    return value == text


def floats(names: Iterable[str]) -> dict[str, Any]:
    """Declares float fields. Their values will come from Gymnasium's env."""
    return dict.fromkeys(names, 0.0)


def box(size: int) -> spaces.Box:
    """Declares a space's shape and dtype. The batch takes the bounds from Gymnasium's env."""
    return spaces.Box(-np.inf, np.inf, (size,), np.float32)
