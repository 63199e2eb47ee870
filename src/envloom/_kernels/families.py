"""Finds the built-in kernel for a real env. A new family of kernels gets a line here."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import inspect
from typing import Any

import gymnasium

from envloom._envs.catalogue import is_gymnasium_id
from envloom._envs.layers import layers
from envloom._envs.recipe import Recipe
from envloom._kernels import user_code
from envloom._kernels.env import Factory
from envloom._kernels.gymnasium_internals import get_generator, require_generator
from envloom._kernels.kernel import Unsupported, why_no_numba
from envloom._kernels.stock import Alone, Stock
from envloom._util.errors import summary

# For the package of an env's class or of one of its bases, a module that has the function
# `kernel_for(env, wrappers) -> Stock`. It is imported on first use, and raises `Unsupported`.
FAMILIES = {
    "gymnasium.envs.classic_control.": "envloom._kernels.classic",
    "gymnasium.envs.mujoco.": "envloom._kernels.mujoco",
    "gymnasium.envs.toy_text.": "envloom._kernels.toy_text",
    "envloom._kernels.env": "envloom._kernels.env",  # the kernels that users register
    "minigrid.": "envloom._kernels.minigrid",
}
# The wrapper classes that some kernel can do the work of.
_FOLDED = {"minigrid.wrappers.ImgObsWrapper"}


def family_of(module: str) -> str | None:
    """The family that has kernels for some of the envs in a module."""
    return next((family for start, family in FAMILIES.items() if module.startswith(start)), None)


def find(env: Any, folding: bool = False, tried: set[tuple[Stock, type]] | None = None) -> Stock:
    """Returns a kernel that has been tried against the original. Raises ``Unsupported``.

    Args:
        env: With its wrappers.
        folding: The kernel will step a whole batch, so it may do the work of some wrappers too.
        tried: For a run of calls between which no class can change, a set that they share. Each
            class is then searched for patches only once, which is most of a call's time.
    """
    *wrappers, inner = layers(env)
    family = next(filter(None, (family_of(k.__module__ or "") for k in type(inner).__mro__)), None)
    if family is None:
        raise Unsupported(f"there is no kernel for {type(inner).__name__}")
    if inner.render_mode == "human":
        raise Unsupported('render_mode="human" draws in Python at every step')
    require_plain(inner)
    try:
        stock: Stock = importlib.import_module(family).kernel_for(inner, wrappers * folding)
        if not (folding or stock.alone is Alone.ITSELF):
            _require_room(stock, inner, wrappers)
        if why := why_no_numba():
            raise Unsupported(why)
        tried = set() if tried is None else tried
        if (stock, type(inner)) not in tried:
            stock.verify(inner)
            tried.add((stock, type(inner)))
    except Unsupported:
        raise
    except Exception as error:  # with an unknown version of the env, the Python step must still run
        raise Unsupported(f"trying the kernel raised {summary(error)}") from error
    return stock


def _require_room(stock: Stock, env: Any, wrappers: list[Any]) -> None:
    """Raises ``Unsupported`` unless a ``patching.StandIn`` is faster, and changes no result."""
    kinds: list[type] = [type(layer) for layer in (*wrappers, env)]
    if stock.alone is Alone.PYTHON:
        if not stock.methods(env):
            raise Unsupported(
                "its Python step is as fast under wrappers, from a factory, or alone, where a "
                "kernel would have to copy the env's state in and out at every step"
            )
        if method := user_code.reads_own_dict(kinds[-1]):
            raise Unsupported(f"{method} uses a __dict__, so it may copy the kernel's methods")
    if wrappers and (method := user_code.handles_env_itself(kinds[-2])):
        raise Unsupported(
            f"{method} may need self.env to be the bare env: use gymnasium.make, or put "
            "gymnasium.wrappers.OrderEnforcing between the two"
        )


def may_hold(recipe: Recipe, num_envs: int) -> bool:
    """Whether one compiled call may step these envs, with their state in records.

    No code of the user's may keep a reference to one. A single env would not repay the compiling.
    """
    if num_envs == 1:
        return False
    if type(recipe.factory) is Factory:
        return not recipe.wrappers
    names = (f"{w.__module__}.{w.__name__}" if isinstance(w, type) else "" for w in recipe.wrappers)
    return _is_stock_id(recipe) and _FOLDED.issuperset(names)


def prepare(recipe: Recipe, num_envs: int) -> Stock | None:
    """Compiles and tries the kernel of a stock id now, so that forked workers need not each."""
    with contextlib.suppress(Exception):  # a worker will meet the same obstacle, and report it
        if _is_stock_id(recipe):
            folding = may_hold(recipe, num_envs)
            with (recipe if folding else dataclasses.replace(recipe, wrappers=())).build() as env:
                return find(env, folding)
    return None


def _is_stock_id(recipe: Recipe) -> bool:
    """Whether it names a class of some family. A user's class or function may keep its envs."""
    spec = gymnasium.registry.get(recipe.name) if is_gymnasium_id(recipe) else None
    if spec is None or spec.additional_wrappers:
        return False
    return (
        isinstance(spec.entry_point, str)
        and family_of(spec.entry_point.replace(":", ".")) is not None
    )


def require_plain(layer: Any) -> None:
    """Raises ``Unsupported`` if this instance has a method of its own, or an unusual generator."""
    kind: type = type(layer)
    for name in methods_of(kind) & vars(layer).keys():
        raise Unsupported(f"its method {name} has been replaced")
    if layer.unwrapped is layer:
        require_generator(get_generator(layer)[0])


@functools.lru_cache(maxsize=64)
def methods_of(kind: type) -> frozenset[str]:
    return frozenset(name for name, _ in inspect.getmembers(kind, inspect.isfunction))
