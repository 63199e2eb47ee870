"""``connect``: a served batch as a ``VecEnv``."""
