"""``Normalizer``: the user's handle on a batch's running statistics."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from envloom._data.layout import Leaf
from envloom._data.normalize.statistics import RETURN, Statistics
from envloom._data.values import as_numbers
from envloom._util.errors import BadValue, UsageError


class Normalizer:
    """The running statistics of a batch that was made with `normalize=`, as `envs.normalizer`.

    Only the batch's own steps and resets update them. They are part of its checkpoint.

    Attributes:
        settings: The `Normalize` that the batch was given.
        is_frozen: Whether this is a view from `frozen()`.

    Example:
        >>> normalize = envloom.Normalize()
        >>> with envloom.make_vec("CartPole-v1", 4, normalize=normalize, backend="serial") as envs:
        ...     step = envs.reset()
        >>> envs.normalizer.normalize_obs(envs.normalizer.obs_mean)
        array([0., 0., 0., 0.], dtype=float32)
    """

    def __init__(self, statistics: Statistics, is_frozen: bool) -> None:
        """Not for users: pass `normalize=` to `make_vec`."""
        self._statistics, self.settings, self.is_frozen = statistics, statistics.settings, is_frozen

    @property
    def obs_mean(self) -> Any:
        """A copy of the observations' mean, as a float64 NumPy array.

        For a `Dict` it is a dict of the keys that are normalised. Anywhere else, what is not
        normalised has `None`.
        """
        return self._nested("mean")

    @property
    def obs_var(self) -> Any:
        """A copy of the observations' variance, in the form of `obs_mean`."""
        return self._nested("var")

    def normalize_obs(self, obs: Any) -> Any:
        """Normalises raw observations with the present statistics, and counts none of them.

        Args:
            obs: Observations with any leading axes, in NumPy, torch or JAX.

        Returns:
            Arrays of the same library and device. The parts that are normalised are float32, and
            the others are those that were given.
        """
        statistics = self._statistics
        try:
            parts = statistics.layout.split(obs)
            for index in statistics.leaves.values():
                parts[index] = self._leaf(statistics.layout.leaves[index], parts[index])
        except BadValue as error:
            raise UsageError(str(error)) from None
        return statistics.layout.join(parts)

    def normalize_reward(self, reward: Any) -> Any:
        """Normalises raw rewards with the present statistics, and counts none of them.

        Args:
            reward: Rewards of any shape, in NumPy, torch or JAX.

        Returns:
            A float32 array of the same library and device, or `reward` itself if rewards are not
            normalised.
        """
        if not self.settings.reward:
            return reward
        if _is_foreign(reward):
            return self._on_device(reward, 0.0, self._statistics.moments[RETURN].std)
        try:
            values = as_numbers(reward, "reward").astype(np.float64)
        except BadValue as error:
            raise UsageError(str(error)) from None
        return self._statistics.scaled_reward(values).astype(np.float32)

    def frozen(self) -> Normalizer:
        """Returns a view for another batch's `normalize=`, such as one for evaluation.

        That batch normalises with these statistics as they are at each of its steps, and never
        changes them.
        """
        return Normalizer(self._statistics, is_frozen=True)

    def state_dict(self) -> dict[str, Any]:
        """Returns the statistics as dicts, lists and floats, to store beside a trained policy."""
        return self._statistics.state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replaces the statistics, for all later steps and resets.

        Args:
            state: The `state_dict()` of a normaliser of the same observations. Its batch may have
                had any size.

        Raises:
            CheckpointError: It is damaged, or of other observations. Nothing has changed.
            UsageError: This is a frozen view.
        """
        if self.is_frozen:
            raise UsageError(
                "a frozen view never changes the statistics: load them into the normalizer that "
                "it came from"
            )
        self._statistics.moments = self._statistics.parsed(state)

    def __repr__(self) -> str:
        return f"Normalizer({self.settings}, is_frozen={self.is_frozen})"

    def _nested(self, which: str) -> Any:
        statistics = self._statistics
        parts: list[Any] = [None] * len(statistics.layout.leaves)
        for name, index in statistics.leaves.items():
            parts[index] = np.array(getattr(statistics.moments[name], which))
        return _pruned(statistics.layout.join(parts))

    def _leaf(self, leaf: Leaf, values: Any) -> Any:
        values = values if _is_foreign(values) else as_numbers(values, leaf.name)
        shape = tuple(values.shape)
        if shape[len(shape) - len(leaf.shape) :] != leaf.shape:
            raise BadValue(f"the shape of {leaf.name} must end with {leaf.shape}, got {shape}")
        if not _is_foreign(values):
            return self._statistics.scaled_obs(leaf.name, values)
        _, mean, _, std = self._statistics.moments[leaf.name]
        return self._on_device(values, mean, std)

    def _on_device(self, values: Any, mean: Any, std: Any) -> Any:
        """Normalises a tensor or a JAX array on its own device, in float64 where that has it."""
        clip = self.settings.clip
        if not hasattr(values, "new_tensor"):
            return ((values - mean) / std).clip(-clip, clip).astype(np.float32)
        values = values.float() if values.device.type == "mps" else values.double()
        scaled = (values - values.new_tensor(mean)) / values.new_tensor(std)
        return scaled.clip(-clip, clip).float()


def statistics_of(normalizer: Normalizer) -> Statistics:
    return normalizer._statistics  # noqa: SLF001


def _is_foreign(values: Any) -> bool:
    """Whether this is an array of torch or JAX. If nobody has imported them, it is not."""
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    return isinstance(values, (getattr(torch, "Tensor", ()), getattr(jax, "Array", ())))


def _pruned(tree: Any) -> Any:
    """Leaves out of each dict the keys that hold nothing."""
    if not isinstance(tree, dict):
        return tree
    parts = {key: _pruned(part) for key, part in tree.items()}
    return {key: part for key, part in parts.items() if part is not None} or None
