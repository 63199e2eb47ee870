"""The actions in a benchmark, which come from a small network or are drawn beforehand."""

from __future__ import annotations

import copy
import importlib
import itertools
import math
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from envloom._data.layout import Array, Space
from envloom._data.trees import Leaves, is_array
from envloom._util.errors import UsageError

Library: TypeAlias = Literal["numpy", "torch", "jax"]
Policy: TypeAlias = Callable[[Any], Any]  # from a batch of observations to a batch of actions

_DRAWS = 251  # random batches that are drawn beforehand and reused, so that sampling is not timed
_WIDTH = 64


def action_batches(space: Space, num_envs: int) -> list[Any]:
    """Batches of random actions, which are the same for every loop."""
    batched = batch_space(copy.deepcopy(space), num_envs)
    batched.seed(0)
    return [batched.sample() for _ in range(_DRAWS)]


def mlp(library: Library, obs: Any, space: Space, num_envs: int, on_host: bool = True) -> Policy:
    """An untrained network with two hidden layers of 64, on its library's default threads.

    It reads the first array in each observation, and samples an action of a Discrete space or of a
    Box of floats. For any other space the network still runs, but the actions are drawn beforehand.

    Args:
        obs: An example of a batch of observations.
        on_host: The policy takes and returns NumPy arrays, and not those of ``library``.
    """
    first = _first_array(obs)
    discrete = isinstance(space, spaces.Discrete) and space.start == 0
    continuous = isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating)
    shape = (int(space.n),) if discrete else space.shape if continuous else (1,)  # type: ignore[attr-defined]
    assert shape is not None
    generator = np.random.default_rng(0)
    sizes = [math.prod(first.shape[1:]), _WIDTH, _WIDTH, math.prod(shape)]
    # As in PPO, the last layer starts small, so that the actions are mostly random.
    weights = [generator.normal(0, n**-0.5, (n, m)) for n, m in itertools.pairwise(sizes)]
    weights[-1] *= 0.01
    draw = generator.gumbel if discrete else generator.normal
    noise = draw(size=(_DRAWS, num_envs, *shape))
    parameters = [x.astype(np.float32) for x in (noise, *weights)]
    act = _NETWORKS[library](parameters[0], parameters[1:], discrete, on_host)
    if is_array(obs) and (discrete or continuous):
        return act
    batches = itertools.cycle(action_batches(space, num_envs))

    def policy(obs: Any) -> Any:
        actions = act(_first_array(obs))
        return actions if discrete or continuous else next(batches)

    return policy


def _first_array(obs: Any) -> Any:
    first = next(filter(is_array, Leaves(obs)), None)
    if first is None:
        raise UsageError("these observations hold no array for a network: pass --network none")
    return first


def _in_numpy(noise: Array, weights: list[Array], discrete: bool, on_host: bool) -> Policy:
    draws = itertools.cycle(noise)
    return lambda obs: _forward(np, weights, discrete, obs, next(draws))


def _in_jax(noise: Array, weights: list[Array], discrete: bool, on_host: bool) -> Policy:
    jax = importlib.import_module("jax")
    draws, own = itertools.cycle(jax.device_put(list(noise))), jax.device_put(weights)
    forward = jax.jit(lambda own, obs, draw: _forward(jax.numpy, own, discrete, obs, draw))
    if on_host:
        return lambda obs: np.asarray(forward(own, obs, next(draws)))
    return lambda obs: forward(own, obs, next(draws))


def _forward(xp: Any, weights: list[Any], discrete: bool, obs: Any, draw: Any) -> Any:
    hidden = obs.reshape(len(obs), -1).astype(xp.float32)
    for weight in weights[:-1]:
        hidden = xp.tanh(hidden @ weight)
    out = (hidden @ weights[-1]).reshape(draw.shape) + draw
    return out.argmax(1) if discrete else xp.tanh(out)


def _in_torch(noise: Array, weights: list[Array], discrete: bool, on_host: bool) -> Policy:
    torch = importlib.import_module("torch")
    layers = []
    for weight in weights:
        layer = torch.nn.Linear(*weight.shape)
        layer.weight.data, layer.bias.data = torch.tensor(weight.T.copy()), layer.bias.data * 0
        layers += [layer, torch.nn.Tanh()]
    network, draws = torch.nn.Sequential(*layers[:-1]), itertools.cycle(torch.from_numpy(noise))

    def act(obs: Any) -> Any:
        with torch.no_grad():
            draw = next(draws)
            out = network(obs.reshape(len(obs), -1).float()).view_as(draw) + draw
            return out.argmax(1) if discrete else out.tanh()

    return (lambda obs: act(torch.from_numpy(obs)).numpy()) if on_host else act


_NETWORKS = {"numpy": _in_numpy, "torch": _in_torch, "jax": _in_jax}
