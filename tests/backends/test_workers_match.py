"""A worker's env is the caller's env, whether the worker is a fork or a fresh interpreter."""

import fcntl
import functools
import os
import signal
import textwrap

import psutil
import pytest
from envs import Counter
from oracle import played, same
from scripts import all_end, kill, output_of
from stateful import Walk

import envloom

START = "fork"

MYENV = """
    import argparse
    import gymnasium as gym, numpy as np

    parser = argparse.ArgumentParser()
    parser.add_argument("--hard", type=int, default=1)
    ARGS = parser.parse_known_args()[0]
    REWARD, CONFIG, LEVELS = 1, {"bonus": 1}, ["first"]
    SHAPING, RNG, TABLE = np.negative, np.random.default_rng(), np.zeros(10**6)
    _ready, _table = False, None

    class World(gym.Env):
        observation_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float64)
        action_space = gym.spaces.Discrete(2)
        gravity = 1

        def __init__(self, config=CONFIG):
            global _ready, _table
            if not _ready:
                _ready, _table = True, iter(range(9))
            self.config, self.map = config, np.random.random()

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            return [self.map], {}

        def step(self, action):
            return [self.map], REWARD, False, False, {}

        def bonus(self):
            return 1

        def settings(self):
            numbers = REWARD, self.gravity, self.bonus(), self.config["bonus"], ARGS.hard
            return *numbers, LEVELS, _table is not None
"""


@pytest.fixture(params=["fork", "fresh"])
def start(request):
    return request.param


@pytest.fixture
def run(tmp_path):
    """What a script prints, beside the module `myenv`. HOW stands for the start method."""
    (tmp_path / "myenv.py").write_text(textwrap.dedent(MYENV))

    def run(source, start="auto"):
        source = "import envloom\n" + textwrap.dedent(source).replace("HOW", repr(start))
        return output_of(tmp_path, source).splitlines()

    return run


def test_what_the_script_has_set_in_a_module(run, start, tmp_path):
    (tmp_path / "plugin.py").write_text("import myenv\nmyenv.LEVELS.append('second')\n")
    (tmp_path / "entry.py").write_text("import myenv, plugin\nWorld = myenv.World\n")
    source = """
        import sys, warnings
        sys.argv += ["--hard", "100"]
        import gymnasium as gym, entry, myenv

        myenv.World()
        myenv.REWARD, myenv.World.gravity, myenv.CONFIG["bonus"] = 5, 6, 8
        myenv.World.bonus = lambda self: 7
        gym.register("World-v0", "entry:World")
        for env in "World-v0", lambda: gym.make("World" + "-v0"):
            with warnings.catch_warnings(action="ignore"):
                envs = envloom.make_vec(env, 2, workers=2, start=HOW)
            myenv.REWARD, before = 9, myenv.REWARD  # too late
            envs.reset()
            print(envs.describe()["start"], envs.step([0, 0]).reward, *envs.call("settings"))
            myenv.REWARD = before
    """
    settings = "(5, 6, 7, 8, 100, ['first', 'second'], True)"
    assert run(source, start) == [f"{start} [5. 5.] {settings} {settings}"] * 2


def test_a_fresh_worker_names_what_it_cannot_carry_and_worker_init_mends_it(run):
    source = """
        import re, warnings
        import numpy as np, myenv

        def shape():
            myenv.SHAPING, myenv.RNG, myenv.TABLE[123_457] = np.sign, np.random.default_rng(5), 1
            vars(myenv).pop("LEVELS", None)

        shape()
        for init in None, shape:
            with warnings.catch_warnings(record=True) as caught:
                envloom.make_vec(myenv.World, 2, start="fresh", worker_init=init).close()
            print(re.findall(r"myenv.(\\w+)", " ".join(str(w.message) for w in caught)))
    """
    assert run(source) == ["['LEVELS', 'RNG', 'SHAPING', 'TABLE']", "[]"]


