"""A ``Step`` as the body of a reply."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from envloom._errors import Misfit
from envloom._layout import Layout
from envloom._reader import since_reset
from envloom._server import tensors
from envloom._server.messages import JSON, TENSORS, Reply, to_json
from envloom._server.spaces import suffixes
from envloom._server.values import Speller, listed
from envloom._step import FIELDS, Step

# Fields that only the wire has, and their columns of the rows: all flags in one byte, the reward
# before it is rounded, and the level of `obs`.
EXTRA_FIELDS = {"flags": "flags", "reward64": "reward", "next_level": "level"}
ALL_FIELDS = (*FIELDS, *EXTRA_FIELDS)
DEFAULT_FIELDS = tuple(name for name in FIELDS if name != "prev_obs")  # the client has had that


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
        raise Misfit(f"fields must be a list of names, got {given!r:.80}")
    return _fields(given)


@functools.lru_cache(maxsize=64)
def _fields(text: str) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(text.split(",")))
    for name in names:
        if name not in ALL_FIELDS:
            raise Misfit(f"there is no field {name!r:.80}: there are {', '.join(ALL_FIELDS)}")
    return names


class StepWriter:
    def __init__(self, obs: Layout, action: Layout) -> None:
        of_obs, of_action = (obs, suffixes(obs.space)), (action, suffixes(action.space))
        self._shaped = dict.fromkeys(("prev_obs", "final_obs", "obs"), of_obs)
        self._shaped |= dict.fromkeys(("action", "actions"), of_action)

    def step(self, step: Step, form: Form) -> Reply:
        """``final_obs`` and ``final_info`` hold the done rows only."""
        body: dict[str, Any] = {}
        for name in form.fields:
            if name in self._shaped:
                rows = step.done.nonzero()[0] if name == "final_obs" else None
                if rows is None or len(rows) or not form.binary:  # Nx has no empty tensors
                    self._put(body, name, getattr(step, name), form, rows)
            elif name in ("info", "final_info"):
                _put_infos(body, name, step, form)
            else:
                column = _column(step, name)
                body[name] = column if form.binary else listed(column)
        return _reply(body, form)

    def actions(self, actions: Any, form: Form) -> Reply:
        """A reply that is a valid body for a step."""
        body: dict[str, Any] = {}
        self._put(body, "actions", actions, form, None)
        return _reply(body, form)

    def _put(self, body: dict[str, Any], name: str, batch: Any, form: Form, rows: Any) -> None:
        layout, names = self._shaped[name]
        columns = []
        for leaf, column in zip(layout.leaves, layout.split(batch), strict=True):
            if leaf.shapeless:
                spell = Speller(form.tagged)
                columns.append([spell(v) for v in (column if rows is None else _at(column, rows))])
            else:
                column = column if rows is None else column.take(rows, 0)
                columns.append(column if form.binary else listed(column))
        if form.binary:
            body.update(zip([name + suffix for suffix in names], columns, strict=True))
        else:
            body[name] = layout.join(columns)


def _column(step: Step, name: str) -> Any:
    if name not in EXTRA_FIELDS:
        return getattr(step, name)
    column = getattr(step._rows, EXTRA_FIELDS[name])
    return since_reset(step._rows, column) if name == "reward64" else column


def _put_infos(body: dict[str, Any], name: str, step: Step, form: Form) -> None:
    """In safetensors, infos that are all empty are left out."""
    cells = step._rows.info.tolist()
    if name == "final_info":
        cells += step._rows.final_info.tolist()
    if form.binary and cells.count(None) == len(cells):
        return
    infos = step.info if name == "info" else []
    if name == "final_info" and np.count_nonzero(step.done):
        infos = _at(step.final_info, step.done.nonzero()[0])
    if any(infos) or not form.binary:
        body[name] = list(map(Speller(form.tagged, lenient=True), infos))


def _at(values: Any, rows: Any) -> list[Any]:
    return [values[row] for row in rows.tolist()]


def _reply(body: dict[str, Any], form: Form) -> Reply:
    return (
        Reply(200, tensors.pack(body), TENSORS) if form.binary else Reply(200, to_json(body), JSON)
    )
