"""`evaluate` plays the same episodes on any batch, and its intervals equal SciPy's."""

import functools
import importlib
import itertools
import math
import os
import signal
import subprocess
import sys
import warnings

import gymnasium as gym
import kernels
import numpy as np
import pytest
from envs import Counter, Faulty, Goal
from scipy import stats

import envloom
from envloom import Decision, UsageError, evaluate, rollout


class ShortOrLong(Counter):
    """Lasts 1 or 100 steps, as its generator decides."""

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        self.length = 1 if self.np_random.random() < 0.5 else 100
        return result


class PaysItsSeed(Counter):
    """One step, whose reward is the seed of the reset, plus a bonus."""

    bonus = 0

    def __init__(self):
        super().__init__(1)

    def reset(self, *, seed=None, options=None):
        self.pay = (seed or 0) + (options or {}).get("bonus", 0)
        return super().reset(seed=seed)

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, self.pay + self.bonus, *rest


@pytest.fixture
def serial(build):
    return functools.partial(build, backend="serial")


def zeros(step):
    return np.zeros(len(step), np.int64)


def push_toward_lean(step):
    return step.obs[:, 2] > 0


def plain_loop_return(env, seed, choose):
    obs, _ = env.reset(seed=seed)
    total, done = 0.0, False
    while not done:
        obs, reward, terminated, truncated, _ = env.step(choose(obs))
        total, done = total + reward, terminated or truncated
    return total


@pytest.mark.parametrize("autoreset", [True, False])
@pytest.mark.parametrize("num_envs", [1, 4, 7, 25])
def test_short_episodes_are_not_favoured(serial, num_envs, autoreset):
    result = evaluate(serial(ShortOrLong, num_envs, autoreset=autoreset), zeros, 20, seed=3)
    seeds = [np.random.SeedSequence(3, spawn_key=(i,)).generate_state(1)[0] for i in range(20)]
    expected = [plain_loop_return(ShortOrLong(), int(seed), lambda obs: 0) for seed in seeds]
    assert set(expected) == {1, 100}
    assert result.seeds.tolist() == seeds
    assert result.returns.tolist() == result.lengths.tolist() == expected
    assert (result.mean, len(result)) == (np.mean(expected), 20)
    assert result.levels.tolist() == [-1] * 20
    assert not result.stopped.any()


@pytest.mark.parametrize(
    "options",
    [{"backend": "process"}, {}, {"backend": "serial", "array": "torch"}],
    ids=["process", "auto", "torch"],
)
def test_cartpole_is_as_in_a_plain_loop_whatever_went_before(build, options):
    envs = build("CartPole-v1", 7, **options)
    envs.reset()
    envs.step(envs.sample_actions())
    result = evaluate(envs, lambda step: Decision(push_toward_lean(step), ignored=None), 20)
    env = gym.make("CartPole-v1")
    expected = [
        plain_loop_return(env, seed, lambda obs: int(obs[2] > 0)) for seed in result.seeds.tolist()
    ]
    assert (len(expected), result.returns.tolist()) == (20, expected)
    assert (
        evaluate(envs, push_toward_lean, seeds=result.seeds[[9, 2]]).returns.tolist()
        == expected[9:1:-7]
    )


@pytest.mark.parametrize("levels", [None, [8, 3, 5, 1]])
def test_a_served_batch_plays_as_a_local_one(server, serial, levels):
    def play(envs):
        envs.reset(seed=0)
        return rollout(envs, push_toward_lean, 60).as_dict(), vars(
            evaluate(envs, push_toward_lean, 7)
        )

    with server.make_vec("CartPole-v1", 3, levels=levels) as remote:
        np.testing.assert_equal(play(remote), play(serial("CartPole-v1", 3, levels=levels)))


def test_jax_gets_returns_at_full_precision(serial):
    result = evaluate(serial(PaysItsSeed, 2, array="jax"), zeros, seeds=[2**40 + 1, 3, 4])
    assert result.returns.tolist() == [2**40 + 1, 3, 4]


