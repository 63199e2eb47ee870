"""The kernels of FrozenLake, CliffWalking and Taxi against Gymnasium's own envs, in every bit."""

import collections
import copy
import gc

import gymnasium
import numpy as np
import originals
import pytest
from gymnasium.envs.toy_text import FrozenLakeEnv, TaxiEnv, frozen_lake
from originals import Originals, calls_of

import envloom
from envloom._kernels.toy_text import STOCK, tables

FICKLE = {"is_rainy": True, "fickle_passenger": True, "fickle_probability": 0.6}
CASES = [
    *((name, {}) for name in STOCK),
    ("FrozenLake-v1", {"is_slippery": False}),
    ("FrozenLake-v1", {"desc": ["SFFHF", "FSFFG"], "reward_schedule": (10, -2.5, -0.1)}),
    ("FrozenLake-v1", {"success_rate": 0.75, "map_name": "8x8", "render_mode": "ansi"}),
    ("Taxi-v4", FICKLE),
    ("Taxi-v4", {"fickle_passenger": True, "fickle_probability": 1}),
]
both_ways = pytest.mark.parametrize("backend", ["compiled", "serial"])


def driver(seed=0):
    """Mostly takes a shortest way to the end of the episode, which random actions rarely reach."""
    rng, ways = np.random.default_rng(seed), {}

    def act(env):
        core = env.unwrapped
        if not ways:
            ways.update(ways_out(core.P))
        return ways[core.s] if rng.random() < 0.8 else rng.integers(core.action_space.n)

    return act


def ways_out(table):
    sources, ways, todo = collections.defaultdict(list), {}, ["end"]
    for state, choices in table.items():
        for action, outcomes in choices.items():
            _, target, _, ends = max(outcomes, key=lambda outcome: outcome[0])
            sources["end" if ends else target].append((state, action))
    for target in todo:
        for state, action in sources[target]:
            if state not in ways:
                ways[state] = action
                todo.append(state)
    return dict.fromkeys(table, 0) | ways


def started(build, name, backend, count=3, **kwargs):
    envs = build(name, count, backend=backend, workers=None, env_kwargs=kwargs)
    real = Originals(name, count, kwargs)
    real.reset(envs)
    real.play(envs, 3)
    return envs, real


def python_steps(envs, real):
    actions = envs.sample_actions()
    with calls_of(type(real.envs[0].unwrapped).step) as calls:
        envs.step(actions)
    return len(calls)


def assert_same_attributes(envs, real):
    for name in ("s", "lastaction", "fickle_step"):
        if hasattr(real.envs[0].unwrapped, name):
            assert repr(envs.get_attr(name)) == repr([e.get_wrapper_attr(name) for e in real.envs])


@both_ways
@pytest.mark.parametrize(("name", "kwargs"), CASES)
def test_a_batch_equals_the_originals(build, backend, name, kwargs):
    envs, real = started(build, name, backend, max_episode_steps=45, **kwargs)
    policy = driver()
    for _ in range(8):
        real.play(envs, 13, policy)
        assert_same_attributes(envs, real)
    real.play(envs, 5, env_ids=[2, 0])
    assert real.episodes >= 6
    assert python_steps(envs, real) == 0


@both_ways
@pytest.mark.parametrize("name", ["FrozenLake-v1", "Taxi-v4"])
def test_infos_have_the_originals_types(build, backend, name):
    envs, env = build(name, 2, backend=backend, workers=None), gymnasium.make(name)
    for ours, theirs in [
        (envs.reset(), env.reset()[1]),
        *[(envs.step([1, 1]), env.step(1)[4]) for _ in range(2)],
    ]:
        assert [*map(type, ours.final_info[0].values())] == [*map(type, theirs.values())]


@pytest.mark.parametrize("name", STOCK)
def test_the_compiled_back_end_is_the_default(name):
    with envloom.make_vec(name, 2) as envs:
        assert envs.describe()["backend"] == "compiled"


@both_ways
def test_edits_of_the_table_show(build, backend):
    envs, real = started(build, "FrozenLake-v1", backend)
    table = copy.deepcopy(real.envs[0].unwrapped.P)
    # These add up to less than 1, and one is negative.
    table[0][1] = [(0.2, np.int64(9), 0.5, False), (-0.1, 3, 1, False), (0.4, 14, -3, np.True_)]
    real.set_attr(envs, "P", table)
    real.play(envs, 40)
    starts = np.r_[0, 0.3, np.zeros(12), 0.4, 0]
    envs.call("set_wrapper_attr", "initial_state_distrib", starts, env_ids=[1])
    real.envs[1].unwrapped.initial_state_distrib = starts
    gc.collect()
    real.play(envs, 60)
    real.set_attr(envs, "s", 13)
    envs.load_state_dict(envs.state_dict())
    real.play(envs, 20)
    assert python_steps(envs, real) == 0


