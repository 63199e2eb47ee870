"""Wrong calls on a batch with several agents, and envs that bend or break PettingZoo's rules."""

import numpy as np
import pytest
from agents import Colony, Team, play
from mpe2 import simple_tag_v4
from pettingzoo.utils import BaseWrapper, parallel_to_aec

import envloom
from envloom import EnvError, UsageError

START = "fork"
GOOD = {"queen": [0, 1], "ant": [2, 3]}


@pytest.mark.parametrize(
    ("actions", "words"),
    [
        (GOOD | {"bee": [0]}, r"no group 'bee': the groups are \['queen', 'ant'\]"),
        ({"queen": [0, 1]}, "no actions for the group 'ant', of which 2 must act"),
        (GOOD | {"ant": [0]}, "group 'ant': .* each of the 2 agents that must act"),
        (GOOD | {"queen": [0, 2]}, r"group 'queen': env 1: .*Discrete\(2\)"),
        (GOOD | {"queen": [0, 0.5]}, "whole numbers"),
        ([0, 1, 2, 3], "must be a dict by group"),
    ],
)
def test_wrong_actions_move_no_env(multi, actions, words):
    envs = multi(Colony, 2)
    with pytest.raises(UsageError, match="not been reset"):
        envs.step(GOOD)
    envs.reset()
    for call in (envs.step, envs.send):
        with pytest.raises(UsageError, match=words):
            call(actions)
    assert envs.get_attr("t") == [0, 0]
    assert envs.step(GOOD)["ant"].reward.tolist() == [2, 3]


def test_actions_for_a_group_that_waits(multi):
    envs = multi("pettingzoo.classic.tictactoe_v3", groups={"x": ["player_1"], "o": ["player_2"]})
    envs.reset()
    with pytest.raises(UsageError, match="no agent of the group 'o' must act"):
        envs.step({"x": [0], "o": [1]})


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"groups": ["queen"]}, "must be a dict from names to lists"),
        ({"groups": {"a": []}}, "'a' needs a list of agents"),
        ({"groups": {"a": ["queen"], "b": ["queen"]}}, "'queen' appears more than once"),
        ({"groups": {"a": ["queen", "king"]}}, "groups has 'king', but the env's agents are"),
        ({"groups": {"a": ["queen"], "b": ["ant_0"]}}, "leaves out 'ant_1', 'ant_2'"),
        ({"groups": {"a": ["queen", "ant_0", "ant_1", "ant_2"]}}, "need equal spaces.*'ant_0'"),
        ({"transform": {"bee": abs}}, r"transform has \['bee'\]"),
        ({"backend": "compiled"}, "has no envs with several agents"),
        ({"env": [Colony, lambda: Colony(ants=2)]}, "need equal spaces"),
        ({"env": "mpe2.simple_tags_v4"}, "the nearest are mpe2.simple_tag_v4"),
        ({"env": "nonsense"}, "no env with several agents named 'nonsense'"),
        ({"env": "os.path"}, "has no function parallel_env or env"),
        ({"env": Colony()}, "got an instance of Colony"),
    ],
)
def test_wrong_arguments(multi, arguments, words):
    with pytest.raises(UsageError, match=words):
        multi(**{"env": Colony} | arguments)


def test_each_kind_of_env_points_to_its_own_function(multi, batch, backend):
    from gymnasium.envs.classic_control import CartPoleEnv

    for env in ("mpe2.simple_tag_v4", simple_tag_v4, simple_tag_v4.env, Colony):
        with pytest.raises(UsageError, match="several agents: use make_multi"):
            batch(env, 2)
    for env in ("CartPole-v1", "atari/Pong", CartPoleEnv):
        with pytest.raises(UsageError, match="use make_vec"):
            multi(env, 2, backend=backend)


def test_every_way_to_name_an_env(multi, monkeypatch):
    monkeypatch.setattr("envloom._envs.catalogue._registered", {})
    envloom.register("Tag", simple_tag_v4.parallel_env)
    for env in ("mpe2.simple_tag_v4", simple_tag_v4, simple_tag_v4.parallel_env, "Tag"):
        assert not multi(env).turn_based
    assert multi("classic/connect_four-v3").turn_based
    names = envloom.list_envs(tag="pettingzoo")
    assert {"mpe2.simple_tag_v4", "pettingzoo.classic.chess_v6"} <= {*names}
    assert not {*names} & {*envloom.list_envs()}  # which lists what make_vec takes


