"""Counts the episodes that end in a run, and their returns, for one agent or by group."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from envloom._cli.common import ByGroup
from envloom._data.step import Step
from envloom._multi.agents import Steps


class Returns:
    """``episodes`` counts those of envs. A group's mean is over the episodes of its agents."""

    def __init__(self) -> None:
        self.episodes = 0
        self._own = _Mean()
        self._groups: dict[str, _Mean] = {}

    def add(self, step: Step | Steps) -> int:
        """Returns how many envs have ended an episode in this step."""
        if isinstance(step, Step):
            ended = self._own.add(step)
        else:
            ends = [self._groups.setdefault(name, _Mean()).add(own) for name, own in step.items()]
            ended = ended_envs(step) if any(ends) else 0
        self.episodes += ended
        return ended

    def mean(self, form: Callable[[float | None], Any] = lambda mean: mean) -> Any:
        """``form`` of the mean return, or of each group's. With no episode, that is ``None``."""
        if not self._groups:
            return form(self._own.value())
        return ByGroup({name: form(own.value()) for name, own in self._groups.items()})


def ended_envs(steps: Steps) -> int:
    """The number of envs whose last agent has ended in this step."""
    return len({i for own in steps.values() for i in own.env_id[own.env_done].tolist()})


class _Mean:
    def __init__(self) -> None:
        self._total, self._count = 0.0, 0

    def add(self, step: Step) -> int:
        if not step.episode_over.any():
            return 0
        returns = step.episode_return[step.episode_over]
        self._total += float(returns.sum())
        self._count += len(returns)
        return len(returns)

    def value(self) -> float | None:
        return self._total / self._count if self._count else None
