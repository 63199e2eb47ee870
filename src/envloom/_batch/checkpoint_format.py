"""Converts histories and rows to the plain data that a checkpoint stores, and back.

In memory, Python objects such as options and infos are kept as pickles. A checkpoint stores them
as plain data instead, so that loading it runs no code.

The names and tags here are in stored files, and must not change. Format version 2 only adds entries
to version 1. Where a file lacks one, the default of its field means what version 1 meant.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from envloom._data.infos import thaw_info
from envloom._data.layout import OBJECT, Array
from envloom._data.rows import FIRST, Rows
from envloom._runner.operations import Call, PinLevel, SetAttr, SetAutoreset, SetOptions
from envloom._runner.reseeding import Reseed
from envloom._state.attributes import Attributes
from envloom._state.history import Change, Event, History, Patch, Reset, RestorePoint
from envloom._util import plain, value_types
from envloom._util.errors import CheckpointError
from envloom._util.frozen import Frozen, freeze, thaw

# The stored fields of Rows.
_ALWAYS_VALID = ("env_id", "flags", "level")
_OF_A_STEP = ("reward", "episode_return", "episode_length")
_BY_LEAF = ("obs", "final_obs", "prev_obs", "action")

# The stored fields of RestorePoint that need no conversion, and those of Attributes.
_POINT = ("kind", "layers", "own", "autoreset", "first_seed", "draws", "level", "total", "length")
_POINT_SINCE_2 = ("bare_engine", "drawn", "build_seed", "generators", "edited")
_ATTRIBUTES = ("values", "links", "views")
_ATTRIBUTES_SINCE_2 = ("originals", "deleted", "homes")


def store_value(frozen: Frozen, env_id: int, what: str) -> Any:
    """Thaws a value. If it is not plain data, raises ``CheckpointError`` about ``what``."""
    return _require_plain(thaw(frozen), env_id, what)


def load_value(value: Any) -> Frozen:
    return freeze(value, "a saved value")


def is_deferred(frozen: Frozen) -> bool:
    """Whether a loaded value holds an object whose class this process does not have."""
    return isinstance(frozen, bytes) and value_types.__name__.encode() in frozen


def store_attributes(attributes: Attributes) -> dict[str, Any]:
    return {name: getattr(attributes, name) for name in (*_ATTRIBUTES, *_ATTRIBUTES_SINCE_2)}


def load_attributes(stored: dict[str, Any]) -> Attributes:
    return Attributes(**_entries(stored, _ATTRIBUTES, _ATTRIBUTES_SINCE_2))


def store_history(history: History, env_id: int) -> dict[str, Any]:
    def store(frozen: Frozen, what: str) -> Any:
        return store_value(frozen, env_id, what)

    point = history.point
    return {
        **{name: getattr(point, name) for name in (*_POINT, *_POINT_SINCE_2)},
        "attributes": store_attributes(point.attributes),
        "given": {name: store(v, f"the attribute {name!r}") for name, v in point.given.items()},
        "options": store(point.options, "its options"),
        "steps": history.steps,
        "actions": [_cells(c, lambda x: store(x, "an action")) for c in history.actions],
        "events": [(after, *_store_change(change, store)) for after, change in history.events],
    }


def load_history(stored: dict[str, Any]) -> History:
    point = RestorePoint(
        attributes=load_attributes(stored["attributes"]),
        given={name: load_value(value) for name, value in stored["given"].items()},
        options=load_value(stored["options"]),
        # A file that does not say whether the env was edited may be of one that was.
        **{"edited": True, **_entries(stored, _POINT, _POINT_SINCE_2)},
    )
    events = [Event(after, _load_change(kind, value)) for after, kind, value in stored["events"]]
    names = [*point.given, *(x.name for _, x in events if isinstance(x, SetAttr | Call))]
    if any(name.startswith("__") for name in names):
        raise CheckpointError("a checkpoint may not call or set a name that begins with __")
    actions = [_cells(column, load_value) for column in stored["actions"]]
    return History(point, actions, events, stored["steps"])


def store_rows(rows: Rows) -> dict[str, Any]:
    """Cells that mean nothing in their row hold stale data, so they are stored blank."""
    was_reset, opening = rows.auto_reset(), rows.just_reset()
    ids = rows.env_id.tolist()

    def column(cells: Array, valid: Any, what: str) -> Array:
        kept = cells.copy()
        kept[~valid] = None if cells.dtype == OBJECT else 0
        for row in np.flatnonzero(valid).tolist() if cells.dtype == OBJECT else ():
            value = thaw_info(kept[row], ids[row]) if "info" in what else thaw(kept[row])
            kept[row] = _require_plain(value, ids[row], f"its {what}")
        return kept

    every = np.ones(len(ids), bool)
    valid = {"obs": every, "final_obs": was_reset, "prev_obs": ~opening, "action": ~opening}
    return {
        **{name: getattr(rows, name) for name in _ALWAYS_VALID},
        **{name: column(getattr(rows, name), ~opening, name) for name in _OF_A_STEP},
        "final_level": column(rows.final_level, was_reset, "level"),
        "info": column(rows.info, every, "info"),
        "final_info": column(rows.final_info, was_reset, "final_info"),
        **{name: [column(c, valid[name], name) for c in getattr(rows, name)] for name in _BY_LEAF},
    }


def load_rows(stored: dict[str, Any]) -> Rows:
    columns = _entries(stored, (*_ALWAYS_VALID, *_OF_A_STEP, "final_level"))
    columns |= {name: _cells(stored[name], load_value) for name in ("info", "final_info")}
    columns |= {name: [_cells(column, load_value) for column in stored[name]] for name in _BY_LEAF}
    return Rows(**columns, opening=bool((stored["flags"] & FIRST).any()))


def _store_change(change: Change, store: Callable[[Frozen, str], Any]) -> tuple[str, Any]:
    match change:
        case Patch(attributes):
            return "patch", store_attributes(attributes)
        case Reset(seed, options):
            return "reset", (seed, store(options, "its options"))
        case SetOptions(options):
            return "options", store(options, "its options")
        case SetAutoreset(autoreset):
            return "autoreset", autoreset
        case PinLevel(level):
            return "level", level
        case Reseed(seed):
            return "reseed", seed
        case SetAttr(name, value):
            return "set", (name, store(value, f"what set gave to {name!r}"))
        case Call(name, arguments):
            return "call", (name, store(arguments, f"what call gave to {name!r}"))
    raise TypeError(f"{change!r} has no stored form")


def _load_change(kind: str, value: Any) -> Change:
    match kind:
        case "patch":
            return Patch(load_attributes(value))
        case "reset":
            return Reset(value[0], load_value(value[1]))
        case "options":
            return SetOptions(load_value(value))
        case "autoreset":
            return SetAutoreset(value)
        case "level":
            return PinLevel(value)
        case "reseed":
            return Reseed(value)
        case "set":
            return SetAttr(value[0], load_value(value[1]))
        case "call":
            return Call(value[0], load_value(value[1]))
    raise ValueError(f"unknown event {kind!r}")


def _entries(
    stored: dict[str, Any], required: tuple[str, ...], optional: tuple[str, ...] = ()
) -> dict[str, Any]:
    return {name: stored[name] for name in (*required, *stored.keys() & optional)}


def _cells(column: Array, convert: Callable[[Any], Any]) -> Array:
    """Converts each cell of a column of objects. A column of numbers is returned as it is."""
    if column.dtype != OBJECT:
        return column
    return np.fromiter(map(convert, column.tolist()), OBJECT, len(column))


def _require_plain(value: Any, env_id: int, what: str) -> Any:
    try:
        plain.dumps(value, scope=plain.Scope.RECORDS)
    except plain.NotPlain as error:
        items = value.items() if type(value) is dict else ()
        keys = [key for key, item in items if not plain.is_plain(item, plain.Scope.RECORDS)]
        where = f"{what}, under {keys[0]!r}," if keys else what
        raise CheckpointError(
            f"env {env_id} cannot be saved: {where} holds {error}, and a checkpoint takes only "
            "numbers, text, arrays, enums, paths, dataclasses and the like, and their nestings"
        ) from None
    return value
