"""`rollout` is compared with a loop over `step`, and with episodes whose values are all known."""

import copy
import functools
import gc
import itertools
import os
import pickle
import signal
import time
import tracemalloc

import numpy as np
import pytest
from envs import Counter, Faulty, GlobalNoise, Returns, Sampler
from gymnasium import spaces

import envloom
from envloom import Decision, UsageError, rollout
from envloom._data.trees import map_leaves

BEFORE_ACTION = ("obs", "info", "first")
AFTER_ACTION = (
    *("action", "reward", "terminated", "truncated", "done", "final_obs", "final_info"),
    *("episode_return", "episode_length", "episode_over", "level", "fault"),
)
IMAGE = spaces.Box(0, 255, (32, 32, 3), np.uint8)
VECTOR = spaces.Box(-1, 1, (3,))
SPACES = {
    "vector": (VECTOR, spaces.Discrete(3)),
    "image": (IMAGE, VECTOR),
    "nested": (
        spaces.Dict(image=IMAGE, parts=spaces.Tuple([spaces.Discrete(5), spaces.Text(6)])),
        spaces.Dict(move=VECTOR, say=spaces.Text(4)),
    ),
    "shapeless": (spaces.Sequence(spaces.Discrete(4)), spaces.Tuple([VECTOR, spaces.Text(3)])),
}


@pytest.fixture
def started(build):
    """Makes a batch and resets it. The batch is serial unless told otherwise."""

    def started(*args, **kwargs):
        envs = build(*args, **{"backend": "serial", "seed": 0, **kwargs})
        envs.reset()
        return envs

    return started


def counters(*lengths):
    return [functools.partial(Counter, length) for length in lengths]


def zeros(step):
    return np.zeros(len(step), np.int64)


def at_random(envs):
    return lambda step: envs.sample_actions()


def assert_cells(field, at, ids, expected):
    """At this time, these envs' cells hold the expected rows, and the others are padding."""

    def check(leaf, rows):
        if isinstance(rows, tuple):
            cells = leaf[at].tolist()
            np.testing.assert_equal([cells[i] for i in ids], list(rows))
            assert all(cell is None for i, cell in enumerate(cells) if i not in ids)
            return
        assert (type(leaf), leaf.dtype) == (type(rows), rows.dtype)
        cells = np.asarray(leaf)[at]
        np.testing.assert_array_equal(cells[ids], np.asarray(rows), strict=True)
        assert not np.delete(cells, ids, 0).any()

    map_leaves(check, field, expected)


def assert_equals_step_loop(data, twin):
    """`twin` is a batch in the state that the rollout began in, which draws the same actions."""
    step = twin.observe()
    for at in range(len(data)):
        seen = step.running
        ids = np.asarray(seen.env_id).tolist()
        step = twin.step(twin.sample_actions())
        for name in (*BEFORE_ACTION, *AFTER_ACTION):
            expected = getattr(seen if name in BEFORE_ACTION else step, name)
            assert_cells(getattr(data, name), at, ids, expected)
        assert_cells(data.mask, at, ids, ~step.fault)


def assert_same(a, b):
    def check(x, y):
        assert (type(x), x.dtype, x.shape) == (type(y), y.dtype, y.shape)
        if x.dtype == object:
            np.testing.assert_equal(x.tolist(), y.tolist())
        else:
            np.testing.assert_array_equal(x, y)

    map_leaves(check, a, b)


@pytest.mark.parametrize("autoreset", [True, False])
@pytest.mark.parametrize("kind", SPACES)
def test_every_field_is_that_of_a_loop_over_step(started, kind, autoreset):
    env = functools.partial(Sampler, *SPACES[kind])
    envs, twin = (started(env, 6, autoreset=autoreset, levels=range(1, 50)) for _ in range(2))
    for steps in (2, 15 if autoreset else None):  # the second goes on from the first
        data = rollout(envs, at_random(envs), steps)
        assert_equals_step_loop(data, twin)
        np.testing.assert_equal(data.last.as_dict(), twin.observe().as_dict())
    assert data.done.any()


