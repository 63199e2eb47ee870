"""A field is the same whatever mode of torch's, or trace of JAX's, it is first read in."""

import contextlib
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from envs import Counter

import envloom
from envloom import Step
from envloom._data import modes
from envloom._data.trees import Leaves

LAYER = torch.nn.Linear(1, 2)


@contextlib.contextmanager
def default_dtype(dtype):
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def within(*contexts):
    def run(read):
        with contextlib.ExitStack() as stack:
            for context in contexts:
                stack.enter_context(context())
            read()

    return run


def traced(transform, ones):
    def run(read):
        transform(lambda x: (read(), x.sum())[1])(ones(2))

    return run


def scanned(function):
    return lambda xs: jax.lax.scan(lambda carry, x: (carry, function(x)), 0, xs)


AUTOCAST = functools.partial(torch.autocast, "cpu")
META = functools.partial(torch.device, "meta")
TORCH_MODES = {
    "inference": within(torch.inference_mode),
    "no_grad": within(torch.no_grad),
    "autocast": within(AUTOCAST),
    "device": within(META),
    "dtype": within(functools.partial(default_dtype, torch.float64)),
    "several": within(torch.inference_mode, AUTOCAST, META),
    "grad": traced(torch.func.grad, torch.ones),
    "vmap": traced(torch.func.vmap, torch.ones),
    "jacfwd": traced(torch.func.jacfwd, torch.ones),
    "functionalize": traced(torch.func.functionalize, torch.ones),
}
JAX_MODES = {
    "jit": traced(jax.jit, jnp.ones),
    "scan": traced(scanned, jnp.ones),
    "vmap": traced(jax.vmap, jnp.ones),
    "grad": traced(jax.grad, jnp.ones),
    "jit of grad": traced(lambda function: jax.jit(jax.grad(function)), jnp.ones),
}


def torch_transform(obs):
    """Each part depends on another mode."""
    obs = torch.as_tensor(obs)
    return {"layer": LAYER(obs), "ratio": obs.long() / 3, "sum": obs + torch.ones(1)}


def jax_transform(obs):
    return jax.lax.map(jax.jit(jnp.sqrt), jnp.asarray(obs)) + jnp.ones(1)


def policy(step):
    return envloom.Decision(np.zeros(len(step), np.int64), value=step.reward)


def readers(build, **arguments):
    """Functions that read all that a batch hands out, none of which has been read before."""
    sources = [functools.partial(Counter, length) for length in (1, 2, 3)]
    envs, padded, playing = (
        build(sources, seed=0, backend="serial", autoreset=autoreset, **arguments)
        for autoreset in (True, False, True)
    )
    for each in (envs, padded, playing):
        each.reset()
    step, begun, other = (envs.step([0, 0, 0]) for _ in range(3))
    half_read = begun.obs, begun.reward, begun.terminated
    replaced = other.replace(reward=half_read[1] + 1)
    whole, short = envloom.rollout(envs, policy, 2), envloom.rollout(padded, policy)
    with envloom.make(Counter, **arguments) as env:
        env.reset()
        single = env.step(0)
    return {
        "step": step.as_dict,
        "running": lambda: step.running.as_dict(),
        "no rows": lambda: padded.observe().running.as_dict(),
        "rows": lambda: begun[1:].as_dict(),
        "concat": lambda: Step.concat([begun, other]).as_dict(),
        "to": lambda: begun.to("cpu").as_dict(),
        "replace": lambda: begun.replace(truncated=half_read[2]).as_dict(),
        "replaced and running": lambda: replaced.running.as_dict(),
        "single": single.as_dict,
        "obs_at": lambda: {"whole": whole.obs_at(1), "short": short.final_obs_at(1)},
        "rollout": whole.as_dict,
        "padded rollout": short.as_dict,
        "obs_at of a made field": lambda: whole.obs_at(1),
        "new rollout": lambda: envloom.rollout(playing, policy, 2).as_dict(),
        "sample_actions": envs.sample_actions,
    }


def described(leaf):
    if isinstance(leaf, torch.Tensor):
        form = (leaf.dtype, leaf.device, leaf.is_inference(), leaf.requires_grad)
        values = leaf.detach().numpy().tolist()  # which a tensor of torch.func's refuses
        if leaf.is_floating_point():  # a view that was made under no_grad refuses this
            leaf += torch.zeros((), requires_grad=True)
        return form, values
    if hasattr(leaf, "shape"):
        return type(leaf), leaf.dtype, np.asarray(leaf).tolist()
    return leaf


