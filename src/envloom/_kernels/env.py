"""A user's kernel as an ordinary Gymnasium env.

This is what wrappers wrap, what the other back ends step, and what ``get_attr`` reads.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import numbers
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np

from envloom._data.infos import record_format, thaw_info
from envloom._data.layout import Array
from envloom._data.rows import TERMINATED, TRUNCATED
from envloom._data.values import fit
from envloom._kernels import loop
from envloom._kernels.gymnasium_internals import get_generator, set_generator
from envloom._kernels.kernel import NO_LIMIT, Kernel, assign, row_dtype, row_shape, why_no_numba
from envloom._kernels.state_arrays import StateArrays
from envloom._kernels.stock import Alone, Stock
from envloom._util import plain

# These are not attributes of the envs: they hold addresses, which no copy or checkpoint may carry.
_arrays: weakref.WeakKeyDictionary[KernelEnv, StateArrays] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Factory:
    """Builds a kernel's env for the catalogue, from its params and its time limit."""

    envloom_kernel: Kernel  # the compiled back end recognises a kernel's factory by this name

    def envloom_load(self) -> None:
        """Compiles now, so that it does not count toward the ``timeout`` of the first reset."""
        if not why_no_numba():
            from envloom._kernels.jit import compile_loop

            compile_loop(self.envloom_kernel)

    def __call__(
        self, render_mode: str | None = None, max_episode_steps: int | None = None, **params: Any
    ) -> KernelEnv:
        kernel = self.envloom_kernel
        if unknown := sorted(params.keys() - kernel.params.keys()):
            raise TypeError(f"{kernel.name} has no params {unknown}, only {list(kernel.params)}")
        if render_mode is not None and (render_mode != "rgb_array" or kernel.render is None):
            raise ValueError(f"{kernel.name} does not have render_mode={render_mode!r}")
        if (limit := max_episode_steps) is not None:
            if not isinstance(limit, numbers.Integral) or (limit < 1 and limit != -1):
                raise ValueError(f"max_episode_steps must be 1 or more, or -1, got {limit!r}")
            params["_max_episode_steps"] = None if limit == -1 else limit
        env = _class_of(kernel)(render_mode)
        for name, value in params.items():
            setattr(env, name, value)
        return env


class KernelEnv(gymnasium.Env[Any, Any]):
    """One env of a kernel. Each field of the kernel's state and params is an attribute.

    It runs the same machine code as a compiled batch, so the two agree in every bit. Without Numba,
    it calls the kernel's functions as Python.

    A kernel cannot give a field the name of any attribute of this class. So a new public name here
    must start with ``envloom_``.
    """

    # These are set by the subclass that each kernel has.
    _kernel: Kernel
    _info_format: str

    def __init__(self, render_mode: str | None) -> None:
        self.observation_space = copy.deepcopy(self._kernel.observation_space)
        self.action_space = copy.deepcopy(self._kernel.action_space)
        self.render_mode = render_mode
        self._record = self._kernel.new_record()  # checkpoints hold this name

    @property
    def envloom_record(self) -> Array:
        return self._record

    def envloom_stock(self) -> Stock:
        """What lets a runner step this env and its equals in one call."""
        # A global may have changed since the first reset, so the runner must not compile again.
        arrays = None if get_generator(self)[0] is None else self._as_arrays()
        return _stock_of(self._kernel, None if arrays is None else arrays.compiled)

    @property
    def _max_episode_steps(self) -> int | None:
        limit = int(self._record["_max_episode_steps"][0])
        return None if limit == NO_LIMIT else limit

    @_max_episode_steps.setter
    def _max_episode_steps(self, limit: int | None) -> None:
        assign(self._record, "_max_episode_steps", NO_LIMIT if limit is None else limit)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        chosen = self._kernel.options_record(options)
        super().reset(seed=seed)
        if (arrays := self._as_arrays()) is None:
            self._record["_elapsed_steps"] = 0
            if self._kernel.info:
                self._record["info"] = self._kernel.new_info()
            return self._interpret(self._kernel.reset, Fields(chosen))[0], self._info()
        arrays.options[:] = chosen
        rows = arrays.reset(arrays.all_ids)
        self._record[:] = arrays.records
        return _as_value(rows.block[0]), self._info()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        space, record = self._kernel.action_space, self._record
        action = fit(action, row_shape(space), np.dtype(space.dtype), "action")
        if (arrays := self._as_arrays()) is None:
            obs, (reward, terminated) = self._interpret(self._kernel.step, action[()])
            record["_elapsed_steps"] += 1
            truncated = (record["_elapsed_steps"] >= record["_max_episode_steps"]).item()
            return obs, float(reward), bool(terminated), truncated, self._info()
        rows = arrays.step(loop.STEP, None, action[None])
        record[:] = arrays.records
        flags = rows.flags.item()
        terminated, truncated = bool(flags & TERMINATED), bool(flags & TRUNCATED)
        return _as_value(rows.block[0]), rows.reward.item(), terminated, truncated, self._info()

    def render(self) -> Any:
        draw = self._kernel.render
        return None if draw is None else draw(Fields(self._record.copy()))

    def get_state(self) -> bytes:
        fields = {name: _as_value(self._record[name][0]) for name in self._names()}
        return plain.dumps((fields, *get_generator(self)))

    def set_state(self, state: bytes) -> None:
        fields, generator, seed = plain.loads(state)
        if list(fields) != self._names():
            raise ValueError(f"the state has the fields {list(fields)}, not {self._names()}")
        record = self._kernel.new_record()
        for name, value in fields.items():
            _assign(record, name, value)
        self._record = record
        set_generator(self, generator, seed)

    def _names(self) -> list[str]:
        return ["_elapsed_steps", "_max_episode_steps", *_declared(self._kernel)]

    def _info(self) -> dict[str, Any]:
        if not self._info_format:
            return {}
        info: dict[str, Any] = thaw_info((self._info_format, self._record["info"].tobytes()), 0)
        return info

    def _as_arrays(self) -> StateArrays | None:
        """A compiled batch of one env, in this env's state. ``None`` if there is no Numba."""
        if why_no_numba():
            return None
        arrays = _arrays.get(self)
        if arrays is None:
            arrays = _arrays[self] = StateArrays(self._kernel, self._record, 1, check_nan=False)
        if arrays.generators[0] is not self.np_random:
            arrays.set_generator(0, self.np_random)
        arrays.records[:] = self._record
        return arrays

    def _interpret(self, function: Any, argument: Any) -> tuple[Any, Any]:
        """Calls the kernel's ``reset`` or ``step`` as Python. Returns the obs and the result."""
        space = self._kernel.observation_space
        obs = np.zeros(row_shape(space) or 1, row_dtype(space))
        shown = Fields(obs) if obs.dtype.names else obs
        result = function(Fields(self._record), argument, self.np_random, shown)
        return obs if space.shape else _as_value(obs[0]), result


