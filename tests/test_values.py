"""What envs return: exact, or a fault that names the env and the field."""

import collections
import functools
import threading

import numpy as np
import pytest
from envs import Counter, Returns
from gymnasium import spaces
from oracle import same

import envloom

FOUR = spaces.Box(-np.inf, np.inf, (4,), np.float32)
BYTES = spaces.Box(0, 255, (2,), np.uint8)
IMAGE = spaces.Box(0, 1, (20, 20), np.float32)
NESTED = spaces.Dict(a=FOUR, b=spaces.Tuple([spaces.Discrete(3), spaces.Text(3)]))
OK = np.zeros(4, np.float32)

BAD = {
    "broadcast": (FOUR, {"obs": np.ones(1, np.float32)}, r"obs must have shape \(4,\), got \(1,\)"),
    "extra axis": (FOUR, {"obs": np.ones((1, 4), np.float32)}, "obs must have shape"),
    "fraction": (BYTES, {"obs": np.array([300.7, 1])}, "obs must hold whole numbers, got 300.7"),
    "too large": (BYTES, {"obs": np.array([1, 300])}, "obs must fit uint8, got 300"),
    "negative": (BYTES, {"obs": np.array([1, -1], np.int8)}, "obs must fit uint8, got -1"),
    "overflow": (FOUR, {"obs": np.full(4, 1e300)}, "obs overflows float32"),
    "complex": (FOUR, {"obs": np.full(4, 1j)}, "obs must hold real numbers"),
    "text": (FOUR, {"obs": ["1", "2", "3", "4"]}, "obs must hold real numbers"),
    "None": (FOUR, {"obs": None}, "obs must hold real numbers"),
    "ragged": (FOUR, {"obs": [1, 2, [3], 4]}, "obs is not an array"),
    "half a state": (spaces.Discrete(3), {"obs": 1.5}, "obs must hold whole numbers"),
    "huge state": (spaces.Discrete(3, dtype=np.int8), {"obs": 300}, "obs must fit int8"),
    "NaN": (FOUR, {"obs": OK + np.nan}, "obs must not hold NaN"),
    "NaN in an image": (IMAGE, {"obs": np.full((20, 20), np.nan)}, "obs must not hold NaN"),
    "NaN at the end": (FOUR, {"obs": OK + np.nan, "terminated": True}, "obs must not hold NaN"),
    "NaN in a sequence": (spaces.Sequence(FOUR), {"obs": (OK + np.nan,)}, r"obs\[0\] must not"),
    "missing key": (NESTED, {"obs": {"a": OK}}, "obs must have the keys"),
    "extra key": (NESTED, {"obs": {"a": OK, "b": (0, "x"), "c": 1}}, "obs must have the keys"),
    "short tuple": (NESTED, {"obs": {"a": OK, "b": (0,)}}, r"obs\['b'\] must have 2 parts"),
    "not text": (NESTED, {"obs": {"a": OK, "b": (0, 5)}}, r"obs\['b'\]\[1\] must be a str"),
    "NaN reward": (FOUR, {"reward": np.float32("nan")}, "reward must not be NaN"),
    "huge reward": (FOUR, {"reward": 1e300}, "reward overflows float32"),
    "two rewards": (FOUR, {"reward": np.ones(2)}, "reward must be one number"),
    "text reward": (FOUR, {"reward": "1"}, "reward must hold real numbers"),
    "no flag": (FOUR, {"terminated": None}, "terminated must hold real numbers"),
    "half a flag": (FOUR, {"truncated": 0.5}, "truncated must be a bool"),
    "no info": (FOUR, {"info": None}, "info must be a dict"),
}
ON_EVERY_BACKEND = {"broadcast", "fraction", "NaN", "NaN at the end", "NaN reward"}


@pytest.mark.parametrize(
    ("case", "backend"),
    [(case, "serial") for case in BAD] + [(case, "process") for case in sorted(ON_EVERY_BACKEND)],
)
def test_a_bad_value_is_a_fault(batch, case):
    space, fields, message = BAD[case]
    good = functools.partial(Returns, space)
    envs = batch([good, good, functools.partial(Returns, space, at=2, **fields)])
    for _ in range(2):
        envs.reset()
        assert envs.step([0, 0, 0]).reward.tolist() == [1, 1, 1]
        with pytest.raises(envloom.EnvError, match=rf"env 2 .* in step\(\): {message}") as caught:
            envs.step([0, 0, 0])
        assert caught.value.env_id == 2


