"""Where normalised rows keep their raw values.

The usual columns hold the normalised values, and the raw ones are extra items of the lists of
columns: each raw leaf follows the leaves of its observation, and the raw reward follows the leaves
of the action. Whatever takes, joins, stores or pickles rows thus carries them along unawares, and
``prev_obs`` is what the policy saw, whatever the statistics have become since.
"""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass, fields
from typing import Any

from envloom._data.layout import Array, Layout
from envloom._data.rows import Lazy, LazyRows, Rows


@dataclass(frozen=True)
class RawColumns:
    """Finds the raw values in normalised rows. Pickles of a ``Step`` hold this.

    Attributes:
        layout: That of the raw observations.
        leaves: The positions in it of the leaves that are normalised.
    """

    layout: Layout
    leaves: tuple[int, ...]

    @property
    def row_bytes(self) -> int:
        """What the raw observation adds to a row."""
        leaves = [self.layout.leaves[index] for index in self.leaves]
        return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in leaves)

    def obs(self, columns: list[Array]) -> list[Array]:
        """The raw columns of one observation. A list that a rollout has emptied stays empty."""
        count = len(self.layout.leaves)
        raw = columns[:count]
        for index, column in zip(self.leaves, columns[count:], strict=False):
            raw[index] = column
        return raw

    def rows(self, rows: Rows) -> Rows:
        """The rows as they were before normalisation. They share their columns with ``rows``."""
        raw = rows.with_columns(rows.columns(), rows.opening)
        *raw.action, raw.reward = raw.action
        for name in ("obs", "final_obs", "prev_obs"):
            setattr(raw, name, self.obs(getattr(raw, name)))
        return raw


class NormalizedRows(LazyRows):
    """The rows of one call, with new observations and rewards. The rest stay lazy if they were."""

    def __init__(self, source: Rows, obs: list[Array], final: list[Array], reward: Array) -> None:
        self.source, self.opening = source, source.opening
        self.env_id, self.flags, self.reward = source.env_id, source.flags, reward
        self.obs = self.prev_obs = obs
        self.final_obs = final

    action: Any = Lazy(lambda rows: [*rows.source.action, rows.source.reward])


for _name in {x.name for x in fields(Rows) if x.type == "Array"} - {"env_id", "flags", "reward"}:
    setattr(NormalizedRows, _name, Lazy(operator.attrgetter(f"source.{_name}"), _name))
