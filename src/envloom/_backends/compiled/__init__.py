"""The compiled back end. Only ``jit``, ``native`` and ``stores`` import Numba."""
