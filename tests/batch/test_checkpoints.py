"""A checkpoint gives the same future as the batch that saved it, or the save is refused.

A batch named `control` gets the same calls as the one under test, but is never saved or loaded.
"""

import ctypes.util
import functools
import importlib
import io
import json
import os
import pickle
import random
import signal
import tracemalloc
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import stateful
from envs import Faulty, Returns, Sampler
from gymnasium import spaces
from gymnasium.wrappers import FrameStackObservation, NormalizeObservation, NormalizeReward
from oracle import fields, played, resumes, same
from safetensors import safe_open
from safetensors.numpy import save_file
from scripts import output_of, started
from stateful import Walk

import envloom
from envloom import CheckpointError
from envloom._state import journal

START = "fork"
VERSION_1 = Path(__file__).parents[1] / "stored/checkpoint_1.safetensors"


@pytest.fixture
def serial(build):
    return functools.partial(build, backend="serial")


def old_gym(name):
    return lambda: importlib.import_module("gym").make(name)


FUTURE = """
    import hashlib, envloom

    def future(envs):
        digest = hashlib.sha256()
        for _ in range(1000):
            for value in envs.step(envs.sample_actions()).as_dict().values():
                parts = value.values() if isinstance(value, dict) else [value]
                for part in parts:
                    array = hasattr(part, "tobytes")
                    digest.update(part.tobytes() if array else repr(part).encode())
        return digest.hexdigest()
"""


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("CartPole-v1", {}),
        ("LunarLander-v3", {}),
        ("Hopper-v5", {}),
        ("Ant-v5", {}),
        ("MiniGrid-DoorKey-8x8-v0", {"levels": range(9)}),
        ("atari/Breakout", {"env_kwargs": {"sticky": 0.25}}),
        ("procgen/coinrun", {"levels": range(9)}),
    ],
)
@pytest.mark.needs_linux("workers")
def test_a_new_process_with_other_workers_gets_the_same_1000_steps(
    serial, tmp_path, name, arguments
):
    envs = serial(name, 2, seed=1, **arguments)
    envs.reset()
    played(envs, 290)
    envs.save(tmp_path / "run.safetensors")
    source = f"""{FUTURE}
    with envloom.make_vec({name!r}, 2, backend="process", workers=2, **{arguments}) as envs:
        envs.load("run.safetensors")
        print(future(envs))
    """
    with started(tmp_path, source) as process:
        exec("if True:" + FUTURE, here := {})
        expected = here["future"](envs)
        out, err = process.communicate(timeout=200)
    assert out.split()[-1:] == [expected], err


@pytest.mark.usefixtures("short_journal")
@pytest.mark.parametrize("autoreset", [True, False])
def test_a_save_is_exact_after_any_mix_of_steps_resets_and_settings(serial, autoreset):
    def make(**arguments):
        kinds = [functools.partial(Walk, length) for length in (2, 5, 11)]
        limit = functools.partial(gym.wrappers.TimeLimit, max_episode_steps=8)
        wrappers = [functools.partial(FrameStackObservation, stack_size=3), limit]
        return serial(kinds, autoreset=autoreset, levels=[3, 5, 8], wrappers=wrappers, **arguments)

    envs, control, choices = make(seed=0), make(seed=0), random.Random(0)
    changes = [
        lambda batch, x: batch.set_options({"start": x}, env_ids=[x % 3]),
        lambda batch, x: batch.set_attr("drift", x / 7, env_ids=[x % 3]),
        lambda batch, x: batch.call("push", x),
        lambda batch, x: batch.reset(env_ids=[x % 3], seed=[x, None][x % 2]),
        *[lambda batch, x: played(batch, x)] * 4,
    ]
    envs.reset(), control.reset()
    for _ in range(30):
        change, x = choices.choice(changes), choices.randrange(1, 9)
        change(envs, x), change(control, x)
        if choices.random() < 0.6:  # then it is saved again from what it loaded
            state, envs = envs.state_dict(), make(seed=99)
            envs.load_state_dict(state)
        same(fields(envs.observe()), fields(control.observe()))
        assert envs.seeds == control.seeds


