"""on_fault="restart": the same data after a lost worker, or a cut that says so."""

import functools
import signal
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import stateful
from envs import Sampler
from gymnasium import spaces
from oracle import fields, played, same
from scripts import kill
from stateful import Cued, Curriculum, Entropy, Iterating, OwnGenerators, Snapshots, Walk

import envloom
from envloom._backends.process import mailbox
from envloom._state import journal

START = "fork"
pytestmark = pytest.mark.usefixtures("short_journal")


@pytest.fixture
def pair(build):
    """A batch that restarts, and an undisturbed serial one to compare it with. Both are reset."""

    def pair(env, num_envs=None, control_env=None, **arguments):
        extra = {name: arguments.pop(name) for name in ("timeout", "backend") if name in arguments}
        envs = build(env, num_envs, seed=0, on_fault="restart", **extra, **arguments)
        control = build(control_env or env, envs.num_envs, seed=0, backend="serial", **arguments)
        same(fields(envs.reset()), fields(control.reset()))
        return envs, control

    return pair


@pytest.fixture
def cue(tmp_path):
    return tmp_path / "cue"


def with_cued(cue, how="raise", where="step"):
    """Four envs, of which env 1 fails on cue. Envs 0 and 1 share a worker."""
    return [Walk, functools.partial(Cued, cue, how, where), Walk, Walk]


@pytest.mark.parametrize("autoreset", [True, False])
def test_a_kill_changes_nothing_and_what_was_set_survives(pair, caplog, autoreset):
    wrappers = [gym.wrappers.NormalizeObservation, gym.wrappers.NormalizeReward]
    kinds = [Walk, Curriculum, Snapshots, Walk]
    envs, control = pair(kinds, autoreset=autoreset, levels=range(50), wrappers=wrappers)
    for batch in envs, control:
        batch.set_options({"start": 100})
        batch.set_attr("drift", 0.5, env_ids=[0, 2])
    for worker, steps in enumerate([23, 4]):
        same(played(envs, steps), played(control, steps))
        for batch in envs, control:
            batch.call("push", 7)
        kill(envs, worker, [signal.SIGKILL, signal.SIGTERM][worker])
    same(played(envs, 30), played(control, 30))
    assert caplog.text.count("restarting: env") == 2
    assert "SIGKILL" in caplog.text


def test_every_kind_of_call_survives_a_kill_before_it(build):
    envs = build(Walk, 2, seed=0, on_fault="restart", workers=1)
    control = build(Walk, 2, seed=0, backend="serial")
    for call in (
        lambda batch: fields(batch.reset()),
        lambda batch: batch.get_attr("position"),
        lambda batch: batch.set_options({"start": 5}),
        lambda batch: fields(batch.reset(env_ids=[1])),
        lambda batch: batch.load_state_dict(batch.state_dict()),
    ):
        kill(envs)
        same(call(envs), call(control))
    same(played(envs, 12), played(control, 12))


def test_a_kill_with_envs_in_flight_ready_and_at_rest(pair):
    envs, control = pair(Walk, 6)
    for batch in envs, control:
        batch.send([0, 1], env_ids=[0, 3])
        batch.step([2], env_ids=[1])  # so env 0's row is ready, and has not been received
    kill(envs)
    for batch in envs, control:
        batch.send([1], env_ids=[2])
    same(fields(envs.recv()), fields(control.recv()))
    same(played(envs, 12), played(control, 12))


def test_a_kill_changes_nothing_with_nested_spaces_and_no_mailbox(pair, monkeypatch):
    monkeypatch.setattr(mailbox, "USABLE", False)
    space = spaces.Dict(image=spaces.Box(0, 9, (2,)), text=spaces.Text(4))
    envs, control = pair(functools.partial(Sampler, space, space), 3)
    same(played(envs, 17), played(control, 17))
    kill(envs)
    same(played(envs, 17), played(control, 17))


@pytest.mark.parametrize(
    ("how", "where", "failures"),
    [
        ("segfault", "step", "x"),
        ("exit", "reset", "x"),
        ("hang", "step", "x"),
        ("kill", "step", "x-x"),  # the second lands in the replay
        ("kill", "constructor", "x"),
    ],
)
def test_a_fault_that_does_not_come_again_changes_nothing(pair, cue, how, where, failures):
    envs, control = pair(
        with_cued(cue, how, where), control_env=Walk, timeout=2 if how == "hang" else None
    )
    same(played(envs, 3), played(control, 3))
    cue.write_text(failures)
    if where == "constructor":
        kill(envs)
    same(played(envs, 12), played(control, 12))
    assert not cue.read_text()


