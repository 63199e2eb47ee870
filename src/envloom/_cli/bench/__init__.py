"""``envloom bench``, and the timing code that it shares with ``benchmarks/``."""
