"""Warns when two ranks of a job share a seed or a checkpoint, and so collect the same episodes.

Each rank *claims* its seeds, and the one that comes second warns. No rank waits for another, so it
does not matter which ranks make batches, or when.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import pickle
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from envloom._util import machine, ranks

_PER_CALL, _PER_PROCESS = 32, 1024  # the most seeds that are claimed
_PATIENCE = 2.0  # seconds, after which the check goes on unheeded
_RANK_BITS = 20


def warn_if_shared(env: object, seeds: Sequence[int | None]) -> None:
    """Claims the first of these seeds for this kind of env."""
    if shared := _claim(env, (seed for seed in seeds[:_PER_CALL] if seed is not None)):
        _warn(
            f"another rank of this job has also seeded {env!s:.80} with {shared[0]}, so the two "
            "will play the same episodes: give each rank its own, as in seed + rank * num_envs"
        )


def warn_if_loaded_elsewhere(env: object, *parts: Any) -> None:
    """Claims the checkpoint that has these parts, which are plain data."""
    if _claim(env, (hashlib.sha256(pickle.dumps(x)).hexdigest() for x in [parts])):
        _warn(
            f"another rank of this job has loaded the same checkpoint of {env!s:.80}, so the two "
            "will play the same episodes: have each rank save and load a file of its own"
        )


def _claim(env: object, keys: Iterable[object]) -> list[object]:
    """Returns those that another rank has claimed. Outside a job, it does not read ``keys``."""
    if _claims.has_warned or _claims.count >= _PER_PROCESS:
        return []
    distributed: Any = sys.modules.get("torch.distributed")
    if not (distributed and distributed.is_available() and distributed.is_initialized()):
        distributed = None
    if (distributed is None and not _claims.has_neighbours) or not (own := list(keys)):
        return []
    _claims.count += len(own)
    shared: list[object] = []

    def claim() -> None:
        for one in own:
            key = f"{env} {one}"
            if _claims.on_this_machine(key) or (distributed and _claims.in_group(distributed, key)):
                shared.append(one)

    # A store or a file system that has stopped answering must not stop the job.
    thread = threading.Thread(target=claim, name="envloom-seeds", daemon=True)
    thread.start()
    thread.join(_PATIENCE)
    return shared


def _warn(message: str) -> None:
    _claims.has_warned = True
    warnings.warn(message, RuntimeWarning, stacklevel=3)


class _Claims:
    """The two places where a rank claims a key. Each says whether another rank has claimed it."""

    def __init__(self) -> None:
        self.has_warned, self.count = False, 0
        self._file: int | None = None

    @functools.cached_property
    def has_neighbours(self) -> bool:
        """Whether other ranks run on this machine. A seeded reset should not pay to ask again."""
        return ranks.local() is not None or ranks.slurm_tasks() > 1

    def on_this_machine(self, key: str) -> bool:
        """Locks one byte of an empty file, in a range that belongs to the key.

        That needs no process group, and the system drops the lock when this process ends.
        """
        if machine.WINDOWS or (rank := ranks.rank()) is None:
            return False
        import fcntl

        digest = hashlib.sha256(f"{ranks.job()} {key}".encode()).digest()
        start = int.from_bytes(digest[:5]) << _RANK_BITS
        own, end = start + 1 + rank % (2**_RANK_BITS - 2), start + 2**_RANK_BITS
        with contextlib.suppress(OSError):
            if self._file is None:
                path = os.path.join(tempfile.gettempdir(), f"envloom-seeds-{os.getuid()}")
                self._file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            with contextlib.suppress(OSError):  # another process of this rank may hold it
                fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, own)
            for first, stop in ((start, own), (own + 1, end)):
                try:
                    fcntl.lockf(self._file, fcntl.LOCK_SH | fcntl.LOCK_NB, stop - first, first)
                except (BlockingIOError, PermissionError):
                    return True
                fcntl.lockf(self._file, fcntl.LOCK_UN, stop - first, first)
        return False

    def in_group(self, distributed: Any, key: str) -> bool:
        """Sets the key in the store of torch's process group, which every machine reaches."""
        # The store's host may have ended, and an older torch does not give out the store.
        with contextlib.suppress(RuntimeError, AttributeError):
            store, rank = distributed.group.WORLD.get_group_store(), str(distributed.get_rank())
            return bool(store.compare_set(f"envloom/seed/{key}", "", rank).decode() != rank)
        return False


_claims = _Claims()
