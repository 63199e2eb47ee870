"""A ``Step`` as the body of a reply."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from envloom._data.infos import thaw_info
from envloom._data.layout import Array
from envloom._data.reader import Reader, since_reset
from envloom._data.rows import DONE, Rows
from envloom._data.step import FIELDS
from envloom._http.wire import tensors
from envloom._http.wire.messages import JSON, TENSORS, Reply, to_json
from envloom._http.wire.spaces import suffixes
from envloom._http.wire.values import Speller, listed
from envloom._util.errors import BadValue
from envloom._util.frozen import thaw

# Fields that only the wire has, and their columns of the rows: all flags in one byte, the reward
# before it is rounded, and the level of `obs`.
EXTRA_FIELDS = {"flags": "flags", "reward64": "reward", "next_level": "level"}
ALL_FIELDS = (*FIELDS, *EXTRA_FIELDS)
DEFAULT_FIELDS = tuple(name for name in FIELDS if name != "prev_obs")  # the client has had that
# The fields that are just a column, unless a row opens an episode.
_COLUMNS = EXTRA_FIELDS | {name: name for name in ("env_id", "episode_return", "episode_length")}


class Form(NamedTuple):
    """How a client wants its reply."""

    fields: tuple[str, ...]
    binary: bool
    tagged: bool


def checked_fields(given: Any) -> tuple[str, ...]:
    """From a list of names, or from names with commas between them."""
    if given is None:
        return DEFAULT_FIELDS
    if type(given) is list and all(type(name) is str for name in given):
        given = ",".join(given)
    if type(given) is not str or len(given) > 1000:
        raise BadValue(f"fields must be a list of names, got {given!r:.80}")
    return _fields(given)


@functools.lru_cache(maxsize=64)
def _fields(text: str) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(text.split(",")))
    for name in names:
        if name not in ALL_FIELDS:
            raise BadValue(f"there is no field {name!r:.80}: there are {', '.join(ALL_FIELDS)}")
    return names


class StepWriter:
    """Reads the rows where it can, since a field of a ``Step`` is a copy."""

    def __init__(self, reader: Reader) -> None:
        obs, action = reader.obs_layout, reader.action_layout
        self._layouts = dict.fromkeys(("prev_obs", "final_obs", "obs"), obs)
        self._layouts |= dict.fromkeys(("action", "actions"), action)
        self._names = {
            field: [field + suffix for suffix in suffixes(layout.space)]
            for field, layout in self._layouts.items()
        }
        self._reader = reader

    def step(self, rows: Rows, form: Form) -> Reply:
        """``final_obs`` and ``final_info`` hold the done rows only."""
        body: dict[str, Any] = {}
        done = rows.flagged(DONE).nonzero()[0]
        as_they_lie = {} if rows.opening else _COLUMNS
        for name in form.fields:
            if name in as_they_lie:
                column = getattr(rows, as_they_lie[name])
            elif name in self._layouts:
                if len(done) or name != "final_obs" or not form.binary:  # Nx has no empty tensors
                    self._put(body, name, self._columns(name, rows, done), form)
                continue
            elif name in ("info", "final_info"):
                _put_infos(body, name, rows, done, form)
                continue
            elif name in EXTRA_FIELDS:
                column = getattr(rows, EXTRA_FIELDS[name])
                column = since_reset(rows, column) if name == "reward64" else column
            else:
                column = getattr(self._reader, name)(rows)
            body[name] = column if form.binary else listed(column)
        return _reply(body, form)

    def actions(self, actions: Any, form: Form) -> Reply:
        """A reply that is a valid body for a step."""
        body: dict[str, Any] = {}
        self._put(body, "actions", self._layouts["actions"].split(actions), form)
        return _reply(body, form)

    def _columns(self, name: str, rows: Rows, done: Array) -> list[Any]:
        """For each leaf, an array, or a sequence of values."""
        if name == "obs":
            columns = rows.obs
        elif name == "final_obs":
            columns = _final(rows.obs, rows.final_obs, rows, done)
        else:
            return self._layouts[name].split(getattr(self._reader, name)(rows))
        return [list(map(thaw, c)) if c.dtype.hasobject else c for c in columns]

    def _put(self, body: dict[str, Any], name: str, columns: list[Any], form: Form) -> None:
        parts = []
        for key, column in zip(self._names[name], columns, strict=True):
            if type(column) is not np.ndarray:
                column = list(map(Speller(form.tagged), column))
            elif not form.binary:
                column = listed(column)
            if form.binary:
                body[key] = column
            else:
                parts.append(column)
        if not form.binary:
            body[name] = self._layouts[name].join(parts)


def _final(plain: list[Array], final: list[Array], rows: Rows, done: Array) -> list[Array]:
    """The done rows: from ``final`` where the env has started anew, else from ``plain``."""
    restarted = rows.restarted().take(done)
    parts = [column.take(done, 0) for column in final]
    if np.count_nonzero(restarted) < len(done):
        for part, column in zip(parts, plain, strict=True):
            part[~restarted] = column[done[~restarted]]
    return parts


def _put_infos(body: dict[str, Any], name: str, rows: Rows, done: Array, form: Form) -> None:
    """In safetensors, infos that are all empty are left out."""
    if name == "info":
        cells = rows.info.tolist()
    else:
        cells = _final([rows.info], [rows.final_info], rows, done)[0].tolist() if len(done) else []
    if form.binary and cells.count(None) == len(cells):
        return
    ids = rows.env_id if name == "info" else rows.env_id.take(done)
    infos = list(map(thaw_info, cells, ids.tolist()))
    if any(infos) or not form.binary:
        body[name] = list(map(Speller(form.tagged, lenient=True), infos))


def _reply(body: dict[str, Any], form: Form) -> Reply:
    if not form.binary:
        return Reply(200, to_json(body), JSON)
    header, arrays = tensors.in_parts(body)
    return Reply(200, header, TENSORS, (), arrays)
