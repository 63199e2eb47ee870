"""Opens the pickles of ``Step`` and ``Rollout``, whichever release wrote them."""

from __future__ import annotations

from typing import Any

from envloom._util import pickling

# The private names in pickles of format version 1, and where each lives now. If you move or rename
# a class that a Step or a Rollout holds, add it here.
_MOVED = {
    "envloom._arrays": "envloom._data.arrays",
    "envloom._collect.tape": "envloom._collect.buffer",
    "envloom._layout": "envloom._data.layout",
    "envloom._parcel": "envloom._data.infos",
    "envloom._reader": "envloom._data.reader",
    "envloom._rows": "envloom._data.rows",
    "envloom._step": "envloom._data.step",
    "envloom._trees": "envloom._data.trees",
    "envloom._pickling": "envloom._util.pickling",  # in a transform that was pickled by value
}
_RENAMED = {
    ("envloom._collect.tape", "Tape"): "RolloutBuffer",
    ("envloom._collect.tape", "_Reel"): "_FramePool",
}


def loads(data: bytes) -> Any:
    return pickling.loads(data, _present_name)


def _present_name(module: str, name: str) -> tuple[str, str]:
    return _MOVED.get(module, module), _RENAMED.get((module, name), name)
