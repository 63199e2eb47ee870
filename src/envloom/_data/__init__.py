"""The data of a step, on its way from an env to the user.

``layout`` turns a space into flat columns. Envs write those columns into a ``table``. A call copies
them out as ``rows``. A ``step`` wraps the rows, and its ``reader`` makes each field on first use,
in the user's kind of ``arrays``.
"""
