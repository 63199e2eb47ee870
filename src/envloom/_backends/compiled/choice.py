"""Whether a batch runs on a kernel. Nothing heavy is imported until one is in question."""

from __future__ import annotations

import functools
import inspect
import logging
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import gymnasium

from envloom._backends.protocol import Backend
from envloom._envs.recipe import Recipe
from envloom._runner.plan import Plan
from envloom._util.errors import UsageError
from envloom._util.machine import usable_cores

if TYPE_CHECKING:
    from envloom._kernels.bindings import Tie

_log = logging.getLogger("envloom")

_STOCK_IDS = (
    *("CartPole-v1", "Pendulum-v1", "MountainCar-v0", "MountainCarContinuous-v0", "Acrobot-v1"),
)


def choose(
    recipes: Sequence[Recipe], plan: Plan, demanded: bool, workers: int | None = None
) -> Callable[[Plan], Backend] | None:
    """What builds the compiled back end, or ``None`` if the batch belongs on another.

    Args:
        demanded: The user asked for it. Then an obstacle is a ``UsageError``.
        workers: As the user gave it. With ``demanded``, the most threads.
    """
    recipe = recipes[0]
    why = _obstacle(recipes, plan)
    if not demanded and (why or workers is not None or (plan.num_envs == 1 and _is_stock(recipe))):
        return None  # workers= asks for processes, and one env would not repay Numba's import
    tie = why or _tie(recipe, demanded)
    if isinstance(tie, str):
        message = f"{recipe.name} cannot run compiled: {tie}"
        if demanded:
            raise UsageError(f'{message}; use backend="process"')
        _log.info(message)
        return None
    from envloom._backends.compiled.backend import CompiledBackend

    threads = min(workers or usable_cores(), plan.num_envs)
    return functools.partial(CompiledBackend, tie, threads=threads, demanded=demanded)


def _obstacle(recipes: Sequence[Recipe], plan: Plan) -> str | None:
    recipe = recipes[0]
    if str(recipe.kwargs.get("render_mode")) == "human":
        return 'render_mode="human" draws in Python at every step'
    if not all(map(_is_stock, recipes)) and not all(map(_kernel_of, recipes)):
        return (
            f"kernels exist for the ids {', '.join(_STOCK_IDS)}, and for names given to "
            "envloom.compiled.register"
        )
    if any((r.name, _kernel_of(r)) != (recipe.name, _kernel_of(recipe)) for r in recipes):
        return "the envs of a compiled batch must all be of one kind"
    if recipe.wrappers:
        return "wrappers are Python code"
    if recipe.worker_init is not None:
        return "worker_init needs a worker to run in"
    if plan.timeout is not None:
        return "nothing can stop compiled code at a timeout"
    if plan.restart:
        return 'on_fault="restart" needs a worker that can be replaced'
    return None


def _is_stock(recipe: Recipe) -> bool:
    """Whether the user named the id, and gave no function or spec of their own."""
    factory = recipe.factory
    return (
        recipe.name in _STOCK_IDS
        and isinstance(factory, functools.partial)
        and (factory.func, factory.args, factory.keywords) == (gymnasium.make, (recipe.name,), {})
    )


def _kernel_of(recipe: Recipe) -> Any:
    """The user's kernel, if the recipe is for a name given to ``envloom.compiled.register``."""
    return inspect.getattr_static(recipe.factory, "envloom_kernel", None)


def _tie(recipe: Recipe, demanded: bool) -> Tie | str:
    """The tie of a kernel that does all that the recipe's env would, or why there is none."""
    from envloom._kernels import classic, probe
    from envloom._kernels.bindings import StockTie, Tie
    from envloom._kernels.classic.stock import Unfit
    from envloom._kernels.kernel import why_no_numba
    from envloom._runner.watchdog import Phase, fault, new_mark

    stock = classic.STOCK[recipe.name] if _is_stock(recipe) else None
    if stock is not None:
        spec = gymnasium.spec(recipe.name)
        if spec.entry_point != stock.entry_point or spec.additional_wrappers:
            return "that id has been registered again, with another class or with wrappers"
    try:
        tie = Tie(_kernel_of(recipe), recipe) if stock is None else StockTie(stock, recipe)
    except Exception as error:
        if demanded:
            raise fault(new_mark(0, Phase.BUILD), error) from error
        return repr(error)  # the other back end will raise it
    try:
        tie.read(tie.template, tie.kernel.blank())
        if why := why_no_numba():
            return why
        if stock is not None:
            probe.require_equal(stock, type(tie.template.unwrapped))
    except Unfit as why_not:
        return str(why_not)
    except Exception as error:  # another Gymnasium or Numba must not stop "auto"
        if demanded or stock is None:
            raise
        return repr(error)
    return tie
