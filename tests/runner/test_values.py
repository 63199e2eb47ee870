"""What envs return: exact, or a fault that names the env and the field."""

import collections
import copy
import functools
import pickle
import threading
import types
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
from envs import Counter, Returns, Sampler
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_dtypes, array_shapes, arrays, from_dtype, scalar_dtypes
from oracle import fields, played, same

import envloom
from envloom._backends.process import mailbox
from envloom._data.infos import freeze_info, pack, thaw_info, unpack

FOUR = spaces.Box(-np.inf, np.inf, (4,), np.float32)
BYTES = spaces.Box(0, 255, (2,), np.uint8)
IMAGE = spaces.Box(0, 1, (20, 20), np.float32)
NESTED = spaces.Dict(a=FOUR, b=spaces.Tuple([spaces.Discrete(3), spaces.Text(3)]))
OK = np.zeros(4, np.float32)


def box(*shape, dtype=np.float32):
    return spaces.Box(0, 9, shape, dtype)


BAD = {
    "broadcast": (FOUR, {"obs": np.ones(1, np.float32)}, r"obs must have shape \(4,\), got \(1,\)"),
    "one for all": (FOUR, {"obs": 1.0}, r"obs must have shape \(4,\), got \(\)"),
    "folded": (FOUR, {"obs": np.ones((2, 2), np.float32)}, "obs must have shape"),
    "transposed": (box(2, 3), {"obs": np.ones((3, 2))}, "obs must have shape"),
    "column for a row": (box(1, 2), {"obs": np.ones((2, 1))}, "obs must have shape"),
    "fraction in a row": (BYTES, {"obs": [[1, 2.5]]}, "obs must hold whole numbers, got 2.5"),
    "Decimal fraction": (BYTES, {"obs": [1, Decimal("2.5")]}, "obs must hold whole numbers"),
    "Decimal NaN": (FOUR, {"reward": Decimal("NaN")}, "reward must not be NaN"),
    "huge Decimal": (FOUR, {"reward": Decimal("1e400")}, "reward overflows"),
    "huge Fraction": (FOUR, {"reward": Fraction(10**400)}, "reward overflows"),
    "no reward": (FOUR, {"reward": None}, "reward must hold real numbers"),
    "fraction": (BYTES, {"obs": np.array([300.7, 1])}, "obs must hold whole numbers, got 300.7"),
    "too large": (BYTES, {"obs": np.array([1, 300])}, "obs must fit uint8, got 300"),
    "negative": (BYTES, {"obs": np.array([1, -1], np.int8)}, "obs must fit uint8, got -1"),
    "overflow": (FOUR, {"obs": np.full(4, 1e300)}, "obs overflows float32"),
    "complex": (FOUR, {"obs": np.full(4, 1j)}, "obs must hold real numbers"),
    "text": (FOUR, {"obs": ["1", "2", "3", "4"]}, "obs must hold real numbers"),
    "None": (FOUR, {"obs": None}, "obs must hold real numbers"),
    "ragged": (FOUR, {"obs": [1, 2, [3], 4]}, "obs is not an array"),
    "half a state": (spaces.Discrete(3), {"obs": 1.5}, "obs must hold whole numbers"),
    "huge state": (box(dtype=np.int8), {"obs": 300}, "obs must fit int8"),
    "NaN": (FOUR, {"obs": OK + np.nan}, "obs must not hold NaN"),
    "NaN in an image": (IMAGE, {"obs": np.full((20, 20), np.nan)}, "obs must not hold NaN"),
    "NaN at the end": (FOUR, {"obs": OK + np.nan, "terminated": True}, "obs must not hold NaN"),
    "NaN in a sequence": (spaces.Sequence(FOUR), {"obs": (OK + np.nan,)}, r"obs\[0\] must not"),
    "missing key": (NESTED, {"obs": {"a": OK}}, "obs must have the keys"),
    "another key": (NESTED, {"obs": {"a": OK, "c": (0, "x")}}, "obs must have the keys"),
    "made-up key": (NESTED, {"obs": collections.defaultdict(int, a=OK)}, "obs must have the keys"),
    "short tuple": (NESTED, {"obs": {"a": OK, "b": (0,)}}, r"obs\['b'\] must have 2 parts"),
    "not text": (NESTED, {"obs": {"a": OK, "b": (0, 5)}}, r"obs\['b'\]\[1\] must be a str"),
    "NaN reward": (FOUR, {"reward": np.float32("nan")}, "reward must not be NaN"),
    "huge reward": (FOUR, {"reward": 1e300}, "reward overflows float32"),
    "two rewards": (FOUR, {"reward": np.ones(2)}, "reward must be one number"),
    "text reward": (FOUR, {"reward": "1"}, "reward must hold real numbers"),
    "info for a flag": (FOUR, {"truncated": {"lives": 3}}, "truncated must hold real numbers"),
    "reward for a flag": (FOUR, {"terminated": -1}, "terminated must be a bool"),
    "half a flag": (FOUR, {"truncated": 0.5}, "truncated must be a bool"),
    "flag for an info": (FOUR, {"info": False}, "info must be a dict"),
}
ON_EVERY_BACKEND = {"broadcast", "fraction", "NaN", "NaN at the end", "NaN reward"}


