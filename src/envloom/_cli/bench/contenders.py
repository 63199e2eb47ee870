"""The names that ``benchmarks/serving.py`` imports."""

from envloom._cli.bench.loops import envloom_batch
from envloom._cli.bench.policies import action_batches
from envloom._cli.bench.timing import Window, timed

__all__ = ["Window", "action_batches", "envloom_batch", "timed"]
