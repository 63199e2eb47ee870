"""A wrong call raises and moves nothing; `call`, `get_attr` and `set_attr` reach into envs."""

import copy
import functools
import threading

import gymnasium as gym
import numpy as np
import pytest
from envs import Counter, Sampler
from gymnasium import spaces
from oracle import same

import envloom
from envloom import UsageError
from envloom._util.old_versions import GYMNASIUM_0, OneOf


def test_a_wrong_call_moves_nothing(batch):
    envs = batch(functools.partial(Counter, 1000), 3)
    for call in (lambda: envs.step([0, 0, 0]), envs.observe, envs.sample_actions, envs.render):
        with pytest.raises(UsageError, match="has not been reset"):
            call()
    envs.reset()
    wrong = {
        r"shape \(3,\).* got \(2,\)": lambda: envs.step([0, 0]),
        r"got \(3, 2\)": lambda: envs.step(np.zeros((3, 2), int)),
        r"got \(\)": lambda: envs.step(0),
        r"env 1: action must lie in Discrete\(2\), got 7": lambda: envs.step(np.array([0, 7, 0])),
        "env 2: .* got -1": lambda: envs.step(np.array([0, 0, -1])),
        "env 0: .* whole numbers, got 0.9": lambda: envs.step([0.9, 0, 0]),
        "env 2: .* got nan": lambda: envs.step([np.nan], [2]),
        "real numbers": lambda: envs.step(["0", "1", "0"]),
        "env 1 appears more than once": lambda: envs.step([0, 0], [1, 1]),
        "there is no env 3": lambda: envs.send([0], [3]),
        "there is no env -1": lambda: envs.reset(env_ids=[-1]),
        "for a mask": lambda: envs.reset(env_ids=np.array([True, False, True])),
        "nothing to step": lambda: envs.step([], []),
        "no env is in flight": envs.recv,
        "list of 3, got 2": lambda: envs.reset(seed=[1, 2]),
        "int of 0 or more": lambda: envs.reset(seed=-1),
        "options must be a dict, or a list of 3": lambda: envs.reset(options=[{}]),
        "cannot be pickled": lambda: envs.reset(options={"lock": threading.Lock()}),
        "behind the batch's back": lambda: envs.call("reset"),
    }
    for count, (message, call) in enumerate(wrong.items(), 1):
        with pytest.raises(UsageError, match=message):
            call()
        assert envs.step([0, 1, 0]).obs[:, 0].tolist() == [count] * 3


def test_any_use_of_an_env_in_flight_is_refused(batch):
    envs = batch(Counter, 3)
    envs.reset()
    actions = np.array([1])
    envs.send(actions, [1])
    actions[0] = 0
    for call in (
        lambda: envs.step([0], [1]),
        lambda: envs.send([0, 0, 0]),
        lambda: envs.set_options({}),
        lambda: envs.get_attr("count"),
        lambda: envs.set_attr("count", 5),
        lambda: envs.recv(2),
        envs.reset,
        envs.observe,
    ):
        with pytest.raises(UsageError, match="in flight"):
            call()
    assert envs.step([0, 0]).env_id.tolist() == [0, 2]
    step = envs.recv()
    assert (step.env_id.tolist(), step.action.tolist(), step.obs.tolist()) == ([1], [1], [[1]])


def test_nothing_works_after_close(batch, tmp_path):
    envs = batch(functools.partial(Counter, closed=tmp_path / "closed"), 3)
    envs.reset()
    envs.close()
    envs.close()
    assert (tmp_path / "closed").read_text() == "xxx"
    calls = (envs.reset, envs.observe, envs.recv, envs.sample_actions, lambda: envs.call("add", 1))
    for call in (*calls, lambda: envs.step(np.zeros(3, np.int64))):
        with pytest.raises(UsageError, match="closed"):
            call()


def echo(build, action_space, num_envs=2):
    """A function that steps a batch, and returns the actions as its envs received them."""
    envs = build(lambda: Sampler(spaces.Discrete(2), action_space), num_envs, backend="serial")
    envs.reset()
    return lambda actions: [info["action"] for info in envs.step(actions).final_info]


def test_ordinary_forms_of_actions_are_converted(build):
    discrete = echo(build, spaces.Discrete(2))
    for form in ([[1], [0]], [1.0, 0.0], (True, False), np.array([[1], [0]], np.uint8)):
        same(discrete(form), [np.int64(1), np.int64(0)])
    box = echo(build, spaces.Box(-1, 1, (1,)))
    same(box(np.array([[0.1], [5.0]])), [np.float32([0.1]), np.float32([5])])
    pair = echo(build, spaces.Tuple([spaces.Discrete(9), spaces.Discrete(9)]))
    assert pair(([1, 2], [3, 4])) == pair([(1, 3), (2, 4)]) == [(1, 3), (2, 4)]
    with pytest.raises(UsageError, match="ambiguous"):
        pair([[1, 2], [3, 4]])


