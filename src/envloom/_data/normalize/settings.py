"""``Normalize``: what to normalise, and how."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gymnasium import spaces

from envloom._data.action_masks import KEY as MASK_KEY
from envloom._data.layout import Layout
from envloom._util.arguments import flag
from envloom._util.errors import UsageError


@dataclass(frozen=True)
class Normalize:
    """Asks a batch to normalise with running statistics, as SB3's `VecNormalize` does.

    Pass it as `normalize=`. Each batch that gets it keeps statistics of its own, in
    `envs.normalizer`.

    Args:
        obs: If true, each `Box` in the observation is shifted by its mean, divided by its standard
            deviation and given as float32. An `"action_mask"` is left as it is. For a `Dict` space,
            this may be a list of the keys to normalise.
        reward: If true, rewards are divided by the standard deviation of the discounted return.
        clip: Both are then limited to the range from `-clip` to `clip`, which may be infinite.
        gamma: The discount of that return. Give your learner's.

    Raises:
        UsageError: An argument is invalid.

    Example:
        >>> normalize = envloom.Normalize(gamma=0.9)
        >>> with envloom.make_vec("Pendulum-v1", 8, normalize=normalize, backend="serial") as envs:
        ...     step = envs.reset(seed=0)
        >>> print(step.obs.std(0).round(2))
        [1. 1. 1.]
    """

    obs: bool | Sequence[str] = True
    reward: bool = True
    clip: float = 10.0
    gamma: float = 0.99

    def __post_init__(self) -> None:
        checked = {
            "obs": _flag_or_keys(self.obs),
            "reward": flag(self.reward, "reward"),
            "clip": _number(self.clip, "clip", "above 0", math.ulp(0), math.inf),
            "gamma": _number(self.gamma, "gamma", "from 0 to 1", 0, 1),
        }
        vars(self).update(checked)


def chosen_leaves(settings: Normalize, layout: Layout) -> tuple[int, ...]:
    """The positions of the leaves to normalise. Raises if the space has none of those asked for."""
    if settings.obs is False:
        return ()
    space, leaves = layout.space, layout.leaves
    masks = layout.under(MASK_KEY)
    boxes = [
        index
        for index, leaf in enumerate(leaves)
        if isinstance(leaf.space, spaces.Box) and 0 not in leaf.shape and index not in masks
    ]
    if settings.obs is True:
        if not boxes:
            raise UsageError(
                f"only a Box can be normalised, and the observation space is {space!r:.200}: pass "
                "Normalize(obs=False) to normalise the rewards alone"
            )
        return tuple(boxes)
    if not isinstance(space, spaces.Dict):
        raise UsageError(f"Normalize(obs=[...]) needs a Dict space, and this is {space!r:.200}")
    chosen: set[int] = set()
    for key in settings.obs:
        if not (found := set(layout.under(key)).intersection(boxes)):
            known = [name for name in space.spaces if set(layout.under(name)).intersection(boxes)]
            raise UsageError(f"obs[{key!r}] cannot be normalised: the keys that can are {known}")
        chosen |= found
    return tuple(sorted(chosen))


def _flag_or_keys(value: Any) -> bool | tuple[str, ...]:
    if isinstance(value, list | tuple) and all(isinstance(key, str) for key in value):
        return tuple(value) or False
    if not isinstance(value, bool):
        raise UsageError(f"obs must be True, False or a list of keys, got {value!r:.80}")
    return value


def _number(value: Any, name: str, words: str, low: float, high: float) -> float:
    if isinstance(value, bool) or not (
        isinstance(value, numbers.Real) and low <= float(value) <= high
    ):
        raise UsageError(f"{name} must be a number {words}, got {value!r:.80}")
    return float(value)
