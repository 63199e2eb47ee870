"""A restored env has the future that the env of its snapshot had, whatever happens around it."""

import copy
import dataclasses
import functools
import os
import pickle
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from envs import Sampler
from gymnasium import spaces
from kernels import register_walk
from oracle import fields, same
from stateful import Cued, GlobalDraws, Iterating, OwnGenerators, Snapshots, Walk

import envloom
from envloom._batch import snapshots

START = "fork"
DOOR_KEY, BABY_AI = "minigrid:MiniGrid-DoorKey-5x5-v0", "minigrid:BabyAI-GoToLocal-v0"
TEXT = functools.partial(Sampler, spaces.Text(5), spaces.Sequence(spaces.Discrete(3)))


def short(**more):
    """A time limit that every test crosses."""
    return {"env_kwargs": {"max_episode_steps": 9, **more}}


# Each has its env, its arguments, and whether it goes by replay.
CASES = {
    "Pendulum": ("Pendulum-v1", {**short(), "backend": "compiled"}, False),
    "FrozenLake, with levels": ("FrozenLake-v1", {**short(), "levels": range(99)}, False),
    "Hopper": ("Hopper-v5", short(), False),
    "Ant, which reads stale positions": ("Ant-v5", {**short(), "backend": "serial"}, False),
    "MiniGrid": (DOOR_KEY, {"env_kwargs": {"max_steps": 9}, "backend": "serial"}, False),
    "BabyAI": (BABY_AI, {"env_kwargs": {"max_steps": 9}, "backend": "serial"}, False),
    "Atari": ("atari/Qbert", {"env_kwargs": {"sticky": 0.25}, "backend": "serial"}, False),
    "Procgen": ("procgen/starpilot", {"levels": range(9), "backend": "serial"}, False),
    "unseeded generators": (OwnGenerators, {}, True),
    "get_state": (Snapshots, {"backend": "serial"}, True),
    "shapeless spaces": (TEXT, {}, True),
    "global generators": (GlobalDraws, {"isolate_random": True, "backend": "serial"}, True),
    "wrappers": ("CartPole-v1", {**short(), "wrappers": gym.wrappers.NormalizeObservation}, True),
}


def row(step, index=0):
    return {name: x for name, x in fields(step[index]).items() if name != "env_id"}


def actions_for(envs, count):
    space = copy.deepcopy(envs.single_action_space)
    space.seed(count)
    return [space.sample() for _ in range(count)]


def future(envs, env_id=0, steps=12):
    """The next rows of one env. All envs take the same actions."""
    played = (envs.step([action] * envs.num_envs) for action in actions_for(envs, steps))
    return [row(step, env_id) for step in played]


def started(envs, steps=5):
    envs.reset(seed=0)
    for _ in range(steps):
        envs.step(envs.sample_actions())
    return envs


@pytest.mark.parametrize("case", CASES)
def test_another_env_gets_the_same_future_again_and_again(build, case):
    env, arguments, by_replay = CASES[case]
    envs = started(build(env, 2, **arguments))
    then, [snapshot] = row(envs.observe()), envs.snapshot([0])
    assert snapshot.by_replay == by_replay
    expected = future(envs)
    for given in (snapshot, pickle.loads(pickle.dumps(snapshot)), snapshot):
        other = row(envs.observe())
        step = envs.restore([given], [1])
        assert step.env_id.tolist() == [1]
        same(row(step), then)
        same([row(envs.observe(), i) for i in (0, 1)], [other, then])
        same(future(envs, 1), expected)
    # A snapshot of a restored env, and a save of one, which replays what a copy has skipped.
    envs.restore(snapshot)
    again, state = envs.snapshot([1]), envs.state_dict()
    future(envs, steps=2)
    envs.restore(again, [0])
    same(future(envs), expected)
    envs.load_state_dict(state)
    same(future(envs, 1), expected)


