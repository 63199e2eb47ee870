"""An env that raises, crashes or hangs: a prompt error, and a batch that `reset` mends."""

import functools
import os
import signal
import threading
import time
import warnings

import numpy as np
import psutil
import pytest
from envs import Counter, Faulty, Goal, Returns, Slow
from scripts import all_end

import envloom
from envloom import EnvError, UsageError
from envloom._backends.process import handle, pool
from envloom._runner import watchdog

CAUSES = {
    "raise": "ZeroDivisionError: the env broke",
    "exit": "exited with code 3",
    "sys.exit": "exited with code 4",
    "segfault": "SIGSEGV",
    "hang": "timeout of 1 s",
}


def with_one_bad(how, where, **arguments):
    """Four envs, of which env 3 fails. It shares its worker with env 2."""
    return [Faulty] * 3 + [functools.partial(Faulty, how, where, **arguments)]


def assert_blames_env_3(error, how, where):
    assert error.env_id == 3
    assert CAUSES[how] in error.cause
    assert where in error.cause
    if "exit" not in how:
        assert "misbehave" in error.traceback
        assert error.traceback.strip() in str(error)


@pytest.mark.parametrize("how", CAUSES)
def test_a_fault_in_the_constructor_raises_and_leaves_no_process(build, how):
    before = psutil.Process().children()
    with pytest.raises(EnvError) as caught:
        build(with_one_bad(how, "constructor"), timeout=1)
    assert_blames_env_3(caught.value, how, "constructor")
    assert psutil.Process().children() == before


@pytest.mark.parametrize("where", ["reset", "step"])
@pytest.mark.parametrize("how", CAUSES)
def test_a_fault_in_a_call_raises_and_a_reset_mends_the_batch(build, tmp_path, how, where):
    armed = tmp_path / "armed"
    envs = build(with_one_bad(how, where, armed=armed), timeout=1)
    envs.reset()
    armed.touch()
    with pytest.raises(EnvError) as caught:
        envs.reset() if where == "reset" else envs.step(np.zeros(4, np.int64))
    assert_blames_env_3(caught.value, how, where)
    armed.unlink()
    with pytest.raises(UsageError, match="since a fault"):
        envs.step([0] * 4)
    assert envs.reset().obs.tolist() == [[0]] * 4
    assert envs.step([0] * 4).obs.tolist() == [[1]] * 4


def test_the_envs_exception_is_the_cause(batch):
    envs = batch(with_one_bad("raise", "step"))
    envs.reset()
    envs.send([0] * 4)
    with pytest.raises(EnvError) as caught:
        envs.recv()
    assert_blames_env_3(caught.value, "raise", "step")
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    envs.reset()
    assert envs.step([0], [0]).obs.tolist() == [[1]]


def test_a_failed_constructor_closes_the_envs_before_it(batch, tmp_path):
    good = functools.partial(Faulty, closed=tmp_path / "closed")
    with pytest.raises(EnvError):
        batch([good, good, functools.partial(Faulty, "raise", "constructor")], workers=1)
    assert (tmp_path / "closed").read_text() == "xx"


def test_a_fault_does_not_wait_for_a_stuck_neighbour(build, tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "_ABANDONED_SECONDS", 0.3)
    armed = tmp_path / "armed"
    armed.touch()
    envs = build([functools.partial(Faulty, how, "step", armed) for how in ("hang", "raise")])
    envs.reset()
    with pytest.raises(EnvError, match="env 1 raised"):
        envs.step([0, 0])
    armed.unlink()
    envs.reset()
    assert envs.step([0, 0]).obs.tolist() == [[1], [1]]


def test_the_timeout_is_for_one_call_not_for_the_batch(build):
    envs = build(functools.partial(Slow, step_seconds=0.2), 8, workers=1, timeout=1)
    envs.reset()
    assert envs.step([0] * 8).obs.tolist() == [[1]] * 8


def test_a_timeout_is_seen_while_others_keep_answering(build):
    envs = build([functools.partial(Faulty, "hang", "step"), Counter], timeout=0.5)
    envs.reset()
    envs.send([0, 0])

    def keep_going():
        while True:
            envs.send([0], envs.recv(1).env_id)

    with pytest.raises(EnvError, match="env 0 passed the timeout"):
        keep_going()


def test_with_no_timeout_a_warning_names_the_env(batch, monkeypatch):
    monkeypatch.setattr(watchdog, "WARN_AFTER", 0.2)
    with warnings.catch_warnings(action="ignore"):  # starting a worker takes longer than that
        envs = batch([Counter, functools.partial(Slow, step_seconds=1)])
    envs.reset()
    with pytest.warns(RuntimeWarning, match=r"env 1 has spent over 0.2 s in step\(\)"):
        assert envs.step([0, 0]).obs.tolist() == [[1], [1]]


