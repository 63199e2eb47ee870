"""Env names: those given to ``register``, the built-in engines', and Gymnasium's."""

from __future__ import annotations

import dataclasses
import difflib
import fnmatch
import functools
import importlib
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from envloom._envs.recipe import Recipe
from envloom._util.errors import UsageError, summary

# Packages that register their Gymnasium ids when imported: what those ids look like, and what
# to install.
_PACKAGES = {
    "minigrid": (re.compile("MiniGrid-|BabyAI-"), "`pip install minigrid`"),
    "ale_py": (re.compile(r"ALE/|\w+NoFrameskip"), "install the extra envloom[atari]"),
}
_ENGINES = ("atari", "procgen")  # modules beside this one, whose names begin with "atari/"
IMPORT_HINT = "; if a package registers it, import that first, or write 'package:Name-v0'"

_registered: dict[str, tuple[Callable[..., Any], frozenset[str]]] = {}


def register(name: str, factory: Callable[..., Any], tags: Iterable[str] = ()) -> None:
    """Names a factory for ``make`` and ``make_vec``, which call it with ``env_kwargs``.

    Registering a name again replaces it, as when a notebook cell is run twice. A Gymnasium id
    is refused: it means what it means to ``gymnasium.make``.
    """
    if not isinstance(name, str) or not name:
        raise UsageError(f"an env's name must be a non-empty str, got {name!r}")
    if not callable(factory):
        raise UsageError(f"the factory of {name!r} must be callable, got {type(factory).__name__}")
    if name in gymnasium.registry:
        raise UsageError(f"{name!r} is already a Gymnasium id; choose another name")
    if name.startswith(tuple(f"{family}/" for family in _ENGINES)):
        raise UsageError(f"names such as {name!r} belong to a built-in engine; choose another")
    _registered[name] = factory, frozenset([tags] if isinstance(tags, str) else tags)


def factories() -> dict[str, Callable[..., Any]]:
    return {name: factory for name, (factory, _) in _registered.items()}


def list_envs(pattern: str | None = None, tag: str | None = None) -> list[str]:
    """The known env names, sorted.

    Args:
        pattern: Part of a name, or a glob such as ``"*-v5"`` for the whole; in any case.
        tag: ``"atari"``, ``"procgen"``, ``"gymnasium"``, one of its families such as ``"mujoco"``,
            or a tag given to ``register``.
    """
    for package in _PACKAGES:
        _try_import(package)
    names = [name for name, tags in _tagged().items() if tag is None or tag in tags]
    if pattern is not None:
        glob = pattern if any(sign in pattern for sign in "*?[") else f"*{pattern}*"
        names = [name for name in names if fnmatch.fnmatchcase(name.lower(), glob.lower())]
    return sorted(names)


def resolve(
    env: Any, kwargs: dict[str, Any], autoreset: bool = True, levels: Sequence[int] | None = None
) -> Recipe:
    """The recipe for a name, an ``EnvSpec`` or a factory. An engine's has no ``render_mode``."""
    if is_engine(env):
        family, _, game = env.partition("/")
        own = {name: value for name, value in kwargs.items() if name != "render_mode"}
        recipe: Recipe = _engine(family).recipe(game, own, autoreset, levels)
        return recipe
    return dataclasses.replace(_factory(env), kwargs=kwargs)


def is_engine(env: Any) -> bool:
    """Whether this is a name such as ``atari/Pong`` or ``procgen/coinrun``."""
    return isinstance(env, str) and "/" in env and env.partition("/")[0] in _ENGINES


def _engine(family: str) -> Any:
    return importlib.import_module(f"{__package__}.{family}")


def _factory(env: Any) -> Recipe:
    if isinstance(env, str):
        return Recipe(env, _registered[env][0]) if env in _registered else _gymnasium_id(env)
    if isinstance(env, EnvSpec):
        return Recipe(env.id, functools.partial(gymnasium.make, env), _entry_module(env))
    if hasattr(env, "step") and not isinstance(env, type):
        raise UsageError(
            f"env must be a name or a function that returns a new env, got an instance of "
            f"{type(env).__name__}: pass something like `lambda: MyEnv()`"
        )
    if not callable(env):
        raise UsageError(f"env must be a name, a callable or a list of these, got {env!r:.80}")
    return Recipe(name_of(env), env)


def name_of(function: Any) -> str:
    function = getattr(function, "func", function)  # of a functools.partial
    return str(getattr(function, "__name__", type(function).__name__))


def _gymnasium_id(given: str) -> Recipe:
    module, _, name = given.rpartition(":")
    modules = [module] if module else []
    if module and (error := _try_import(module)):
        raise UsageError(f"{given!r} needs the module {module} ({summary(error)})")
    spec = _find(name)
    for package, (pattern, advice) in _PACKAGES.items():
        if spec is None and pattern.match(name) and (error := _try_import(package)):
            raise UsageError(f"{given!r} needs {package} ({summary(error)}): {advice}")
    spec = spec or _find(name)
    if spec is None:
        list_envs()  # imports every known package, one of which may have it: Pong-v4
        spec = _find(name)
    if spec is None:
        raise UsageError(f"there is no env named {given!r}{_suggestion(name)}{IMPORT_HINT}")
    factory = functools.partial(gymnasium.make, spec.id)
    return Recipe(spec.id, factory, (*modules, *_entry_module(spec)))


def _find(name: str) -> EnvSpec | None:
    """As in Gymnasium, a name with no version means the latest."""
    if name in gymnasium.registry:
        return gymnasium.registry[name]
    specs = [spec for id_, spec in gymnasium.registry.items() if id_ == f"{name}-v{spec.version}"]
    return max(specs, key=lambda spec: spec.version or 0, default=None)


def _entry_module(spec: EnvSpec) -> tuple[str, ...]:
    return (spec.entry_point.partition(":")[0],) if isinstance(spec.entry_point, str) else ()


def _suggestion(name: str) -> str:
    known = {known.lower(): known for known in list_envs()}
    nearest = difflib.get_close_matches(name.lower(), known, n=3)
    return f"; the nearest are {', '.join(known[match] for match in nearest)}" if nearest else ""


def _tagged() -> dict[str, frozenset[str]]:
    tagged = {id_: frozenset({"gymnasium", _family(s)}) for id_, s in gymnasium.registry.items()}
    for family in _ENGINES:
        tagged |= dict.fromkeys(_engine(family).names(), frozenset({family}))
    return tagged | {name: tags for name, (_, tags) in _registered.items()}


def _family(spec: EnvSpec) -> str:
    """The sub-package of a stock env, such as ``toy_text``; else the env's own package."""
    module = next(iter(_entry_module(spec)), None) or getattr(spec.entry_point, "__module__", "")
    parts = str(module).split(".")
    stock = parts[:2] == ["gymnasium", "envs"] and len(parts) > 2 and parts[2] != "registration"
    return parts[2] if stock else parts[0]


def _try_import(module: str) -> ImportError | None:
    try:
        importlib.import_module(module)
    except ImportError as error:
        return error
    return None
