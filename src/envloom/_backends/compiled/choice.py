"""Decides whether a batch runs on a kernel. Numba is imported only once nothing else forbids it."""

from __future__ import annotations

import functools
import inspect
import logging
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import gymnasium

from envloom._backends.protocol import Backend
from envloom._envs.catalogue import is_gymnasium_id
from envloom._envs.recipe import Recipe
from envloom._kernels import classic, toy_text
from envloom._kernels.kernel import Unsupported, why_no_numba
from envloom._runner.plan import Plan
from envloom._runner.watchdog import Phase, fault, new_mark
from envloom._util.errors import UsageError
from envloom._util.machine import usable_cores

if TYPE_CHECKING:
    from envloom._kernels.bindings import Binding

_log = logging.getLogger("envloom")

STOCK = {**classic.STOCK, **toy_text.STOCK}


def choose(
    recipes: Sequence[Recipe], plan: Plan, demanded: bool, workers: int | None = None
) -> Callable[[Plan], Backend] | None:
    """Returns a function that builds the compiled back end, or ``None`` to use another.

    Args:
        demanded: The user gave ``backend="compiled"``, so an obstacle raises ``UsageError``.
        workers: As the user gave it. With ``demanded``, it limits the threads.
    """
    recipe = recipes[0]
    why = _obstacle(recipes, plan)
    if not demanded and (why or workers is not None or (plan.num_envs == 1 and _is_stock(recipe))):
        return None  # workers= asks for processes, and one env would not repay Numba's import
    binding = why or _bind(recipe, demanded)
    if isinstance(binding, str):
        message = f"{recipe.name} cannot run compiled: {binding}"
        if demanded:
            raise UsageError(f'{message}; use backend="process"')
        _log.info(message)
        return None
    from envloom._backends.compiled.backend import CompiledBackend

    threads = min(workers or usable_cores(), plan.num_envs)
    return functools.partial(CompiledBackend, binding, threads=threads, demanded=demanded)


def _obstacle(recipes: Sequence[Recipe], plan: Plan) -> str | None:
    """Why these arguments of ``make_vec`` rule a kernel out, if they do."""
    recipe = recipes[0]
    if not plan.kernels:
        return "kernels=False was given"
    if str(recipe.kwargs.get("render_mode")) == "human":
        return 'render_mode="human" draws in Python at every step'
    if not all(map(_is_stock, recipes)) and not all(map(_kernel_of, recipes)):
        return f"it takes the ids {', '.join(STOCK)}, and names given to envloom.compiled.register"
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
    """Whether the user named a built-in kernel's id, and gave no function or spec of their own."""
    return recipe.name in STOCK and is_gymnasium_id(recipe)


def _kernel_of(recipe: Recipe) -> Any:
    """The user's kernel, if the recipe is for a name given to ``envloom.compiled.register``."""
    return inspect.getattr_static(recipe.factory, "envloom_kernel", None)


def _bind(recipe: Recipe, demanded: bool) -> Binding | str:
    """Builds one env and checks the kernel against it. Returns why it fails, if it does."""
    from envloom._kernels.bindings import Binding, StockBinding

    stock = STOCK[recipe.name] if _is_stock(recipe) else None
    if stock is not None:
        spec = gymnasium.spec(recipe.name)
        if spec.entry_point != stock.entry_point or spec.additional_wrappers:
            return "that id has been registered again, with another class or with wrappers"
    try:
        binding = StockBinding(stock, recipe) if stock else Binding(_kernel_of(recipe), recipe)
    except Exception as error:
        if demanded:
            raise fault(new_mark(0, Phase.BUILD), error) from error
        return repr(error)  # the other back end will raise it
    try:
        if stock is not None:
            stock.require_alike({**spec.kwargs, **recipe.kwargs})
        binding.read(binding.template)
        if why := why_no_numba():
            return why
        if stock is not None:
            stock.verify(binding.template.unwrapped)
    except Unsupported as why_not:
        return str(why_not)
    except Exception as error:  # with an unknown Gymnasium or Numba, "auto" must still work
        if demanded or stock is None:
            raise
        return repr(error)
    return binding
