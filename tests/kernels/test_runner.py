"""A built-in kernel inside the step loop: on every back end, under wrappers, and beside Python."""

import copy
import logging
import pickle

import gymnasium
import numpy as np
import originals
import pytest
from gymnasium.envs.classic_control import AcrobotEnv, CartPoleEnv, PendulumEnv
from originals import Originals, calls_of
from scripts import output_of

import envloom
from envloom._backends import choice
from envloom._kernels.classic import STOCK

START = "fork"
SHORT = {"max_episode_steps": 17}


@pytest.mark.parametrize("name", STOCK)
def test_a_held_batch_equals_the_originals(name):
    assert originals.check(name, 60, env_kwargs=SHORT) >= 6


def test_workers_keep_the_kernel(short_journal):
    originals.check_killed_worker("CartPole-v1", 40, env_kwargs=SHORT)


def test_a_checkpoint_moves_between_kernel_and_python(short_journal):
    originals.check_checkpoints("Pendulum-v1", 25, env_kwargs=SHORT)


def test_some_envs_step_while_others_wait(batch):
    envs, real = batch("CartPole-v1", 5, env_kwargs=SHORT), Originals("CartPole-v1", 5, SHORT)
    real.reset(envs)
    rng = np.random.default_rng(0)
    for _ in range(80):
        real.play(envs, 1, env_ids=rng.permutation(5)[: rng.integers(1, 6)].tolist())
    assert real.episodes > 10


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("CartPole-v1", {"levels": range(9)}),
        ("CartPole-v1", {"autoreset": False}),
        ("MiniGrid-FourRooms-v0", {"levels": range(9), "env_kwargs": {"max_steps": 10}}),
    ],
)
def test_levels_and_manual_resets_give_the_rows_of_the_python_env(build, name, arguments):
    runs = []
    for kernels in (True, False):
        envs = build(name, 3, backend="serial", seed=1, kernels=kernels, **arguments)
        steps = [envs.reset()]
        for _ in range(100):
            steps.append(envs.step(envs.sample_actions()))
            if len(finished := steps[-1].env_id[steps[-1].done & ~steps[-1].first]):
                steps.append(envs.reset(env_ids=finished))
        envs.load_state_dict(envs.state_dict())
        steps.append(envs.step(envs.sample_actions()))
        runs.append(envloom.Step.concat(steps).as_dict())
    assert runs[0]["done"].sum() > 5
    np.testing.assert_equal(*runs)


@pytest.mark.parametrize(
    "name", ["MountainCar-v0", "Taxi-v4", "MiniGrid-DoorKey-5x5-v0", "InvertedPendulum-v5"]
)
def test_a_batch_can_be_saved_just_after_the_kernel_has_reset_it(build, name):
    same = {"env_kwargs": {"max_episode_steps": 2}}
    envs, real = build(name, 2, backend="serial", **same), Originals(name, 2, **same)
    real.reset(envs)
    real.play(envs, 12)
    with calls_of(type(real.envs[0].unwrapped).reset) as calls:
        real.play(envs, 4)
    assert len(calls) == 4  # those of the real envs
    python = build(name, 2, backend="serial", kernels=False, **same)
    python.load_state_dict(envs.state_dict())
    real.play(python, 3)


def test_the_options_of_a_reset_hold_for_that_envs_later_ones(build):
    envs = build("CartPole-v1", 2, backend="serial", env_kwargs={"max_episode_steps": 1})
    envs.reset()
    for options in (None, {"low": 0.1, "high": 0.11}, {}):
        envs.reset(options=options, env_ids=[1])
        for _ in range(8):
            assert (envs.step([0, 0]).obs[:, 0] > 0.09).tolist() == [False, bool(options)]