@pytest.mark.parametrize("autoreset", [True, False])
def test_a_policy_with_memory_sees_whole_episodes_and_no_others(serial, autoreset):
    envs = serial([functools.partial(Counter, n) for n in (1, 5, 2)], autoreset=autoreset)
    seen = {0: [], 1: [], 2: []}

    def policy(step):
        assert step.env_id.tolist() == sorted(step.env_id)
        assert (step.reward == ~step.first).all()
        for env_id, obs in zip(step.env_id, step.obs, strict=True):
            seen[env_id].append(obs.item())
        return envs.sample_actions()  # which is for just these rows

    # Each env has its share, though the first could play them all meanwhile.
    assert evaluate(envs, policy, 6).returns.tolist() == [1, 5, 2] * 2
    assert seen == {0: [0, 0], 1: [0, 1, 2, 3, 4] * 2, 2: [0, 1] * 2}
    assert envs.get_attr("steps") == [2, 10, 4]


def test_the_batchs_reset_options_apply(serial):
    envs = serial(Goal, 2)
    envs.set_options({"goal": 5})
    goals = set()
    evaluate(envs, lambda step: goals.update(step.obs.ravel()) or zeros(step), 5)
    assert goals == {5}


@pytest.mark.parametrize("autoreset", [True, False])
@pytest.mark.parametrize("num_envs", [1, 3, 8])
def test_each_level_is_played_once(serial, num_envs, autoreset):
    envs = serial(PaysItsSeed, num_envs, levels=[40, 7, 19, 3, 11], autoreset=autoreset)
    result = evaluate(envs, zeros)
    assert result.returns.tolist() == result.levels.tolist() == [40, 7, 19, 3, 11]
    assert evaluate(envs, zeros, 7).levels.tolist() == [40, 7, 19, 3, 11, 40, 7]
    assert evaluate(envs, zeros, 2).levels.tolist() == [40, 7]


def test_procgen_plays_its_levels(serial):
    def result(num_envs):
        envs = serial("procgen/starpilot", num_envs, levels=range(30, 35))
        return evaluate(envs, lambda step: step.obs.sum((1, 2, 3)) % 15)

    one, three = result(1), result(3)
    assert one.levels.tolist() == three.levels.tolist() == [30, 31, 32, 33, 34]
    assert one.lengths.tolist() == three.lengths.tolist()
    assert one.returns.tolist() == three.returns.tolist()


def test_atari_scores_whole_games_unclipped(serial):
    def fire(step):
        lives.update(info["lives"] for info in step.info)
        return zeros(step) + 1

    lives, game = set(), "atari/SpaceInvaders"
    result = evaluate(serial(game, 1), fire, 1)
    assert lives == {1, 2, 3}
    plain = serial(game, 1, autoreset=False, env_kwargs={"clip_reward": False})
    plain.reset(seed=result.seeds)
    assert result.mean == rollout(plain, fire).reward.sum() > 100

    envs = serial(game, 1, autoreset=False, env_kwargs={"episodic_life": True})
    with pytest.raises(UsageError, match="whole games"):
        evaluate(envs, fire)


@pytest.mark.parametrize("autoreset", [True, False])
def test_max_steps_bounds_an_env_that_never_ends(serial, autoreset):
    envs = serial([functools.partial(Counter, n) for n in (math.inf, 4, 2)], autoreset=autoreset)
    result = evaluate(envs, zeros, 5, max_steps=4)
    assert result.returns.tolist() == [4, 4, 2, 4, 4]
    assert result.stopped.tolist() == [True, False, False, True, False]
    assert "stopped=2" in repr(result)


