"""torch and JAX, in and out; `obs_dtype` and `transform`."""

import functools
import pickle

import envs as toy
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from gymnasium import spaces

import envloom
from envloom import Step, UsageError
from envloom._data.arrays import arrays_for

KINDS = {"numpy": np.ndarray, "torch": torch.Tensor, "jax": jax.Array}
IMAGE = spaces.Box(0, 255, (4, 6, 3), np.uint8)


def showing(space, obs):
    return functools.partial(toy.Returns, space, at=0, obs=obs)


@pytest.mark.parametrize("array", ["torch", "jax"])
@pytest.mark.parametrize("autoreset", [True, False])
def test_every_array_is_of_the_kind(build, batch, array, autoreset):
    ours = batch("CartPole-v1", 4, seed=0, autoreset=autoreset, array=array)
    plain = build("CartPole-v1", 4, seed=0, autoreset=autoreset, backend="serial")
    step, expected = ours.reset(), plain.reset()
    for _ in range(25):
        if len(step.running):
            actions = ours.sample_actions()
            assert isinstance(actions, KINDS[array])
            step, expected = ours.step(actions), plain.step(plain.sample_actions())
        pairs = [(step, expected), (step.running, expected.running)]
        pairs += [(step[step.done], expected[expected.done])]
        for got, want in [*pairs, (Step.concat([step, step]), Step.concat([expected] * 2))]:
            for name, value in got.as_dict().items():
                if not name.endswith("info"):
                    assert isinstance(value, KINDS[array]), name
                    np.testing.assert_array_equal(np.asarray(value), getattr(want, name))
    assert isinstance(pickle.loads(pickle.dumps(step.to("cpu"))).obs, KINDS[array])


def test_actions_of_any_kind(build):
    envs = build("Pendulum-v1", 2, backend="serial")
    envs.reset()
    weight = torch.ones(2, 1, requires_grad=True)
    for actions in (
        weight * 0.5,
        (weight * 0.5).to(torch.bfloat16),
        list(weight * 0.5),
        jnp.full((2, 1), 0.5),
        jnp.full((2, 1), 0.5, jnp.bfloat16),
        [jnp.array([0.5]), np.array([0.5])],
    ):
        assert envs.step(actions).action.tolist() == [[0.5], [0.5]]
    assert envs.step(weight[:1], torch.tensor([1])).env_id.tolist() == [1]
    with pytest.raises(UsageError, match="NaN"):
        envs.step(weight * torch.nan)


def test_a_tensor_is_the_users_own(build):
    envs = build(toy.Counter, 2, array="torch", obs_dtype="float32", backend="serial")
    envs.reset()
    step = envs.step([0, 0])
    step.obs.zero_()
    assert step.final_obs.tolist() == envs.step([0, 0]).prev_obs.tolist() == [[1], [1]]


def test_conversion_on_the_cpu_copies_nothing(monkeypatch):
    host = np.ones((64, 100), np.float32)
    assert arrays_for("torch", None).adopt(host, "obs").data_ptr() == host.ctypes.data
    given, put = [], jax.device_put
    monkeypatch.setattr(jax, "device_put", lambda x, *a, **k: put(given.append(x) or x, *a, **k))
    array = arrays_for("jax", "cpu").copy(host, "obs")
    assert array.unsafe_buffer_pointer() == given[0].ctypes.data


def test_a_device_other_than_the_cpu(build):
    envs = build(showing(IMAGE, IMAGE.high), array="torch", device="meta", obs_dtype=torch.float16)
    step = envs.reset()
    assert step.obs.dtype == torch.float16
    tensors = [value for value in step.as_dict().values() if isinstance(value, torch.Tensor)]
    assert {tensor.device.type for tensor in tensors} == {"meta"}
    moved = build(toy.Counter, array="torch", transform=torch.sqrt).reset().to("meta")
    assert moved.obs.device.type == moved.reward.device.type == "meta"


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_uploads_do_not_race(build):
    envs = build(functools.partial(toy.Counter, 999), 8, array="torch", device="cuda")
    envs.reset()
    torch.cuda._sleep(10**9)  # so that the uploads queue up behind it
    seen = [envs.step(np.zeros(8, np.int64)).obs for _ in range(200)]
    assert torch.stack(seen)[:, 0, 0].tolist() == list(range(1, 201))


@pytest.mark.parametrize("array", KINDS)
def test_obs_dtype_then_transform(build, array):
    envs = build(
        functools.partial(toy.Returns, IMAGE, length=1, obs=IMAGE.high),
        2,
        backend="serial",
        autoreset=False,
        array=array,
        obs_dtype=np.float32,
        transform=lambda obs: obs.reshape(len(obs), -1) * 2,
    )
    assert (envs.obs_shape, envs.single_observation_space) == ((72,), IMAGE)
    envs.reset()
    step = envs.step([0, 0])
    assert np.asarray(step.final_obs).tolist() == [[510.0] * 72] * 2
    assert np.asarray(step.prev_obs).dtype == np.float32
    assert tuple(step.running.obs.shape) == (0, 72)


