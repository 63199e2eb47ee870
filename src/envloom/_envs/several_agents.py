"""Recognises PettingZoo's envs, and finds one by its name. PettingZoo is imported only on use."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import pkgutil
import re
import types
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from envloom._util.errors import UsageError, summary

USE_MAKE_MULTI = "has several agents: use make_multi"
USE_MAKE_VEC = "is not a PettingZoo env: for an env with one agent, use make_vec"

# The packages whose envs are listed. Any other module can be named too.
PACKAGES = ("mpe2", *(f"pettingzoo.{x}" for x in ("atari", "butterfly", "classic", "sisl")))
_VERSIONED = re.compile(r"\w+_v\d+")
_MODULE = re.compile(r"\w+(\.\w+)+")


def has_agents(env: Any) -> bool:
    """Whether an env has PettingZoo's interface, in which each agent is asked for its spaces."""
    spaces = (getattr(type(env), name, None) for name in ("observation_space", "action_space"))
    return all(map(callable, spaces))


def names() -> list[str]:
    """The module of each installed env. It imports none of them."""
    found = []
    for package in PACKAGES:
        top, *below = package.split(".")
        spec = importlib.util.find_spec(top)
        folders = [str(Path(x, *below)) for x in (spec and spec.submodule_search_locations) or ()]
        modules = (module.name for module in pkgutil.iter_modules(folders))
        found += [f"{package}.{name}" for name in modules if _VERSIONED.fullmatch(name)]
    return found


def is_named(env: Any) -> bool:
    """Whether this is the module of a PettingZoo env, or the name of one that is installed."""
    if isinstance(env, types.ModuleType):
        return bool(vars(env).keys() & {"parallel_env", "env"})
    return isinstance(env, str) and (env in names() or _registered(env) is not None)


def factory_of(env: str | types.ModuleType) -> Callable[..., Any] | None:
    """The factory of a module, or of an id in PettingZoo's registry. It is parallel if it can be.

    Returns ``None`` if the name is neither.
    """
    if isinstance(env, str) and not _MODULE.fullmatch(env):
        return _registered(env)
    name = env if isinstance(env, str) else env.__name__
    try:
        module = _imported(name) if isinstance(env, str) else env
    except ImportError as error:
        missing = error.name or ""
        if f"{name}.".startswith(f"{missing}.") and missing not in ("pettingzoo", "mpe2"):
            return None
        raise UsageError(
            f"{name!r} cannot be imported ({summary(error)}): install the extra "
            "envloom[pettingzoo], and the packages that this env needs"
        ) from None
    for attribute in ("parallel_env", "env"):
        if callable(factory := vars(module).get(attribute)):
            # PettingZoo's factories are closures, which a fresh worker would be sent by value.
            return functools.partial(_build, name, attribute) if isinstance(env, str) else factory
    raise UsageError(f"the module {name} has no function parallel_env or env")


def _registered(name: str) -> Callable[..., Any] | None:
    if "/" not in name or importlib.util.find_spec("pettingzoo") is None:
        return None
    pettingzoo = importlib.import_module("pettingzoo")
    for registry in ("parallel_registry", "aec_registry"):
        if spec := getattr(pettingzoo, registry, {}).get(re.sub(r"_v(\d+)$", r"-v\1", name)):
            return functools.partial(type(spec).make, spec)
    return None


def _build(module: str, attribute: str, /, **kwargs: Any) -> Any:
    return getattr(_imported(module), attribute)(**kwargs)


@functools.cache
def _imported(name: str) -> types.ModuleType:
    with warnings.catch_warnings():  # PettingZoo asks for its registry, which the user did not call
        warnings.simplefilter("ignore", DeprecationWarning)
        return importlib.import_module(name)