@both_ways
def test_taxis_masks_follow_its_map(build, backend):
    envs, real = started(build, "Taxi-v4", backend)
    walls = real.envs[0].unwrapped.desc.copy()
    walls[walls == b":"] = b"|"
    real.set_attr(envs, "desc", walls)
    real.play(envs, 10)
    real.set_attr(envs, "locs", [(1, 1), (2, 2), (3, 3), (0, 4)])
    real.set_attr(envs, "fickle_passenger", True)
    real.play(envs, 60, driver())
    assert python_steps(envs, real) == 0


def with_outcomes(outcomes):
    return {state: dict.fromkeys(range(4), outcomes) for state in range(16)}


@pytest.mark.parametrize("backend", ["auto", "serial"])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("P", with_outcomes([(1, 2, 0, False)])),
        ("P", with_outcomes([(np.float32(0.3), 2, 0, False), (np.float32(0.7), 3, 0, False)])),
        ("P", collections.OrderedDict(with_outcomes([(1.0, 2, 0, False)]))),
        ("P", {**with_outcomes([(1.0, 2, 0, False)]), 7: {0: [(1.0, 99, 0, False)]}}),
        ("initial_state_distrib", np.full(16, 1 / 16, np.float32)),
    ],
)
def test_python_steps_what_the_kernel_cannot_follow(build, backend, name, value):
    envs, real = started(build, "FrozenLake-v1", backend)
    real.set_attr(envs, "s", 0)
    real.set_attr(envs, name, value)
    real.play(envs, 20)
    assert python_steps(envs, real) == 3


def test_equal_envs_share_a_table_that_goes_with_the_last_of_them():
    first, second, other = (FrozenLakeEnv(success_rate=rate) for rate in (0.41, 0.41, 0.42))
    assert tables.table_of(first, 4) is tables.table_of(second, 4)
    assert tables.table_of(first, 4) is not tables.table_of(other, 4)
    second.P[3][1][0] = (0.5, 0, 0, False)
    assert tables.table_of(first, 4) is not tables.table_of(second, 4)
    gc.collect()
    count = len(tables._by_content)
    del first, second, other
    gc.collect()
    assert len(tables._by_content) == count - 3


def test_each_env_keeps_a_random_map_of_its_own(build):
    kwargs = {"map_name": None}
    with pytest.raises(envloom.UsageError, match="map of its own"):
        envloom.make_vec("FrozenLake-v1", 3, backend="compiled", env_kwargs=kwargs)
    envs = build("FrozenLake-v1", 3, workers=None, env_kwargs=kwargs)
    assert envs.describe()["kernel"] == "FrozenLake-v1"
    maps, real = envs.get_attr("desc"), Originals("FrozenLake-v1", 3)
    assert len({desc.tobytes() for desc in maps}) == 3
    real.envs = [gymnasium.make("FrozenLake-v1", desc=desc) for desc in maps]
    real.reset(envs)
    real.play(envs, 60)
    later = build("FrozenLake-v1", 3, backend="serial", env_kwargs=kwargs)
    later.load_state_dict(envs.state_dict())
    real.play(later, 60)
    assert python_steps(later, real) == 0


@pytest.mark.parametrize(("name", "kwargs"), [("CliffWalking-v1", {}), ("Taxi-v4", FICKLE)])
def test_a_checkpoint_goes_round_every_way_of_stepping(build, short_journal, name, kwargs):
    real, policy, saved = Originals(name, 2, kwargs), driver(), None
    compiled, held = {"backend": "compiled"}, {"backend": "serial"}
    python = {**held, "kernels": False}
    for way in (compiled, compiled, python, held, python, compiled, held, compiled):
        envs = build(name, 2, workers=None, env_kwargs=kwargs, **way)
        real.reset(envs) if saved is None else envs.load_state_dict(saved)
        real.play(envs, 9, policy)
        saved = envs.state_dict()
        assert_same_attributes(envs, real)


def test_workers_keep_the_kernel(short_journal):
    originals.check_killed_worker("FrozenLake-v1", 30)


def test_a_reset_turns_the_taxi_back_in_its_picture(build):
    ways = ({"backend": "compiled"}, {"backend": "serial", "kernels": False})
    seen = []
    for way in ways:
        envs = build("Taxi-v4", 1, seed=0, workers=None, env_kwargs={"max_episode_steps": 3}, **way)
        envs.reset()
        for actions in ([2], [4], [4, 4]):
            for action in actions:
                envs.step([action])
            seen.append((envs.render().tobytes(), envs.get_attr("taxi_orientation")))
    assert seen[:3] == seen[3:]
    assert [turn for _, turn in seen[:3]] == [[2], [2], [0]]


class Toll(TaxiEnv):
    pass


@pytest.mark.parametrize(("env", "reason"), [(Toll, "subclass"), ("Blackjack-v1", "no kernel")])
def test_other_classes_get_no_kernel(build, env, reason):
    assert reason in build(env, 1, backend="serial").describe()["kernel_reason"]


def test_a_patched_sampler_gets_no_kernel(build, monkeypatch):
    monkeypatch.setattr(frozen_lake, "categorical_sample", lambda probabilities, rng: 0)
    assert "patched" in build("FrozenLake-v1", 2, backend="serial").describe()["kernel_reason"]
