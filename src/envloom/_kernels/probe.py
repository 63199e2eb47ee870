"""Checks a built-in kernel against the installed original before a batch may use it.

Another version of the env, NumPy or the C library may compute other numbers. So once in each
process, the kernel and the real env play a few short episodes, and must agree in every bit.
"""

from __future__ import annotations

import copy
import inspect
import sys
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from envloom._data.infos import thaw_info
from envloom._kernels.families import family_of
from envloom._kernels.kernel import Unsupported
from envloom._kernels.kernel_step import KernelStep
from envloom._kernels.state_arrays import StateArrays
from envloom._kernels.stock import Stock

_verdicts: dict[tuple[Any, ...], str | None] = {}


def once(play: Callable[..., None], *arguments: Any, unpatched: Iterable[Any]) -> None:
    """Runs ``play(*arguments)``, or repeats its verdict if this process has run it already.

    Args:
        unpatched: The classes and functions whose work the kernel does. None may be patched.
    """
    functions = [function for owner in unpatched for function in _own_functions(owner)]
    trial = (play, arguments, *functions)
    if trial not in _verdicts:
        try:
            play(*arguments)
            _verdicts[trial] = None
        except Unsupported as why:
            _verdicts[trial] = str(why)
        except (AttributeError, TypeError) as error:
            _verdicts[trial] = f"this version of the env has other attributes ({error})"
    if (verdict := _verdicts[trial]) is not None:
        raise Unsupported(verdict)


def require_same_steps(
    stock: Stock, env: Any, twin: Any, steps: int, seed: int, attributes: Iterable[str] = ()
) -> None:
    """Steps an unwrapped env by its own code, and an equal ``twin`` by the kernel.

    Args:
        attributes: Names whose values must be equal after each step, besides the results.
    """
    step, space, name = KernelStep(stock).step, copy.deepcopy(env.action_space), type(env).__name__
    space.seed(seed)
    for _ in range(steps):
        action = space.sample()
        action = action * 1.5 if space.shape else action  # some beyond the bounds
        theirs, ours = env.step(copy.copy(action)), step(twin, action)
        states = ([np.asarray(getattr(x, name)) for name in attributes] for x in (env, twin))
        if not (same(theirs[0], ours[0]) and same(*states)):
            raise Unsupported(f"{name} gives other numbers with the libraries installed here")
        if not (same(float(theirs[1]), float(ours[1])) and same(theirs[2:], ours[2:])):
            raise Unsupported(f"this version of {name} has other rewards, flags or infos")
        if theirs[2] or theirs[3]:
            return


def require_same_reset(stock: Stock, outer: Any, seed: int) -> Any:
    """Compares an env's reset with the kernel's own. Returns the record as that has left it.

    Args:
        outer: The env, with only the wrappers that the kernel folds.
    """
    env = outer.unwrapped
    assert stock.kernel is not None
    arrays = StateArrays(stock.kernel, stock.kernel.new_record(), 1, check_nan=False)
    record, expected = arrays.records[0], stock.kernel.new_record()
    stock.read(env, record)
    if not stock.read_reset(env, record):
        raise Unsupported(f"this version of {type(env).__name__} has another reset")
    arrays.set_generator(0, generator := np.random.default_rng(seed))
    rows, theirs = arrays.reset(arrays.all_ids), outer.reset(seed=seed)
    ours = stock.observation(rows.block[0], env), thaw_info(rows.info[0], 0)
    expected[0] = record
    stock.read(env, expected[0])
    drew_alike = generator.bit_generator.state == env.np_random.bit_generator.state
    if not (drew_alike and same(theirs, ours) and expected.tobytes() == arrays.records.tobytes()):
        name = type(env).__name__
        raise Unsupported(f"{name} gives other numbers with the libraries installed here")
    return record


def same(a: Any, b: Any) -> bool:
    """Whether two results have the same keys, dtypes, shapes and bits."""
    if isinstance(a, dict):
        return isinstance(b, dict) and list(a) == list(b) and all(map(same, a.values(), b.values()))
    if isinstance(a, tuple | list):
        return len(a) == len(b) and all(map(same, a, b))
    a, b = np.asarray(a), np.asarray(b)
    if a.dtype.hasobject:
        return bool(a.tolist() == b.tolist())
    return (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())


def _own_functions(owner: Any) -> list[Any]:
    """A function, or a class's own. Raises ``Unsupported`` if one comes from another file."""
    members = list(vars(owner).values()) if isinstance(owner, type) else [owner]
    members = [x.fget if isinstance(x, property) else getattr(x, "__func__", x) for x in members]
    functions = [x for x in members if callable(x) and not isinstance(x, type)]
    module = sys.modules.get(owner.__module__)
    for function in functions:
        is_own = inspect.isfunction(function) and function.__globals__ is getattr(
            module, "__dict__", None
        )
        if not is_own or (owner is function and not family_of(owner.__module__)):
            raise Unsupported(f"{owner.__name__} has been patched with {function!r:.80}")
    return functions
