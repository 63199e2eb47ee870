"""An OpenGL context for the pictures of Gymnasium's MuJoCo envs, with or without a display.

Left alone, Gymnasium picks GLFW, which fails with no display, and draws into whichever context is
current, which in a batch is another env's.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import importlib
import os
import subprocess
import sys
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

from envloom._errors import UsageError
from envloom._sources.display import defaults, has_display

_PROBE = """
import importlib, os, mujoco
context = importlib.import_module("mujoco." + os.environ["MUJOCO_GL"]).GLContext(16, 16)
context.make_current()
mujoco.MjrContext(mujoco.MjModel.from_xml_string("<mujoco/>"), 100)
os._exit(0)
"""
_PROBE_SECONDS = 60
_MOST_KEPT = 8  # viewers in a process: without a GPU each holds 100 MB, and takes 0.5 s to make

_kept: weakref.WeakSet[Any] = weakref.WeakSet()
_cameras: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # of viewers not kept


@contextlib.contextmanager
def own_context(renderer: Any) -> Iterator[None]:
    """Lets a ``MujocoRenderer`` draw, and leaves current the context that was."""
    with _window_set_aside():
        known = renderer._viewers.get("rgb_array")
        viewer = known or _new_viewer(renderer)
        try:
            with _current(viewer.opengl_context):
                yield
        finally:
            if not known and len(_kept) < _MOST_KEPT:
                _kept.add(viewer.opengl_context)
            elif not known:
                _cameras[renderer] = viewer.cam
                renderer._viewers.pop("rgb_array").close()
            renderer.viewer = renderer._viewers.get("human") or renderer._viewers.get("rgb_array")


def backend() -> str:
    """The value of ``MUJOCO_GL`` with which MuJoCo can draw here. Raises ``UsageError`` if none."""
    for variable in ("MUJOCO_GL", "PYOPENGL_PLATFORM"):
        name = os.environ.get(variable)
        if name and (variable == "MUJOCO_GL" or name in ("egl", "osmesa")):
            if (problem := _problem(name)) is None:
                return name
            raise UsageError(
                f"MuJoCo cannot draw with {variable}={name} ({problem}): unset it, or set it to "
                "egl or osmesa and install that library"
            )
    # EGL uses a GPU if there is one. OSMesa is last, as no window can be drawn in after it.
    names = ["egl", "glfw", "osmesa"] if has_display() else ["egl", "osmesa"]
    names = names if sys.platform == "linux" else ["glfw"]
    for name in names:
        if _problem(name) is None:
            return name
    tried = "; ".join(f"{name}: {_problem(name)}" for name in names)
    raise UsageError(
        "MuJoCo needs EGL or OSMesa to draw with no display, and neither works here. On Debian or "
        f"Ubuntu, `apt-get install libosmesa6` ({tried})"
    )


def _new_viewer(renderer: Any) -> Any:
    name = backend()
    # A new viewer makes its context current for good; leaving the spare one undoes that.
    # GLFW gets none, as it would dangle once an env has closed its window.
    undone = contextlib.nullcontext() if name == "glfw" else _current(_spare_context(name))
    with defaults(MUJOCO_GL=name), undone:
        viewer = renderer._get_viewer("rgb_array")
    # For a wrapper that draws by itself later on.
    viewer.render = _current(viewer.opengl_context)(viewer.render)
    viewer.close = functools.partial(_close, viewer.con, viewer.opengl_context)
    viewer.cam = _cameras.pop(renderer, viewer.cam)
    return viewer


@functools.cache
def _problem(name: str) -> str | None:
    """Tried in another process: a failure may crash, and PyOpenGL allows one try in each."""
    environment = os.environ | {"MUJOCO_GL": name, "PYTHONPATH": os.pathsep.join(sys.path)}
    try:
        probe = subprocess.run(
            [sys.executable, "-c", _PROBE],
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_PROBE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return f"no answer in {_PROBE_SECONDS} s"
    if probe.returncode == 0:
        return None
    lines = probe.stderr.splitlines()
    errors = [line for line in lines if "Error: " in line and not line.startswith(" ")]
    return (errors or [f"exit code {probe.returncode}"])[0][:160]


@functools.cache
def _spare_context(name: str) -> Any:
    try:
        context = importlib.import_module(f"mujoco.{name}").GLContext(1, 1)
    except Exception as error:
        raise UsageError(
            f"MuJoCo cannot use {name} in this process, which has set up OpenGL otherwise "
            f'({error}): use backend="process", or set MUJOCO_GL={name} before Python starts'
        ) from error
    atexit.register(context.free)  # its finaliser would come after PyOpenGL is gone
    return context


@contextlib.contextmanager
def _current(context: Any) -> Iterator[None]:
    if hasattr(context, "as_current"):
        with context.as_current():
            yield
    else:  # an older MuJoCo
        context.make_current()
        yield


@contextlib.contextmanager
def _window_set_aside() -> Iterator[None]:
    """EGL cannot take a thread on which a window's context is current."""
    glfw, window = sys.modules.get("glfw"), None
    if glfw is not None and has_display():
        with warnings.catch_warnings(action="ignore"):  # that GLFW has not been started
            window = glfw.get_current_context()
    if glfw is None or not window:
        yield
        return
    glfw.make_context_current(None)
    try:
        yield
    finally:
        glfw.make_context_current(window)


def _close(resources: Any, context: Any) -> None:
    """Gymnasium's own leaves the textures to the collector, which frees another context's."""
    _kept.discard(context)
    with _window_set_aside():
        with _current(context):
            resources.free()
        context.free()
