"""Batches of envs with several agents, against a plain loop over the bare envs."""

import functools
import pickle
from collections import Counter

import numpy as np
import pytest
import supersuit
from agents import EXAMPLES, REAL, BareEnv, Colony, Team, by_agent, play, play_real, row_of
from gymnasium import spaces
from mpe2 import simple_spread_v4, simple_tag_v4
from pettingzoo.classic import rps_v2, tictactoe_v3
from pettingzoo.utils import BaseWrapper, parallel_to_aec
from pettingzoo.utils.wrappers import MultiEpisodeParallelEnv, OrderEnforcingWrapper

import envloom
from envloom._envs.several_agents import factory_of

START = "fork"
TICTACTOE = "pettingzoo.classic.tictactoe_v3"


@pytest.mark.parametrize("name", REAL)
def test_real_envs(multi, backend, name):
    ended = play_real(multi, name, backend=backend)
    assert ended >= 2 or "chess" in name or EXAMPLES in name


@pytest.mark.parametrize("turns", [False, True])
@pytest.mark.parametrize("autoreset", [True, False])
def test_births_and_deaths(multi, backend, autoreset, turns):
    factory = (lambda: parallel_to_aec(Colony(ants=1))) if turns else Colony
    assert play(multi(factory, 3, autoreset=autoreset, backend=backend), factory, 20) >= 3


def test_agents_of_a_real_env_that_die_one_by_one(multi):
    name, kwargs = (
        "pettingzoo.sisl.multiwalker_v10",
        {"terminate_on_fall": False, "max_cycles": 150},
    )
    envs = multi(name, 1, seed=0, env_kwargs=kwargs, state=False)
    assert play(envs, lambda: factory_of(name)(**kwargs), 150, seed=0)
    envs = multi(name, 1, seed=0, env_kwargs=kwargs)
    envs.reset()
    steps = [envs.step(envs.sample_actions())["walker"] for _ in range(150)]
    fall = next(step for step in steps if step.done.any() and not step.env_done.any())
    assert steps[0].state.shape == (3, 75)
    with pytest.raises(envloom.EnvError, match=r"env 0 failed in state\(\): AttributeError"):
        _ = fall.state  # a fault of multiwalker's, which must not stop those who need no state


def test_an_illegal_move_ends_the_game_as_pettingzoos_wrapper_has_it(multi):
    envs, bare = multi(TICTACTOE, 1), BareEnv(factory_of(TICTACTOE)())
    envs.reset()
    envs.call("last")  # which shows the wrapper a mask that is soon out of date
    for game in ([0, 4, 0], [1, 1]):
        bare.reset(None)
        for square in game:
            step = envs.step({"player": [square]})["player"]
            bare.step(dict.fromkeys(bare.turn, square))
        assert step.env_done.all()
        expected = {agent: row["reward"] for agent, row in bare.rows.items()}
        assert dict(zip(step.agent, step.reward, strict=True)) == expected
        assert min(expected.values()) == -1


def test_an_env_whose_methods_were_replaced_takes_no_shortcut(multi):
    def patched():
        env = simple_spread_v4.parallel_env(max_cycles=3)
        core, plain = env.unwrapped, env.unwrapped.scenario.observation
        core.scenario.observation = lambda *given: plain(*given) + core.np_random.random()
        return env

    envs, bare = multi(patched, 1, seed=[0], state=False), patched()
    envs.reset()
    bare.reset(seed=0)
    expected = bare.step(dict.fromkeys(bare.agents, 1))[0]
    assert np.array_equal(envs.step({"agent": [1] * 3})["agent"].obs, list(expected.values()))


def test_a_method_that_was_replaced_on_a_class_takes_no_shortcut(multi, monkeypatch):
    kind = type(simple_spread_v4.parallel_env().unwrapped.scenario)
    plain, reset = kind.observation, kind.reset_world

    @functools.wraps(reset)
    def reset_world(self, world, generator):
        world.noise = generator
        reset(self, world, generator)

    @functools.wraps(plain)
    def observation(self, agent, world):
        return plain(self, agent, world) + world.noise.random()

    monkeypatch.setattr(kind, "reset_world", reset_world)
    monkeypatch.setattr(kind, "observation", observation)
    factory = simple_spread_v4.parallel_env
    play(multi(factory, 1, state=False), factory, 2)


