"""Joins a Ray cluster, or starts a local one that keeps to this machine."""

from __future__ import annotations

import atexit
import contextlib
import functools
import logging
import os
import secrets
import signal
import site
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import ray
from ray._private import ray_constants, services

from envloom._util.errors import UsageError, summary
from envloom._util.machine import environment, usable_cores

_lock = threading.RLock()
_local: _Local | None = None


class Membership:
    """One batch's hold on the cluster. A local Ray that envloom started ends with the last.

    Attributes:
        local: The cluster is one that envloom started.
    """

    def __init__(self) -> None:
        global _local
        with _lock:
            if _local is not None and not _local.running():  # the user has shut it down
                _local.stop()
            if not ray.is_initialized():
                try:
                    with _sigterm_kept():
                        # RAY_ADDRESS, or what `ray start` has left on this machine.
                        find: Any = services.get_ray_address_from_environment
                        if find(None, None) in (None, "local"):
                            _local = _Local()
                        else:
                            ray.init()
                except ConnectionError as error:
                    raise UsageError(f"cannot join the Ray cluster: {summary(error)}") from error
            self._job = _job()
            self._held, self.local = _local, _local is not None
            if _local is not None:
                _local.holders += 1

    def connected(self) -> bool:
        """False after ``ray.shutdown()``, when any use of Ray would start another cluster."""
        return _job() == self._job

    def release(self, may_stop: bool = True) -> None:
        with _lock:
            held, self._held = self._held, None
            if held is not None:
                held.holders -= 1
                if may_stop and not held.holders and held is _local:
                    held.stop()


class _Local:
    def __init__(self) -> None:
        self.holders = 0
        self._job: tuple[str, str] | None = None
        self._undo = undo = contextlib.ExitStack()
        try:
            home = undo.enter_context(tempfile.TemporaryDirectory(prefix="envloom-ray-"))
            # Ray read the variable that stands for this when it was imported.
            before = ray_constants.ENABLE_RAY_CLUSTER
            undo.callback(setattr, ray_constants, "ENABLE_RAY_CLUSTER", before)
            ray_constants.ENABLE_RAY_CLUSTER = False
            start = functools.partial(
                ray.init,
                "local",
                num_cpus=usable_cores(),
                include_dashboard=False,
                logging_level=logging.ERROR,
            )
            with confined(Path(home)):
                if threading.current_thread() is threading.main_thread():
                    start()
                else:  # Ray's processes die with the thread that starts them, so that one must last
                    undo.callback((keeper := ThreadPoolExecutor(1)).shutdown, wait=False)
                    keeper.submit(start).result()
            self._job = _job()
        except BaseException:
            ray.shutdown()
            undo.close()
            raise
        atexit.register(self.stop)

    def running(self) -> bool:
        return _job() == self._job

    def stop(self) -> None:
        global _local
        _local = None
        atexit.unregister(self.stop)
        with self._undo:
            if self.running():
                ray.shutdown()


@contextlib.contextmanager
def confined(home: Path) -> Iterator[None]:
    """Sets the variables under which a head node that is started now reaches loopback alone.

    Without this file in its home, it asks cloud metadata addresses who its provider is, even with
    usage statistics off. The user's own home is left as it is.
    """
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    settings = {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),  # which would follow HOME
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # no look-up of a route to a public address
        "RAY_USAGE_STATS_ENABLED": "0",
        **_token(),
    }
    with environment(settings):
        yield


@contextlib.contextmanager
def _sigterm_kept() -> Iterator[None]:
    """``ray.init`` replaces the handler, with which a training script may save before it ends."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def _token() -> dict[str, str]:
    """Ray would keep a new token in the scratch home, yet cache it for the next cluster too."""
    if {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & os.environ.keys():
        return {}
    if (path := Path.home() / ".ray" / "auth_token").exists():
        return {"RAY_AUTH_TOKEN_PATH": str(path)}
    os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)  # for good, to agree with that cache
    return {}


def _job() -> tuple[str, str] | None:
    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()
