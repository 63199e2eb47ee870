"""Gives OpenGL to any env that draws with MuJoCo, in whichever way it does so.

| the env draws with | envloom |
|---|---|
| Gymnasium's ``mujoco_renderer``, or an inner env's | makes its viewer: see ``mujoco_viewer`` |
| an ``OffScreenViewer`` that it makes | sets ``MUJOCO_GL``, and makes its context current |
| ``mujoco.Renderer`` or dm_control | has that library choose again: see ``opengl.chosen`` |
"""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Iterator
from typing import Any

from envloom._render import mujoco_viewer, opengl
from envloom._render.held import attributes, held_by, package_of


def uses_mujoco(held: list[Any]) -> bool:
    """Whether any of the objects from ``held_by`` belongs to MuJoCo or dm_control."""
    return not _packages(held).isdisjoint(("mujoco", "dm_control"))


def require_opengl(held: list[Any]) -> None:
    """Raises the ``UsageError`` that ``with_opengl`` would."""
    if _renderer(held) is not None:
        opengl.backend()
    elif uses_mujoco(held):
        opengl.instead_of_glfw()


def with_opengl(held: list[Any]) -> contextlib.AbstractContextManager[None]:
    """Within this block, the env can draw with MuJoCo, if it uses that at all."""
    if (renderer := _renderer(held)) is not None:
        return mujoco_viewer.own_context(renderer)
    return _in_its_own_way(held) if uses_mujoco(held) else contextlib.nullcontext()


def _packages(held: list[Any]) -> set[str]:
    return {package_of(base) for x in held for base in type(x).__mro__}


def _renderer(held: list[Any]) -> Any:
    owners = [held[0], *(x for x in held[1:] if "mujoco_renderer" in attributes(x))]
    return next((x for x in map(mujoco_viewer.renderer_of, owners) if x is not None), None)


@contextlib.contextmanager
def _in_its_own_way(held: list[Any]) -> Iterator[None]:
    viewer = _viewer(held)
    current = contextlib.nullcontext() if viewer is None else mujoco_viewer.made_current(viewer)
    with opengl.chosen(), current:
        if "dm_control" in _packages(held):
            # dm_control remembers which of its contexts is current, but another env may have drawn
            # since. After this one, it makes the env's own current again.
            with _spare_context().make_current():
                pass
        yield
    if viewer is None and (new := _viewer(held_by(held[0]))) is not None:
        new.free = functools.partial(_free, new.opengl_context, new.con)


@functools.cache
def _spare_context() -> Any:
    return importlib.import_module("dm_control._render").Renderer(max_width=1, max_height=1)


def _viewer(held: list[Any]) -> Any:
    """The ``OffScreenViewer`` among these. Left alone, it draws into the last env's context."""
    return next((x for x in held if {"opengl_context", "con"} <= attributes(x).keys()), None)


def _free(context: Any, textures: Any) -> None:
    """A viewer's destructor calls this. Its own would delete textures in another env's context."""
    with contextlib.suppress(Exception):  # Python is exiting, and has ended OpenGL
        context.make_current()
        textures.free()
        context.free()
