"""Maps Gymnasium spaces to TorchRL specs, with the keys and encodings that ``GymEnv`` uses."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from tensordict import NonTensorData, NonTensorStack
from torchrl import data as specs

from envloom._data.layout import Array, Layout, Leaf, Space, children
from envloom._data.trees import Objects, lay_out
from envloom._util.errors import UsageError

Key = tuple[str, ...]


def codecs_by_key(
    layout: Layout, name: str, categorical: bool, device: torch.device
) -> list[tuple[Key, Codec]]:
    """The tensordict key and the codec of each leaf of a space.

    Args:
        name: ``"observation"`` or ``"action"``. A Dict's entries lie at the root of the tensordict,
            and any other space under this name.
        categorical: Discrete values are indices, and not one-hot.
        device: Where the tensors will be, which decides whether they can be float64.
    """
    space = layout.space
    if not isinstance(space, spaces.Dict):
        keys = _keys(space, ("pixels" if name == "observation" and _is_picture(space) else name,))
    else:
        keys = _keys(space, ())
        if name == "observation" and name not in space.spaces:
            keys = [(name, *key[1:]) if key[0] == "state" else key for key in keys]
    return [
        (key, _codec(leaf, categorical, device))
        for key, leaf in zip(keys, layout.leaves, strict=True)
    ]


def codecs_under(
    layout: Layout, name: str, categorical: bool, device: torch.device
) -> list[tuple[Key, Codec]]:
    """As ``codecs_by_key``, but all lies under ``name``, as in ``PettingZooWrapper``."""
    pairs = zip(_keys(layout.space, (name,)), layout.leaves, strict=True)
    return [(key, _codec(leaf, categorical, device)) for key, leaf in pairs]


def composite(codecs: list[tuple[Key, Codec]]) -> Any:
    """The spec of one env's or one agent's entries."""
    spec = specs.Composite()
    for key, codec in codecs:
        spec[key] = codec.spec()
    return spec


def flag_spec(*shape: int) -> Any:
    return specs.Categorical(2, torch.Size(shape), dtype=torch.bool)


def mask_shape(layout: Layout) -> tuple[int, ...] | None:
    """The shape of one agent's action mask, or ``None`` if TorchRL cannot mask these actions."""
    if not isinstance(layout.space, spaces.Discrete | spaces.MultiDiscrete):
        return None
    return tuple(_OneHot(layout.leaves[0], torch.device("cpu")).spec().shape)


def _codec(leaf: Leaf, categorical: bool, device: torch.device) -> Codec:
    if isinstance(leaf.space, spaces.Discrete | spaces.MultiDiscrete):
        return (_Indices if categorical else _OneHot)(leaf, device)
    return (_Objects if leaf.shapeless else Codec)(leaf, device)


class Codec:
    """Converts batches of one leaf to TorchRL's form (``encode``) and back (``decode``).

    This base class serves Box and MultiBinary, where the only change is that TorchRL gives a
    scalar the shape ``[1]``.
    """

    def __init__(self, leaf: Leaf, device: torch.device) -> None:
        self.leaf, self._device = leaf, device

    def spec(self) -> Any:
        """The TorchRL spec of one env's value."""
        space: Any = self.leaf.space
        shape, dtype = torch.Size(self.leaf.shape or (1,)), _dtype(self.leaf, self._device)
        if isinstance(space, spaces.MultiBinary):
            return specs.Binary(shape[-1], shape, dtype=dtype)
        if np.isinf(space.low).all() and np.isinf(space.high).all():
            return specs.Unbounded(shape, dtype=dtype)
        low, high = (
            torch.from_numpy(bound.copy()).to(dtype).reshape(shape)
            for bound in (space.low, space.high)
        )
        return specs.Bounded(low, high, shape, dtype=dtype)

    def encode(self, batch: Any) -> Any:
        tensor = torch.as_tensor(batch)
        return tensor if self.leaf.shape else tensor.unsqueeze(1)

    def decode(self, value: Any) -> Any:
        return value if self.leaf.shape or value.ndim != 2 else value.squeeze(1)

    def spread(self, batch: Any, cells: Array, shape: tuple[int, int]) -> Any:
        """Encodes rows into these flat cells of ``shape``. The other cells get a blank."""
        rows, size = self.encode(batch), shape[0] * shape[1]
        if len(cells) < size:
            filled = self._blank.to(rows).expand(size, *rows.shape[1:]).clone()
            filled[cells] = rows
            rows = filled
        return rows.unflatten(0, shape)

    def gather(self, value: Any, cells: Array) -> Any:
        """Decodes these flat cells of the first two axes."""
        return self.decode(value.flatten(0, 1)[cells])

    @functools.cached_property
    def _blank(self) -> Any:
        """One row with the value in the space that is nearest to 0, or with its first choice."""
        space: Any = self.leaf.space
        row = np.zeros((1, *self.leaf.shape), self.leaf.dtype)
        if isinstance(space, spaces.Box):
            return self.encode(row.clip(space.low, space.high))
        return self.encode(row + np.asarray(getattr(space, "start", 0), row.dtype))


