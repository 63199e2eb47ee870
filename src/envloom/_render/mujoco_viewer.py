"""Lets each of Gymnasium's MuJoCo envs draw in an OpenGL context of its own.

Left alone, Gymnasium draws into whichever context is current, which in a batch is another env's. So
envloom makes the env's off-screen viewer itself, and replaces that one object's ``render`` and
``close``. A context is current for one thread, so these run on a thread of their own. There they
disturb no window, and no env that observes pixels.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from envloom._render import opengl
from envloom._render.display import default_variables

_THREAD = "envloom-opengl"
# Without a GPU, a viewer holds 100 MB and takes 0.5 s to make. So a process keeps this many, and
# makes any other anew for each picture, with the camera that the env's last viewer had.
_MOST_KEPT = 8

_kept: weakref.WeakSet[Any] = weakref.WeakSet()
_cameras: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # by renderer


def renderer_of(env: Any) -> Any:
    """The env's ``MujocoRenderer``, if it has the two private members that this module uses.

    Otherwise the result is ``None``, and the env draws without help.
    """
    renderer = getattr(env, "mujoco_renderer", None)
    return renderer if hasattr(renderer, "_viewers") and hasattr(renderer, "_get_viewer") else None


@contextlib.contextmanager
def own_context(renderer: Any) -> Iterator[None]:
    """Within this block, a renderer from ``renderer_of`` can draw in ``"rgb_array"`` mode."""
    viewers = renderer._viewers  # noqa: SLF001 (checked in renderer_of)
    if (viewer := viewers.get("rgb_array")) is not None:
        with contextlib.nullcontext() if viewer in _kept else made_current(viewer):
            yield
        return
    previous = renderer.viewer
    viewer = _on_own_thread(_new_viewer, renderer, opengl.backend())
    if len(_kept) < _MOST_KEPT:
        _kept.add(viewer)
        yield
        return
    try:
        yield
    finally:
        _cameras[renderer], renderer.viewer = viewer.cam, previous
        viewers.pop("rgb_array").close()


def _new_viewer(renderer: Any, backend: str) -> Any:
    with default_variables(MUJOCO_GL=backend):
        viewer = renderer._get_viewer("rgb_array")  # noqa: SLF001 (checked in renderer_of)
    viewer.cam = _cameras.pop(renderer, viewer.cam)
    drawing = _GlfwDrawing(viewer) if backend == "glfw" else _Drawing(viewer)
    viewer.render = functools.partial(_on_own_thread, drawing.render)
    viewer.close = drawing.close  # Gymnasium's would also end GLFW for the whole process
    viewer.make_context_current = _do_nothing  # Gymnasium calls it on the env's thread
    return viewer


class _Drawing:
    """What one of Gymnasium's ``OffScreenViewer`` objects does, each time in its own context."""

    def __init__(self, viewer: Any) -> None:
        self._viewer, self._render = viewer, viewer.render

    def render(self, *args: Any, **kwargs: Any) -> Any:
        self._viewer.opengl_context.make_current()
        return self._render(*args, **kwargs)

    def close(self) -> None:
        _kept.discard(self._viewer)
        self._viewer.close = _do_nothing
        try:
            _on_own_thread(self._free)
        except RuntimeError:  # Python is exiting, and has ended the thread
            self._viewer.opengl_context.free()

    def _free(self) -> None:
        # Left to the garbage collector, these textures would be deleted from another env's context.
        self._viewer.opengl_context.make_current()
        self._viewer.con.free()
        self._viewer.opengl_context.free()


class _GlfwDrawing(_Drawing):
    """Survives ``glfw.terminate()``, which destroys every GLFW context of the process.

    Gymnasium calls that whenever it closes a viewer of its own, and the host program may call it
    too. Any later use of a destroyed context may crash, so the next picture gets a new one.
    """

    def __init__(self, viewer: Any) -> None:
        super().__init__(viewer)
        self._watch_context()

    def render(self, *args: Any, **kwargs: Any) -> Any:
        if not self._watcher.alive:
            self._renew_context()
        try:
            return super().render(*args, **kwargs)
        finally:
            self._release_context()

    def _free(self) -> None:
        if self._watcher.alive:
            super()._free()
        else:  # with no context current, this deletes no other env's textures
            self._viewer.con.free()

    def _watch_context(self) -> None:
        """Takes charge of the viewer's new context, which is current."""
        import glfw

        # GLFW cannot say whether a window still exists. But its Python package holds a window's
        # callbacks for just that long, so this one, which is never called, dies with the context.
        def callback(window: Any) -> None: ...

        glfw.set_window_close_callback(glfw.get_current_context(), callback)
        context = self._viewer.opengl_context  # its destructor must then not free it again
        self._watcher = weakref.finalize(callback, setattr, context, "free", _do_nothing)
        self._watcher.atexit = False
        glfw.window_hint(glfw.VISIBLE, True)  # MuJoCo leaves every later window hidden
        self._release_context()

    def _renew_context(self) -> None:
        """Makes the context and its textures again, as Gymnasium's constructor does."""
        mujoco, viewer = sys.modules["mujoco"], self._viewer
        self._free()
        size = viewer.viewport.width, viewer.viewport.height
        viewer.opengl_context = type(viewer.opengl_context)(*size)
        viewer.opengl_context.make_current()
        viewer.con = mujoco.MjrContext(viewer.model, mujoco.mjtFontScale.mjFONTSCALE_150)
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, viewer.con)
        self._watch_context()

    def _release_context(self) -> None:
        """GLFW may be terminated only while no context is current on another thread."""
        sys.modules["glfw"].make_context_current(None)


def _do_nothing() -> None:
    pass


def _on_own_thread(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    # macOS lets only the main thread make a context. And the garbage collector may close an env
    # on the drawing thread, which must not wait for itself.
    if sys.platform != "linux" or threading.current_thread().name.startswith(_THREAD):
        return function(*args, **kwargs)
    return _thread(os.getpid()).submit(function, *args, **kwargs).result()


@functools.cache
def _thread(pid: int) -> ThreadPoolExecutor:
    """Each process gets its own, as a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(1, _THREAD)


@contextlib.contextmanager
def made_current(viewer: Any) -> Iterator[None]:
    """Makes the context of a viewer that the env made itself current, on the env's thread."""
    context = viewer.opengl_context
    if hasattr(context, "as_current"):
        with context.as_current():
            yield
    else:  # an older MuJoCo, which cannot put the previous context back
        context.make_current()
        yield
