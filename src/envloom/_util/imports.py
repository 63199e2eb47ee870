"""Tells the user's modules from installed ones, and hooks into the import of a module.

There are two hooks. ``after_import`` runs a function once a module has been imported, without
importing it. ``keep_sources`` makes a module run the source that it had earlier, so that a worker
which starts late is not affected by an edit to the file.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Mapping
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep

_callbacks: dict[str, list[Callable[[ModuleType], None]]] = {}
_sources: dict[str, bytes] = {}
_running: list[str] = []  # the hooked modules whose import has begun and not ended


def after_import(name: str, callback: Callable[[ModuleType], None]) -> None:
    """Calls ``callback`` as soon as the module has run, or now if it has."""
    if name in sys.modules:
        callback(sys.modules[name])
    else:
        _callbacks.setdefault(name, []).append(callback)
        _install()


def under_way() -> bool:
    """Whether a hooked module is still being imported. It may yet change what a callback sees."""
    return bool(_running)


def user_sources(names: Iterable[str]) -> dict[str, bytes]:
    """The source of each of these modules that is the user's own."""
    paths = {name: sys.modules[name].__file__ for name in names if is_users(sys.modules.get(name))}
    return {
        name: Path(path).read_bytes()
        for name, path in paths.items()
        if path and path.endswith(".py") and os.path.isfile(path)
    }


def keep_sources(sources: Mapping[str, bytes]) -> None:
    """Makes these modules run this source when imported, whatever their files hold by then."""
    _sources.update(sources)
    if sources:
        _install()


def is_users(module: Any) -> bool:
    """Whether a module is neither installed, nor Python's, nor envloom's, nor the script itself."""
    own = getattr(module, "__dict__", {}) if issubclass(type(module), ModuleType) else {}
    path, name = own.get("__file__"), str(own.get("__name__")).partition(".")[0]
    if not isinstance(path, str) or name in ("__main__", "__mp_main__", "envloom"):
        return False
    installed = path.startswith(_STANDARD_LIBRARY) or f"-packages{os.sep}" in path
    return os.path.isabs(path) and not installed


def module_of(kind: type) -> str:
    """The name of a class's module. One made by ``type()`` or in C, as by SWIG, may have none."""
    return str(getattr(kind, "__module__", "builtins"))


def _install() -> None:
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


class _Finder:
    """Lets the other finders find a hooked module, and then wraps its loader."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _callbacks and name not in _sources:
            return None
        others = (finder for finder in sys.meta_path if finder is not _Finder)
        spec = next(filter(None, (x.find_spec(name, path, target) for x in others)), None)
        if spec is not None and spec.loader is not None:
            if name in _sources and type(spec.loader) is SourceFileLoader:
                spec.loader = _KeptSourceLoader(name, spec.loader.path)
            spec.loader = _CallbackLoader(spec.loader)  # type: ignore[assignment]
        return spec


class _KeptSourceLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(_sources[fullname], self.path)


class _CallbackLoader:
    """Wraps a loader, to run a module's callbacks after the module itself."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        name = module.__spec__.name
        module.__loader__ = module.__spec__.loader = self._loader
        _running.append(name)
        try:
            self._loader.exec_module(module)
        finally:
            _running.remove(name)
        for callback in _callbacks.pop(name, ()):
            callback(sys.modules.get(name, module))
