"""Checks a built-in kernel against the installed Gymnasium before a batch may use it.

Another version of Gymnasium, NumPy or the C library may compute other numbers. So once in each
process, the kernel and the real env play a few short episodes, and must agree in every bit.
"""

from __future__ import annotations

import copy
import functools
import inspect
import sys
from typing import Any

import numpy as np

from envloom._data.rows import TERMINATED, Rows
from envloom._kernels import loop
from envloom._kernels.classic.stock import Stock
from envloom._kernels.kernel import Unsupported
from envloom._kernels.state_arrays import StateArrays

_STEPS = 12  # of each trial


def require_equal(stock: Stock, kind: type) -> None:
    """Raises ``Unsupported`` if Gymnasium's class ``kind`` is patched, or gives other results."""
    module = sys.modules[kind.__module__]
    helpers = [value for name, value in vars(module).items() if name in stock.helpers]
    functions = [*helpers, *(f for f in vars(kind).values() if callable(f))]
    for function in functions:
        if not inspect.isfunction(function) or function.__code__.co_filename != module.__file__:
            raise Unsupported(f"{kind.__name__} has been patched with {function!r:.80}")
    try:
        _play_trials(stock, kind, *functions)
    except (AttributeError, TypeError) as error:
        message = f"this version of {kind.__name__} has other attributes ({error})"
        raise Unsupported(message) from None


@functools.cache
def _play_trials(stock: Stock, kind: type, *functions: Any) -> None:
    """``functions`` is only part of the cache's key, so that reloaded code is tried again."""
    kernel, rng = stock.kernel, np.random.default_rng(0)
    arrays = StateArrays(kernel, kernel.new_record(), 1, check_nan=False)
    record = arrays.records[0]  # a view
    for seed, trial in enumerate(({}, *stock.trials)):
        env = kind()
        # Round parameters would hide a change in the order of operations.
        for name in stock.numbers if seed % 2 else ():
            setattr(env, name, getattr(env, name) * rng.uniform(0.99, 1.01))
        stock.read(env, record)
        arrays.set_generator(0, np.random.default_rng(seed))
        _require_same(stock, env, env.reset(seed=seed)[0], record, arrays.reset(arrays.all_ids))
        for name, value in trial.items():
            setattr(env, name, copy.copy(value))
        stock.read(env, record)
        env.action_space.seed(seed)
        for _ in range(_STEPS):
            action = env.action_space.sample()
            action = action * 1.5 if env.action_space.shape else action  # some beyond the bounds
            obs, *outcome = env.step(action)
            rows = arrays.step(loop.STEP, None, np.array([action]))
            _require_same(stock, env, obs, record, rows)
            terminated = rows.flagged(TERMINATED).item()
            if outcome != [rows.reward[0], terminated, False, {}]:
                message = f"this version of {kind.__name__} has other rewards, flags or infos"
                raise Unsupported(message)
            if terminated:
                break


def _require_same(stock: Stock, env: Any, obs: Any, record: Any, rows: Rows) -> None:
    state = [record[name] for name in stock.coordinates]
    if obs.tobytes() != rows.obs[0][0].tobytes() or list(env.state) != state:
        name = type(env).__name__
        raise Unsupported(f"{name} gives other numbers with the libraries installed here")
