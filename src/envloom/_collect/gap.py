"""The result of ``Splits.evaluate``, with how much worse a policy does on unseen levels."""

from __future__ import annotations

from dataclasses import dataclass

from envloom._collect.evaluate import Evaluation, spread_of
from envloom._collect.intervals import interval, spread_of_difference


@dataclass(frozen=True, eq=False, repr=False)
class SplitsEvaluation:
    """An ``Evaluation`` for each split."""

    train: Evaluation
    valid: Evaluation
    test: Evaluation

    @property
    def gap(self) -> float:
        """The generalisation gap: the mean on ``train`` less that on ``test``."""
        return self.train.mean - self.test.mean

    @property
    def gap_ci95(self) -> tuple[float, float]:
        """The low and high ends of Welch's interval for ``gap``."""
        return interval(self.gap, spread_of_difference(spread_of(self.train), spread_of(self.test)))

    def __repr__(self) -> str:
        low, high = self.gap_ci95
        means = ", ".join(f"{name}={split.mean:.5g}" for name, split in vars(self).items())
        return f"SplitsEvaluation({means}, gap={self.gap:.5g}, gap_ci95=({low:.5g}, {high:.5g}))"
