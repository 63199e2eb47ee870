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

# Tests whose own code needs what Windows or Wine lacks, by the start of their names.
LEFT_OUT = {
    "a script that asks for workers": ["test_a_new_process_with_other_workers"],
    "a command that asks for workers": ["test_bench_of_one_back_end", "test_run_takes_a_back_end"],
    "fork": ["test_a_forked_child_sends_back", "test_threads_end_with_the_batch_and_a_forked"],
    "workers": ["test_global_generators_differ_between", "test_a_slow_reset_neither_blocks"],
    "a worker to crash": ["test_it_brings_a_batch_back_after_a_fault", "test_a_killed_worker"],
    "a worker to restart": ["test_it_repeats_on_any_layout", "test_a_restarted_worker_goes_on"],
    "Linux's measures of memory": ["test_a_containers_limits", "test_memory_is_flat"],
    "a fork, to name the generator": ["test_without_it_the_refusal_names_it"],
    "a longdouble that is longer": ["test_any_info_comes_back"],
    "an Atari state that was not made on Linux": ["test_a_stored_state_of_each_format"],
    "workers to choose from": ["test_auto_takes_threads_unless", "test_auto_gives_a_few_quick"],
    "a fallback to workers": ["test_numba_is_imported_only_for_a_kernel"],
    "Linux's layout of a PCG64": ["test_levels_are_drawn_and_seeded", "test_a_stand_in_becomes"],
    "the server to round as Windows does": [
        f"test_real_envs[connect-{name}" for name in ("Pendulum", "LunarLander", "Hopper")
    ],
    "affinity": ["test_such_a_batch_can_be_saved_after_an_interrupt"],
    "a terminal": ["test_run_shows_a_bar", "test_there_is_a_bar_on_a_terminal"],
    "a fork, to see a faked version of MuJoCo": ["test_mujoco[Pusher-v4]"],
    "envloom to be installed": ["test_version", "test_the_command"],
}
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


def pytest_collection_modifyitems(config, items):
    for module in {item.module for item in items if hasattr(item.module, "START")}:
        module.START = "auto"  # in place of "fork"
    left_out = tuple(itertools.chain(*LEFT_OUT.values()))
    config.hook.pytest_deselected(items=[x for x in items if x.name.startswith(left_out)])
    items[:] = [x for x in items if not x.name.startswith(left_out)]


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