class _Indices(Codec):
    """Discrete values as indices. TorchRL counts from 0, whatever the space's ``start`` is."""

    def __init__(self, leaf: Leaf, device: torch.device) -> None:
        super().__init__(leaf, device)
        space: Any = leaf.space
        counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
        self._counts = np.asarray(counts, np.int64)
        self._equal_counts = len(np.unique(self._counts)) == 1
        self._start = torch.tensor(space.start) if np.any(space.start) else None

    def spec(self) -> Any:
        shape, dtype = torch.Size(self.leaf.shape), _dtype(self.leaf, self._device)
        if self._equal_counts:
            return specs.Categorical(int(self._counts.max()), shape, dtype=dtype)
        return specs.MultiCategorical(torch.tensor(self._counts), shape, dtype=dtype)

    def encode(self, batch: Any) -> Any:
        tensor = torch.as_tensor(batch)
        return tensor if self._start is None else tensor - self._start.to(tensor.device)

    def decode(self, value: Any) -> Any:
        return value if self._start is None else value + self._start.to(value.device)


class _OneHot(_Indices):
    """Discrete values as one-hot vectors, joined end to end if their lengths differ."""

    def __init__(self, leaf: Leaf, device: torch.device) -> None:
        super().__init__(leaf, device)
        self._sizes: list[int] = self._counts.ravel().tolist()
        shape = (*leaf.shape, self._sizes[0]) if self._equal_counts else (sum(self._sizes),)
        self._shape = torch.Size(shape)

    def spec(self) -> Any:
        if self._equal_counts:
            return specs.OneHot(self._sizes[0], self._shape, dtype=torch.int64)
        return specs.MultiOneHot(self._sizes, self._shape, dtype=torch.int64)

    def encode(self, batch: Any) -> Any:
        indices, one_hot = super().encode(batch).long(), torch.nn.functional.one_hot
        if self._equal_counts:
            return one_hot(indices, self._sizes[0])
        return torch.cat(list(map(one_hot, indices.flatten(1).unbind(1), self._sizes)), 1)

    def decode(self, value: Any) -> Any:
        if value.shape[1:] == self._shape:
            if self._equal_counts:
                value = self._index(value)
            else:
                parts = [self._index(part) for part in value.split(self._sizes, 1)]
                value = torch.stack(parts, 1).reshape(-1, *self.leaf.shape)
        elif value.shape[1:] != self.leaf.shape:  # indices have another shape, and are accepted
            raise UsageError(
                f"{self.leaf.name} must be one-hot, with shape {tuple(self._shape)} for each env, "
                f"got {tuple(value.shape[1:])}"
            )
        return super().decode(value)

    def _index(self, flags: torch.Tensor) -> torch.Tensor:
        """As in TorchRL, the largest entry is the choice, so scores work as well as one-hot."""
        if flags.is_floating_point() and flags.isnan().any():
            raise UsageError(f"{self.leaf.name} must not hold NaN")
        return (flags.byte() if flags.dtype == torch.bool else flags).argmax(-1)


class _Objects(Codec):
    """Values with no fixed shape, such as text, as non-tensor data."""

    def spec(self) -> Any:
        return specs.NonTensor((), example_data=None)

    def encode(self, batch: Any) -> Any:
        return NonTensorStack(*(NonTensorData(value) for value in batch))

    def decode(self, value: Any) -> Any:
        return value.tolist()

    def spread(self, batch: Any, cells: Array, shape: tuple[int, int]) -> Any:
        return NonTensorStack(*map(self.encode, lay_out(Objects(batch), shape, cells)))

    def gather(self, value: Any, cells: Array) -> Any:
        flat = [item for row in value.tolist() for item in row]
        return [flat[cell] for cell in cells]


def _dtype(leaf: Leaf, device: torch.device) -> torch.dtype:
    """MPS has no float64, and the batch gives float32 there."""
    dtype = torch.from_numpy(np.empty(0, leaf.dtype)).dtype
    return torch.float32 if dtype == torch.float64 and device.type == "mps" else dtype


def _keys(space: Space, prefix: Key) -> list[Key]:
    parts = children(space)
    if parts is None:
        return [prefix]
    return [key for name, part in parts for key in _keys(part, (*prefix, str(name)))]


def _is_picture(space: Space) -> bool:
    if not isinstance(space, spaces.Box) or len(space.shape) != 3 or space.shape[2] != 3:
        return False
    return bool(np.all(space.low == 0) and np.all(space.high == 255))
