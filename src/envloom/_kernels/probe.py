"""Holds a built-in kernel to the Gymnasium, NumPy and C library that are installed."""

from __future__ import annotations

import copy
import inspect
import sys
from typing import Any

import numpy as np

from envloom._data.rows import TERMINATED
from envloom._kernels import loop
from envloom._kernels.classic.stock import Stock, Unfit
from envloom._kernels.state_arrays import Bank

_STEPS = 12  # of each trial

_passed: set[tuple[Any, ...]] = set()


def require_equal(stock: Stock, kind: type) -> None:
    """Raises ``Unfit`` unless the kernel and Gymnasium's class ``kind`` agree in every bit."""
    module = sys.modules[kind.__module__]
    own = [value for name, value in vars(module).items() if name in stock.helpers]
    functions = [*own, *(f for f in vars(kind).values() if callable(f))]
    for function in functions:
        if not inspect.isfunction(function) or function.__code__.co_filename != module.__file__:
            raise Unfit(f"{kind.__name__} has been patched with {function!r:.80}")
    key = (stock, *functions)
    if key not in _passed:
        try:
            _compare(stock, kind)
        except (AttributeError, TypeError) as error:
            raise Unfit(f"this version of {kind.__name__} has other attributes ({error})") from None
        _passed.add(key)


def _compare(stock: Stock, kind: type) -> None:
    kernel, rng = stock.kernel, np.random.default_rng(0)
    bank = Bank(kernel, kernel.blank(), 1, check_nan=False)
    for seed, trial in enumerate(({}, *stock.trials)):
        core = kind()
        # Round values would hide a change in the order of operations.
        for name in stock.numbers if seed % 2 else ():
            setattr(core, name, getattr(core, name) * rng.uniform(0.99, 1.01))
        stock.read(core, bank.envs[0])
        bank.draw_from(0, np.random.default_rng(seed))
        _require(stock, core, bank, core.reset(seed=seed)[0], bank.reset(bank.every).obs[0][0])
        for name, value in trial.items():
            setattr(core, name, copy.copy(value))
        stock.read(core, bank.envs[0])
        core.action_space.seed(seed)
        for _ in range(_STEPS):
            action = core.action_space.sample()
            action = action * 1.5 if core.action_space.shape else action  # some beyond the bounds
            obs, *outcome = core.step(action)
            rows = bank.step(loop.STEP, None, np.array([action]))
            _require(stock, core, bank, obs, rows.obs[0][0])
            if outcome != [rows.reward[0], bool(rows.flags[0] & TERMINATED), False, {}]:
                raise Unfit(f"this version of {kind.__name__} has other rewards, flags or infos")
            if outcome[1]:
                break


def _require(stock: Stock, core: Any, bank: Bank, theirs: Any, ours: Any) -> None:
    state = [bank.envs[name][0] for name in stock.coordinates]
    if theirs.tobytes() != ours.tobytes() or list(core.state) != state:
        raise Unfit(f"{type(core).__name__} gives other numbers with the libraries installed here")
