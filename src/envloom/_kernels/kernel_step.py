"""A kernel in place of one real env's ``step``, so that the wrappers around it run as ever."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from envloom._data.infos import thaw_info
from envloom._data.rows import TERMINATED, TRUNCATED
from envloom._kernels import loop
from envloom._kernels.gymnasium_internals import get_generator, require_generator
from envloom._kernels.kernel import Kernel, Unsupported, row_shape
from envloom._kernels.state_arrays import KernelRows, StateArrays
from envloom._kernels.stock import InPlace, Stock, read_checked

_MODE = loop.STEP | loop.UNCHECKED  # a wrapper may yet mend a bad value, and the batch checks it
_ARRAY, _INTEGERS = np.ndarray, (int, np.int64)


class KernelStep:
    """Copies an env's state in, runs the kernel, and copies the state back.

    All that can be is prepared in advance. A simulation leaves the processor's caches cold, so each
    line of a step was measured at three times its cost alone. For the same reason, the envs of an
    ``InPlace`` kernel should use shallow copies of one instance, which share its arrays.
    """

    def __init__(self, stock: Stock) -> None:
        kernel = stock.kernel
        assert kernel is not None
        self._stock, space = stock, kernel.action_space
        self._arrays = arrays = StateArrays(kernel, kernel.new_record(), 1, check_nan=False)
        rows, self._record = arrays.blank_rows(arrays.all_ids), arrays.records[0]
        self._action = np.zeros((1, *row_shape(space)), space.dtype)
        self._dtype, self._shape = self._action.dtype, row_shape(space)
        self._choices = range(getattr(space, "n", 0))
        self._elapsed_steps = arrays.records["_elapsed_steps"].data
        self._run = arrays.job(_MODE, rows, self._action)
        self._rows, self._obs, self._info_views = rows, rows.block, _info_views(kernel, rows)
        self._flags, self._reward = rows.flags.data, rows.reward.data
        self._is_current: Callable[[Any], bool] | None = None
        self._memory, self._as_read = arrays.records.view(np.uint8).data, b""

    def step(self, env: Any, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        """Returns what ``env.step`` would. If it raises ``Unsupported``, the env is unchanged."""
        if type(action) is _ARRAY and not self._choices:
            is_usual = action.dtype == self._dtype and action.shape == self._shape
        else:
            is_usual = type(action) in _INTEGERS and int(action) in self._choices
        if not is_usual:
            raise Unsupported(f"the kernel takes {self._dtype} actions")
        self._action[0] = action
        stock, is_current = self._stock, self._is_current
        if is_current is not None and is_current(env):
            self._memory[:] = self._as_read
            self._run()
        else:
            self._read(env)
            self._run()
            stock.write(self._record, env)
        if self._info_views is None:
            info = thaw_info(self._rows.step_infos()[0], 0)
        else:
            info = {}
            for key, view in self._info_views:
                info[key] = view[0]
        flags = self._flags[0]
        return (
            stock.observation(self._obs[0], env),
            stock.reward(self._reward[0], self._record),
            flags & TERMINATED != 0,
            flags & TRUNCATED != 0,
            info,
        )

    def _read(self, env: Any) -> None:
        self._is_current = None
        read_checked(self._stock.read, env, self._record)
        if (generator := get_generator(env)[0]) is None:
            raise Unsupported("it has not been reset")
        if generator is not self._arrays.generators[0]:
            require_generator(generator)
            self._arrays.set_generator(0, generator)
        self._elapsed_steps[0] = 0
        if isinstance(self._stock, InPlace):
            self._is_current, self._as_read = self._stock.watch(env), bytes(self._memory)


def _info_views(kernel: Kernel, rows: KernelRows) -> list[tuple[str, Any]] | None:
    """For each key, a view whose item 0 has the value's own type. Only plain numbers have one."""
    views: list[tuple[str, Any]] = []
    for key, example in kernel.info.items():
        column = rows.info_records(0).view(kernel.info_dtype())[key]
        if not (type(example) in (bool, int, float) or isinstance(example, np.number | np.bool_)):
            return None
        views.append((key, column if isinstance(example, np.generic) else column.data))
    return views