@pytest.mark.parametrize("seed", [0, None])
def test_training_does_not_replay_the_same_levels_after_each_evaluation(serial, seed):
    def run():
        envs, levels = serial(Counter, 2, levels=range(10**6), seed=seed), []
        for _ in range(3):
            evaluate(envs, zeros, 2)
            with pytest.raises(UsageError, match=r"call reset\(\)"):
                rollout(envs, zeros, 1)
            levels.append(tuple(envs.reset().level))
        return levels

    levels = run()
    assert len(set(levels)) == 3
    assert (run() == levels) == (seed is not None)
    if seed is not None:  # the seed of make_vec was still there for the first reset
        assert levels[0] == tuple(serial(Counter, 2, levels=range(10**6), seed=0).reset().level)


@pytest.mark.parametrize("count", [2, 3, 10, 500])
def test_the_interval_is_students(serial, count):
    pay = np.random.default_rng(count).choice(10**6, count, replace=False)
    result = evaluate(serial(PaysItsSeed, 16), zeros, seeds=pay)
    np.testing.assert_allclose(result.ci95, stats.ttest_1samp(pay, 0).confidence_interval(), 1e-5)


def test_repeated_levels_do_not_narrow_the_interval(serial):
    envs = serial(PaysItsSeed, 4, levels=[1, 5, 12])
    assert evaluate(envs, zeros, 1).ci95 == (-math.inf, math.inf)
    assert evaluate(envs, zeros, 30).ci95 == pytest.approx(evaluate(envs, zeros).ci95)
    assert evaluate(serial(Counter, 2), zeros, 5).ci95 == (3, 3)


def test_splits_give_the_gap_and_leave_training_where_it_stands():
    sizes = {"train": 12, "valid": 3, "test": 5}
    with envloom.make_splits(PaysItsSeed, 4, **sizes, seed=0, backend="serial") as splits:
        result = splits.evaluate(zeros)
        for name, levels in splits.levels.items():
            assert getattr(result, name).returns.tolist() == list(levels)
        welch = stats.ttest_ind(range(12), range(15, 20), equal_var=False)
        assert result.gap == 5.5 - 17
        assert result.gap_ci95 == pytest.approx(welch.confidence_interval(), 1e-5)
        assert "gap=-11.5" in repr(result)

        splits.train.reset(options={"bonus": 100})
        splits.train.set_attr("bonus", 1000)
        assert splits.evaluate(zeros, 2).train.returns.tolist() == [1100, 1101]
        with envloom.make_vec(PaysItsSeed, 4, seed=0, levels=range(12), backend="serial") as twin:
            twin.reset()
            assert (rollout(splits.train, zeros, 5).level == rollout(twin, zeros, 5).level).all()
        splits.load_state_dict(splits.state_dict())
        assert splits.evaluate(zeros).test.returns.tolist() == result.test.returns.tolist()
    with pytest.raises(UsageError, match="closed"):
        splits.evaluate(zeros)


def test_a_failure_leaves_a_batch_that_can_be_evaluated_again(serial, tmp_path):
    armed = tmp_path / "armed"
    envs = serial([Faulty, functools.partial(Faulty, "raise", "step", armed)])
    armed.touch()
    with pytest.raises(envloom.EnvError, match="env 1"):
        evaluate(envs, zeros, 3)
    armed.unlink()
    with pytest.raises(ZeroDivisionError):
        evaluate(envs, lambda step: 1 / 0, 3)
    with pytest.raises(UsageError, match=r"must have shape \(1,\)"):
        evaluate(envs, lambda step: [0, 0], 3)
    with pytest.raises(UsageError, match="stepped or reset the batch"):
        evaluate(envs, lambda step: envs.reset().action, 3)
    assert evaluate(envs, zeros, 3).returns.tolist() == [100] * 3


@pytest.mark.parametrize("autoreset", [True, False])
def test_an_episode_that_a_restart_cuts_is_an_error(serial, autoreset):
    envs = [Faulty, functools.partial(Faulty, "raise", "step")]
    with pytest.raises(envloom.EnvError, match=r"env 1 had episode 1 \(seed 8\) .* cut by a fault"):
        evaluate(serial(envs, on_fault="restart", autoreset=autoreset), zeros, seeds=[7, 8])


