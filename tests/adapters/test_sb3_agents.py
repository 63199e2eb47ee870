"""`to_sb3` makes each agent of a team one of SB3's envs, and refuses any other kind of agents."""

import functools

import numpy as np
import pytest
import supersuit
import threadpoolctl
from agents import BareEnv, Colony, Team
from mpe2 import simple_spread_v4
from sb3_contrib import MaskablePPO
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from envloom import Normalize, UsageError, adapters
from envloom.adapters import to_sb3

SPREAD = functools.partial(simple_spread_v4.parallel_env, max_cycles=4)
TEAMS = [functools.partial(Team, steps, ends) for steps, ends in [(2, "cut"), (3, "mixed")]]


@pytest.fixture
def one_thread():
    """For such small networks, more threads only wait for each other."""
    with threadpoolctl.threadpool_limits(1):
        yield


def compare(envs, factories, steps=9):
    bare, rng = [BareEnv(factory()) for factory in factories], np.random.default_rng(0)
    places = [(env, agent) for env in bare for agent in env.env.possible_agents]
    assert envs.seed(7) == [7 + bare.index(env) for env, _ in places]
    obs, episodes = envs.reset(), 0
    for i, env in enumerate(bare):
        env.reset(7 + i)
    for _ in range(steps):
        np.testing.assert_array_equal(obs, [env.turn[agent][0] for env, agent in places])
        actions = rng.integers(3, size=len(places))
        obs, rewards, dones, infos = envs.step(actions)
        for env in bare:
            env.step({a: x for (own, a), x in zip(places, actions, strict=True) if own is env})
        rows = [env.rows[agent] for env, agent in places]
        for env in bare:
            env.turn or env.reset(None)
        for i, row in enumerate(rows):
            expected = row["final_info"] | {"TimeLimit.truncated": False}
            assert (rewards[i], dones[i]) == (row["reward"], row["terminated"] or row["truncated"])
            if dones[i]:
                episodes += 1
                totals = {"r": round(row["episode_return"], 6), "l": row["episode_length"]}
                expected["episode"] = totals | {"t": infos[i]["episode"]["t"]}
                expected["terminal_observation"] = row["final_obs"]
                expected["TimeLimit.truncated"] = not row["terminated"]
                np.testing.assert_equal(envs.reset_infos[i], places[i][0].turn[places[i][1]][1])
            np.testing.assert_equal(infos[i], expected)
    assert sum(map(len, envs.env_method("get_episode_rewards"))) == episodes > 0


@pytest.mark.parametrize("autoreset", [True, False])
@pytest.mark.parametrize("factories", [TEAMS, [SPREAD] * 2], ids=["team", "spread"])
def test_steps_are_those_of_the_bare_envs(multi, factories, autoreset):
    compare(to_sb3(multi(factories, autoreset=autoreset)), factories)


def test_workers_and_torch_change_nothing(multi):
    compare(to_sb3(multi(TEAMS, backend="process", array="torch")), TEAMS)


def test_normalisation_and_transforms_reach_last_observations(multi):
    form = {"normalize": Normalize(), "transform": lambda obs: obs[:, :2], "seed": 0}
    envs, twin = to_sb3(multi(TEAMS, **form)), multi(TEAMS, **form)
    assert envs.observation_space.shape == (2,)
    np.testing.assert_array_equal(envs.reset(), twin.reset()["mate"].obs)
    for _ in range(2):
        envs.step_async(np.arange(6) % 3)
        obs, rewards, _, infos = envs.step_wait()
        step = twin.step({"mate": np.arange(6) % 3})["mate"]
    np.testing.assert_equal((obs, rewards), (step.obs, step.reward))
    np.testing.assert_array_equal(infos[1]["terminal_observation"], step.final_obs[1])


def test_an_agents_index_reaches_its_env_once(multi):
    envs = to_sb3(multi(TEAMS))
    assert envs.get_attr("steps") == [2, 2, 2, 3, 3, 3]
    assert envs.env_method("lengthen") == [3, 3, 3, 4, 4, 4]
    assert envs.env_method("lengthen", indices=[-1, 0, 3, 5]) == [5, 4, 5, 6]
    envs.set_attr("steps", 9, [0, 1])
    assert envs.get_attr("steps", [2, 3]) == [9, 6]
    assert envs.has_attr("steps")
    assert not envs.has_attr("nothing")
    assert envs.env_is_wrapped(Team) == [True] * 6
    with pytest.raises(UsageError, match="no env 6: env ids go from 0 to 5"):
        envs.get_attr("steps", 6)