@pytest.mark.parametrize("env", ["Pendulum-v1", "Walk-v0"])
def test_it_moves_between_back_ends_and_batches_of_any_size(build, env):
    arguments = {} if env == register_walk() else short()
    layouts = [
        {"num_envs": 3, "backend": "compiled"},
        {"num_envs": 2, "backend": "process"},
        {"num_envs": 1, "backend": "serial"},
        {"num_envs": 2, "backend": "serial", "kernels": False},
    ]
    batches = [build(env, **layout, **arguments) for layout in layouts]
    started(batches[0], 2)
    for source in batches:  # the others are first restored before any reset
        source.step(source.sample_actions())
        snapshot = source.snapshot()[-1]
        assert snapshot.by_replay == (source is batches[-1])
        expected = future(source, source.num_envs - 1)
        for target in batches:
            target.restore(snapshot)
            same(future(target), expected)


@pytest.mark.parametrize("backend", ["compiled", "serial"])
def test_what_was_set_travels_with_it(build, backend):
    envs = started(build("Pendulum-v1", 3, backend=backend, **short()))
    envs.set_options({"x_init": 0.1}, [0])
    envs.set_attr("g", 3.0, [0])
    envs.set_attr("state", [0.5, 0.25], [0])  # Python floats, which make another reward
    envs.call("set_wrapper_attr", "m", 2.0, env_ids=[2])
    given, plain, edited = taken = envs.snapshot()
    assert [one.by_replay for one in taken] == [False, False, True]
    expected = [future(envs, i) for i in range(3) if envs.restore(taken)]
    for _ in range(2):  # first by replay, as the envs differ, and then by copy
        envs.restore([edited, given, plain])
        assert (envs.get_attr("g"), envs.get_attr("m")) == ([10, 3, 10], [2, 1, 1])
        assert [one.by_replay for one in envs.snapshot()] == [True, False, False]
        envs.restore(envs.snapshot())
        same(future(envs, 1), expected[0])
    envs.restore([given, edited, plain])
    same(future(envs, 1), expected[2])
    envs.restore(given)
    same(envs.reset().obs[2], envs.restore(given) and envs.reset().obs[0])
    assert abs(envs.observe().obs[:, 1]).max() < 0.1


def test_a_state_that_the_kernel_lacks_turns_a_batch_serial_or_is_refused(build):
    source = started(build("Pendulum-v1", 1, kernels=False))
    source.set_attr("g", np.float32(3))
    [snapshot], expected = source.snapshot(), future(source)
    demanded = started(build("Pendulum-v1", 2, backend="compiled"))
    with pytest.raises(envloom.CheckpointError, match="cannot follow"):
        demanded.restore(snapshot, [1])
    envs = started(build("Pendulum-v1", 2, workers=None))
    envs.restore(snapshot, [1])
    assert envs.describe()["backend"] == "serial"
    kept = envs.snapshot()
    same(future(envs), future(demanded))
    envs.restore(kept)
    same(future(envs, 1), expected)


def test_envs_that_were_built_unlike_are_not_merely_copied(build):
    envs = started(build("FrozenLake-v1", 2, backend="serial", env_kwargs={"map_name": None}), 1)
    [snapshot], expected = envs.snapshot([0]), future(envs, steps=30)
    envs.restore(snapshot, [1])
    same(*envs.get_attr("desc"))
    same(future(envs, 1, steps=30), expected)


def test_an_id_or_a_file_whose_meaning_has_changed_gets_no_mere_copy(build, monkeypatch, tmp_path):
    spec, pendulums, hoppers = gym.spec("Pendulum-v1"), [], []
    model = (Path(gym.__file__).parent / "envs/mujoco/assets/hopper.xml").read_text()
    for number in (2.0, 9.0):
        monkeypatch.setitem(gym.registry, spec.id, dataclasses.replace(spec, kwargs={"g": number}))
        pendulums.append(build(spec.id, 1))
        (file := tmp_path / "hopper.xml").write_text(model.replace('"200.0"', f'"{number}"'))
        hoppers.append(build("Hopper-v5", 1, backend="serial", env_kwargs={"xml_file": str(file)}))
    with pytest.raises(envloom.CheckpointError, match="registered kwargs g is 2"):
        pendulums[1].restore(started(pendulums[0]).snapshot())
    hoppers[1].restore(started(hoppers[0]).snapshot())  # by a replay, which brings the model
    same(*map(future, hoppers))


