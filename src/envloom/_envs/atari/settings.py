"""Atari's presets, and the checks of its ``env_kwargs``."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

import numpy as np

from envloom._util.errors import UsageError


@dataclasses.dataclass(frozen=True)
class Settings:
    """Each field is a key of ``env_kwargs``, which ``docs/atari.md`` explains."""

    preset: str = "deepmind"
    frame_skip: int = 4
    frame_stack: int = 4
    size: int = 84
    grayscale: bool = True
    noop_max: int = 30
    fire_reset: bool = True
    episodic_life: bool = True
    clip_reward: bool = True
    sticky: float = 0.0
    full_action_space: bool = False
    max_frames: int | None = 108_000


PRESETS = {
    "deepmind": Settings(),
    "machado": Settings(
        preset="machado",
        noop_max=0,
        fire_reset=False,
        episodic_life=False,
        clip_reward=False,
        sticky=0.25,
        full_action_space=True,
    ),
}

_INT32 = 2**31 - 1  # the emulator counts frames in a C int
_RANGES = {
    "frame_skip": (1, _INT32),
    "frame_stack": (1, 1024),
    "size": (1, 256),  # for a larger result, OpenCV would start threads
    "noop_max": (0, _INT32),
    "max_frames": (1, _INT32),
}
_NAMES = [field.name for field in dataclasses.fields(Settings)]
# The names of these settings in ale-py, Gymnasium's wrapper and EnvPool, for hints in errors.
_OTHER_NAMES = {
    "repeat_action_probability": "sticky",
    "terminal_on_life_loss": "episodic_life",
    "max_num_frames_per_episode": "max_frames",
    "screen_size": "size",
    "stack_num": "frame_stack",
    "reward_clipping": "clip_reward",
    "reward_clip": "clip_reward",
}


def checked_settings(kwargs: Mapping[str, Any], autoreset: bool) -> Settings:
    """The preset with its overrides, as plain Python values. Raises ``UsageError``."""
    given = {name: _checked(name, value) for name, value in kwargs.items()}
    if not autoreset:
        given.setdefault("episodic_life", False)  # or only the first life would ever be played
    settings = dataclasses.replace(PRESETS[given.get("preset", "deepmind")], **given)
    if settings.max_frames is not None and settings.max_frames <= settings.noop_max:
        raise UsageError(
            f"Atari's max_frames counts the no-ops of a reset, so it must be more than noop_max "
            f"({settings.noop_max}), got {settings.max_frames}"
        )
    return settings


def _checked(name: str, value: Any) -> Any:
    if name not in _NAMES:
        nearest = _OTHER_NAMES.get(name) or "".join(get_close_matches(str(name), _NAMES, 1))
        guess = f" (did you mean {nearest!r}?)" if nearest else ""
        raise UsageError(f"Atari has no setting {name!r}{guess}; it has {', '.join(_NAMES)}")
    is_bool = isinstance(value, bool | np.bool_)
    if name == "preset":
        if isinstance(value, str) and value in PRESETS:
            return str(value)
        expected = " or ".join(map(repr, PRESETS))
    elif name == "sticky":
        # At 1 no action would ever reach the game.
        if isinstance(value, numbers.Real) and not is_bool and 0 <= float(value) < 1:
            return float(value)
        expected = "a probability, at least 0 and below 1 (0.25 is usual)"
    elif name in _RANGES:
        low, high = _RANGES[name]
        if isinstance(value, numbers.Integral) and not is_bool and low <= int(value) <= high:
            return int(value)
        expected = f"an int from {low} to {high}"
        if name == "max_frames":
            if value is None:
                return None
            expected += ", or None for no limit"
    elif is_bool:
        return bool(value)
    else:
        expected = "True or False"
    raise UsageError(f"Atari's {name} must be {expected}, got {value!r:.80}")
