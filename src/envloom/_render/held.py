"""Finds the objects that an env holds, since many envs leave their drawing to one of them.

PointMaze holds a whole MuJoCo env, for example, and Shimmy's envs hold one of dm_control's.
"""

from __future__ import annotations

from typing import Any

_DEPTH = 5  # Safety-Gymnasium keeps its MuJoCo model four attributes down
_MOST_OBJECTS = 500
_PLAIN = ("builtins", "numpy")  # numbers, arrays, containers, functions and modules


def held_by(core: Any) -> list[Any]:
    """The env, and then the objects in its attributes and in theirs, nearest first."""
    found, seen = [(core, 0)], {id(core)}
    for owner, depth in found:
        if depth == _DEPTH or len(found) > _MOST_OBJECTS:
            break
        for value in list(attributes(owner).values()):
            kind = type(value)
            if not (package_of(kind) in _PLAIN or id(value) in seen or issubclass(kind, type)):
                seen.add(id(value))
                found.append((value, depth + 1))
    return [value for value, _ in found]


def package_of(kind: type) -> str:
    """The classes that SWIG makes, as for Box2D, have no module."""
    return str(getattr(kind, "__module__", "")).partition(".")[0]


def attributes(owner: Any) -> dict[str, Any]:
    """As ``vars``, but it runs no code of the object's, which may be a proxy."""
    try:
        return object.__getattribute__(owner, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return {}