@pytest.mark.parametrize(
    ("how", "backend"),
    [
        *[(how, "process") for how in ("raise", "segfault", "kill", "hang")],
        *[(how, "serial") for how in ("raise", "nan")],
    ],
)
def test_an_env_that_fails_again_is_cut_and_its_neighbours_lose_nothing(pair, cue, how, backend):
    timeout = 2 if how == "hang" else None
    envs, control = pair(with_cued(cue, how, 4), control_env=Walk, backend=backend, timeout=timeout)
    for batch in envs, control:
        batch.set_options({"start": 100})
        batch.set_attr("drift", 0.5)
    before = played(envs, 3)[-1]
    played(control, 3)
    cue.write_text("xxx" if how == "kill" else "xx")
    step, expected = envs.step([0, 2, 0, 0]), control.step([0, 2, 0, 0])
    assert step.fault.tolist() == [False, True, False, False]
    same(fields(step[~step.fault]), fields(expected[[0, 2, 3]]))
    row = {name: value[1] for name, value in fields(step).items()}
    assert (row["truncated"], row["terminated"], row["episode_over"]) == (True, False, False)
    assert (row["reward"], row["action"], row["first"], row["episode_length"]) == (0, 2, True, 3)
    assert row["episode_return"] == before["episode_return"][1]
    same(row["prev_obs"], before["obs"][1])
    same(row["final_obs"], before["obs"][1])
    assert "step()" in row["final_info"]["fault"]
    # The new episode is that of a bare env with the new seed, and with what had been set.
    assert envs.seeds[1] != control.seeds[1]
    bare = Walk()
    bare.drift = 0.5
    same(row["obs"], bare.reset(seed=envs.seeds[1], options={"start": 100})[0])
    for length in range(1, 6):
        step, expected = envs.step([1] * 4), control.step([1] * 4)
        same(fields(step[[0, 2, 3]]), fields(expected[[0, 2, 3]]))
        same(step.obs[1], bare.step(1)[0])
        assert step.episode_length[1] == length


def test_a_cut_env_drops_out_without_autoreset(build, cue):
    envs = build(with_cued(cue, where=1), seed=0, on_fault="restart", autoreset=False)
    first = envs.reset()
    cue.write_text("xx")
    step = envs.step([0] * 4)
    assert step.running.env_id.tolist() == [0, 2, 3]
    assert (step.fault[1], step.first[1], step.episode_length[1]) == (True, False, 0)
    same(step.obs[1], first.obs[1])
    state = envs.state_dict()
    expected = played(envs, 20)
    envs.load_state_dict(state)
    same(played(envs, 20), expected)


def test_an_env_that_only_raises_costs_no_worker(build, cue):
    kinds = [Entropy, functools.partial(Cued, cue)]
    envs = build(kinds, on_fault="restart", workers=1)
    envs.reset()
    pids = envs.worker_pids
    cue.write_text("x")
    assert not envs.step([0, 0]).fault.any()
    assert not cue.read_text()  # so the env did raise
    assert envs.worker_pids == pids


def test_what_cannot_be_brought_back_is_cut(build, caplog):
    envs = build([Entropy, Iterating, OwnGenerators], on_fault="restart", workers=1)
    envs.reset()
    played(envs, 23)
    kill(envs)
    assert envs.step([0] * 3).fault.tolist() == [True, True, False]
    assert "cannot be brought back exactly" in caplog.text
    played(envs, 23)
    kill(envs)
    envs.get_attr("count")  # this gives no row, so the next step reports the cut
    with pytest.raises(envloom.CheckpointError, match="cannot be brought back"):
        envs.state_dict()
    before = envs.observe()
    step = envs.step([0] * 3)
    assert step.fault.tolist() == [True, True, False]
    same(step.final_obs[:2], before.obs[:2])
    assert not envs.step([0] * 3).fault.any()


@pytest.mark.parametrize(
    ("kind", "exact"), [(stateful.Visits, True), (stateful.Nested, True), (stateful.Worn, False)]
)
def test_carried_state_that_has_not_shown_is_rebuilt_or_cut(build, cue, kind, exact):
    class Breaking(gym.Wrapper):
        def step(self, action):
            if cue.exists():
                cue.unlink()
                raise OSError
            return super().step(action)

    def make():
        return Breaking(kind(Walk()) if kind is stateful.Worn else kind())

    envs, control = (build(make, seed=0, backend="serial", on_fault="restart") for _ in range(2))
    envs.reset(), control.reset()
    played(envs, 40), played(control, 40)
    cue.touch()
    if exact:
        same(played(envs, 40), played(control, 40))
    else:
        assert "Worn.things" in envs.step([0]).final_info[0]["fault"]
    assert not cue.exists()  # so the env did raise


def test_an_object_shared_with_the_caller_stays_shared(build, cue):
    def make():
        env = Cued(cue)
        env.curriculum = curriculum
        return env

    curriculum = {"scale": 1}
    envs = build(make, backend="serial", on_fault="restart")
    envs.reset()
    curriculum["scale"] = 2
    cue.write_text("x")
    assert not envs.step([0]).fault[0]
    assert not cue.read_text()  # so the env was rebuilt
    curriculum["scale"] = 3
    assert envs.get_attr("curriculum") == [{"scale": 3}]


