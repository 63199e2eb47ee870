"""``Splits.evaluate``: a policy on each split, and how much worse it does on unseen levels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from envloom._batch.vec_env import VecEnv
from envloom._collect.decision import Policy, check_policy
from envloom._collect.evaluate import Evaluation, play
from envloom._collect.intervals import interval, spread_of_difference

if TYPE_CHECKING:
    from envloom._collect.splits import Splits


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
        return interval(self.gap, spread_of_difference(self.train._spread(), self.test._spread()))

    def __repr__(self) -> str:
        low, high = self.gap_ci95
        means = ", ".join(f"{name}={split.mean:.5g}" for name, split in vars(self).items())
        return f"SplitsEvaluation({means}, gap={self.gap:.5g}, gap_ci95=({low:.5g}, {high:.5g}))"


def evaluate_splits(
    splits: Splits,
    policy: Policy,
    episodes: int | None,
    seed: int,
    max_steps: int | None,
    progress: bool,
) -> SplitsEvaluation:
    check_policy(policy)

    def on(envs: VecEnv, name: str) -> Evaluation:
        return play(envs, policy, episodes, seed, None, max_steps, progress, f"evaluating {name}")

    valid, test = on(splits.valid, "valid"), on(splits.test, "test")
    # In a batch of their own, so that training goes on from where it stands.
    with splits._builders["train"].build() as twin:
        if "train" in splits._built:
            _copy_standing(splits.train, twin)
        return SplitsEvaluation(on(twin, "train"), valid, test)


def _copy_standing(source: VecEnv, twin: VecEnv) -> None:
    """Gives ``twin`` the reset options and the attributes that the user has set on ``source``."""
    standing, every = source._session.standing, source._ledger.every
    twin._session.set_options(None, standing.options)
    for env_id, attributes in standing.attributes.items():
        for name, value in attributes.items():
            twin._session.ask("set", every[[env_id]], name, value)