@pytest.mark.parametrize("inner", [False, True])
def test_a_wrapper_stays_if_its_last_is_not_that_of_its_env(multi, inner):
    def factory():
        env = OrderEnforcingWrapper(tictactoe_v3.raw_env())
        layer = env.env if inner else env
        plain = layer.last
        layer.last = lambda: (plain()[0], 7, *plain()[2:])
        return env

    assert play(multi(factory, 1), factory, 9)


def test_a_wrapper_stays_if_it_was_given_an_attribute(multi):
    def factory():
        env = tictactoe_v3.env()
        env.level = 3
        return env

    assert multi(factory, 1).get_attr("level") == [3]


@pytest.mark.parametrize("name", [TICTACTOE, "mpe2.simple_spread_v4"])
def test_the_checks_of_a_stock_env_are_left_out(multi, name):
    assert "OrderEnforcingWrapper" not in multi(name).describe()["layers"]


def test_the_rows_of_a_colony(multi):
    envs = multi(Colony, 1, env_kwargs={"steps": 4})
    assert envs.groups == {"queen": ["queen"], "ant": ["ant_0", "ant_1", "ant_2"]}
    ants, seen = envs.reset(seed=0)["ant"], []
    for _ in range(4):
        ants = envs.step({"queen": [0], "ant": ants.running.agent_id + 1})["ant"]
        row = ants.agent_id, ants.reward, ants.done, ants.running.agent_id, ants.running.first
        seen.append([x.tolist() for x in row])
    assert seen == [
        [[0], [1], [False], [0, 1], [False, True]],
        [[0, 1], [1, 2], [True, False], [1, 2], [False, True]],
        [[1, 2], [2, 3], [True, False], [2], [False]],
        [[2], [3], [True], [0], [True]],
    ]


def test_a_player_who_wins_without_a_turn_gets_the_reward_and_no_transition(multi):
    envs = multi("pettingzoo.classic.leduc_holdem_v4", 1, seed=0)
    [first] = envs.reset()["player"].agent_id
    step = envs.step({"player": [2]})["player"]  # folds
    assert step.reward.tolist() == ([-0.5, 0.5] if first == 0 else [0.5, -0.5])
    assert step.acted.tolist() == [first == 0, first == 1]
    assert step.episode_length.tolist() == step.acted.tolist()


@pytest.mark.parametrize(
    ("factory", "wrappers"),
    [
        (simple_tag_v4.parallel_env, [supersuit.pad_observations_v0, supersuit.agent_indicator_v0]),
        (simple_spread_v4.parallel_env, [supersuit.frame_stack_v1, supersuit.clip_reward_v0]),
        (simple_spread_v4.env, [supersuit.frame_stack_v1, supersuit.clip_reward_v0]),
        (simple_spread_v4.parallel_env, [lambda env: MultiEpisodeParallelEnv(env, 2)]),
    ],
)
def test_wrappers(multi, backend, factory, wrappers):
    def wrapped():
        return functools.reduce(lambda env, wrap: wrap(env), wrappers, factory(max_cycles=3))

    envs = multi(factory, 2, env_kwargs={"max_cycles": 3}, wrappers=wrappers, backend=backend)
    assert play(envs, wrapped, 20) >= 2


class Talker(Colony):
    def observation_space(self, agent):
        return spaces.Dict(said=spaces.Text(9), pair=spaces.Tuple([spaces.Discrete(99)] * 2))

    def action_space(self, agent):
        return spaces.Dict(say=spaces.Text(5), move=spaces.Box(0, 1, (2,)))

    def step(self, actions):
        self.said = {agent: action["say"] for agent, action in actions.items()}
        return super().step({agent: action["move"][1] for agent, action in actions.items()})

    def observed(self, agents):
        said = self.said if self.t else {}
        return {a: {"said": said.get(a, "hello"), "pair": (self.t, len(a))} for a in agents}


def test_nested_spaces_and_text(multi, backend):
    assert play(multi(Talker, 2, backend=backend), Talker, 8) == 2


