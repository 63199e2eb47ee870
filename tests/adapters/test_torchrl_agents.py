"""`to_torchrl` lays groups out as `PettingZooWrapper` does, with the data of the bare envs."""

import functools

import numpy as np
import pytest
import torch
from agents import EXAMPLES, BareEnv, Colony, Team
from gymnasium import spaces
from torchrl import envs as rl
from torchrl.collectors import Collector

from envloom import Normalize, UsageError
from envloom._envs.several_agents import factory_of
from envloom.adapters import to_torchrl

pytestmark = pytest.mark.filterwarnings("ignore:PettingZoo in TorchRL is tested")


def real(name, **kwargs):
    return functools.partial(factory_of(name), **kwargs)


TAG = real("mpe2.simple_tag_v4", max_cycles=4, continuous_actions=True)
TICTACTOE = real("pettingzoo.classic.tictactoe_v3")
COLONIES = [functools.partial(Colony, steps=steps) for steps in (6, 2, 4)]
CASES = {
    "births and deaths": COLONIES,
    "masks in infos": [functools.partial(Team, 3, "mixed", dies=1, strict=True), Team],
    "tag": [TAG] * 2,
    "turns": [TICTACTOE] * 2,
    "cards": [real("pettingzoo.classic.texas_holdem_v4", num_players=3)] * 2,
}


def own_obs(cell):
    obs = cell["observation"]
    return (obs if torch.is_tensor(obs) else obs["observation"]).numpy()


class Bare(BareEnv):
    """Also has the flags of the agents that have ended, and the observations of the last step."""

    def reset(self, seed):
        self.ended, self.last = {}, {}
        super().reset(seed)

    def step(self, actions):
        self.last = {}
        super().step(actions)

    def give(self, agent, obs, reward, terminated, truncated, info):
        super().give(agent, obs, reward, terminated, truncated, info)
        if terminated or truncated:
            self.ended[agent], self.last[agent] = (terminated, truncated), obs


def assert_shows(data, bare, groups):
    for group, agents in groups.items():
        for cell, agent in zip(data[group].unbind(0), agents, strict=True):
            assert cell["mask"] == (agent in bare.turn)
            obs, info = bare.turn.get(agent, (bare.open.get(agent, [None])[0], {}))
            obs = bare.last.get(agent, obs)
            allowed = (obs if isinstance(obs, dict) else info).get("action_mask")
            if "action_mask" in cell:
                acts = allowed is not None and agent in bare.turn
                np.testing.assert_array_equal(cell["action_mask"], allowed if acts else True)
            obs = obs["observation"] if isinstance(obs, dict) else 0 if obs is None else obs
            np.testing.assert_array_equal(own_obs(cell), np.asarray(obs, own_obs(cell).dtype))
            flags = bare.ended.get(agent, (data["terminated"], data["truncated"]))
            assert (cell["terminated"], cell["truncated"], cell["done"]) == (*flags, any(flags))
    assert data["done"] == (not bare.turn) == (data["terminated"] | data["truncated"])
    if "state" in data:
        np.testing.assert_array_equal(data["state"], bare.state())


def assert_follows(trajectory, factory, seed, groups):
    """Plays a trajectory's actions in a bare env. Returns the number of episodes that ended."""
    bare, episodes = Bare(factory()), 0
    bare.reset(seed)
    for data in trajectory.unbind(0):
        assert_shows(data, bare, groups)
        cells = {a: (g, i) for g, agents in groups.items() for i, a in enumerate(agents)}
        actions = {a: data[g, "action"][i].numpy()[()] for a, (g, i) in cells.items()}
        bare.step({agent: actions[agent] for agent in bare.turn})
        for agent, (group, i) in cells.items():
            row = bare.rows.get(agent, {"reward": 0})
            assert data["next", group, "reward"][i] == row["reward"]
        assert_shows(data["next"], bare, groups)
        if not bare.turn:
            assert data["next", "terminated"] == all(x["terminated"] for x in bare.rows.values())
            episodes += 1
            bare.reset(None)
    return episodes


def collected(env, steps):
    frames = steps * env.batch.num_envs
    [data] = Collector(env, env.rand_action, frames_per_batch=frames, total_frames=frames)
    return data


@pytest.mark.parametrize("case", CASES)
def test_a_collector_gets_the_data_of_the_bare_envs(multi, case):
    factories = CASES[case]
    env = to_torchrl(multi(factories, seed=3), return_state=case not in ("turns", "cards"))
    env.check_env_specs(break_when_any_done="both")
    env = to_torchrl(multi(factories, seed=3), return_state="state" in env.observation_spec)
    data = collected(env, 50 if case == "cards" else 14)  # longer than any episode
    for own, factory, seed in zip(data.unbind(0), factories, env.batch.seeds, strict=True):
        assert assert_follows(own, factory, seed, env.group_map) > 0


