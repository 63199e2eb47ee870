"""Kernels: env steps that Numba compiles into a loop over a whole batch.

``kernel`` declares one. ``jit`` compiles ``loop`` around it, and ``state_arrays`` holds the envs
and calls that loop. A built-in kernel is a ``stock.Stock``, which stands in for a real env's step.
``families`` finds it, ``probe`` tries it, and ``runner`` uses it in the step loop of any back end.
``scaler`` normalises the rows of such a batch. Only ``jit`` and ``numba_internals`` import Numba.
"""