class FailsOnLevelOne(Counter):
    def reset(self, *, seed=None, options=None):
        assert seed != 1
        return super().reset(seed=seed)


def test_no_other_level_is_played_in_place_of_one_that_fails(serial):
    with pytest.raises(envloom.EnvError, match="env 1 had episode 1 "):
        evaluate(serial(FailsOnLevelOne, 2, levels=range(50), on_fault="restart"), zeros)


@pytest.mark.needs_linux("workers")
def test_a_killed_worker_changes_no_return(build, serial):
    envs, calls = build("CartPole-v1", 3, backend="process", on_fault="restart"), itertools.count()

    def policy(step):
        if next(calls) == 70:
            os.kill(envs.worker_pids[0], signal.SIGKILL)
        return push_toward_lean(step)

    pids, result = envs.worker_pids, evaluate(envs, policy, 8)
    assert envs.worker_pids != pids
    assert (
        result.returns.tolist()
        == evaluate(serial("CartPole-v1"), push_toward_lean, 8).returns.tolist()
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"episodes": 0}, "episodes must be an int of 1 or more"),
        ({"episodes": 2, "max_steps": 1.5}, "max_steps must be an int"),
        ({"episodes": 2, "seed": None}, "a seed must be an int"),
        ({"seeds": []}, "seeds must be a list"),
        ({"seeds": 5}, "seeds must be a list"),
        ({"seeds": [1, None]}, "a seed must be an int"),
        ({"seeds": [2**63]}, "must fit int64"),
        ({"seeds": [1, 2], "episodes": 3}, "there are 2 seeds"),
        ({}, "too many to play each: pass episodes="),
    ],
)
def test_a_wrong_call_moves_no_env(serial, arguments, message):
    envs = serial(Counter, 2, levels=range(2**31))
    envs.reset()
    envs.step([0, 0])
    with pytest.raises(UsageError, match=message):
        evaluate(envs, zeros, **arguments)
    assert envs.step([0, 0]).obs.tolist() == [[2], [2]]


def test_steps_in_flight_are_not_thrown_away(serial):
    envs = serial(Counter, 2)
    envs.reset()
    envs.send([0, 0])
    with pytest.raises(UsageError, match="in flight"):
        evaluate(envs, zeros)
    assert len(envs.recv()) == 2


@pytest.mark.needs_linux("a terminal")
def test_there_is_a_bar_on_a_terminal_only(serial, capfd):
    assert len(evaluate(serial(Counter, 2), zeros)) == 100
    assert capfd.readouterr() == ("", "")

    source = (
        "import envloom; envs = envloom.make_vec('FrozenLake-v1');"
        "envloom.evaluate(envs, lambda step: [1], 5, progress=False);"
        "envloom.evaluate(envs, lambda step: [1], 7)"
    )
    screen, terminal = os.openpty()
    try:
        environment = {**os.environ, "TERM": "xterm", "COLUMNS": "100"}
        subprocess.run([sys.executable, "-c", source], stderr=terminal, env=environment, check=True)
        os.set_blocking(screen, False)
        shown = os.read(screen, 2**16).decode()
    finally:
        os.close(screen)
        os.close(terminal)
    assert "7/7" in shown
    assert "/5" not in shown


def test_random_actions_repeat_within_an_evaluation_and_go_on_after_it(build):
    envs, twin = (build("CartPole-v1", 8, seed=1, backend="serial") for _ in range(2))
    first, second = (envloom.evaluate(envs, lambda _: envs.sample_actions(), 4) for _ in range(2))
    assert first.returns.tolist() == second.returns.tolist()
    twin.reset()
    envs.reset(env_ids=[0])
    drawn = [(envs.sample_actions()[0], twin.sample_actions()[0]) for _ in range(20)]
    assert all(ours == theirs for ours, theirs in drawn)


