"""An OpenGL context for the pictures of Gymnasium's MuJoCo envs, with or without a display.

Left alone, Gymnasium picks GLFW, which fails with no display, and draws into whichever context is
current, which in a batch is another env's. A context is current for one thread, so these live on a
thread of their own: there they disturb no window, and no env that observes pixels.
"""

from __future__ import annotations

import contextlib
import functools
import os
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from envloom._render.display import defaults, has_display
from envloom._util.errors import UsageError

_THREAD = "envloom-opengl"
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
_recorders: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # of viewers not kept


@contextlib.contextmanager
def own_context(renderer: Any) -> Iterator[None]:
    """Lets a ``MujocoRenderer`` draw."""
    if (viewer := renderer._viewers.get("rgb_array")) is not None:  # noqa: SLF001
        with contextlib.nullcontext() if viewer in _kept else _borrowed(viewer.opengl_context):
            yield
        return
    shown = renderer.viewer
    viewer = _on_own_thread(_new_viewer, renderer, backend())
    if len(_kept) < _MOST_KEPT:
        _kept.add(viewer)
        yield
        return
    try:
        yield
    finally:
        _recorders[renderer], renderer.viewer = viewer.cam, shown
        renderer._viewers.pop("rgb_array").close()  # noqa: SLF001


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


def _new_viewer(renderer: Any, name: str) -> Any:
    with defaults(MUJOCO_GL=name):
        viewer = renderer._get_viewer("rgb_array")  # noqa: SLF001
    if name == "glfw":
        # Gymnasium calls it as any env closes, which would leave every other context dangling.
        vars(sys.modules["glfw"])["terminate"] = lambda: None
    viewer.cam = _recorders.pop(renderer, viewer.cam)
    context, render = viewer.opengl_context, viewer.render

    def draw(*args: Any, **kwargs: Any) -> Any:
        context.make_current()
        return render(*args, **kwargs)

    def free() -> None:
        # Left to the collector, these textures would be deleted from another env's context.
        context.make_current()
        viewer.con.free()
        context.free()

    def close() -> None:
        _kept.discard(viewer)
        viewer.close = lambda: None
        try:
            _on_own_thread(free)
        except RuntimeError:  # Python is exiting, and has ended the thread
            context.free()

    viewer.render, viewer.close = functools.partial(_on_own_thread, draw), close
    viewer.make_context_current = lambda: None
    return viewer


def _on_own_thread(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    # macOS lets only the main thread make a context. The collector may call from any thread.
    if sys.platform != "linux" or threading.current_thread().name.startswith(_THREAD):
        return function(*args, **kwargs)
    return _thread(os.getpid()).submit(function, *args, **kwargs).result()


@functools.cache
def _thread(pid: int) -> ThreadPoolExecutor:
    """One for each process, as a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(1, _THREAD)


@contextlib.contextmanager
def _borrowed(context: Any) -> Iterator[None]:
    """The context of a viewer that the env made itself, on the env's thread."""
    if hasattr(context, "as_current"):
        with context.as_current():
            yield
    else:  # an older MuJoCo
        context.make_current()
        yield
