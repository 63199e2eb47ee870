"""Counts each call's rows in the statistics, and normalises them."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np
from gymnasium import spaces

from envloom._data.layout import Array, Layout, Space, children
from envloom._data.normalize.columns import NormalizedRows, RawColumns
from envloom._data.normalize.normalizer import Normalizer, statistics_of
from envloom._data.normalize.settings import Normalize, chosen_leaves
from envloom._data.normalize.statistics import ACTED_ON, RETURN, STEPPED, Statistics
from envloom._data.rows import DONE, Rows
from envloom._util.errors import UsageError


def checked_normalize(given: Any) -> Normalize | Normalizer | None:
    if isinstance(given, Normalizer) and not given.is_frozen:
        raise UsageError(
            "a normalizer is updated by its own batch alone: pass envs.normalizer.frozen()"
        )
    if given is not None and not isinstance(given, Normalize | Normalizer):
        raise UsageError(
            f"normalize must be envloom.Normalize(...) or envs.normalizer.frozen(), got "
            f"{given!r:.80}"
        )
    return given


class Scaling(Protocol):
    """What a batch needs of a ``Scaler``, or of the one for several agents."""

    normalizer: Any
    layout: Layout
    raw: RawColumns

    def moved(self, rows: Rows, keys: Array | None) -> Rows: ...
    def placed(self, rows: Rows, keys: Array | None, returns: Any = 0) -> Rows: ...
    def returns_of(self, keys: Array | None) -> list[Any]: ...
    def paused(self) -> contextlib.AbstractContextManager[None]: ...
    def describe(self) -> dict[str, Any]: ...
    def state(self) -> dict[str, Any] | None: ...
    def loader(self, state: Any) -> Callable[[], None]: ...


class Scaler:
    """Normalises the rows of one batch. It needs only rows, and knows nothing of envs.

    Args:
        layout: That of the raw observations.
        size: The number of discounted returns to keep, which is one for each env.

    Attributes:
        layout: That of the normalised observations.
        raw: Finds the raw values in the rows that this makes.
    """

    def __init__(self, given: Normalize | Normalizer, layout: Layout, size: int) -> None:
        if isinstance(given, Normalize):
            given = Normalizer(Statistics(given, layout), is_frozen=False)
        self.normalizer, self._statistics = given, statistics_of(given)
        self._settings, self._counts = given.settings, not given.is_frozen
        leaves = chosen_leaves(self._settings, layout)
        ours = {layout.leaves[i].name: layout.leaves[i].shape for i in leaves}
        theirs = {x: self._statistics.moments[x].mean.shape for x in self._statistics.leaves}
        if ours != theirs:
            raise UsageError(f"the frozen normalizer is for {theirs}, but this batch has {ours}")
        self._leaves = list(zip(ours, leaves, strict=True))
        self.raw = RawColumns(layout, leaves)
        self.layout = _normalized_layout(layout, leaves, self._settings.clip)
        self._returns, self._gamma = np.zeros(size), np.array(self._settings.gamma)

    def moved(self, rows: Rows, keys: Array | None) -> Rows:
        """Counts the rows of a step or a reset, and returns them normalised.

        Args:
            keys: For each row, which discounted return it belongs to. ``None`` means all in order.
        """
        any_flag = bool(np.count_nonzero(rows.flags))
        if self._counts and len(rows.flags):
            self._count(rows, keys, any_flag)
        return self._normalized(rows, any_flag)

    def placed(self, rows: Rows, keys: Array | None, returns: Any = 0) -> Rows:
        """Normalises rows that were made elsewhere or earlier, and counts nothing.

        Their ``prev_obs`` is normalised too, and their discounted returns become ``returns``.
        """
        self._returns[... if keys is None else keys] = returns
        normalized = self._normalized(rows, True)
        normalized.prev_obs = self._observations(rows.prev_obs)
        return normalized

    def returns_of(self, keys: Array | None) -> list[float]:
        """These discounted returns, for ``placed`` to put back."""
        returns: list[float] = self._returns[... if keys is None else keys].tolist()
        return returns

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Within the block, rows are normalised but not counted."""
        before, self._counts = self._counts, False
        try:
            yield
        finally:
            self._counts = before

    def describe(self) -> dict[str, Any]:
        described = dataclasses.asdict(self._settings) | {"frozen": self.normalizer.is_frozen}
        keys = self._settings.obs
        return described | {"obs": keys if isinstance(keys, bool) else sorted(keys)}

    def state(self) -> dict[str, Any] | None:
        """For a checkpoint. A frozen view has none, since the statistics are another batch's."""
        if self.normalizer.is_frozen:
            return None
        return {"statistics": self._statistics.state(), "returns": self._returns}

    def loader(self, state: Any) -> Callable[[], None]:
        """Checks a ``state``, and returns the function that puts it in place."""
        if self.normalizer.is_frozen:
            return lambda: None
        moments = self._statistics.parsed(state["statistics"])
        returns = np.array(state["returns"], np.float64).reshape(self._returns.shape)

        def load() -> None:
            self._statistics.moments, self._returns = moments, returns

        return load

    def _count(self, rows: Rows, keys: Array | None, any_flag: bool) -> None:
        statistics, obs = self._statistics, rows.obs
        acted_on: Any = ...
        stepped: Any = ...
        if any_flag:
            acted_on, stepped = ACTED_ON.take(rows.flags), STEPPED.take(rows.flags)
        for name, index in self._leaves:
            statistics.count(name, obs[index][acted_on])
        if self._settings.reward:
            where = ... if keys is None else keys
            returns = self._returns[where] * self._gamma + rows.reward
            statistics.count(RETURN, returns[stepped])
            if any_flag:
                returns[rows.flagged(DONE) | ~stepped] = 0
            self._returns[where] = returns

    def _normalized(self, rows: Rows, any_flag: bool) -> Rows:
        obs = final = self._observations(rows.obs)
        if any_flag and len(ended := rows.auto_reset().nonzero()[0]):
            # The other cells of final_obs are stale, and may hold anything.
            final = list(rows.final_obs)
            for name, index in self._leaves:
                raw, final[index] = final[index], obs[index].copy()
                final[index][ended] = self._statistics.scaled_obs(name, raw.take(ended, 0))
                final.append(raw)
        reward = rows.reward
        if self._settings.reward:
            reward = self._statistics.scaled_reward(reward)
        return NormalizedRows(rows, obs, final, reward)

    def _observations(self, raw: list[Array]) -> list[Array]:
        columns = list(raw)
        for name, index in self._leaves:
            columns[index] = self._statistics.scaled_obs(name, raw[index])
            columns.append(raw[index])
        return columns


def _normalized_layout(layout: Layout, chosen: tuple[int, ...], clip: float) -> Layout:
    bound = np.float32(clip)
    leaves = iter(
        spaces.Box(-bound, bound, leaf.shape) if index in chosen else copy.deepcopy(leaf.space)
        for index, leaf in enumerate(layout.leaves)
    )

    def rebuilt(space: Space) -> Space:
        if (parts := children(space)) is None:
            return next(leaves)
        if isinstance(space, spaces.Dict):  # a list of pairs keeps the order of the keys
            return spaces.Dict([(key, rebuilt(part)) for key, part in parts])
        return spaces.Tuple([rebuilt(part) for _, part in parts])

    return Layout(rebuilt(layout.space), layout.name)