def test_gin_torchs_dtype_and_what_the_trainer_shares(run, start, tmp_path):
    (tmp_path / "ginned.py").write_text(
        "import gin, myenv\n"
        "@gin.configurable\n"
        "class Bound(myenv.World):\n"
        "    def __init__(self, shared, size=1):\n"
        "        super().__init__()\n"
        "        self.shared, self.size = shared, size\n"
        "    def seen(self):\n"
        "        import torch\n"
        "        return self.size, torch.zeros(1).dtype, [float(x[0]) for x in self.shared]\n"
    )
    source = """
        import multiprocessing, os, signal, warnings
        import gin, torch, ginned

        warnings.simplefilter("ignore")
        gin.bind_parameter("Bound.size", 3)
        torch.set_default_dtype(torch.float64)
        shared = multiprocessing.Manager().list([0]), torch.zeros(1).share_memory_()
        make = lambda: ginned.Bound(shared)
        with envloom.make_vec(make, 2, workers=1, start=HOW, on_fault="restart") as envs:
            envs.reset()
            state = envs.state_dict()
            shared[0][0] = shared[1][0] = 1
            print(envs.call("seen")[1])
            envs.load_state_dict(state)
            os.kill(envs.worker_pids[0], signal.SIGKILL)
            assert not envs.step([0, 0]).fault.any()
            shared[0][0] += 1
            shared[1][0] += 1
            print(envs.call("seen")[1])
    """
    assert run(source, start) == [f"(3, torch.float64, [{x}, {x}])" for x in (1.0, 2.0)]


def test_an_id_that_the_script_registered_in_old_gym(run, start):
    source = """
        import gym
        from gym.envs.classic_control import CartPoleEnv

        class Mine(CartPoleEnv):
            pass

        gym.register("Mine-v0", entry_point="__main__:Mine", max_episode_steps=1)
        with envloom.make_vec(lambda: gym.make("Mine-v0"), 2, start=HOW) as envs:
            envs.reset()
            print(envs.step([0, 0]).truncated)
    """
    assert run(source, start)[-1] == "[ True  True]"


@pytest.mark.parametrize("imported", ["import myenv", ""])
def test_a_file_that_is_edited_during_the_run(run, start, imported):
    source = f"""
        import os, pathlib, signal
        import gymnasium as gym
        {imported}
        gym.register("World-v0", "myenv:World", disable_env_checker=True)
        with envloom.make_vec("World-v0", 2, workers=2, on_fault="restart", start=HOW) as envs:
            envs.reset()
            path = pathlib.Path("myenv.py")
            path.write_text(path.read_text().replace("[self.map], REWARD", "[self.map], 77777"))
            os.kill(envs.worker_pids[0], signal.SIGKILL)
            step = envs.step([0, 0])
            envs.state_dict()
            print(step.reward, step.fault)
    """
    assert run(source, start) == ["[1. 1.] [False False]"]


def test_a_constructor_that_draws_from_a_generator_that_the_script_seeded(run, start):
    source = """
        import numpy as np, myenv

        def maps():
            with envloom.make_vec(myenv.World, 4, workers=2, start=HOW) as envs:
                return envs.get_attr("map")

        np.random.seed(0)
        first, second = maps(), maps()
        np.random.seed(0)
        print(maps() == first, len({*first, *second}), first)
    """
    [line] = run(source, start)
    assert line.startswith("True 8 ")
    assert run(source, start) == [line]


def test_unseeded_batches_and_a_modules_own_generator_differ_between_workers(run, tmp_path):
    (tmp_path / "noisy.py").write_text(
        "import numpy as np, myenv\n"
        "rngs = {'noise': np.random.default_rng()}\n"
        "class Noisy(myenv.World):\n"
        "    def __init__(self): pass\n"
        "    def draw(self): return np.random.random(), rngs['noise'].random()\n"
    )
    source = """
        import noisy
        a, b = (envloom.make_vec(noisy.Noisy, 2, workers=2).call("draw") for _ in range(2))
        print(len({x for x, _ in a + b}), len({y for _, y in a}))
    """
    assert run(source) == ["4 2"]


