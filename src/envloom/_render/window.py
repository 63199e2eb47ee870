"""``render_mode="human"``: gives built-in envs a window, and reports it if there is no display."""

from __future__ import annotations

import dataclasses
import functools
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from gymnasium.wrappers import HumanRendering

from envloom._envs.catalogue import family_of, resolve
from envloom._envs.recipe import Recipe
from envloom._render.display import has_display
from envloom._render.held import held_by
from envloom._render.mujoco_drawing import uses_mujoco
from envloom._util.errors import UsageError
from envloom._util.machine import installed


def recipe_for(
    env: Any, kwargs: dict[str, Any], autoreset: bool = True, levels: Sequence[int] | None = None
) -> Recipe:
    """As ``catalogue.resolve``, but the env also honours its ``render_mode``."""
    recipe, mode = resolve(env, kwargs, autoreset, levels), kwargs.get("render_mode")
    factory, is_human = recipe.factory, isinstance(mode, str) and mode == "human"
    if family_of(env) is not None and mode is not None and mode != "rgb_array":
        if not is_human:
            raise UsageError(
                f'{recipe.name} takes render_mode "human" or "rgb_array", got {mode!r:.80}'
            )
        if not installed("pygame"):
            raise UsageError(f"a window for {recipe.name} needs pygame: `pip install pygame-ce`")
        factory = functools.partial(_with_window, factory)
    if is_human:
        factory = functools.partial(_with_display_check, factory)
    return dataclasses.replace(recipe, factory=factory)


def _with_window(factory: Callable[..., Any], /, **kwargs: Any) -> Any:
    return HumanRendering(factory(**kwargs))


def _with_display_check(factory: Callable[..., Any], /, **kwargs: Any) -> Any:
    """Looks for a display where the env is built, which may be on another machine."""
    env = factory(**kwargs)
    if has_display():
        return env
    problem = 'render_mode="human" has no display to open a window on: use show() or record='
    if uses_mujoco(held_by(getattr(env, "unwrapped", env))):  # GLFW would end the process
        env.close()
        raise UsageError(problem)
    if not os.environ.get("SDL_VIDEODRIVER"):  # only a warning, as some envs print instead
        warnings.warn(problem, RuntimeWarning, stacklevel=2)
    return env
