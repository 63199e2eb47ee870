"""Runs a user's script in a process of its own, and sees what it leaves behind."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

ENVIRONMENT = {**os.environ, "PYTHONPATH": str(Path(__file__).parent)}


@contextlib.contextmanager
def started(folder, source):
    path = folder / "script.py"
    path.write_text(textwrap.dedent(source))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, path]
    group = {} if sys.platform == "win32" else {"process_group": 0}
    with subprocess.Popen(command, cwd=folder, env=ENVIRONMENT, **group, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def output_of(folder, source):
    with started(folder, source) as process:
        out, err = process.communicate(timeout=120)
    assert process.returncode == 0, err
    return out.strip()


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def all_end(pids, seconds=10):
    deadline = time.monotonic() + seconds
    while any(map(alive, pids)) and time.monotonic() < deadline:
        time.sleep(0.01)
    return not any(map(alive, pids))


def kill(envs, worker=0, how=None):
    pid = envs.worker_pids[worker]
    os.kill(pid, how or signal.SIGKILL)
    assert all_end([pid])