@pytest.mark.parametrize(
    ("space", "actions", "message"),
    [
        (spaces.Box(-1, 1, (1,)), np.float32([[0], [np.nan]]), "env 1: .* NaN"),
        (spaces.Box(-1, 1, (1,)), [[1e300], [0]], "env 0: .* overflows float32"),
        (spaces.Box(-1, 1, (2,)), [0, 0], "shape"),
        (spaces.Box(0, 5, (1,), np.uint8), [[0], [6]], "env 1: .* must lie in"),
        (spaces.Discrete(3, start=1), [1, 0], "env 1: .* got 0"),
        (spaces.MultiDiscrete([2, 5]), [[1, 4], [2, 4]], "env 1: .* got 2"),
        (spaces.MultiBinary(2), [[0, 257], [0, 1]], "env 0: .* got 257"),
        (spaces.Dict(a=spaces.Discrete(2)), {"b": [0, 0]}, "keys"),
        (spaces.Dict(a=spaces.Discrete(2)), [{"a": 0}], "2 actions"),
        (spaces.Text(3), "ab", "list of 2"),
        (spaces.Text(3), ["ab", "abcd"], "env 1: .* must lie in"),
        *(
            []
            if GYMNASIUM_0
            else [(OneOf([spaces.Discrete(2)]), [(0, 1), (0, 2)], "env 1: .* got 2")]
        ),
    ],
)
def test_wrong_actions_of_each_space_are_refused(build, space, actions, message):
    with pytest.raises(UsageError, match=message):
        echo(build, space)(actions)


def test_an_env_that_writes_to_its_action_changes_only_its_own_copy(batch):
    class Vandal(Counter):
        action_space = spaces.Box(-1, 1, (2,))

        def step(self, action):
            action[:] = 9
            return super().step(action)

    envs = batch(Vandal, 2)
    envs.reset()
    actions = np.ones((2, 2), np.float32)
    assert envs.step(actions).action.tolist() == actions.tolist() == [[1, 1], [1, 1]]


def test_attributes_reach_the_layer_that_owns_them(batch):
    envs = batch("CartPole-v1", 3, seed=[0, 0, 0], wrappers=[gym.wrappers.FlattenObservation])
    envs.set_attr("force_mag", 0.0, env_ids=[1])
    envs.set_attr("_max_episode_steps", 1, env_ids=[2])
    assert envs.get_attr("force_mag", env_ids=[1, 0]) == [0.0, 10.0]
    envs.reset()
    step = envs.step([1, 1, 1])
    assert step.final_obs[0, 1] > 0.1 > abs(step.final_obs[1, 1])
    assert step.truncated.tolist() == [False, False, True]


def test_an_error_in_a_call_is_no_fault(batch):
    class Richer(Counter):
        extra = 1

    envs = batch([Richer, Counter, Counter])
    envs.reset()
    assert envs.call("add", 1, b=2, env_ids=[2, 0]) == [3, 3]
    for call in (envs.get_attr, envs.call, lambda name: envs.set_attr(name, 5)):
        with pytest.raises(AttributeError, match="nothing"):
            call("nothing")
    with pytest.raises(AttributeError, match="in env 1"):
        envs.set_attr("extra", 2)
    assert envs.get_attr("extra", env_ids=[0]) == [1]
    with pytest.raises(TypeError, match="unsupported operand"):
        envs.call("add", "text")
    assert envs.step([0, 0, 0]).obs.tolist() == [[1]] * 3


def test_values_larger_than_a_pipe_cross_both_ways_at_once(build):
    text = spaces.Text(500_000)
    envs = build(lambda: Sampler(spaces.Discrete(2), text), 4, workers=1)
    envs.reset()
    for i in range(4):
        envs.send([str(i) * 400_000], [i])
    assert [info["action"] for info in envs.recv().final_info] == [c * 400_000 for c in "0123"]


def test_render_needs_nothing_asked_for_beforehand(batch):
    envs = batch("CartPole-v1", 3, seed=[0, 1, 2])
    envs.reset()
    bare = gym.make("CartPole-v1", render_mode="rgb_array")
    bare.reset(seed=2)
    same(envs.render([2]), bare.render()[None])
    assert envs.render().shape == (3, 400, 600, 3)


def test_rendering_an_env_with_no_picture_raises_and_the_batch_goes_on(build):
    envs = build(Counter)
    envs.reset()
    with pytest.raises(UsageError, match="no picture"):
        envs.render()
    assert envs.step([0]).obs.tolist() == [[1]]


def test_a_batch_cannot_be_copied(build):
    with pytest.raises(TypeError, match="cannot be pickled or copied"):
        copy.deepcopy(build(Counter))


def test_usage_error_is_a_value_error():
    assert issubclass(envloom.UsageError, ValueError)


def test_a_time_limit_stays_true_while_the_loop_counts_for_it(batch):
    envs = batch("Pendulum-v1", 2, env_kwargs={"max_episode_steps": 20})
    envs.reset()

    def lengths(steps):
        rows = envloom.Step.concat(envs.step(np.zeros((2, 1))) for _ in range(steps))
        return rows[rows.truncated].episode_length.tolist()

    assert lengths(30) == [20, 20]
    assert envs.get_attr("_elapsed_steps") == [10, 10]
    envs.set_attr("_max_episode_steps", 15, env_ids=[0])
    envs.set_attr("_elapsed_steps", 0, env_ids=[1])
    assert lengths(40) == [15, 15, 30, 15, 20]
