"""The compiled back end. Only ``jit`` and ``native`` import Numba."""
