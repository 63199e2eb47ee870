"""Running means and variances of observations and of discounted returns."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from envloom._data.layout import Array, Layout
from envloom._data.normalize.settings import Normalize, chosen_leaves
from envloom._data.rows import FAULT, FINISHED, IS_SET, JUST_RESET
from envloom._util.errors import CheckpointError, summary

# Both are SB3's: the weight of the first guess (mean 0, variance 1), and what keeps a constant
# value from being divided by zero.
_FIRST_COUNT, EPSILON = 1e-4, 1e-8
RETURN = "return"  # the name of the discounted return, among those of the leaves
# By a row's flags: whether its observation is counted, and whether its reward is.
ACTED_ON, STEPPED = ~(IS_SET[FAULT] | FINISHED), ~(IS_SET[FAULT] | JUST_RESET)


def _sum(values: Array) -> Any:
    """Adds row after row, as compiled code does. NumPy would add single numbers in pairs."""
    return np.add.reduce(values) if values.size > len(values) else np.add.accumulate(values)[-1]


class Moments(NamedTuple):
    """It is never changed, so an interrupt cannot leave it half updated."""

    seen: float
    mean: Any
    var: Any
    std: Any

    @staticmethod
    def of(seen: float, mean: Any, var: Any) -> Moments:
        return Moments(seen, mean, var, np.sqrt(var + EPSILON))

    def updated(self, batch: Array) -> Moments:
        """With these rows counted too.

        Both sums are about the old mean, which needs half the calls of ``mean`` and ``var``. No
        BLAS routine is used, since its rounding may depend on the number of its threads.
        """
        if not len(batch):
            return self
        seen, mean, var, _ = self
        errors = batch - mean
        squares, rows = _sum(errors * errors), len(batch)
        if math.isfinite(squares.item(squares.argmax()) if squares.ndim else squares):
            sums = _sum(errors)
        else:
            # One infinity or NaN would spoil the statistics for the rest of the run. So an item's
            # finite values stand for all its rows, and if it has none, it stays as it is.
            finite = np.isfinite(errors * errors * rows)
            errors, kept = np.where(finite, errors, 0.0), finite.sum(0)
            weight = rows / np.maximum(kept, 1)
            sums = _sum(errors) * weight
            squares = np.where(kept, _sum(errors * errors) * weight, var * rows)
        total = seen + rows
        shift = sums / total
        return Moments.of(total, mean + shift, (var * seen + squares - sums * shift) / total)


class Statistics:
    """What a normaliser and its frozen views share.

    Attributes:
        leaves: The position in the layout of each leaf that is normalised, by its name.
        moments: Those of each such leaf by its name, and under ``RETURN`` those of the return.
    """

    def __init__(self, settings: Normalize, layout: Layout) -> None:
        self.settings, self.layout = settings, layout
        self.leaves = {layout.leaves[i].name: i for i in chosen_leaves(settings, layout)}
        shapes = {name: layout.leaves[index].shape for name, index in self.leaves.items()}
        shapes |= {RETURN: ()} if settings.reward else {}
        self.moments = {
            name: Moments.of(_FIRST_COUNT, np.zeros(shape), np.ones(shape))
            for name, shape in shapes.items()
        }
        # NumPy takes an array faster than a Python float.
        self._low, self._high = np.array(-settings.clip), np.array(settings.clip)

    def count(self, name: str, batch: Array) -> None:
        self.moments[name] = self.moments[name].updated(batch)

    def scaled_obs(self, name: str, values: Array) -> Array:
        """A new float32 array."""
        _, mean, _, std = self.moments[name]
        return self._clipped((values - mean) / std).astype(np.float32)

    def scaled_reward(self, values: Array) -> Array:
        """A new float64 array."""
        return self._clipped(values / self.moments[RETURN].std)

    def state(self) -> dict[str, Any]:
        return {
            name: {"count": seen, "mean": mean.tolist(), "var": var.tolist()}
            for name, (seen, mean, var, _) in self.moments.items()
        }

    def parsed(self, state: Any) -> dict[str, Moments]:
        """New ``moments`` from a ``state``, which may have more entries than are needed here."""
        if not isinstance(state, Mapping):
            raise CheckpointError(f"expected a normalizer's state_dict(), got {state!r:.80}")
        return {name: _parsed(name, state, own.mean.shape) for name, own in self.moments.items()}

    def _clipped(self, values: Array) -> Array:
        clipped: Array = np.minimum(np.maximum(values, self._low), self._high)  # clip() is slower
        return clipped


def _parsed(name: str, state: Mapping[str, Any], shape: tuple[int, ...]) -> Moments:
    if name not in state:
        raise CheckpointError(f"the state has no statistics of {name}, only {list(state)!r:.200}")
    try:
        seen = float(state[name]["count"])
        mean, var = (np.array(state[name][key], np.float64) for key in ("mean", "var"))
    except (LookupError, TypeError, ValueError) as error:
        raise CheckpointError(f"the statistics of {name} are damaged ({summary(error)})") from None
    if not mean.shape == var.shape == shape:
        raise CheckpointError(f"the statistics of {name} have shape {mean.shape}, not {shape}")
    if not (0 < seen < math.inf and np.isfinite([mean, var]).all() and (var > -EPSILON).all()):
        raise CheckpointError(f"the statistics of {name} are damaged: a value is out of range")
    return Moments.of(seen, mean, var)
