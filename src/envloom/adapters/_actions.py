"""Turns the actions that another library gives into those that a batch takes."""

from __future__ import annotations

from typing import Any

import numpy as np

from envloom._batch.core import BatchCore
from envloom._data.layout import UNROUNDED_ACTION, Array, is_integer_box
from envloom._data.trees import is_array
from envloom._data.values import as_numbers
from envloom._runner.operations import SetAttr
from envloom._util.errors import BadValue, UsageError
from envloom._util.frozen import freeze_result


class Actions:
    """The libraries give an action for every env, even an idle one, and floats for any Box."""

    def __init__(self, core: BatchCore) -> None:
        self._core, self.layout = core, core.reader.action_layout
        self._takes_fractions = core.session.backend.has_runners and is_integer_box(
            self.layout.space
        )

    def pick(self, actions: Any, ids: Array) -> Any:
        """The actions of these envs, out of those for the whole batch."""
        layout, count, picked = self.layout, len(self._core.status.every), []
        try:
            for leaf, part in zip(layout.leaves, layout.split(actions), strict=True):
                rows = part if leaf.shapeless else as_numbers(part, leaf.name)
                shape = (len(rows),) if isinstance(rows, list | tuple) else np.shape(rows)
                if shape[:1] != (count,):
                    raise BadValue(f"{leaf.name} must have {count} rows, one per env, got {shape}")
                picked.append(rows[ids] if is_array(rows) else [rows[i] for i in ids])
        except BadValue as error:
            raise UsageError(str(error)) from None
        return layout.join(picked)

    def prepare(self, actions: Any, ids: Array | None) -> Any:
        """Returns the actions to step these envs with, which differ only for a Box of integers.

        SB3's policies give floats for such a Box, and only the env knows how it rounds them. The
        batch takes only whole numbers, so an action with a fraction is sent to its env beforehand,
        and there replaces the rounded action of the next step.
        """
        if not self._takes_fractions:
            return actions
        try:
            given = as_numbers(actions, "action")
        except BadValue:
            return actions  # the batch refuses them, with its usual error
        if given.dtype.kind != "f":
            return actions
        whole = np.rint(given)
        ids, _ = self._core.checked_step(whole, ids)
        rows = np.flatnonzero((whole != given).reshape(len(given), -1).any(axis=1))
        if len(rows):
            exact = [SetAttr(UNROUNDED_ACTION, freeze_result(given[i], "action")) for i in rows]
            self._core.session.apply(self._core.status.as_array(ids)[rows], exact)
        return whole
