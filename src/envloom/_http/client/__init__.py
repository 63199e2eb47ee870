"""The client behind ``connect``, which makes a served batch a ``VecEnv``. It needs no extra."""
