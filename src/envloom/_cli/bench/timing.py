"""Compares the speed of several loops over envs.

The loops take turns, each running for a short *window* of time in every round. A change in the
machine's speed then affects all of them alike, and cancels out of their ratios.
"""

from __future__ import annotations

import contextlib
import itertools
import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from envloom._util.errors import EnvError, UsageError, summary

# Steps some envs for the given seconds, and returns their rate in env steps per second.
Window: TypeAlias = Callable[[float], float]
# Builds the envs when it is entered, and closes them when it is left.
Loop: TypeAlias = AbstractContextManager[Window]


def timed(step: Callable[[Any], object], batches: list[Any], num_envs: int) -> Window:
    """A window that calls ``step`` with one batch of actions after another."""
    actions = itertools.cycle(batches)

    def window(seconds: float) -> float:
        count, start = 0, time.perf_counter()
        while True:
            step(next(actions))
            count += num_envs
            elapsed = time.perf_counter() - start
            if elapsed >= seconds:
                return count / elapsed

    return window


@dataclass
class Results:
    """What ``compare`` measured, by the name of each loop."""

    rates: dict[str, list[float]] = field(default_factory=dict)  # one for each round
    failures: dict[str, str] = field(default_factory=dict)  # why a loop could not run

    def rate(self, name: str) -> float:
        return statistics.median(self.rates[name])

    def ratios(self, name: str, other: str) -> list[float]:
        """The rate of ``name`` divided by that of ``other``, in each round."""
        return [a / b for a, b in zip(self.rates[name], self.rates[other], strict=True)]

    def ratio(self, name: str, other: str) -> float:
        return statistics.median(self.ratios(name, other))


def compare(
    loops: Mapping[str, Loop],
    rounds: int,
    seconds: float,
    after_round: Callable[[], object] = lambda: None,
) -> Results:
    """Opens and warms up every loop, and then times one window of each in every round.

    If another library cannot run the env, that goes into ``failures``. envloom's errors are raised.
    """
    results = Results()
    with contextlib.ExitStack() as stack:
        windows = {}
        for name, loop in loops.items():
            try:
                window = stack.enter_context(loop)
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
