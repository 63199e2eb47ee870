"""Times contenders in alternating windows, so that a change in the machine's pace hits all."""

from __future__ import annotations

import contextlib
import statistics
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from envloom._cli.bench.contenders import Window
from envloom._util.errors import EnvError, UsageError, summary


@dataclass
class Results:
    rates: dict[str, list[float]] = field(default_factory=dict)  # env steps a second, per round
    failures: dict[str, str] = field(default_factory=dict)  # peers that cannot run this env

    def rate(self, name: str) -> float:
        return statistics.median(self.rates[name])

    def ratios(self, name: str, other: str) -> list[float]:
        """Round by round."""
        return [a / b for a, b in zip(self.rates[name], self.rates[other], strict=True)]

    def ratio(self, name: str, other: str) -> float:
        return statistics.median(self.ratios(name, other))


def race(
    contenders: Mapping[str, AbstractContextManager[Window]],
    rounds: int,
    seconds: float,
    after_round: Callable[[], object] = lambda: None,
) -> Results:
    """Opens them all, warms each up, then gives each one window per round."""
    results = Results()
    with contextlib.ExitStack() as stack:
        windows = {}
        for name, contender in contenders.items():
            try:
                window = stack.enter_context(contender)
                window(seconds / 2)
            except (EnvError, UsageError):
                raise
            except Exception as error:
                results.failures[name] = summary(error).splitlines()[0]
            else:
                windows[name] = window
                results.rates[name] = []
        for _ in range(rounds):
            for name, window in windows.items():
                results.rates[name].append(window(seconds))
            after_round()
    return results
