"""Finds the attributes that hold the state of an env and its wrappers."""

from __future__ import annotations

import enum
import random
import re
import sys
import types
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker

from envloom._sources.engine import Engine

Path: TypeAlias = tuple[Any, ...]  # the index of a layer, outermost first, then attributes' names

CONTAINERS = (list, tuple, deque, set, frozenset, Mapping)
GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_DEPTH = 8

_DESCRIPTIVE = frozenset(
    {"spec", "_cached_spec", "metadata", "_metadata", "render_mode", "_saved_kwargs"}
    | {"_ezpickle_args", "_ezpickle_kwargs", "reward_range", "_reward_range"}
)
# These belong to one instance. Given another's pid, an env might end that one's simulator.
_HANDLE = re.compile(r"(^|_)(pid|fd|fileno|handle|physics_?client(_?id)?|client_?id)$", re.I)
_PORT = re.compile(r"(^|_)port$", re.I)
_LOCATION = re.compile(
    r"(^|_)((file|full)?path|dir|directory|folder|file(name)?|url|address)$", re.I
)
_DISPLAYS = frozenset({"pygame", "pyglet", "glfw", "OpenGL", "matplotlib"})

# What domain randomisation changes in a MuJoCo model.
_MUJOCO = {
    "MjModel": (
        *("body_mass", "body_inertia", "body_ipos", "body_pos", "body_quat", "site_pos"),
        *("geom_friction", "geom_size", "geom_pos", "geom_rgba", "jnt_stiffness", "jnt_range"),
        *("dof_damping", "dof_armature", "dof_frictionloss"),
        *("actuator_gear", "actuator_gainprm", "actuator_biasprm", "opt"),
    ),
    "MjOption": ("gravity", "wind", "timestep", "density", "viscosity"),
}
_SUBSPACES = ("feature_space", "batched_feature_space", "node_space", "edge_space", "space")


class Found(NamedTuple):
    path: Path
    owner: Any
    value: Any
    opened: bool  # its own attributes follow


def walk(stack: Sequence[Any]) -> Iterator[Found]:
    """Each attribute of these layers, and of the Python objects that those hold directly."""
    seen = {id(layer) for layer in stack}
    for index, layer in enumerate(stack):
        if not is_stateless(layer) and not isinstance(layer, Engine):
            yield from _walk((index,), layer, seen)


def is_stateless(layer: Any) -> bool:
    return type(layer) in (OrderEnforcing, PassiveEnvChecker)


def _walk(path: Path, owner: Any, seen: set[int]) -> Iterator[Found]:
    for name, value in (parts(owner) or {}).items():
        if id(value) in seen:
            continue
        opened = len(path) < _DEPTH and parts(value) is not None
        yield Found((*path, name), owner, value, opened)
        if opened:
            seen.add(id(value))
            yield from _walk((*path, name), value, seen)


def parts(owner: Any) -> dict[str, Any] | None:
    """The attributes that may be state; ``None`` for a value, or for what cannot be looked into."""
    try:
        return _parts(owner)
    except Exception:  # a proxy or a compiled class may refuse any question
        return None


def _parts(owner: Any) -> dict[str, Any] | None:
    kind = type(owner)
    package = str(kind.__module__).partition(".")[0]
    if package == "mujoco" and kind.__name__ in _MUJOCO:
        return {name: getattr(owner, name) for name in _MUJOCO[kind.__name__]}
    foreign = package in sys.stdlib_module_names or package in _DISPLAYS
    if foreign and kind is not types.SimpleNamespace:
        return None
    if any(base.__name__ == "Space" for base in kind.__mro__):
        return _space_parts(owner)
    closed = (*CONTAINERS, np.generic, type, enum.Enum, int, float, str, *GENERATORS)
    if isinstance(owner, closed) or hasattr(kind, "__array__") or package == "numpy":
        return None
    found = _attributes(owner)
    if not found:
        return None
    # Toy text's table of transitions is constant, and takes longer to read than 1,000 steps.
    table = "P" if ".envs.toy_text." in str(kind.__module__) else None
    return {n: value for n, value in found.items() if n != table and _is_state(n, value)}


def _is_state(name: str, value: Any) -> bool:
    if name in _DESCRIPTIVE or name.startswith("__"):
        return False
    kind = type(value)
    if kind is int:
        return not (_HANDLE.search(name) or (_PORT.search(name) and value > 1023))
    if kind is str:
        return not (_LOCATION.search(name) and re.search(r"[/\\:.]", value))
    package = str(getattr(kind, "__module__", "")).partition(".")[0]
    return package not in _DISPLAYS and not kind.__name__.endswith(("Renderer", "Viewer"))


def _space_parts(space: Any) -> dict[str, Any]:
    """Its generator, since an env may sample from it, and the spaces within it."""
    found = {name: getattr(space, name, None) for name in ("_np_random", *_SUBSPACES)}
    inner = getattr(space, "spaces", ())
    found.update({f"[{k}]": v for k, v in _keyed(inner)})
    return {name: value for name, value in found.items() if value is not None}


def _keyed(items: Any) -> Any:
    return items.items() if isinstance(items, Mapping) else enumerate(items)


def _attributes(owner: Any) -> dict[str, Any]:
    """As ``vars``, with slots."""
    found = _read(owner, ("__dict__",)).get("__dict__", {})
    slots = [
        name
        for base in type(owner).__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    ]
    return {**found, **_read(owner, slots)}


def _read(owner: Any, names: Sequence[str]) -> dict[str, Any]:
    found = {}
    for name in names:
        try:
            found[name] = object.__getattribute__(owner, name)
        except AttributeError:
            continue
    return found


def spelled(stack: Sequence[Any], path: Path) -> str:
    """Such as ``NormalizeObservation.obs_rms.mean``."""
    return ".".join([type(stack[path[0]]).__name__, *path[1:]])
