"""Whether there is a display, and how to let pygame draw a picture without one."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

from envloom._util.machine import environment

# Some envs, such as highway-env's, take the driver "dummy" to mean that nobody is looking, and draw
# nothing. "offscreen" opens no window either, but pygame for Windows lacks it, and SDL refuses
# "dummy" in a list of drivers. The second variable keeps "offscreen" from loading OpenGL.
_NO_WINDOW = {"SDL_VIDEODRIVER": "offscreen", "SDL_FRAMEBUFFER_ACCELERATION": "0"}


def has_display() -> bool:
    if sys.platform in ("darwin", "win32"):
        return True
    return bool(os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))


@contextlib.contextmanager
def quiet_pygame() -> Iterator[None]:
    """If an env starts pygame within this block, pygame leaves the rest of the program alone.

    It would otherwise print a greeting, look for audio devices and swallow SIGTERM. Environment
    variables are the only way to tell it so. They are put back when the block ends.
    """
    driver = os.environ.get("SDL_VIDEODRIVER") or (None if has_display() else "dummy")
    with (
        environment(_NO_WINDOW if driver == "dummy" and sys.platform == "linux" else {}),
        default_variables(
            PYGAME_HIDE_SUPPORT_PROMPT="1", SDL_AUDIODRIVER="dummy", SDL_NO_SIGNAL_HANDLERS="1"
        ),
    ):
        yield


@contextlib.contextmanager
def own_canvas(core: Any) -> Iterator[None]:
    """If the env takes pygame's window as its canvas within this block, gives it a copy instead.

    Old Gym's envs do so. There is one window in a process, which any other env may resize or close.
    """
    unmade = [name for name in ("screen", "window_surface") if getattr(core, name, None) is None]
    yield
    pygame = sys.modules.get("pygame")
    for name in unmade:
        canvas = getattr(core, name, None)
        if pygame is not None and canvas is not None and canvas is pygame.display.get_surface():
            setattr(core, name, canvas.copy())


def default_variables(**variables: str) -> contextlib.AbstractContextManager[None]:
    """Within this block, sets those of these environment variables that are unset or empty."""
    return environment(
        {name: value for name, value in variables.items() if not os.environ.get(name)}
    )
