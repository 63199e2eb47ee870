"""Finds the attributes that hold the state of an env and its wrappers."""

from __future__ import annotations

import enum
import functools
import io
import random
import sys
import threading
import types
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker

from envloom._envs.engine import Engine
from envloom._util import value_types
from envloom._util.imports import is_users, module_of
from envloom._util.shared_memory import is_shared

Path: TypeAlias = tuple[Any, ...]  # the index of a layer, outermost first, then attributes' names

CONTAINERS = (list, tuple, deque, set, frozenset, Mapping)
GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
SCALARS = frozenset({type(None), bool, int, float, str, bytes})
NO_STATE = object()  # stands for a value that is neither saved nor compared
_DEPTH = 8
_WRITTEN_IN_C = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE

# Gymnasium's record of how an env was made. It names the render mode, which a load may change.
_DESCRIPTIVE = frozenset(
    {"render_mode", "_cached_spec", "_saved_kwargs", "_ezpickle_args", "_ezpickle_kwargs"}
)
# The classes of these packages are windows, logs, and links to other threads and processes.
_STATELESS_PACKAGES = frozenset(
    {"pyglet", "glfw", "OpenGL", "logging", "tqdm", "rich", "tensorboard", "tensorboardX", "wandb"}
    | {"tempfile", "subprocess", "socket", "multiprocessing", "concurrent"}
)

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


class Found(NamedTuple):
    """One attribute.

    Attributes:
        opened: It is an object whose own attributes follow.
        alias: If it is an object that has been opened under another path, that path.
    """

    path: Path
    owner: Any
    value: Any
    opened: bool = False
    alias: Path | None = None


def walk(stack: Sequence[Any]) -> list[Found]:
    """Each attribute of these layers, and of the Python objects that those hold directly.

    An object is opened under its shortest path, and of those the first by name. So two instances
    give the same paths, in whatever order their attributes were set.
    """
    seen: dict[int, Path] = {id(layer): (index,) for index, layer in enumerate(stack)}
    todo = [(path, layer, parts(layer) or {}) for path, layer in roots(stack)]
    found = []
    for path, owner, own in todo:
        for name in sorted(own):
            here, value = (*path, name), own[name]
            if type(value) in SCALARS:
                found.append(Found(here, owner, value))
            elif id(value) not in seen:
                inner = parts(value) if len(path) < _DEPTH else None
                found.append(Found(here, owner, value, inner is not None))
                if inner is not None:
                    seen[id(value)] = here
                    todo.append((here, value, inner))
            elif len(seen[id(value)]) > 1:
                found.append(Found(here, owner, value, alias=seen[id(value)]))
            else:  # one of the layers
                found.append(Found(here, owner, NO_STATE))
    return found


def roots(stack: Sequence[Any]) -> Iterator[tuple[Path, Any]]:
    """The layers that have attributes to save, each with its path."""
    for index, layer in enumerate(stack):
        if not is_stateless(layer) and not isinstance(layer, Engine):
            yield (index,), layer


def is_stateless(layer: Any) -> bool:
    return type(layer) in (OrderEnforcing, PassiveEnvChecker)


def parts(owner: Any) -> dict[str, Any] | None:
    """Its attributes, some as ``NO_STATE``. ``None`` for a value, or what cannot be looked into."""
    kind: type = type(owner)
    try:
        found = _parts(owner) if _may_open(kind) else None
        if found is None:
            return None
        listed = getattr(kind, "instance_attributes", ())
        passed = _DESCRIPTIVE.union([listed] if isinstance(listed, str) else listed)
        return {
            name: NO_STATE
            if name in passed or (type(value) not in SCALARS and has_no_state(value))
            else value
            for name, value in found.items()
            if name[:2] != "__"
        }
    except Exception:  # a proxy or a compiled class may refuse any question
        return None


def has_no_state(value: Any) -> bool:
    """A lock, a logger, a window, a log file, or memory that belongs to several processes."""
    kind: type = type(value)
    if kind is np.ndarray and value.base is None:
        return False
    if value is NO_STATE or _is_stateless_class(kind):
        return True
    if issubclass(kind, io.IOBase) and kind not in (io.StringIO, io.BytesIO):
        try:
            written = {*str(getattr(value, "mode", ""))} & {*"awx"}
            return bool(written) or not (value.readable() and value.seekable())
        except ValueError:  # it is closed
            return True
    if _package(kind) == "matplotlib":  # in a figure, and not a mere shape
        return getattr(value, "figure", None) is not None
    return is_shared(value)


def is_space(value: Any) -> bool:
    """Of Gymnasium or of old Gym."""
    kind: type = type(value)
    return _is_space_class(kind)


@functools.lru_cache(maxsize=1024)
def _is_stateless_class(kind: type) -> bool:
    homes = set(map(module_of, kind.__mro__))
    installed = module_of(kind) != "__main__" and not is_users(sys.modules.get(module_of(kind)))
    return (
        any(home.partition(".")[0] in _STATELESS_PACKAGES for home in homes)
        or not homes.isdisjoint(("asyncio.events", "matplotlib.figure", "matplotlib.backend_bases"))
        or issubclass(kind, threading.Thread | threading.Condition)
        or (installed and kind.__name__.endswith(("Renderer", "Viewer", "EnvSpec")))
    )


@functools.lru_cache(maxsize=1024)
def _is_space_class(kind: type) -> bool:
    return any(base.__name__ == "Space" for base in kind.__mro__[:-1]) and any(
        _package(base) in ("gymnasium", "gym") for base in kind.__mro__
    )


@functools.lru_cache(maxsize=1024)
def _may_open(kind: type) -> bool:
    if kind is types.SimpleNamespace or _is_space_class(kind):
        return True
    closed = (*CONTAINERS, np.generic, type, enum.Enum, int, float, str, io.IOBase, *GENERATORS)
    if issubclass(kind, closed) or hasattr(kind, "__array__") or _package(kind) == "numpy":
        return False
    return _package(kind) not in sys.stdlib_module_names or _is_pure_python(kind)


def _is_pure_python(kind: Any) -> bool:
    """Whether its attributes are all that an instance has, as far as its class tells."""
    made_plainly = kind is not object and kind.__new__ is object.__new__
    return made_plainly and not kind.__flags__ & _WRITTEN_IN_C


def _package(kind: type) -> str:
    return module_of(kind).partition(".")[0]


def _parts(owner: Any) -> dict[str, Any] | None:
    kind = type(owner)
    if _package(kind) == "mujoco" and kind.__name__ in _MUJOCO:
        return {name: getattr(owner, name) for name in _MUJOCO[kind.__name__]}
    found = _attributes(owner)
    if is_space(owner) and isinstance(inner := found.get("spaces"), Mapping | tuple | list):
        del found["spaces"]
        keyed = inner.items() if isinstance(inner, Mapping) else enumerate(inner)
        return found | {f"[{key}]": space for key, space in keyed}
    # What a decorator such as numba.njit returns holds only a function and its caches.
    if (callable(owner) and "__wrapped__" in found) or value_types.taken_apart(owner, False):
        return None
    return found if found or kind is types.SimpleNamespace or _is_pure_python(kind) else None


def _attributes(owner: Any) -> dict[str, Any]:
    """As ``vars``, with slots."""
    kind: type = type(owner)
    return {**_read(owner, ("__dict__",)).get("__dict__", {}), **_read(owner, _slots(kind))}


@functools.lru_cache(maxsize=1024)
def _slots(kind: type) -> list[str]:
    return [
        name
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    ]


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
