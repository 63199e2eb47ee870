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
from envloom._render import mujoco_viewer, opengl
from envloom._render.display import own_canvas, quiet_pygame
from envloom._util.errors import UsageError

_ADVICE = 'if it must know when it is built, pass env_kwargs={"render_mode": "rgb_array"}'


def picture(env: GymEnv) -> Array:
    """Draws the env without changing its future. Raises ``UsageError`` if it has no picture.

    The result is uint8 ``[H, W, 3]``, and may be the env's own buffer.
    """
    stack = _drawing_layers(env)
    core = stack[-1]
    if isinstance(core, Engine):
        return _as_rgb(stack[0].render(), core)
    _require_mode(stack)
    renderer = mujoco_viewer.renderer_of(core)
    context = contextlib.nullcontext() if renderer is None else mujoco_viewer.own_context(renderer)
    with quiet_pygame(), own_canvas(core), _generators_restored(core), _in_rgb_mode(core), context:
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
    if mujoco_viewer.renderer_of(stack[-1]) is not None:
        opengl.backend()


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
def _in_rgb_mode(core: Any) -> Iterator[None]:
    """Sets the mode only for this block, since some envs draw at every step if they have one."""
    mode = getattr(core, "render_mode", None)
    if mode == "rgb_array":
        yield
        return
    try:
        core.render_mode = "rgb_array"
    except AttributeError:
        raise UsageError(f"{_name(core)}'s render_mode cannot be changed: {_ADVICE}") from None
    try:
        yield
    except (AttributeError, TypeError) as error:  # as when the constructor made no canvas
        error.add_note(f"{_name(core)} was built with render_mode={mode!r}; {_ADVICE}")
        raise
    finally:
        core.render_mode = mode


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
    """The frame as uint8 ``[H, W, 3]``. It may also come as grey, RGBA or wider integers."""
    if frame is None:
        raise UsageError(f"{_name(core)} has no picture: its render returned None; {_ADVICE}")
    given = array = np.asarray(frame)
    if array.ndim == 2:
        array = array[..., None]
    if array.ndim == 3 and array.shape[2] in (1, 3, 4) and array.size and array.dtype.kind in "iu":
        array = array.repeat(3, 2) if array.shape[2] == 1 else array[..., :3]
        if array.dtype == np.uint8 or 0 <= array.min() <= array.max() <= 255:
            return array.astype(np.uint8, copy=False)
    raise UsageError(
        f"{_name(core)} drew {given.dtype} {list(given.shape)}, not [H, W, 3] of ints from 0 to 255"
    )


def _name(core: Any) -> str:
    return type(core).__name__
