"""Envs with the old Gym API, from the real `gym` package and from none."""

import gym
import gymnasium
import numpy as np
import pytest
from oracle import same

import envloom


class Walk(gym.Env):
    """The API of gym 0.21: seed(), reset's own keywords, and four values from step."""

    observation_space = gym.spaces.Dict(
        at=gym.spaces.Box(-99, 99, (1,), np.float32),
        rest=gym.spaces.Tuple([gym.spaces.Discrete(9), gym.spaces.MultiBinary(2)]),
    )
    action_space = gym.spaces.MultiDiscrete([2, 2])
    stride = 1

    def seed(self, seed=None):
        self.luck = seed

    def reset(self, start=0):
        self.at = start
        return self.observe()

    def step(self, action):
        self.at += self.stride
        return self.observe(), 1, self.at >= 10, {}

    def observe(self):
        return {"at": [self.at], "rest": (self.luck, [0, 1])}


def test_gyms_own_cartpole(batch):
    envs = batch(lambda: gym.make("CartPole-v1"), 2, seed=[3, 4])
    assert envs.single_action_space == gymnasium.spaces.Discrete(2)
    assert envs.describe()["time_limit"] == 500
    bare = gym.make("CartPole-v1")
    same(envs.reset().obs[1], bare.reset(seed=4))
    for _ in range(40):
        step, (obs, reward, done, _) = envs.step([0, 1]), bare.step(1)
        same(step.final_obs[1], obs)
        assert (step.reward[1], step.terminated[1], step.truncated[1]) == (reward, done, False)
        same(step.obs[1], bare.reset() if done else obs)


@pytest.mark.parametrize("start", ["fork", "fresh"])
def test_an_id_that_the_script_gave_to_old_gym(build, start, request):
    gym.register(
        "OldPole-v0", entry_point="gym.envs.classic_control:CartPoleEnv", max_episode_steps=2
    )
    request.addfinalizer(lambda: gym.envs.registry.env_specs.pop("OldPole-v0"))
    envs = build("OldPole-v0", seed=[4], backend="process", start=start)
    same(envs.reset().obs[0], gym.make("OldPole-v0").reset(seed=4))
    assert [envs.step([0]).truncated[0] for _ in range(2)] == [False, True]
    assert envloom.list_envs("OldPole", tag="gym") == ["OldPole-v0"]
    with pytest.raises(envloom.UsageError, match="nearest are OldPole-v0"):
        build("Oldpole-v0")


def test_gymnasium_has_an_id_of_both_unless_gym_is_named(build):
    def homes(name):
        envs = build(name, backend="serial")
        return type(envs.get_attr("action_space")[0]).__module__, envs.describe()["env"]

    assert homes("CartPole-v1") == ("gymnasium.spaces.discrete", "CartPole-v1")
    assert homes("gym:CartPole-v1") == ("gym.spaces.discrete", "CartPole-v1")
    assert homes("Taxi-v3") == ("gym.spaces.discrete", "Taxi-v3")


def test_seeds_options_and_the_time_limit(batch):
    envs = batch(lambda: gym.wrappers.TimeLimit(Walk(), 2), 3, seed=[5, 6, 7])
    step = envs.reset(options=[{}, {"start": 8}, {"start": 9}])
    assert step.obs["rest"][0].tolist() == [5, 6, 7]
    actions = np.zeros((3, 2))
    assert envs.step(actions).terminated.tolist() == [False, False, True]
    step = envs.step(actions)
    assert step.terminated.tolist() == [False, True, True]
    assert step.truncated.tolist() == [True, False, False]
    assert step.obs["at"][:, 0].tolist() == [0, 8, 9]


def test_an_attribute_passes_wrappers_that_forward_only_reads(build):
    wrappers = [gymnasium.wrappers.RecordEpisodeStatistics]
    envs = build(lambda: gym.wrappers.TimeLimit(Walk(), 9), seed=[0], wrappers=wrappers)
    envs.set_attr("stride", 3)
    envs.reset()
    assert envs.step([[0, 0]]).obs["at"].tolist() == [[3]]


class Duck:
    """The API of gym 0.26, with no base class."""

    observation_space = gym.spaces.Discrete(9)
    action_space = gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        return seed, {"options": options}

    def step(self, action):
        return 1, 0.0, False, True, {}


def test_the_new_api_with_old_spaces(build):
    envs = build(Duck, seed=[4], autoreset=False)
    step = envs.reset(options={"a": 1})
    assert (step.obs.tolist(), step.info) == ([4], ({"options": {"a": 1}},))
    assert envs.step([0]).truncated.tolist() == [True]


def test_a_pair_that_is_the_observation_itself(build):
    class Pair(Duck):
        observation_space = gym.spaces.Tuple(
            [gym.spaces.Discrete(9), gym.spaces.Dict(k=gym.spaces.Discrete(9))]
        )

        def reset(self):
            return 1, {"k": 2}

    with pytest.warns(UserWarning, match="cannot be seeded"):
        same(build(Pair, seed=0).reset().obs, (np.array([1]), {"k": np.array([2])}))


def test_the_adapter_hides_nothing(build):
    envs = build(lambda: gym.make("CartPole-v1"))
    envs.reset()
    assert envs.get_attr("spec")[0].id == "CartPole-v1"
    same(envs.render()[0], envs.call("render", mode="rgb_array")[0])


def test_a_gymnasium_env_with_a_seed_attribute_is_not_old(build):
    class Modern(gymnasium.Wrapper):
        def seed(self, seed=None):
            raise AssertionError("the seed belongs in reset")

        def reset(self, **kwargs):
            return self.env.reset(**kwargs)

    envs = build("CartPole-v1", wrappers=[Modern], seed=0)
    assert envs.reset(options={"low": 0.5, "high": 0.5}).obs.tolist() == [[0.5] * 4]


def test_an_env_that_cannot_be_seeded_takes_no_levels(build):
    class Unseedable(Duck):
        def reset(self):
            return 0

    with pytest.raises(envloom.UsageError, match="cannot be given levels"):
        build(Unseedable, levels=[1])


class Picky(gym.Env):
    """Its info holds the action that it got, and it gives ``None`` for whatever it can."""

    observation_space = gym.spaces.Discrete(2)

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, seed=None, return_info=False):
        return 0, None

    def step(self, action):
        return 1, 0, None, {"action": action}


def test_a_discrete_action_is_a_python_int(batch):
    envs = batch(lambda: Picky(gym.spaces.Discrete(3)), 2)
    assert envs.reset().info == ({}, {})
    same(envs.step(np.array([2, 0])).info[0], {"action": 2})
    same(envs.step([1], env_ids=[1]).info[0], {"action": 1})


def test_so_is_a_nested_one(build):
    parts = gym.spaces.Tuple([gym.spaces.Discrete(3), gym.spaces.MultiDiscrete([2])])
    envs = build(lambda: Picky(gym.spaces.Dict(a=gym.spaces.Discrete(3), b=parts)))
    envs.reset()
    action = {"a": 1, "b": (2, np.array([1]))}
    same(envs.step([action]).info[0], {"action": action})


def test_an_old_env_with_gymnasiums_space_gets_what_that_samples(build):
    envs = build(lambda: Picky(gymnasium.spaces.Discrete(3)))
    envs.reset()
    assert type(envs.step([2]).info[0]["action"]) is np.int64
