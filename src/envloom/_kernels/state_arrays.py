"""The state of a batch of compiled envs, and the calls into the loop that step and reset them."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from envloom._data.infos import FrozenInfo, record_format
from envloom._data.layout import OBJECT, Array
from envloom._data.rows import FIRST, Lazy, LazyRows, patched
from envloom._kernels import loop
from envloom._kernels.kernel import Kernel, leaves_of, row_bytes, row_dtype, row_shape
from envloom._kernels.thread_pool import ThreadPool

_U8, _F64, _I64 = np.dtype(np.uint8), np.dtype(np.float64), np.dtype(np.int64)
_capsule_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class StateArrays:
    """The envs of one kernel, as arrays. It knows nothing of seeds, levels or Gymnasium.

    The compiled loop holds the addresses of these arrays, so they must only be changed in place.

    Attributes:
        records: Each env's state. All start as copies of ``first``.
        options: For each env, the record of options that its next reset reads.
        generators: The NumPy generator from which each env draws. An env must get one from
            ``set_generator`` before its first reset.
        generator_addresses: What the loop really draws from: the ``bitgen_t`` of each.
        autoresets: Whether ``loop.AUTORESET`` applies to each env. At first it does to all.
    """

    def __init__(
        self, kernel: Kernel, first: Array, count: int, check_nan: bool, threads: int = 1
    ) -> None:
        from envloom._kernels.jit import compile_loop  # imports Numba

        self._run = compile_loop(kernel)
        self.records = _repeat(first, count)
        self.options = _repeat(kernel.options_record(None), count)
        self.generators: list[np.random.Generator | None] = [None] * count
        self.all_ids = np.arange(count, dtype=_I64)
        self.generator_addresses = addresses = np.zeros(count, _I64)
        self.autoresets = np.ones(count, bool)
        self._form = form = _RowFormat(kernel, count)
        self._sizes_for_all = form.sizes(count)
        self._control = control = np.zeros(loop.SECTIONS + threads * loop.SECTION_SIZE, _I64)
        control[loop.RECORDS] = self.records.ctypes.data
        control[loop.OPTIONS] = self.options.ctypes.data
        control[loop.GENERATORS] = addresses.ctypes.data
        control[loop.AUTORESETS] = self.autoresets.ctypes.data
        control[loop.NUM_ENVS], control[loop.CHECK_NAN] = count, check_nan
        control[loop.SIZES : loop.SIZES + 4] = kernel.sizes()
        control[loop.MARK] = control[loop.SECTIONS :].ctypes.data
        self._no_actions = np.zeros((0, *form.action_shape), form.action)
        no_obs = np.zeros((0, *form.obs_shape), form.obs)
        empty = [np.zeros(0, dtype) for dtype in (_U8, _F64, _U8)]
        no_job = (0, self.all_ids[:0], self._no_actions, no_obs, *empty)
        self.pool = ThreadPool(self._run, control, threads, no_job)

    @property
    def compiled(self) -> Callable[..., None]:
        return self._run

    def show_on(self, mark: memoryview, first_id: int) -> None:
        """Makes the caller's thread write to this mark, with ids that start at ``first_id``."""
        self._mark = np.frombuffer(mark, _I64)
        self._control[loop.MARK], self._control[loop.FIRST_ID] = self._mark.ctypes.data, first_id

    def set_generator(self, env_id: int, generator: np.random.Generator) -> None:
        self.generators[env_id] = generator
        self.generator_addresses[env_id] = generator_address(generator)

    def blank_rows(self, ids: Array) -> KernelRows:
        shape, size = self._form.sizes(len(ids))
        obs, packed = np.zeros(shape, self._form.obs), np.zeros(size, _U8)
        flags, reward = np.zeros(len(ids), _U8), np.zeros(len(ids))
        return KernelRows(self._form, np.ascontiguousarray(ids, _I64), obs, flags, reward, packed)

    def run(self, mode: int, rows: KernelRows, actions: Array) -> None:
        """Runs the loop on this thread, and writes these rows. ``actions`` must be contiguous."""
        columns = rows.block, rows.flags, rows.reward, rows.packed
        self._run(self._control, loop.ALONE, mode, rows.env_id, actions, *columns)

    def share(self, mode: int, rows: KernelRows, actions: Array) -> None:
        """As ``run``, but with the help of the pool's threads: see ``ThreadPool.step``."""
        columns = rows.block, rows.flags, rows.reward, rows.packed
        self.pool.step(mode, rows.env_id, actions, *columns)

    def job(self, mode: int, rows: KernelRows, actions: Array) -> Callable[[], None]:
        """``run`` with these arguments, for many calls. It must not outlive this object.

        It has a control block of its own, so it may run in the middle of a shared step.
        """
        control = self._control.copy()
        control[loop.ON_END] = 0
        columns = rows.env_id, actions, rows.block, rows.flags, rows.reward, rows.packed
        return functools.partial(self._run, control, loop.ALONE, mode, *columns)

    def reset(self, ids: Array) -> KernelRows:
        rows = self.blank_rows(ids)
        rows.flags.fill(FIRST)
        self.reset_flagged(rows)
        return rows

    def reset_flagged(self, rows: KernelRows) -> None:
        """Resets each env whose row has the flag ``FIRST``, and updates that row in place."""
        self.run(loop.RESET, rows, self._no_actions)

    def step(self, mode: int, ids: Array | None, actions: Array) -> KernelRows:
        """Runs the loop in a mode that has ``loop.STEP``. ``ids=None`` means every env.

        ``actions`` must have a row of the space's shape for each env: the loop checks no sizes.
        """
        form, alone = self._form, self.pool.always_alone
        if ids is None:
            ids, (shape, size) = self.all_ids, self._sizes_for_all
        else:
            ids, (shape, size), alone = np.ascontiguousarray(ids, _I64), form.sizes(len(ids)), True
        actions, count = np.ascontiguousarray(actions, form.action), shape[0]
        obs, packed = np.empty(shape, form.obs), np.empty(size, _U8)
        flags, reward = np.empty(count, _U8), np.empty(count)
        if alone:
            self._run(self._control, loop.ALONE, mode, ids, actions, obs, flags, reward, packed)
        else:
            self.pool.step(mode, ids, actions, obs, flags, reward, packed)
        return KernelRows(form, ids, obs, flags, reward, packed)


