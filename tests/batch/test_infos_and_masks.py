"""`info_array`, `action_mask` and masked sampling, in steps and in rollouts."""

import functools

import gymnasium as gym
import numpy as np
import pytest
from envs import Counter
from gymnasium import spaces
from learner_envs import picky

import envloom
from envloom import UsageError
from envloom._data import infos

equal = np.testing.assert_array_equal


class Teller(Counter):
    """A step's info is `extra` and its count, and a reset's is empty."""

    def __init__(self, length=2, **extra):
        super().__init__(length)
        self.extra = extra

    def step(self, action):
        *result, _ = super().step(action)
        return *result, {"own": {"count": np.float32(self.count)}, **self.extra}


def allowed(step):
    count = step.obs["count"] if isinstance(step.obs, dict) else step.obs
    return np.asarray(count) != np.arange(4)


@pytest.fixture
def serial(build):
    return functools.partial(build, backend="serial", seed=0)


@pytest.mark.parametrize(
    ("env", "backend", "array"),
    [
        ("Taxi-v4", "compiled", "jax"),
        ("Taxi-v4", "process", "torch"),
        ("Hopper-v5", "serial", "numpy"),
    ],
)
def test_a_kernels_infos_become_arrays_with_no_dict(build, monkeypatch, env, backend, array):
    limit = {"max_episode_steps": 7}
    envs = build(env, 4, backend=backend, seed=0, array=array, env_kwargs=limit)
    assert envs.describe()["kernel"]
    envs.reset()
    steps = [envs.step(envs.sample_actions()) for _ in range(16)]
    for key in steps[0].final_info[0]:
        got = envloom.Step.concat(steps).info_array(key, final=True)
        assert type(got) is type(steps[0].reward)
        expected = [info[key] for step in steps for info in step.final_info]
        equal(got, np.array(expected, np.asarray(got).dtype))
        assert array == "jax" or np.asarray(got).dtype == np.array(expected).dtype
    expected = [info[key] for info in steps[-1].info]
    for name in ("_record_reader", "_thawed_dict"):
        monkeypatch.setattr(infos, name, None)
    equal(steps[-1].info_array(key), expected)
    assert (steps[-1].action_mask is None) == (env != "Taxi-v4")


def test_keys_defaults_and_dtypes(serial):
    odd = {"span": range(2)}  # which has the info pickled whole
    envs = serial([lambda: Teller(1, n=np.uint8(2), xy=[1, 2]), lambda: Teller(3, **odd)])
    envs.reset()
    step = envs.step([0, 0])
    equal(step.info_array(("own", "count"), final=True), np.ones(2, np.float32), strict=True)
    equal(step.info_array(("own", "count"), -1.5), np.float32([-1.5, 1]), strict=True)
    equal(step.info_array("n", 0, final=True), np.uint8([2, 0]), strict=True)
    equal(step.info_array("n", -1, final=True), [2, -1])
    equal(step.info_array("xy", np.nan, final=True), [[1, 2], [np.nan, np.nan]])
    equal(step.info_array(("own", "count", "deeper"), [7]), [[7], [7]])
    equal(step.replace(info=[{"n": 5}, {"n": 0.5}]).info_array("n"), [5, 0.5])
    assert step[:0].info_array("n").shape == (0,)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["n"], r"env 1 has no info\['n'\].*default="),
        (["word"], r"env 0: info\['word'\] must hold real numbers"),
        (["own"], r"info\['own'\] must hold real numbers"),
        (["xy"], r"shape \(2,\) in env 0 and \(3,\) in env 1"),
        (["n", [1, 2]], "default has shape"),
        (["n", None], "default must hold"),
        ([["own", "count"]], "key must be"),
    ],
)
def test_what_makes_no_array_is_refused(serial, arguments, words):
    envs = serial([lambda: Teller(n=1, word="a", xy=[1, 2]), lambda: Teller(xy=[1, 2, 3])])
    envs.reset()
    with pytest.raises(UsageError, match=words):
        envs.step([0, 0]).info_array(*arguments)


def test_a_rollout_has_them_before_and_after_each_action(serial):
    envs = serial([Teller, functools.partial(Teller, 3)], autoreset=False, array="torch")
    envs.reset()
    data = envloom.rollout(envs, lambda step: [0] * len(step))
    assert data.info_array(("own", "count"), final=True).tolist() == [[1, 1], [2, 2], [0, 3]]
    assert data.info_array(("own", "count"), 9).tolist() == [[9, 9], [1, 1], [0, 2]]
    assert data.action_mask is data.last.action_mask is None