def test_a_class_of_the_script_is_the_same_on_both_sides(run, start):
    source = """
        import enum, myenv

        class Mode(enum.Enum):
            HARD = 1

        class Mine(myenv.World):
            def reset(self, *, seed=None, options=None):
                return [options["mode"] is Mode.HARD], {"mode": Mode.HARD}

        with envloom.make_vec(Mine, 2, start=HOW) as envs:
            step = envs.reset(options={"mode": Mode.HARD})
            print(step.obs[1], step.info[1]["mode"] is Mode.HARD)
    """
    assert run(source, start) == ["[1.] True"]


@pytest.mark.parametrize(
    ("use", "expected"),
    [
        ("import torch; x = torch.ones(400, 400); torch.set_num_threads(2); (x @ x).exp()", "fork"),
        ("import numpy as np; x = np.ones((400, 400)); x @ x", "fork"),
        ("import cv2, numpy; cv2.resize(numpy.ones((999, 999, 3), 'u1'), (1500, 1500))", "fork"),
        ("import jax; jax.jit(jax.numpy.sin)(jax.numpy.ones(9)).block_until_ready()", "fresh"),
        ("import envloom; e = envloom.make('Hopper-v5'); e.reset(); e.render()", "fresh"),
        ("import pygame; pygame.init(); pygame.display.set_mode((9, 9))", "fresh"),
    ],
    ids=["torch", "BLAS", "OpenCV", "JAX", "OpenGL", "pygame"],
)
def test_an_env_may_use_what_the_caller_has_used(run, use, expected):
    source = f"""
        import myenv

        def use():
            {use}

        class Mine(myenv.World):
            def step(self, action):
                use()
                return super().step(action)

        use()
        with envloom.make_vec(Mine, backend="process", timeout=60) as envs:
            envs.reset()
            print(envs.describe()["start"], envs.step([0]).reward)
        use()
    """
    assert run(source)[-1] == f"{expected} [1.]"


def test_a_fork_keeps_none_of_the_callers_handlers_pipes_or_buffers(run, tmp_path):
    (tmp_path / "data").write_text("abcdef")
    source = """
        import atexit, os, signal, subprocess, tempfile, myenv

        atexit.register(print, "the caller's exit handler")
        signal.signal(signal.SIGTERM, lambda *_: print("the caller's signal handler"))
        folder = tempfile.TemporaryDirectory()
        cat = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
        log, data = open("log", "a"), open("data", "rb", buffering=0)
        log.write("header ")
        data.read(1)
        print("unflushed")

        class Mine(myenv.World):
            def use(self):
                log.write("env ")
                log.flush()
                self.own = open(f"own{os.getpid()}", "w")
                self.own.write("never closed")
                self.folder = tempfile.TemporaryDirectory()
                return data.read(2), self.folder.name

        with envloom.make_vec(Mine, 2, workers=2) as envs:
            cat.stdin.close()
            cat.wait(10)
            read, folders = zip(*envs.call("use"))
            pids = envs.worker_pids
        with envloom.make_vec(Mine, 2, workers=2, on_fault="restart") as envs:
            envs.reset()
            os.kill(envs.worker_pids[0], signal.SIGTERM)
            envs.step([0, 0])
        log.close()
        print(read, data.read(1), open("log").read(), [open(f"own{p}").read() for p in pids])
        print(os.path.exists(folder.name), any(map(os.path.exists, folders)))
    """
    assert run(source) == [
        "unflushed",
        "(b'bc', b'bc') b'b' header env env  ['never closed', 'never closed']",
        "True False",
        "the caller's exit handler",
    ]


def test_a_module_that_holds_a_thread_pool_gets_its_own(run, tmp_path):
    (tmp_path / "pooled.py").write_text(
        "import concurrent.futures, types, myenv\n"
        "tools = types.SimpleNamespace(pools=[concurrent.futures.ThreadPoolExecutor(1)])\n"
        "tools.pools[0].submit(int).result()\n"
        "class Pooled(myenv.World):\n"
        "    def work(self): return tools.pools[0].submit(abs, -2).result(20)\n"
    )
    source = """
        import threading, warnings, pooled
        with envloom.make_vec(pooled.Pooled, 2) as envs:
            print(envs.describe()["start"], envs.call("work"))
        lock = threading.Lock()
        with warnings.catch_warnings(record=True) as caught:
            with envloom.make_vec(lambda: lock and pooled.Pooled(), 2) as envs:
                print(envs.describe()["start"], "pooled.tools.pools" in str(caught[0].message))
    """
    assert run(source) == ["fresh [2, 2]", "fork True"]


