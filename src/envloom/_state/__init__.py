"""Saves the state of one env, gives it to a new instance, and checks that the two are alike.

Most envs cannot be pickled. So an env is described by a *restore point*, which holds its plain
attributes at some moment, and by a *journal* of what it was told since. A new instance is put at
the restore point and replays the journal. Checkpoints and restarts both work this way. This package
has the pieces; ``_runner`` applies them to live envs, and ``_batch.checkpoint`` to a whole batch.

What is recorded:

- ``history``: the types, ``RestorePoint`` and ``History``.
- ``journal``: each env's actions and other changes since its restore point.
- ``sketch``: a cheap, unverified restore point, which leaves a save less to replay.

Copying an env:

- ``walk``: lists the attributes of an env and its wrappers. The other modules start from this.
- ``attributes``: captures those that are plain data. ``restore`` sets them on another instance.
- ``own_state``: calls an env's own ``get_state`` and ``set_state``.
- ``handles``: finds the attributes that must not be copied, such as a process id.

Checking the copy:

- ``fingerprint``: hashes any value, so that what cannot be copied can still be compared.
- ``compare``: finds the attributes in which two instances differ.
- ``set_order``: notices a set whose order no copy would keep.
- ``global_generators``: notices draws from ``random``, ``np.random`` and torch.
- ``scratch_files``: keeps the second instance, which tests a save, from changing the user's files.

The checkpoint as a whole:

- ``checkpoint_file``: its bytes, version and checksum.
- ``identity``: the settings that the saving batch and the loading batch must share.

Throughout, a ``stack`` lists an env's *layers*: its wrappers, outermost first, and then the env.
"""