@pytest.mark.parametrize(
    ("backend", "source"), [("serial", "obs"), ("serial", "info"), ("process", "method")]
)
def test_each_source_gives_the_mask_of_obs(batch, source):
    def policy(step):
        equal(step.action_mask, allowed(step), strict=True)
        return step.action_mask.argmax(1)

    envs = batch([functools.partial(picky, source, length) for length in (1, 2, 3, 3)], seed=0)
    steps = [envs.reset(), *(envs.step(envs.sample_actions(masked=True)) for _ in range(30))]
    for step in steps:  # read late, when the envs have moved on
        equal(step.action_mask, allowed(step), strict=True)
    assert set(envloom.Step.concat(steps).action.tolist()) == {0, 1, 2, 3}
    envs.send([3], [1])
    envs.step(envs.sample_actions(masked=True))
    policy(envs.recv())
    for overlap in (False, True):
        data = envloom.rollout(envs, policy, 7, overlap=overlap)
        equal(data.action_mask, allowed(data), strict=True)


def test_a_finished_env_has_no_action_and_takes_no_draw(serial):
    envs, other = (
        serial([functools.partial(picky, "method", n) for n in (first, 3)], autoreset=False)
        for first in (1, 3)
    )
    envs.reset(), other.reset()
    step, _ = envs.step([3, 3]), other.step([3, 3])
    assert step.action_mask.tolist() == [[False] * 4, [True, False, True, True]]
    for _ in range(8):
        equal(envs.sample_actions(masked=True), other.sample_actions(masked=True)[1:])


def test_masks_and_their_draws_are_in_a_checkpoint(serial):
    envs, loaded = (serial(functools.partial(picky, "method"), 6) for _ in range(2))
    envs.reset()
    envs.step(envs.sample_actions(masked=True))
    loaded.load_state_dict(envs.state_dict())
    equal(loaded.observe().action_mask, envs.observe().action_mask)
    equal(loaded.sample_actions(masked=True), envs.sample_actions(masked=True))


def test_a_single_env_has_no_batch_axis():
    with envloom.make("Taxi-v4", seed=0, kernels=False) as env:
        step = env.reset()
        equal(step.action_mask, step.info["action_mask"].astype(bool), strict=True)
        assert step.info_array("prob") == 1
        assert all(step.action_mask[env.sample_action(masked=True)] for _ in range(20))


def fixed(space, mask):
    class Fixed(Counter):
        action_space = space

        def action_masks(self):
            return mask

    return Fixed


@pytest.mark.parametrize(
    ("space", "mask", "expected"),
    [
        (spaces.Discrete(3, start=-1), [1, 0, 1], {(-1,), (1,)}),
        (spaces.MultiDiscrete([2, 3]), [0, 1, 1, 0, 1], {(1, 0), (1, 2)}),
        (spaces.MultiDiscrete([2, 3]), (np.int8([0, 1]), np.int8([1, 0, 1])), {(1, 0), (1, 2)}),
        (spaces.MultiBinary(2), [1, 1, 1, 0], {(0, 0), (1, 0)}),
        (spaces.Discrete(2), None, {(0,), (1,)}),
    ],
)
def test_sampling_takes_every_allowed_action_and_no_other(serial, space, mask, expected):
    envs = serial(fixed(space, mask), 16)
    envs.reset()
    actions = envs.sample_actions(masked=True)
    assert actions in envs.action_space
    assert set(map(tuple, actions.reshape(16, -1).tolist())) == expected


@pytest.mark.parametrize(
    ("envs", "words"),
    [
        ([fixed(spaces.Discrete(2), mask) for mask in ([1, 0], [0, 0])], "env 1 allows no action"),
        ([fixed(spaces.Discrete(2), mask) for mask in ([1, 0], None)], "env 1 gave no"),
        ([fixed(spaces.Discrete(2), [1, 0, 1])], "must have 2 values"),
        ([fixed(spaces.Box(0, 1), [1])], "needs a Discrete"),
    ],
)
def test_a_mask_that_cannot_be_followed_is_refused(serial, envs, words):
    envs = serial(envs)
    envs.reset()
    with pytest.raises(UsageError, match=words):
        envs.sample_actions(masked=True)


