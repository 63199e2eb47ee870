"""The Ray back end on a cluster of two nodes. `test_ray.py` runs this file; to run a part of it:

python tests/support/ray_sandbox.py -m pytest tests/backends/ray_cases.py -k WORD
"""

import contextlib
import functools
import os
import re
import signal
import socket
import threading
import time
from pathlib import Path

import agents
import gymnasium as gym
import numpy as np
import psutil
import pytest
import ray
import ray_sandbox
import scripts
import test_conformance as conformance
from envs import Counter, Faulty, Slow
from gymnasium import spaces
from oracle import fields, played, same
from scripts import all_end
from stateful import Cued, Walk

import envloom
from envloom import EnvError, UsageError
from envloom._backends.ray import actors, links

pytestmark = pytest.mark.ray

RAY = {"backend": "ray", "workers": 2}
THROUGH_CALLS = {**RAY, "ray_options": {"direct": False}}


@pytest.fixture(scope="module", autouse=True)
def cluster():
    settings = {
        "health_check_initial_delay_ms": 0,  # these two make Ray quick to see a dead node
        "health_check_period_ms": 300,
        "worker_niceness": 0,  # at Ray's own 15, tests that run alongside would starve the actors
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", scripts.ENVIRONMENT["PYTHONPATH"])
        with ray_sandbox.two_nodes(cpus=2, **settings) as cluster:
            yield cluster


@pytest.fixture
def pair(build):
    """A batch on Ray that restarts, and a serial one to compare it with, maybe of `calm` envs."""

    def pair(env, num_envs=None, calm=None, layout=RAY, **arguments):
        envs = build(env, num_envs, seed=0, on_fault="restart", **layout, **arguments)
        serial = build(calm or env, envs.num_envs, seed=0, backend="serial", **arguments)
        same(fields(envs.reset()), fields(serial.reset()))
        return envs, serial

    return pair


def actors_of(envs):
    return [psutil.Process(pid).ppid() for pid in envs.worker_pids]


def nodes_of(envs):
    """The raylet above each worker."""
    above = (psutil.Process(pid).parents() for pid in envs.worker_pids)
    return [next(p.pid for p in parents if p.name() == "raylet") for parents in above]


def kill(*pids):
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    assert all_end(pids)


def share_address(cluster, monkeypatch):
    """Lets the test's scripts find the cluster, as a submitted job does."""
    monkeypatch.setitem(scripts.ENVIRONMENT, "RAY_ADDRESS", cluster.address)
    monkeypatch.setitem(scripts.ENVIRONMENT, "RAY_AUTH_MODE", os.environ["RAY_AUTH_MODE"])


# An actor runs the same worker as the process back end, and takes seconds to start. So these cases
# of the conformance suite cover each kind of row that travels, and not each env.
@pytest.mark.parametrize(
    ("env_id", "autoreset"), [("Hopper-v5", False), ("MiniGrid-DoorKey-8x8-v0", True)]
)
def test_real_envs(build, env_id, autoreset):
    conformance.test_real_envs(build, RAY, env_id, autoreset)


def test_real_envs_with_several_agents():
    """Agents that are born and die, and turns with masks."""
    with contextlib.ExitStack() as batches:

        def make(*given, **arguments):
            return batches.enter_context(envloom.make_multi(*given, **arguments, **RAY))

        agents.play_real(make, agents.EXAMPLES + "parallel_v0")
        batches.close()
        assert agents.play_real(make, "pettingzoo.classic.connect_four_v3") >= 2


def test_random_spaces():
    conformance.test_random_spaces(RAY)


@pytest.mark.parametrize(
    ("layout", "kind", "autoreset"),
    [(RAY, "image", True), (RAY, "nested", False), (THROUGH_CALLS, "nested", True)],
)
def test_random_calls(build, layout, kind, autoreset):
    conformance.test_random_calls(build, layout, kind, autoreset)


@pytest.mark.parametrize("num_envs", [1, 257])
def test_any_size(build, num_envs):
    conformance.test_any_size(build, RAY, num_envs)


def test_workers_are_spread_and_close_ends_them_but_leaves_the_cluster(build):
    envs = build(Counter, 5, **RAY)
    assert (envs.describe()["backend"], envs.describe()["workers"]) == ("ray", 2)
    assert len(set(nodes_of(envs))) == 2
    pids = envs.worker_pids + actors_of(envs)
    envs.close()
    assert all_end(pids)
    assert envs.worker_pids == []
    assert [node["Alive"] for node in ray.nodes()] == [True, True]


def test_large_messages_both_ways_at_once_do_not_jam(build):
    size = 12_000_000  # more than the sockets' buffers hold

    class Echo(gym.Env):
        def __init__(self):
            self.observation_space = self.action_space = spaces.MultiBinary(size)

        def reset(self, *, seed=None, options=None):
            return np.zeros(size, np.int8), {}

        def step(self, action):
            return action, 0.0, False, False, {}

    envs = build(Echo, 3, backend="ray", workers=1)
    envs.reset()
    actions = np.random.default_rng(0).integers(0, 2, (3, size), np.int8)
    for i in range(3):
        envs.send(actions[i : i + 1], env_ids=[i])
    assert np.array_equal(envs.recv().obs, actions)


def test_levels_records_and_checkpoints_to_a_local_batch_and_back(build, tmp_path):
    arguments = {"levels": range(100), "env_kwargs": {"max_episode_steps": 6}, "kernels": False}
    record = envloom.Record(tmp_path / "videos", env_ids=[2], format="png")
    envs = build("CartPole-v1", 3, seed=0, record=record, **RAY, **arguments)
    local = build("CartPole-v1", 3, seed=1, backend="serial", **arguments)
    envs.reset()
    played(envs, 4)
    for source, target in (envs, local), (local, envs):
        source.save(tmp_path / "state")
        target.load(tmp_path / "state")
        same(played(target, 9), played(source, 9))
        played(local, 3)
    assert len(set(envs.observe().level.tolist()) - {-1}) > 1
    same(envs.render([0]).shape, local.render([0]).shape)
    envs.close()
    assert len(list((tmp_path / "videos" / "env2-episode00000").glob("*.png"))) > 1


def test_a_fault_names_its_env_and_reset_mends_the_batch(build, tmp_path):
    armed, closed = tmp_path / "armed", tmp_path / "closed"
    bad = functools.partial(Faulty, None, "step", armed=armed)
    envs = build([Faulty] * 3 + [bad], timeout=1.5, env_kwargs={"closed": closed}, **RAY)
    before = actors_of(envs)
    causes = {"raise": "ZeroDivisionError", "segfault": "SIGSEGV", "hang": "timeout of 1.5 s"}
    for how, cause in causes.items():
        envs.reset()
        envs.set_attr("how", how)
        armed.touch()
        with pytest.raises(EnvError, match=cause) as caught:
            envs.step([0] * 4)
        assert caught.value.env_id == 3
        assert "in step()" in caught.value.cause
        assert "misbehave" in caught.value.traceback
        armed.unlink()
    envs.reset()
    assert actors_of(envs) == before
    kill(before[1])
    with pytest.raises(EnvError, match="Ray actor of envs 2 to 3"):
        envs.step([0] * 4)
    assert envs.reset().obs.tolist() == [[0]] * 4
    assert envs.step([0] * 4).obs.tolist() == [[1]] * 4
    with pytest.raises(AttributeError):
        envs.get_attr("missing")
    envs.close()
    assert closed.read_text() == "xxxx"


def test_a_failed_constructor_leaves_no_actor(build):
    with pytest.raises(EnvError, match="env 1 lost its worker in its constructor"):
        build([Faulty, functools.partial(Faulty, "exit", "constructor")], backend="ray", workers=1)
    deadline = time.monotonic() + 20
    while ray.available_resources().get("CPU") != 4:
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_slow_envs_interrupts_and_a_close_that_cannot_wait(build, tmp_path):
    envs = build(Slow, 2, env_kwargs={"length": 100, "closed": tmp_path / "closed"}, **RAY)
    envs.reset()
    envs.set_attr("step_seconds", 0.7, env_ids=[0])  # longer than an actor takes to answer
    envs.send([0, 0])
    assert envs.recv(1).env_id.tolist() == [1]
    assert envs.recv().obs.tolist() == [[1]]
    pids = envs.worker_pids
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        envs.step([0, 0])
    assert envs.reset().obs.tolist() == [[0], [0]]
    assert envs.worker_pids == pids
    envs.set_attr("step_seconds", 1000)
    envs.send([0, 0])
    pids += actors_of(envs)
    envs.close()
    assert all_end(pids)
    assert (tmp_path / "closed").read_text() == "xx"


@pytest.mark.parametrize("layout", [RAY, THROUGH_CALLS], ids=["direct", "calls"])
def test_losing_a_worker_or_an_actor_changes_nothing(pair, caplog, layout):
    envs, serial = pair(Walk, 6, layout=layout, levels=range(50))
    same(played(envs, 13), played(serial, 13))
    for batch in envs, serial:
        batch.set_attr("drift", 0.5)
        batch.send([0, 1], env_ids=[0, 3])
        batch.step([2], env_ids=[1])  # so env 0's row is ready, and has not been received
    kill(actors_of(envs)[0], envs.worker_pids[1])
    for batch in envs, serial:
        batch.send([1], env_ids=[2])
    same(fields(envs.recv()), fields(serial.recv()))
    same(played(envs, 20), played(serial, 20))
    assert caplog.text.count("restarting: env") == 2


def test_an_env_that_crashes_again_is_cut_and_a_silent_actor_is_replaced(
    pair, tmp_path, monkeypatch, caplog
):
    cue = tmp_path / "cue"
    kinds = [Walk, functools.partial(Cued, cue, "exit", 4)]
    envs, serial = pair(kinds, calm=Walk, layout={**RAY, "workers": 1})
    same(played(envs, 2), played(serial, 2))
    [frozen] = actors_of(envs)
    os.kill(frozen, signal.SIGSTOP)  # as a node that has dropped off the network
    try:
        with monkeypatch.context() as patch:
            patch.setattr(links, "SILENCE", 2)
            same(played(envs, 1), played(serial, 1))
    finally:
        if scripts.alive(frozen):
            os.kill(frozen, signal.SIGCONT)
    assert "has not answered for 2 s" in caplog.text
    assert all_end([frozen], 30)
    cue.write_text("xx")
    step, expected = envs.step([0, 2]), serial.step([0, 2])
    assert step.fault.tolist() == [False, True]
    same(fields(step[:1]), fields(expected[:1]))


def test_an_actor_that_cannot_be_reached_directly_is_called(build, monkeypatch, caplog):
    direct = links.DirectLink
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        port = closed_port.getsockname()[1]
        monkeypatch.setattr(actors, "DirectLink", lambda a, i: direct(a, i._replace(port=port)))
        envs = build(Counter, backend="ray")
    assert "Ray's slower calls" in caplog.text
    envs.reset()
    assert envs.step([0]).obs.tolist() == [[1]]


def test_a_batch_that_is_dropped_closes_its_envs(tmp_path):
    envs = envloom.make_vec(Counter, backend="ray", env_kwargs={"closed": tmp_path / "closed"})
    pids = envs.worker_pids + actors_of(envs)
    del envs
    assert all_end(pids, 30)
    assert (tmp_path / "closed").read_text() == "x"


@pytest.mark.parametrize(
    ("workers", "options", "words"),
    [
        (5, None, "room for 4 of the 5 workers: each needs CPU=1, and its 2 nodes have CPU=4"),
        (1, {"num_cpus": 3}, "room for 0 of the 1"),
        (None, {"num_gpus": 1}, "have CPU=4, GPU=0"),
        (2, {"resources": {"licence": 1}}, "licence=0"),
        (1, {"resources": {"licence": 1}, "start_timeout": 0.3}, "within 0.3 s.*licence=1"),
        (1, {"scheduling_strategy": "NEAR"}, "Ray refuses ray_options"),
    ],
)
def test_what_the_cluster_lacks(workers, options, words):
    with pytest.raises(UsageError, match=words):
        envloom.make_vec(Counter, 8, backend="ray", workers=workers, ray_options=options)


def test_the_manuals_example_and_a_script_that_never_closes(cluster, monkeypatch, tmp_path):
    share_address(cluster, monkeypatch)
    page = (Path(__file__).parents[2] / "docs" / "ray.md").read_text()
    source = re.search(r"```py\n(.*?)```", page, re.DOTALL)[1]
    (tmp_path / "fork").mkdir()
    (tmp_path / "fork" / "stateful.py").write_text("LENGTH = 2")  # the nodes have another
    source += """
import sys
sys.path.insert(0, 'fork')
import gymnasium, stateful
from envs import Counter

class Mine(Counter):
    def __init__(self):
        super().__init__(stateful.LENGTH, closed="closed")

gymnasium.register("Mine-v0", entry_point="__main__:Mine")
envloom.register("mine", Mine)
envs = envloom.make_vec(["Mine-v0", "mine"], backend="ray", workers=1)
envs.reset()
print([envs.step([0, 0]).done.tolist() for _ in range(2)])
"""
    assert scripts.output_of(tmp_path, source).endswith("[[False, False], [True, True]]")
    assert (tmp_path / "closed").read_text() == "xx"


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_nothing_outlives_the_caller(cluster, monkeypatch, tmp_path, how):
    share_address(cluster, monkeypatch)
    source = """
        import envloom, envs
        batch = envloom.make_vec(lambda: envs.Faulty("hang", "step"), backend="ray")
        batch.reset()
        batch.send([0])
        print(*batch.worker_pids, flush=True)
        batch.recv()
    """
    with scripts.started(tmp_path, source) as script:
        worker = int(script.stdout.readline())
        pids = [script.pid, worker, psutil.Process(worker).ppid()]
        script.send_signal(how)
        assert all_end(pids, 30)
        assert script.stderr.read().count("Traceback") <= 1


def test_losing_a_node_changes_nothing_or_says_what_is_missing(cluster, pair):
    """The last test, since the node does not come back."""
    envs, serial = pair(Walk, 4, layout={**RAY, "workers": None})  # on every CPU
    tied = {"num_cpus": 0, "resources": {"other": 1}}
    stranded, _ = pair(Walk, 1, layout={**RAY, "ray_options": tied})
    same(played(envs, 30), played(serial, 30))
    before, [lost] = nodes_of(envs), nodes_of(stranded)
    assert (len(before), before.count(lost)) == (4, 2)
    pids = [envs.worker_pids[before.index(lost)], *stranded.worker_pids]
    cluster.remove_node(*cluster.worker_nodes, allow_graceful=False)
    assert all_end(pids, 30)
    same(played(envs, 60), played(serial, 60))
    assert set(nodes_of(envs)) == set(before) - {lost}
    stranded._session.backend._pool._actors._start_timeout = 0.5  # too short for its first start
    with pytest.raises(EnvError, match="needs other=1; the cluster has other=0"):
        stranded.step([0])