def test_a_worker_killed_from_outside_keeps_options_and_attributes(build):
    envs = build(Goal, 4, seed=0)
    envs.reset(options=[{"goal": goal} for goal in range(4)])
    envs.set_attr("length", 1, env_ids=[3])
    seeds, pids = envs.seeds, envs.worker_pids
    os.kill(pids[1], signal.SIGKILL)
    with pytest.raises(EnvError, match="SIGKILL"):
        envs.step([0] * 4)
    assert envs.reset().obs[:, 0].tolist() == [0, 1, 2, 3]
    assert envs.step([0] * 4).done.tolist() == [False, False, False, True]
    assert envs.worker_pids[0] == pids[0]
    # The lost streams do not start over, which would repeat old episodes.
    assert [a == b for a, b in zip(envs.seeds, seeds, strict=True)] == [True, True, False, False]


def test_a_crash_is_seen_although_a_child_holds_the_pipes(build):
    class Forks(Faulty):
        def __init__(self):
            super().__init__("exit", "step")
            self.child = os.fork()
            if not self.child:
                time.sleep(1000)

    envs = build(Forks, backend="process")
    envs.reset()
    children = envs.get_attr("child")
    with pytest.raises(EnvError, match="exited with code 3"):
        envs.step([0])
    assert all_end(children)


def test_an_interrupt_leaves_no_stale_row(batch):
    envs = batch(functools.partial(Slow, 100, step_seconds=0.4), 2)
    envs.reset()
    main = threading.main_thread().ident
    threading.Timer(0.1, signal.pthread_kill, (main, signal.SIGUSR1)).start()
    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            envs.step([0, 0])
    finally:
        signal.signal(signal.SIGUSR1, previous)
    with pytest.raises(UsageError, match="interrupt"):
        envs.step([0, 0])
    assert envs.reset().obs.tolist() == [[0], [0]]
    assert envs.step([0, 0]).obs.tolist() == [[1], [1]]


def test_close_runs_every_envs_close_with_one_stuck_in_a_step(build, tmp_path):
    closed = tmp_path / "closed"
    envs = build([functools.partial(Faulty, "sleep", w, closed=closed) for w in ("step", "", "")])
    envs.reset()
    envs.send([0, 0, 0])
    envs.close()
    assert closed.read_text() == "xxx"


def test_close_goes_on_past_an_env_that_raises_in_it(build, tmp_path):
    good = functools.partial(Faulty, closed=tmp_path / "closed")
    envs = build([functools.partial(Faulty, "raise", "close"), good], backend="serial")
    with pytest.warns(RuntimeWarning, match=r"env 0 raised in close\(\)"):
        envs.close()
    assert (tmp_path / "closed").read_text() == "x"


def test_close_returns_from_an_env_that_is_stuck_in_it(monkeypatch):
    monkeypatch.setattr(handle, "_CLOSE_SECONDS", 0.3)
    envs = envloom.make_vec(functools.partial(Faulty, "hang", "close"), backend="process")
    pids = envs.worker_pids
    with pytest.warns(RuntimeWarning, match=r"env 0 was stuck in close\(\)"):
        envs.close()
    assert all_end(pids, 0)


def test_a_worker_that_waits_to_be_read_is_not_overdue(build):
    large = functools.partial(Returns, info={"frame": np.zeros(3_000_000, np.uint8)})
    envs = build([Counter, large], timeout=0.5)
    envs.reset()
    envs.send([0, 0])
    time.sleep(0.3)
    rows = len(envs.recv(1))
    time.sleep(1)
    assert rows == 2 or envs.recv().env_id.tolist() == [1]


def test_close_from_a_signal_handler_ends_the_step(batch):
    envs = batch(functools.partial(Slow, step_seconds=1), 2)
    envs.reset()
    previous = signal.signal(signal.SIGUSR1, lambda *_: envs.close())
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGUSR1)).start()
    try:
        with pytest.raises(UsageError, match="closed during this call"):
            envs.step(np.zeros(2, np.int64))
    finally:
        signal.signal(signal.SIGUSR1, previous)


def test_close_says_which_envs_it_could_not_close(build):
    envs = build([functools.partial(Faulty, "hang", "step"), Counter], workers=1)
    envs.reset()
    envs.send([0, 0])
    with pytest.warns(RuntimeWarning, match="envs 0 to 1 were not closed"):
        envs.close()


def test_a_reset_mends_a_batch_whose_first_reset_raised(batch):
    envs = batch("CartPole-v1", 2)
    with pytest.raises(envloom.EnvError, match="in reset"):
        envs.reset(options={"low": 1, "high": 0})
    envs.reset()
    assert envs.step([0, 0]).episode_length.tolist() == [1, 1]
