"""The result of ``Splits.evaluate``, with how much worse a policy does on unseen levels."""

from __future__ import annotations

from dataclasses import dataclass

from envloom._collect.evaluate import Evaluation, spread_of
from envloom._collect.intervals import interval, spread_of_difference


@dataclass(frozen=True, eq=False, repr=False)
class SplitsEvaluation:
    """The result of `Splits.evaluate`: a policy's score on each split, and the gap between them.

    Attributes:
        train: The `Evaluation` on the training levels.
        valid: The `Evaluation` on the validation levels.
        test: The `Evaluation` on the test levels.

    Example:
        >>> sizes = {"train": 6, "valid": 2, "test": 4}
        >>> with envloom.make_splits("CartPole-v1", 2, **sizes, backend="serial") as splits:
        ...     result = splits.evaluate(lambda step: step.obs[:, 2] > 0)
        >>> len(result.train), len(result.test)
        (6, 4)
        >>> result.gap == result.train.mean - result.test.mean
        True
    """

    train: Evaluation
    valid: Evaluation
    test: Evaluation

    @property
    def gap(self) -> float:
        """The generalisation gap: the mean return on `train` minus that on `test`."""
        return self.train.mean - self.test.mean

    @property
    def gap_ci95(self) -> tuple[float, float]:
        """The low and high ends of Welch's 95% confidence interval for `gap`."""
        return interval(self.gap, spread_of_difference(spread_of(self.train), spread_of(self.test)))

    def __repr__(self) -> str:
        low, high = self.gap_ci95
        means = ", ".join(f"{name}={split.mean:.5g}" for name, split in vars(self).items())
        return f"SplitsEvaluation({means}, gap={self.gap:.5g}, gap_ci95=({low:.5g}, {high:.5g}))"