@pytest.mark.usefixtures("short_journal")
@pytest.mark.parametrize(
    ("env", "wrappers"),
    [
        (stateful.Curriculum, []),
        (functools.partial(stateful.Curriculum, shown=8), []),
        (stateful.OwnGenerators, []),
        (stateful.Aliased, []),
        (stateful.Visits, []),
        (stateful.Nested, []),
        (stateful.Chain, []),
        (old_gym("FrozenLake-v1"), []),
        (old_gym("CartPole-v1"), []),
        (stateful.Snapshots, [functools.partial(FrameStackObservation, stack_size=2)]),
        ("HalfCheetah-v5", [NormalizeObservation, NormalizeReward]),
        ("Hopper-v5", [NormalizeObservation, NormalizeReward]),
        ("Blackjack-v1", []),
        ("Taxi-v4", []),
    ],
)
def test_state_that_no_replay_rebuilds_is_captured(serial, env, wrappers):
    saved, loaded = (serial(env, 2, wrappers=wrappers) for _ in range(2))
    saved.reset()
    played(saved, 40)
    resumes(saved, loaded, 60)


@pytest.mark.usefixtures("short_journal")
@pytest.mark.parametrize(
    ("env", "wrappers", "words"),
    [
        ("BipedalWalker-v3", [], "BipedalWalker carries.*get_state"),
        (stateful.Iterating, [], "another obs.*Give Iterating .*get_state"),
        (stateful.Entropy, [], "another obs.*Give Entropy .*get_state"),
        (Walk, [stateful.Worn], r"Worn\.things.*Give Worn .*get_state"),
        (stateful.GlobalDraws, [], "GlobalDraws.*global generator"),
    ],
)
def test_state_that_cannot_be_captured_is_refused_by_name_and_the_batch_goes_on(
    serial, tmp_path, env, wrappers, words
):
    envs = serial(env, 1, seed=0, wrappers=wrappers)
    envs.reset()
    played(envs, 40)
    before, generator = envs.observe(), np.random.get_state()[1:3]
    with pytest.raises(CheckpointError, match=f"env 0 cannot be saved: .*{words}"):
        envs.save(tmp_path / "run")
    assert not os.listdir(tmp_path)
    same(np.random.get_state()[1:3], generator)
    same(envs.step(envs.sample_actions()).prev_obs, before.obs)


@pytest.mark.usefixtures("short_journal")
@pytest.mark.parametrize("backend", ["serial", "process"])
def test_an_object_whose_class_has_no_module_is_saved(build, backend):
    kind = eval("type('Tally', (), {'count': 0})", {})  # SWIG's types have none either
    assert not hasattr(kind, "__module__")

    class Tallying(gym.Wrapper):
        def __init__(self, env):
            super().__init__(env)
            self.tally = kind()

        def step(self, action):
            self.tally.count += 1
            obs, _, *rest = super().step(action)
            return obs, self.tally.count, *rest

    saved, loaded = (build(Walk, 1, wrappers=[Tallying], backend=backend) for _ in range(2))
    saved.reset()
    played(saved, 40)
    resumes(saved, loaded)


@pytest.mark.usefixtures("short_journal")
def test_a_changed_mujoco_model_is_captured_or_named(serial):
    class Tuned(gym.Wrapper):
        def tune(self, name):
            getattr(self.unwrapped.model, name)[-1] += 0.01

    saved, loaded = (serial("Hopper-v5", 1, seed=0, wrappers=[Tuned]) for _ in range(2))
    saved.reset()
    saved.call("tune", "geom_friction")
    played(saved, 120)
    resumes(saved, loaded)
    saved.call("tune", "light_pos")
    played(saved, 120)
    with pytest.raises(CheckpointError, match=r"HopperEnv\.model"):
        saved.state_dict()