def test_a_transform_may_work_in_place_and_change_the_nesting(build):
    def image_only(obs):
        obs["image"] += 1
        return obs["image"]

    envs = build("MiniGrid-Empty-5x5-v0", transform=image_only)
    plain = build("MiniGrid-Empty-5x5-v0")
    assert plain.obs_shape == {"direction": (), "image": (7, 7, 3), "mission": None}
    assert envs.obs_shape == (7, 7, 3)
    step, raw = envs.reset(), plain.reset().obs["image"]
    for name in ("obs", "prev_obs", "final_obs"):
        np.testing.assert_array_equal(getattr(step, name), raw + 1)


@pytest.mark.parametrize("array", KINDS)
@pytest.mark.parametrize(
    ("space", "fits", "too_much", "dtype"),
    [
        (spaces.Discrete(1000), 255, 256, "uint8"),
        (spaces.Discrete(10000), 2048, 2049, "float16"),
        (spaces.Box(0, np.inf, ()), 1.5, 1e6, "float16"),
    ],
)
def test_a_cast_is_exact_or_refused(build, array, space, fits, too_much, dtype):
    arguments = {"array": array, "obs_dtype": dtype}
    assert build(showing(space, fits), **arguments).reset().obs.tolist() == [fits]
    with pytest.raises(UsageError, match="choose a wider type"):
        build(showing(space, too_much), **arguments).reset().as_dict()


def test_jax_narrows_floats_and_refuses_large_integers(build):
    step = build(showing(spaces.Box(0, 1, (), np.float64), 0.1), array="jax").reset()
    assert (step.obs.dtype, step.env_id.dtype) == (jnp.float32, jnp.int32)
    envs = build(showing(spaces.Discrete(2**40), 2**35), array="jax")
    with pytest.raises(UsageError, match=r"obs must fit int32.*jax_enable_x64"):
        envs.reset().as_dict()
    with jax.enable_x64():
        assert envs.reset().obs.tolist() == [2**35]


def test_a_float_that_overflows_where_there_is_no_float64_is_refused(build):
    space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    envs = build(showing(space, [1.0, -1e300]), array="jax")
    with pytest.raises(UsageError, match=r"obs overflows float32, got -1e\+300.*jax_enable_x64"):
        envs.reset().as_dict()
    with jax.enable_x64():
        assert envs.reset().obs.tolist() == [[1.0, -1e300]]
    step = build(showing(space, [1e-300, np.inf]), array="jax").reset()
    assert step.obs.tolist() == [[0, np.inf]]
    huge = step.replace(reward=np.array([1e300]))
    for copy in (lambda: huge.to("cpu"), lambda: Step.concat([huge, step])):
        with pytest.raises(UsageError, match="you put in the Step overflows float32"):
            copy()

    arrays = arrays_for("torch", "meta")
    arrays.device = torch.device("mps")  # the refusal comes before the device is used
    with pytest.raises(UsageError, match=r"obs overflows float32.*MPS"):
        arrays.adopt(np.array([1e300]), "obs")
    with pytest.raises(UsageError, match=r"overflows float32.*MPS"):
        arrays.move(torch.tensor([1e300], dtype=torch.float64))


def test_the_copies_of_a_jax_step_outlive_its_donated_arrays(build):
    step = build(toy.Counter, 2, array="jax", backend="serial").reset()
    expected = step.obs.tolist()
    copies = [step.to("cpu"), step.to(None), Step.concat([step]), step[:], step.replace()]
    pointers = {each.obs.unsafe_buffer_pointer() for each in (step, *copies)}
    assert len(pointers) == len(copies) + 1
    jax.jit(jnp.negative, donate_argnums=0)(step.obs)
    assert step.obs.is_deleted()
    assert [copy.obs.tolist() for copy in copies] == [expected] * len(copies)


@pytest.mark.parametrize("array", KINDS)
def test_to_copies_a_numpy_array_that_was_put_in(build, array):
    reward = np.ones(1, np.float32)
    moved = build(toy.Counter, array=array).reset().replace(reward=reward).to("cpu")
    reward[0] = 2
    assert isinstance(moved.reward, KINDS[array])
    assert moved.reward.tolist() == [1]


@pytest.mark.parametrize("array", ["torch", "jax"])
def test_a_single_env(array):
    with envloom.make("CartPole-v1", array=array, transform=lambda obs: obs[:, :2]) as env:
        env.reset(seed=0)
        step = env.step(env.sample_actions())
        assert isinstance(step.obs, KINDS[array])
        assert tuple(step.obs.shape) == env.obs_shape == (2,)
        assert (type(step.reward), type(step.done)) == (float, bool)


def test_a_transform_must_keep_the_batch_axis(build):
    with pytest.raises(UsageError, match="keep the batch axis"):
        build("CartPole-v1", 3, backend="serial", transform=np.transpose).reset().as_dict()
    with envloom.make("CartPole-v1", transform=np.ravel) as env, pytest.raises(UsageError):
        env.reset().as_dict()


@pytest.mark.parametrize("array", KINDS)
def test_a_step_whose_fields_were_read_can_be_reversed(build, array):
    step = build("CartPole-v1", 3, backend="serial", array=array).reset()
    assert step.obs.tolist()[::-1] == step[::-1].obs.tolist()
