"""Writes actions as the body of a request, and reads ``Rows`` from the body of a reply."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from envloom._data.layout import OBJECT, Array, Layout
from envloom._data.rows import DONE, IS_SET, Lazy, LazyRows, Rows
from envloom._http.wire import tensors
from envloom._http.wire.spaces import leaf_names
from envloom._http.wire.values import ValueEncoder, decode_tagged
from envloom._util.frozen import freeze_result, thaw

# The fields that `Rows` needs. The client knows the env ids, its own actions and the previous
# observations, except when it has just attached.
QUERY_FIELDS = (
    "flags,reward64,episode_return,episode_length,level,next_level,obs,final_obs,info,final_info"
)
ATTACH_QUERY_FIELDS = f"{QUERY_FIELDS},prev_obs,action"

_Leaves = list[tuple[str, np.dtype[Any]]]  # the name and dtype of each leaf of a field


class Codec:
    """Does both for one batch's spaces, in safetensors."""

    def __init__(self, obs: Layout, action: Layout) -> None:
        self._action = action
        self._obs, self._final_obs = _leaves("obs", obs), _leaves("final_obs", obs)
        self._prev_obs = _leaves("prev_obs", obs)
        self._reply_actions, self._request_actions = (
            _leaves("action", action),
            _leaves("actions", action),
        )

    def body(self, ids: Array | None, actions: Sequence[Array]) -> bytes:
        """Raises ``BadValue`` for an action that is not plain data."""
        values: dict[str, Any] = {} if ids is None else {"env_ids": ids}
        for (name, dtype), column in zip(self._request_actions, actions, strict=True):
            if dtype.hasobject:
                values[name] = list(map(ValueEncoder(tagged=True), map(thaw, column)))
            else:
                values[name] = column
        return tensors.pack(values)

    def rows(self, body: bytearray, ids: Array, actions: list[Array] | None = None) -> Rows:
        """Without ``actions``, the rows get those in the reply, or else zeros, as after a reset."""
        arrays, texts = tensors.unpack(body)
        flags = arrays["flags"]
        done = IS_SET[DONE].take(flags).nonzero()[0]
        obs = final_obs = prev_obs = _columns(self._obs, arrays, texts)
        if len(done):
            parts = _columns(self._final_obs, arrays, texts)
            final_obs = [_spread(part, done, len(ids)) for part in parts]
        if actions is None:
            if all(
                name in arrays or name in texts for name, _ in self._reply_actions + self._prev_obs
            ):
                actions = _columns(self._reply_actions, arrays, texts)
                prev_obs = _columns(self._prev_obs, arrays, texts)
            else:
                actions = [np.zeros((len(ids), *f.shape), f.dtype) for f in self._action.leaves]
        rows = _ReceivedRows.__new__(_ReceivedRows)
        rows.env_id, rows.flags, rows.reward = ids, flags, arrays["reward64"]
        rows.episode_return = arrays["episode_return"]
        rows.episode_length = arrays["episode_length"]
        rows.level, rows.final_level = arrays["next_level"], arrays["level"]
        rows.obs, rows.final_obs, rows.prev_obs, rows.action = obs, final_obs, prev_obs, actions
        rows.opening, rows.texts, rows.done = False, texts, done
        return rows


class _ReceivedRows(LazyRows):
    """Rows whose infos are parsed only if they are read."""

    __slots__ = ("done", "texts")
    done: Array
    texts: dict[str, str]

    def _final_info(self) -> Array:
        part = _objects(self.texts.get("final_info"), len(self.done))
        return _spread(part, self.done, len(self.flags))

    info: Any = Lazy(lambda rows: _objects(rows.texts.get("info"), len(rows.flags)))
    final_info: Any = Lazy(_final_info)


def _leaves(field: str, layout: Layout) -> _Leaves:
    pairs = zip(leaf_names(layout.space, field), layout.leaves, strict=True)
    return [(name, leaf.dtype) for name, leaf in pairs]


def _columns(leaves: _Leaves, arrays: dict[str, Array], texts: dict[str, str]) -> list[Array]:
    return [
        _objects(texts[name], 0) if dtype.hasobject else arrays[name].astype(dtype, copy=False)
        for name, dtype in leaves
    ]


def _objects(text: str | None, count: int) -> Array:
    """Decodes a column of frozen values. With no text, returns ``count`` empty infos."""
    if text is None:
        return np.empty(count, OBJECT)
    values = decode_tagged(json.loads(text))
    return np.fromiter((freeze_result(value, "a value") for value in values), OBJECT, len(values))


def _spread(part: Array, rows: Array, count: int) -> Array:
    """Returns a column of ``count`` rows, with ``part`` at ``rows`` and blanks elsewhere."""
    shape = (count, *part.shape[1:])
    column = np.empty(shape, OBJECT) if part.dtype.hasobject else np.zeros(shape, part.dtype)
    column[rows] = part
    return column