def test_instances_that_share_an_object_are_refused_and_the_live_env_is_unharmed(serial):
    class Sharing(Walk):
        def __init__(self):
            super().__init__()
            self.log = log

        def reset(self, **arguments):
            log.append(1)
            return super().reset(**arguments)

    log, only = [], Walk()
    for factory, words in ((Sharing, r"share Sharing\.log"), (lambda: only, "the same object")):
        envs = serial(factory, 1)
        envs.reset()
        played(envs, 12)
        with pytest.raises(CheckpointError, match=words):
            envs.state_dict()
        assert envs.get_attr("count") == [3]


@pytest.mark.usefixtures("short_journal")
def test_ale_pys_own_env_keeps_the_generator_of_its_sticky_actions(serial):
    saved, loaded = (serial("ALE/Pong-v5", env_kwargs={"obs_type": "ram"}) for _ in range(2))
    for _ in range(3):
        saved.reset()
        played(saved, 20)
    saved.reset()
    resumes(saved, loaded)


@pytest.mark.usefixtures("short_journal")
@pytest.mark.parametrize("backend", ["serial", "compiled"])
def test_set_attr_of_a_name_that_exists_only_after_a_reset_is_replayed(backend):
    make = functools.partial(envloom.make_vec, "Pendulum-v1", 2, backend=backend)
    with make() as saved, make() as loaded:
        saved.reset()
        saved.set_attr("state", np.array([0.1, 0.2]))
        played(saved, 7)
        saved.reset()
        resumes(saved, loaded)


def test_saving_leaves_an_open_log_whole(serial, tmp_path):
    class Logged(Walk):
        def __init__(self):
            super().__init__()
            self.log = open(tmp_path / "log", "w", buffering=1)  # noqa: SIM115

        def step(self, action):
            print(action, file=self.log)
            return super().step(action)

        def close(self):
            self.log.close()

    envs = serial(Logged)
    envs.reset()
    for action in (0, 1, 2):
        envs.step([action])
        envs.state_dict()
    assert os.listdir(tmp_path) == ["log"]
    assert (tmp_path / "log").read_text().split() == ["0", "1", "2"]


def test_a_get_state_that_means_something_else_changes_nothing(serial):
    envs, control = serial(stateful.Noisy, seed=0), serial(Walk, seed=0)
    envs.reset(), control.reset()
    envs.load_state_dict(envs.state_dict())
    same(played(envs, 20), played(control, 20))


def test_constant_data_is_not_stored(serial):
    class Trader(Walk):
        def __init__(self):
            super().__init__()
            self.prices = np.arange(100_000.0)

    envs = serial(Trader, 2)
    envs.reset()
    played(envs, 20)
    assert len(envs.state_dict()["content"]) < 20_000


def test_a_process_id_and_a_log_path_are_not_copied(serial):
    class Server(Walk):
        def __init__(self):
            super().__init__()
            self.server_pid, self.log_path = next(numbers), f"/{next(numbers)}"

    numbers = iter(range(99))
    saved, loaded = serial(Server), serial(Server)
    saved.reset()
    resumes(saved, loaded)
    for name in ("server_pid", "log_path"):
        assert loaded.get_attr(name) != saved.get_attr(name)


NEEDS_OPENGL = pytest.mark.skipif(
    not any(map(ctypes.util.find_library, ("EGL_mesa", "OSMesa"))),
    reason="the system lacks libEGL_mesa and libOSMesa",
)


