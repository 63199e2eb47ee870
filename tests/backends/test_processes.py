"""Workers: what they can run, and that nothing outlives the caller."""

import functools
import gc
import multiprocessing
import os
import signal
import sys
import threading

import psutil
import pytest
from envs import Counter
from scripts import all_end, output_of, started

import envloom

CALLER = """
    import functools, subprocess, time
    import envloom
    from envs import Faulty

    class Parent(Faulty):
        def __init__(self, how):
            super().__init__(how, "step")
            self.child = subprocess.Popen(["sleep", "999"]).pid

    stuck = [functools.partial(Parent, how) for how in ("hang", "sleep")]
    envs = envloom.make_vec(stuck, workers=2, start=START)
    envs.reset()
    pids = envs.worker_pids + envs.get_attr("child")
    envs.send([0, 0])
    time.sleep(0.2)
    print(*pids, flush=True)
"""


@pytest.mark.parametrize("start", ["fork", "fresh"])
@pytest.mark.parametrize("ending", ["raises", "returns", "SIGINT", "SIGTERM", "SIGKILL"])
def test_nothing_outlives_the_caller(tmp_path, ending, start):
    last = {"raises": "1 / 0", "returns": "pass"}.get(ending, "envs.recv()")
    with started(tmp_path, f"{CALLER}\n    {last}".replace("START", repr(start))) as caller:
        pids = [int(pid) for pid in caller.stdout.readline().split()]
        assert len(pids) == 4
        pids += [child.pid for child in psutil.Process(caller.pid).children()]  # the template
        if ending.startswith("SIG"):
            os.killpg(caller.pid, getattr(signal, ending))  # to its group, as a terminal does
        _, errors = caller.communicate(timeout=10)
    assert all_end(pids)
    assert errors.count("Traceback") == (ending in ("raises", "SIGINT"))


