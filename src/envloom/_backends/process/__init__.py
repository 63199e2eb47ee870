"""The process back end: envs in worker processes, which write their rows to shared memory.

- In the caller: ``backend``, its ``pool``, a ``handle`` on each worker, and ``openmp``.
- In a worker: the loop in ``worker``, which runs the ``commands``.
- Between them: a ``mailbox`` for whole steps, and pipes (``wire``, ``descriptors``) for all
  else. Both sides wait by ``spinning``.
- Starting a worker: ``launch`` asks ``fork_safety`` which way to take. A fork comes from the
  ``template``, after ``fork_cleanup``. A fresh interpreter is sent a ``payload``, which holds the
  ``registry`` of env ids and the ``module_settings``.
- ``trial_process`` is a throw-away process in which a save is verified, for any back end. It is a
  ``trial_worker``, or on Windows a ``trial_interpreter``.

Windows loads only ``openmp``, ``trial_interpreter`` and what that imports, such as ``commands``.
"""
