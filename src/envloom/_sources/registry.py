"""Carries the caller's Gymnasium registry to a worker, so that an id means the same there.

A worker does not run the caller's script, and so misses what the script registered or imported.
"""

from __future__ import annotations

import pickle
import sys
import warnings
from typing import Any

import cloudpickle
import gymnasium
from gymnasium.envs.registration import EnvSpec, parse_env_id

from envloom._errors import summary

_KNOWN_WHILE_SEALED = frozenset({"id", "namespace", "name", "version", "__dict__", "__class__"})


def pack() -> dict[str, bytes | str]:
    """Each id's pickled spec, or the reason why it has none."""
    packed: dict[str, bytes | str] = {}
    for env_id, spec in list(gymnasium.registry.items()):
        try:
            packed[env_id] = cloudpickle.dumps((vars(spec), _from_script(spec)))
        except Exception as error:
            packed[env_id] = summary(error)
    return packed


def unpack(packed: dict[str, bytes | str]) -> dict[str, EnvSpec]:
    """Specs to put in this process's registry."""
    # A package that a worker imports later registers its ids once more.
    warnings.filterwarnings("ignore", message=".*Overriding environment .* already in registry")
    return {env_id: _Sealed(env_id, data) for env_id, data in packed.items()}


class _Sealed(EnvSpec):
    """A spec that is unpickled on first use, since doing so may import something heavy."""

    def __init__(self, env_id: str, data: bytes | str) -> None:
        namespace, name, version = parse_env_id(env_id)
        vars(self).update(id=env_id, namespace=namespace, name=name, version=version, data=data)

    def __getattribute__(self, name: str) -> Any:
        if name not in _KNOWN_WHILE_SEALED:
            own = vars(self)
            if isinstance(own["data"], str):
                raise TypeError(f"{self.id} cannot be sent to a worker process: {own['data']}")
            fields, from_script = pickle.loads(own["data"])
            vars(sys.modules["__main__"]).update(from_script)
            own.clear()
            own.update(fields)
            self.__class__ = EnvSpec  # type: ignore[assignment]
        return object.__getattribute__(self, name)


def _from_script(spec: EnvSpec) -> dict[str, Any]:
    """The objects behind entry points such as ``"__main__:MyEnv"``."""
    points = [spec.entry_point, *(wrapper.entry_point for wrapper in spec.additional_wrappers)]
    names = [
        p.partition(":")[2] for p in points if isinstance(p, str) and p.startswith("__main__:")
    ]
    return {name: getattr(sys.modules["__main__"], name) for name in names}