@pytest.mark.parametrize("autoreset", [True, False])
def test_large_frames_from_workers(started, autoreset):
    env = functools.partial(Sampler, *SPACES["image"])
    envs = started(env, 25, autoreset=autoreset, backend="process")
    assert_equals_step_loop(
        rollout(envs, at_random(envs), 6), started(env, 25, autoreset=autoreset)
    )


@pytest.mark.parametrize("autoreset", [True, False])
def test_the_default_back_end(started, autoreset):
    envs = started("CartPole-v1", 8, autoreset=autoreset, backend="auto")
    data = rollout(envs, at_random(envs), 40 if autoreset else None)
    assert_equals_step_loop(data, started("CartPole-v1", 8, autoreset=autoreset))


@pytest.mark.parametrize("autoreset", [True, False])
@pytest.mark.parametrize("array", ["numpy", "torch", "jax"])
@pytest.mark.parametrize("shaped", [False, True], ids=["plain", "transformed"])
def test_arrays_are_of_the_batchs_kind_and_padding_is_not_transformed(
    started, array, autoreset, shaped
):
    options = {"obs_dtype": "float32", "transform": lambda x: {"x": x[:, 0] + 1}} if shaped else {}
    env = functools.partial(Sampler, IMAGE, spaces.Discrete(2))
    envs, twin = (started(env, 2, array=array, autoreset=autoreset, **options) for _ in range(2))

    def policy(step):
        return Decision(envs.sample_actions(), own=step.env_id + 1, host=np.ones(len(step)))

    data = rollout(envs, policy, 8 if autoreset else None)
    some = data.obs_at(data.done), data.final_obs_at(data.done)
    assert_equals_step_loop(data, twin)
    whole = data.obs, data.final_obs
    assert_same(some, map_leaves(lambda leaf: leaf[data.done], whole))
    assert {type(extra) for extra in data.extras.values()} == {type(data.reward)}
    np.testing.assert_array_equal(data.extras["own"], np.asarray(data.mask) * [1, 2])
    np.testing.assert_array_equal(data.extras["host"], data.mask)


@pytest.mark.parametrize("dtype", [np.uint16, np.uint32, np.uint64])
def test_a_padded_rollout_of_unsigned_tensors(started, dtype):
    top = np.iinfo(dtype).max
    space, obs = spaces.Box(0, top, (2,), dtype), np.array([1, top], dtype)
    factories = [functools.partial(Returns, space, 0, length, obs=obs) for length in (1, 2)]
    envs = started(factories, autoreset=False, array="torch")
    data = rollout(envs, lambda step: Decision([0] * len(step), seen=step[:].obs))
    expected = np.array([[obs, obs], [0 * obs, obs]])
    early = data.obs_at(slice(None))
    for got in (early, data.obs, data.obs_at(slice(None)), data.final_obs, data.extras["seen"]):
        np.testing.assert_array_equal(got.numpy(), expected, strict=True)


def test_two_rollouts_lose_no_step(started):
    envs = started(Counter, 1)
    parts = [rollout(envs, zeros, steps) for steps in (3, 4)]

    def joined(name):
        return np.concatenate([getattr(part, name) for part in parts]).ravel().tolist()

    assert joined("obs") == [0, 1, 2, 0, 1, 2, 0]
    assert joined("final_obs") == [1, 2, 3, 1, 2, 3, 1]
    assert joined("first") == [1, 0, 0, 1, 0, 0, 1]
    assert parts[1].last.obs.tolist() == [[1]]


def test_padding_adds_nothing_to_a_return(started):
    envs = started(counters(238, 500, 1), autoreset=False)
    data = rollout(envs, zeros)
    assert data.shape == (500, 3)
    assert data.reward.sum(0).tolist() == data.mask.sum(0).tolist() == [238, 500, 1]
    assert data.done.sum(0).tolist() == [1, 1, 1]
    assert data.last.episode_return.tolist() == envs.get_attr("steps") == [238, 500, 1]


def test_steps_fixes_the_shape_when_the_episodes_end_sooner(started):
    data = rollout(started(counters(2, 2), autoreset=False), zeros, 5)
    assert len(data) == 5
    assert data.final_obs[..., 0].T.tolist() == [[1, 2, 0, 0, 0]] * 2
    assert not len(data.last.running)


