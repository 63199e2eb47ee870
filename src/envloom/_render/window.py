"""``render_mode="human"``: a window for the engines, and a word where no window can open."""

from __future__ import annotations

import dataclasses
import functools
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from gymnasium.wrappers import HumanRendering

from envloom._envs.catalogue import is_engine, resolve
from envloom._envs.recipe import Recipe
from envloom._render.display import has_display
from envloom._util.errors import UsageError
from envloom._util.machine import installed


def recipe_for(
    env: Any, kwargs: dict[str, Any], autoreset: bool = True, levels: Sequence[int] | None = None
) -> Recipe:
    """As ``catalogue.resolve``, but the env also honours its ``render_mode``."""
    in_mode = _engine_in_mode if is_engine(env) else _env_in_mode
    return in_mode(resolve(env, kwargs, autoreset, levels), kwargs.get("render_mode"))


def _engine_in_mode(recipe: Recipe, mode: Any) -> Recipe:
    """An engine's recipe, given the ``render_mode`` that was taken out of its arguments."""
    if mode is None or mode == "rgb_array":
        return recipe
    if mode != "human":
        raise UsageError(
            f'{recipe.name} takes render_mode "human" or "rgb_array", got {mode!r:.80}'
        )
    if not installed("pygame"):
        raise UsageError(f"a window for {recipe.name} needs pygame: `pip install pygame-ce`")
    return _env_in_mode(
        dataclasses.replace(recipe, factory=functools.partial(_windowed, recipe.factory)), mode
    )


def _env_in_mode(recipe: Recipe, mode: Any) -> Recipe:
    """Any other recipe. It checks for a display where the env is built, which may be elsewhere."""
    if not (isinstance(mode, str) and mode == "human"):
        return recipe
    return dataclasses.replace(recipe, factory=functools.partial(_displayed, recipe.factory))


def _windowed(factory: Callable[..., Any], /, **kwargs: Any) -> Any:
    return HumanRendering(factory(**kwargs))


def _displayed(factory: Callable[..., Any], /, **kwargs: Any) -> Any:
    env = factory(**kwargs)
    if has_display():
        return env
    problem = 'render_mode="human" has no display to open a window on: use show() or record='
    if hasattr(getattr(env, "unwrapped", env), "mujoco_renderer"):  # GLFW would end the process
        env.close()
        raise UsageError(problem)
    if not os.environ.get("SDL_VIDEODRIVER"):  # only a warning, as some envs print instead
        warnings.warn(problem, RuntimeWarning, stacklevel=2)
    return env
