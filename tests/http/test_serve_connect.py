"""What `connect` does beyond the conformance suite: attaching, sharing, and a bad network."""

import contextlib
import functools
import os
import signal
import socket
import threading

import gymnasium as gym
import numpy as np
import pytest
from envs import Sampler
from gymnasium import spaces
from oracle import same
from serving import wait_for
from serving_envs import Exotic, Puppet

import envloom
from envloom.adapters import to_gymnasium


@pytest.fixture(scope="module")
def puppets(server, tmp_path_factory):
    gate = tmp_path_factory.mktemp("puppets") / "gate"
    with server.make(functools.partial(Puppet, gate), 2) as batch:
        batch.gate = gate
        yield batch


@pytest.fixture
def envs(puppets):
    for file in puppets.gate.parent.iterdir():
        file.unlink()
    with puppets.connect() as envs:
        envs.reset(options={})
        yield envs


def same_step(actual, expected):
    same(actual.as_dict(), expected.as_dict())
    same(actual.running.as_dict(), expected.running.as_dict())


@pytest.mark.parametrize("autoreset", [True, False])
def test_a_new_client_at_every_call_goes_on_exactly(server, autoreset):
    space = spaces.Dict(x=spaces.Box(0, 1, (2,)), text=spaces.Text(3))
    factory = functools.partial(Sampler, space, spaces.Discrete(3))
    members = {"seed": 3, "autoreset": autoreset, "levels": [4, 8, 15]}
    local = envloom.make_vec(factory, 3, backend="serial", **members)
    options = {"goal": np.arange(2, dtype=np.int8), "far": (np.inf, "Infinity"), 3: {b"b"}}
    with local, server.make(factory, 3, **members) as batch:

        def both(method, *arguments, **keywords):
            with batch.connect() as envs:
                assert envs.seeds == local.seeds
                with contextlib.suppress(envloom.UsageError):
                    latest = local.observe()
                    same_step(envs.observe(), latest)
                step = getattr(local, method)(*arguments, **keywords)
                same_step(getattr(envs, method)(*arguments, **keywords), step)
                with contextlib.suppress(envloom.UsageError):
                    latest = local.observe()
                    same_step(envs.observe(), latest)
            return step

        both("reset", options=options, env_ids=[2, 1])
        both("step", [1, 2])
        both("reset", env_ids=[0])
        for _ in range(25):
            actions = local.sample_actions()
            both("step", actions) if len(actions) else both("reset")


def test_rollout_evaluate_and_an_adapter_give_what_they_give_locally(server):
    def policy(step):
        return (step.obs[:, 2] > 0).astype(np.int64)

    members = {"seed": 1, "levels": [3, 1, 4, 5, 9]}
    local = envloom.make_vec("CartPole-v1", 2, backend="serial", **members)
    with local, server.make_vec("CartPole-v1", 2, **members) as envs:
        assert envs.describe()["levels"] == members["levels"]
        ours, theirs = (envloom.evaluate(batch, policy) for batch in (envs, local))
        assert ours.levels.tolist() == members["levels"]
        assert ours.returns.tolist() == theirs.returns.tolist()
        same_step(envs.reset(), local.reset())
        ours, theirs = (envloom.rollout(batch, policy, 60) for batch in (envs, local))
        same([ours.obs, ours.final_obs, ours.done], [theirs.obs, theirs.final_obs, theirs.done])
        same(envs.render([1]), local.render([1]))
        ours, theirs = to_gymnasium(envs), to_gymnasium(local)
        same(ours.reset(seed=0)[0], theirs.reset(seed=0)[0])
        for _ in range(9):
            same(ours.step(np.ones(2, int))[:4], theirs.step(np.ones(2, int))[:4])


def test_spaces_infos_and_arrays_of_torch(server):
    torch = pytest.importorskip("torch")
    with server.make(Exotic, 2) as batch, batch.connect(array="torch") as envs:
        assert envs.single_observation_space == Exotic.observation_space
        assert envs.single_action_space == Exotic.action_space
        assert (envs.describe()["backend"], envs.worker_pids) == ("remote", [])
        envs.reset()
        step = envs.step({"push": torch.eye(2).T, "say": (["a", "b"],)})
        assert (step.obs["lit"].dtype, step.obs["image"].dtype) == (torch.bool, torch.uint8)
        info = step.info[1]
        same(info["heard"], {"push": np.array([0, 1], np.float32), "say": ("b",)})
        same(info[7], np.int32(1))
        assert np.isnan(info["gap"])
        assert info["odd"] == {"$repr": "range(0, 3)"}