def test_the_policy_sees_nothing_of_the_episode_before(started):
    def policy(step):
        return Decision(zeros(step) + 1, reward=step.reward, action=step.action)

    data = rollout(started(Counter, 1), policy, 5)
    for name in ("reward", "action"):
        assert data.extras[name].ravel().tolist() == [0, 1, 1, 0, 1]


@pytest.mark.parametrize("autoreset", [True, False])
@pytest.mark.parametrize("kind", SPACES)
def test_obs_at_equals_indexing_the_whole_field(started, kind, autoreset):
    envs = started(functools.partial(Sampler, *SPACES[kind]), 5, autoreset=autoreset)
    data = rollout(envs, at_random(envs), 9)
    indices = [data.done, data.fault, ~data.mask, 3, ([8, 0, 0], [1, 4, 4]), np.s_[::-2, 1:], ...]
    before = [(data.obs_at(index), data.final_obs_at(index)) for index in indices]
    whole = data.obs, data.final_obs
    for index, early in zip(indices, before, strict=True):
        expected = map_leaves(lambda leaf, index=index: leaf[index], whole)
        assert_same(early, expected)
        assert_same((data.obs_at(index), data.final_obs_at(index)), expected)
    with pytest.raises(IndexError):
        data.obs_at(9)


def test_what_the_policy_and_the_learner_edit_changes_nothing_else(started):
    action, state = np.zeros(1, np.int64), np.zeros((1, 2))

    def policy(step):
        step.obs[:] = -1
        action[:] = 1 - action
        state[:] += 1
        return Decision(action, state=state)

    envs = started(Counter, 1)
    data = rollout(envs, policy, 4)
    assert data.obs.ravel().tolist() == [0, 1, 2, 0]
    data.obs[:] = data.terminated[:] = data.final_obs_at(0)[:] = 0
    data.last.obs[:] = 7
    assert rollout(envs, zeros, 1).obs.item() == 1
    assert data.final_obs.ravel().tolist() == [1, 2, 3, 1]
    assert data.done.ravel().tolist() == [0, 0, 1, 0]
    assert data.action.ravel().tolist() == [1, 0, 1, 0]
    assert data.extras["state"][:, 0, 0].tolist() == [1, 2, 3, 4]
    with pytest.raises(AttributeError, match="immutable"):
        data.reward = 0


@pytest.mark.parametrize("array", ["numpy", "torch"])
def test_nested_extras_are_copied_and_keep_no_graph(started, array):
    import torch

    weight, cell = torch.ones(2, requires_grad=True), torch.zeros(2, 3)

    def policy(step):
        cell.add_(1)
        value = weight * 2
        return Decision(value * 0, value=value, lstm=(cell, {"h": cell.bfloat16()}), n=[5, 6])

    data = rollout(started(Counter, 2, array=array), policy, 3)
    assert not getattr(data.extras["value"], "requires_grad", False)
    assert data.extras["value"].tolist() == [[2, 2]] * 3
    assert data.extras["n"].tolist() == [[5, 6]] * 3
    cells, rest = data.extras["lstm"]
    assert cells[:, 0, 0].tolist() == rest["h"][:, 0, 0].tolist() == [1, 2, 3]


def test_jax_may_donate_a_state_that_was_an_extra(started):
    import jax

    advance, state = jax.jit(lambda x: x + 1, donate_argnums=0), jax.numpy.zeros(2, "bfloat16")

    def policy(step):
        nonlocal state
        state = advance(state)
        return Decision(zeros(step), state=state)

    kept = rollout(started(Counter, 2, array="jax"), policy, 3).extras["state"]
    assert (kept[:, 0].tolist(), kept.dtype) == ([1, 2, 3], state.dtype)


