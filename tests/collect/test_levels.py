"""`levels` for an env whose reset seed is its level, and `make_splits`."""

import gymnasium as gym
import minigrid  # noqa: F401
import numpy as np
import psutil
import pytest
from oracle import same

import envloom
from envloom import Step, UsageError

MAZE = "MiniGrid-DoorKey-8x8-v0"
SHORT = {"max_episode_steps": 2}


def steps_of(envs, count):
    return Step.concat([envs.reset(), *(envs.step([0] * envs.num_envs) for _ in range(count))])


def test_a_level_is_the_reset_seed(batch):
    levels = [5, 17, 2**40]
    steps = steps_of(batch(MAZE, 3, seed=0, levels=levels, env_kwargs=SHORT), 20)
    assert set(steps.level.tolist()) == set(levels)
    bare = gym.make(MAZE)
    opening, closing = steps.running[steps.first], steps[steps.done]
    for level, image in zip(opening.level.tolist(), opening.obs["image"], strict=True):
        same(image, bare.reset(seed=level)[0]["image"])
    for level, image in zip(closing.level.tolist(), closing.final_obs["image"], strict=True):
        bare.reset(seed=level), bare.step(0)
        same(image, bare.step(0)[0]["image"])


def test_draws_follow_the_seed_alone(build):
    def levels(**arguments):
        envs = build("CartPole-v1", 3, levels=range(10**12), env_kwargs=SHORT, **arguments)
        return steps_of(envs, 10).level

    first = levels(seed=0, backend="serial")
    assert len(set(first.tolist())) == 15
    same(levels(seed=0, backend="process"), first)
    assert not np.isin(levels(seed=1, backend="serial"), first).any()


def test_levels_without_autoreset_and_in_a_single_env(build):
    envs = build("CartPole-v1", 2, levels=[4], autoreset=False, backend="serial")
    assert envs.reset(env_ids=[1]).level.tolist() == envs.step([0]).level.tolist() == [4]
    assert envs.describe()["levels"] == [4]
    with envloom.make("CartPole-v1", levels=range(9, 10)) as env:
        same(env.reset().level, 9)


@pytest.mark.parametrize("levels", [[], range(5, 5), 200, [-1], [0.5], "abc", range(2**70)])
def test_wrong_levels(levels):
    with pytest.raises(UsageError, match="level"):
        envloom.make_vec("CartPole-v1", levels=levels)


def test_splits_are_disjoint_and_built_on_first_use():
    before = psutil.Process().children()
    # Fresh workers are this process's own children. Forked ones are children of a template.
    arguments = {"seed": 0, "start": "fresh", "transform": lambda obs: obs["image"]}
    with envloom.make_splits(MAZE, **arguments) as splits:
        assert dict(splits.levels) == {
            "train": range(1024),
            "valid": range(1024, 1152),
            "test": range(1152, 1280),
        }
        assert psutil.Process().children() == before
        test = splits.test
        assert (splits.obs_shape, splits.action_size, test.num_envs) == ((7, 7, 3), 7, 8)
        assert splits.test is test
        assert len(psutil.Process().children()) == len(before) + len(test.worker_pids)
        for name, levels in splits.levels.items():
            assert all(level in levels for level in getattr(splits, name).reset().level.tolist())
    assert psutil.Process().children() == before


def test_splits_close_unopened_and_need_no_transform():
    splits = envloom.make_splits("CartPole-v1", 1, train=2, valid=1, test=1)
    assert splits.obs_shape == (4,)
    assert splits.valid.reset().level.tolist() == [2]
    splits.close()
    splits.close()
    with pytest.raises(UsageError, match="closed"):
        splits.test.reset()


@pytest.mark.parametrize(
    "arguments",
    [
        {"train": 0},
        {"valid": -1},
        {"test": 1.5},
        {"num_envs": 0},
        {"array": "cupy"},
        {"levels": [1]},
        {"env": "No-v0"},
    ],
)
def test_wrong_splits_are_refused_at_once(arguments):
    with pytest.raises(UsageError):
        envloom.make_splits(**{"env": "CartPole-v1", **arguments})


def test_splits_keep_the_arguments_that_they_were_given():
    kwargs = {"g": 9.8}
    wrappers = iter([gym.wrappers.ClipAction])
    with envloom.make_splits("Pendulum-v1", 1, wrappers=wrappers, env_kwargs=kwargs) as splits:
        kwargs["g"] = 1.0
        assert splits.test.get_attr("g") == [9.8]
        assert splits.test.describe()["layers"][0] == "ClipAction"
