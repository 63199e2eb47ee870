"""The only way in which the tests and the benchmark start Ray, so that it reaches loopback alone.

By default a head node asks cloud metadata addresses who its provider is, and every node looks up a
route to a public address. `python tests/support/ray_sandbox.py ARGUMENTS` runs Python with those
turned off, a scratch home and, where the system allows one, a network namespace of its own.
"""

import contextlib
import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

_INSIDE = "ENVLOOM_RAY_SANDBOX"  # its value is "namespace", or "settings" where there is none
_BOOTSTRAP = "ray_bootstrap_config.yaml"
_SETTINGS = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
_SET_FLAGS, _UP = 0x8914, 1  # SIOCSIFFLAGS, IFF_UP


def inside():
    return _INSIDE in os.environ


def run(*arguments, **options):
    """`subprocess.run` of Python with these arguments, in the sandbox."""
    unshare = ["unshare", "-n"]
    allowed = (
        shutil.which("unshare")
        and not subprocess.run([*unshare, "true"], capture_output=True).returncode
    )
    # Not under pytest's folder: the path of a Unix socket must be short.
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as home:
        Path(home, _BOOTSTRAP).write_text("provider: {type: local}\n")
        kept = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("RAY_", "PYTEST_")) and not name.lower().endswith("_proxy")
        }
        own = {"HOME": home, "RAY_TMPDIR": home, _INSIDE: "namespace" if allowed else "settings"}
        command = [*(unshare if allowed else []), sys.executable, __file__, *map(str, arguments)]
        return subprocess.run(command, env=kept | _SETTINGS | own, **options)


def require():
    """Call this before anything that may start Ray."""
    assert inside(), "start this through tests/support/ray_sandbox.py"
    assert (Path.home() / _BOOTSTRAP).exists()
    assert _SETTINGS.items() <= os.environ.items()
    if os.environ[_INSIDE] == "namespace":
        assert [name for _, name in socket.if_nameindex()] == ["lo"]


@contextlib.contextmanager
def two_nodes(cpus, **system_config):
    """A cluster that this process has joined. Its nodes have the resources "head" and "other"."""
    require()
    import ray
    from ray.cluster_utils import Cluster

    cluster = Cluster(enable_token_auth=False)
    try:
        head = {"include_dashboard": False, "no_monitor": True, "_system_config": system_config}
        cluster.add_node(num_cpus=cpus, resources={"head": 100}, **head)
        cluster.add_node(num_cpus=cpus, resources={"other": 100})
        ray.init(address=cluster.address, logging_level="ERROR", log_to_driver=False)
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()


if __name__ == "__main__":
    if not inside():
        sys.exit(run(*sys.argv[1:]).returncode)
    require()
    if os.environ[_INSIDE] == "namespace":  # whose loopback starts down
        with socket.socket() as control:
            fcntl.ioctl(control, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