def test_a_module_that_an_env_imports_as_it_steps_keeps_its_code(run, start, tmp_path):
    (tmp_path / "late.py").write_text("REWARD = 2")
    source = """
        import os, signal, myenv

        class Mine(myenv.World):
            def step(self, action):
                import late
                return [self.map], late.REWARD, False, False, {}

        with envloom.make_vec(Mine, 2, workers=2, on_fault="restart", start=HOW) as envs:
            envs.reset()
            for _ in range(300):
                envs.step([0, 0])
            open("late.py", "w").write("REWARD = 2000")
            os.kill(envs.worker_pids[0], signal.SIGKILL)
            print(envs.step([0, 0]).reward)
    """
    assert run(source, start) == ["[2. 2.]"]


def test_a_python_that_lacks_a_private_part_gives_fresh_workers_or_is_named(run):
    source = """
        import atexit, platform, myenv

        del atexit._clear
        with envloom.make_vec(myenv.World, 2, workers=1) as envs:
            print(envs.describe()["start"], len(envs.reset()))
        try:
            envloom.make_vec(myenv.World, 2, start="fork")
        except envloom.UsageError as error:
            print(f"{platform.python_version()} has no _clear" in str(error))
    """
    assert run(source) == ["fresh 2", "True"]


def test_a_library_that_cannot_say_whether_it_has_threads_gives_fresh_workers(run):
    source = """
        import logging, sys, numba, myenv

        def show_start():
            with envloom.make_vec(myenv.World, 2, workers=1) as envs:
                print(envs.describe()["start"])

        show_start()
        del numba.threading_layer
        logging.basicConfig(stream=sys.stdout, level="INFO", format="%(message)s")
        show_start()
        print(numba.__version__)
    """
    before, logged, after, version = run(source)
    assert (before, after) == ("fork", "fresh")
    assert version in logged


