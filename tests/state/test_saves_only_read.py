"""A save leaves the live envs, their simulators and the user's files as they were."""

import argparse
import contextlib
import dataclasses
import enum
import functools
import multiprocessing
import os
import pathlib
import pickle
import queue
import random
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import threading

import gymnasium as gym
import numpy as np
import psutil
import pytest
from oracle import fields, played, resumes, same
from scripts import alive, kill, output_of
from stateful import Curriculum, Thing, Walk

import envloom
from envloom import CheckpointError
from envloom._backends.process import trial_process
from envloom._state import journal

START = "fork"


class Appending(Walk):
    def __init__(self, path):
        super().__init__()
        self.log = open(path, "a", buffering=1)  # noqa: SIM115

    def step(self, action):
        self.log.write("x\n")
        return super().step(action)

    def close(self):
        self.log.close()


def test_a_log_that_many_envs_append_to_stays_whole(build, tmp_path):
    envs = build(functools.partial(Appending, tmp_path / "log"), 8)
    envs.reset()
    for _ in range(20):
        played(envs, 2)
        envs.state_dict()
    assert os.listdir(tmp_path) == ["log"]
    assert (tmp_path / "log").read_text() == "x\n" * 320


@pytest.mark.parametrize("start", ["fork", "fresh"])
@pytest.mark.needs_linux("cat and test")
def test_a_trial_changes_no_file_and_reads_what_it_wrote(batch, tmp_path, start):
    class Tidy(Walk):
        def __init__(self):
            super().__init__()
            self.folder = tmp_path / "run"
            shutil.rmtree(self.folder, ignore_errors=True)
            (self.folder / "deep").mkdir(parents=True, exist_ok=True)
            (self.folder / "mine").write_text(str(os.getpid()))
            assert (self.folder / "mine").read_text() == str(os.getpid())
            assert int(subprocess.check_output(["cat", self.folder / "mine"])) == os.getpid()
            with open(self.folder / "opened", "w", opener=os.open) as file:
                file.write("x")
            np.save(self.folder / "draft.npy", np.arange(3))
            os.replace(self.folder / "draft.npy", self.folder / "table.npy")
            assert np.load(self.folder / "table.npy").sum() == 3
            own = self.folder / os.urandom(4).hex()
            own.mkdir()
            (own / "latest").symlink_to(self.folder / "mine")
            assert os.listdir(own) == ["latest"]
            with contextlib.closing(sqlite3.connect(tmp_path / "db")) as db, db:
                db.execute(f"create table t{own.name} (x)")
            with tempfile.NamedTemporaryFile("w") as file:
                subprocess.run(["test", "-f", file.name], check=True)

        def close(self):
            os.remove(self.folder / "mine")

    def files():
        return {p: (p.stat().st_mtime_ns, p.stat().st_ino) for p in tmp_path.rglob("*")}

    envs = batch(Tidy, 1, start=start)
    envs.reset()
    before, children = files(), psutil.Process().children(recursive=True)
    envs.state_dict()
    assert files() == before
    assert psutil.Process().children(recursive=True) == children


@pytest.mark.needs_linux("a fork, which keeps the real open")
def test_a_write_that_cannot_be_diverted_is_refused(build, tmp_path):
    class Early(Walk):
        def __init__(self, write=open):
            super().__init__()
            with write(tmp_path / "log", "w") as file:
                file.write(str(os.getpid()))

    envs = build(Early, backend="serial")
    envs.reset()
    with pytest.raises(CheckpointError, match=r"may not change.*log"):
        envs.state_dict()
    assert (tmp_path / "log").read_text() == str(os.getpid())


