"""Carries the caller's env names to a worker, so that each means the same there.

A fresh worker does not run the script, and so misses what the script registered or imported.
Each entry is unpickled on first use, since doing so may import something heavy.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import warnings
from typing import Any, TypeAlias

import gymnasium
from gymnasium.envs.registration import EnvSpec, parse_env_id

from envloom._envs import catalogue, old_gym
from envloom._util import imports, pickling
from envloom._util.errors import summary

_Names: TypeAlias = dict[str, bytes | str]  # each entry's pickle, or the reason why it has none
Packed: TypeAlias = tuple[_Names, _Names, _Names]  # Gymnasium's ids, old Gym's, and envloom's

_KNOWN_WHILE_LAZY = frozenset({"id", "namespace", "name", "version", "__dict__", "__class__"})

_callers_specs: dict[str, EnvSpec] = {}


def pack() -> Packed:
    specs = list(gymnasium.registry.items())
    return (
        {env_id: _pickled((vars(spec), _from_script(spec))) for env_id, spec in specs},
        {env_id: _pickled((spec, _from_script(spec))) for env_id, spec in old_gym.specs().items()},
        {name: _pickled(factory) for name, factory in catalogue.factories().items()},
    )


def unpack(packed: Packed) -> None:
    specs, old, factories = packed
    for name, data in factories.items():
        catalogue.register(name, functools.partial(_call_pickled, name, data))
    # A package that a worker imports later registers its ids once more.
    warnings.filterwarnings("ignore", message=".*Overriding environment")
    _callers_specs.update({env_id: _LazySpec(env_id, data) for env_id, data in specs.items()})
    reassert()
    imports.after_import("gym", functools.partial(_register_in_old_gym, old))


def reassert() -> None:
    """Gives Gymnasium's ids the caller's meaning again, which an import may have replaced."""
    gymnasium.registry.update(_callers_specs)


def _register_in_old_gym(packed: _Names, _: Any) -> None:
    for env_id, data in packed.items():
        with contextlib.suppress(Exception):  # gym.make will say so, if this id is ever wanted
            spec, from_script = _unpickled(env_id, data)
            vars(sys.modules["__main__"]).update(from_script)
            old_gym.specs()[env_id] = spec


def _pickled(value: Any) -> bytes | str:
    try:
        return pickling.dumps(value)
    except Exception as error:
        return summary(error)


def _unpickled(name: str, data: bytes | str) -> Any:
    if isinstance(data, str):
        raise TypeError(f"{name} cannot be sent to a worker process: {data}")
    return pickling.adopt(data)


def _call_pickled(name: str, data: bytes | str, /, **kwargs: Any) -> Any:
    return _unpickled(name, data)(**kwargs)


class _LazySpec(EnvSpec):
    """Knows only its id, until more is asked of it. It then turns into the real ``EnvSpec``."""

    def __init__(self, env_id: str, data: bytes | str) -> None:
        namespace, name, version = parse_env_id(env_id)
        vars(self).update(id=env_id, namespace=namespace, name=name, version=version, data=data)

    def __getattribute__(self, name: str) -> Any:
        if name not in _KNOWN_WHILE_LAZY:
            own = vars(self)
            fields, from_script = _unpickled(self.id, own["data"])
            vars(sys.modules["__main__"]).update(from_script)
            own.clear()
            own.update(fields)
            self.__class__ = EnvSpec  # type: ignore[assignment]
        return object.__getattribute__(self, name)


def _from_script(spec: EnvSpec) -> dict[str, Any]:
    """The objects behind entry points such as ``"__main__:MyEnv"``."""
    points = [x.entry_point for x in (spec, *getattr(spec, "additional_wrappers", ()))]
    names = [
        p.partition(":")[2] for p in points if isinstance(p, str) and p.startswith("__main__:")
    ]
    script = vars(sys.modules["__main__"])
    return {name: script[name] for name in names if name in script}