def test_a_file_lock_ends_when_the_caller_closes_its_file(build, tmp_path):
    with open(tmp_path / "lock", "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        envs = build(Counter, 2)
    with open(tmp_path / "lock", "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    assert len(envs.reset()) == 2


def test_a_caller_that_is_a_daemon_and_an_env_that_reports_through_a_queue(run):
    source = """
        import multiprocessing, myenv
        multiprocessing.set_start_method("fork")  # the default until Python 3.14
        news = multiprocessing.Queue()

        class Mine(myenv.World):
            def step(self, action):
                news.put(int(action))
                return super().step(action)

        def train():
            with envloom.make_vec(Mine, 2, workers=1) as envs:
                envs.reset()
                envs.step([0, 1])
                envs.state_dict()
            news.put("end")

        multiprocessing.Process(target=train, daemon=True).start()
        print(list(iter(lambda: news.get(timeout=30), "end")))
    """
    assert run(source) == ["[0, 1]"]


def test_in_a_notebook(run, start):
    source = """
        from jupyter_client.manager import start_new_kernel

        cells = [
            "import envloom, myenv; myenv.REWARD = 5",
            "class Mine(myenv.World):\\n    def fail(self):\\n        raise OSError  # in a cell",
            "envs = envloom.make_vec(Mine, 2, start=HOW); envs.reset(); envs.state_dict()",
            "print(envs.describe()['start'], envs.step([0, 0]).reward)",
            "try: envs.call('fail')\\nexcept OSError as e: print('# in a cell' in e.__notes__[0])",
        ]

        def show(message):
            if message["content"].get("name") == "stdout" or message["msg_type"] == "error":
                print(message["content"].get("text", message["content"]), end="")

        manager, client = start_new_kernel()
        try:
            for cell in cells:
                client.execute_interactive(cell, output_hook=show, timeout=60)
        finally:
            manager.shutdown_kernel(now=True)
    """
    assert run(source, start) == [f"{start} [5. 5.]", "True"]


def test_a_traceback_shows_the_scripts_line(run, start):
    source = """
        import ctypes, myenv

        class Mine(myenv.World):
            def step(self, action):
                if action:
                    ctypes.string_at(0)  # a crash
                raise OSError  # an error

        with envloom.make_vec(Mine, backend="process", start=HOW) as envs:
            for action, words in enumerate(["# an error", "# a crash"]):
                envs.reset()
                try:
                    envs.step([action])
                except envloom.EnvError as error:
                    print(words in error.traceback, "script.py" in error.traceback)
    """
    assert run(source, start) == ["True True"] * 2


def test_a_forked_worker_has_little_memory_of_its_own(run):
    source = """
        import psutil, torch
        torch.nn.Linear(64, 64)(torch.ones(64))
        with envloom.make_vec("CartPole-v1", 64, workers=2, array="torch") as envs:
            envs.reset()
            for _ in range(600):
                envs.step(envs.sample_actions())
            sizes = [psutil.Process(pid).memory_full_info().uss for pid in envs.worker_pids]
            print(envs.describe()["start"], max(sizes) < 40 * 2**20)
    """
    assert run(source) == ["fork True"]


def test_worker_init_runs_once_in_each_worker_before_its_envs(build, start, tmp_path):
    def init():
        os.environ["LENGTH"] = "7"
        with open(tmp_path / "pids", "a") as file:
            print(os.getpid(), file=file)

    def make():
        return Counter(int(os.environ["LENGTH"]))

    envs = build(make, 5, worker_init=init, start=start, on_fault="restart")
    pids = envs.worker_pids
    envs.reset()
    envs.state_dict()
    kill(envs)
    assert envs.get_attr("length") == [7] * 5
    written = sorted(map(int, (tmp_path / "pids").read_text().split()))
    assert written == sorted([*pids, envs.worker_pids[0]])
    assert "LENGTH" not in os.environ


def test_worker_init_on_the_other_back_ends_and_bad_arguments(build):
    calls = []
    envs = build(Counter, 3, backend="serial", worker_init=lambda: calls.append(1))
    assert (calls, envs.describe()["start"]) == ([1], None)
    for count in (1, 8):
        with envloom.make_vec("CartPole-v1", count, worker_init=int) as envs:
            assert envs.describe()["backend"] == "process"
    with pytest.raises(envloom.EnvError, match="worker_init raised ZeroDivisionError"):
        build(Counter, 2, worker_init=lambda: 1 / 0)
    for bad in ({"worker_init": 3}, {"start": "spawn"}, {"isolate_random": "yes"}):
        with pytest.raises(envloom.UsageError, match=next(iter(bad))):
            envloom.make_vec(Counter, 2, **bad)


def test_a_lost_template_costs_no_data(build, caplog):
    make = functools.partial(build, Walk, 4, seed=0)
    envs, calm = make(on_fault="restart"), make(backend="serial")
    envs.reset(), calm.reset()
    template = psutil.Process(envs.worker_pids[0]).ppid()
    os.kill(template, signal.SIGKILL)
    assert all_end([template])
    same(played(envs, 5), played(calm, 5))
    envs.load_state_dict(envs.state_dict())
    kill(envs)
    same(played(envs, 20), played(calm, 20))
    assert "template process was lost" in caplog.text


def test_a_forked_envs_warnings_follow_the_scripts_filters(run):
    source = """
        import warnings, myenv

        class Mine(myenv.World):
            def warn(self):
                warnings.warn("old", DeprecationWarning)

        warnings.simplefilter("error", DeprecationWarning)
        with envloom.make_vec(Mine, 2) as envs:
            try:
                envs.call("warn")
            except DeprecationWarning as error:
                print(error)
    """
    assert run(source) == ["old"]
