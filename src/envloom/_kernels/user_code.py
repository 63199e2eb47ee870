"""Reads the code of a user's classes, for the few things that would go wrong beside a kernel."""

from __future__ import annotations

import dis
import functools
import itertools
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

_TRUSTED = {"gymnasium", "minigrid", "numpy", *sys.stdlib_module_names} - {"__main__"}
_USES_OF_AN_ATTRIBUTE = {"LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "DELETE_ATTR"}


@functools.lru_cache(maxsize=64)
def handles_env_itself(wrapper: type) -> str | None:
    """A method that does more with ``self.env`` than use its attributes, as ``type`` would.

    One that replaces a ``step`` or ``reset`` counts too: it may call the old one from the new.
    """
    for code in _code_of(wrapper):
        steps = (x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG")
        for this, then in itertools.pairwise(steps):
            is_env = (this.opname, this.argval) == ("LOAD_ATTR", "env")
            if is_env and then.opname not in _USES_OF_AN_ATTRIBUTE:
                return code.co_qualname
            if then.opname == "STORE_ATTR" and then.argval in ("step", "reset"):
                return code.co_qualname
    return None


@functools.lru_cache(maxsize=64)
def reads_own_dict(kind: type) -> str | None:
    """A method that may copy the instance's ``__dict__``, with whatever a kernel has put there."""
    names = {"__dict__", "vars", "__getstate__"}
    return next((x.co_qualname for x in _code_of(kind) if names.intersection(x.co_names)), None)


def _code_of(kind: type) -> Iterator[CodeType]:
    """The methods that may run after the constructor, and the functions that they call by name."""
    waiting: list[Any] = [
        member
        for base in kind.__mro__
        if not _is_trusted(base)
        for name, member in vars(base).items()
        if name != "__init__"
    ]
    seen = set()
    while waiting:
        found = waiting.pop()
        if isinstance(found, property):
            waiting += found.fget, found.fset
        elif isinstance(found, staticmethod | classmethod):
            waiting.append(found.__func__)
        elif isinstance(found, FunctionType) and found not in seen and not _is_trusted(found):
            seen.add(found)
            waiting.append(getattr(found, "__wrapped__", None))
            for code in _with_inner(found.__code__):
                waiting += map(found.__globals__.get, code.co_names)
                yield code


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)


def _is_trusted(owner: Any) -> bool:
    return (owner.__module__ or "").partition(".")[0] in _TRUSTED