@pytest.mark.parametrize(
    "name",
    ["atari/Pong", "procgen/maze", "FrozenLake-v1", pytest.param("Hopper-v5", marks=NEEDS_OPENGL)],
)
def test_observe_and_render_show_the_saved_moment(serial, name):
    saved, loaded = serial(name, 1, seed=0), serial(name, 1)
    saved.reset()
    at_the_start = saved.render()
    played(saved, 30)
    for _ in range(100):  # a random walk may have come back to where it began
        if ((picture := saved.render()) != at_the_start).any():
            break
        played(saved, 1)
    else:
        pytest.fail("the picture never changes")
    loaded.load_state_dict(saved.state_dict())
    same(loaded.render(), picture)
    same(fields(loaded.observe()), fields(saved.observe()))


def test_nested_and_shapeless_spaces_load_on_another_back_end(build, serial):
    space = spaces.Dict(
        text=spaces.Text(4),
        graph=spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(3)),
        rest=spaces.Tuple([spaces.Sequence(spaces.Discrete(3)), spaces.MultiBinary(2)]),
    )
    factory = functools.partial(Sampler, space, space)
    saved, loaded = build(factory, 3, seed=0), serial(factory, 3)
    saved.reset()
    played(saved, 9)
    resumes(saved, loaded)
    resumes(loaded, saved)


def test_saving_before_a_reset_after_a_fault_and_with_envs_in_flight(serial, tmp_path):
    armed = tmp_path / "armed"
    kinds = [functools.partial(Faulty, "raise", "step", armed)] * 2
    saved, loaded = serial(kinds, seed=4), serial(kinds)
    loaded.reset()
    loaded.load_state_dict(saved.state_dict())
    with pytest.raises(envloom.UsageError, match="has not been reset"):
        loaded.step([0, 0])
    same(fields(loaded.reset()), fields(saved.reset()))
    state = saved.state_dict()
    armed.touch()
    with pytest.raises(envloom.EnvError):
        saved.step([0, 0])
    armed.unlink()
    saved.reset(env_ids=[0])
    with pytest.raises(CheckpointError, match=r"env 1 .*since a fault"):
        saved.state_dict()
    saved.load_state_dict(state)
    same(played(saved, 5), played(loaded, 5))
    saved.send([0, 0])
    with pytest.raises(envloom.UsageError, match="in flight"):
        saved.state_dict()


def test_what_is_not_plain_data_is_named(serial):
    envs = serial(Walk)
    envs.reset(options={"start": 1, "hook": print})
    with pytest.raises(CheckpointError, match="its options, under 'hook'"):
        envs.state_dict()
    envs = serial(functools.partial(Returns, info={"thing": stateful.Thing()}), seed=0)
    envs.set_attr("observe", functools.partial(np.zeros, 1, np.float32))
    envs.reset()
    with pytest.raises(CheckpointError, match="'observe'"):
        envs.state_dict()