@pytest.mark.parametrize(
    ("case", "backend"),
    [(case, "serial") for case in BAD] + [(case, "process") for case in sorted(ON_EVERY_BACKEND)],
)
def test_a_bad_value_is_a_fault(batch, case):
    space, given, message = BAD[case]
    good = functools.partial(Returns, space)
    envs = batch([good, good, functools.partial(Returns, space, at=2, **given)])
    for _ in range(2):
        envs.reset()
        assert envs.step([0, 0, 0]).reward.tolist() == [1, 1, 1]
        with pytest.raises(envloom.EnvError, match=rf"env 2 .* in step\(\): {message}") as caught:
            envs.step([0, 0, 0])
        assert caught.value.env_id == 2


PAIR = spaces.Dict(a=box(1), b=spaces.Discrete(3))
# Each is a space, what the env gives, and what a clean env would give.
LOOSE = {
    "None for flags": (FOUR, {"terminated": None, "truncated": None}, {}),
    "empty flags": (FOUR, {"terminated": [], "truncated": {}}, {}),
    "None beside an end": (FOUR, {"terminated": None, "truncated": True}, {"truncated": True}),
    "count for a flag": (FOUR, {"terminated": 2}, {"terminated": True}),
    "Decimal reward": (FOUR, {"reward": Decimal("0.1")}, {"reward": 0.1}),
    "Fraction reward": (FOUR, {"reward": Fraction(1, 3)}, {"reward": 1 / 3}),
    "number for a vector": (box(1), {"obs": 3.0}, {"obs": [3]}),
    "vector for a row": (box(1, 2), {"obs": np.array([1, 2.0])}, {"obs": [[1, 2]]}),
    "row for a vector": (box(2), {"obs": np.array([[1, 2]], np.float32)}, {"obs": [1, 2]}),
    "Decimals": (box(2), {"obs": [Decimal("0.5"), Fraction(1, 4)]}, {"obs": [0.5, 0.25]}),
    "whole Decimals": (BYTES, {"obs": np.array([Decimal(3), 4])}, {"obs": [3, 4]}),
    "int beyond 64 bits": (box(1), {"obs": [2**70]}, {"obs": [2.0**70]}),
    "extra key": (PAIR, {"obs": {"c": None, "b": 2, "a": 1}}, {"obs": {"a": [1], "b": 2}}),
    "record": (
        PAIR,
        {"obs": np.array((1, 2), [("a", float), ("b", int)])[()]},
        {"obs": {"a": [1], "b": 2}},
    ),
}
BEYOND_THE_PEERS = {
    "None for an info": (FOUR, {"info": None}, {}),
    "no info at the end": (FOUR, {"info": [], "terminated": True}, {"terminated": True}),
    "no channel": (box(2, 2, 1), {"obs": np.eye(2)}, {"obs": np.eye(2)[..., None]}),
    "array for a state": (spaces.Discrete(3), {"obs": np.array([2])}, {"obs": 2}),
    "large int in a row": (
        box(2, dtype=np.int64),
        {"obs": [[2**62 + 1, 1.0]]},
        {"obs": [2**62 + 1, 1]},
    ),
    "inner extra key": (
        spaces.Tuple([PAIR]),
        {"obs": [{"a": 1, "b": 2, "c": 3}]},
        {"obs": ({"a": [1], "b": 2},)},
    ),
}


def giving(space, given):
    return functools.partial(Returns, space, at=0, **{"obs": OK, **given})


@pytest.mark.parametrize("case", [*LOOSE, *BEYOND_THE_PEERS])
def test_a_loose_value_gives_what_a_clean_one_does(build, case):
    space, *forms = (LOOSE | BEYOND_THE_PEERS)[case]
    loose, clean = (build(giving(space, given), 2, backend="serial") for given in forms)
    same(fields(loose.reset()), fields(clean.reset()))
    for _ in range(2):
        same(fields(loose.step([0, 0])), fields(clean.step([0, 0])))