def test_options_hold_for_one_reset_of_a_whole_env(multi):
    envs = to_sb3(multi(TEAMS))
    envs.set_options([{"t": i // 3, "map": np.zeros(2)} for i in range(6)])
    assert envs.reset()[:, 0].tolist() == [0, 0, 0, 1, 1, 1]
    assert not envs.reset()[:, 0].any()
    envs.set_options([{"t": i} for i in range(6)])
    with pytest.raises(UsageError, match="options differ for the agents of env 0"):
        envs.reset()


def test_a_picture_of_each_env(multi):
    envs = to_sb3(multi(SPREAD, 2))
    envs.reset()
    np.testing.assert_array_equal(envs.get_images(), envs.batch.render())
    assert envs.render().ndim == 3
    assert not envs.has_attr("action_masks")


def test_a_cut_episode_is_truncated_for_all_its_agents(multi):
    envs = to_sb3(multi([Team, functools.partial(Team, fail=2)], on_fault="restart"))
    envs.reset()
    before = envs.step(np.ones(6, int))[0]
    obs, rewards, dones, infos = envs.step(np.ones(6, int))
    assert dones.tolist() == [False] * 3 + [True] * 3
    assert not rewards[3:].any()
    assert not obs[3:, 0].any()
    for i in range(3, 6):
        assert infos[i].keys() == {"fault", "TimeLimit.truncated", "terminal_observation"}
        np.testing.assert_array_equal(infos[i]["terminal_observation"], before[i])


def test_ppo_learns_each_agents_own_action(multi, one_thread):
    envs = VecNormalize(to_sb3(multi(Team, 8)), norm_reward=False)
    settings = {"n_steps": 8, "batch_size": 192, "learning_rate": 0.01, "gamma": 0, "seed": 0}
    model = PPO("MlpPolicy", envs, device="cpu", **settings).learn(1500)
    assert evaluate_policy(model, envs, 24) == (4, 0)  # at random it would be 4 / 3


def test_maskable_ppo_takes_only_allowed_actions(multi, one_thread):
    envs = to_sb3(multi(functools.partial(Team, strict=True), 2))
    envs.reset()
    assert np.argmin(envs.env_method("action_masks"), 1).tolist() == [1, 2, 0] * 2
    model = MaskablePPO("MlpPolicy", envs, n_steps=16, batch_size=96, n_epochs=1, device="cpu")
    assert len(model.learn(96).ep_info_buffer) == 24


@pytest.mark.parametrize("autoreset", [True, False])
def test_an_agent_that_dies_early_is_refused_until_the_next_reset(multi, autoreset):
    envs = to_sb3(multi([Team, functools.partial(Team, dies=2)], autoreset=autoreset))
    envs.reset()
    envs.step(np.zeros(6, int))
    for _ in range(2):
        with pytest.raises(UsageError, match="'mate_1' of env 1 has ended while others play on"):
            envs.step(np.zeros(6, int))
    assert len(envs.reset()) == 6


def test_groups_can_be_padded_into_one(multi):
    groups = {"all": ["adversary_0", "adversary_1", "adversary_2", "agent_0"]}
    envs = multi("mpe2.simple_tag_v4", 2, groups=groups, wrappers=[supersuit.pad_observations_v0])
    assert to_sb3(envs).reset().shape == (8, 16)


def test_an_agent_that_is_missing_at_the_start_is_refused(multi):
    envs = to_sb3(multi(functools.partial(Team, steps=1), 2))
    envs.reset()
    envs.set_attr("starters", 2, 3)
    for call in (lambda: envs.step(np.zeros(6, int)), envs.reset):
        with pytest.raises(UsageError, match="'mate_2' of env 1 is not there at the start"):
            call()


@pytest.mark.parametrize(
    ("env", "reason"),
    [
        ("pettingzoo.classic.tictactoe_v3", "take turns"),
        (Colony, r"groups \['queen', 'ant'\]: pad their spaces"),
        ("pettingzoo.test.example_envs.generated_agents_parallel_v0", "no possible_agents"),
    ],
)
def test_what_is_no_team_is_refused_at_once(multi, env, reason):
    with pytest.raises(UsageError, match=reason):
        to_sb3(multi(env, 1))


def test_adapters_for_one_agent_refuse_and_leave_the_batch_alone(multi):
    envs = multi(Team, 1)
    with pytest.raises(UsageError, match="one agent each, and this batch has several"):
        adapters.to_gymnasium(envs)
    with pytest.raises(UsageError, match="episode has one agent, and this batch has several"):
        adapters.to_minari(envs, "team/random-v0")
    assert envs.describe()["autoreset"]
