"""The games and their options, checked here because the engine ends the process on a bad one."""

from __future__ import annotations

import dataclasses
import difflib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from envloom._util.errors import UsageError

GAMES = (
    *("bigfish", "bossfight", "caveflyer", "chaser", "climber", "coinrun", "dodgeball", "fruitbot"),
    *("heist", "jumper", "leaper", "maze", "miner", "ninja", "plunder", "starpilot"),
)
LEVELS = range(2**31 - 1)

# Exploration is the hard mode on one level that Procgen's authors chose.
_EXPLORATION_LEVELS = {
    "caveflyer": 1259048185,
    "climber": 1561126160,
    "coinrun": 1949448038,
    "heist": 876640971,
    "jumper": 1434825276,
    "leaper": 1318677581,
    "maze": 158988835,
    "ninja": 1123500215,
}
# The engine's number for each mode, and the games that have it.
_MODES: dict[str, tuple[int, Sequence[str]]] = {
    "easy": (0, GAMES),
    "hard": (1, GAMES),
    "extreme": (2, ("chaser", "dodgeball", "leaper", "starpilot")),
    "memory": (10, ("caveflyer", "dodgeball", "heist", "jumper", "maze", "miner")),
    "exploration": (1, tuple(_EXPLORATION_LEVELS)),
}
_TIME_LIMITS = {"bigfish": 6000, "bossfight": 4000, "leaper": 500, "maze": 500, "plunder": 4000}
# Advice for the arguments of OpenAI's Python package that envloom replaces with its own.
_INSTEAD = {
    "rand_seed": "pass seed= instead",
    "num_threads": "pass workers= instead",
}


@dataclasses.dataclass(frozen=True)
class Options:
    """Every field but ``game`` is a key of ``env_kwargs``. Make one with ``checked``."""

    game: str
    distribution_mode: str = "easy"
    center_agent: bool = True
    use_backgrounds: bool = True
    use_monochrome_assets: bool = False
    use_generated_assets: bool = False
    restrict_themes: bool = False
    paint_vel_info: bool = False
    use_sequential_levels: bool = False
    start_level: int = 0
    num_levels: int = 0
    debug_mode: int = 0

    @property
    def time_limit(self) -> int:
        if (self.game, self.distribution_mode) == ("jumper", "memory"):
            return 2000
        return _TIME_LIMITS.get(self.game, 1000)

    @property
    def levels(self) -> range:
        """The levels that the engine draws from."""
        if self.distribution_mode == "exploration":
            level = _EXPLORATION_LEVELS[self.game]
            return range(level, level + 1)
        return range(self.start_level, self.start_level + self.num_levels) or LEVELS

    def for_engine(self) -> dict[str, Any]:
        options = dataclasses.asdict(self)
        options["env_name"] = options.pop("game")
        options["distribution_mode"] = _MODES[self.distribution_mode][0]
        return options | {"start_level": self.levels.start, "num_levels": len(self.levels)}


def checked(game: str, kwargs: Mapping[str, Any], levels: Sequence[int] | None = None) -> Options:
    """Raises ``UsageError`` for options that would crash the engine, or that clash over levels."""
    name = f"procgen/{game}"
    if game not in GAMES:
        known = _nearest(name, [f"procgen/{known}" for known in GAMES])
        raise UsageError(f"there is no env named {name!r}; {known}")
    defaults = {field.name: field.default for field in dataclasses.fields(Options)[1:]}
    values = {}
    for key, value in kwargs.items():
        if key not in defaults:
            advice = _INSTEAD.get(key) or _nearest(str(key), defaults)
            raise UsageError(f"{name} has no option {key!r}; {advice}")
        values[key] = _checked_value(f"{key} of {name}", value, type(defaults[key]))
    options = Options(game, **values)
    modes = [mode for mode, (_, games) in _MODES.items() if game in games]
    if options.distribution_mode not in modes:
        raise UsageError(
            f"distribution_mode of {name} must be one of {modes}, got {options.distribution_mode!r}"
        )
    _check_levels(name, options, levels)
    return options


def checked_level(level: Any) -> int:
    return int(_checked_value("a Procgen level", level, int))


def _check_levels(name: str, options: Options, levels: Sequence[int] | None) -> None:
    if options.start_level and not options.num_levels:
        raise UsageError(
            f"{name} would ignore start_level, since num_levels=0 means all levels: give both"
        )
    choices = {
        "levels": levels is not None,
        "num_levels": options.num_levels > 0,
        "distribution_mode='exploration'": options.distribution_mode == "exploration",
    }
    chosen = [choice for choice, made in choices.items() if made]
    if len(chosen) > 1:
        raise UsageError(f"{' and '.join(chosen)} each choose the levels of {name}: give only one")
    checked_level(options.levels[-1])
    if levels is not None:
        if options.use_sequential_levels:
            raise UsageError(
                f"use_sequential_levels would take {name} to levels outside levels=: choose the "
                "first level with start_level and num_levels instead"
            )
        for level in (levels[0], levels[-1]) if isinstance(levels, range) else levels:
            checked_level(level)


def _checked_value(what: str, value: Any, kind: type) -> Any:
    plain = value.item() if isinstance(value, np.generic) else value
    if type(plain) is not kind or (kind is int and plain not in LEVELS):
        expected = f"an int from 0 to {LEVELS[-1]}" if kind is int else f"a {kind.__name__}"
        raise UsageError(f"{what} must be {expected}, got {value!r:.80}")
    return plain


def _nearest(given: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(given.lower(), known, n=1, cutoff=0.8)
    return f"the nearest is {nearest[0]}" if nearest else f"there are {', '.join(known)}"
