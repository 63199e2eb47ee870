"""Envs compiled with Numba. Only ``jit``, ``native`` and ``stores`` import it."""
