"""Lists the attributes that may hold the state of an env and its wrappers.

``walk`` gives each attribute a path, such as ``(0, "obs_rms", "mean")``, which is the same in every
instance of the env. It goes into ordinary Python objects, such as a config or a space, but not into
containers or arrays, which count as one value. This module also decides what has no state worth
saving, such as a lock or a window.
"""

from __future__ import annotations

import enum
import functools
import io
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
from envloom._util.pickling import GENERATORS
from envloom._util.shared_memory import is_shared

Path: TypeAlias = tuple[Any, ...]  # the index of a layer, outermost first, then attributes' names

SCALARS = frozenset({type(None), bool, int, float, str, bytes})
NO_STATE = object()  # stands for a value that is neither saved nor compared

_CONTAINERS = (list, tuple, deque, set, frozenset, Mapping)
_DEPTH = 8  # of objects within objects
_WRITTEN_IN_C = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE

# Gymnasium's record of how an env was made. It is skipped because it names the render mode, which
# a load may change. If Gymnasium renames one of these, it is merely saved like any other attribute.
_DESCRIPTIVE = frozenset(
    {"render_mode", "_cached_spec", "_saved_kwargs", "_ezpickle_args", "_ezpickle_kwargs"}
)
# The classes of these packages are windows, logs, and links to other threads and processes.
_STATELESS_PACKAGES = frozenset(
    {"pyglet", "glfw", "OpenGL", "logging", "tqdm", "rich", "tensorboard", "tensorboardX", "wandb"}
    | {"tempfile", "subprocess", "socket", "multiprocessing", "concurrent"}
)

# Of a MuJoCo model, only these are saved: the parameters that domain randomisation changes.
_MUJOCO = {
    "MjModel": (
        *("body_mass", "body_inertia", "body_ipos", "body_pos", "body_quat", "site_pos"),
        *("geom_friction", "geom_size", "geom_pos", "geom_rgba", "jnt_stiffness", "jnt_range"),
        *("dof_damping", "dof_armature", "dof_frictionloss"),
        *("actuator_gear", "actuator_gainprm", "actuator_biasprm", "opt"),
    ),
    "MjOption": ("gravity", "wind", "timestep", "density", "viscosity"),
}


class Node(NamedTuple):
    """One attribute that ``walk`` found.

    Attributes:
        owner: The object that has the attribute.
        value: Its value, or ``NO_STATE``.
        expanded: The value is an object whose own attributes are listed too.
        alias: If the value is an object that was expanded under another path, that path.
    """

    path: Path
    owner: Any
    value: Any
    expanded: bool = False
    alias: Path | None = None


def walk(stack: Sequence[Any]) -> list[Node]:
    """Each attribute of these layers, and of the Python objects that those hold directly.

    An object is expanded under its shortest path, and of those the first by name. So two instances
    give the same paths, in whatever order their attributes were set.
    """
    seen = layer_paths(stack)
    todo = [(path, layer, parts(layer) or {}) for path, layer in roots(stack)]
    nodes = []
    for path, owner, own in todo:
        for name in sorted(own):
            here, value = (*path, name), own[name]
            if type(value) in SCALARS:
                nodes.append(Node(here, owner, value))
            elif id(value) not in seen:
                inner = parts(value) if len(path) < _DEPTH else None
                nodes.append(Node(here, owner, value, inner is not None))
                if inner is not None:
                    seen[id(value)] = here
                    todo.append((here, value, inner))
            elif len(seen[id(value)]) > 1:
                nodes.append(Node(here, owner, value, alias=seen[id(value)]))
            else:  # one of the layers
                nodes.append(Node(here, owner, NO_STATE))
    return nodes


def values_by_path(stack: Sequence[Any]) -> dict[Path, Any]:
    return {node.path: node.value for node in walk(stack)}


def layer_paths(stack: Sequence[Any]) -> dict[int, Path]:
    """The path of each layer by its id. Walks and fingerprints stop where they meet a layer."""
    return {id(layer): (index,) for index, layer in enumerate(stack)}


def roots(stack: Sequence[Any]) -> Iterator[tuple[Path, Any]]:
    """The layers that have attributes to save, each with its path."""
    for index, layer in enumerate(stack):
        if not is_stateless(layer) and not isinstance(layer, Engine):
            yield (index,), layer


def is_stateless(layer: Any) -> bool:
    """Whether a layer is one of Gymnasium's wrappers that only check how they are called."""
    return type(layer) in (OrderEnforcing, PassiveEnvChecker)


def parts(owner: Any) -> dict[str, Any] | None:
    """An object's attributes by name, with ``NO_STATE`` for those that are to be skipped.

    Returns ``None`` if the object counts as one value, or if it cannot be looked into.
    """
    kind: type = type(owner)
    try:
        found = _parts(owner) if _may_expand(kind) else None
        if found is None:
            return None
        listed = getattr(kind, "instance_attributes", ())
        skipped = _DESCRIPTIVE.union([listed] if isinstance(listed, str) else listed)
        return {
            name: NO_STATE
            if name in skipped or (type(value) not in SCALARS and has_no_state(value))
            else value
            for name, value in found.items()
            if name[:2] != "__"
        }
    except Exception:  # a proxy or a compiled class may refuse any question
        return None


def has_no_state(value: Any) -> bool:
    """Whether this is a lock, a logger, a window, a log file, or memory that processes share."""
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
    if _package(kind) == "matplotlib":  # a part of a figure has no state, but a mere shape may
        return getattr(value, "figure", None) is not None
    return is_shared(value)


def is_space(value: Any) -> bool:
    """Whether this is a space of Gymnasium or of old Gym."""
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
def _may_expand(kind: type) -> bool:
    if kind is types.SimpleNamespace or _is_space_class(kind):
        return True
    whole = (*_CONTAINERS, np.generic, type, enum.Enum, int, float, str, io.IOBase, *GENERATORS)
    if issubclass(kind, whole) or hasattr(kind, "__array__") or _package(kind) == "numpy":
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
        del found["spaces"]  # each inner space becomes a part, named as in "[image]"
        keyed = inner.items() if isinstance(inner, Mapping) else enumerate(inner)
        return found | {f"[{key}]": space for key, space in keyed}
    # What a decorator such as numba.njit returns holds only a function and its caches.
    if (callable(owner) and "__wrapped__" in found) or value_types.taken_apart(owner):
        return None
    return found if found or kind is types.SimpleNamespace or _is_pure_python(kind) else None


def _attributes(owner: Any) -> dict[str, Any]:
    """As ``vars``, with slots. A wrapper's ``__getattr__`` is not consulted."""
    kind: type = type(owner)
    found = {}
    for name in ("__dict__", *_slots(kind)):
        try:
            found[name] = object.__getattribute__(owner, name)
        except AttributeError:
            continue
    return {**found.pop("__dict__", {}), **found}


@functools.lru_cache(maxsize=1024)
def _slots(kind: type) -> list[str]:
    return [
        name
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    ]


def spelled(stack: Sequence[Any], path: Path) -> str:
    """A path as an error message shows it, such as ``NormalizeObservation.obs_rms.mean``."""
    return ".".join([type(stack[path[0]]).__name__, *path[1:]])
