"""Turns what the user passes as ``env`` into a ``Recipe``, and lists the known names.

A name is looked up in the built-in ``FAMILIES``, then among those given to ``register``, then
in Gymnasium's registry, and last in old Gym's.

To add a family with names such as ``chess/Blitz``:

1. Write the package ``_envs/chess/``, with the two functions of ``Family`` in its ``__init__.py``.
2. Make its env a subclass of ``Engine``, whose docstring has its contract with the step loop.
3. Add the package to ``FAMILIES`` below.

``make``, ``make_vec``, ``list_envs``, the command and the server then know its names, and it runs
on every back end that steps Python envs. ``atari/`` and ``procgen/`` are the examples.
"""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import fnmatch
import functools
import importlib
import importlib.metadata
import io
import re
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import gymnasium
from gymnasium.envs.registration import EnvSpec

from envloom._envs import atari, old_gym, procgen, safety, several_agents
from envloom._envs.recipe import Recipe
from envloom._util.errors import UsageError, summary


class Family(Protocol):
    """A module that provides the envs named ``<family>/<game>``.

    It is imported with envloom, so it must import its simulator only inside functions.
    """

    def names(self) -> list[str]:
        """Every name, with its prefix. It must not fail if the simulator is not installed."""

    def recipe(
        self, game: str, kwargs: Mapping[str, Any], autoreset: bool, levels: Sequence[int] | None
    ) -> Recipe:
        """Checks the user's arguments in the caller's process, and says how to build one env.

        The recipe's factory takes no arguments, and is pickled for workers.

        Args:
            game: The name, less its prefix.
            kwargs: The user's ``env_kwargs``, less ``render_mode``, which envloom handles.
            autoreset: As given to ``make_vec``, since a default may depend on it.
            levels: As given to ``make_vec``, only to be checked. The step loop draws from them.

        Raises:
            UsageError: For a bad game, argument or level, or a package that is not installed.
        """


# Each key is the prefix of a family's names, as in "atari/Pong", and their tag in list_envs.
FAMILIES: dict[str, Family] = {"atari": atari, "procgen": procgen}

# Packages that register Gymnasium ids when they are imported, which envloom does for the user.
# Each has a pattern that its ids match, and advice for when it is missing.
_PACKAGES = {
    "minigrid": (re.compile("MiniGrid-|BabyAI-"), "`pip install minigrid`"),
    "ale_py": (re.compile(r"ALE/|\w+NoFrameskip"), "install the extra envloom[atari]"),
}
IMPORT_HINT = "; if a package registers it, import that first, or write 'package:Name-v0'"

_registered: dict[str, tuple[Callable[..., Any], frozenset[str]]] = {}


def register(name: str, factory: Callable[..., Any], tags: Iterable[str] = ()) -> None:
    """Gives an env a name, which `make` and `make_vec` accept and `list_envs` lists.

    Registering a name again replaces it, as when a notebook cell is run twice.

    Args:
        name: Any name that is not a Gymnasium id, and does not begin with the prefix of a built-in
            family, such as `atari/`.
        factory: A class or function that returns a new env. It is called with `env_kwargs`.
        tags: Words by which `list_envs` finds this name.

    Raises:
        UsageError: If the name is empty or reserved, or the factory cannot be called.

    Example:
        >>> from gymnasium.envs.classic_control import PendulumEnv
        >>> envloom.register("MoonPendulum", lambda: PendulumEnv(g=1.62), tags=["moon"])
        >>> envloom.list_envs(tag="moon")
        ['MoonPendulum']
        >>> with envloom.make("MoonPendulum") as env:
        ...     env.get_attr("g")
        1.62
    """
    if not isinstance(name, str) or not name:
        raise UsageError(f"an env's name must be a non-empty str, got {name!r}")
    if not callable(factory):
        raise UsageError(f"the factory of {name!r} must be callable, got {type(factory).__name__}")
    if name in gymnasium.registry:
        raise UsageError(f"{name!r} is already a Gymnasium id; choose another name")
    if family_of(name) is not None:
        raise UsageError(f"names such as {name!r} belong to a built-in engine; choose another")
    _registered[name] = factory, frozenset([tags] if isinstance(tags, str) else tags)


def factories() -> dict[str, Callable[..., Any]]:
    """Everything that was given to ``register``, by name."""
    return {name: factory for name, (factory, _) in _registered.items()}


def list_envs(pattern: str | None = None, tag: str | None = None) -> list[str]:
    """Lists the names that `make` and `make_vec` accept.

    It imports MiniGrid and ale-py if they are installed, so that their ids are listed too. Those
    of any other package, and of old Gym, are listed once you have imported it.

    Args:
        pattern: Part of a name, or a glob such as `"*-v5"` that the whole name must match. Case
            does not matter.
        tag: `"atari"`, `"procgen"`, `"gymnasium"`, a group of Gymnasium ids such as `"mujoco"` or
            `"minigrid"`, `"gym"` for the ids that only old Gym has, or a tag given to `register`.
            `"pettingzoo"` lists the names for `make_multi`, which are otherwise left out.

    Returns:
        The names that match both, sorted.

    Example:
        >>> envloom.list_envs("cartpole", tag="classic_control")
        ['CartPole-v0', 'CartPole-v1']
        >>> envloom.list_envs("procgen/c*r")
        ['procgen/caveflyer', 'procgen/chaser', 'procgen/climber']
    """
    for package in _PACKAGES:
        _try_import(package)
    names = [name for name, tags in _tags_by_name().items() if tag is None or tag in tags]
    names += several_agents.names() if tag == "pettingzoo" else []
    if pattern is not None:
        glob = pattern if any(sign in pattern for sign in "*?[") else f"*{pattern}*"
        names = [name for name in names if fnmatch.fnmatchcase(name.lower(), glob.lower())]
    return sorted(names)


