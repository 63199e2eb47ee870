"""A kernel in place of one real env's ``step``, so that the wrappers around it run as ever."""

from __future__ import annotations

from typing import Any

import numpy as np

from envloom._data.infos import thaw_info
from envloom._data.rows import TERMINATED, TRUNCATED
from envloom._kernels import loop
from envloom._kernels.gymnasium_internals import get_generator
from envloom._kernels.kernel import NO_LIMIT, Unsupported, row_shape
from envloom._kernels.state_arrays import StateArrays
from envloom._kernels.stock import Stock

_MODE = loop.STEP | loop.UNCHECKED  # a wrapper may yet mend a bad value, and the batch checks it


class SingleStep:
    """Copies an env's state in, runs the kernel, and copies the state back."""

    def __init__(self, stock: Stock) -> None:
        kernel = stock.kernel
        assert kernel is not None
        self._stock, space = stock, kernel.action_space
        self._arrays = arrays = StateArrays(kernel, kernel.new_record(), 1, check_nan=False)
        self._rows, self._record = arrays.blank_rows(arrays.all_ids), arrays.records[0]
        self._action = np.zeros((1, *row_shape(space)), space.dtype)
        self._choices = range(getattr(space, "n", 0))
        self._limit = arrays.records["_max_episode_steps"].data

    def __call__(self, env: Any, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        """Returns what ``env.step`` would. If it raises ``Unsupported``, the env is unchanged."""
        stock, arrays, rows, record = self._stock, self._arrays, self._rows, self._record
        ours = self._action
        if type(action) is np.ndarray and not self._choices:
            is_usual = action.dtype == ours.dtype and action.shape == ours.shape[1:]
        else:
            is_usual = type(action) in (int, np.int64) and int(action) in self._choices
        if not is_usual:
            raise Unsupported(f"the kernel takes {ours.dtype} actions")
        ours[0] = action
        read_checked(stock.read, env, record)
        if (generator := get_generator(env)[0]) is None:
            raise Unsupported("it has not been reset")
        if generator is not arrays.generators[0]:
            arrays.set_generator(0, generator)
        self._limit[0] = NO_LIMIT
        arrays.run(_MODE, rows, ours)
        stock.write(record, env)
        flags = rows.flags.item()
        return (
            stock.observation(rows.block[0], env),
            stock.reward(rows.reward.item(), record),
            bool(flags & TERMINATED),
            bool(flags & TRUNCATED),
            thaw_info(rows.step_infos()[0], 0),
        )


def read_checked(read: Any, env: Any, record: Any) -> None:
    """Runs a ``Stock.read``. An env that it cannot make sense of is ``Unsupported`` too."""
    try:
        read(env, record)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise Unsupported(f"{type(error).__name__}: {error}") from None