@pytest.mark.parametrize("autoreset", [True, False])
def test_frames_take_one_copy_until_read_and_two_after(started, autoreset):
    class Pictures(Counter):
        observation_space = spaces.Box(0, 255, (128, 128), np.uint8)

        def observe(self):
            return np.full((128, 128), self.count, np.uint8)

    envs = started([functools.partial(Pictures, n) for n in (60, 59, 58, 57)], autoreset=autoreset)
    frames = 60 * 4 * 128 * 128

    def held():
        gc.collect()
        return tracemalloc.get_traced_memory()[0] / frames

    tracemalloc.start()
    try:
        data = rollout(envs, zeros, 60)
        assert data.final_obs_at(data.done)[:, 0, 0].tolist() == [57, 58, 59, 60]
        assert held() < 1.2
        assert data.obs.nbytes == data.final_obs.nbytes == frames
        assert held() < 2.2
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kind", ["vector", "nested"])
def test_a_rollout_can_be_pickled_whatever_has_been_read(started, kind):
    envs = started(functools.partial(Sampler, *SPACES[kind]), 3, transform=lambda obs: obs)
    data = rollout(envs, lambda step: Decision(envs.sample_actions(), x=step.reward), 6)
    copies = [pickle.loads(pickle.dumps(data))]
    assert data.reward.any()
    copies.append(pickle.loads(pickle.dumps(data)))
    fields = data.as_dict()
    assert fields.keys() == {*BEFORE_ACTION, *AFTER_ACTION, "mask", "extras"}
    for loaded in [*copies, pickle.loads(pickle.dumps(data))]:
        assert_same(loaded.as_dict(), fields)
        np.testing.assert_equal(loaded.last.obs, data.last.obs)


def test_a_lost_life_ends_an_episode_and_not_the_game(started):
    data = rollout(started("atari/Breakout", 1), zeros, 60)
    lost = data.terminated[:-1]
    assert [info["lives"] for info in data.final_info[:-1][lost]] == [4, 3]
    assert (data.first[1:] == lost).all()
    assert not data.episode_over.any()
    assert data.episode_length.ravel().tolist() == list(range(1, 61))


def raises_key_error(step):
    raise KeyError("the policy broke")


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (raises_key_error, "the policy broke"),
        (lambda step: Decision([0], v=[0, 0]), r"must have shape \(2,\)"),
        (lambda step: Decision([0, 7], v=[0, 0]), "env 1: action must lie in"),
        (lambda step: Decision(None, v=[0, 0]), "real numbers"),
        (lambda step: Decision([0, 0], v=[0, 0, 0]), r"extras\['v'\] must have a row for each"),
        (lambda step: Decision([0, 0], v=0.5), r"got shape \(\)"),
        (lambda step: Decision([0, 0], v=["a", "b"]), r"extras\['v'\] must hold real numbers"),
        (lambda step: Decision([0, 0], v=[[0], [0]]), r"rows of \(\)\), and now .* rows of \(1,\)"),
        (lambda step: Decision([0, 0], w=[0, 0]), r"and now extras\['w'\]"),
        (lambda step: [0, 0], "and now none"),
    ],
)
def test_a_policy_that_fails_loses_no_step(started, bad, message):
    def policy(step):
        return Decision([0, 0], v=step.episode_length) if step.obs[0] < 2 else bad(step)

    envs = started(counters(9, 9))
    with pytest.raises((KeyError, UsageError), match=message) as caught:
        rollout(envs, policy, 5)
    assert "at step 2 of a rollout" in caught.value.__notes__
    so_far = caught.value.rollout
    assert so_far.obs[:, 0, 0].tolist() == so_far.extras["v"][:, 0].tolist() == [0, 1]
    assert rollout(envs, zeros, 2).obs[:, 0, 0].tolist() == [2, 3]


def test_a_fault_that_is_raised_names_its_env(started):
    envs = started([Faulty, functools.partial(Faulty, "raise", "step")])
    with pytest.raises(envloom.EnvError, match=r"env 1 .*the env broke"):
        rollout(envs, zeros, 3)


class BreaksAtThree(Counter):
    def step(self, action):
        if self.count == 2:
            raise ZeroDivisionError
        return super().step(action)


