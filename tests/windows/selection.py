"""A pytest plugin that says which tests run on Windows. `under_wine.py` loads it."""

import contextlib
import itertools
import os
import sys
import urllib.parse
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]
sys.path.insert(0, str(TESTS / "support"))

import serving  # noqa: E402

FILES = [
    "windows",
    "adapters",
    "cli",
    "collect",
    "data",
    "kernels",
    "multi",
    "runner",
    "util",
    "backends/test_compiled_batch.py",
    "backends/test_conformance.py",
    "backends/test_conformance_compiled.py",
    "batch/test_calls.py",
    "batch/test_checkpoints.py",
    "batch/test_infos_and_masks.py",
    "batch/test_make.py",
    "batch/test_normalize.py",
    "batch/test_snapshots.py",
    "envs/test_atari.py",
    "envs/test_family.py",
    "envs/test_isolate_random.py",
    "envs/test_old_gym.py",
    "http/test_serve_connect.py",
    "render/test_record.py",
    "state/test_saves_only_read.py",
    "state/test_set_order.py",
]

# A test is skipped once envloom has refused, in these words, something that it asks for.
REFUSALS = {
    "which envloom does not have on Windows": "it needs workers",
    'start="fork" needs Linux': "it needs workers",
    "Procgen engine is built for": "it needs Procgen",
    # These come from a test's own code, which reaches for a worker or sends a path to Linux.
    "has no attribute 'register_at_fork'": "it needs workers",
    "has no attribute 'SIGKILL'": "it needs workers",
    "NotImplementedError: cannot instantiate": "it shares a file with the server",
}


def pytest_configure(config):
    if config.args_source is not pytest.Config.ArgsSource.ARGS:
        config.args = [str(TESTS / name) for name in FILES]
    serving.running = _linux_server


def pytest_collection_modifyitems(items):
    for module in {item.module for item in items if hasattr(item.module, "START")}:
        module.START = "auto"  # in place of "fork"
    for item in items:
        if mark := item.get_closest_marker("needs_linux"):
            item.add_marker(pytest.mark.skip(f"it needs {mark.args[0]}"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except BaseException as error:
        for words, reason in REFUSALS.items():
            if any(words in str(cause) for cause in _chain(error)):
                pytest.skip(reason)
        raise


pytest_runtest_setup = pytest_runtest_call


def _chain(error):
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


class _Elsewhere(serving.Server):
    def __init__(self):
        self.url, self.folder = os.environ["SERVER_URL"], Path(os.environ["SERVER_FOLDER"])
        self.port, self.token = urllib.parse.urlsplit(self.url).port, None
        self._numbers = itertools.count()


def _linux_server(folder, *flags, token=None):
    if token or flags != ("--workers", "1"):
        pytest.skip("it needs a server of its own")
    return contextlib.nullcontext(_Elsewhere())