@pytest.mark.parametrize("env", ["Hopper-v5", Walk])
@pytest.mark.usefixtures("short_journal")
@pytest.mark.needs_linux("workers")
def test_a_killed_worker_comes_back_to_the_restored_future(build, caplog, env):
    envs = started(build(env, 4, on_fault="restart", timeout=60), 12)
    [snapshot] = envs.snapshot([0])
    envs.restore(snapshot, reseed=[5] * 4)
    expected = future(envs, steps=40)
    for moment in (-1, 0, 25):  # before the restore, just after it, and some episodes later
        if moment < 0:
            os.kill(envs.worker_pids[1], signal.SIGKILL)
        envs.restore(snapshot, [3], reseed=[5])
        for index, action in enumerate(actions_for(envs, 40)):
            if index == moment:
                os.kill(envs.worker_pids[1], signal.SIGKILL)
            same(row(envs.step([action] * 4), 3), expected[index])
    assert "restarting" in caplog.text
    assert "afresh" not in caplog.text


@pytest.mark.parametrize(
    ("env", "arguments"),
    [
        ("FrozenLake-v1", {"backend": "compiled", "levels": range(99)}),
        ("FrozenLake-v1", {"backend": "serial"}),
        ("atari/Qbert", {"backend": "serial", "env_kwargs": {"sticky": 0.9}}),
        (OwnGenerators, {"backend": "serial"}),
    ],
)
def test_reseeded_copies_have_futures_of_their_own(build, env, arguments):
    envs = started(build(env, 3, **arguments), 40 if "atari" in str(env) else 1)
    then, [snapshot] = row(envs.observe()), envs.snapshot([0])
    same(row(envs.restore(snapshot, reseed=[7, 8, 7]), 1), then)
    assert envs.seeds == [7, 8, 7]
    state = envs.state_dict()
    steps = [envs.step([action] * 3) for action in actions_for(envs, 60)]
    first, second, third = ([step.obs[i].tobytes() for step in steps] for i in range(3))
    assert first == third != second
    envs.load_state_dict(state)
    same(future(envs, 1, steps=60), [row(step, 1) for step in steps])
    envs.restore(snapshot, reseed=3)
    assert envs.seeds == build(Walk, 3, seed=3, backend="serial").seeds


def test_a_reseeded_env_draws_as_a_new_generator_with_that_seed(build):
    envs = started(build(Walk, 1))
    position = envs.restore(envs.snapshot(), reseed=[4]).obs[0, 0]
    assert envs.step([1]).obs[0, 0] == position + np.random.default_rng(4).normal()


def test_a_finished_env_stays_finished_and_a_running_one_runs_again():
    with envloom.make(Walk, env_kwargs={"length": 2}) as env:
        env.reset(seed=0)
        running = env.snapshot()
        last = [env.step(1) for _ in range(2)][-1]
        finished, following = env.snapshot(), env.reset().obs
        assert env.restore(finished).done
        with pytest.raises(envloom.UsageError, match="has finished"):
            env.step(1)
        same(env.reset().obs, following)
        env.restore(running)
        same([env.step(1) for _ in range(2)][-1].obs, last.obs)


@pytest.mark.parametrize("array", ["torch", "jax"])
def test_the_rows_are_of_the_batch_that_restores(build, array):
    source = started(build("Pendulum-v1", 2, backend="compiled"))
    envs = build("Pendulum-v1", 2, backend="compiled", array=array, transform=lambda x: 2 * x)
    step = envs.restore(source.snapshot())
    assert type(step.obs).__module__.startswith(array)
    same(np.asarray(step.prev_obs), 2 * source.observe().prev_obs)
    assert len(envs.snapshot(step.env_id[:1])) == 1


def test_it_brings_the_discounted_return_and_leaves_the_statistics(build):
    normalize = envloom.Normalize(gamma=0.9)
    envs, twin = (
        started(build("Pendulum-v1", 2, backend="compiled", normalize=normalize)) for _ in range(2)
    )
    taken, statistics = envs.snapshot(), envs.normalizer.state_dict()
    future(envs)
    later = envs.normalizer.state_dict()
    step = envs.restore(taken)
    assert envs.normalizer.state_dict() == later
    same(row(step.raw), row(twin.observe().raw))
    same(step.obs, envs.normalizer.normalize_obs(step.raw.obs))
    envs.normalizer.load_state_dict(statistics)
    same([x["reward"] for x in future(envs)], [x["reward"] for x in future(twin)])