def test_an_env_and_splits_can_be_saved_with_torch_beside_a_model(tmp_path):
    import torch

    def through_torch(state):
        torch.save({"model": torch.nn.Linear(1, 1).state_dict(), "envs": state}, b := io.BytesIO())
        return torch.load(io.BytesIO(b.getvalue()), weights_only=True)["envs"]

    with envloom.make(Walk, seed=0, array="torch") as env, envloom.make(Walk) as other:
        env.reset()
        env.step(env.sample_action())
        other.load_state_dict(through_torch(env.state_dict()))
        assert other.step(other.sample_action()).reward == env.step(env.sample_action()).reward
        env.save(tmp_path / "env")
        env.step(0)
        env.load(tmp_path / "env")
        assert env.observe().episode_length == 2

    make = functools.partial(envloom.make_splits, Walk, 2, backend="serial")
    with make(seed=0) as saved, make(seed=1) as loaded, make(train=5) as unlike:
        saved.train.reset()
        played(saved.train, 12)
        valid = loaded.valid
        valid.reset()
        loaded.load_state_dict(through_torch(saved.state_dict()))
        same(played(loaded.train, 30), played(saved.train, 30))
        same(fields(valid.reset()), fields(saved.valid.reset()))
        same(fields(loaded.test.reset()), fields(saved.test.reset()))
        saved.save(tmp_path / "splits")
        with pytest.raises(CheckpointError, match="levels train"):
            unlike.load(tmp_path / "splits")
        with pytest.raises(CheckpointError, match="of one batch or env, not Splits"):
            loaded.load(tmp_path / "env")


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"env": "MountainCarContinuous-v0", "env_kwargs": {}}, "its env is 'Pendulum-v1'"),
        ({"num_envs": 3}, "num_envs is 2, and here it is 3"),
        ({"env_kwargs": {"g": 3.0}}, "env_kwargs g is 9.0, and here it is 3.0"),
        ({"env_kwargs": {}}, "env_kwargs g"),
        ({"levels": range(4)}, "levels"),
        ({"autoreset": False}, "autoreset"),
        ({"wrappers": [NormalizeObservation]}, "observation space obs low"),
        ({"wrappers": [gym.wrappers.ClipAction]}, "action space"),
        ({"wrappers": [NormalizeReward]}, "env 0 cannot be loaded: its layers"),
    ],
)
def test_another_kind_of_batch_refuses_by_name_and_is_left_as_it_was(serial, other, words):
    arguments = {"env": "Pendulum-v1", "num_envs": 2, "env_kwargs": {"g": 9.0}, "seed": 0}
    saved, envs, control = serial(**arguments), *(serial(**arguments | other) for _ in range(2))
    saved.reset(), envs.reset(), control.reset()
    with pytest.raises(CheckpointError, match=words):
        envs.load_state_dict(saved.state_dict())
    same(played(envs, 5), played(control, 5))


def test_a_load_is_refused_if_the_envs_code_has_changed(serial):
    class Later(Walk):
        def extra(self):
            return 1.0

    Later.__name__ = "Walk"
    saved, envs, control = (serial([Walk, kind], seed=0) for kind in (Walk, Later, Later))
    saved.reset(), envs.reset(), control.reset()
    played(saved, 3)
    with pytest.raises(CheckpointError, match=r"env 1 cannot be loaded: .*another obs"):
        envs.load_state_dict(saved.state_dict())
    same(played(envs, 5), played(control, 5))


def test_a_bad_file_gets_a_clear_error_and_changes_nothing(serial, tmp_path):
    envs, control, path = serial(Walk, seed=0), serial(Walk, seed=0), tmp_path / "new/run"
    envs.reset(), control.reset()
    envs.save(path)
    whole, choices = path.read_bytes(), random.Random(0)
    with safe_open(path, "numpy") as file:
        metadata, tensors = file.metadata(), {"state": file.get_tensor("state")}
    assert json.loads(metadata["about"]) == {"env": "Walk", "num_envs": 1}
    same(played(envs, 3), played(control, 3))
    start = len(whole) - len(tensors["state"])
    bad = [whole[:n] for n in (0, 5, 40, start, len(whole) - 1)] + [whole + b"x", pickle.dumps({})]
    for at in (0, 7, *choices.sample(range(start, len(whole)), 20)):
        bad.append(whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :])
    for content in bad:
        path.write_bytes(content)
        with pytest.raises(CheckpointError, match=r"run is .*(damaged|cut short)"):
            envs.load(path)
    for changed, words in (({"version": "3"}, "version 3.*upgrade"), ({"format": "pt"}, "not a")):
        save_file(tensors, path, metadata | changed)
        with pytest.raises(CheckpointError, match=words):
            envs.load(path)
    for state, words in (
        (None, "expected what state_dict"),
        ({}, "expected what state_dict"),
        ({**envs.state_dict(), "version": 3}, "version 3.*upgrade"),
        ({"format": metadata["format"]}, "format version is None"),
        ({"format": metadata["format"], "version": 2}, "content is missing"),
    ):
        with pytest.raises(CheckpointError, match=words):
            envs.load_state_dict(state)
    with pytest.raises(FileNotFoundError):
        envs.load(tmp_path / "missing")
    with pytest.raises(envloom.UsageError, match="regular file"):
        envs.save(tmp_path)
    same(played(envs, 12), played(control, 12))


