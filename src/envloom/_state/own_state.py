"""Gets and sets the state that a layer offers by itself, as bytes.

That is a layer with ``get_state() -> bytes`` and ``set_state(bytes)``. ale-py's env has no such
pair, so its emulator is asked instead.
"""

from __future__ import annotations

import inspect
import sys
from typing import Any

_MISLEADING: set[type] = set()  # classes whose get_state has given something other than bytes


class Misleading(Exception):
    """A ``get_state`` gave no bytes. It means something else, and may have changed its env."""


def offers_state(layer: Any) -> bool:
    """Whether a layer has the two methods.

    The class is asked, since an old Gym wrapper would pass on its env's methods as its own.
    MuJoCo's ``set_state`` takes two arguments, and so does not count.
    """
    kind = type(layer)
    if kind in _MISLEADING or not (hasattr(kind, "get_state") and hasattr(kind, "set_state")):
        return False
    try:
        inspect.signature(layer.set_state).bind(b"")
    except TypeError:
        return False
    except ValueError:  # compiled code may have no signature
        pass
    return True


def get(layer: Any, begun: bool) -> bytes | None:
    """A layer's state, or ``None`` if it offers none or cannot give it just now.

    Raises ``Misleading`` at most once for each class, which from then on counts as offering none.

    Args:
        begun: The env has been reset. Before that, ``get_state`` is not called.
    """
    if emulator := _emulator(layer):  # complete only before a reset, which clears the rest
        return bytes(emulator.cloneState(include_rng=True).serialize())
    if not begun or not offers_state(layer):
        return None
    try:
        state = layer.get_state()
    except Exception:
        return None
    if not isinstance(state, bytes | bytearray):
        _MISLEADING.add(type(layer))
        raise Misleading
    return bytes(state)


def put(layer: Any, state: bytes) -> None:
    if emulator := _emulator(layer):
        emulator.restoreState(sys.modules["ale_py"].ALEState(state))
    else:
        layer.set_state(state)


def vouches(layer: Any, state: bytes | None) -> bool:
    """Whether the layer's author has said that ``state`` holds all that matters."""
    return state is not None and not _emulator(layer)


def _emulator(layer: Any) -> Any:
    module = sys.modules.get("ale_py.env")
    ours = module is not None and isinstance(layer, module.AtariEnv) and not offers_state(layer)
    return layer.ale if ours else None
