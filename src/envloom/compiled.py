"""Write an env as two plain functions, and have Numba compile them into a loop over a whole batch.

Such a pair of `reset` and `step` is called a kernel. Compiling needs the extra `envloom[compiled]`.
Without it, a kernel still works, but runs as ordinary Python.
"""

from __future__ import annotations

import copy
import inspect
import keyword
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import gymnasium
import numpy as np

from envloom._data.layout import ARRAY_SPACES, Array
from envloom._data.values import as_numbers
from envloom._envs import catalogue
from envloom._kernels.env import Factory, KernelEnv
from envloom._kernels.kernel import NO_LIMIT, Kernel
from envloom._util.errors import BadValue, UsageError

__all__ = ["register"]

# A field becomes an attribute of the env, so it cannot have one of these names.
_TAKEN = {"observation_space", "action_space", "max_episode_steps", "env", *dir(KernelEnv)}


def register(
    name: str,
    *,
    reset: Callable[[Any, Any, np.random.Generator, Array], None],
    step: Callable[[Any, Any, np.random.Generator, Array], tuple[float, bool]],
    observation_space: gymnasium.Space[Any],
    action_space: gymnasium.Space[Any],
    state: Mapping[str, Any],
    params: Mapping[str, Any] | None = None,
    options: Mapping[str, Any] | None = None,
    info: Mapping[str, Any] | None = None,
    max_episode_steps: int | None = None,
    render: Callable[[Any], Array] | None = None,
    render_fps: float = 30,
    tags: Iterable[str] = (),
) -> None:
    """Registers a kernel under a name that `make_vec` and `make` accept.

    You write `reset` and `step` for one env. envloom adds the loop over the batch, the time limit,
    automatic resets and episode totals. The functions are compiled when a batch is first built.

    Both get these arguments:

    - `env` has an attribute for each entry of `state` and `params`, and `env.info` has one for each
      entry of `info`.
    - `rng` is that env's own `np.random.Generator`. Draw from nothing else.
    - `obs` is an array of zeros to fill. It has the observation space's shape and dtype, or the
      shape `(1,)` for `Discrete`. For a `Dict`, each key is a field, as `obs.key` or `obs["key"]`.
      A `Discrete` field is a number, so set it with `obs.key = 2`.

    One compiled call steps the whole batch, or all the envs of a worker if `workers`, `timeout`,
    `on_fault="restart"` or Ray needs processes. Under wrappers, each env has a call of its own. So
    it has with `make_vec(..., kernels=False)`, which changes no result. To run the functions as
    Python, for a debugger, set `NUMBA_DISABLE_JIT=1`.

    Args:
        name: The env's name. It must not be a Gymnasium id.
        reset: `reset(env, options, rng, obs)` starts an episode: it sets the state and fills `obs`.
            `options` has an attribute for each reset option.
        step: `step(env, action, rng, obs)` updates the state, fills `obs`, and returns
            `(reward, terminated)`. `action` is an int for `Discrete`, and else a read-only array.
        observation_space: A `Box`, `Discrete`, `MultiDiscrete` or `MultiBinary`, not of float16.
            Or a `Dict` of these, which may be nested.
        action_space: A space of one of those four kinds.
        state: The fields of `env`, each with its value before the first reset: a bool, int, float
            or array. That value fixes the field's type and shape, so write `0.0` for a float.
        params: More fields of `env`, in the same form, which `env_kwargs` may set too.
        options: The reset options and their defaults, in the same form.
        info: The keys of the info, in the same form. Each episode starts with these values, and
            keeps what `reset` and `step` write to them. Both return a copy as their info.
        max_episode_steps: The time limit. `env_kwargs` may give another, or -1 for none.
        render: `render(env)` returns a uint8 picture of shape `[H, W, 3]`. It runs as Python.
        render_fps: The frames a second of a recording.
        tags: Tags by which `list_envs` finds the env. `"compiled"` is always added.

    Raises:
        UsageError: An argument is wrong. If Numba cannot compile the functions, it is `make_vec`
            that raises this.

    Example:
        >>> from gymnasium import spaces
        >>> # A corridor in which the agent must walk to cell 2.
        >>> def reset(env, options, rng, obs):
        ...     env.cell = 0
        >>> def step(env, action, rng, obs):
        ...     env.cell += action
        ...     obs[0] = env.cell
        ...     return -1.0, env.cell == 2
        >>> envloom.compiled.register(
        ...     "TwoCells-v0",
        ...     reset=reset,
        ...     step=step,
        ...     observation_space=spaces.Discrete(3),
        ...     action_space=spaces.Discrete(2),
        ...     state={"cell": 0},
        ... )
        >>> with envloom.make_vec("TwoCells-v0", 2) as envs:
        ...     _ = envs.reset()
        ...     envs.step([1, 0]).obs, envs.step([1, 1]).terminated
        (array([1, 0]), array([ True, False]))
    """
    limit = max_episode_steps
    whole = isinstance(limit, numbers.Integral) and not isinstance(limit, bool)
    if limit is not None and not (whole and 1 <= limit <= NO_LIMIT):
        raise UsageError(f"max_episode_steps must be an int of 1 or more, or None, got {limit!r}")
    if render is not None and not callable(render):
        raise UsageError(f"render must be a function of the env, or None, got {render!r:.80}")
    if not isinstance(render_fps, numbers.Real) or not render_fps > 0:
        raise UsageError(f"render_fps must be a number above 0, got {render_fps!r:.80}")
    infos = _infos({} if info is None else info)
    taken = _TAKEN | {"info"} if infos else _TAKEN
    kernel = Kernel(
        name,
        _function(reset, "reset", "env, options, rng, obs"),
        _function(step, "step", "env, action, rng, obs"),
        _observation_space(observation_space),
        _space(action_space, "action_space"),
        _fields(state, "state", taken),
        _fields({} if params is None else params, "params", taken | state.keys()),
        _fields({} if options is None else options, "options", set()),
        None if limit is None else int(limit),
        render,
        render_fps,
        infos,
    )
    tags = [tags] if isinstance(tags, str) else tags
    catalogue.register(name, Factory(kernel), [*tags, "compiled"])