@pytest.mark.needs_linux("a limit on the size of files")
def test_a_kill_during_save_leaves_the_earlier_file_whole(serial, tmp_path):
    # The kernel ends the process in the middle of the write, at the limit on a file's size.
    source = """
        import resource, signal, envloom, stateful
        envs = envloom.make_vec(stateful.Walk, seed=0)
        envs.reset()
        envs.save("run")
        envs.step([0])
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
        envs.save("run")
    """
    with started(tmp_path, source) as process:
        assert process.wait(60) == -signal.SIGXFSZ
    envs = serial(Walk)
    envs.load(tmp_path / "run")
    assert envs.observe().first[0]


def test_format_version_1_loads_for_ever(serial):
    """The file is never written again. It was saved after the calls that `control` gets here."""
    envs, control = (version_1_batch(serial, seed) for seed in (None, 0))
    version_1_past(control)
    envs.load(VERSION_1)
    same(fields(envs.observe()), fields(control.observe()))
    same(played(envs, 50), played(control, 50))


def version_1_batch(make, seed):
    kinds = [stateful.Curriculum, stateful.Snapshots, stateful.Aliased]
    return make(kinds, seed=seed, levels=range(100), wrappers=[NormalizeReward])


def version_1_past(envs):
    envs.reset(options={"start": np.float32(2)})
    played(envs, 12)
    envs.set_attr("drift", 0.25)
    envs.call("push", distance=3)
    envs.set_options({"start": 4}, env_ids=[0])
    envs.reset(env_ids=[2])
    played(envs, 2)


def test_past_the_cap_saving_is_refused_until_the_next_episode(serial, monkeypatch, short_journal):
    monkeypatch.setattr(journal, "BATCH_CAP", 0)
    monkeypatch.setattr(journal, "LEAST_CAP", 400)
    saved, loaded = (serial(functools.partial(Walk, 100)) for _ in range(2))
    saved.reset()
    played(saved, 80)
    with pytest.raises(CheckpointError, match=r"cap of .*get_state"):
        saved.state_dict()
    played(saved, 25)
    resumes(saved, loaded)


@pytest.mark.parametrize("length", [9, 10**9])
def test_the_journal_does_not_grow_without_bound(serial, monkeypatch, length):
    monkeypatch.setattr(journal, "PATIENCE", 0)
    monkeypatch.setattr(journal, "BATCH_CAP", 0)
    monkeypatch.setattr(journal, "LEAST_CAP", 8000)
    envs, actions = serial(functools.partial(Walk, length)), np.zeros(1, np.int64)
    envs.reset()
    tracemalloc.start()
    try:
        sizes = []
        for _ in range(3):
            for _ in range(5120):  # 41 KB of actions
                envs.step(actions)
            sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert sizes[2] - sizes[0] < 30_000


@pytest.mark.needs_linux("the installed command")
def test_the_command_saves_and_resumes(tmp_path):
    source = """
        import json, subprocess, sys
        def run(*flags):
            command = [sys.executable, "-m", "envloom", "run", "Taxi-v4", "--num-envs=1", "--json"]
            return subprocess.run([*command, *flags], capture_output=True, text=True)
        whole = run("--seed=0", "--steps=250")
        run("--seed=0", "--steps=150", "--save=run")
        rest = run("--steps=100", "--resume=run")
        print(*(json.loads(r.stdout)["mean_return"] for r in (whole, rest)))
        missing = run("--resume=none")
        print(missing.returncode, missing.stderr.count("\\n"))
    """
    whole, rest, code, lines = output_of(tmp_path, source).split()
    assert whole == rest != "None"
    assert (code, lines) == ("1", "1")
