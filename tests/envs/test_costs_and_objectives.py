"""Envs whose step gives more than one reward: a cost beside it, or a vector."""

import gymnasium
import numpy as np
import pytest
from oracle import same

import envloom


class WithCost(gymnasium.Wrapper):
    """Safety-Gymnasium's API. That package needs an old MuJoCo, so `make third-party` tries it."""

    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward, abs(float(obs[0])), terminated, truncated, info | {"kept": 1}


def test_the_cost_of_six_values_is_in_the_info_and_such_an_env_saves(batch):
    arguments = {"wrappers": [WithCost], "env_kwargs": {"max_episode_steps": 3}}
    envs = batch("Pendulum-v1", 2, seed=[3, 4], **arguments)
    bare = WithCost(gymnasium.make("Pendulum-v1", max_episode_steps=3))
    envs.reset(), bare.reset(seed=4)
    for count in range(8):
        if count == 4:
            envs.load_state_dict(envs.state_dict())
        actions = envs.sample_actions()
        step = envs.step(actions)
        obs, reward, cost, _, truncated, _ = bare.step(actions[1])
        same(step.final_obs[1], obs)
        assert (step.reward[1], step.truncated[1]) == (np.float32(reward), truncated)
        assert step.final_info[1] == {"kept": 1, "cost": cost}
        if truncated:
            bare.reset()


def test_six_values_beside_an_action_mask(build):
    class Masked(WithCost):
        def action_masks(self):
            return [True, False]

    envs = build("CartPole-v1", wrappers=[Masked])
    envs.reset()
    step = envs.step([0])
    assert step.info[0]["cost"] == abs(step.obs[0, 0])
    assert step.action_mask.tolist() == [[True, False]]


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        ((False, {}), r"six values with a cost .* got \(ndarray, float, bool, dict\)"),
        ((False, False, {}, {}), "six values with a cost"),
        ((0.0, False, False, {}, {}), "six values with a cost"),
        (("high", False, False, {}), "cost must hold real numbers"),
    ],
)
def test_other_values_are_refused(build, rest, message):
    class Odd(gymnasium.Wrapper):
        def step(self, action):
            return *self.env.step(action)[:2], *rest

    envs = build("CartPole-v1", wrappers=[Odd])
    envs.reset()
    with pytest.raises(envloom.EnvError, match=message):
        envs.step([0])


@pytest.mark.filterwarnings("ignore:.*reward returned by")
def test_the_refusal_of_a_vector_reward_gives_advice_that_works(build):
    import mo_gymnasium

    envs = build("deep-sea-treasure-v0")
    envs.reset()
    with pytest.raises(envloom.EnvError, match=r"\[mo_gymnasium\.wrappers\.LinearReward\]"):
        envs.step([1])
    envs = build("deep-sea-treasure-v0", wrappers=[mo_gymnasium.wrappers.LinearReward])
    envs.reset()
    step = envs.step([1])
    same(step.final_info[0]["vector_reward"], np.array([0.7, -1], np.float32))
    assert step.reward[0] == pytest.approx(-0.3)
