"""Kernels for Gymnasium's MuJoCo envs, in v4 and v5.

The state stays in each env's own ``MjData``, and MuJoCo itself does the physics. What is compiled
is the rest of the step: the observation, the reward and the info. All envs share one compiled loop.
"""

from __future__ import annotations

import copy
import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import mujoco
import numpy as np
from gymnasium import spaces
from gymnasium.envs.mujoco import MujocoEnv

from envloom._data.infos import FloatOrInt
from envloom._kernels import probe
from envloom._kernels.kernel import Kernel, Unsupported
from envloom._kernels.mujoco import mujoco_internals, step
from envloom._kernels.mujoco.program import Program
from envloom._kernels.mujoco.tasks import RESET_INFOS, TASKS
from envloom._kernels.stock import InPlace

# The methods that a step never calls, so a subclass may have its own.
_NOT_IN_A_STEP = {
    *("__init__", "_initialize_simulation", "_set_action_space", "render", "close"),
    *("reset", "reset_model", "_get_reset_info", "set_state"),
}
_TRIAL_STEPS = 12

# This is kept outside the envs, whose attributes go into copies and checkpoints.
_programs: weakref.WeakKeyDictionary[Any, tuple[Program, Mujoco]] = weakref.WeakKeyDictionary()


def kernel_for(env: Any, wrappers: list[Any]) -> Mujoco:
    for name in mujoco_internals.CALLBACKS:
        if getattr(mujoco, f"get_{name}")() is not None:
            raise Unsupported(f"{name} is set, and would be called in the kernel's trial")
    _require_same_step(type(env), ())
    program, stock = _program_for(env)
    _require_same_step(type(env), program.seen)
    return stock


class Mujoco(InPlace):
    """Its record holds only the address of the env's ``Program``, and the info."""

    kernel: Kernel
    steps_to_repay = 2

    def __init__(
        self, original: type, obs_size: int, action_size: int, reward_type: type, info: Any
    ) -> None:
        self.name = f"{original.__name__.removesuffix('Env')}-{original.__module__[-2:]}"
        self._original, self._reward_type = original, reward_type
        examples = {
            key: FloatOrInt() if kind is FloatOrInt else np.zeros(shape) if shape else kind()
            for key, kind, shape in info
        }
        self.kernel = Kernel(
            self.name,
            step.reset,
            step.step,
            spaces.Box(-np.inf, np.inf, (obs_size,), np.float64),
            spaces.Box(-np.inf, np.inf, (action_size,), np.float32),
            state={"program": np.zeros(1, np.int64)},
            info=examples,
            reset_info={key: examples[key] for key in RESET_INFOS.get(original.__module__, ())},
            any_size=True,
        )
        self.info_dtype = self.kernel.info_dtype()

    def verify(self, env: Any) -> None:
        for name in ("mj_step", "mj_rnePostConstraint", "mj_resetData", "mj_forward"):
            if not inspect.isbuiltin(getattr(mujoco, name)):
                raise Unsupported(f"mujoco.{name} has been patched")
        helper = getattr(sys.modules[self._original.__module__], "mass_center", None)
        unpatched = [self._original, MujocoEnv, *filter(None, [helper])]
        probe.once(_play_trials, self._original, unpatched=unpatched)

    def fastest_backend(self, num_envs: int) -> str:
        """The double pendulum falls so soon that its resets, which are Python, take most time."""
        is_shared = mujoco_internals.simulator() and not self.name.startswith("InvertedDouble")
        return "threads" if is_shared else "process"

    def read(self, env: Any, record: Any) -> None:
        program, stock = _program_for(env)
        if stock is not self:
            raise Unsupported("the sizes or types of its results have changed")
        record["program"] = program.address

    def read_reset(self, env: Any, record: Any) -> bool:
        if is_known := type(env) is self._original and self._original.__module__ in RESET_INFOS:
            _programs[env][0].read_reset(env)
        return is_known

    def verify_reset(self, kind: type) -> None:
        env = kind()
        for seed in range(3):
            probe.require_same_reset(_program_for(env)[1], env, seed)
            env.step(np.ones(env.action_space.shape, np.float32))

    def watch(self, env: Any) -> Callable[[Any], bool]:
        return _programs[env][0].fits

    def reward(self, value: float, record: Any) -> Any:
        return self._reward_type(value)


_stock = functools.cache(Mujoco)


def _program_for(env: Any) -> tuple[Program, Mujoco]:
    known = _programs.get(env)
    if known is None or not (known[0].fits(env) or known[0].follow_numbers(env)):
        original, program = _original_of(type(env)), Program(env)
        TASKS[original.__module__](program, original.__module__.endswith("_v5"))
        sizes = program.obs_size(), program.model.nu
        stock = _stock(original, *sizes, program.reward_type, program.info_form())
        program.finish(stock.info_dtype)
        known = _programs[env] = program, stock
    return known


def _original_of(kind: type) -> type:
    for base in kind.__mro__:
        if base.__module__ in TASKS:
            return base
    raise Unsupported(f"there is no kernel for {kind.__name__}, which has a step of its own")


def _require_same_step(kind: type, attributes: Iterable[str]) -> None:
    """Raises ``Unsupported`` if a subclass defines anything that the original's step uses."""
    if (original := _original_of(kind)) is kind:
        return
    members = {**vars(MujocoEnv), **vars(original)}
    used = {name for name, x in members.items() if inspect.isfunction(x) or type(x) is property}
    used = used - _NOT_IN_A_STEP | {*attributes, "__getattribute__", "__eq__", "__hash__"}
    for base in kind.__mro__:
        if base not in original.__mro__ and (own := used & vars(base).keys()):
            raise Unsupported(f"the subclass {base.__name__} has its own {min(own)}")


def _play_trials(original: type) -> None:
    """Plays as the env is made, then with ranges that it is outside of, then with other flags."""
    env, rng = original(), np.random.default_rng(0)
    parameters = {name: x for name, x in _program_for(env)[0].seen.items() if name[0] == "_"}
    parameters.pop("_main_body", None)
    for trial in range(3):
        for name, value in parameters.items():
            if type(value) is bool:
                setattr(env, name, value != (trial == 2))
            elif type(value) is tuple:
                setattr(env, name, (0.01, 0.02) if trial else value)
            else:  # round weights would hide a change in the order of operations
                setattr(env, name, value * rng.uniform(0.9, 1.1))
        env.reset(seed=trial)
        twin: Any = object.__new__(original)
        vars(twin).update(vars(env), data=copy.copy(env.data))
        probe.require_same_steps(_program_for(env)[1], env, twin, _TRIAL_STEPS, trial)
