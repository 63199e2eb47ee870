"""The caller's OpenMP threads sleep while workers step, and the user's program cannot tell."""

import sys

import pytest
from scripts import output_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

# With this policy the threads spin for minutes, so one that sleeps has been put to sleep.
SCRIPT = """
    import os, signal, threading, time
    os.environ.update(OMP_WAIT_POLICY="active", OMP_NUM_THREADS="2", OPENBLAS_NUM_THREADS="1")
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    import gymnasium, psutil
    import envloom

    def spinning(pid):
        others = [psutil.Process(t.id) for t in psutil.Process(pid).threads() if t.id != pid]
        return sum(thread.status() == psutil.STATUS_RUNNING for thread in others)

    class Spy(gymnasium.Env):
        observation_space = gymnasium.spaces.Discrete(9)
        action_space = gymnasium.spaces.Discrete(2)
        caller = os.getpid()

        def reset(self, *, seed=None, options=None):
            return 0, {}

        def step(self, action):
            if action:
                os.kill(self.caller, signal.SIGUSR1)
            time.sleep(0.005)
            return spinning(self.caller), 0.0, False, False, {}

    def learn():
        import torch
        values = torch.rand(2**18, generator=torch.Generator().manual_seed(0))
        return values.exp().sum().item(), torch.get_num_threads()

    def settings():
        threads = psutil.Process().threads()
        return dict(os.environ), {frozenset(os.sched_getaffinity(t.id)) for t in threads}

    def step_until_parked(envs, step=None):
        for _ in range(2000):
            result = learn()
            if not (step or envs.step)([0, 0]).obs.any():
                return result
        raise AssertionError("the threads never slept")
"""


@pytest.mark.parametrize("first", ["torch", "the batch"])
def test_they_sleep_in_a_step_and_all_is_as_before_afterwards(tmp_path, first):
    source = f"""
    if {first == "torch"}:
        learn()
    with envloom.make_vec(Spy, 2) as envs:
        envs.reset()
        before = learn(), settings()
        assert step_until_parked(envs) == before[0]
        assert step_until_parked(envs, lambda a: envs.send(a) or envs.recv()) == before[0]
        assert (learn(), settings()) == before
    assert (learn(), settings()) == before
    time.sleep(0.1)
    print(before[0][1], spinning(os.getpid()))
    """
    assert output_of(tmp_path, SCRIPT + source) == "2 1"


def test_a_signal_handler_may_use_torch_and_raise_while_they_sleep(tmp_path):
    source = """
    def handler(*_):
        learn()
        raise KeyboardInterrupt

    signal.signal(signal.SIGUSR1, handler)
    before = learn()
    with envloom.make_vec(Spy, 2) as envs:
        for _ in range(3):
            envs.reset()
            step_until_parked(envs)
            try:
                envs.step([1, 0])
            except KeyboardInterrupt:
                print(learn() == before)
    """
    assert output_of(tmp_path, SCRIPT + source).split() == ["True"] * 3


def test_the_batch_moves_between_threads_and_torch_changes_its_count(tmp_path):
    source = """
    import torch

    with envloom.make_vec(Spy, 2) as envs:
        envs.reset()
        before = step_until_parked(envs)
        thread = threading.Thread(target=lambda: [envs.step([0, 0]) for _ in range(20)])
        thread.start()
        thread.join()
        assert step_until_parked(envs) == before
        for count in (1, 3, 2):
            torch.set_num_threads(count)
            for _ in range(20):
                envs.step([0, 0])
                assert learn()[1] == count
        print(step_until_parked(envs) == before)
    """
    assert output_of(tmp_path, SCRIPT + source) == "True"


def test_a_fork_of_a_script_that_has_used_them_makes_and_steps_batches(tmp_path):
    source = """
    import multiprocessing

    def play(envs):
        envs.reset()
        end = time.monotonic() + 0.3  # long enough for a search for spinning threads
        while time.monotonic() < end:
            envs.step(envs.sample_actions())

    def child():
        signal.alarm(100)
        play(inherited)
        for more in ({}, {"backend": "process"}, {"backend": "process", "start": "fork"}):
            with envloom.make_vec("Hopper-v5", 8, **more) as envs:
                play(envs)

    class Learning(Spy):
        def step(self, action):
            return learn()[1], 0.0, False, False, {}

    def first_to_use_them():
        learn()
        with envloom.make_vec(Learning, 2, workers=1, start="fork", timeout=30) as envs:
            play(envs)

    def status_of(target):
        process = multiprocessing.get_context("fork").Process(target=target)
        process.start(), process.join()
        return process.exitcode

    first = status_of(first_to_use_them)
    with envloom.make_vec("Hopper-v5", 8, backend="threads") as inherited:
        inherited.reset()
        for _ in range(300):
            learn(), inherited.step(inherited.sample_actions())
        print(first, status_of(child))
    """
    assert output_of(tmp_path, SCRIPT + source) == "0 0"
