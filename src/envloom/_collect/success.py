"""The share of an evaluation's episodes that succeeded, and its 95% interval."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from envloom._data.layout import Array
from envloom._data.values import as_numbers
from envloom._util.errors import BadValue

_KEYS = ("is_success", "success")
_Z = 1.959963984540054  # the normal distribution's 97.5% quantile


def successes(episodes: Iterable[Iterable[Mapping[str, Any]]]) -> Array | None:
    """For each episode, the share of its agents that succeeded, or ``None`` if no info says.

    An agent whose info does not say has failed.
    """
    verdicts = [list(map(_verdict, infos)) for infos in episodes]
    is_known = any(verdict is not None for own in verdicts for verdict in own)
    return np.array([own.count(True) / len(own) for own in verdicts]) if is_known else None


def wilson_interval(share: float, groups: Array) -> tuple[float, float]:
    """Unlike Student's, it stays between 0 and 1, and has a width when every episode succeeds.

    The episodes of one group count as one sample, unless all are in one group.
    """
    sizes = np.unique(groups, return_counts=True)[1]
    samples = len(groups) ** 2 / float(sizes @ sizes) if len(sizes) > 1 else len(groups)
    pull = _Z**2 / samples
    margin = math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    low, high = ((share + pull / 2 + side) / (1 + pull) for side in (-margin, margin))
    return low if share > 0 else 0.0, high if share < 1 else 1.0


def _verdict(info: Mapping[str, Any]) -> bool | None:
    """Only one number is a verdict. A list or a dict under such a key means something else."""
    for key in _KEYS:
        if key in info:
            with contextlib.suppress(BadValue):
                if (value := as_numbers(info[key], key)).size == 1:
                    return bool(value.item() > 0)
    return None
