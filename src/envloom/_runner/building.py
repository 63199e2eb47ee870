"""Builds and closes the envs of a runner."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Iterable, Sequence

from envloom._envs.isolation import OwnGenerators
from envloom._envs.layers import layers, settings
from envloom._envs.old_gym import OldGym
from envloom._envs.recipe import Recipe, Unsuitable
from envloom._render.picture import require_picture
from envloom._runner.env_state import EnvState
from envloom._runner.plan import BatchSpec, Plan
from envloom._runner.watchdog import Phase, enter, fault
from envloom._util.errors import EnvError, UsageError, summary, traceback_of
from envloom._util.machine import require_memory, resident_memory

# Copies of an observation alive at once: two in the table, two behind a Step, one handed out.
OBS_COPIES = 5
# Memory grows in jumps, so less growth than this says nothing about the cost of an env.
_MEASURABLE = 64 * 2**20
_SAMPLED = 64  # memory is read after each of the first so many envs, and then after every so many


def initialise(recipe: Recipe, first_id: int) -> None:
    """Runs ``worker_init``, if there is one."""
    try:
        if recipe.worker_init is not None:
            recipe.worker_init()
    except Exception as error:
        cause = f"could not be built, since worker_init raised {summary(error)}"
        raise EnvError(first_id, cause, traceback_of(error)) from error


def build_envs(
    states: list[EnvState],
    ids: range,
    recipes: Sequence[Recipe],
    plan: Plan,
    mark: memoryview,
    before_each: Callable[[], None] | None = None,
) -> BatchSpec:
    """Appends each env to ``states``, so that the caller can close them if a later one fails."""
    spec = None
    cores: dict[int, int] = {}
    row_bytes = 0
    sizes: list[int] = []  # of this process, after each of the first envs
    alike = all(recipe is recipes[0] for recipe in recipes)
    for count, (env_id, recipe) in enumerate(zip(ids, recipes, strict=True)):
        try:
            enter(mark, env_id, Phase.LOAD)
            recipe.load()
            if before_each is not None:
                before_each()
            enter(mark, env_id, Phase.BUILD)
            seeds = plan.build_seeds
            generators = None if seeds is None else OwnGenerators(seeds[env_id])
            env = recipe.build() if generators is None else generators.run(recipe.build)
            states.append(EnvState(env_id, env, plan, generators))
        except Unsuitable as error:
            raise UsageError(str(error)) from None
        except Exception as error:
            raise fault(mark, error) from error
        enter(mark, env_id, Phase.LOAD)
        stack = layers(env)
        if (other := cores.setdefault(id(stack[-1]), env_id)) != env_id:
            raise UsageError(
                f"envs {other} and {env_id} are the same object: the factory must build a new env "
                "each time that it is called"
            )
        if plan.levels is not None and any(isinstance(x, OldGym) and not x.seedable for x in stack):
            raise UsageError(f"env {env_id} cannot be seeded, so it cannot be given levels")
        if plan.record is not None and env_id in plan.record.env_ids:
            require_picture(env)
        if spec is None:
            spec = BatchSpec(env_id, env.observation_space, env.action_space, settings(env))
            row_bytes = OBS_COPIES * sum(layout.row_bytes for layout in spec.layouts())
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


def close_envs(states: Iterable[EnvState], mark: memoryview) -> None:
    """Closes each env and its recorder. One that raises gives a warning, and stops no other."""
    problems = []
    for state in states:
        enter(mark, state.id, Phase.CLOSE)
        for closing in (state.recorder, state.env):
            try:
                if closing is not None:
                    closing.close()
            except Exception as error:
                problems.append(f"env {state.id} raised in close(): {summary(error)}")
    for problem in problems:
        warnings.warn(problem, RuntimeWarning, stacklevel=2)


def _env_bytes(sizes: list[int], alike: bool) -> float:
    """The memory of one env, or 0 if that is not known yet. The first also paid for the imports."""
    costs = sorted(after - before for before, after in itertools.pairwise(sizes))
    if not alike:
        costs = costs[: (len(costs) + 1) // 2] if len(costs) > 2 else []  # a few may be heavy
    return sum(costs) / len(costs) if sum(costs) > _MEASURABLE else 0
