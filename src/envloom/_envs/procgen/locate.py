"""Finds a whole copy of the engine: one that the user names, an installed one, or the cache's."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import shutil
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

from envloom._envs.procgen.binding import ASSETS, LIBRARY
from envloom._envs.procgen.fetch import VARIABLE, VERSION, WHEELS, fetch, official_wheel, sha256
from envloom._util.errors import UsageError

_IMAGES = 1288  # in the wheel; the engine ends the process if it misses one


def engine_folder() -> Path:
    """The ``procgen`` package folder, as an absolute path. May fetch it."""
    folder = _from_variable() or _installed()
    if folder is None:
        return _cached()
    if sha256(folder / LIBRARY) not in {wheel.library_sha256 for wheel in WHEELS.values()}:
        warnings.warn(
            f"the Procgen engine in {folder} is not OpenAI's own build, and other builds draw "
            f"some pixels differently. With no procgen installed and {VARIABLE} unset, envloom "
            "fetches OpenAI's",
            RuntimeWarning,
            stacklevel=2,
        )
    return folder


def _from_variable() -> Path | None:
    if not (given := os.environ.get(VARIABLE)):
        return None
    folder = Path(given).expanduser().resolve()
    if (folder / "procgen").is_dir():  # the whole wheel, unzipped
        folder /= "procgen"
    if problem := _problem(folder):
        raise UsageError(
            f"{VARIABLE} is {given}, but {problem}: point it to the unzipped wheel of procgen "
            f"{VERSION}, or unset it to have that fetched"
        )
    return folder


def _installed() -> Path | None:
    """The folder of an installed ``procgen``. Importing that would need gym3 and an old Gym."""
    spec = importlib.util.find_spec("procgen")
    folders = map(Path, spec.submodule_search_locations or ()) if spec else ()
    return next((folder.resolve() for folder in folders if not _problem(folder)), None)


def _cached() -> Path:
    wheel = official_wheel()
    home = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    cache = Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or home), "envloom").resolve()
    folder = cache / f"procgen-{VERSION}-{wheel.tag}"
    if not _problem(folder):
        return folder
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with _locked(cache / "procgen.lock"):
            if folder.exists() and _problem(folder):  # as after a clean-up of old files
                shutil.rmtree(folder)
            if not folder.exists():
                fetch(wheel, folder)
        if problem := _problem(folder):
            raise OSError(problem)
    except OSError as error:
        raise UsageError(
            f"the Procgen engine could not be stored in {cache} ({error}): set XDG_CACHE_HOME to "
            f"a writable folder, or {VARIABLE} to a copy of the engine"
        ) from None
    return folder


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Keeps two processes from both downloading. Where locks fail, ``fetch`` is still safe."""
    import fcntl

    with path.open("a") as file:
        with contextlib.suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _problem(folder: Path) -> str | None:
    """Why this folder is not a whole copy of the right version, or ``None`` if it is one."""
    for needed in (LIBRARY, "version.txt"):
        if not (folder / needed).is_file():
            return f"there is no {folder / needed}"
    version = (folder / "version.txt").read_text(errors="replace").strip()
    if version != VERSION:  # edits.py knows the fields of only this version's states
        return f"{folder} holds version {version:.20}"
    images = sum(name.endswith(".png") for *_, names in os.walk(folder / ASSETS) for name in names)
    return f"{folder / ASSETS} has {images} of {_IMAGES} images" if images < _IMAGES else None