@pytest.mark.parametrize(
    ("member", "is_mask"),
    [
        (staticmethod(lambda: [0, 1]), True),
        (classmethod(lambda _: [0, 1]), True),
        (functools.partialmethod(lambda _, first: [first, 1], 0), True),
        (lambda _, player: [0, 1], False),
        (property(lambda _: 1 / 0), False),
        ([0, 1], False),
    ],
)
def test_any_method_that_needs_no_argument_gives_a_mask(serial, member, is_mask):
    mask = serial(type("Other", (Counter,), {"action_masks": member})).reset().action_mask
    equal(mask, [[False, True]] if is_mask else None)


def test_a_mask_method_may_be_assigned_to_an_env_that_has_a_kernel(serial):
    def factory():
        env = gym.make("Hopper-v5", max_episode_steps=3)
        env.action_masks = lambda: env.unwrapped.data.qvel > 0
        return env

    envs = serial(factory, 2)
    assert envs.describe()["kernel"]
    for step in [envs.reset(), *(envs.step(envs.sample_actions()) for _ in range(8))]:
        equal(step.action_mask, step.obs[:, -6:] > 0)


@pytest.mark.parametrize("source", ["obs", "info", "method"])
def test_maskable_ppo_trains_on_the_adapter(serial, source):
    from sb3_contrib import MaskablePPO
    from sb3_contrib.common.maskable.evaluation import evaluate_policy

    envs, fresh = (envloom.adapters.to_sb3(serial(lambda: picky(source), 4)) for _ in range(2))
    policy = "MultiInputPolicy" if source == "obs" else "MlpPolicy"
    model = MaskablePPO(policy, envs, n_steps=16, n_epochs=1, seed=0).learn(64)
    assert model.rollout_buffer.action_masks.mean() == 0.75
    assert evaluate_policy(model, fresh, 4) == (3, 0)


def test_gymnasiums_adapter_has_a_methods_mask_as_one_array(serial):
    _, info = envloom.adapters.to_gymnasium(serial(lambda: picky("method"), 2)).reset()
    equal(info["action_mask"], np.array([[False, True, True, True]] * 2), strict=True)


def test_the_adapter_says_when_there_is_no_mask(serial):
    envs = envloom.adapters.to_sb3(serial(Counter))
    envs.reset()
    assert not envs.has_attr("action_masks")
    with pytest.raises(AttributeError, match="no 'action_mask'"):
        envs.env_method("action_masks")


def test_a_client_gets_them_from_a_served_batch(server):
    factory = functools.partial(picky, "method")
    with server.make(factory, 2) as served, served.connect() as envs:
        envs.reset()
        data = envloom.rollout(envs, lambda step: envs.sample_actions(masked=True), 5)
        equal(data.action_mask, allowed(data))
        equal(data.info_array("action_mask"), allowed(data))
        adapter = envloom.adapters.to_sb3(envs)
        adapter.reset()
        equal(adapter.env_method("action_masks", indices=1), [[False, True, True, True]])


def test_a_row_that_a_fault_has_cut_needs_no_default(serial):
    class Breaking(Teller):
        def step(self, action):
            assert not action
            return super().step(action)

    envs = serial(functools.partial(Breaking, 9, cost=2.5), 2, on_fault="restart")
    envs.reset()
    equal(envs.step([0, 1]).info_array("cost", final=True), [2.5, 0])
    data = envloom.rollout(envs, lambda step: [1, 0], 1)
    equal(data.info_array("cost", final=True), [[0, 2.5]])
    with pytest.raises(UsageError, match="pass default="):  # no row shows the shape
        envs.step([1, 1]).info_array("cost", final=True)


def test_an_action_must_be_allowed_by_the_info_and_by_a_wrappers_method(serial):
    from sb3_contrib.common.wrappers import ActionMasker

    no_north = np.arange(6) != 1
    envs = serial("Taxi-v4", 8, seed=0, wrappers=[lambda x: ActionMasker(x, lambda _: no_north)])
    plain = serial("Taxi-v4", 8, seed=0)
    equal(envs.reset().action_mask, plain.reset().action_mask & no_north)
    equal(envs.step([0] * 8).action_mask, plain.step([0] * 8).action_mask & no_north)


def test_the_adapter_joins_a_methods_tuple_of_masks(serial):
    class Levers(Counter):
        action_space = spaces.MultiDiscrete([3, 2])

        def action_masks(self):
            return np.int8([1, 0, 1]), np.int8([0, 1])

    envs = envloom.adapters.to_sb3(serial(Levers, 2))
    envs.reset()
    equal(np.stack(envs.env_method("action_masks")), [[1, 0, 1, 0, 1]] * 2)