@pytest.mark.needs_linux("workers")
def test_a_kill_during_a_save_leaves_the_log_whole(build, tmp_path):
    class Fatal(Appending):
        def close(self):
            if os.getpid() not in pids() and alive(pids()[0]):
                os.kill(pids()[0], 9)

    def pids():
        return list(map(int, (tmp_path / "pids").read_text().split()))

    envs = build(functools.partial(Fatal, tmp_path / "log"), 4)
    (tmp_path / "pids").write_text(" ".join(map(str, envs.worker_pids)))
    envs.reset()
    played(envs, 5)
    with pytest.raises(envloom.EnvError, match="SIGKILL"):
        envs.state_dict()
    assert sorted(os.listdir(tmp_path)) == ["log", "pids"]
    assert (tmp_path / "log").read_text() == "x\n" * 20


@pytest.mark.parametrize("how", ["crashes", "hangs"])
def test_a_second_instance_that_fails_costs_the_first_nothing(build, tmp_path, how):
    class Once(Walk):
        def __init__(self):
            super().__init__()
            if (tmp_path / "built").exists():
                os.abort() if how == "crashes" else threading.Event().wait()
            (tmp_path / "built").touch()

    envs, control = build(Once, seed=0, timeout=0.5), build(Walk, seed=0)
    envs.reset(), control.reset()
    with pytest.raises(CheckpointError, match=r"second instance .*(SIGABRT|timeout)"):
        envs.state_dict()
    same(played(envs, 12), played(control, 12))


@pytest.mark.parametrize("backend", ["serial", "process"])
@pytest.mark.needs_linux("a window with no display")
def test_an_env_whose_close_quits_pygame(tmp_path, backend):
    source = f"""
        import envloom
        human = {{"render_mode": "human"}}
        with envloom.make_vec("CartPole-v1", 2, backend={backend!r}, env_kwargs=human) as envs:
            envs.reset()
            envs.step([0, 1])
            state = envs.state_dict()
            expected = envs.step([0, 1]).obs
            envs.load_state_dict(state)
            print((envs.step([0, 1]).obs == expected).all())
    """
    assert output_of(tmp_path, source).splitlines()[-1] == "True"


@pytest.mark.needs_linux("sleep and waitpid")
def test_a_trial_never_ends_the_live_envs_child(batch):
    class Parent(Walk):
        def __init__(self):
            super().__init__()
            self.simulator = subprocess.Popen(["sleep", "99"]).pid

        def close(self):
            os.kill(self.simulator, 9)
            os.waitpid(self.simulator, 0)

    envs = batch(Parent, 2)
    envs.reset()
    children = envs.get_attr("simulator")
    state = envs.state_dict()
    assert all(map(alive, children))
    envs.load_state_dict(state)
    assert all(map(alive, envs.get_attr("simulator")))
    assert not any(map(alive, children))


@pytest.mark.usefixtures("short_journal")
def test_an_attributes_name_makes_it_a_handle_only_where_a_trial_cannot_tell(batch):
    class Harbour(Walk):
        def __init__(self):
            super().__init__()
            self.port = random.SystemRandom().randrange(2000, 10**9)  # shows at once
            self.secret = random.SystemRandom().randrange(10**9)  # shows late
            self.map_file, self.episodes, self.owner_pid = "maps/0.txt", 0, os.getpid()

        def reset(self, **arguments):
            self.episodes += 1
            self.map_file = f"maps/{min(self.episodes, 3)}.txt"
            return super().reset(**arguments)

        def extra(self):
            return self.port + (self.secret + int(self.map_file[5])) * (self.episodes > 7)

    saved, loaded = batch(Harbour, 2), batch(Harbour, 2)
    saved.reset()
    played(saved, 40)
    resumes(saved, loaded, 50)
    assert loaded.get_attr("owner_pid") == (loaded.worker_pids or [os.getpid()] * 2)


def test_instance_attributes_are_neither_compared_nor_copied(batch):
    class Timed(Walk):
        def __init__(self):
            super().__init__()
            self.run, self.timers = random.SystemRandom().random(), [Thing()]
            self.timers[0].wear = self.run

    class Listed(Timed):
        instance_attributes = ("run", "timers")

    envs, saved, loaded = batch(Timed), batch(Listed), batch(Listed)
    envs.reset(), saved.reset()
    with pytest.raises(CheckpointError, match=r"Timed\.timers.*instance_attributes"):
        envs.state_dict()
    resumes(saved, loaded)
    assert loaded.get_attr("run") != saved.get_attr("run")


