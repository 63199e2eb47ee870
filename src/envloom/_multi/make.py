"""`make_multi`: its signature and documentation, and the recipes of its joint envs."""

from __future__ import annotations

import dataclasses
import difflib
import functools
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from envloom._backends.choice import BackendName
from envloom._batch.batch import core_of
from envloom._batch.builder import Arguments, Builder
from envloom._batch.make import OnFault
from envloom._data.array_types import ArrayName
from envloom._data.normalize.normalizer import Normalizer
from envloom._data.normalize.settings import Normalize
from envloom._data.seeds import Seed
from envloom._envs import catalogue, several_agents
from envloom._envs.recipe import Recipe
from envloom._multi.agents import Transform
from envloom._multi.groups import checked_groups
from envloom._multi.joint_env import joint_env
from envloom._multi.multi_env import MultiEnv
from envloom._multi.scaler import joint_scaling
from envloom._render.recording import Record
from envloom._runner.plan import Start
from envloom._util.arguments import flag
from envloom._util.errors import UsageError

Source: TypeAlias = str | types.ModuleType | Callable[..., Any]


def make_multi(
    env: Source | Sequence[Source],
    num_envs: int | None = None,
    *,
    groups: Mapping[str, Sequence[Any]] | None = None,
    state: bool = True,
    seed: Seed = None,
    autoreset: bool = True,
    backend: BackendName = "auto",
    workers: int | None = None,
    array: ArrayName = "numpy",
    device: Any = None,
    obs_dtype: Any = None,
    transform: Transform | Mapping[str, Transform] | None = None,
    normalize: Normalize | Mapping[str, Normalize | Normalizer] | None = None,
    wrappers: Iterable[Callable[[Any], Any]] = (),
    env_kwargs: Mapping[str, Any] | None = None,
    levels: Iterable[int] | None = None,
    timeout: float | None = None,
    on_fault: OnFault = "raise",
    max_restarts: int = 10,
    check_nan: bool = True,
    record: Record | None = None,
    ray_options: Mapping[str, Any] | None = None,
    worker_init: Callable[[], object] | None = None,
    start: Start = "auto",
    isolate_random: bool = False,
) -> MultiEnv:
    """Builds a batch of PettingZoo envs, parallel or turn-based, which have several agents each.

    `make_vec` describes in full each argument that the two share.

    Args:
        env: What to build: a function that returns a new env, the module of one, that module's
            name, such as `"mpe2.simple_tag_v4"`, or a name from PettingZoo's registry or from
            `register`. A module gives its `parallel_env` if it has one, and else its `env`. A list
            gives one of these for each env, all with the same agents and spaces.
        num_envs: The number of envs.
        groups: The agents of each group, such as `{"red": ["red_0", "red_1"], ...}`. Those of one
            group must have equal spaces. By default a group is a name without its trailing
            `_<number>`. If spaces split such a group, each part is named after its first agent.
        state: If false, the env's `state()` is never called, which saves its cost.
        seed: The seed of the first `reset()`, or a list with one for each env.
        autoreset: If true, an env is reset within the step in which its last agent ends.
        backend: `"serial"`, `"process"`, `"ray"` or `"auto"`.
        workers: The number of worker processes.
        array: The library of every array in an `AgentStep`.
        device: The device of those arrays, for torch and JAX.
        obs_dtype: A dtype to which observations are cast.
        transform: A pure function of a batch of observations, or a dict of them by group.
        normalize: A `Normalize`, for which each group keeps statistics of its own. Or a dict that
            gives some groups one, or a frozen view of another batch's `normalizer[group]`.
        wrappers: Functions that take one env and return it wrapped, such as SuperSuit's.
        env_kwargs: Arguments for the env's constructor.
        levels: A range or list of ints, from which each episode draws the seed of its `reset`.
        timeout: The seconds that one step or reset of one env may take.
        on_fault: `"raise"` or `"restart"`: what to do when an env fails.
        max_restarts: How many faults an env may have without finishing an episode.
        check_nan: If true, a NaN in an observation or a reward is a fault.
        record: A `Record` that says which envs to record as videos, and where.
        ray_options: Settings for `backend="ray"`.
        worker_init: A function that each worker runs before it builds its envs.
        start: How workers are started: `"auto"`, `"fork"` or `"fresh"`.
        isolate_random: If true, each env has its own state of the global random generators.

    Returns:
        The batch. Call `reset` before the first `step`, and `close` at the end, or use `with`.

    Raises:
        UsageError: An argument is wrong, or the env has only one agent.
        EnvError: An env's constructor failed.

    Example:
        >>> with envloom.make_multi("mpe2.simple_tag_v4", 4, seed=0, backend="serial") as envs:
        ...     steps = envs.reset()
        ...     steps = envs.step({name: [0] * len(s.running) for name, s in steps.items()})
        >>> {name: s.reward.shape for name, s in steps.items()}
        {'adversary': (12,), 'agent': (4,)}
    """
    if backend == "compiled":
        raise UsageError('backend="compiled" has no envs with several agents')
    settings = checked_groups(groups), flag(state, "state"), flag(check_nan, "check_nan")
    join = functools.partial(joint_env, *settings)
    by_group = dict(transform) if isinstance(transform, Mapping) else None
    if by_group and not all(map(callable, by_group.values())):
        raise UsageError(f"transform must be a function or a dict of them, got {transform!r:.80}")
    arguments = Arguments(
        env=[_recipe(x, join) for x in env]
        if isinstance(env, list | tuple)
        else _recipe(env, join),
        num_envs=num_envs,
        seed=seed,
        autoreset=autoreset,
        backend=backend,
        workers=workers,
        array=array,
        device=device,
        obs_dtype=obs_dtype,
        transform=transform if by_group is None else None,
        normalize=None,
        wrappers=wrappers,
        env_kwargs=env_kwargs,
        levels=levels,
        timeout=timeout,
        on_fault=on_fault,
        max_restarts=max_restarts,
        check_nan=check_nan,
        record=record,
        ray_options=ray_options,
        worker_init=worker_init,
        start=start,
        isolate_random=isolate_random,
        kernels=False,
    )
    joint = Builder(arguments).build(scaling=joint_scaling(normalize))
    try:
        core_of(joint).description["state"] = state
        return MultiEnv(core_of(joint), by_group)
    except BaseException:
        joint.close()
        raise


def _recipe(env: Any, join: Callable[[Any], Any]) -> Recipe:
    if isinstance(env, str | types.ModuleType) and env not in catalogue.factories():
        name = env if isinstance(env, str) else env.__name__
        if (factory := several_agents.factory_of(env)) is None:
            raise UsageError(_unknown(name))
        return Recipe(name, factory, join=join)
    return dataclasses.replace(catalogue.resolve(env, {}), join=join)


def _unknown(name: str) -> str:
    if name in catalogue.list_envs():
        return f"{name!r} {several_agents.USE_MAKE_VEC}"
    by_last_part = {known.rpartition(".")[2]: known for known in several_agents.names()}
    nearest = difflib.get_close_matches(name.rpartition(".")[2], by_last_part)
    hint = f"; the nearest are {', '.join(by_last_part[x] for x in nearest)}" if nearest else ""
    return f"there is no env with several agents named {name!r}{hint}"