@pytest.mark.parametrize("case", LOOSE)
def test_a_loose_value_gives_what_a_peer_does(build, case):
    from stable_baselines3.common.vec_env import DummyVecEnv  # here, so that no worker imports it

    space, given, _ = LOOSE[case]
    envs = build(giving(space, given), backend="serial")
    envs.reset()
    step, compared = envs.step([0]), 0
    for kind in (DummyVecEnv, SyncVectorEnv):
        peer = kind([giving(space, given)])
        try:
            peer.reset()
            obs, reward, *flags, _ = peer.step(np.zeros(1, np.int64))
        except (TypeError, ValueError):  # each of the two refuses some of these
            continue
        ours = step.obs, step.reward, step.done
        np.testing.assert_equal(ours, (obs, reward.astype(np.float32), np.any(flags, axis=0)))
        compared += 1
    assert compared


class Careless(Counter):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0][0], None

    def step(self, action):
        obs, _, terminated, _, _ = super().step(action)
        return obs[None], Decimal(1), terminated or None, {}, None


def test_a_careless_env_runs_and_saves_on_each_back_end(batch, build):
    envs, clean = batch(Careless, 3, seed=0), build(Counter, 3, seed=0, backend="serial")
    same(fields(envs.reset()), fields(clean.reset()))
    same(played(envs, 4), played(clean, 4))
    envs.load_state_dict(envs.state_dict())
    same(played(envs, 4), played(clean, 4))


def test_actions_stay_strict(build):
    envs = build(functools.partial(Sampler, FOUR, PAIR), backend="serial")
    envs.reset()
    with pytest.raises(envloom.UsageError, match="action must have the keys"):
        envs.step([{"a": [1], "b": 2, "c": 3}])
    with pytest.raises(envloom.UsageError, match=r"action\['a'\] must have shape"):
        envs.step({"a": [1], "b": [2]})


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
        {"large": np.arange(mailbox.SIZE // 8)},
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


_INFO_LEAVES = st.one_of(
    st.none(),
    st.integers(),
    st.floats(allow_nan=False),
    st.text(max_size=3),
    st.binary(max_size=3),
    st.sampled_from([Decimal(1), np.str_("a"), np.longdouble(1) / 3, np.complex64(1j)]),
    arrays(array_dtypes() | scalar_dtypes(), array_shapes(min_dims=0, min_side=0, max_side=2)),
    scalar_dtypes().flatmap(from_dtype),
)
_INFO_KEYS = st.sampled_from(["a", "array", 1, None, (1, 2), np.int64(7)])


def _nested(parts):
    rows = st.lists(parts, max_size=3)
    return rows | rows.map(tuple) | st.dictionaries(_INFO_KEYS, parts, max_size=3)


def _spelled(value):
    """With every type, and NaN equal to itself."""
    if isinstance(value, dict):
        return [(type(key), key, _spelled(part)) for key, part in value.items()]
    if isinstance(value, list | tuple):
        return type(value), list(map(_spelled, value))
    if isinstance(value, np.ndarray):
        return value.dtype.newbyteorder("="), value.shape, repr(value.tolist())
    return type(value), repr(value)


def _spoil(value):
    for part in value.values() if isinstance(value, dict) else value:
        if isinstance(part, dict | list | tuple):
            _spoil(part)
        elif isinstance(part, np.ndarray):
            part[...] = np.ones_like(part)
    if isinstance(value, dict | list):
        value.clear()


@settings(max_examples=300)
@given(st.dictionaries(_INFO_KEYS, st.recursive(_INFO_LEAVES, _nested, max_leaves=6), max_size=4))
@pytest.mark.needs_linux("a longdouble that is longer than float64")
def test_any_info_comes_back_as_it_was(info):
    info = copy.deepcopy(info)
    expected, cells = _spelled(info), [{0: freeze_info(info)}]
    _spoil(info)  # as an env that reuses it does
    for sent in (cells, pack(cells), pickle.loads(pickle.dumps(cells))):
        (column,) = unpack([sent], 1)
        _spoil(thaw_info(column[0], 0))
        assert _spelled(thaw_info(column[0], 0)) == expected


def test_an_info_that_holds_itself_or_one_object_twice(batch):
    looped, shared = {"n": np.arange(2)}, types.SimpleNamespace()
    looped["self"] = looped
    envs = batch([lambda: Returns(info=looped), lambda: Returns(info={"a": shared, "b": [shared]})])
    envs.reset()
    first, second = envs.step([0, 0]).info
    assert first["self"] is first
    assert second["a"] is second["b"][0]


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
