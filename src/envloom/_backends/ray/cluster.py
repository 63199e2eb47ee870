"""Joins a Ray cluster, or starts a local one that keeps to this machine."""

from __future__ import annotations

import atexit
import contextlib
import functools
import inspect
import logging
import os
import secrets
import signal
import site
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import ray

from envloom._util.affinity import unbound
from envloom._util.errors import UsageError, summary
from envloom._util.machine import environment, usable_cores

_lock = threading.RLock()
_local: _LocalRay | None = None


class ClusterLease:
    """One batch's use of the cluster. A Ray that envloom started ends with its last lease.

    Attributes:
        local: The cluster is one that envloom started.
    """

    def __init__(self) -> None:
        global _local
        with _lock:
            if _local is not None and _local.job != _job():  # the user has shut it down
                _local.stop()
            if not ray.is_initialized():
                try:
                    with _sigterm_kept():
                        find_address, constants = _ray_internals()
                        if find_address() in (None, "local"):
                            _local = _LocalRay(constants)
                        else:
                            ray.init()
                except ConnectionError as error:
                    raise UsageError(f"cannot join the Ray cluster: {summary(error)}") from error
            self._job = _job()
            self._held, self.local = _local, _local is not None
            if _local is not None:
                _local.leases += 1

    def connected(self) -> bool:
        """False after ``ray.shutdown()``, when any use of Ray would start another cluster."""
        return _job() == self._job

    def release(self, may_stop: bool = True) -> None:
        with _lock:
            held, self._held = self._held, None
            if held is not None:
                held.leases -= 1
                if may_stop and not held.leases and held is _local:
                    held.stop()


class _LocalRay:
    """A Ray that envloom has started on this machine."""

    def __init__(self, ray_constants: Any) -> None:
        self.leases = 0
        self._undo = undo = contextlib.ExitStack()
        try:
            home = undo.enter_context(tempfile.TemporaryDirectory(prefix="envloom-ray-"))
            # The variable that `confined` sets comes too late here: Ray read it on import.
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
            with confined(Path(home)), unbound():
                if threading.current_thread() is threading.main_thread():
                    start()
                else:  # Ray's processes die with the thread that starts them, so that one must last
                    undo.callback((thread := ThreadPoolExecutor(1)).shutdown, wait=False)
                    thread.submit(start).result()
            self.job = _job()
        except BaseException:
            ray.shutdown()
            undo.close()
            raise
        atexit.register(self.stop)

    def stop(self) -> None:
        global _local
        _local = None
        atexit.unregister(self.stop)
        with self._undo:
            if self.job == _job():
                ray.shutdown()


def through_client() -> bool:
    """Whether this process uses Ray Client, and so may be outside the cluster's network."""
    try:
        return bool(ray.util.client.ray.is_connected())  # type: ignore[no-untyped-call]
    except AttributeError:  # a version without Ray Client
        return False


def _ray_internals() -> tuple[Callable[[], str | None], Any]:
    """The private parts of Ray, which are needed only if the user has not called ``ray.init``.

    Returns:
        A function that gives the address from ``RAY_ADDRESS`` or from ``ray start``, if there is
        one; and the module that holds ``ENABLE_RAY_CLUSTER``.
    """
    try:
        from ray._private import ray_constants
        from ray._private.ray_constants import ENABLE_RAY_CLUSTER  # noqa: F401
        from ray._private.services import get_ray_address_from_environment as find

        inspect.signature(find).bind(None, None)
    except (ImportError, TypeError) as error:
        raise UsageError(
            f"envloom cannot find or start a cluster with Ray {ray.__version__} "
            f"({summary(error)}): call ray.init() before you make the envs"
        ) from error
    return functools.partial(find, None, None), ray_constants  # type: ignore[arg-type]


@contextlib.contextmanager
def confined(home: Path) -> Iterator[None]:
    """Sets the variables under which a head node that is started now reaches loopback alone.

    Unless its home holds a bootstrap file, it asks cloud metadata addresses who its provider is,
    even with usage statistics off. The user's own home is left as it is.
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
    """Undoes ``ray.init``'s change of the SIGTERM handler, in which a script may save its run."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def _token() -> dict[str, str]:
    """The variables that give Ray its token.

    Left alone, Ray would write a new token into the scratch home, and cache it. The next cluster
    would then have another token than this process.
    """
    if {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & os.environ.keys():
        return {}
    if (path := Path.home() / ".ray" / "auth_token").exists():
        return {"RAY_AUTH_TOKEN_PATH": str(path)}
    os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)  # never undone, as the cache is not
    return {}


def _job() -> tuple[str, str] | None:
    """Tells one call of ``ray.init`` from the next."""
    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()