def test_groups(multi):
    listener = multi("mpe2.simple_speaker_listener_v4")
    assert listener.obs_shape == {"speaker": (3,), "listener": (11,)}
    assert listener.action_size == {"speaker": 3, "listener": 5}
    assert listener.action_space["speaker"] == spaces.MultiDiscrete([3])

    class Uneven(Colony):
        def action_space(self, agent):
            return spaces.Discrete(9 if agent == "ant_1" else 4)

    assert multi(Uneven).groups == {
        "queen": ["queen"],
        "ant_0": ["ant_0", "ant_2"],
        "ant_1": ["ant_1"],
    }
    groups = {"z": ["ant_2", "ant_0"], "y": ["ant_1"], "x": ["queen"]}
    envs = multi(Colony, 2, groups=groups)
    assert envs.groups == groups
    assert envs.reset()["z"].agent_id.tolist() == [1, 1]
    assert play(envs, Colony, 8) == 2


def test_a_group_that_need_not_act_may_be_left_out_or_empty(multi):
    envs = multi(TICTACTOE, 2, groups={"x": ["player_1"], "o": ["player_2"]})
    assert [len(step.running) for step in envs.reset().values()] == [2, 0]
    assert [len(step) for step in envs.step({"x": [0, 1]}).values()] == [0, 0]
    steps = envs.step({"x": np.zeros(0), "o": [4, 4]})
    assert steps["x"].action.tolist() == [0, 1]
    assert steps["x"].running.action_mask.sum(1).tolist() == [7, 7]


def test_some_envs_and_send_and_recv(multi, backend):
    envs, bare = multi(Colony, 4, seed=[0, 1, 2, 3], backend=backend), BareEnv(Colony())
    envs.reset()
    steps = envs.step({"queen": [1, 0], "ant": [3, 2]}, env_ids=[3, 1])
    assert steps["ant"].env_id.tolist() == [3, 1]
    assert steps["ant"].reward.tolist() == [3, 2]
    running = steps["ant"].running
    steps = envs.step({"queen": [0, 0], "ant": [0, 1, 2, 3]}, env_ids=running.env_id)
    assert steps["ant"].reward.tolist() == [0, 1, 2, 3]
    assert envs.observe()["queen"].episode_length.tolist() == [0, 2, 0, 2]

    steps, draws = envs.reset(seed=[0, 1, 2, 3]), {i: [] for i in range(4)}
    while min(map(len, draws.values())) < 9:
        envs.send({group: step.running.agent_id for group, step in steps.items()})
        steps = envs.recv(min_envs=1)
        for i, obs in zip(steps["queen"].env_id, steps["queen"].final_obs, strict=True):
            draws[i].append(obs[1])
    for i in range(4):
        bare.reset(i)
        for draw in draws[i]:
            bare.step(dict.fromkeys(bare.turn, 0))
            assert draw == np.float32(bare.rows["queen"]["final_obs"][1])
            if not bare.turn:
                bare.reset(None)


def test_options_attributes_and_levels(multi, backend):
    envs = multi(Colony, 2, backend=backend, levels=[5, 6])
    steps = envs.reset(options=[{"t": 4}, None])
    envs.set_attr("bonus", 10.0, env_ids=[1])
    assert envs.get_attr("t") == [4, 0]
    assert [state.tolist() for state in envs.call("state")] == [[4, 2], [0, 2]]
    for _ in range(2):
        steps = envs.step({group: step.running.agent_id for group, step in steps.items()})
    queen = steps["queen"]
    assert (queen.obs[:, 0].tolist(), queen.reward.tolist()) == ([4, 2], [0, 10])
    assert {*queen.level.tolist()} <= {5, 6}


def test_a_declared_state_that_is_not_implemented_is_none(multi):
    class Stateless(Team):
        def state(self):
            raise NotImplementedError

    assert multi(Stateless, 2).reset()["mate"].state is None


def test_a_wrapper_may_give_the_state_that_its_env_lacks(multi):
    class Stateful(BaseWrapper):
        def state(self):
            return np.array([7])

    envs = multi(
        rps_v2.env, 1, wrappers=[Stateful, OrderEnforcingWrapper, supersuit.clip_reward_v0]
    )
    assert envs.reset()["player"].state.tolist() == [[7]]


