"""An env's picture, whether or not a ``render_mode`` was asked for when it was built."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

from envloom._errors import UsageError
from envloom._layout import Array
from envloom._sources.engine import Engine
from envloom._sources.layers import layers
from envloom._sources.old_gym import OldGym
from envloom._sources.recipe import GymEnv


def picture(env: GymEnv) -> Array:
    """uint8 ``[H, W, 3]``."""
    core: Any = env.unwrapped
    if isinstance(core, OldGym):
        core = layers(core)[-1]
    name, mode = type(core).__name__, getattr(core, "render_mode", None)
    metadata = getattr(core, "metadata", {})
    if isinstance(core, Engine) or mode == "rgb_array":
        frame = env.render()
    elif mode is not None:
        raise UsageError(f"{name} was built with render_mode={mode!r}, not for pictures")
    elif "rgb_array" in (metadata.get("render_modes") or metadata.get("render.modes") or ()):
        # Only for now: some envs draw at every step while they have a mode.
        core.render_mode = "rgb_array"
        try:
            frame = env.render()
        finally:
            core.render_mode = None
    else:
        raise UsageError(f"{name} has no picture: its render_modes lack 'rgb_array'")
    array = np.asarray(frame)
    if array.dtype != np.uint8 or array.ndim != 3 or array.shape[2] != 3:
        raise UsageError(f"{name} drew {array.dtype} {list(array.shape)}, not uint8 [H, W, 3]")
    return array


def frame_rate(env: GymEnv) -> float:
    """Steps a second at which the env looks natural."""
    return rate_in(*(getattr(layer, "metadata", None) for layer in layers(env)))


def rate_in(*metadata: Any) -> float:
    """The first frame rate that these ``metadata`` dicts declare, or 30."""
    for declared in filter(None, metadata):
        rate = declared.get("render_fps") or declared.get("video.frames_per_second")
        if isinstance(rate, numbers.Real) and 0.01 <= float(rate) <= 10_000:
            return float(rate)
    return 30.0