def _function(given: Any, name: str, arguments: str) -> Callable[..., Any]:
    function = getattr(given, "py_func", given)  # it may be under numba.njit already
    try:
        inspect.signature(function).bind(*arguments.split(", "))
    except (TypeError, ValueError):
        function = None
    if not inspect.isfunction(function):
        raise UsageError(f"{name} must be a plain function {name}({arguments}), got {given!r:.80}")
    return function


def _observation_space(space: Any, name: str = "observation_space") -> gymnasium.Space[Any]:
    if not isinstance(space, gymnasium.spaces.Dict):
        return _space(space, name, ", or a Dict of these")
    if not space.spaces or not all(isinstance(key, str) and key for key in space.spaces):
        raise UsageError(
            f"{name} must have one or more keys, each a str that is not empty, "
            f"got {list(space.spaces)!r:.80}"
        )
    for key, part in space.spaces.items():
        _observation_space(part, f"{name}[{key!r}]")
    return copy.deepcopy(space)


def _space(space: Any, name: str, others: str = "") -> gymnasium.Space[Any]:
    if not isinstance(space, ARRAY_SPACES) or not _has_machine_type(np.dtype(space.dtype)):
        raise UsageError(
            f"{name} must be a Box, Discrete, MultiDiscrete or MultiBinary, of bools, ints, "
            f"float32 or float64{others}, got {space!r:.80}: write a Gymnasium env for "
            'backend="process"'
        )
    return copy.deepcopy(space)


def _fields(given: Any, kind: str, taken: set[str]) -> dict[str, Array]:
    if not isinstance(given, Mapping):
        raise UsageError(f"{kind} must be a dict from names to values, got {given!r:.80}")
    fields = {}
    for name, value in given.items():
        if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name):
            raise UsageError(f"a name in {kind} must be an identifier, got {name!r:.80}")
        if name.startswith("_") or name in taken:
            raise UsageError(f"{kind} cannot have the name {name!r}, which is taken")
        try:
            array = as_numbers(value, f"{kind}[{name!r}]")
        except BadValue as error:
            raise UsageError(str(error)) from None
        if not array.size or not _has_machine_type(array.dtype):
            raise UsageError(
                f"{kind}[{name!r}] must hold bools, ints, float32 or float64, got {value!r:.80}"
            )
        fields[name] = array.copy()
    return fields


def _infos(given: Any) -> dict[str, Any]:
    """A Python number stays one, since the info gives each value in the type of its example."""
    return {
        key: given[key] if type(given[key]) in (bool, int, float) else array[()]
        for key, array in _fields(given, "info", set()).items()
    }


def _has_machine_type(dtype: np.dtype[Any]) -> bool:
    return dtype.isnative and (dtype.kind in "biu" or dtype in (np.float32, np.float64))
