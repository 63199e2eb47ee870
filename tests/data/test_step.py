"""`Step`: its operations, and that what it holds is the user's."""

import copy
import functools
import pickle

import gymnasium as gym
import numpy as np
import pytest
from envs import Counter, Returns, Sampler
from gymnasium import spaces
from oracle import same

import envloom
from envloom import Step, UsageError

NESTED = spaces.Dict(a=spaces.Box(0, 1, (2,)), b=spaces.Tuple([spaces.Discrete(5), spaces.Text(3)]))


@pytest.fixture
def step(build):
    """Rows 0 and 2 have just started anew."""
    envs = build([functools.partial(Counter, k) for k in (2, 5, 2, 5)], backend="serial")
    envs.reset()
    envs.step([0, 0, 0, 0])
    return envs.step([1, 1, 1, 0])


def vandalise(value):
    if isinstance(value, np.ndarray):
        value[...] = 1 - value if value.dtype == bool else 77
    elif isinstance(value, dict):
        for item in value.values():
            vandalise(item)
        value["scribble"] = 1
    elif isinstance(value, tuple):
        for item in value:
            vandalise(item)


@pytest.mark.parametrize("space", [spaces.Box(0, 1, (2,)), NESTED], ids=["flat", "nested"])
def test_editing_a_field_changes_nothing_else(batch, space):
    envs = batch(functools.partial(Sampler, space, spaces.Box(0, 1, (2,))), 8)

    def run(edit):
        seen = []
        step = envs.reset(seed=0)
        for turn in range(8):
            for view in (step, step.running, envs.observe()):
                for name in step.as_dict():
                    seen.append(copy.deepcopy(getattr(view, name)))
                    edit(getattr(view, name))
            actions = envs.sample_actions()
            step = envs.step(actions[:3], [5, 1, 2]) if turn % 3 == 2 else envs.step(actions)
            edit(actions)
        return seen

    same(run(vandalise), run(lambda value: None))


def test_results_outlive_the_batch(batch):
    class DictCounter(Counter):
        observation_space = spaces.Dict(count=spaces.Discrete(99))

        def observe(self):
            return {"count": self.count}

    envs = batch(functools.partial(DictCounter, 50), 2)
    envs.reset()
    steps = [envs.step([0, 0]) for _ in range(10)]
    envs.close()
    assert [step.obs["count"][1] for step in steps] == list(range(1, 11))


def test_it_is_immutable(step):
    with pytest.raises(AttributeError, match="immutable"):
        step.reward = 0
    with pytest.raises(AttributeError, match="immutable"):
        del step.obs


def test_running_looks_as_after_a_reset(step):
    running = step.running
    assert running.first.tolist() == [True, False, True, False]
    assert running.action.tolist() == [0, 1, 0, 0]
    assert running.reward.tolist() == [0, 1, 0, 1]
    assert running.episode_length.tolist() == [0, 2, 0, 2]
    assert not running.done.any()


def test_rows(step):
    for index, ids in [
        (slice(1, 3), [1, 2]),
        (slice(None, None, -2), [3, 1]),
        (step.done, [0, 2]),
        ([3, 0, 0], [3, 0, 0]),
        (-1, [3]),
        ([], []),
    ]:
        part = step[index]
        assert part.env_id.tolist() == ids
        same(part.final_obs, step.final_obs[ids])
        assert len(part.info) == len(part) == len(part.running) == len(ids)
    for index in (4, [True, False], [[0]], [0.5]):
        with pytest.raises(IndexError):
            step[index]


def test_a_copy_starts_from_edits_and_shares_nothing(step):
    step.reward[0] = 5
    for made in (step[:], step.replace(level=step.level), step.to("cpu"), Step.concat([step])):
        assert made.reward.tolist() == [5, 1, 1, 1]
        made.reward[1] = 9
        assert step.reward[1] == 1


def test_replace(step):
    new = step.replace(obs=step.obs + 10, reward=step.reward * 3, truncated=step.env_id == 1)
    assert step.obs[:, 0].tolist() == [0, 2, 0, 2]
    assert new.final_obs[:, 0].tolist() == [2, 2, 2, 2]
    assert new.done.tolist() == [True, True, True, False]
    assert new[1:].obs[:, 0].tolist() == [12, 10, 12]
    assert new.running.obs[:, 0].tolist() == [10, 12, 10, 12]
    assert new.running.reward.tolist() == [0, 3, 0, 3]
    assert Step.concat([step, new]).reward.tolist() == [1] * 4 + [3] * 4
    assert step.replace(info=[{"k": k} for k in range(4)])[2].info == ({"k": 2},)
    with pytest.raises(UsageError, match="cannot replace"):
        step.replace(rewards=step.reward)
    with pytest.raises(UsageError, match="must have 4 rows"):
        step.replace(reward=step.reward[:2])


def test_nested_values_through_every_operation(build):
    envs = build(functools.partial(Sampler, NESTED, NESTED), 3, backend="serial", seed=0)
    first = envs.reset()
    second = envs.step(envs.sample_actions())
    lazily = Step.concat([first, second])[3:].as_dict()
    expected = second.as_dict()
    same(lazily, expected)
    same(Step.concat([first, second])[3:].as_dict(), expected)
    same(pickle.loads(pickle.dumps(second)).as_dict(), expected)
    assert second[1].obs["b"][1] == (second.obs["b"][1][1],)


def test_steps_of_different_batches(build):
    plain, doubled = (build(Counter, transform=f) for f in (None, lambda obs: obs * 2))
    plain.reset(), doubled.reset()
    steps = [plain.step([0]), doubled.step([0])]
    assert Step.concat(steps).obs.tolist() == [[1], [2]]
    assert pickle.loads(pickle.dumps(steps[1])).final_obs.tolist() == [[2]]
    with pytest.raises(UsageError, match="cannot join"):
        Step.concat([steps[0], build("CartPole-v1").reset()])
    with pytest.raises(UsageError, match="one or more"):
        Step.concat([])


def test_a_single_env(backend):
    factory = functools.partial(Returns, NESTED, length=2, reward=0.1, info={"k": 1})
    with envloom.make(factory, backend=backend) as env:
        step = env.reset()
        assert (step.reward, step.first, step.done, step.action) == (0.0, True, False, 0)
        assert env.observation_space.contains(step.obs)
        steps = []
        while len(step.running):
            steps.append(step := env.step(env.sample_action()))
        same([step.reward, step.terminated, step.episode_length], [0.1, True, 2])
        assert step.info == env.observe().info == {"k": 1}
        assert step.replace(truncated=True).to("cpu").truncated is True
        assert Step.concat(steps).episode_length.tolist() == [1, 2]
        assert (env.get_attr("count"), env.call("add", 1)) == (2, 3)
        with pytest.raises(UsageError, match="finished"):
            env.step(0)
        env.reset()
        with pytest.raises(UsageError, match=r"shape \(\), got \(2,\)"):
            env.step([0, 1])
        assert len(env.worker_pids) == (backend == "process")


def test_a_single_env_is_the_bare_env():
    bare = gym.make("Pendulum-v1")
    with envloom.make("Pendulum-v1", seed=4) as env:
        same(env.reset().obs, bare.reset(seed=4)[0])
        for _ in range(200):
            action = env.sample_action()
            step, (obs, reward, _, truncated, _) = env.step(action), bare.step(action)
            same([step.obs, step.reward, step.truncated], [obs, float(reward), truncated])
        same(env.reset(seed=9).obs, bare.reset(seed=9)[0])
