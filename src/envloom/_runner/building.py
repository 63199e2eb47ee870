"""Builds and closes the envs of a shard."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from envloom._backends.protocol import BatchSpec, Plan
from envloom._envs.isolation import OwnGenerators
from envloom._envs.layers import layers, settings
from envloom._envs.old_gym import OldGym
from envloom._envs.recipe import GymEnv, Recipe
from envloom._render.picture import require_picture
from envloom._runner.env_state import EnvState
from envloom._runner.watchdog import PHASES, Phase
from envloom._util.errors import BadValue, EnvError, UsageError, summary, traceback_of
from envloom._util.machine import require_memory, resident_memory

# Copies of an observation alive at once: two in the table, two behind a Step, one handed out.
_COPIES = 5
# Memory grows in jumps, so less growth than this says nothing about the cost of an env.
_MEASURABLE = 64 * 2**20
_SAMPLED = 64  # envs, after each of which memory is read


def fault(mark: memoryview, error: Exception) -> EnvError:
    """``error`` as the fault of the env call that the shard is in."""
    env_id, phase = divmod(mark[0], PHASES)
    if isinstance(error, BadValue):
        return EnvError(env_id, f"returned a bad value {Phase(phase).where}: {error}")
    failed = EnvError(env_id, f"raised {Phase(phase).where}: {summary(error)}", traceback_of(error))
    failed.__cause__ = error
    return failed


def initialise(recipe: Recipe, first_id: int) -> None:
    """Runs ``worker_init``, if there is one."""
    try:
        if recipe.worker_init is not None:
            recipe.worker_init()
    except Exception as error:
        cause = f"could not be built, since worker_init raised {summary(error)}"
        raise EnvError(first_id, cause, traceback_of(error)) from error


def build_envs(
    slots: list[EnvState],
    ids: range,
    recipes: Sequence[Recipe],
    plan: Plan,
    mark: memoryview,
    before_each: Callable[[], None] | None = None,
) -> BatchSpec:
    """Appends to ``slots``, so that its owner can close those that were built if one fails."""
    spec = None
    cores: dict[int, int] = {}
    row_bytes = 0
    sizes: list[int] = []  # of this process, after each of the first envs
    alike = all(recipe is recipes[0] for recipe in recipes)
    for count, (env_id, recipe) in enumerate(zip(ids, recipes, strict=True)):
        try:
            mark[0] = env_id * PHASES + Phase.LOAD
            recipe.load()
            if before_each is not None:
                before_each()
            mark[0] = env_id * PHASES + Phase.BUILD
            seeds = plan.build_seeds
            generators = None if seeds is None else OwnGenerators(seeds[env_id])
            env = recipe.build() if generators is None else generators.run(recipe.build)
            slots.append(EnvState(env_id, env, plan, generators))
        except Exception as error:
            raise fault(mark, error) from error
        mark[0] = env_id * PHASES + Phase.LOAD
        twin = cores.setdefault(id(_core(env)), env_id)
        if twin != env_id:
            raise UsageError(
                f"envs {twin} and {env_id} are the same object: the factory must build a new env "
                "each time that it is called"
            )
        if plan.levels is not None and any(
            isinstance(x, OldGym) and not x.seedable for x in layers(env)
        ):
            raise UsageError(f"env {env_id} cannot be seeded, so it cannot be given levels")
        if plan.record is not None and env_id in plan.record.env_ids:
            require_picture(env)
        if spec is None:
            spec = BatchSpec(env_id, env.observation_space, env.action_space, settings(env))
            row_bytes = _COPIES * sum(layout.row_bytes for layout in spec.layouts())
        else:
            spec = spec.joined(env_id, env.observation_space, env.action_space)
        if count < _SAMPLED:
            sizes.append(resident_memory())
            require_memory(plan.num_envs, row_bytes + _env_bytes(sizes, alike), plan.memory)
        elif (
            alike
            and count % _SAMPLED == 0
            and (growth := resident_memory() - sizes[0]) > _MEASURABLE
        ):
            require_memory(plan.num_envs, row_bytes + growth / count, plan.memory)
    assert spec is not None
    return spec


def close_envs(closing: Sequence[tuple[int, Any]], mark: memoryview) -> None:
    """Runs the ``close`` of each env or camera, by env id, and warns of those that raise."""
    problems = []
    for env_id, env in closing:
        mark[0] = env_id * PHASES + Phase.CLOSE
        try:
            env.close()
        except Exception as error:
            problems.append(f"env {env_id} raised in close(): {summary(error)}")
    for problem in problems:
        warnings.warn(problem, RuntimeWarning, stacklevel=2)


def _env_bytes(sizes: list[int], alike: bool) -> float:
    """The cost of one env, or 0 if that is not known yet. The first also paid for the imports."""
    costs = sorted(after - before for before, after in itertools.pairwise(sizes))
    if not alike:
        costs = costs[: (len(costs) + 1) // 2] if len(costs) > 2 else []  # a few may be heavy
    return sum(costs) / len(costs) if sum(costs) > _MEASURABLE else 0


def _core(env: GymEnv) -> object:
    return layers(env)[-1]