def test_a_level_raised_in_episode_3_is_there_after_30000_steps(build):
    class Late(Walk):
        def __init__(self):
            super().__init__(50)
            self.cfg, self.episodes = argparse.Namespace(level=1), 0

        def reset(self, **arguments):
            self.episodes += 1
            self.cfg.level += self.episodes == 3
            return super().reset(**arguments)

        def step(self, action):
            obs, _, done, *rest = super().step(action)
            return obs, self.cfg.level * done, done, *rest

    saved, loaded = (build(Late, backend="serial") for _ in range(2))
    saved.reset()
    for _ in range(30_010):
        saved.step(np.zeros(1, np.int64))
    resumes(saved, loaded, 60)
    assert loaded.get_attr("cfg") == [argparse.Namespace(level=2)]


@pytest.mark.usefixtures("short_journal")
def test_a_task_picked_from_a_list_and_a_large_random_map_are_saved(batch):
    class Tasks(Curriculum):
        def __init__(self):
            super().__init__()
            self.tasks = [argparse.Namespace(goal=goal) for goal in range(5)]
            self.terrain = np.random.default_rng().random(20_000)

        def reset(self, **arguments):
            self.task = self.tasks[self.episodes // 2 % 5]
            return super().reset(**arguments)

        def extra(self):
            return self.task.goal + self.terrain[self.count]

    saved, loaded = batch(Tasks, 2), batch(Tasks, 2)
    saved.reset()
    played(saved, 50)
    resumes(saved, loaded, 100)


def test_what_the_factory_shares_with_the_trainer_stays_shared_after_a_load(build):
    class Tuned(Walk):
        def __init__(self, cfg):
            super().__init__()
            self.cfg = cfg

        def extra(self):
            return self.cfg["scale"] + self.cfg["more"][0]

    more = [0]
    cfg = {"scale": 1, "more": more}
    envs = build(lambda: Tuned(cfg), 2, backend="serial")
    envs.reset()
    state = envs.state_dict()
    cfg["scale"], more[0] = 5, 50
    envs.load_state_dict(state)
    assert cfg == {"scale": 1, "more": [0]}
    cfg["scale"], more[0] = 2, 20
    assert envs.step([0, 0]).obs[:, 1].tolist() == [22, 22]


class Phase(enum.Enum):
    EARLY, LATE = range(2)


@dataclasses.dataclass
class Goal:
    place: tuple


def test_enums_paths_and_dataclasses_in_infos_and_options_are_saved(batch):
    class Rich(Walk):
        def step(self, action):
            *rest, _ = super().step(action)
            return *rest, {"phase": Phase.LATE, "file": pathlib.Path("a"), "goal": Goal((1, 2))}

    saved, loaded = batch(Rich, 2), batch(Rich, 2)
    saved.reset(options={"goal": Goal((3, Phase.EARLY))})
    played(saved, 4)
    resumes(saved, loaded)


def test_loading_unpickles_and_imports_nothing_from_the_file(build, tmp_path):
    envs = build(Walk, backend="serial")
    envs.reset()
    envs.set_options({"phase": Phase.LATE})
    envs.save(tmp_path / "run")
    source = f"""
        import importlib.util, sys, envloom, stateful
        sys.path.append({os.path.dirname(__file__)!r})
        with envloom.make_vec(stateful.Walk) as envs:
            envs.load("run")
            print({__name__!r} in sys.modules, bool(importlib.util.find_spec({__name__!r})))
    """
    assert output_of(tmp_path, source) == "False True"  # Phase's module could have been imported
    content = (tmp_path / "run").read_bytes()
    assert b"LATE" in content
    assert pickle.dumps(Phase.LATE, 4)[:3] not in content


def test_a_set_of_objects_that_point_back_at_their_owner_is_compared(batch):
    class World:
        pass

    class Crowded(Walk):
        def reset(self, **arguments):
            self.world = World()
            self.world.creatures = {Thing() for _ in range(50)}
            for number, creature in enumerate(self.world.creatures):
                creature.wear, creature.world, creature.peers = number, self.world, {creature}
            return super().reset(**arguments)

    saved, loaded = batch(Crowded), batch(Crowded)
    saved.reset()
    played(saved, 12)
    resumes(saved, loaded)


def test_what_only_rendering_makes_is_passed_over(batch):
    class Drawn(Walk):
        metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

        def render(self):
            self.sprites = [Thing()]
            return np.zeros((2, 2, 3), np.uint8)

    saved, loaded = batch(Drawn), batch(Drawn)
    saved.reset()
    saved.render()
    resumes(saved, loaded)


@pytest.mark.parametrize("on_fault", ["raise", "restart"])
@pytest.mark.needs_linux("workers")
def test_large_calls_that_change_nothing_do_not_fill_the_journal(build, monkeypatch, on_fault):
    class Hindsight(Walk):
        def compute_reward(self, achieved, desired):
            return -np.abs(achieved - desired).sum(-1)

        def learn(self, samples):
            self.drift += samples.mean()
            return self.drift

    monkeypatch.setattr(journal, "BATCH_CAP", 0)
    make = functools.partial(build, functools.partial(Hindsight, 1000), 2, seed=0)
    envs, control, goals = make(on_fault=on_fault), make(), np.ones((1024, 3))
    envs.reset(), control.reset()
    for _ in range(50):
        for _ in range(8):
            envs.call("compute_reward", goals, goals, env_ids=[0])
        envs.call("learn", goals[:50]), control.call("learn", goals[:50])
        same(played(envs, 1), played(control, 1))
    if on_fault == "restart":
        kill(envs)
        same(played(envs, 3), played(control, 3))
    resumes(envs, make())


@pytest.mark.needs_linux("workers")
def test_a_global_generator_that_was_used_in_an_earlier_episode_is_refused(build, short_journal):
    class Rare(Walk):
        def extra(self):
            return random.random() if self.count == 8 else 0.0

    envs = build(Rare, 2, seed=0)
    envs.reset()
    played(envs, 28)
    with pytest.raises(CheckpointError, match=r"\(random\).*isolate_random=True"):
        envs.state_dict()


def test_a_load_that_fails_only_at_its_end_leaves_a_batch_that_a_reset_mends(batch, tmp_path):
    class Picky(Walk):
        def __init__(self):
            super().__init__()
            if (tmp_path / "armed").exists() and "envloom-trial" not in tempfile.gettempdir():
                (tmp_path / "armed").unlink()
                raise OSError("the licence is taken")

    envs = batch(Picky, 1, seed=0)
    envs.reset()
    state = envs.state_dict()
    (tmp_path / "armed").touch()
    with pytest.raises(CheckpointError, match=r"needs a reset.*licence"):
        envs.load_state_dict(state)
    assert not envs.reset().fault.any()
    assert fields(envs.step([0]))["episode_length"].tolist() == [1]


def test_sb3s_monitor_keeps_its_file(batch, tmp_path):
    from stable_baselines3.common.monitor import Monitor

    envs = batch(lambda: Monitor(gym.make("CartPole-v1"), str(tmp_path / "run")), seed=0)
    envs.reset()
    episodes = sum(row["done"].sum() for row in played(envs, 100))
    envs.state_dict()
    assert len((tmp_path / "run.monitor.csv").read_text().splitlines()) == 2 + episodes


@pytest.mark.skipif(sys.platform != "linux", reason="only there is a trial a fork")
@pytest.mark.parametrize("lacking", ["Python, as conda's", "the C library too"])
def test_trials_need_no_memfd_create(build, monkeypatch, tmp_path, lacking):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    if "C library" in lacking:
        monkeypatch.setattr("envloom._backends.process.descriptors._memfd_create", None)
    caller, fatal = os.getpid(), tmp_path / "fatal"

    class Writing(Walk):
        def step(self, action):
            os.write(data.fileno(), b"x")
            if os.getpid() != caller and fatal.exists():
                os._exit(3)
            return super().step(action)

    with open(tmp_path / "data", "w+b") as data:
        envs = build(Writing, backend="serial", start="fork")
        envs.reset()
        played(envs, 3)
        envs.state_dict()
        assert (tmp_path / "data").read_bytes() == b"xxx"
        fatal.touch()
        with pytest.raises(CheckpointError, match=r"lost its worker in step\(\).*code 3"):
            envs.state_dict()


@pytest.mark.needs_linux("a fork")
def test_a_trial_leaves_torchs_files_shared_memory_and_the_scripts_queues_alone(build, tmp_path):
    import torch

    steps, frames = multiprocessing.Value("i"), queue.Queue(3)
    visits = np.memmap(tmp_path / "visits", np.int64, "w+", shape=1)

    class Reporting(Walk):
        def __init__(self):
            super().__init__()
            torch.save(None, tmp_path / "best")

        def step(self, action):
            steps.value += 1
            visits[0] += 1
            frames.put(action)
            torch.save(self.count, tmp_path / "best")
            return super().step(action)

    envs = build(Reporting, backend="serial")
    envs.reset()
    played(envs, 3)
    torch.save("the best", tmp_path / "best")
    envs.state_dict()
    assert (steps.value, visits[0], torch.load(tmp_path / "best")) == (3, 3, "the best")


@pytest.mark.needs_linux("a fork")
def test_a_trial_that_waits_for_a_thread_which_it_lacks_is_refused(build, monkeypatch):
    monkeypatch.setattr(trial_process, "_MOST_IDLE", 0.5)
    caller, answered = os.getpid(), threading.Event()

    class Asking(Walk):
        def extra(self):
            return 0.0 if os.getpid() == caller else answered.wait()  # as for a thread's answer

    envs = build(Asking, backend="serial")
    envs.reset()
    with pytest.raises(CheckpointError, match=r"(?s)waited in reset.*answered\.wait"):
        envs.state_dict()


def test_a_file_that_the_constructor_picks_at_random_is_state(batch, tmp_path):
    for number in range(99):
        (tmp_path / f"level{number}").write_text(str(number))

    class Picking(Curriculum):
        def __init__(self):
            super().__init__()
            self.level_file = str(tmp_path / f"level{random.SystemRandom().randrange(99)}")

        def extra(self):
            return int(pathlib.Path(self.level_file).read_text()) if self.episodes > 3 else 0

    saved, loaded = batch(Picking, 4), batch(Picking, 4)
    saved.reset()
    resumes(saved, loaded)


def test_a_large_call_that_changes_only_a_simulator_is_replayed(batch):
    gravity = {}

    class Remote(Walk):
        def set_task(self, task):
            gravity[id(self)] = task.sum()
            return True

        def extra(self):
            return gravity.get(id(self), 0) * (self.count > 5)

    saved, loaded = batch(Remote), batch(Remote)
    saved.reset()
    saved.call("set_task", np.ones(500))
    resumes(saved, loaded)


@pytest.mark.needs_linux("a fork to fall back on")
def test_a_serial_save_sees_the_scripts_settings_after_jax(tmp_path):
    source = """
        import jax, pandas, tqdm, envloom, stateful

        jax.numpy.ones(1).block_until_ready()
        stateful.Walk.table = pandas.DataFrame({"x": [5.0]})

        class Trader(stateful.Walk):
            def extra(self):
                self.bar = getattr(self, "bar", None) or tqdm.tqdm(total=9)
                return self.table.x[0]

        with envloom.make(Trader) as env:
            env.reset()
            env.load_state_dict(env.state_dict())
            print(env.step(0).obs[1])
    """
    assert output_of(tmp_path, source) == "5.0"