def test_what_is_refused_loses_nothing(envs, tmp_path):
    refused = {
        "no call, get_attr or set_attr": lambda: envs.get_attr("count"),
        "could name a file": lambda: envs.reset(options={"map_file": "a"}),
        "not plain data": lambda: envs.set_options({"space": gym.spaces.Discrete(2)}),
        "no picture": envs.render,
        "must lie in": lambda: envs.step([0, 9]),
    }
    for count, (message, call) in enumerate(refused.items(), 1):
        with pytest.raises(envloom.UsageError, match=message):
            call()
        assert envs.step([0, 0]).obs.tolist() == [[count]] * 2
    with pytest.raises(envloom.UsageError, match="no checkpoints"):
        envs.save(tmp_path / "state")
    assert envs.step([0, 0]).obs.tolist() == [[6]] * 2


@pytest.mark.parametrize("later", [False, True])
def test_a_fault_is_an_env_error(envs, later):
    if later:
        envs.send([0, 2])
    with pytest.raises(envloom.EnvError, match="the env broke") as caught:
        envs.recv() if later else envs.step([0, 2])
    assert caught.value.env_id == 1
    assert "ZeroDivisionError" in caught.value.traceback
    envs.reset()
    assert envs.step([0, 0]).obs.tolist() == [[1], [1]]


def test_send_starts_the_step_and_returns(envs, puppets):
    envs.send([1], [1])
    envs.send([0], [0])
    wait_for(puppets.gate.with_suffix(".reached").exists)
    puppets.gate.touch()
    step = envs.recv()
    assert (step.env_id.tolist(), step.action.tolist()) == ([0, 1], [0, 1])


@pytest.mark.parametrize(
    ("method", "route", "body"),
    [("post", "/step", {"actions": [0, 0]}), ("put", "/options", {"options": {"a": 1}})],
)
def test_once_another_client_has_moved_the_batch_every_call_says_so(
    envs, puppets, method, route, body
):
    for look in ("", "/observe", "/sample", "/render", "/status"):  # these move nothing
        puppets.get(look)
    envs.step([0, 0])
    getattr(puppets, method)(route, body)
    etag = puppets.get().headers["etag"]

    def later():
        envs.send([0, 0])
        envs.recv()

    for call in (lambda: envs.step([0, 0]), envs.observe, envs.render, later, envs.reset):
        with pytest.raises(envloom.UsageError, match=r"another client has moved.*connect again"):
            call()
    assert puppets.get().headers["etag"] == etag


def test_a_swap_or_a_close_is_told(server):
    with server.make(Puppet) as batch, batch.connect() as envs:
        envs.reset()
        batch.put("", server.spec(Puppet))
        batch.post("/reset")
        with pytest.raises(envloom.UsageError, match="another batch has taken this name"):
            envs.step([0])
        batch.close()
        with pytest.raises(envloom.UsageError, match="no batch named"):
            envs.step([0])


def test_an_interrupted_step_needs_only_a_reset(envs, puppets):
    def interrupt():
        wait_for(puppets.gate.with_suffix(".reached").exists)
        os.kill(os.getpid(), signal.SIGUSR1)

    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            envs.step([1, 0])
    finally:
        signal.signal(signal.SIGUSR1, before)
    puppets.gate.touch()
    with pytest.raises(envloom.UsageError, match="reset"):
        envs.step([0, 0])
    assert envs.reset().obs.tolist() == [[0], [0]]
    assert envs.step([0, 0]).obs.tolist() == [[1], [1]]


def test_wrong_arguments(server):
    for url in ("127.0.0.1:1", "ftp://127.0.0.1", "http://127.0.0.1:x", "http://[", None):
        with pytest.raises(envloom.UsageError, match="url must be"):
            envloom.connect(url, "a")
    with pytest.raises(envloom.UsageError, match="token must be"):
        envloom.connect(server.url, "a", token="a\nb")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(ConnectionError, match="refused"):
            envloom.connect(f"http://127.0.0.1:{unused.getsockname()[1]}", "a")