def test_attributes_are_read_and_set_between_kernel_steps(build):
    envs, real = build("CartPole-v1", 2, backend="serial"), Originals("CartPole-v1", 2)
    real.reset(envs)
    for gravity in (3.0, 20.0, 9.8):
        real.play(envs, 12)
        for name in ("state", "_elapsed_steps"):
            theirs = [env.get_wrapper_attr(name) for env in real.envs]
            np.testing.assert_equal(envs.get_attr(name), theirs)
        real.set_attr(envs, "gravity", gravity)
    real.set_attr(envs, "_max_episode_steps", 3)
    real.play(envs, 12)
    with calls_of(CartPoleEnv.step) as calls:
        envs.step([0, 1])
    assert not calls


@pytest.mark.parametrize("gap", [2, 3, 4])
@pytest.mark.parametrize("name", ["InvertedPendulum-v5", "minigrid:MiniGrid-Empty-5x5-v0"])
def test_only_a_call_at_every_step_keeps_a_slow_env_in_python(build, name, gap):
    envs, real = build(name, 2, backend="serial"), Originals(name, 2)
    real.reset(envs)

    def python_steps(rounds, steps):
        with calls_of(type(real.envs[0].unwrapped).step) as calls:
            for _ in range(rounds):
                envs.get_attr("render_mode")
                real.play(envs, steps)
        return len(calls) / (2 * rounds * steps) - 1  # less those of the originals

    assert python_steps(140, 1) > 0.8
    python_steps(260 // gap, gap)  # the longest wait
    assert python_steps(10, gap) == 0


def test_a_state_that_was_set_is_kept_as_it_is_until_its_env_moves(build):
    envs, real = build("Pendulum-v1", 2, backend="serial"), Originals("Pendulum-v1", 2)
    real.reset(envs)
    real.play(envs, 20)
    real.set_attr(envs, "state", [0.3, 0.1])
    real.play(envs, 5, env_ids=[0])
    assert envs.get_attr("state", env_ids=[1]) == [[0.3, 0.1]]
    real.play(envs, 5)


def test_an_env_that_the_kernel_cannot_follow_steps_in_python_beside_the_others(build, caplog):
    envs, real = build("CartPole-v1", 3, backend="serial"), Originals("CartPole-v1", 3)
    real.reset(envs)
    real.play(envs, 20)
    envs.set_attr("gravity", np.float32(9.1), env_ids=[1])
    real.envs[1].unwrapped.gravity = np.float32(9.1)
    with caplog.at_level(logging.WARNING, "envloom"):
        real.play(envs, 300)
    assert ["env 1 steps in Python" in text and "gravity" in text for text in caplog.messages] == [
        True
    ]
    with calls_of(CartPoleEnv.step) as calls:
        envs.step([0, 1, 0])
    assert len(calls) == 1


def test_a_bad_value_from_a_kernel_is_the_fault_of_that_env_alone(build):
    runs = []
    for kernels in (True, False):
        envs = build("Pendulum-v1", 4, workers=1, seed=0, on_fault="restart", kernels=kernels)
        envs.reset()
        steps = [envs.step(envs.sample_actions()) for _ in range(20)]
        envs.set_attr("state", np.array([0.0, 1e25]), env_ids=[1])  # its cost overflows float32
        steps += [envs.step(envs.sample_actions()) for _ in range(20)]
        runs.append(envloom.Step.concat(steps))
    assert runs[0].env_id[runs[0].fault].tolist() == [1]
    for name in ("fault", "reward", "obs"):
        np.testing.assert_equal(*(getattr(run[run.env_id != 1], name) for run in runs))


def test_a_fault_names_the_env_by_its_id_in_the_batch(build):
    envs = build("Pendulum-v1", 4, backend="process")
    envs.reset()
    for _ in range(20):
        envs.step(envs.sample_actions())
    envs.set_attr("state", np.array([0.0, 1e25]), env_ids=[3])
    with pytest.raises(envloom.EnvError, match=r"env 3 .* step.*reward overflows"):
        envs.step(envs.sample_actions())


class Planner(gymnasium.Wrapper):
    """Changes a parameter at each step, and looks ahead on copies of the env."""

    def step(self, action):
        self.unwrapped.LINK_MASS_1 = 1.0 + self.np_random.random()
        ahead = [copy.deepcopy(self.env), pickle.loads(pickle.dumps(self.env))]
        guesses = [env.step(action)[0] for env in ahead]
        obs, reward, terminated, truncated, _ = self.env.step(action)
        return obs, reward, terminated, truncated, {"guesses": np.array(guesses)}


def test_a_wrapper_may_change_and_copy_the_env_under_it(build):
    envs = build("Acrobot-v1", 2, backend="serial", wrappers=[Planner], env_kwargs=SHORT)
    real = Originals("Acrobot-v1", 2, SHORT, [Planner])
    real.reset(envs)
    real.play(envs, 40)
    with calls_of(AcrobotEnv.step) as calls:
        envs.step([0, 1])
    assert len(calls) == 4  # of the copies alone


class Copier(gymnasium.Wrapper):
    """Looks ahead on a shallow copy, keeps a deep one, and now and then goes back to its state."""

    def reset(self, **arguments):
        result = self.env.reset(**arguments)
        self.start, self.steps = copy.deepcopy(self.unwrapped), 0
        return result

    def step(self, action):
        self.steps += 1
        if self.steps == 9:
            vars(self.unwrapped).update(copy.deepcopy(vars(self.start)))
        ahead = copy.copy(self.unwrapped).step(0)[0]  # in MiniGrid, a turn to the left
        ahead = ahead["image"] if isinstance(ahead, dict) else ahead
        return *self.env.step(action)[:4], {"ahead": ahead}


@pytest.mark.parametrize("name", ["Acrobot-v1", "minigrid:MiniGrid-DoorKey-5x5-v0"])
def test_a_copy_of_a_wrapped_env_takes_nothing_of_the_kernel_along(name):
    originals.check_checkpoints(name, 25, wrappers=[Copier], env_kwargs=SHORT)


class Direct(gymnasium.Wrapper):
    """Reads and sets attributes of the env below it, which it takes to be the bare one."""

    def step(self, action):
        self.env.LINK_MASS_1 = 1.0 + self.env.np_random.random()
        return *self.env.step(action)[:4], {"state": self.env.state}


class Exacting(gymnasium.Wrapper):
    def step(self, action):
        return *self.env.step(action)[:4], {"is_bare": type(self.env) is AcrobotEnv}


class Rewiring(gymnasium.Wrapper):
    def step(self, action):
        if self.np_random.random() < 0.1:
            old = self.env.step
            self.unwrapped.step = lambda action: old(2 - action)
        return self.env.step(action)


@pytest.mark.parametrize(("wrapper", "calls"), [(Direct, 0), (Exacting, 2), (Rewiring, 2)])
def test_a_wrapper_on_the_bare_env_keeps_the_kernel_if_it_cannot_tell(build, wrapper, calls):
    envs, real = build(lambda: wrapper(AcrobotEnv()), 2, backend="serial"), Originals("Taxi-v4", 2)
    real.envs = [wrapper(AcrobotEnv()) for _ in real.envs]
    real.reset(envs)
    real.play(envs, 40)
    with calls_of(AcrobotEnv.step) as seen:
        envs.step([0, 1])
    assert len(seen) == calls


def test_an_id_of_the_users_own_function_is_not_held(build, monkeypatch):
    mine = []

    def make():
        mine.append(AcrobotEnv())
        return mine[-1]

    spec = gymnasium.envs.registration.EnvSpec("Mine-v0", make)
    monkeypatch.setitem(gymnasium.registry, "Mine-v0", spec)
    envs, real = build("Mine-v0", 2, backend="serial"), Originals("Mine-v0", 2)
    real.reset(envs)
    real.play(envs, 20)
    for env in mine:
        env.dt = 0.1
    real.play(envs, 5)


def test_worker_init_runs_before_mujoco_is_imported(tmp_path):
    source = """
        import sys, envloom
        def init():
            assert "mujoco" not in sys.modules
        with envloom.make_vec("Hopper-v5", 2, worker_init=init) as envs:
            print(envs.describe()["kernel"])
    """
    assert output_of(tmp_path, source).endswith("Hopper-v5")


def test_the_env_of_a_factory_stays_up_to_date(build):
    mine = gymnasium.make("Acrobot-v1")
    envs, real = build(lambda: mine, 1, backend="serial"), Originals("Acrobot-v1", 1)
    real.reset(envs)
    real.play(envs, 20)
    np.testing.assert_equal(mine.unwrapped.state, real.envs[0].unwrapped.state)
    mine.unwrapped.dt = real.envs[0].unwrapped.dt = 0.1
    real.play(envs, 20)


@pytest.mark.parametrize("kernels", [True, False])
def test_a_step_that_is_set_on_a_stock_wrapper_is_never_skipped(build, kernels):
    envs = build("CartPole-v1", 2, backend="serial", kernels=kernels)
    envs.reset()
    envs.set_attr("step", lambda action: (np.zeros(4, np.float32), 7.0, False, False, {}))
    assert all((envs.step([0, 1]).reward == 7).all() for _ in range(300))


class Heavier(PendulumEnv):
    def step(self, action):
        return super().step(action / 2)


@pytest.mark.parametrize(
    ("env", "arguments", "reason"),
    [
        ("CartPole-v1", {"kernels": False}, "kernels=False"),
        ("LunarLander-v3", {}, "no kernel for LunarLander"),
        (Heavier, {}, "subclass"),
        (lambda: gymnasium.make("CartPole-v1"), {}, "as fast"),
        (lambda: Planner(AcrobotEnv()), {}, "Planner.step may need self.env to be the bare env"),
    ],
)
def test_describe_says_why_there_is_no_kernel(batch, env, arguments, reason):
    described = batch(env, 2, **arguments).describe()
    assert described["kernel"] is None
    assert reason in described["kernel_reason"]


def test_a_patched_class_gets_no_kernel(build, monkeypatch):
    step = CartPoleEnv.step
    monkeypatch.setattr(CartPoleEnv, "step", lambda env, action: step(env, 1 - action))
    envs, real = build("CartPole-v1", 2, backend="serial"), Originals("CartPole-v1", 2)
    assert "patched" in envs.describe()["kernel_reason"]
    real.reset(envs)
    real.play(envs, 30)


def test_the_compiled_back_end_cannot_be_had_without_kernels():
    with pytest.raises(envloom.UsageError, match="kernels=False"):
        envloom.make_vec("CartPole-v1", 2, backend="compiled", kernels=False)


@pytest.mark.parametrize(
    ("count", "arguments", "backend"),
    [
        (32, {}, "serial"),
        (33, {}, "process"),
        (2, {"workers": 1}, "process"),
        (2, {"timeout": 60}, "process"),
        (2, {"kernels": False}, "process"),
        (2, {"wrappers": [gymnasium.Wrapper]}, "process"),
    ],
)
@pytest.mark.needs_linux("workers")
def test_auto_gives_a_few_quick_envs_no_workers(monkeypatch, count, arguments, backend):
    monkeypatch.setattr(choice, "usable_cores", lambda: 2)
    with envloom.make_vec("MiniGrid-Empty-5x5-v0", count, **arguments) as envs:
        assert envs.describe()["backend"] == backend


@pytest.mark.needs_linux("affinity")
def test_such_a_batch_can_be_saved_after_an_interrupt_in_a_step_or_a_save(tmp_path):
    source = """
        import os, signal, numpy as np, envloom
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        envs, other = (envloom.make_vec("MiniGrid-DoorKey-5x5-v0", 32, seed=0) for _ in "ab")
        assert envs.describe()["backend"] == "serial"
        envs.reset()
        actions = envs.sample_actions()
        for work in (lambda: envs.step(actions), envs.state_dict, lambda: envs.step(actions)):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.05)
                while True:
                    work()
            except KeyboardInterrupt:
                state = envs.state_dict()
            envs.observe()
        other.load_state_dict(state)
        np.testing.assert_equal(envs.step(actions).as_dict(), other.step(actions).as_dict())
        print("exact")
    """
    assert output_of(tmp_path, source).endswith("exact")