class _OwnStock(Stock):
    """A ``KernelEnv`` keeps its whole state in a record already, so this only copies that."""

    alone = Alone.ITSELF

    def __init__(self, kernel: Kernel) -> None:
        self.name, self.kernel = kernel.name, kernel

    def verify(self, env: Any) -> None:
        """There is nothing to try, since the env runs the same machine code."""

    def read(self, env: Any, record: Any) -> None:
        own = env.envloom_record[0]
        for name in record.dtype.names:
            record[name] = own[name]

    def read_reset(self, env: Any, record: Any) -> bool:
        return True

    def write(self, record: Any, env: Any) -> None:
        env.envloom_record[0] = record

    def observation(self, row: Any, env: Any) -> Any:
        return _as_value(row.copy())


def kernel_for(env: KernelEnv, wrappers: list[Any]) -> Stock:
    return env.envloom_stock()


@functools.lru_cache(maxsize=64)
def _stock_of(kernel: Kernel, compiled: Callable[..., None] | None) -> Stock:
    return _OwnStock(dataclasses.replace(kernel, compiled=compiled))


class Fields:
    """Shows a record's fields as attributes and items, for a kernel's function that runs as Python.

    ``np.record`` will not do, since its own attributes would hide a field named ``size``.
    """

    def __init__(self, record: Array) -> None:
        vars(self)["_record"] = record

    def __getattr__(self, name: str) -> Any:
        column = self._column(name)
        return Fields(column) if column.dtype.names else column[0]

    def __setattr__(self, name: str, value: Any) -> None:
        self._column(name)[0] = value

    __getitem__, __setitem__ = __getattr__, __setattr__

    def _column(self, name: str) -> Any:
        record = vars(self)["_record"]
        if name not in record.dtype.names:
            raise AttributeError(f"no field {name!r} was declared")
        return record[name]


@functools.lru_cache(maxsize=64)
def _class_of(kernel: Kernel) -> type[KernelEnv]:
    """A subclass with a property for each field. Checkpoints hold its name."""
    modes = [] if kernel.render is None else ["rgb_array"]
    members: dict[str, Any] = {
        "_kernel": kernel,
        "_info_format": record_format(kernel.info_dtype(), kernel.info),
        "metadata": {"render_modes": modes, "render_fps": kernel.render_fps},
        **{name: _field(name) for name in ("_elapsed_steps", *_declared(kernel))},
    }
    return type(KernelEnv.__name__, (KernelEnv,), members)


def _declared(kernel: Kernel) -> list[str]:
    return [*kernel.state, *kernel.params, *(["info"] if kernel.info else [])]


def _field(name: str) -> property:
    def read(env: KernelEnv) -> Any:
        value = env.envloom_record[name][0]
        return _as_value(value) if value.ndim or value.dtype.names else value.item()

    return property(read, lambda env, value: _assign(env.envloom_record, name, value))


def _as_value(row: Any) -> Any:
    """Turns a scalar record into a dict of its fields, and leaves anything else as it is."""
    if type(row) is not np.void:
        return row
    return {name: _as_value(row[name]) for name in row.dtype.names or ()}


def _assign(record: Array, name: str, value: Any) -> None:
    """As ``assign``, but the info takes a dict. If it raises, nothing has changed."""
    keys = record.dtype[name].names
    if keys is None:
        return assign(record, name, value)
    if not isinstance(value, Mapping) or value.keys() != set(keys):
        raise ValueError(f"{name} must be a dict with the keys {list(keys)}, got {value!r:.80}")
    new = np.zeros(1, record.dtype[name])
    for key in keys:
        assign(new, key, value[key])
    record[name] = new
