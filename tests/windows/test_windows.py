"""What envloom does where there are no workers. On Linux, it is told that it is on Windows."""

import os
import warnings

import psutil
import pytest
from envs import Counter
from originals import Originals

import envloom
from envloom import CheckpointError, UsageError
from envloom._util import machine


@pytest.fixture(autouse=True)
def windows(monkeypatch):
    monkeypatch.setattr(machine, "WINDOWS", True)


@pytest.mark.parametrize("arguments", [{"backend": "process"}, {"backend": "ray"}, {"timeout": 5}])
def test_what_needs_workers_is_refused(arguments):
    with pytest.raises(UsageError, match=f"{next(iter(arguments))}.*on Windows.*WSL"):
        envloom.make_vec(Counter, 2, **arguments)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({}, None),
        ({"workers": 2}, "workers=2 has no effect"),
        ({"on_fault": "restart"}, "cannot survive a crash"),
        ({"worker_init": os.getpid}, "worker_init runs here"),
        ({"backend": "serial", "workers": 2, "on_fault": "restart"}, None),
    ],
)
def test_python_envs_run_here_and_an_argument_that_means_less_is_named(arguments, words):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with envloom.make_vec(Counter, 2, **arguments) as envs:
            envs.reset()
            assert envs.step([0, 0]).obs.tolist() == [[1], [1]]
            assert envs.describe()["backend"] == "serial"
    assert [words in str(x.message) for x in caught] == ([True] if words else [])


@pytest.mark.parametrize(
    ("arguments", "backend"), [({"workers": 2}, "threads"), ({"workers": 1}, "serial")]
)
def test_a_kernel_that_would_take_workers_takes_threads(arguments, backend):
    with envloom.make_vec("Hopper-v5", 4, **arguments) as envs:
        assert envs.describe()["backend"] == backend
        real = Originals("Hopper-v5", 4)
        real.reset(envs)
        real.play(envs, 30)


def test_a_new_interpreter_verifies_a_save_and_ends_with_it(tmp_path):
    before = psutil.Process().children()
    with envloom.make_vec(Counter, 2) as envs:
        envs.reset()
        envs.step([0, 0])
        envs.save(tmp_path / "envs")
        envs.step([0, 0])
        envs.load(tmp_path / "envs")
        assert envs.step([0, 0]).obs.tolist() == [[2], [2]]
    assert psutil.Process().children() == before


def test_a_crash_in_the_verification_refuses_the_save_and_the_batch_goes_on():
    home = os.getpid()

    class Homesick(Counter):
        def step(self, action):
            if os.getpid() != home:
                os._exit(7)
            return super().step(action)

    with envloom.make_vec(Homesick) as envs:
        envs.reset()
        envs.step([0])
        with pytest.raises(CheckpointError, match=r"env 0 .*exited with code 7"):
            envs.state_dict()
        assert envs.step([0]).obs.tolist() == [[2]]
