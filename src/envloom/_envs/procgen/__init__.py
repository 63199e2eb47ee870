"""``procgen/<game>``: the 16 Procgen games, on OpenAI's own engine, which is a C++ library.

``locate`` and ``fetch`` find the library, and ``binding`` calls it. ``game`` plays chosen levels on
it, with the help of ``levels`` and ``edits``. ``env`` is the ``Engine`` on top.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from envloom._envs.procgen.options import GAMES, checked
from envloom._envs.recipe import Recipe


@dataclass(frozen=True, kw_only=True)
class _ProcgenRecipe(Recipe):
    folder: Path

    def load(self) -> None:
        from envloom._envs.procgen.binding import read_images

        super().load()
        read_images(self.folder)


def names() -> list[str]:
    return [f"procgen/{game}" for game in GAMES]


def recipe(
    game: str, kwargs: Mapping[str, Any], autoreset: bool, levels: Sequence[int] | None
) -> Recipe:
    """Checks the arguments, then finds or fetches the engine, so that no worker has to."""
    from envloom._envs.procgen.binding import load
    from envloom._envs.procgen.env import ProcgenEnv
    from envloom._envs.procgen.locate import engine_folder

    options = checked(game, kwargs, levels)
    folder = engine_folder()
    load(folder)  # here, so that a missing system library is a UsageError and not an env's fault
    factory = functools.partial(ProcgenEnv, folder, options)
    return _ProcgenRecipe(f"procgen/{game}", factory, folder=folder)
