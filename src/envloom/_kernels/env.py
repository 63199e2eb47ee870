"""A user's kernel as a Gymnasium env: for wrappers, the other back ends, and attributes."""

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
from envloom._kernels.kernel import NO_LIMIT, Kernel, assign, row_shape, why_no_numba
from envloom._kernels.state_arrays import Bank
from envloom._util import plain

COUNTS = ("_elapsed_steps", "_max_episode_steps")

# Not on the env: a bank holds addresses, which a copy or a checkpoint must never carry.
_banks: weakref.WeakKeyDictionary[KernelEnv, Bank] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Factory:
    """What the catalogue calls. Its arguments are the kernel's params and the time limit."""

    envloom_kernel: Kernel  # the choice of a back end looks for this name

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
        env = _class_of(kernel)(render_mode)
        for name, value in params.items():
            setattr(env, name, value)
        if max_episode_steps is not None:
            limit = max_episode_steps
            if not isinstance(limit, numbers.Integral) or (limit < 1 and limit != -1):
                raise ValueError(f"max_episode_steps must be 1 or more, or -1, got {limit!r}")
            env._max_episode_steps = None if limit == -1 else limit  # noqa: SLF001
        return env


class KernelEnv(gymnasium.Env[Any, Any]):
    """Each field of the kernel's state and params is an attribute.

    It runs the same machine code as a compiled batch, so the two agree in every bit. Only where
    there is no Numba does it call the functions as they are written.
    """

    _kernel: Kernel  # of the subclass that each kernel has

    def __init__(self, render_mode: str | None) -> None:
        self.observation_space = copy.deepcopy(self._kernel.observation_space)
        self.action_space = copy.deepcopy(self._kernel.action_space)
        self.render_mode = render_mode
        self._record = self._kernel.blank()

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
        chosen = self._kernel.read_options(options)
        super().reset(seed=seed)
        if (bank := self._bank()) is None:
            obs = self._blank_obs()
            self._record["_elapsed_steps"] = 0
            self._kernel.reset(Fields(self._record), Fields(chosen), self.np_random, obs)
            return self._as_obs(obs), {}
        bank.options[:] = chosen
        rows = bank.reset(bank.every)
        self._record[:] = bank.envs
        return rows.obs[0][0], {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        space = self._kernel.action_space
        action = fit(action, row_shape(space), np.dtype(space.dtype), "action")
        if (bank := self._bank()) is None:
            obs, env = self._blank_obs(), Fields(self._record)
            reward, terminated = self._kernel.step(env, action[()], self.np_random, obs)
            env._elapsed_steps += 1  # noqa: SLF001
            truncated = bool(env._elapsed_steps >= env._max_episode_steps)  # noqa: SLF001
            return self._as_obs(obs), float(reward), bool(terminated), truncated, {}
        rows = bank.step(loop.STEP, None, action[None])
        self._record[:] = bank.envs
        flags = rows.flags.item()
        ended, cut = bool(flags & TERMINATED), bool(flags & TRUNCATED)
        return rows.obs[0][0], rows.reward.item(), ended, cut, {}

    def render(self) -> Any:
        draw = self._kernel.render
        return None if draw is None else draw(Fields(self._record.copy()))

    def get_state(self) -> bytes:
        fields = {name: self._record[name][0] for name in self._names()}
        return plain.dumps((fields, self._np_random, self._np_random_seed))

    def set_state(self, state: bytes) -> None:
        fields, generator, seed = plain.loads(state)
        if list(fields) != self._names():
            raise ValueError(f"the state has the fields {list(fields)}, not {self._names()}")
        record = self._kernel.blank()
        for name, value in fields.items():
            assign(record, name, value)
        self._record, self._np_random, self._np_random_seed = record, generator, seed

    def _names(self) -> list[str]:
        return [*COUNTS, *self._kernel.state, *self._kernel.params]

    def _bank(self) -> Bank | None:
        """A bank of one env, in this one's state."""
        if why_no_numba():
            return None
        bank = _banks.get(self)
        if bank is None:
            bank = _banks[self] = Bank(self._kernel, self._record, 1, check_nan=False)
        if bank.generators[0] is not self.np_random:
            bank.draw_from(0, self.np_random)
        bank.envs[:] = self._record
        return bank

    def _blank_obs(self) -> Array:
        space = self._kernel.observation_space
        return np.zeros(row_shape(space) or 1, space.dtype)

    def _as_obs(self, obs: Array) -> Any:
        return obs if self._kernel.observation_space.shape else obs[0]


class Fields:
    """An array of one record, as a kernel's function sees it. ``np.record`` would hide ``size``."""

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
    modes = [] if kernel.render is None else ["rgb_array"]
    members: dict[str, Any] = {
        "_kernel": kernel,
        "metadata": {"render_modes": modes, "render_fps": kernel.render_fps},
        **{name: _field(name) for name in ("_elapsed_steps", *kernel.state, *kernel.params)},
    }
    return type(KernelEnv.__name__, (KernelEnv,), members)


def _field(name: str) -> property:
    def read(env: KernelEnv) -> Any:
        value = env._record[name][0]  # noqa: SLF001
        return value if value.ndim else value.item()

    return property(read, lambda env, value: assign(env._record, name, value))  # noqa: SLF001