def generator_address(generator: np.random.Generator) -> int:
    """The address of its ``bitgen_t``, through which compiled code draws."""
    return int(_capsule_address(generator.bit_generator.capsule, b"BitGenerator"))


def _repeat(record: Array, count: int) -> Array:
    return np.tile(record.view(_U8), count).view(record.dtype)  # by bytes, to keep the padding


class _RowFormat:
    """The dtypes and sizes of the columns that the loop writes."""

    def __init__(self, kernel: Kernel, count: int) -> None:
        obs, action = kernel.observation_space, kernel.action_space
        self.obs, self.obs_shape = row_dtype(obs), row_shape(obs)
        self.action, self.action_shape = row_dtype(action), row_shape(action)
        self._obs_bytes, self._action_bytes = row_bytes(obs), row_bytes(action)
        self.no_levels, self.no_infos = np.full(count, -1, _I64), np.full(count, None, OBJECT)
        info = kernel.info_dtype()
        self.info = np.dtype((np.void, info.itemsize))
        self.step_format = record_format(info, kernel.info)
        reset_info = kernel.info if kernel.reset_info is None else kernel.reset_info
        self.reset_format = record_format(info, reset_info)

    def sizes(self, count: int) -> tuple[tuple[int, ...], int]:
        """The shape of ``obs`` and the length of ``packed``, for this many rows."""
        return (count, *self.obs_shape), self.infos_at(count, 2) + count * self._obs_bytes

    def infos_at(self, count: int, index: int) -> int:
        """Where in ``packed`` the steps' infos start (0), or the resets' (1), or what follows."""
        actions, infos = (
            (count * n + 7) // 8 * 8 for n in (self._action_bytes, self.info.itemsize)
        )
        return 16 * count + actions + index * infos


def _action(rows: KernelRows) -> list[Array]:
    form, count = rows.form, len(rows.flags)
    return [np.ndarray((count, *form.action_shape), form.action, rows.packed, 16 * count)]


def _totals(position: int, dtype: np.dtype[Any]) -> Any:
    return Lazy(lambda r: np.ndarray(len(r.flags), dtype, r.packed, 8 * position * len(r.flags)))


class KernelRows(LazyRows):
    """Rows that the compiled loop wrote.

    The columns that are read less often share one allocation, ``packed``. Each becomes an array
    only when it is first used.

    Attributes:
        block: The observations as the loop wrote them, which for a Dict is a structured array.
    """

    def __init__(
        self, form: _RowFormat, ids: Array, obs: Array, flags: Array, reward: Array, packed: Array
    ) -> None:
        self.env_id, self.flags, self.reward, self.block = ids, flags, reward, obs
        self.obs = self.prev_obs = leaves_of(obs) if form.obs.names else [obs]
        self.form, self.packed, self.opening = form, packed, False

    episode_return = _totals(0, _F64)
    episode_length = _totals(1, _I64)
    action: Any = Lazy(_action)
    final_obs: Any = Lazy(lambda rows: rows.last_leaves())
    level: Any = Lazy(lambda rows: rows.form.no_levels[: len(rows.flags)])
    final_level: Any = Lazy(lambda rows: rows.level)
    info: Any = Lazy(lambda rows: rows.info_column(rows.flagged(FIRST)))
    final_info: Any = Lazy(lambda rows: rows.info_column(rows.just_reset()))
    _step_records: Any = Lazy(lambda rows: rows.info_records(0))
    _reset_records: Any = Lazy(lambda rows: rows.info_records(1))

    def last_obs(self) -> Array:
        return self.last_leaves()[0]

    def last_leaves(self) -> list[Array]:
        """For each leaf, a new array with the valid ``final_obs`` of each row."""
        index = self.auto_reset().nonzero()[0]
        return [patched(a, index, b) for a, b in zip(self.obs, self.finals(), strict=True)]

    def finals(self) -> list[Array]:
        """For each leaf, a view of ``final_obs``. The loop fills only the rows that it resets."""
        obs = self.block
        finals = np.ndarray(obs.shape, obs.dtype, self.packed, len(self.packed) - obs.nbytes)
        return leaves_of(finals) if obs.dtype.names else [finals]

    def info_records(self, index: int) -> Array:
        count = len(self.flags)
        return np.ndarray(count, self.form.info, self.packed, self.form.infos_at(count, index))

    def step_infos(self) -> list[FrozenInfo]:
        """The info of each row's step."""
        if not (text := self.form.step_format):
            return [None] * len(self.flags)
        return [(text, data) for data in self._step_records.tolist()]

    def step_info(self, row: int) -> FrozenInfo:
        return (text, self._step_records.item(row)) if (text := self.form.step_format) else None

    def reset_info(self, row: int) -> FrozenInfo:
        return (text, self._reset_records.item(row)) if (text := self.form.reset_format) else None

    def info_column(self, of_reset: Array) -> Array:
        """The steps' infos, but the resets' where this mask is true."""
        if not self.form.info.itemsize:
            return self.form.no_infos[: len(self.flags)]
        cells = self.step_infos()
        for row in of_reset.nonzero()[0].tolist():
            cells[row] = self.reset_info(row)
        return np.fromiter(cells, OBJECT, len(cells))