class Tasks(Counter):
    """Draws each episode's goal from a generator of its own, which every copy starts alike."""

    def __init__(self, shows=True, passes_on=False, reseeds=None, goals=1000):
        super().__init__(2)
        self.shows, self.passes_on, self.reseeds, self.goals = shows, passes_on, reseeds, goals
        self.generator = np.random.default_rng(42)

    def reset(self, *, seed=None, options=None):
        if self.reseeds:
            self.generator = np.random.default_rng(seed if self.reseeds == "as told" else 42)
        self.goal = self.generator.integers(self.goals)
        return super().reset(seed=seed if self.passes_on else None)

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, float(self.goal + action), *rest

    def observe(self):
        return np.array([self.goal * self.shows], np.float32)


@pytest.mark.parametrize(
    ("arguments", "num_envs", "episodes"),
    [
        ({}, 4, 4),
        ({}, 4, 8),
        ({}, 2, 21),
        ({"shows": False}, 4, 8),
        ({"passes_on": True}, 4, 20),
        ({"reseeds": "alike"}, 1, 10),
    ],
)
def test_an_env_that_ignores_its_seed_gets_a_warning(serial, arguments, num_envs, episodes):
    with pytest.warns(RuntimeWarning, match=r"repeat.*ignore reset\(seed=\)") as caught:
        result = evaluate(serial(Tasks, num_envs, env_kwargs=arguments), zeros, episodes)
    assert len(set(result.returns)) <= episodes / 2 + 1
    assert caught[0].filename == __file__


def test_the_warning_from_splits_points_at_their_caller():
    with (
        envloom.make_splits(Tasks, 4, train=20, valid=20, test=20, backend="serial") as splits,
        pytest.warns(RuntimeWarning, match="repeat") as caught,
    ):
        splits.evaluate(zeros)
    assert {warning.filename for warning in caught} == {__file__}


def test_an_ignored_seed_is_found_with_workers_levels_and_a_random_policy(build):
    envs = build(Tasks, 4, backend="process", levels=range(20))
    with pytest.warns(RuntimeWarning, match="repeat"):
        evaluate(envs, lambda step: envs.sample_actions())


@pytest.mark.parametrize(
    ("env", "arguments", "plan"),
    [
        ("CliffWalking-v1", {}, {}),
        ("CliffWalking-v1", {"levels": range(5, 17)}, {}),
        ("FrozenLake-v1", {"env_kwargs": {"is_slippery": False}}, {}),
        ("FrozenLake-v1", {}, {}),
        ("MiniGrid-Empty-5x5-v0", {}, {}),
        ("ALE/Pong-v5", {}, {"episodes": 4}),
        (lambda: importlib.import_module("gym").make("FrozenLake-v1", is_slippery=False), {}, {}),
        ("atari/Pong", {"env_kwargs": {"noop_max": 0}}, {"episodes": 4}),
        ("CartPole-v1", {}, {"seeds": [1] * 4 + [2] * 4 + [3] * 4}),
        (["CliffWalking-v1", lambda: gym.make("CliffWalking-v1")] * 2, {}, {}),
        (Tasks, {"env_kwargs": {"reseeds": "as told", "goals": 2}}, {}),
    ],
)
def test_episodes_that_are_rightly_alike_get_no_warning(serial, env, arguments, plan):
    envs = serial(env, 4, **arguments)
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        result = evaluate(envs, zeros, **{"episodes": 12, "max_steps": 9, **plan})
    assert len(set(result.returns)) < len(result)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_deterministic_kernel_gets_no_warning(build):
    def reset(env, options, rng, obs):
        env.size = 1

    def step(env, action, rng, obs):
        return 1.0, True

    envs = build(kernels.register_walk("Still-v0", reset=reset, step=step), 4, backend="compiled")
    assert evaluate(envs, lambda step: np.zeros((len(step), 3)), 8).returns.tolist() == [1] * 8