def resolve(
    env: Any, kwargs: dict[str, Any], autoreset: bool = True, levels: Sequence[int] | None = None
) -> Recipe:
    """The recipe for a name, an ``EnvSpec`` or a factory.

    A family is not given ``render_mode``. ``_render/window.py`` handles that on top of this.
    """
    if (family := family_of(env)) is not None:
        own = {name: value for name, value in kwargs.items() if name != "render_mode"}
        return family.recipe(env.partition("/")[2], own, autoreset, levels)
    return dataclasses.replace(_recipe_without_kwargs(env), kwargs=kwargs)


def family_of(env: Any) -> Family | None:
    """The built-in family of a name such as ``atari/Pong``, or ``None`` for anything else."""
    return FAMILIES.get(env.partition("/")[0]) if isinstance(env, str) and "/" in env else None


def _recipe_without_kwargs(env: Any) -> Recipe:
    if isinstance(env, Recipe):
        return env
    if isinstance(env, types.ModuleType) and several_agents.is_named(env):
        raise UsageError(f"{env.__name__} {several_agents.USE_MAKE_MULTI}")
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


def is_gymnasium_id(recipe: Recipe) -> bool:
    """Whether the user named a Gymnasium id, and gave no function or spec of their own."""
    factory = recipe.factory
    call: Any = (gymnasium.make, (recipe.name,), {})
    return (
        type(factory) is functools.partial
        and (factory.func, factory.args, factory.keywords) == call
    )


def name_of(function: Any) -> str:
    function = getattr(function, "func", function)  # of a functools.partial
    return str(getattr(function, "__name__", type(function).__name__))


def _gymnasium_id(given: str) -> Recipe:
    """The recipe for ``Name-v0`` or ``module:Name-v0``. It imports what registers that id."""
    module, _, name = given.rpartition(":")
    modules = [module] if module else []
    if module and (error := _try_import(module)):
        raise UsageError(f"{given!r} needs the module {module} ({summary(error)})")
    if module == "gym" and (recipe := _old_gym_id(name, modules)):
        return recipe
    spec = _find(name)
    for package, (pattern, advice) in _PACKAGES.items():
        if spec is None and pattern.match(name) and (error := _try_import(package)):
            raise UsageError(f"{given!r} needs {package} ({summary(error)}): {advice}")
    spec = spec or _find(name)
    if spec is None:
        list_envs()  # imports all of _PACKAGES, for an id such as Pong-v4 that fits no pattern
        _load_plugin(name)
        spec = _find(name)
    if spec is None:
        if recipe := _old_gym_id(name, modules):
            return recipe
        if several_agents.is_named(given):
            raise UsageError(f"{given!r} {several_agents.USE_MAKE_MULTI}")
        raise UsageError(f"there is no env named {given!r}{_suggestion(name)}{IMPORT_HINT}")
    factory = functools.partial(
        safety.make if safety.needs_own_make(spec) else gymnasium.make, spec.id
    )
    return Recipe(spec.id, factory, (*modules, *_entry_module(spec)))


def _old_gym_id(name: str, modules: list[str]) -> Recipe | None:
    # The name may be a mere typo, so neither Gym's notice of its retirement nor a broken
    # installation of it may hide the error about that.
    with contextlib.suppress(Exception), contextlib.redirect_stderr(io.StringIO()):
        importlib.import_module("gym")
    if (spec := old_gym.find(name)) is None:
        return None
    factory = functools.partial(old_gym.make, name)
    return Recipe(name, factory, ("gym", *modules, *_entry_module(spec)))


def _load_plugin(name: str) -> None:
    """Registers ids such as ``MinAtar/...``, whose package leaves that to an entry point.

    Gymnasium ran those until version 1.0.
    """
    prefix = name.partition("/")[0] + "/"
    if "/" not in name or any(id_.startswith(prefix) for id_ in gymnasium.registry):
        return
    for plugin in importlib.metadata.entry_points(group="gymnasium.envs", name=prefix[:-1]):
        try:
            register_envs = plugin.load()
        except ImportError as error:
            raise UsageError(f"{name!r} needs {plugin.module} ({summary(error)})") from error
        if callable(register_envs):
            register_envs()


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


def _tags_by_name() -> dict[str, frozenset[str]]:
    tagged = dict.fromkeys(old_gym.specs(), frozenset({"gym"}))
    tagged |= {id_: frozenset({"gymnasium", _group(s)}) for id_, s in gymnasium.registry.items()}
    for prefix, family in FAMILIES.items():
        tagged |= dict.fromkeys(family.names(), frozenset({prefix}))
    return tagged | {name: tags for name, (_, tags) in _registered.items()}


def _group(spec: EnvSpec) -> str:
    """The tag of a Gymnasium id: its sub-package of Gymnasium, or else its own package."""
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
