"""The compiled back end: a kernel steps all the envs, in the caller's process.

``choice`` decides whether a batch can use it, and ``backend`` is the back end itself. ``resets``
has the seeds, levels and options, and ``levels`` draws levels in compiled code. All other work is
done on the real envs of ``reference_envs``, except for the checkpoints that ``untouched`` can make.
"""
