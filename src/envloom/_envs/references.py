"""Finds the modules and objects that an env's code refers to, without building the env.

They tell whether a fork is safe, which settings a fresh worker must be sent, and which objects are
shared with other envs, so that a load must not overwrite them.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
import types
from collections.abc import Container, Iterable, Iterator
from typing import Any

import gymnasium

from envloom._envs import catalogue, old_gym
from envloom._envs.recipe import Recipe
from envloom._util.imports import is_users, module_of
from envloom._util.pickling import nested_code

_MOST_OBJECTS = 20_000  # that one search looks at
_MOST_ITEMS = 256  # that it looks at in one container
_DEPTH = 6  # of attributes and items below a module


class References:
    """Follows what some code refers to, through closures, globals, base classes and env ids.

    Args:
        roots: Recipes, functions, classes or data.
        skipped: Objects that the search must not look into.

    Attributes:
        modules: The modules that were met, by name: the user's own, and installed ones that define
            an env or a decorator.
        script: The globals of ``__main__`` that the code uses, by name.
        ids: The ``id`` of every object that was met.
    """

    def __init__(self, roots: Iterable[Any], skipped: Iterable[Any] = ()) -> None:
        self.modules: dict[str, types.ModuleType] = {}
        self.script: dict[str, Any] = {}
        self._enclosed: list[Any] = []  # the values in closures and partials
        self.ids = set(map(id, skipped))
        self._keep_alive = todo = list(roots)  # so that no id is used again
        for item in todo:
            if id(item) not in self.ids and len(self.ids) < _MOST_OBJECTS:
                self.ids.add(id(item))
                todo += self._referred_to_by(item)

    def held(self, by_script_too: bool = False) -> Iterator[tuple[str, Any]]:
        """Yields the dotted name and the value of all that ``modules`` hold, some levels down.

        With ``by_script_too``, it includes what ``script`` and the factory's closures hold.
        """
        todo = [(name, module, 0) for name, module in self.modules.items()]
        if by_script_too:
            todo += [(name, value, 1) for name, value in self.script.items()]
            todo += [(f"the factory's {type(x).__name__}", x, 1) for x in self._enclosed]
        seen: set[int] = set()
        for name, value, depth in todo:
            if id(value) not in seen and len(seen) < _MOST_OBJECTS:
                seen.add(id(value))
                yield name, value
                inner = vars(value).items() if depth == 0 else _contents(value, self.modules)
                todo += [
                    (f"{name}.{key}", x, depth + 1)
                    for key, x in list(inner)
                    if depth < _DEPTH and not str(key).startswith("__")
                ]

    def _referred_to_by(self, item: Any) -> Iterable[Any]:
        kind = type(item)
        if kind is str:
            return self._named(item)
        if kind is Recipe:
            modules = [found for name in item.modules for found in self._env_module(name)]
            return item.factory, item.worker_init, item.wrappers, item.kwargs, *modules
        if kind is types.FunctionType:
            return self._of_function(item)
        if issubclass(kind, type):
            return self._of_class(item)
        if is_users(item):
            self.modules[item.__name__] = item
            return [value for name, value in vars(item).items() if not name.startswith("__")]
        if issubclass(kind, dict | list | tuple):
            items = dict.values(item) if issubclass(kind, dict) else item
            return list(itertools.islice(items, _MOST_ITEMS))
        if kind is functools.partial:
            self._enclosed += [*item.args, *item.keywords.values()]
            return item.func, item.args, item.keywords
        if kind in (types.MethodType, classmethod, staticmethod):
            return item.__func__, getattr(item, "__self__", None)
        own = _is_users_code(module_of(kind)) or kind.__name__.endswith("Namespace")
        return (kind, getattr(item, "__dict__", None)) if own else ()

    def _named(self, name: str) -> Iterable[Any]:
        """What a string may stand for: an id of either Gym, a registered name or a module."""
        spec = gymnasium.registry.get(name) or old_gym.find(name)
        if spec is None:
            return catalogue.factories().get(name), sys.modules.get(name)
        kwargs = getattr(spec, "kwargs", None)  # private before gym 0.22
        if not isinstance(spec.entry_point, str):
            return spec.entry_point, kwargs
        module, _, attribute = spec.entry_point.partition(":")
        entry = getattr(sys.modules.get(module), "__dict__", {}).get(attribute)
        return entry, kwargs, *self._env_module(module)

    def _env_module(self, name: str) -> list[Any]:
        """Returns an env's module for searching, if it is the user's. Else only notes it."""
        module = sys.modules.get(name)
        if module is None or name == "__main__" or is_users(module):
            return [module]
        self._add_installed(name)
        return []

    def _of_function(self, function: Any) -> Iterator[Any]:
        namespace, wrapped = function.__globals__, vars(function).get("__wrapped__")
        if not _is_users_code(namespace.get("__name__")):
            if _is_users_code(getattr(wrapped, "__module__", None)):  # a decorator, such as gin's
                self._add_installed(namespace.get("__name__"))
                yield wrapped
            return
        yield from (sys.modules.get(namespace["__name__"]), function.__defaults__)
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # its variable has not been assigned yet
                self._enclosed.append(cell.cell_contents)
                yield cell.cell_contents
        for code in nested_code(function.__code__):
            yield from (constant for constant in code.co_consts if type(constant) is str)
            for name in code.co_names:
                if name in namespace and namespace["__name__"] == "__main__":
                    self.script[name] = namespace[name]
                yield namespace.get(name, sys.modules.get(name))

    def _of_class(self, kind: type) -> Iterator[Any]:
        for base in kind.__mro__:
            if _is_users_code(module_of(base)):
                yield sys.modules.get(module_of(base))
                yield from vars(base).values()
            elif "step" in vars(base) and "reset" in vars(base):
                self._add_installed(module_of(base))

    def _add_installed(self, name: Any) -> None:
        package = str(name).partition(".")[0]
        if name in sys.modules and package not in {*sys.stdlib_module_names, "envloom"}:
            self.modules[name] = sys.modules[name]


def _contents(value: Any, modules: Container[str]) -> list[tuple[Any, Any]]:
    """The attributes or items of a value, with their keys. A class must be from ``modules``."""
    kind = type(value)
    # Logging and multiprocessing take care of a fork themselves.
    package = module_of(kind).partition(".")[0]
    if package in ("logging", "multiprocessing") or issubclass(kind, types.ModuleType):
        return []
    if issubclass(kind, type):
        items: Any = vars(value).items() if module_of(value) in modules else ()
    elif kind in (list, tuple, dict):
        items = value.items() if kind is dict else enumerate(value)
    else:
        try:
            items = object.__getattribute__(value, "__dict__").items()
        except AttributeError:
            return []
    return [pair for pair in itertools.islice(items, _MOST_ITEMS) if type(pair[1]) is not str]


def _is_users_code(module_name: Any) -> bool:
    return isinstance(module_name, str) and (
        module_name == "__main__" or is_users(sys.modules.get(module_name))
    )
