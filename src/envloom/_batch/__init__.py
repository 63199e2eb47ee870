"""``make_vec``, ``VecEnv`` and ``Env``, and what the caller keeps about each env."""