@pytest.mark.parametrize("autoreset", [True, False])
def test_a_fault_row_is_masked_and_keeps_its_flags(started, autoreset):
    envs = [functools.partial(kind, 5) for kind in (BreaksAtThree, Counter)]
    envs = started(envs, on_fault="restart", autoreset=autoreset)
    data = rollout(envs, lambda step: Decision(zeros(step), v=zeros(step) + 1), 5)
    after = [1, 1] if autoreset else [0, 0]
    assert data.mask[:, 0].tolist() == data.reward[:, 0].tolist() == [1, 1, 0, *after]
    for flag in (data.fault, data.truncated, data.done):
        assert flag[:, 0].tolist() == [0, 0, 1, 0, 0]
    assert not (data.terminated | data.episode_over)[:, 0].any()
    assert data.obs[2, 0] == data.final_obs[2, 0] == 2
    assert data.first[3, 0] == autoreset
    assert data.extras["v"][:, 0].tolist() == [1, 1, 1, *after]
    assert data.mask[:, 1].all()


@pytest.mark.needs_linux("workers")
def test_a_killed_worker_and_a_checkpoint_change_nothing(started, build):
    env = functools.partial(Sampler, *SPACES["image"])
    envs, twin = started(env, 4, backend="process", on_fault="restart"), started(env, 4)
    calls = itertools.count()

    def policy(step):
        if next(calls) == 4:
            os.kill(envs.worker_pids[0], signal.SIGKILL)
        return envs.sample_actions()

    assert_equals_step_loop(rollout(envs, policy, 8), twin)
    resumed = build(env, 4, backend="serial")
    resumed.load_state_dict(envs.state_dict())
    assert_equals_step_loop(rollout(resumed, at_random(resumed), 5), twin)


def row_wise_policy(envs):
    """Each env's action follows from its id and its age, and is kept as an extra too."""
    space = copy.deepcopy(envs.single_action_space)

    def policy(step):
        keys = np.asarray(step.env_id * 100 + step.episode_length).tolist()
        actions = [(space.seed(key), space.sample())[1] for key in keys]
        return Decision(actions, own={"age": step.episode_length, "id": np.asarray(step.env_id)})

    return policy


@pytest.mark.parametrize("autoreset", [True, False])
@pytest.mark.parametrize(
    ("kind", "count", "workers", "array"),
    [
        ("vector", 7, 2, "torch"),
        ("vector", 2, 2, "numpy"),
        ("vector", 3, 1, "numpy"),
        ("image", 49, 2, "numpy"),
        ("nested", 5, 3, "numpy"),
    ],
)
def test_overlap_gives_the_same_rollout(started, kind, count, workers, array, autoreset):
    env = functools.partial(Sampler, *SPACES[kind])
    options = {"autoreset": autoreset, "array": array, "levels": range(1, 50)}
    envs = started(env, count, backend="process", workers=workers, **options)
    twin = started(env, count, **options)
    for steps in (1, 12 if autoreset else None):
        data = rollout(envs, row_wise_policy(envs), steps, overlap=True)
        expected = rollout(twin, row_wise_policy(twin), steps)
        assert_same(data.as_dict(), expected.as_dict())
        assert_same(data.last.episode_length, expected.last.episode_length)
    assert data.done.any()


def test_with_overlap_each_worker_steps_while_the_policy_decides(started, tmp_path):
    class LeavesFiles(Counter):
        def __init__(self, name):
            super().__init__(9)
            self.name = name

        def step(self, action):
            (tmp_path / f"{self.name}-{self.count}").touch()
            return super().step(action)

    seen = []

    def policy(step):
        seen.append(step.env_id.tolist())
        age = step.episode_length[0]
        others = {(0, 2): [f"1-{age - 1}", f"3-{age - 1}"], (1, 3): [f"0-{age}", f"2-{age}"]}
        deadline = time.monotonic() + 30
        while not all((tmp_path / name).exists() for name in others.get(tuple(seen[-1]), ())):
            assert time.monotonic() < deadline
        return zeros(step)

    envs = started([functools.partial(LeavesFiles, i) for i in range(4)], backend="process")
    rollout(envs, policy, 3, overlap=True)
    assert seen == [[0, 1, 2, 3], [0, 2], [1, 3], [0, 2], [1, 3]]


