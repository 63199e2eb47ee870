"""Gymnasium spaces as TorchRL specs, with the keys and encodings that ``GymEnv`` gives them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from tensordict import NonTensorData, NonTensorStack
from torchrl import data as specs

from envloom._data.layout import Layout, Leaf, Space, children
from envloom._util.errors import UsageError

Key = tuple[str, ...]


def keys_of(space: Space, name: str) -> list[Key]:
    """A key for each leaf. A Dict's entries lie at the root, and all else under ``name``."""
    if not isinstance(space, spaces.Dict):
        return list(_paths(space, ("pixels" if name != "action" and _is_picture(space) else name,)))
    keys = list(_paths(space, ()))
    if name == "observation" and name not in space.spaces:
        return [(name, *key[1:]) if key[0] == "state" else key for key in keys]
    return keys


def codecs_of(layout: Layout, categorical: bool) -> list[Codec]:
    def codec(leaf: Leaf) -> Codec:
        if leaf.shapeless:
            return _Objects(leaf)
        if isinstance(leaf.space, spaces.Discrete | spaces.MultiDiscrete):
            return _Indices(leaf) if categorical else _OneHot(leaf)
        return Codec(leaf)

    return [codec(leaf) for leaf in layout.leaves]


class Codec:
    """Converts the batches of one leaf. This class is for Box and MultiBinary."""

    def __init__(self, leaf: Leaf) -> None:
        self.leaf = leaf

    def spec(self) -> Any:
        """One env's."""
        space: Any = self.leaf.space
        shape, dtype = torch.Size(self.leaf.shape or (1,)), _dtype(self.leaf)
        if isinstance(space, spaces.MultiBinary):
            return specs.Binary(shape[-1], shape, dtype=dtype)
        if np.isinf(space.low).all() and np.isinf(space.high).all():
            return specs.Unbounded(shape, dtype=dtype)
        low, high = (torch.tensor(bound).reshape(shape) for bound in (space.low, space.high))
        return specs.Bounded(low, high, shape, dtype=dtype)

    def encode(self, batch: Any) -> Any:
        tensor = torch.as_tensor(batch)
        return tensor if self.leaf.shape else tensor.unsqueeze(1)

    def decode(self, value: Any) -> Any:
        return value if self.leaf.shape or value.ndim != 2 else value.squeeze(1)


class _Indices(Codec):
    """TorchRL counts from 0, wherever the space starts."""

    def __init__(self, leaf: Leaf) -> None:
        super().__init__(leaf)
        space: Any = leaf.space
        counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
        self._counts = np.asarray(counts, np.int64)
        self._alike = len(np.unique(self._counts)) == 1
        self._start = torch.tensor(space.start) if np.any(space.start) else None

    def spec(self) -> Any:
        shape, dtype = torch.Size(self.leaf.shape), _dtype(self.leaf)
        if self._alike:
            return specs.Categorical(int(self._counts.max()), shape, dtype=dtype)
        return specs.MultiCategorical(torch.tensor(self._counts), shape, dtype=dtype)

    def encode(self, batch: Any) -> Any:
        tensor = torch.as_tensor(batch)
        return tensor if self._start is None else tensor - self._start.to(tensor.device)

    def decode(self, value: Any) -> Any:
        return value if self._start is None else value + self._start.to(value.device)


class _OneHot(_Indices):
    """A last axis of flags; for a MultiDiscrete of unequal parts, all their flags in a row."""

    def __init__(self, leaf: Leaf) -> None:
        super().__init__(leaf)
        self._sizes: list[int] = self._counts.ravel().tolist()
        shape = (*leaf.shape, self._sizes[0]) if self._alike else (sum(self._sizes),)
        self._shape = torch.Size(shape)

    def spec(self) -> Any:
        if self._alike:
            return specs.OneHot(self._sizes[0], self._shape, dtype=torch.int64)
        return specs.MultiOneHot(self._sizes, self._shape, dtype=torch.int64)

    def encode(self, batch: Any) -> Any:
        indices, one_hot = super().encode(batch).long(), torch.nn.functional.one_hot
        if self._alike:
            return one_hot(indices, self._sizes[0])
        return torch.cat(list(map(one_hot, indices.flatten(1).unbind(1), self._sizes)), 1)

    def decode(self, value: Any) -> Any:
        if value.shape[1:] == self._shape:
            if self._alike:
                value = self._index(value)
            else:
                parts = [self._index(part) for part in value.split(self._sizes, 1)]
                value = torch.stack(parts, 1).reshape(-1, *self.leaf.shape)
        elif value.shape[1:] != self.leaf.shape:  # indices cannot be mistaken, so they will do
            raise UsageError(
                f"{self.leaf.name} must be one-hot, with shape {tuple(self._shape)} for each env, "
                f"got {tuple(value.shape[1:])}"
            )
        return super().decode(value)

    def _index(self, flags: torch.Tensor) -> torch.Tensor:
        """As in TorchRL, the largest entry counts, so that scores will do too."""
        if flags.is_floating_point() and flags.isnan().any():
            raise UsageError(f"{self.leaf.name} must not hold NaN")
        return (flags.byte() if flags.dtype == torch.bool else flags).argmax(-1)


class _Objects(Codec):
    def spec(self) -> Any:
        return specs.NonTensor((), example_data=None)

    def encode(self, batch: Any) -> Any:
        return NonTensorStack(*(NonTensorData(value) for value in batch))

    def decode(self, value: Any) -> Any:
        return value.tolist()


def _dtype(leaf: Leaf) -> torch.dtype:
    return torch.from_numpy(np.empty(0, leaf.dtype)).dtype


def _paths(space: Space, path: Key) -> Iterator[Key]:
    parts = children(space)
    if parts is None:
        yield path
    for key, part in parts or ():
        yield from _paths(part, (*path, str(key)))


def _is_picture(space: Space) -> bool:
    if not isinstance(space, spaces.Box) or len(space.shape) != 3 or space.shape[2] != 3:
        return False
    return bool(np.all(space.low == 0) and np.all(space.high == 255))
