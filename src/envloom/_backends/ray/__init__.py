"""The Ray back end: the same worker processes, each under an actor on some node of a cluster.

- In the caller: ``backend``, its ``pool``, and the ``actors`` that it starts on a ``cluster`` with
  the ``options`` and ``resources`` that the user asked for.
- On a node: the actor in ``relay``, which runs one worker of the process back end.
- Between them: ``messages``, which travel over ``links``.
"""
