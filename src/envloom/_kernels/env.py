"""A user's kernel as an ordinary Gymnasium env.

This is what wrappers wrap, what the other back ends step, and what ``get_attr`` reads.
"""

from __future__ import annotations

import copy
import functools
import numbers
import weakref
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np

from envloom._data.layout import Array
from envloom._data.rows import TERMINATED, TRUNCATED
from envloom._data.values import fit
from envloom._kernels import loop
from envloom._kernels.gymnasium_internals import get_generator, set_generator
from envloom._kernels.kernel import NO_LIMIT, Kernel, assign, row_shape, why_no_numba
from envloom._kernels.state_arrays import StateArrays
from envloom._util import plain

# These are not attributes of the envs: they hold addresses, which no copy or checkpoint may carry.
_arrays: weakref.WeakKeyDictionary[KernelEnv, StateArrays] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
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

    _kernel: Kernel  # set by the subclass that each kernel has

    def __init__(self, render_mode: str | None) -> None:
        self.observation_space = copy.deepcopy(self._kernel.observation_space)
        self.action_space = copy.deepcopy(self._kernel.action_space)
        self.render_mode = render_mode
        self._record = self._kernel.new_record()  # checkpoints hold this name

    @property
    def envloom_record(self) -> Array:
        return self._record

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
            return self._interpret(self._kernel.reset, Fields(chosen))[0], {}
        arrays.options[:] = chosen
        rows = arrays.reset(arrays.all_ids)
        self._record[:] = arrays.records
        return rows.obs[0][0], {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        space, record = self._kernel.action_space, self._record
        action = fit(action, row_shape(space), np.dtype(space.dtype), "action")
        if (arrays := self._as_arrays()) is None:
            obs, (reward, terminated) = self._interpret(self._kernel.step, action[()])
            record["_elapsed_steps"] += 1
            truncated = (record["_elapsed_steps"] >= record["_max_episode_steps"]).item()
            return obs, float(reward), bool(terminated), truncated, {}
        rows = arrays.step(loop.STEP, None, action[None])
        record[:] = arrays.records
        flags = rows.flags.item()
        terminated, truncated = bool(flags & TERMINATED), bool(flags & TRUNCATED)
        return rows.obs[0][0], rows.reward.item(), terminated, truncated, {}

    def render(self) -> Any:
        draw = self._kernel.render
        return None if draw is None else draw(Fields(self._record.copy()))

    def get_state(self) -> bytes:
        fields = {name: self._record[name][0] for name in self._names()}
        return plain.dumps((fields, *get_generator(self)))

    def set_state(self, state: bytes) -> None:
        fields, generator, seed = plain.loads(state)
        if list(fields) != self._names():
            raise ValueError(f"the state has the fields {list(fields)}, not {self._names()}")
        record = self._kernel.new_record()
        for name, value in fields.items():
            assign(record, name, value)
        self._record = record
        set_generator(self, generator, seed)

    def _names(self) -> list[str]:
        return ["_elapsed_steps", "_max_episode_steps", *self._kernel.state, *self._kernel.params]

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
        obs = np.zeros(row_shape(space) or 1, space.dtype)
        result = function(Fields(self._record), argument, self.np_random, obs)
        return obs if space.shape else obs[0], result


class Fields:
    """Shows a record's fields as attributes, for a kernel's function that runs as Python.

    ``np.record`` will not do, since its own attributes would hide a field named ``size``.
    """

    def __init__(self, record: Array) -> None:
        vars(self)["_record"] = record

    def __getattr__(self, name: str) -> Any:
        return self._column(name)[0]

    def __setattr__(self, name: str, value: Any) -> None:
        self._column(name)[0] = value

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
        "metadata": {"render_modes": modes, "render_fps": kernel.render_fps},
        **{name: _field(name) for name in ("_elapsed_steps", *kernel.state, *kernel.params)},
    }
    return type(KernelEnv.__name__, (KernelEnv,), members)


def _field(name: str) -> property:
    def read(env: KernelEnv) -> Any:
        value = env.envloom_record[name][0]
        return value if value.ndim else value.item()

    return property(read, lambda env, value: assign(env.envloom_record, name, value))