def edited(edit):
    """A colony whose second step's results are changed by `edit(env, *results)`."""

    class Edited(Colony):
        def step(self, actions):
            results = super().step(actions)
            if self.t == 2:
                edit(self, *results)
            return results

    return Edited


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda e, o, r, *_: r.update(wasp=0), "reward to 'wasp', which is none of its agents"),
        (lambda e, o, r, *_: r.update(ant_4=1), "reward of 1 to agent 'ant_4', which is not alive"),
        (lambda e, o, *_: o.pop("ant_1"), "agent 'ant_1': it got no observation"),
        (lambda e, o, *_: o.pop("ant_2"), "agent 'ant_2': it got no observation"),
        (lambda e, o, *_: o.update(queen=[1]), r"agent 'queen': obs must have shape \(2,\)"),
        (lambda e, o, *_: o.update(queen=[1, np.nan]), "agent 'queen': obs must not hold NaN"),
        (lambda e, o, r, *_: r.update(queen=np.nan), "agent 'queen': reward must not be NaN"),
        (lambda e, o, r, t, *_: t.update(queen=0.5), "agent 'queen': terminated must be a bool"),
        (lambda e, *x: x[4].update(queen=3), "agent 'queen': info must be a dict"),
        (lambda e, *_: e.agents.remove("queen"), "'queen' left without being terminated"),
        (lambda e, *_: e.agents.append("wasp"), "'wasp' is not among its possible_agents"),
    ],
)
def test_a_broken_rule_names_the_env_and_the_agent(multi, edit, words):
    envs = multi([lambda: Colony(ants=5), lambda: edited(edit)(ants=5)])
    envs.reset()
    envs.step(GOOD)
    with pytest.raises(EnvError, match=f"env 1 .*{words}") as caught:
        envs.step(envs.sample_actions())
    assert caught.value.env_id == 1


def test_a_turn_based_env_that_keeps_its_dead(multi):
    class Keeps(BaseWrapper):
        def step(self, action):
            if action is not None:
                super().step(action)

    envs = multi(lambda: Keeps(parallel_to_aec(Colony(ants=1, life=1))))
    envs.reset()
    envs.step({"queen": [0]})
    with pytest.raises(EnvError, match=r"'ant_0' has ended, but step\(None\) did not remove it"):
        envs.step({"ant": [0]})


class Sloppy(Colony):
    """Lists its dead, gives everyone a reward, leaves out zeros and flags, and adds keys."""

    def reset(self, seed=None, options=None):
        self.alive = ["queen", "ant_0"]
        return super().reset(seed, options)

    def state(self):
        return np.array([self.t, len(self.alive)])

    def step(self, actions):
        listed, self.agents = self.agents, self.alive
        obs, rewards, dead, cut, infos = super().step({a: actions[a] for a in self.agents})
        self.alive, self.agents = self.agents, list(dict.fromkeys(listed + self.agents))
        gone = {a: 0 for a in listed if a not in obs}
        rewards = {a: np.array([r]) for a, r in rewards.items() if r} | gone
        dead, cut = ({a: 1 for a in flags if flags[a]} for flags in (dead, cut))
        return obs | {"common": 1}, rewards, dead, cut, infos | {"common": {}}


def test_an_env_that_only_bends_the_rules_gives_the_same_rows(multi):
    assert play(multi(Sloppy, 2), Colony, 14) == 4


class Respawns(Team):
    """Its second mate ends at step 2, and is listed again from step `back` on."""

    def __init__(self, back):
        super().__init__(steps=6, dies=2)
        self.back = back

    def step(self, actions):
        result = super().step(dict.fromkeys(self.agents, 0) | actions)
        if self.t == self.back:
            self.agents = list(self.possible_agents)
            for given, new in zip(result[::4], self.observed(), strict=True):
                given.update(new)
            result[2].setdefault("mate_1", False)
            result[3].setdefault("mate_1", False)
        return result


def test_an_agent_may_come_back_but_not_play_on_after_its_end(multi):
    envs = multi(lambda: Respawns(back=3), 1)
    envs.reset()
    steps = [envs.step(envs.sample_actions())["mate"] for _ in range(4)]
    assert steps[2].running.first.tolist() == [False, True, False]
    assert steps[3].episode_length.tolist() == [4, 1, 4]

    envs = multi(lambda: Respawns(back=2), 1)
    envs.reset()
    for _ in range(2):
        envs.step(envs.sample_actions())
    with pytest.raises(EnvError, match="'mate_1' ended, but stayed in agents and played on"):
        envs.step(envs.sample_actions())