def check(build, mode, **arguments):
    ours, found = readers(build, **arguments), {}
    mode(lambda: found.update({name: read() for name, read in ours.items()}))
    expected = {name: read() for name, read in readers(build, **arguments).items()}
    for name in expected:
        got, wanted = ([*map(described, Leaves(trees[name]))] for trees in (found, expected))
        assert got == wanted, name


@pytest.mark.parametrize("mode", TORCH_MODES)
@pytest.mark.parametrize(
    "arguments",
    [
        {"array": "torch"},
        {"array": "torch", "obs_dtype": torch.float16},
        {"array": "torch", "transform": torch_transform},
    ],
    ids=["plain", "cast", "transform"],
)
def test_under_a_mode_of_torch(build, mode, arguments):
    check(build, TORCH_MODES[mode], **arguments)


@pytest.mark.parametrize("mode", JAX_MODES)
@pytest.mark.parametrize(
    "arguments",
    [{}, {"obs_dtype": jnp.float16}, {"transform": jax_transform}],
    ids=["plain", "cast", "transform"],
)
def test_under_a_trace_of_jax(build, mode, arguments):
    check(build, JAX_MODES[mode], array="jax", **arguments)


@pytest.mark.parametrize(
    ("array", "mode"), [("torch", TORCH_MODES["several"]), ("jax", JAX_MODES["jit"])]
)
def test_without_the_private_functions_of_torch_and_jax(build, monkeypatch, array, mode):
    found = modes._private
    monkeypatch.setattr(modes, "_private", lambda _, *rest: found(object(), *rest))
    monkeypatch.setattr(modes, "of_torch", modes._TorchModes)
    monkeypatch.setattr(modes, "_jax_is_untraced", modes._jax_is_untraced.__wrapped__)
    transform = {"torch": torch_transform, "jax": jax_transform}[array]
    check(build, mode, array=array, transform=transform)


def test_a_numpy_batch_whose_transform_uses_another_library(build):
    step = build(Counter, 2, backend="serial", transform=torch.from_numpy).reset()
    with torch.inference_mode():
        assert not step.obs.is_inference()
    step = build(Counter, 2, backend="serial", transform=jax_transform).reset()
    jax.jit(lambda: step.obs)()
    assert step.obs.tolist() == [[1], [1]]


def test_what_was_read_for_inference_can_be_trained_on(build):
    step = build("CartPole-v1", 2, backend="serial", array="torch").reset()
    net = torch.nn.Linear(4, 1)
    with torch.inference_mode():
        net(step.obs)
        assert torch.is_inference_mode_enabled()
    net(step.obs).sum().backward()
    torch.testing.assert_close(net.weight.grad[0], step.obs.sum(0))


def test_a_compiled_policy_may_read_a_field_first(build):
    envs = build(Counter, 2, backend="serial", array="torch", transform=torch.neg)
    envs.reset()
    doubled = torch.compile(
        lambda step: step.obs * 2 + step.reward[:, None], backend="eager", fullgraph=True
    )
    for count in (1, 2):
        step = envs.step([0, 0])
        with torch.no_grad():
            assert doubled(step).tolist() == [[1 - 2 * count]] * 2
        assert step.obs.tolist() == [[-count]] * 2


def test_a_transform_has_the_default_dtype_that_the_batch_was_made_under(build):
    with default_dtype(torch.float64):
        envs = build(Counter, backend="serial", array="torch", transform=lambda x: x.long() / 3)
    assert pickle.loads(pickle.dumps(envs.reset())).obs.dtype == torch.float64
    assert envs.reset().obs.dtype == torch.float64
    assert torch.get_default_dtype() == torch.float32


@pytest.mark.parametrize(
    ("array", "grad", "ones"),
    [("torch", torch.func.grad, torch.ones), ("jax", lambda f: jax.jit(jax.grad(f)), jnp.ones)],
)
def test_a_traced_value_that_the_user_puts_in_stays_traced(build, array, grad, ones):
    envs = build(Counter, 2, backend="serial", array=array)
    envs.reset()
    step = envs.step([0, 0])

    def total(reward):
        changed = step.replace(reward=3 * reward)
        joined = Step.concat([changed[:1], changed.running, step])
        return joined.reward.sum() + changed.obs.sum()

    assert grad(total)(ones(2)).tolist() == [6, 3]
    assert step.reward.tolist() == [1, 1]