def test_a_planners_history_stays_short(build, monkeypatch):
    monkeypatch.setattr(snapshots, "_LONG_HISTORY", 20)
    envs, twin = (started(build("Pendulum-v1", 2, backend="serial", **short())) for _ in range(2))
    for action in actions_for(envs, 200):
        taken = envs.snapshot()
        envs.step(envs.sample_actions())
        envs.restore(taken)
        same(row(envs.step([action] * 2)), row(twin.step([action] * 2)))
        assert taken[0].content.history.steps < 45
    twin.load_state_dict(envs.state_dict())
    same(future(envs), future(twin))


def test_what_cannot_be_exact_gives_no_snapshot(build):
    envs = started(build(Iterating, 1), 12)
    with pytest.raises(envloom.CheckpointError, match=r"env 0 cannot give a snapshot.*get_state"):
        envs.snapshot()
    assert envs.step([1]).obs[0, 1] == 14


def test_a_refusal_changes_nothing(build):
    envs, twin = (started(build(lambda: Walk(), 2, backend="serial")) for _ in range(2))
    good = envs.snapshot()
    for one in (envs, twin):
        future(one, steps=2)

    def of(*args, **kwargs):
        return [good[0], *started(build(*args, 1, backend="serial", **kwargs)).snapshot()]

    class Other(Walk):  # its name and its spaces are the same, so only a replay can tell
        def extra(self):
            return 1.0

    Other.__name__ = "Walk"
    refusals = {
        "snapshot is of another kind of batch: its env ": of("CartPole-v1"),
        "autoreset": of(lambda: Walk(), autoreset=False),
        "layers": of(lambda: Walk(), wrappers=gym.Wrapper),
        "env 1 cannot take this snapshot: a replay": of(lambda: Other()),
    }
    for message, given in refusals.items():
        with pytest.raises(envloom.CheckpointError, match=message):
            envs.restore(given)
    mistakes = {
        "1 snapshots for 2 envs": (good[:1],),
        "expected a snapshot": ([b"", b""],),
        "more than once": (good, [1, 1]),
        "nothing to restore": ([], []),
    }
    for message, arguments in mistakes.items():
        with pytest.raises(envloom.UsageError, match=message):
            envs.restore(*arguments)
    with pytest.raises(envloom.UsageError, match="seed must be"):
        envs.restore(good, reseed=-1)
    with pytest.raises(AttributeError):
        good[0].by_replay = False
    envs.send([0], [0])
    for call in (envs.snapshot, functools.partial(envs.restore, good)):
        with pytest.raises(envloom.UsageError, match="in flight"):
            call()
    same(row(envs.recv()), row(twin.step([0], [0])))
    same(fields(envs.step([1, 1])), fields(twin.step([1, 1])))
    with pytest.raises(envloom.UsageError, match="has not been reset"):
        build(Walk, 1).snapshot()


@pytest.mark.needs_linux("workers")
def test_it_brings_a_batch_back_after_a_fault(build, tmp_path):
    envs = started(build(functools.partial(Cued, tmp_path / "cue", "exit"), 2))
    taken, expected = envs.snapshot(), future(envs)
    (tmp_path / "cue").write_text("x")
    with pytest.raises(envloom.EnvError):
        envs.step([0, 0])
    envs.restore(taken)
    same(future(envs), expected)


def test_a_served_batch_takes_only_what_its_server_has_made(server, build):
    local = started(build(Walk, 2, backend="serial"))
    with server.make_vec(Walk, 2) as envs, server.make("Taxi-v4") as other:
        then, [snapshot] = row(started(envs).observe()), envs.snapshot([0])
        expected = future(envs)
        same(row(envs.restore(pickle.loads(pickle.dumps(snapshot)), [1])), then)
        same(future(envs, 1), expected)
        for one, given in ((envs, snapshot), (local, local.snapshot()[0])):
            one.restore(given, reseed=2)
        damaged = copy.copy(snapshot)
        vars(damaged)["content"] = snapshot.content[:-8] + "damaged+"
        for message, call in {
            "damaged": lambda: envs.restore(damaged),
            "only the snapshots that its server": lambda: envs.restore(local.snapshot()),
            "only its server reads it": lambda: local.restore(snapshot),
            "another kind of batch": lambda: other.connect().restore(snapshot),
        }.items():
            with pytest.raises(envloom.CheckpointError, match=message):
                call()
        same(future(envs, 1), future(local, 1))