def test_overlap_keeps_the_order_of_draws_from_a_global_generator(started):
    envs, twin = (started(GlobalNoise, 6, backend="process") for _ in range(2))
    assert_same(rollout(envs, zeros, 9, overlap=True).obs, rollout(twin, zeros, 9).obs)


@pytest.mark.parametrize(("failing", "ages"), [(0, [2, 2, 2, 2]), (1, [3, 2, 3, 2])])
def test_with_overlap_a_policy_that_fails_loses_no_step(started, failing, ages):
    def policy(step):
        if step.env_id[0] == failing and step.obs[0] == 2:
            raises_key_error(step)
        return Decision(zeros(step), v=step.episode_length + 1)

    envs = started(counters(9, 9, 9, 9), backend="process")
    with pytest.raises(KeyError) as caught:
        rollout(envs, policy, 5, overlap=True)
    so_far = caught.value.rollout
    assert so_far.mask.sum(0).tolist() == envs.observe().episode_length.tolist() == ages
    expected = np.arange(1, len(so_far) + 1)[:, None] * so_far.mask
    for field in (so_far.final_obs[..., 0], so_far.extras["v"], so_far.obs[..., 0] + so_far.mask):
        np.testing.assert_array_equal(field, expected)
    assert rollout(envs, zeros, 1, overlap=True).obs[0, :, 0].tolist() == ages


def test_with_overlap_a_killed_worker_and_a_checkpoint_change_nothing(started, build):
    env = functools.partial(Sampler, *SPACES["image"])
    envs, twin = started(env, 4, backend="process", on_fault="restart"), started(env, 4)
    calls, policy = itertools.count(), row_wise_policy(envs)

    def killing(step):
        if next(calls) in (4, 9):
            os.kill(envs.worker_pids[0], signal.SIGKILL)
        return policy(step)

    data = rollout(envs, killing, 8, overlap=True)
    assert_same(data.as_dict(), rollout(twin, policy, 8).as_dict())
    resumed = build(env, 4, backend="serial")
    resumed.load_state_dict(envs.state_dict())
    data = rollout(resumed, policy, 5, overlap=True)
    assert_same(data.as_dict(), rollout(twin, policy, 5).as_dict())


def test_wrong_calls_are_refused(build, started):
    envs = started(Counter, 2)
    for steps, message in [(None, "pass steps="), (0, "1 or more"), (2.0, "an int")]:
        with pytest.raises(UsageError, match=message):
            rollout(envs, zeros, steps)
    with pytest.raises(UsageError, match="policy must be a function"):
        rollout(envs, [0, 0], 1)
    with envloom.make(Counter) as env, pytest.raises(UsageError, match="a batch from make_vec"):
        rollout(env, zeros, 1)
    with pytest.raises(UsageError, match="stepped or reset the batch"):
        rollout(envs, lambda step: envs.step([0, 0]).action, 2)
    envs.send([0], env_ids=[1])
    with pytest.raises(UsageError, match="env 1 is in flight"):
        rollout(envs, zeros, 1)
    envs.close()
    with pytest.raises(UsageError, match="closed"):
        rollout(envs, zeros, 1)

    envs = build(Counter, 2, backend="serial", autoreset=False)
    with pytest.raises(UsageError, match="has not been reset"):
        rollout(envs, zeros)
    envs.reset()
    rollout(envs, zeros)
    with pytest.raises(UsageError, match=r"has finished its episode: call reset\(\)"):
        rollout(envs, zeros)


def test_a_rollout_that_cannot_fit_is_refused_at_once(build):
    envs = build("atari/Pong", 8, backend="serial")
    envs.reset()
    with pytest.raises(
        envloom.UsageError, match=r"10,000,000 steps needs at least 2\.1 TiB .*221\.\d KiB a step"
    ):
        envloom.rollout(envs, lambda step: pytest.fail("the policy was asked"), 10**7)
    assert envloom.rollout(envs, lambda step: [0] * 8, 2).episode_length[:, 0].tolist() == [1, 2]


def test_steps_may_be_a_generous_cap_on_episodes_that_end(build):
    envs = build("CartPole-v1", 2, backend="serial", autoreset=False)
    envs.reset()
    assert envloom.rollout(envs, lambda step: [0] * len(step), 10**12).last.done.all()
