"""Kernels: envs whose ``reset`` and ``step`` Numba compiles into a loop over a whole batch.

``kernel`` declares one, and ``classic`` has the built-in ones. ``jit`` compiles ``loop`` around a
kernel, and ``state_arrays`` holds the envs and calls that loop. ``bindings`` copies state between a
compiled env and a Gymnasium env. Only ``jit`` and ``numba_internals`` import Numba.
"""