def test_a_fork_of_the_caller_neither_uses_nor_holds_the_workers(tmp_path):
    source = """
        import os, signal, sys, time
        import envloom
        from envs import Counter

        envs = envloom.make_vec(Counter, 2, workers=2)
        envs.reset()
        if not os.fork():
            try:
                envs.step([1, 1])
            except envloom.UsageError:
                sys.exit(0)
            sys.exit(1)
        assert os.wait()[1] == 0
        assert envs.step([0, 0]).obs.tolist() == [[1], [1]]
        if not os.fork():
            time.sleep(60)
        print(*envs.worker_pids, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    with started(tmp_path, source) as caller:
        pids = [int(pid) for pid in caller.stdout.readline().split()]
        try:
            assert len(pids) == 2
            assert all_end(pids)
        finally:
            os.killpg(caller.pid, signal.SIGKILL)


def test_workers_outlive_the_thread_that_made_them(build):
    made = []
    thread = threading.Thread(target=lambda: made.append(build(Counter, 2)))
    thread.start()
    thread.join()
    made[0].reset()
    assert made[0].step([0, 0]).obs.tolist() == [[1], [1]]


def test_many_batches_leave_no_descriptor_process_thread_or_memory():
    me = psutil.Process()

    def cycle(count):
        for index in range(count):
            backend = "process" if index % 10 else "serial"
            start = "fork" if index % 7 else "fresh"
            with envloom.make_vec(Counter, 64, workers=1, backend=backend, start=start) as envs:
                envs.reset()
                envs.step(envs.sample_actions())
            yield envs  # a closed batch that is still referred to holds nothing either

    def held():
        maps = [m.path for m in me.memory_maps(grouped=False) if "envloom" in m.path[:16]]
        return me.num_fds(), me.children(), threading.active_count(), maps

    list(cycle(3))
    gc.collect()
    before, memory = held(), me.memory_info().rss
    kept = list(cycle(30))
    assert held() == before
    del kept
    gc.collect()
    assert me.memory_info().rss - memory < 5 * 2**20


def test_a_batch_that_is_dropped_ends_its_workers():
    envs = envloom.make_vec(Counter, 2, workers=2)
    pids = envs.worker_pids
    del envs
    assert all_end(pids, 0)


@pytest.mark.parametrize("start", ["fork", "fresh"])
def test_a_script_with_no_main_guard(tmp_path, start):
    source = """
        import dataclasses
        import gymnasium as gym, minigrid, numpy as np
        import envloom

        print("ran")
        START = 4

        @dataclasses.dataclass
        class Note:
            text: str

        class Mine(gym.Env):
            observation_space = gym.spaces.Discrete(9)
            action_space = gym.spaces.Discrete(2)
            def reset(self, *, seed=None, options=None):
                return START, {"note": Note("hi")}
            def step(self, action):
                return 5, 1.0, False, False, {}

        gym.register("Mine-v0", entry_point=Mine, max_episode_steps=1)
        gym.register("ByName-v0", entry_point="__main__:Mine", max_episode_steps=1)
        envloom.register("mine", lambda: gym.make("ByName-v0"))
        sources = ["Mine-v0", "ByName-v0", "mine", lambda: gym.make("Mine-v0")]
        with envloom.make_vec(sources, workers=2, start=HOW) as envs:
            assert envs.reset().info == ({"note": Note("hi")},) * 4
            step = envs.step([0] * 4)
            print(step.obs.tolist(), step.truncated.all())

        gym.spec("MiniGrid-Empty-5x5-v0").max_episode_steps = 1
        with envloom.make_vec(lambda: gym.make("MiniGrid-Empty-5x5-v0"), 4, start=HOW) as envs:
            envs.reset()
            print(envs.step([0] * 4).truncated.tolist())
    """
    lines = output_of(tmp_path, source.replace("HOW", repr(start))).splitlines()
    assert lines[-3:] == ["ran", "[4, 4, 4, 4] True", "[True, True, True, True]"]
    assert lines.count("ran") == 1


@pytest.mark.parametrize("start", ["fork", "fresh"])
def test_a_worker_imports_no_extra_and_may_do_what_an_env_may_do_alone(build, start):
    import torch  # noqa: F401

    class Busy(Counter):
        def report(self):
            with multiprocessing.get_context("fork").Pool(1) as pool:
                result = pool.apply(abs, (-3,))
            print("an env may print")
            return result, {"torch", "jax", "typer"} & set(sys.modules), os.sched_getaffinity(0)

    envs = build(Busy, 2, start=start)
    loaded = {"torch", "jax", "typer"} & set(sys.modules) if start == "fork" else set()
    envs.reset()
    for _ in range(200):
        envs.step([0, 0])
    assert envs.call("report") == [(3, loaded, os.sched_getaffinity(0))] * 2


def test_without_linuxs_own_calls(tmp_path):
    """As on macOS: no memfd, no affinity, and no choice of the signal that a closed pipe sends."""
    (tmp_path / "plain.py").write_text(
        "import fcntl, os\ndel os.sched_getaffinity, fcntl.F_SETSIG\n"
        "from envloom._backends.process import descriptors\ndescriptors._memfd_create = None\n"
    )
    source = """
        import plain, os, signal
        import envloom
        from envloom._backends.process import launch
        from envs import Faulty

        launch._PROGRAM = "import plain; " + launch._PROGRAM
        envs = envloom.make_vec([Faulty, lambda: Faulty("sleep", "step")], start="fresh")
        envs.reset()
        assert envs.step([0], [0]).obs.tolist() == [[1]]
        envs.send([0, 0])
        print(*envs.worker_pids, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    with started(tmp_path, source) as caller:
        pids = [int(pid) for pid in caller.stdout.readline().split()]
    assert pids
    assert all_end(pids)


def test_a_factory_that_cannot_be_pickled_needs_a_fork_or_the_serial_back_end(build):
    lock = threading.Lock()
    with pytest.raises(envloom.UsageError, match=r'must be picklable.*backend="serial"'):
        build(lambda: lock and Counter(), 2, start="fresh")
    assert len(build(lambda: lock and Counter(), 2, start="fork").reset()) == 2
    assert len(build(functools.partial(Counter, closed=None), 2, backend="serial").reset()) == 2


@pytest.mark.parametrize("start", ["fork", "fresh"])
def test_what_a_script_defines_behaves_as_it_does_alone(tmp_path, start):
    source = """
        import pickle, warnings
        from random import random
        from numpy.random import default_rng, rand
        import envloom
        from envs import Counter

        SCALE = 1
        class Note:
            made = 0
            def scale(self):
                return SCALE

        class Mine(Counter):
            def reset(self, *, seed=None, options=None):
                Note.made += 1
                pickle.dumps(Note())
                inner = envloom.make("inner").get_attr("length")
                return [0], {"note": Note(), "seen": (Note.made, inner), "luck": (random(), rand())}

        envloom.register("inner", lambda: Counter(9))
        with envloom.make_vec(Mine, 2, workers=2, seed=0, start=START) as envs:
            Note.made, SCALE = 77, 5
            envs.reset(options={"note": Note()})
            a, b = envs.reset().info
        print(a["seen"], Note.made, a["note"].scale(), len({*a["luck"], *b["luck"]}))

        rng = default_rng()
        with warnings.catch_warnings(record=True) as caught:
            envloom.make_vec(lambda: Counter(rng.integers(9)), 2, workers=2, start=START).close()
        print("generator 'rng'" in str(caught[0].message))
    """
    source = source.replace("START", repr(start))
    assert output_of(tmp_path, source).splitlines() == ["(2, 9) 77 5 4", "True"]


def test_a_caller_with_closed_standard_streams(tmp_path):
    source = """
        import os
        import envloom
        from envs import Counter

        class Chatty(Counter):
            def observe(self):
                print("noise", flush=True)
                return super().observe()

        os.close(0), os.close(1)
        with envloom.make_vec(Chatty, 2) as envs:
            envs.reset()
            assert envs.step([0], [1]).obs.tolist() == [[1]]
    """
    assert output_of(tmp_path, source) == ""