def test_workers_killed_together_count_as_one_restart(build):
    envs = build(Walk, 4, workers=4, on_fault="restart", max_restarts=1)
    envs.reset()
    for worker in range(4):
        kill(envs, worker)
    assert not envs.step([0] * 4).fault.any()


def test_a_cut_keeps_the_normaliser(build, cue):
    wrappers = [gym.wrappers.NormalizeObservation]
    factory = functools.partial(Cued, cue, where=3)
    envs = build(factory, 1, on_fault="restart", backend="serial", wrappers=wrappers)
    envs.reset()
    played(envs, 47)
    cue.write_text("xx")
    assert envs.step([0]).fault[0]
    assert envs.get_attr("obs_rms")[0].count > 30


def test_too_many_faults_raise_unless_an_episode_finishes(build, cue):
    factory = functools.partial(Cued, cue, where=1)
    envs = build(factory, 1, on_fault="restart", max_restarts=2, backend="serial")
    envs.reset()
    for _ in range(2):
        cue.write_text("xxxx")
        assert [envs.step([0]).fault[0] for _ in range(3)] == [True, True, False]
        played(envs, 8)
    cue.write_text("x" * 6)
    played(envs, 2)
    with pytest.raises(envloom.EnvError, match=r"ZeroDivisionError.*max_restarts=2") as caught:
        envs.step([0])
    assert "the env broke" in caught.value.traceback
    cue.write_text("")
    envs.reset()
    assert not envs.step([0]).fault[0]


def test_a_reset_that_keeps_failing_raises_and_never_takes_another_seed(build, cue):
    factory = functools.partial(Cued, cue, where="reset")
    envs = build(factory, 1, on_fault="restart", max_restarts=3, backend="serial")
    cue.write_text("xxx")
    same(envs.reset(seed=[5]).obs[0], Walk().reset(seed=5)[0])
    cue.write_text("x" * 99)
    with pytest.raises(envloom.EnvError, match=r"in reset.*max_restarts=3"):
        envs.reset()


def test_a_constructor_is_tried_once_more(build, cue):
    cue.write_text("x")
    arguments = {"on_fault": "restart", "backend": "serial"}
    assert len(build(with_cued(cue, where="constructor"), **arguments).reset()) == 4
    cue.write_text("xx")
    with pytest.raises(envloom.EnvError, match="env 1 raised in its constructor"):
        build(with_cued(cue, where="constructor"), **arguments)


def test_a_call_that_ends_its_worker_twice_raises(build, cue):
    envs = build(with_cued(cue, "exit", "push"), seed=0, on_fault="restart")
    envs.reset()
    cue.write_text("x" * 9)
    with pytest.raises(envloom.EnvError, match="env 1 lost its worker in call"):
        envs.call("push", 1)
    envs.reset()
    assert not envs.step([0] * 4).fault.any()


def test_past_the_cap_a_restart_cuts_the_episode(build, monkeypatch):
    monkeypatch.setattr(journal, "BATCH_CAP", 0)
    monkeypatch.setattr(journal, "LEAST_CAP", 400)
    envs = build([Walk, Snapshots], on_fault="restart", workers=1, env_kwargs={})
    envs.set_attr("length", 10**9)
    envs.reset()
    played(envs, 80)
    kill(envs)
    assert envs.step([0, 0]).fault.tolist() == [True, False]


def test_a_single_env_restarts_too_and_bad_restart_arguments_are_refused():
    with envloom.make(Walk, seed=3, on_fault="restart") as env:
        bare = Walk()
        same(env.reset().obs, bare.reset(seed=3)[0])
        kill(env)
        same(env.step(1).obs, bare.step(np.int64(1))[0])
        assert env.describe()["on_fault"] == "restart"
    for bad in ({"on_fault": "ignore"}, {"max_restarts": -1}, {"max_restarts": 1.5}):
        with pytest.raises(envloom.UsageError, match=next(iter(bad))):
            envloom.make_vec(Walk, **bad)


@pytest.mark.parametrize(
    "name", ["Hopper-v5", "MiniGrid-DoorKey-8x8-v0", "atari/Breakout", "procgen/starpilot"]
)
def test_kills_at_random_moments_change_no_row(name):
    script = Path(__file__).parents[2] / "benchmarks/chaos.py"
    result = subprocess.run(
        [sys.executable, script, name, "--kills=3"], capture_output=True, text=True, timeout=240
    )
    assert result.returncode == 0, result.stdout + result.stderr
    kills, *moments, cut, rows, differing = (
        int(cell.replace(",", "")) for cell in result.stdout.splitlines()[-1].split("|")[2:-1]
    )
    assert (kills, cut, differing) == (3, 0, 0)
    assert sum(moments) >= 2
    assert rows > 20
