"""An env's picture, whether or not a ``render_mode`` was asked for when it was built."""

from __future__ import annotations

import contextlib
import numbers
import random
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium.error import DependencyNotInstalled
from gymnasium.wrappers import HumanRendering, RenderCollection

from envloom._data.layout import Array
from envloom._envs.engine import Engine
from envloom._envs.layers import layers
from envloom._envs.recipe import GymEnv
from envloom._render.display import own_canvas, quiet_pygame
from envloom._render.held import attributes, held_by
from envloom._render.mujoco_drawing import require_opengl, with_opengl
from envloom._util.errors import UsageError

_ADVICE = 'if it must know when it is built, pass env_kwargs={"render_mode": "rgb_array"}'
_ROUNDING = 0.001  # by which a blend of floats may pass 0 or 1


def picture(env: GymEnv) -> Array:
    """Draws the env without changing its future. Raises ``UsageError`` if it has no picture.

    The result is uint8 ``[H, W, 3]``, and may be the env's own buffer.
    """
    stack = _drawing_layers(env)
    core = stack[-1]
    if isinstance(core, Engine):
        return _as_rgb(stack[0].render(), core)
    _require_mode(stack)
    held = held_by(core)
    context = with_opengl(held)
    with quiet_pygame(), own_canvas(core), _generators_restored(core), _in_rgb_mode(held), context:
        try:
            frame = stack[0].render()
        except DependencyNotInstalled as error:
            raise UsageError(f"{_name(core)} cannot draw: {error}") from None
        except NotImplementedError:
            raise UsageError(
                f"{_name(core)} has no picture: it does not implement render"
            ) from None
    return _as_rgb(frame, core)


def require_picture(env: GymEnv) -> None:
    """Raises the ``UsageError`` of ``picture``, as far as it can be known before a reset."""
    stack = _drawing_layers(env)
    _require_mode(stack)
    require_opengl(held_by(stack[-1]))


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


def _drawing_layers(env: GymEnv) -> list[Any]:
    """The env's layers, from below any wrapper whose ``render`` gives a list or nothing."""
    stack = layers(env)
    found = [i for i, x in enumerate(stack) if isinstance(x, HumanRendering | RenderCollection)]
    return stack[found[-1] + 1 :] if found else stack


def _require_mode(stack: list[Any]) -> None:
    declared: set[str] = set()
    for layer in stack:
        metadata = getattr(layer, "metadata", None) or {}
        declared.update(metadata.get("render_modes") or metadata.get("render.modes") or ())
    core = stack[-1]
    if "rgb_array" in declared or getattr(core, "render_mode", None) == "rgb_array":
        return
    if declared:
        raise UsageError(
            f"{_name(core)} has no picture: its render_modes, {sorted(declared)}, lack 'rgb_array'"
        )
    # Many envs can draw but declare no mode, so ask whether any layer has a render of its own.
    methods = [getattr(type(layer), "render", None) for layer in stack]
    modules = {getattr(method, "__module__", None) or "" for method in methods if method}
    if all(module.partition(".")[0] in ("gymnasium", "gym", "envloom") for module in modules):
        raise UsageError(f"{_name(core)} has no picture: it does not implement render")


@contextlib.contextmanager
def _in_rgb_mode(held: list[Any]) -> Iterator[None]:
    """Sets the mode only for this block, since some envs draw at every step if they have one.

    An env may have passed its mode on to an inner env or a simulator, so those get the new one too.
    """
    core, mode = held[0], getattr(held[0], "render_mode", None)
    if mode == "rgb_array":
        yield
        return
    try:
        core.render_mode = "rgb_array"
    except AttributeError:
        raise UsageError(f"{_name(core)}'s render_mode cannot be changed: {_ADVICE}") from None
    inner = [
        x
        for x in held[1:]
        if hasattr(type(x), "render") and attributes(x).get("render_mode", "") == mode
    ]
    for drawer in inner:
        attributes(drawer)["render_mode"] = "rgb_array"
    # After a picture, highway-env calls its render within the next step, which fails with no mode.
    auto_render = attributes(core).get("enable_auto_render")
    try:
        yield
    except (AttributeError, TypeError) as error:  # as when the constructor made no canvas
        error.add_note(f"{_name(core)} was built with render_mode={mode!r}; {_ADVICE}")
        raise
    finally:
        core.render_mode = mode
        for drawer in inner:
            attributes(drawer)["render_mode"] = mode
        if auto_render is False:
            core.enable_auto_render = False


@contextlib.contextmanager
def _generators_restored(core: Any) -> Iterator[None]:
    """Puts back any random numbers that are drawn within this block.

    Gym's Blackjack, for one, picks the suit that it shows with the generator that deals the cards.
    """
    # Reading the property np_random would make a generator where there is none. Gymnasium documents
    # the attribute behind it.
    own = getattr(core, "_np_random" if hasattr(type(core), "np_random") else "np_random", None)
    with contextlib.ExitStack() as undo:
        if isinstance(own, np.random.Generator):
            undo.callback(setattr, own.bit_generator, "state", own.bit_generator.state)
        elif isinstance(own, np.random.RandomState):
            undo.callback(own.set_state, own.get_state(legacy=False))
        # Another thread of the user's may be drawing from the global generators, and would get the
        # same numbers twice if they were put back.
        if sum(not thread.name.startswith("envloom") for thread in threading.enumerate()) == 1:
            undo.callback(np.random.set_state, np.random.get_state(legacy=False))
            undo.callback(random.setstate, random.getstate())
        yield


def _as_rgb(frame: Any, core: Any) -> Array:
    """The frame as uint8 ``[H, W, 3]``. It may be grey or RGBA, and of any integers or floats."""
    if frame is None:
        raise UsageError(f"{_name(core)} has no picture: its render returned None; {_ADVICE}")
    given = array = np.asarray(frame)
    if array.dtype.kind == "f" and array.size and np.isfinite(array).all():
        array = _as_integers(array)
    if array.ndim == 2:
        array = array[..., None]
    if array.ndim == 3 and array.shape[2] in (1, 3, 4) and array.size and array.dtype.kind in "iu":
        array = array.repeat(3, 2) if array.shape[2] == 1 else array[..., :3]
        if array.dtype == np.uint8 or 0 <= array.min() <= array.max() <= 255:
            return array.astype(np.uint8, copy=False)
    raise UsageError(
        f"{_name(core)} drew {given.dtype} {list(given.shape)}, not [H, W, 3] of whole numbers "
        "from 0 to 255, or of floats from 0 to 1"
    )


def _as_integers(frame: Array) -> Array:
    """Floats from 0 to 1 are scaled, and whole ones are cast. Any others are returned as given."""
    low, high = frame.min(), frame.max()
    if -_ROUNDING <= low <= high <= 1 + _ROUNDING:
        return np.asarray(np.rint(frame * 255), np.uint8)
    return frame.astype(np.uint8) if 0 <= low <= high <= 255 and not (frame % 1).any() else frame


def _name(core: Any) -> str:
    return type(core).__name__
