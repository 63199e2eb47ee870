"""``make_splits``: batches for training, validation and test, on levels that do not overlap."""

from __future__ import annotations

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Self

from envloom._errors import UsageError
from envloom._make import Source, make_vec, positive, prepare
from envloom._vec_env import VecEnv


def make_splits(
    env: Source | Sequence[Source],
    num_envs: int | None = 8,
    *,
    train: int = 1024,
    valid: int = 128,
    test: int = 128,
    **arguments: Any,
) -> Splits:
    """Three batches on consecutive ranges of levels from 0. Each is built when it is first used.

    Args:
        env: As for ``make_vec``.
        num_envs: The size of each batch.
        train: The number of training levels; likewise ``valid`` and ``test``.
        arguments: Any others of ``make_vec``, such as ``seed`` or ``transform``, for all three.
    """
    if "levels" in arguments:
        raise UsageError(
            "make_splits sets the levels itself: give train=, valid= and test= instead"
        )
    if isinstance(arguments.get("wrappers"), Iterator):
        arguments["wrappers"] = tuple(arguments["wrappers"])  # it is read three times
    given = inspect.signature(make_vec).bind(env, num_envs, **arguments)
    given.apply_defaults()
    sizes = {"train": train, "valid": valid, "test": test}
    edges = [0, *itertools.accumulate(positive(size, name) for name, size in sizes.items())]
    levels = dict(zip(sizes, itertools.starmap(range, itertools.pairwise(edges)), strict=True))
    # A mistake shows now, not at the first test, days later.
    builders = {name: prepare({**given.arguments, "levels": own}) for name, own in levels.items()}
    return Splits(builders, levels)


class Splits:
    """Made by ``make_splits``.

    Attributes:
        levels: The range of each split: ``levels["test"]``.
    """

    __module__ = "envloom"

    def __init__(self, builders: dict[str, Callable[[], VecEnv]], levels: dict[str, range]) -> None:
        """Not for users: call ``make_splits``."""
        self.levels: Mapping[str, range] = MappingProxyType(levels)
        self._builders = builders
        self._built: dict[str, VecEnv] = {}
        self._closed = False

    @property
    def train(self) -> VecEnv:
        return self._batch("train")

    @property
    def valid(self) -> VecEnv:
        return self._batch("valid")

    @property
    def test(self) -> VecEnv:
        return self._batch("test")

    @property
    def obs_shape(self) -> Any:
        """As on ``VecEnv``. It builds ``train`` if no split has been built."""
        return self._any().obs_shape

    @property
    def action_size(self) -> int | None:
        """As on ``VecEnv``. It builds ``train`` if no split has been built."""
        return self._any().action_size

    def close(self) -> None:
        """Closes the splits that were built. A second call does nothing."""
        self._closed = True
        with contextlib.ExitStack() as stack:  # all of them, even if one is interrupted
            for batch in self._built.values():
                stack.callback(batch.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Splits({', '.join(f'{name}={levels}' for name, levels in self.levels.items())})"

    def _any(self) -> VecEnv:
        return next(iter(self._built.values())) if self._built else self.train

    def _batch(self, name: str) -> VecEnv:
        if name not in self._built:
            if self._closed:
                raise UsageError("the splits have been closed")
            self._built[name] = self._builders[name]()
        return self._built[name]