def test_a_bad_value_from_reset(batch):
    envs = batch([Counter, functools.partial(Returns, at=0, obs=[np.nan])])
    with pytest.raises(envloom.EnvError, match=r"env 1 .* in reset\(\): obs must not hold NaN"):
        envs.reset()
    assert envs.reset(env_ids=[0]).obs.tolist() == [[0]]


def test_nan_passes_when_it_is_not_checked(batch):
    envs = batch(functools.partial(Returns, obs=[np.nan], reward=np.nan), 2, check_nan=False)
    envs.reset()
    step = envs.step([0, 0])
    assert np.isnan(step.obs).all()
    assert np.isnan(step.reward).all()


def test_other_forms_give_the_same_values(batch):
    values = np.array([1, 2.5, -3, np.inf])
    forms = [
        values.tolist(),
        tuple(values),
        values,
        values.astype(">f4"),
        np.repeat(values.astype(np.float32), 2)[::2],
        values.astype(np.float32)[::-1].copy()[::-1],
    ]
    rewards = [2, np.float32(2), np.array(2.0), np.array([2]), np.int8(2), 2.0]
    pairs = zip(forms, rewards, strict=True)
    envs = batch([functools.partial(Returns, FOUR, obs=o, reward=r) for o, r in pairs])
    envs.reset()
    for _ in range(2):
        step = envs.step([0] * 6)
        same(step.obs, np.tile(values, (6, 1)).astype(np.float32))
        same(step.reward, np.full(6, 2, np.float32))


@pytest.mark.parametrize(("dtype", "value"), [(np.int64, 2**62 + 1), (np.uint64, 2**64 - 1)])
def test_large_integers_are_exact(build, dtype, value):
    space = spaces.Box(0, 1, (2,), dtype)
    envs = build(functools.partial(Returns, space, obs=[value, 1.0]))
    envs.reset()
    assert envs.step([0]).obs.tolist() == [[value, 1]]


def test_infos_are_each_envs_own(batch):
    infos = [
        {"k": 1},
        {"k": 2.7},
        {},
        {
            "k": True,
            "f": np.float32(0.1),
            "b": np.True_,
            "i": np.uint8(200),
            "d": np.float64(1e300),
        },
        {"k": 2**70},
        {"k": [1, {"deep": np.arange(3)}], 5: None},
        collections.OrderedDict(k="text"),
        {"large": np.arange(100_000)},
    ]
    envs = batch([functools.partial(Returns, info=info) for info in infos])
    envs.reset()
    for step in (envs.step([0] * 8), envs.step([0] * 8)):
        same(list(step.info), infos)
        same(list(step.final_info), infos)
        assert type(step.info[6]) is collections.OrderedDict
    assert envs.reset().info == ({},) * 8
    for ids in ([3, 0], [1, 3], [4]):
        same(list(envs.step([0] * len(ids), ids).info), [infos[i] for i in ids])


def test_infos_of_numbers_under_any_keys(batch):
    infos = [{"a": 1, "b": np.float32(2)}, {np.int64(3): 1.0}, {"b": np.int32(-1)}, {"a": False}]
    envs = batch([functools.partial(Returns, info=info) for info in infos])
    envs.reset()
    step = envs.step([0] * 4)
    same(list(step.info), infos)
    step.info[2]["b"] = 0
    same(list(step.final_info), infos)


def test_an_info_that_cannot_be_pickled(batch):
    envs = batch([Counter, lambda: Returns(info={"fine": 1, "lock": threading.Lock()})])
    envs.reset()
    with pytest.raises(envloom.EnvError, match=r"env 1 .*info\['lock'\] cannot be pickled"):
        envs.step([0, 0])
    envs.close()
    assert envs.worker_pids == []


def test_a_space_of_the_users_own(batch):
    class Words(spaces.Space):
        def sample(self):
            return {"word"}

    envs = batch(lambda: Returns(Words(), obs={"other"}), 3)
    assert envs.reset().obs == ({"word"},) * 3
    assert envs.step([0] * 3).obs == ({"other"},) * 3


def test_dict_spaces_with_keys_in_another_order(batch):
    parts = [("a", spaces.Discrete(9)), ("b", spaces.Discrete(9))]
    obs = {"a": 1, "b": 2}
    envs = batch(
        [functools.partial(Returns, spaces.Dict(p), obs=obs) for p in (parts, parts[::-1])]
    )
    envs.reset()
    same(envs.step([0, 0]).obs, {"a": np.array([1, 1]), "b": np.array([2, 2])})
