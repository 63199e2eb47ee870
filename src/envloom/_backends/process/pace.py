"""How long to spin before sleeping.

A sleeping process takes some 50 us to wake, as long as five CartPole steps. So each side first
spins, yielding its core at every turn. But a yield to a process that never yields back, such as
another job or an OpenMP thread that waits by spinning, loses the core for milliseconds, whereas a
sleeper is woken ahead of it. So a side that finds itself late stops spinning for a while.
"""

from __future__ import annotations

import time

clock = time.perf_counter_ns  # one clock for all processes

_SPIN = 2_000_000
LATE = 500_000
_SHORTEST_REST, _LONGEST_REST = 4_000_000, 1_000_000_000


class Pace:
    """All times are nanoseconds of ``clock``.

    Attributes:
        resting_until: Until then, this side does not spin.
    """

    def __init__(self) -> None:
        self.resting_until = 0
        self._rest = _SHORTEST_REST

    def deadline(self, now: int) -> int:
        """When to stop spinning; 0 for not at all."""
        return now + _SPIN if now > self.resting_until else 0

    def noticed(self, ready_since: int) -> None:
        """After a spin that ended in news, which had been there since the given time."""
        now = clock()
        if now - ready_since > LATE:
            again = now - self.resting_until < 5 * _SHORTEST_REST
            self._rest = min(4 * self._rest, _LONGEST_REST) if again else _SHORTEST_REST
            self.resting_until = now + self._rest
