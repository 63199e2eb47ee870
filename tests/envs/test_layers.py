"""Stepping past Gymnasium's stock wrappers, whose counts and limits are private."""

import gymnasium

from envloom._envs.layers import get_time_limit, past_stock_wrappers, set_elapsed_steps


def stepped_twice():
    env = gymnasium.make("Pendulum-v1", max_episode_steps=5)
    for seed in range(2):
        env.reset(seed=seed)
        env.step([0.0]), env.step([0.0])
    return env


def test_a_time_limit_is_skipped_only_at_the_callers_count():
    env = stepped_twice()
    assert get_time_limit(env) == (2, 5)
    assert past_stock_wrappers(env, 2) == (env.unwrapped, env)
    assert past_stock_wrappers(env, 1) == (env, None)


def test_a_time_limit_obeys_the_count_that_it_is_given():
    env = stepped_twice()
    set_elapsed_steps(env, 3)
    assert [env.step([0.0])[3] for _ in range(2)] == [False, True]


def test_a_time_limit_with_other_private_names_is_not_skipped():
    env = stepped_twice()
    del env._max_episode_steps
    assert past_stock_wrappers(env, 2) == (env, None)
