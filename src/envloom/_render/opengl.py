"""Finds an OpenGL library with which MuJoCo can draw here, with or without a display.

Left alone, Gymnasium, dm_control and MuJoCo itself pick GLFW, which fails with no display.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import subprocess
import sys
from collections.abc import Iterator

from envloom._render.display import default_variables, has_display
from envloom._util.errors import UsageError

_PROBE = """
import importlib, os, mujoco
context = importlib.import_module("mujoco." + os.environ["MUJOCO_GL"]).GLContext(16, 16)
context.make_current()
mujoco.MjrContext(mujoco.MjModel.from_xml_string("<mujoco/>"), 100)
os._exit(0)
"""
_PROBE_SECONDS = 60
# The modules that read MUJOCO_GL only as they are imported. Later MuJoCos have the second.
_CHOOSERS = ("dm_control._render", "mujoco.rendering.classic.gl_context", "mujoco.gl_context")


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
    # EGL uses a GPU if there is one. OSMesa is last: a process that has used it can no longer draw
    # in a window.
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


def instead_of_glfw() -> str | None:
    """The library for an env that sets up OpenGL itself, or ``None`` if its default will do."""
    if name := os.environ.get("MUJOCO_GL"):
        return name
    if sys.platform != "linux" or (has_display() and _problem("glfw") is None):
        return None
    return backend()


@contextlib.contextmanager
def chosen() -> Iterator[None]:
    """Within this block, whatever sets up OpenGL for MuJoCo takes a library that works."""
    if (name := instead_of_glfw()) is None:
        yield
        return
    with default_variables(MUJOCO_GL=name):
        for module in _CHOOSERS:
            if module in sys.modules:
                _choose_again(module)
        yield


@functools.cache
def _choose_again(name: str) -> None:
    """Runs a module again, now that ``MUJOCO_GL`` is set.

    That changes it for the whole process, but there is no other way: the user's script imports it
    before envloom has a say, and its first choice would end the process at the first picture.
    """
    module = importlib.reload(sys.modules[name])
    if hasattr(module, "GLContext"):
        vars(sys.modules["mujoco"])["GLContext"] = module.GLContext


@functools.cache
def _problem(name: str) -> str | None:
    """Why MuJoCo cannot draw with this library, or ``None`` if it can.

    The try runs in another process, because a failure may crash, and because PyOpenGL lets a
    process choose its library only once.
    """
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