def test_workers_and_torch_change_nothing(multi):
    env = to_torchrl(multi(COLONIES, seed=3, backend="process", array="torch"), return_state=True)
    assert assert_follows(collected(env, 8)[0], COLONIES[0], env.batch.seeds[0], env.group_map)


@pytest.mark.parametrize("categorical", [True, False])
@pytest.mark.parametrize("factory", [TAG, TICTACTOE], ids=["tag", "turns"])
def test_the_layout_is_that_of_the_wrapper(multi, factory, categorical):
    state = {"return_state": factory is TAG}
    ours = to_torchrl(multi(factory, 1), categorical_action_encoding=categorical, **state)
    theirs = rl.PettingZooWrapper(
        factory(), group_map=ours.group_map, use_mask=True, categorical_actions=categorical, **state
    )

    def layout(data):
        return {key: (x.shape, x.dtype) for key, x in data.items(True, True) if "info" not in key}

    assert layout(ours.rollout(3)[0]) == layout(theirs.rollout(3))
    for keys in ("action_keys", "reward_keys", "done_keys", "reset_keys"):
        assert getattr(ours, keys) == getattr(theirs, keys)


class Echo(Colony):
    """Each agent sees its last action."""

    def __init__(self, space):
        super().__init__()
        self.space, self.last = space, {}

    def observation_space(self, agent):
        return self.space

    action_space = observation_space

    def step(self, actions):
        self.last = actions
        return super().step(dict.fromkeys(actions, 0))

    def observed(self, agents):
        return {a: self.last[a] if a in self.last else self.space.sample() for a in agents}


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(2, 3, ()),
        spaces.Discrete(3, start=5),
        spaces.MultiDiscrete([2, 4]),
        spaces.Dict(a=spaces.Tuple([spaces.MultiDiscrete([3, 3])]), b=spaces.MultiBinary(2)),
    ],
    ids=str,
)
def test_each_space_reaches_the_env_and_blanks_lie_in_it(multi, space):
    env = to_torchrl(multi(lambda: Echo(space), 2), categorical_action_encoding=False)
    env.check_env_specs()
    ants = (data := env.rollout(5))["ant"]
    acted = ants.select("action")[ants["mask"]].to_dict()["action"]
    seen = data["next", "ant"].select("observation")[ants["mask"]].to_dict()["observation"]
    torch.testing.assert_close(seen, acted)
    assert env.observation_spec["ant", "observation"].is_in(ants[:, 0]["observation"])


def test_text_is_non_tensor_data(multi):
    env = to_torchrl(multi(lambda: Echo(spaces.Text(3)), 2))
    data = env.reset()
    for group, agents in env.group_map.items():
        data[group].set("action", data[group].get("observation"))
        assert np.shape(data[group].get("action").tolist()) == (2, len(agents))
    before, after = (x.get(("ant", "observation")).tolist() for x in (data, env.step(data)["next"]))
    assert (after[1][0], after[1][2]) == (before[1][0], None)


@pytest.mark.parametrize("categorical", [True, False])
@pytest.mark.parametrize("counts", [[2, 2], [2, 3]], ids=str)
def test_random_actions_follow_a_mask_of_several_parts(multi, counts, categorical):
    class Levers(Team):
        def action_space(self, agent):
            return spaces.MultiDiscrete(counts)

        def allowed(self, agent):
            return tuple(np.arange(count) == 1 for count in counts)

        def step(self, actions):
            assert np.all(np.array(list(actions.values())) == 1)
            return super().step(dict.fromkeys(actions, 1))

    env = to_torchrl(multi(Levers, 2), categorical_action_encoding=categorical)
    env.check_env_specs()


def test_the_transform_for_masks_keeps_random_actions_allowed(multi):
    masking = rl.ActionMask(("mate", "action"), ("mate", "action_mask"))
    env = rl.TransformedEnv(to_torchrl(multi(functools.partial(Team, strict=True), 2)), masking)
    assert env.rollout(8, break_when_any_done=False)["next", "done"].sum() == 4


def test_a_step_limit_ends_every_agent_and_a_death_ends_no_env(multi):
    batch = multi([Team, functools.partial(Team, dies=1)])
    limits = rl.Compose(rl.StepCounter(3), rl.TrajCounter())
    data = collected(rl.TransformedEnv(to_torchrl(batch), limits), 6)
    cut = data["next", "done"]
    assert cut[..., 0].tolist() == [[False, False, True] * 2] * 2
    assert data["next", "mate", "truncated"].equal(cut[..., None].expand(2, 6, 3, 1))
    assert data["next", "mate", "done"][1, :3, :, 0].sum(1).tolist() == [1, 1, 3]
    assert (data["traj_count"].diff(dim=1) != 0).equal(cut[:, :-1])


