"""``atari/<Game>``: the games of ale-py, with the usual preprocessing built in.

``games`` and ``settings`` check the user's arguments. ``env`` is the ``Engine``, which emulates
with ``console`` and makes its observations with ``frames`` or, where that is faster, ``tiles``.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from envloom._envs.atari import games
from envloom._envs.atari.settings import Settings, checked_settings
from envloom._envs.engine import Engine
from envloom._envs.recipe import Recipe
from envloom._util.errors import UsageError
from envloom._util.machine import installed

# OpenCV is in no extra, since several packages provide `cv2` and each would overwrite the others.
_NEEDS = {
    "ale_py": "the extra envloom[atari]",
    "cv2": "OpenCV (`pip install opencv-python-headless`)",
}


def names() -> list[str]:
    """The games, such as ``atari/SpaceInvaders``. There are none if ale-py is not installed."""
    return [f"atari/{games.title(rom)}" for rom in games.roms()]


def recipe(
    game: str, kwargs: Mapping[str, Any], autoreset: bool, levels: Sequence[int] | None
) -> Recipe:
    """An Atari level is only a reset seed, so ``levels`` needs no check here."""
    if missing := [package for module, package in _NEEDS.items() if not installed(module)]:
        raise UsageError(f"atari/{game} needs {' and '.join(missing)}")
    rom = games.find(game)
    factory = functools.partial(_build, rom, checked_settings(kwargs, autoreset))
    return Recipe(f"atari/{games.title(rom)}", factory, (f"{__name__}.env",))


def _build(rom: str, settings: Settings) -> Engine:
    # Imported here, so that only a process that runs the env loads ale-py and OpenCV.
    from envloom._envs.atari.env import Atari

    return Atari(rom, settings)
