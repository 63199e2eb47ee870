"""Lists the Atari games, and finds one by name, without importing ale-py."""

from __future__ import annotations

import difflib
import importlib.util
import json
from pathlib import Path

from envloom._util.errors import UsageError

# ale-py ships these ROMs, but loading one ends the process.
_MULTIPLAYER = ("combat", "joust", "maze_craze", "warlords")


def roms() -> list[str]:
    """ale-py's ids of the games, such as ``space_invaders``, from the list beside its ROMs."""
    spec = importlib.util.find_spec("ale_py")
    if spec is None or spec.origin is None:
        return []
    files = json.loads((Path(spec.origin).parent / "roms" / "md5.json").read_text())
    return sorted({file.removesuffix(".bin") for file in files}.difference(_MULTIPLAYER))


def title(rom: str) -> str:
    """The name as in Gymnasium's ids, such as ``SpaceInvaders``."""
    return rom.title().replace("_", "")


def find(game: str) -> str:
    """ale-py's id of a game, whatever the case and underscores of its name."""
    known, wanted = {_key(rom): rom for rom in roms()}, _key(game)
    if wanted in known:
        return known[wanted]
    if wanted in map(_key, _MULTIPLAYER):
        raise UsageError(f"atari/{game} needs two players, and ale-py runs only games for one")
    stem = wanted.partition("-")[0].removesuffix("noframeskip")  # it may be a Gymnasium id
    nearest = [f"atari/{title(known[key])}" for key in difflib.get_close_matches(stem, known)]
    advice = f"the nearest are {', '.join(nearest)}" if nearest else "see list_envs(tag='atari')"
    raise UsageError(f"there is no Atari game named {game!r}; {advice}")


def _key(name: str) -> str:
    return name.replace("_", "").lower()
