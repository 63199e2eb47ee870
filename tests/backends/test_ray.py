"""The Ray back end. Whatever starts Ray runs in a process of its own, inside `ray_sandbox`."""

import os
import socket
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import ray_sandbox
import scripts

import envloom
from envloom._backends.process.wire import Inbox
from envloom._backends.ray import links, messages

HERE = Path(__file__).parent


def run_in_sandbox(*arguments):
    result = ray_sandbox.run(*arguments, capture_output=True, text=True, cwd=HERE.parents[1])
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.ray
@pytest.mark.timeout(1200)
def test_on_a_cluster_of_two_nodes():
    run_in_sandbox("-m", "pytest", "-q", "-p", "no:cacheprovider", HERE / "ray_cases.py")


@pytest.mark.ray
def test_with_no_cluster(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", scripts.ENVIRONMENT["PYTHONPATH"])
    run_in_sandbox(HERE / "ray_alone.py")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ([1], "must be a dict"),
        ({"num_cpu": 1}, "takes num_cpus, .* got 'num_cpu'"),
        ({"lifetime": "detached"}, "got 'lifetime'"),
        ({"num_cpus": -1}, "num_cpus must be a number"),
        ({"num_gpus": "1"}, "num_gpus must be a number"),
        ({"start_timeout": float("nan")}, "start_timeout must be a number"),
        ({"resources": ["a"]}, "resources must be a dict"),
        ({"resources": {"a": True}}, "the resource 'a' must be a number"),
        ({"direct": "no"}, "direct must be True or False"),
    ],
)
def test_bad_options_are_refused_before_ray_is_touched(monkeypatch, options, words):
    monkeypatch.setitem(sys.modules, "envloom._backends.ray.backend", None)  # cannot be imported
    with pytest.raises(envloom.UsageError, match=words):
        envloom.make_vec("CartPole-v1", 2, backend="ray", ray_options=options)


def test_options_need_the_back_end_and_that_needs_the_extra(monkeypatch):
    with pytest.raises(envloom.UsageError, match='needs backend="ray"'):
        envloom.make("CartPole-v1", ray_options={})
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(envloom.UsageError, match=r"envloom\[ray\]"):
        envloom.make_vec("CartPole-v1", 2, backend="ray")


@pytest.mark.parametrize("has_token", [False, True])
def test_the_settings_of_a_local_ray_are_set_and_undone(monkeypatch, tmp_path, has_token):
    from envloom._backends.ray.cluster import confined

    home, scratch = tmp_path / "home", tmp_path / "scratch"
    (home / ".ray").mkdir(parents=True)
    scratch.mkdir()
    token = home / ".ray" / "auth_token"
    if has_token:
        token.write_text("mine")
    before = {"HOME": str(home), "RAY_USAGE_STATS_ENABLED": "1"}
    monkeypatch.setattr(os, "environ", dict(before))
    with confined(scratch):
        assert "type: local" in Path("~/ray_bootstrap_config.yaml").expanduser().read_text()
        assert os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
        assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
        assert os.environ.get("RAY_AUTH_TOKEN_PATH") == (str(token) if has_token else None)
    assert bool(os.environ.pop("RAY_AUTH_TOKEN", None)) != has_token
    assert os.environ == before
    assert sorted(home.rglob("*")) == [home / ".ray", token][: 1 + has_token]


def test_an_actor_takes_only_its_caller_and_gets_whole_messages():
    sizes = [0, 1, 65_400, 70_000, 3, 3_000_000, 65_536]
    rows = [np.random.default_rng(size).integers(0, 255, size, np.uint8) for size in sizes]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        invitation = links.Invitation(*listener.getsockname(), b"c" * 32, b"a" * 32)
        with (
            socket.create_connection(invitation[:2]) as stranger,
            socket.create_connection(invitation[:2]) as caller,
        ):
            stranger.sendall(b"x" * 32)
            caller.sendall(invitation.callers_key)
            connection = links.accept(listener, invitation)
            inbox = Inbox(connection.fileno())
            assert (stranger.recv(32), caller.recv(32)) == (b"", invitation.actors_key)
            data = b"".join(messages.pack(len(row), [row]) for row in rows)
            writer = threading.Thread(target=caller.sendall, args=(data,))
            writer.start()
            for row in rows:
                while (message := inbox.take()) is None:
                    inbox.fill()
                size, came = messages.unpack(message)
                assert size == len(row)
                np.testing.assert_array_equal(came, row)
            writer.join()
    with connection, pytest.raises(EOFError):
        inbox.fill()
