"""Episode boundaries, options and seeds."""

import functools
import random

import gymnasium as gym
import numpy as np
import pytest
from envs import Counter, Gated, GlobalNoise, Goal, Reuser
from oracle import derived_seed

import envloom


def counters(*lengths):
    return [functools.partial(Counter, length) for length in lengths]


def test_only_real_transitions(batch):
    envs = batch(Counter, 2)
    envs.reset()
    steps = envloom.Step.concat([envs.step([0, 0]) for _ in range(12)])
    own = steps[steps.env_id == 1]
    assert own.prev_obs[:, 0].tolist() == [0, 1, 2] * 4
    assert own.final_obs[:, 0].tolist() == [1, 2, 3] * 4
    assert own.obs[:, 0].tolist() == [1, 2, 0] * 4
    assert own[own.episode_over].episode_return.tolist() == [3] * 4
    assert own[own.episode_over].episode_length.tolist() == [3] * 4


def test_termination_and_truncation_stay_apart(batch):
    endings = [(True, False), (False, True), (np.True_, 1)]
    envs = batch([functools.partial(Counter, 1, ending) for ending in endings])
    envs.reset()
    step = envs.step([0, 0, 0])
    assert step.terminated.tolist() == [True, False, True]
    assert step.truncated.tolist() == [False, True, True]
    assert step.final_obs.tolist() == [[1]] * 3
    assert step.obs.tolist() == [[0]] * 3


def test_a_reset_after_an_ending_hides_no_second_one(batch):
    envs = batch(counters(2, 2))
    envs.reset()
    envs.step([0, 0])
    assert envs.step([0, 0]).done.all()
    envs.reset()
    resets = envs.get_attr("resets")
    step = envs.step([0, 0])
    assert (step.obs.tolist(), step.reward.tolist()) == ([[1], [1]], [1, 1])
    assert envs.get_attr("resets") == resets


def test_finished_envs_cost_nothing(batch):
    envs = batch(counters(1, 3, 7), autoreset=False)
    step, sizes = envs.reset(), []
    while len(step.running):
        step = envs.step(envs.sample_actions())
        sizes.append(len(step))
    assert sizes == [3, 2, 2, 1, 1, 1, 1]
    assert envs.get_attr("steps") == [1, 3, 7]
    assert envs.observe().episode_return.tolist() == [1, 3, 7]
    with pytest.raises(envloom.UsageError, match="finished"):
        envs.step([])
    envs.reset(env_ids=[1])
    assert envs.step([0]).env_id.tolist() == [1]


def test_an_env_that_reuses_its_array_and_dict(batch):
    envs = batch([functools.partial(Reuser, scale) for scale in (1, 10, 100)])
    envs.reset()
    steps = [envs.step([0, 0, 0]) for _ in range(3)]
    assert steps[0].obs.tolist() == [[1], [10], [100]]
    assert [info["array"].item() for info in steps[0].info] == [1, 10, 100]
    assert steps[2].final_obs.tolist() == [[3], [30], [300]]
    assert [info["count"] for info in steps[2].final_info] == [3, 30, 300]
    assert steps[2].info == ({}, {}, {})


def test_options_outlive_automatic_resets(batch):
    envs = batch(Goal, 3)
    options = [{"goal": goal} for goal in (10, 11, 12)]
    envs.reset(options=options)
    options[0]["goal"] = 99
    for _ in range(7):
        assert envs.step([0, 0, 0]).obs[:, 0].tolist() == [10, 11, 12]
    envs.set_options({"goal": 5}, env_ids=[1])
    assert envs.step([0, 0, 0]).obs[:, 0].tolist() == [10, 11, 12]
    step = envs.step([0, 0, 0])
    assert step.final_obs[:, 0].tolist() == [10, 11, 12]
    assert step.obs[:, 0].tolist() == [10, 5, 12]
    assert envs.reset().obs[:, 0].tolist() == [10, 5, 12]
    assert envs.reset(options=[{}, None, {"goal": 1}]).obs[:, 0].tolist() == [-1, 5, 1]


def test_runs_0_and_1_share_no_seed(batch):
    envs = batch("CartPole-v1", 8, seed=0)
    assert envs.seeds == [derived_seed(0, i) for i in range(8)]
    first, again = envs.reset().obs, envs.reset().obs
    other = envs.reset(seed=1).obs
    assert envs.seeds == [derived_seed(1, i) for i in range(8)]
    assert len(np.unique(np.concatenate([first, again, other]), axis=0)) == 24
    np.testing.assert_array_equal(envs.reset(seed=0).obs, first)


def test_a_list_of_seeds_is_used_as_given(batch):
    envs = batch("CartPole-v1", 3, seed=np.array([5, 6, 2**40]))
    bare = [gym.make("CartPole-v1").reset(seed=seed)[0] for seed in (5, 6, 2**40)]
    np.testing.assert_array_equal(envs.reset(env_ids=[2]).obs, bare[2:])
    np.testing.assert_array_equal(envs.reset(env_ids=[1, 0]).obs, bare[1::-1])
    np.testing.assert_array_equal(envs.reset(seed=[5], env_ids=[2]).obs, bare[:1])
    assert envs.seeds == [5, 6, 5]


def test_sampled_actions_repeat_and_are_independent(build):
    def draws(**arguments):
        envs = build("Pendulum-v1", 4, **arguments)
        envs.reset(seed=None if "seed" in arguments else 3)
        return np.stack([envs.sample_actions() for _ in range(5)])

    actions = draws(seed=3, backend="serial")
    assert len(np.unique(actions)) == 20
    assert np.abs(actions).max() <= 2
    np.testing.assert_array_equal(draws(backend="process"), actions)
    assert not np.isin(draws(seed=4, backend="serial"), actions).any()


@pytest.mark.needs_linux("workers")
def test_global_generators_differ_between_workers_and_repeat(build):
    def run(seed):
        envs = build(GlobalNoise, 4, seed=seed)
        return np.concatenate([envs.reset().obs, envs.step([0] * 4).obs])

    first = run([1, 1, 1, 1])
    assert len(np.unique(first)) == 8
    np.testing.assert_array_equal(run([1, 1, 1, 1]), first)


def test_the_callers_generators_are_never_reseeded(batch):
    before = np.random.get_state()[1].tolist(), random.getstate()
    envs = batch("CartPole-v1", 2, seed=0)
    envs.reset()
    envs.step(envs.sample_actions())
    assert (np.random.get_state()[1].tolist(), random.getstate()) == before


@pytest.mark.needs_linux("workers")
def test_a_slow_reset_neither_blocks_nor_starves(build, tmp_path):
    envs = build([functools.partial(Gated, tmp_path / "open"), Counter])
    envs.reset()
    envs.send([0, 0])
    for _ in range(50):
        assert envs.recv(1).env_id.tolist() == [1]
        envs.send([0], [1])
    (tmp_path / "open").touch()
    while 0 not in (step := envs.recv(1)).env_id:  # a starved env 0 would end in the test's timeout
        envs.send([0], [1])
    assert (step.done[0], step.final_obs[0, 0], step.obs[0, 0]) == (True, 1, 0)


def test_a_reset_of_no_envs(batch):
    envs = batch(Counter, 2)
    assert len(envs.reset(env_ids=[])) == 0
    step = envs.reset()
    assert envs.reset(env_ids=step.env_id[step.done]).obs.shape == (0, 1)
    assert envs.step([0, 0]).obs.tolist() == [[1], [1]]
