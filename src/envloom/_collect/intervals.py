"""95% confidence intervals for a mean return, and for the difference of two means."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from envloom._data.layout import Array


class Spread(NamedTuple):
    """The variance of an estimate, and its degrees of freedom."""

    variance: float
    freedom: float


def spread_of_mean(values: Array, groups: Array) -> Spread:
    """The clustered variance of the mean, in which the values of one group count as one sample.

    If all values are in one group, the mean describes only that group, and each value counts.
    """
    kinds, group = np.unique(groups, return_inverse=True)
    with np.errstate(invalid="ignore"):  # an infinite return gives NaN
        errors = values - values.mean()
    if len(kinds) > 1:
        errors = np.bincount(group, errors)
    count = len(errors)
    if count < 2:
        return Spread(math.inf, 1)
    return Spread(float(errors @ errors) * count / (count - 1) / len(values) ** 2, count - 1)


def spread_of_difference(a: Spread, b: Spread) -> Spread:
    """The spread of the difference of two independent estimates, by Welch's rule."""
    variance = a.variance + b.variance
    if not 0 < variance < math.inf:
        return Spread(variance, 1)
    return Spread(variance, 1 / sum((s.variance / variance) ** 2 / s.freedom for s in (a, b)))


def interval(estimate: float, spread: Spread) -> tuple[float, float]:
    """The low and high ends of the 95% interval."""
    margin = _t_quantile(spread.freedom) * math.sqrt(spread.variance)
    return estimate - margin, estimate + margin


def _t_quantile(freedom: float) -> float:
    """The 97.5% quantile of Student's t, to six digits. SciPy is too heavy to need for this.

    With t = sqrt(freedom) tan(angle), the density of the angle is proportional to
    cos(angle)^(freedom - 1), which is integrated here by the midpoint rule.
    """
    edges = np.linspace(0, min(math.pi / 2, 10 / math.sqrt(freedom)), 20_001)
    mass = np.cumsum([0, *np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1)])
    return math.sqrt(freedom) * math.tan(np.interp(0.95 * mass[-1], mass, edges))