@pytest.mark.parametrize(
    ("states", "error", "words"),
    [
        ([{"a": 1}, {"a": 1, "b": 2}], envloom.UsageError, "differ in their keys"),
        ([{"a": 1, "b": 2}, {"a": 1}], envloom.UsageError, "differ in their keys"),
        ([np.ones(2), None], envloom.EnvError, "env 1 gave None from state"),
    ],
)
def test_unlike_states_are_neither_cut_nor_padded(multi, states, error, words):
    kinds = [type("Own", (Colony,), {"state": lambda _, x=x: x}) for x in states]
    step = multi(kinds).reset()["queen"]
    with pytest.raises(error, match=words):
        _ = step.state
    np.testing.assert_equal(row_of(step[:1].state, 0), states[0])


def test_the_state_can_be_left_out(multi):
    assert multi("mpe2.simple_spread_v4", state=False).reset()["agent"].state is None
    assert multi("pettingzoo.classic.rps_v2").reset()["player"].state is None  # it is a dict there


@pytest.mark.parametrize("array", ["numpy", "torch", "jax"])
def test_arrays(multi, array):
    transform = {"ant": lambda obs: obs[:, :2] * 2}
    envs = multi(Colony, 2, seed=0, array=array, obs_dtype="float16", transform=transform)
    assert envs.obs_shape == {"queen": (2,), "ant": (2,)}
    envs.reset()
    for _ in range(3):
        step = envs.step(envs.sample_actions())["ant"]
    fields = step.as_dict()
    arrays = [
        fields[name] for name in fields.keys() - {"agent", "info", "final_info", "action_mask"}
    ]
    assert {type(x).__module__.partition(".")[0].removesuffix("lib") for x in arrays} == {array}
    obs, mask = step.dense("obs", fill=-1)
    assert "float16" in str(obs.dtype)
    assert np.asarray(obs).tolist() == [[[-1, -1], [6, 2], [6, 4]]] * 2
    assert np.asarray(mask).tolist() == [[False, True, True]] * 2
    assert np.asarray(step.to("cpu").running.obs).tolist() == [[6, 4]] * 2


def test_a_step_can_be_indexed_joined_replaced_and_pickled(multi):
    envs = multi(Colony, 2, seed=0)
    envs.reset()
    first, step = (envs.step(envs.sample_actions())["ant"] for _ in range(2))
    envs.close()
    copy = pickle.loads(pickle.dumps(step))
    np.testing.assert_equal(by_agent([copy]), by_agent([step]))
    np.testing.assert_equal(by_agent([copy.running]), by_agent([step.running]))
    assert step[step.done].agent == ("ant_0", "ant_0")
    assert step[:2].running.agent == ("ant_1",)
    joined = envloom.Step.concat([first, step])
    assert isinstance(joined, envloom.AgentStep)
    assert joined.final_state[:, 0].tolist() == [1, 1, 2, 2, 2, 2]
    with pytest.raises(envloom.UsageError, match="several rows"):
        joined.dense("reward")
    shaped = step.replace(reward=np.full(4, 7.0))
    assert shaped.running.reward.tolist() == [7, 0, 7, 0]  # ant_2 has just been born
    with pytest.raises(envloom.UsageError, match=r"on step\.running"):
        _ = step.replace(obs=step.obs + 1).running
    assert step.info_array("t").tolist() == [2] * 4


def test_made_up_agents_get_groups_as_they_appear(multi):
    class Endless(Colony):
        def __init__(self):
            super().__init__(ants=0, steps=50)
            del self.possible_agents

        def step(self, actions):
            self.possible_agents = [f"ant_{self.t + 1}"]
            result = super().step(actions)
            del self.possible_agents
            return result

    envs, births = multi(Endless, 2), Counter()
    assert envs.groups == {}
    steps = envs.reset()
    assert envs.groups == {"ant": [], "queen": []}
    for _ in range(30):
        steps = envs.step(envs.sample_actions())
        births.update(steps["ant"].running[steps["ant"].running.first].agent)
    assert births == {f"ant_{i}": 2 for i in range(1, 31)}
    assert steps["ant"].running.agent_id.tolist() == [29, 30] * 2


def test_possible_agents_may_be_an_array(multi):
    def factory():
        env = Colony()
        env.possible_agents = np.array(env.possible_agents)
        return env

    assert play(multi(factory, 1), factory, 6)
