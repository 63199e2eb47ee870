"""Saving from a signal handler, from another thread, and after Ctrl-C."""

import contextlib
import functools
import os
import random
import signal
import sys
import threading

import numpy as np
import pytest
from envs import Counter, Gated, Slow
from oracle import fields, played, same
from stateful import Walk

import envloom
from envloom import CheckpointError, UsageError

START = "fork"


@contextlib.contextmanager
def handling(number, handler, after=None):
    """Sets a signal's handler for the block, and sends the signal `after` this many seconds."""
    previous = signal.signal(number, handler)
    timer = threading.Timer(after or 0, os.kill, (os.getpid(), number))
    try:
        if after is not None:
            timer.start()
        yield
    finally:
        timer.cancel()
        signal.signal(number, previous)


def test_a_save_inside_a_step_is_refused_and_the_step_is_unharmed(batch):
    envs, errors = batch(functools.partial(Slow, 9, step_seconds=0.2), 2), []

    def save(*_):
        with pytest.raises(UsageError, match="middle of another call") as caught:
            envs.state_dict()
        errors.append(caught.value)

    envs.reset()
    with handling(signal.SIGUSR1, save, after=0.05):
        assert envs.step([0, 0]).obs.tolist() == [[1], [1]]
    thread = threading.Timer(0.05, save)
    thread.start()
    assert envs.step([0, 0]).obs.tolist() == [[2], [2]]
    thread.join()
    assert len(errors) == 2


def test_a_step_waits_for_another_threads_save(batch):
    envs, control, loaded, states = (
        batch(Walk, 2, seed=0),
        batch(Walk, 2, seed=0),
        batch(Walk, 2),
        [],
    )

    def save():
        while len(states) < 3:
            with contextlib.suppress(UsageError):
                states.append(envs.state_dict())

    envs.reset(), control.reset()
    thread = threading.Thread(target=save)
    thread.start()
    seen = [fields(control.observe())]
    while thread.is_alive() or len(seen) < 3:
        seen.append(fields(control.step([1, 1])))
        same(fields(envs.step([1, 1])), seen[-1])
    positions = [row["obs"].tolist() for row in seen]
    for state in states:
        loaded.load_state_dict(state)
        same(fields(loaded.observe()), seen[positions.index(loaded.observe().obs.tolist())])


@pytest.mark.parametrize(
    "arguments",
    [
        {"backend": "compiled"},
        {"backend": "compiled", "levels": range(99)},
        {"backend": "process", "start": "fork"},
        {"backend": "process", "start": "fork", "on_fault": "restart"},
    ],
    ids=["kernel", "kernel with levels", "workers", "workers that restart"],
)
def test_after_ctrl_c_at_any_moment_a_save_is_exact(arguments):
    make = functools.partial(envloom.make_vec, "CartPole-v1", 4, seed=0, **arguments)
    choices, actions = random.Random(0), np.array([0, 1, 1, 0])
    with make() as envs, make() as control, make() as loaded:
        envs.reset(), control.reset()
        for _ in range(12):
            after = choices.uniform(0.001, 0.02)
            ctrl_c = handling(signal.SIGINT, signal.default_int_handler, after)
            with contextlib.suppress(KeyboardInterrupt), ctrl_c:
                while True:
                    envs.step(actions)
            loaded.load_state_dict(envs.state_dict())
            while not np.array_equal(control.observe().obs, loaded.observe().obs):
                control.step(actions)
            same(fields(loaded.observe()), fields(control.observe()))
            for _ in range(30):
                expected = fields(control.step(actions))
                same(fields(loaded.step(actions)), expected)
                same(fields(envs.step(actions)), expected)


@pytest.mark.parametrize("call", ["step", "some", "recv", "reset"])
def test_a_call_that_is_still_waiting_is_interrupted_and_completed_by_the_save(
    build, tmp_path, call
):
    gate = tmp_path / "gate"
    envs, loaded = (build([functools.partial(Gated, gate), Counter]) for _ in range(2))
    envs.reset()
    calls = {
        "step": lambda: envs.step([0, 0]),
        "some": lambda: envs.step([0], [0]),
        "recv": lambda: (envs.send([0, 0]), envs.recv()),
        "reset": envs.reset,
    }
    with pytest.raises(SystemExit), handling(signal.SIGTERM, lambda *_: sys.exit(), after=0.05):
        calls[call]()
    with pytest.raises(UsageError, match="interrupt"):
        envs.step([0, 0])
    gate.touch()
    loaded.load_state_dict(envs.state_dict())
    assert loaded.get_attr("resets")[0] == 2
    same(played(loaded, 8), played(envs, 8))


def test_on_the_serial_back_end_an_interrupt_inside_an_env_is_refused(build):
    envs = build(functools.partial(Slow, step_seconds=5), 2, backend="serial")
    envs.reset()
    with (
        pytest.raises(KeyboardInterrupt),
        handling(signal.SIGINT, signal.default_int_handler, 0.05),
    ):
        envs.step([0, 0])
    with pytest.raises(CheckpointError, match="interrupt"):
        envs.state_dict()


@pytest.mark.parametrize("backend", ["process", "compiled"])
def test_the_scripts_signal_handlers_are_put_back(backend):
    with handling(signal.SIGUSR1, print):
        with envloom.make_vec("CartPole-v1", 2, backend=backend) as envs:
            envs.reset()
            assert backend == "compiled" or signal.getsignal(signal.SIGUSR1) is print
        assert signal.getsignal(signal.SIGUSR1) is print


def test_closing_one_batch_leaves_another_its_guard():
    with handling(signal.SIGUSR1, print):
        with envloom.make_vec("CartPole-v1", 2) as training:
            training.reset()
            guarded = signal.getsignal(signal.SIGUSR1)
            with envloom.make_vec("CartPole-v1", 2) as evaluation:
                evaluation.reset()
            assert signal.getsignal(signal.SIGUSR1) is guarded is not print
        assert signal.getsignal(signal.SIGUSR1) is print
