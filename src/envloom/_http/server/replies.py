"""Writes the bodies of a batch's replies: steps, sampled actions and pictures."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import msgspec
import numpy as np

from envloom._data.infos import thaw_info
from envloom._data.layout import Array
from envloom._data.reader import Reader, since_reset
from envloom._data.rows import DONE, Rows
from envloom._data.space_json import encode_array
from envloom._data.trees import Objects
from envloom._http.server.models import EXTRA_FIELDS, PICTURE_TYPES, RenderQuery
from envloom._http.wire import tensors
from envloom._http.wire.messages import JSON, TENSORS, Reply, to_json
from envloom._http.wire.spaces import leaf_names
from envloom._http.wire.values import ValueEncoder
from envloom._render.terminal import to_text
from envloom._render.video import png
from envloom._util.frozen import thaw

# The fields that can be sent straight from a column of Rows, unless a row opens an episode.
_COLUMNS = EXTRA_FIELDS | {name: name for name in ("env_id", "episode_return", "episode_length")}
_OF_NO_SPACE = frozenset({"agent", "action_mask", "state", "final_state"})


class ReplyFormat(msgspec.Struct):
    """How a client wants its reply: which fields, whether in safetensors, and whether tagged."""

    fields: Collection[str]
    binary: bool
    tagged: bool
    packets: bool = False


class StepWriter:
    """Writes steps from their ``Rows`` where it can, since each field of a ``Step`` is a copy.

    It gives the members of a body: in safetensors one for each leaf, and in JSON nested ones.
    """

    def __init__(self, reader: Reader) -> None:
        obs, action = reader.obs_layout, reader.action_layout
        self._layouts = dict.fromkeys(("prev_obs", "final_obs", "obs"), obs)
        self._layouts |= dict.fromkeys(("action", "actions"), action)
        self._names = {key: leaf_names(layout.space, key) for key, layout in self._layouts.items()}
        self._reader = reader

    def step(self, rows: Rows, fields: Collection[str], form: ReplyFormat) -> dict[str, Any]:
        """The fields that begin with ``final_`` hold the done rows only."""
        body: dict[str, Any] = {}
        done = rows.flagged(DONE).nonzero()[0]
        direct = {} if rows.opening else _COLUMNS
        for name in fields:
            if name in direct:
                column = getattr(rows, direct[name])
            elif name in self._layouts:
                # Elixir's Nx has no empty tensors, so an empty final_obs is left out.
                if len(done) or name != "final_obs" or not form.binary:
                    self._put(body, name, self._columns(name, rows, done), form)
                continue
            elif name in ("info", "final_info"):
                _put_infos(body, name, rows, done, form)
                continue
            elif name in _OF_NO_SPACE:
                chosen = rows.take(done) if name == "final_state" else rows
                if len(chosen.flags) or not form.binary:
                    _put_tree(body, name, getattr(self._reader, name)(chosen), form)
                continue
            elif name in EXTRA_FIELDS:
                column = getattr(rows, EXTRA_FIELDS[name])
                column = since_reset(rows, column) if name == "reward64" else column
            else:
                column = getattr(self._reader, name)(rows)
            body[name] = column if form.binary else encode_array(column)
        return body

    def actions(self, actions: Any, form: ReplyFormat) -> dict[str, Any]:
        """The client can send this back as the body of a step."""
        body: dict[str, Any] = {}
        self._put(body, "actions", self._layouts["actions"].split(actions), form)
        return body

    def _columns(self, name: str, rows: Rows, done: Array) -> list[Any]:
        """For each leaf of a field, an array, or a sequence of values if it has no fixed shape."""
        if name == "obs":
            columns = rows.obs
        elif name == "final_obs":
            columns = _done_rows(rows.obs, rows.final_obs, rows, done)
        else:
            return self._layouts[name].split(getattr(self._reader, name)(rows))
        return [list(map(thaw, c)) if c.dtype.hasobject else c for c in columns]

    def _put(self, body: dict[str, Any], name: str, columns: list[Any], form: ReplyFormat) -> None:
        """Adds a field: in safetensors an entry for each leaf, and in JSON one nested entry."""
        parts = []
        for key, column in zip(self._names[name], columns, strict=True):
            if type(column) is not np.ndarray:
                column = list(map(ValueEncoder(form.tagged), column))
            elif not form.binary:
                column = encode_array(column)
            if form.binary:
                body[key] = column
            else:
                parts.append(column)
        if not form.binary:
            body[name] = self._layouts[name].join(parts)


def picture_reply(frame: Array, query: RenderQuery, accept: str) -> Reply:
    accepted = (name for name, media in PICTURE_TYPES.items() if media in accept)
    chosen: str = query.format or next(accepted, "png")
    headers = [(b"envloom-shape", b"%d,%d,%d" % frame.shape)]
    if chosen == "text":
        text = to_text(frame, query.colours, columns=query.columns, rows=query.rows) + "\n"
        return Reply(200, text.encode(), "text/plain; charset=utf-8", headers)
    body = png(frame) if chosen == "png" else frame.tobytes()
    return Reply(200, body, PICTURE_TYPES[chosen], headers)


def _done_rows(latest: list[Array], final: list[Array], rows: Rows, done: Array) -> list[Array]:
    """Takes each done row from ``final`` if its env was reset at once, else from ``latest``."""
    was_reset = rows.auto_reset().take(done)
    parts = [column.take(done, 0) for column in final]
    if np.count_nonzero(was_reset) < len(done):
        for part, column in zip(parts, latest, strict=True):
            part[~was_reset] = column[done[~was_reset]]
    return parts


def _put_infos(body: dict[str, Any], name: str, rows: Rows, done: Array, form: ReplyFormat) -> None:
    """Adds ``info`` or ``final_info``. In safetensors, infos that are all empty are left out."""
    if name == "info":
        cells = rows.info.tolist()
    elif len(done):
        cells = _done_rows([rows.info], [rows.final_info], rows, done)[0].tolist()
    else:
        cells = []
    if form.binary and cells.count(None) == len(cells):
        return
    ids = rows.env_id if name == "info" else rows.env_id.take(done)
    infos = list(map(thaw_info, cells, ids.tolist()))
    if any(infos) or not form.binary:
        body[name] = list(map(ValueEncoder(form.tagged, lenient=True), infos))


def _put_tree(body: dict[str, Any], name: str, value: Any, form: ReplyFormat) -> None:
    """Adds a field whose own nesting names its leaves. In safetensors, ``None`` is left out."""
    if not form.binary:
        body[name] = _as_json(value, form)
    elif type(value) in (dict, tuple):
        for key, part in value.items() if type(value) is dict else enumerate(value):
            _put_tree(body, f"{name}.{key}", part, form)
    elif value is not None:
        is_tensor = type(value) is np.ndarray and value.dtype.char in "?bBhHiIlLqQefd"
        body[name] = value if is_tensor else _as_json(value, form)


def _as_json(value: Any, form: ReplyFormat) -> Any:
    if isinstance(value, Objects):
        return list(map(ValueEncoder(form.tagged, lenient=True), value))
    return ValueEncoder(tagged=False)(value)


def step_reply(body: dict[str, Any], form: ReplyFormat) -> Reply:
    if not form.binary:
        return Reply(200, to_json(body), JSON)
    header, arrays = tensors.pack_parts(body)
    return Reply(200, header, TENSORS, (), arrays)
