"""The bytes in which a layer gives its own state: by ``get_state``, or ale-py's emulator's."""

from __future__ import annotations

import inspect
import sys
from typing import Any

_MISLEADING: set[type] = set()  # classes whose get_state has given something other than bytes


class Misleading(Exception):
    """A ``get_state`` that means something else was called, and may have changed its env."""


def offers_state(layer: Any) -> bool:
    """By its class, as an old wrapper would forward the question. Not MuJoCo's pair."""
    if type(layer) in _MISLEADING:
        return False
    if not (hasattr(type(layer), "get_state") and hasattr(type(layer), "set_state")):
        return False
    try:
        inspect.signature(layer.set_state).bind(b"")
    except TypeError:
        return False
    except ValueError:  # compiled code may have no signature
        pass
    return True


def get(layer: Any, begun: bool) -> bytes | None:
    """``None`` if it has none, or nothing to give just now. Raises ``Misleading`` once a class."""
    if emulator := _emulator(layer):  # whole only before a reset, which clears what it lacks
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
