"""`rollout` and `evaluate` on envs with several agents."""

import pickle

import numpy as np
import pytest
from agents import BareEnv, Colony, assert_same, by_agent, row_of
from pettingzoo.classic import rps_v2

import envloom
from envloom._envs.several_agents import factory_of

START = "fork"
LEDUC, FOUR = "pettingzoo.classic.leduc_holdem_v4", "pettingzoo.classic.connect_four_v3"


def choose(step):
    """A legal action that depends only on the agent's own row."""
    obs = step.obs["observation"] if isinstance(step.obs, dict) else step.obs
    flat = np.asarray(obs, np.float64).reshape(len(step), -1)
    number = (flat @ np.arange(1, flat.shape[1] + 1) * 7).astype(int) + np.asarray(step.env_id)
    if step.action_mask is None:
        return number % 2
    return np.array(
        [np.flatnonzero(m)[n % m.sum()] for m, n in zip(step.action_mask, number, strict=True)]
    )


def policy(step):
    return envloom.Decision(choose(step), chosen=choose(step) + 1, age=step.episode_length)


@pytest.mark.parametrize("env", [Colony, LEDUC, FOUR, "mpe2.simple_tag_v4"])
def test_rollouts_in_a_row_hold_every_row_of_a_loop(multi, env):
    envs, twin = multi(env, 3, seed=0), multi(env, 3, seed=0)
    envs.reset()
    steps, decisions, rows = twin.reset(), {}, 0
    for length in (1, 1, 7, 2, 20):
        data = pickle.loads(pickle.dumps(envloom.rollout(envs, policy, length)))
        for t in range(length):
            decisions |= by_agent(step.running for step in steps.values())
            steps = twin.step({g: choose(s.running) for g, s in steps.items() if len(s.running)})
            for group, step in steps.items():
                own, empty = data[group].as_dict(), np.ones(data[group].shape[1:], bool)
                assert data[group].shape == (length, 3, len(envs.groups[group]))
                for (i, agent), row in by_agent([step]).items():
                    entry = row_of(own, (t, i, row["agent_id"]))
                    empty[i, row["agent_id"]], rows = False, rows + 1
                    assert entry["mask"] == row["acted"]
                    for name in entry.keys() - {"mask", "extras", *BEFORE}:
                        assert_same(entry[name], row[name], name)
                    for name in BEFORE if row["acted"] else ():
                        assert_same(entry[name], decisions[i, agent][name], name)
                    extras = {"chosen": row["action"] + 1, "age": row["episode_length"] - 1}
                    assert entry["extras"] == (extras if row["acted"] else dict.fromkeys(extras, 0))
                assert not own["mask"][t][empty].any()
                assert not own["reward"][t][empty].any()
    assert rows > 60


BEFORE = ("obs", "info", "first", "state", "action_mask")


def test_a_policy_for_each_group_and_whole_episodes(multi, backend):
    envs = multi(Colony, 2, autoreset=False, backend=backend, array="torch")
    envs.reset()
    policies = {"queen": lambda step: step.agent_id + 1, "ant": lambda step: step.agent_id + 1}
    data = envloom.rollout(envs, policies, overlap=True)
    assert data["ant"].reward.sum(0).tolist() == [[2, 4, 6]] * 2
    assert data["queen"].mask.sum(0).tolist() == [[6]] * 2
    assert data["ant"].obs_at(data["ant"].first)[:, 1].tolist() == [0, 0, 1, 1, 2, 2]
    assert data["ant"].info_array("t", final=True)[:, 0, 2].tolist() == [0, 0, 3, 4, 0, 0]
    envs.reset()
    for wrong, words in [
        ({"queen": abs}, "no policy for the group 'ant'"),
        (policies | {"bee": abs}, "'bee'"),
    ]:
        with pytest.raises(envloom.UsageError, match=words):
            envloom.rollout(envs, wrong)


def test_decisions_made_outside_a_rollout_are_not_in_it(multi):
    envs = multi(FOUR, 1)
    envs.reset()
    envloom.rollout(envs, policy, 2)
    envs.step({"player": [0]})
    assert envloom.rollout(envs, policy, 3)["player"].mask[:, 0].tolist() == [
        [0, 0],
        [0, 1],
        [1, 0],
    ]
    assert envloom.rollout(envs, choose, 2)["player"].mask[:, 0].tolist() == [[0, 0], [1, 0]]


def test_a_policy_that_raises_leaves_the_steps_so_far(multi):
    envs = multi(Colony, 2)
    envs.reset()
    with pytest.raises(ZeroDivisionError) as caught:
        envloom.rollout(envs, lambda s: [1 // (2 - int(s.obs[0, 0]))] * len(s), 5)
    assert caught.value.rollout["queen"].reward[:, 0, 0].tolist() == [0, 1]
    with pytest.raises(envloom.UsageError, match="memory"):
        envloom.rollout(envs, choose, 10**11)


@pytest.mark.parametrize("num_envs", [1, 4])
def test_an_evaluation_for_each_group(multi, num_envs):
    def cautious(step):
        return np.asarray(step.action_mask).cumsum(1).argmax(1) - 1

    def second_last(mask):
        return int(mask.cumsum().argmax()) - 1

    groups = {"me": ["player_0"], "rival": ["player_1"]}
    results = envloom.evaluate(multi(LEDUC, num_envs, groups=groups), cautious, seeds=range(9))
    for episode in range(9):
        bare = BareEnv(factory_of(LEDUC)())
        bare.reset(episode)
        while bare.turn:
            bare.step({a: second_last(obs["action_mask"]) for a, (obs, _) in bare.turn.items()})
        for group, [agent] in groups.items():
            assert results[group].returns[episode] == bare.totals[agent]
            assert results[group].lengths[episode] == bare.lengths[agent]
    assert results["me"].returns.any()


def test_an_evaluation_takes_the_mean_of_a_group(multi):
    envs = multi(Colony, 2)
    results = envloom.evaluate(envs, lambda step: step.agent_id + 1, 3)
    assert results["ant"].returns.tolist() == [4] * 3
    assert results["queen"].lengths.tolist() == [6] * 3
    assert results["ant"].final_info[0] == {"t": 4, "who": "ant_2"}
    stopped = envloom.evaluate(envs, lambda step: step.agent_id + 1, 1, max_steps=2)["ant"]
    assert (stopped.returns.tolist(), stopped.stopped.tolist()) == ([4 / 3], [True])


def test_max_steps_counts_what_a_waiting_agent_has_earned(multi):
    groups = {"rock": ["player_0"], "paper": ["player_1"]}
    envs = multi(rps_v2.env, 1, groups=groups)
    moves = {"rock": lambda step: [0], "paper": lambda step: [1]}
    results = envloom.evaluate(envs, moves, 1, max_steps=4)
    assert {name: result.mean for name, result in results.items()} == {"rock": -2, "paper": 2}
