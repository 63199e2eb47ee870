"""The envs of one kernel as arrays of records, and the calls that move them."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from envloom._data.layout import OBJECT, Array
from envloom._data.rows import Lazy, LazyRows, Rows, patched
from envloom._kernels import loop
from envloom._kernels.kernel import Kernel, row_bytes, row_shape
from envloom._kernels.thread_pool import Crew

_U8, _F64, _I64 = np.dtype(np.uint8), np.dtype(np.float64), np.dtype(np.int64)
_capsule_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Bank:
    """Knows nothing of seeds, levels or Gymnasium. An env needs a generator before its reset.

    Attributes:
        envs: A record for each env, which begins as ``first``.
        options: A record for each env, which its next reset reads.
        generators: NumPy's own objects, from which the compiled code draws. Set by ``draw_from``.
    """

    def __init__(
        self, kernel: Kernel, first: Array, count: int, check_nan: bool, threads: int = 1
    ) -> None:
        from envloom._kernels.jit import compile_loop

        self._run = compile_loop(kernel)
        self.envs = _repeat(first, count)
        self.options = _repeat(kernel.read_options(None), count)
        self.generators: list[np.random.Generator | None] = [None] * count
        self.every = np.arange(count, dtype=_I64)
        self._streams = np.zeros(count, _I64)
        self.form = form = _Form(kernel, count)
        self._whole = form.sizes(count)
        self._board = board = np.zeros(loop.SEAT + threads * loop.SEAT_SIZE, _I64)
        board[loop.ENVS], board[loop.OPTIONS] = self.envs.ctypes.data, self.options.ctypes.data
        board[loop.STREAMS], board[loop.NUM_ENVS] = self._streams.ctypes.data, count
        board[loop.CHECK_NAN] = check_nan
        self._no_actions = np.zeros((0, *form.action_shape), form.action)
        empty = [np.zeros(0, kind) for kind in (_U8, _F64, _U8)]
        no_obs = np.zeros((0, *form.obs_shape), form.obs)
        idle = (loop.STEP, self.every[:0], self._no_actions, no_obs, *empty)
        self.crew = Crew(self._run, board, threads, idle)

    def draw_from(self, env_id: int, generator: np.random.Generator) -> None:
        address = _capsule_address(generator.bit_generator.capsule, b"BitGenerator")
        self.generators[env_id], self._streams[env_id] = generator, address

    def reset(self, ids: Array) -> Rows:
        shape, size = self.form.sizes(len(ids))
        obs, rest = np.zeros(shape, self.form.obs), np.zeros(size, _U8)
        flags, reward = np.zeros(len(ids), _U8), np.zeros(len(ids))
        job = (np.ascontiguousarray(ids, _I64), self._no_actions, obs, flags, reward, rest)
        self._run(self._board, loop.ALONE, loop.RESET, *job)
        return _rows(self.form, ids, obs, flags, reward, rest)

    def step(self, mode: int, ids: Array | None, actions: Array) -> Written:
        """``actions`` has a row for each env, of the space's shape. The loop checks no sizes."""
        form, alone = self.form, self.crew.alone
        if ids is None:
            ids, (shape, size) = self.every, self._whole
        else:
            ids, (shape, size), alone = np.ascontiguousarray(ids, _I64), form.sizes(len(ids)), True
        actions, count = np.ascontiguousarray(actions, form.action), shape[0]
        obs, rest = np.empty(shape, form.obs), np.empty(size, _U8)
        flags, reward = np.empty(count, _U8), np.empty(count)
        if alone:
            self._run(self._board, loop.ALONE, mode, ids, actions, obs, flags, reward, rest)
        else:
            self.crew.step(mode, ids, actions, obs, flags, reward, rest)
        return _rows(form, ids, obs, flags, reward, rest)


def _repeat(record: Array, count: int) -> Array:
    return np.tile(record.view(_U8), count).view(record.dtype)  # by bytes, to keep the padding


class _Form:
    """The types and sizes of the columns."""

    def __init__(self, kernel: Kernel, count: int) -> None:
        obs, action = kernel.observation_space, kernel.action_space
        self.obs, self.obs_shape = np.dtype(np.dtype(obs.dtype).name), row_shape(obs)
        self.action, self.action_shape = np.dtype(np.dtype(action.dtype).name), row_shape(action)
        self._obs_bytes, self._action_bytes = row_bytes(obs), row_bytes(action)
        self.no_levels, self.no_infos = np.full(count, -1, _I64), np.full(count, None, OBJECT)

    def sizes(self, count: int) -> tuple[tuple[int, ...], int]:
        """The shape of ``obs``, and the bytes of ``rest``."""
        actions = (count * self._action_bytes + 7) // 8 * 8
        return (count, *self.obs_shape), 16 * count + actions + count * self._obs_bytes


def _rows(form: _Form, ids: Array, obs: Array, flags: Array, reward: Array, rest: Array) -> Written:
    rows = Written.__new__(Written)
    rows.env_id, rows.flags, rows.reward = ids, flags, reward
    rows.obs = rows.prev_obs = [obs]
    rows.form, rows.rest, rows.opening = form, rest, False
    return rows


def _action(rows: Written) -> list[Array]:
    form, count = rows.form, len(rows.flags)
    return [np.ndarray((count, *form.action_shape), form.action, rows.rest, 16 * count)]


def _totals(position: int, dtype: np.dtype[Any]) -> Any:
    return Lazy(lambda r: np.ndarray(len(r.flags), dtype, r.rest, 8 * position * len(r.flags)))


class Written(LazyRows):
    """Rows as the loop wrote them, whose less wanted columns are cut from ``rest``."""

    form: _Form
    rest: Array

    episode_return = _totals(0, _F64)
    episode_length = _totals(1, _I64)
    action: Any = Lazy(_action)
    final_obs: Any = Lazy(lambda rows: [rows.last_obs()])
    level: Any = Lazy(lambda rows: rows.form.no_levels[: len(rows.flags)])
    final_level: Any = Lazy(lambda rows: rows.level)
    info: Any = Lazy(lambda rows: rows.form.no_infos[: len(rows.flags)])
    final_info: Any = Lazy(lambda rows: rows.info)

    def last_obs(self) -> Array:
        return patched(self.obs[0], self.restarted().nonzero()[0], self.finals())

    def finals(self) -> Array:
        """It counts in the rows that restarted. The others hold whatever the memory held."""
        [obs] = self.obs
        return np.ndarray(obs.shape, obs.dtype, self.rest, len(self.rest) - obs.nbytes)