def test_envs_that_sit_out_keep_their_end_and_earn_nothing(multi):
    env = to_torchrl(multi(COLONIES))
    skipping = rl.TransformedEnv(env, rl.RewardSum())
    data = skipping.rollout(9, break_when_any_done=False, break_when_all_done=True)
    assert data["next", "done"][..., 0].int().argmax(1).tolist() == [5, 1, 3]
    assert data["next", "queen", "episode_reward"][0, -1] == data["queen", "action"][0].sum()
    data = env.rand_action(env.reset())
    data["queen", "action"][:] = 1
    after = env.step(data.set("_step", torch.tensor([False, True, False])))["next"]
    assert after["queen", "reward"].ravel().tolist() == [0, 1, 0]
    assert after["ant", "mask"].sum(1).tolist() == [1, 2, 1]


def test_a_loaded_checkpoint_goes_on_from_its_tensordict(multi):
    def run(env, data, steps):
        return env.rollout(steps, lambda td: td.update(zeros), auto_reset=False, tensordict=data)

    first, second = (to_torchrl(multi(Colony, 2, seed=0)) for _ in range(2))
    zeros = first.full_action_spec.zero()
    data = first.step_mdp(run(first, first.reset(), 3)[:, -1])
    second.batch.load_state_dict(first.batch.state_dict())
    expected = run(first, data.clone(), 2)
    assert expected["next", "ant", "done"][0, 0].ravel().tolist() == [True] * 3
    assert (run(second, data.clone(), 2) == expected).all()


def test_each_group_has_its_own_statistics_and_transform(multi):
    form = {"normalize": Normalize(), "transform": {"ant": lambda x: x[:, 1:]}, "seed": 0}
    given = {"ant": spaces.Box(-10, 10, (2,))}
    env = to_torchrl(multi(Colony, 2, **form), observation_space=given, return_state=True)
    twin, data = multi(Colony, 2, **form), env.rollout(3)
    steps = twin.reset()
    for own in data.unbind(1):
        steps = twin.step({g: own[g, "action"][own[g, "mask"]] for g in steps})
        for group, step in steps.items():
            after = own["next", group]
            np.testing.assert_array_equal(after["reward"][..., 0], step.dense("reward")[0])
            np.testing.assert_array_equal(after["observation"][after["mask"]], step.running.obs)
    assert env.observation_spec["ant", "observation"].high.max() == 10


def test_a_cut_episode_is_truncated_and_marked(multi):
    batch = multi([Team, functools.partial(Team, fail=2)], on_fault="restart")
    data = to_torchrl(batch, return_state=True).rollout(3, break_when_any_done=False)[1]
    cut = data[1]["next"]
    assert data["next", "fault"].ravel().tolist() == [False, True, False]
    assert cut["truncated"]
    assert cut["mate", "truncated"].all()
    assert not cut["terminated"]
    assert not cut["mate", "reward"].any()
    assert not cut["mate", "mask"].any()
    assert cut["mate", "observation"].equal(data[1]["mate", "observation"])


def test_bad_input_moves_no_env(multi):
    env = to_torchrl(multi(Colony, 2))
    data = env.rand_action(env.reset())
    with pytest.raises(UsageError, match=r"no action under 'ant\.action'"):
        env.step(data.exclude(("ant", "action")))
    with pytest.raises(UsageError, match=r"a row for each env and agent, \(2, 3\)"):
        env.step(data.exclude("ant").set(("ant", "action"), torch.zeros(2, 2, dtype=int)))
    with pytest.raises(UsageError, match="cannot be reset on their own"):
        env.reset(data.clone().set(("ant", "_reset"), torch.ones(2, 3, 1, dtype=bool)))
    assert env.t == [0, 0]
    data["ant", "action"][:, 1:] = 99  # of ants that are not born yet
    env.step(data)
    assert env.t == [1, 1]


@pytest.mark.parametrize(
    ("env", "made", "given", "reason"),
    [
        (EXAMPLES + "parallel_v0", {}, {}, "no possible_agents"),
        (Team, {"groups": {"done": Team().possible_agents}}, {}, "'done' would stand for two"),
        (Team, {}, {"observation_space": {"foe": None}}, r"has \['foe'\], but the groups"),
        (Team, {"state": False}, {"return_state": True}, "state=False"),
        (TICTACTOE, {}, {"return_state": True}, r"an env with a method state\(\)"),
    ],
)
def test_what_cannot_be_expressed_is_refused_at_once(multi, env, made, given, reason):
    envs = multi(env, 1, **made)
    with pytest.raises(UsageError, match=reason):
        to_torchrl(envs, **given)
    assert envs.describe()["autoreset"]
