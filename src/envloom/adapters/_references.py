"""Reads an env's attributes as if it were in this process, as ``SerialEnv`` lets its users do."""

from __future__ import annotations

from typing import Any

from envloom._batch.batch import Batch, core_of
from envloom._runner.inspection import Inspect, Query
from envloom._util.errors import UsageError
from envloom.adapters import _env_access as access


class Reference:
    """Stands for what stays in its env: a method, a wrapper, or an object that cannot be copied.

    Reading an attribute of it, or calling it, does so in that env.
    """

    def __init__(self, envs: Batch, env_id: int, path: str) -> None:
        self._envs, self._id, self._path = envs, env_id, path

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Python's protocols ask for such names, as ``copy`` does.
            raise AttributeError(name)
        return read(self._envs, f"{self._path}.{name}", [self._id])[0]

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("_envs", "_id", "_path"):
            raise UsageError(f"{self!r} cannot be changed from here: use batch.set_attr")
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"<{self._path} of env {self._id}>"


class Method(Reference):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        name = self._path.rpartition(".")[2]
        return access.call(self._envs, name, args, kwargs, [self._id])[0]


class _Getter(Reference):
    """A method of something within the env. A restart would not repeat it, so it may only read."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs:
            raise UsageError(
                f"{self!r} takes no arguments from here: wrap it in a method of the env"
            )
        return core_of(self._envs).ask([self._id], Query(self._path))[0]


def read(envs: Batch, path: str, ids: list[int]) -> list[Any]:
    """For each env, a copy of the attribute with this dotted name, or else a ``Reference``."""
    found = core_of(envs).ask(ids, Inspect(path))
    kinds = {"method": Method, "query": _Getter, "object": Reference}
    return [
        value if kind == "value" else kinds[kind](envs, i, path)
        for i, (kind, value) in zip(ids, found, strict=True)
    ]
