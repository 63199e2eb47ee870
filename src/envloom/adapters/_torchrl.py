"""A batch as a TorchRL ``EnvBase``."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

from envloom._batch.vec_env import VecEnv
from envloom._data import seeds as seeding
from envloom._data.layout import Array, Layout, Space
from envloom._util.errors import UsageError
from envloom.adapters._bridge import Bridge
from envloom.adapters._specs import Codec, Key, codecs_of, keys_of

_FLAGS = ("done", "terminated", "truncated")


class TorchRLAdapter(EnvBase):  # type: ignore[misc]
    """Made by ``to_torchrl``. Its ``batch_size`` is ``[num_envs]``.

    Attributes:
        batch: The envloom batch.
    """

    def __init__(self, envs: VecEnv, categorical: bool, space: Space | None) -> None:
        bridge = Bridge(envs, space, keep_tensors=True)
        settings, count = bridge.settings, envs.num_envs
        device = settings["device"] if settings["array"] == "torch" else "cpu"
        super().__init__(device=device, batch_size=(count,))
        self.batch, self._bridge = envs, bridge
        self._has_faults = settings.get("on_fault") == "restart"
        self._action_layout = Layout(envs.single_action_space, "action")
        self._obs_codecs = _keyed(bridge.observations.layout, "observation", categorical)
        self._action_codecs = _keyed(self._action_layout, "action", categorical)
        own = ["reward", "next", "_reset", "_step", *_FLAGS, *["fault"] * self._has_faults]
        _require_distinct(own, self._obs_codecs, self._action_codecs)

        flag = Categorical(2, (count, 1), dtype=torch.bool)
        observation_spec = self._composite(self._obs_codecs)
        if self._has_faults:
            observation_spec["fault"] = flag.clone()
        self.observation_spec = observation_spec
        self.full_action_spec = self._composite(self._action_codecs)
        self.reward_spec = Unbounded((count, 1), device=self.device)
        flags = {name: flag.clone() for name in _FLAGS}
        self.full_done_spec = Composite(flags, shape=self.batch_size, device=self.device)
        bridge.delay_resets()
        self.is_closed = False

    def set_seed(self, seed: int | None = None, static_seed: bool = False) -> int | None:
        """As ``SerialEnv``: resets each env with a seed drawn from the last, and gives the next."""
        seeds, seed = self._seed_chain(seed, static_seed)
        self._bridge.reset(None, seeds)
        return seed

    def close(self, *, raise_if_closed: bool = True) -> None:
        self.is_closed = True
        self.batch.close()

    def __del__(self) -> None:
        """``EnvBase`` would close the batch, which its maker may still hold."""

    def _set_seed(self, seed: int | None) -> None:
        """``EnvBase.set_seed`` calls this, and is then of use only for the next seed."""

    def _seed_chain(self, seed: int | None, static: bool) -> tuple[list[int | None], int | None]:
        seeds: list[int | None] = []
        seed = None if seed is None else seeding.checked(seed)
        for _ in range(self.batch.num_envs):
            seeds.append(seed)
            seed = super().set_seed(seed, static)
        return seeds, seed

    def _reset(
        self,
        tensordict: TensorDictBase | None = None,
        *,
        seed: int | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> TensorDictBase:
        ids = self._chosen(tensordict, "_reset")
        listed = (self._bridge.every if ids is None else ids).tolist()
        if len(listed) < self.batch.num_envs:
            self._bridge.latest()  # raises unless the others have an observation to show
        seeds = None
        if seed is not None:
            chain, _ = self._seed_chain(seed, False)
            seeds = [chain[i] for i in listed]
        self._bridge.reset(ids, seeds, [options] * len(listed))
        names = (*_FLAGS, "fault") if self._has_faults else _FLAGS
        return self._data({name: np.zeros(self.batch.num_envs, bool) for name in names})

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        bridge, ids = self._bridge, self._chosen(tensordict, "_step")
        ended = bridge.ended()
        if np.count_nonzero(ended if ids is None else ended[ids]):
            stray = next(i for i in (bridge.every if ids is None else ids) if ended[i])
            raise UsageError(
                f"env {stray} has finished its episode: reset it, or use step_and_maybe_reset"
            )
        leaves = []
        for key, codec in self._action_codecs:
            value = tensordict.get(key, None)
            if value is None:
                raise UsageError(f"the tensordict has no action under {'.'.join(key)!r}")
            leaves.append(codec.decode(value))
        step = bridge.step(self._action_layout.join(leaves), ids)
        names = ("reward", *_FLAGS, "fault") if self._has_faults else ("reward", *_FLAGS)
        columns = {name: getattr(step, name) for name in names}
        if ids is not None:  # the others keep their flags, and earn nothing
            latest = bridge.observe()
            for name, values in columns.items():
                kept = getattr(latest, name)
                columns[name] = np.zeros_like(kept) if name == "reward" else kept & ended
                columns[name][ids] = values
        return self._data(columns)

    def _chosen(self, tensordict: TensorDictBase | None, key: str) -> Array | None:
        mask = None if tensordict is None else tensordict.get(key, None)
        return None if mask is None else np.flatnonzero(mask.numpy(force=True))

    def _data(self, columns: dict[str, Array]) -> TensorDictBase:
        """What every env shows now, and these columns of one value per env."""
        data: dict[Any, Any] = {name: torch.from_numpy(c[:, None]) for name, c in columns.items()}
        leaves = self._bridge.observations.layout.split(self._bridge.obs())
        for (key, codec), leaf in zip(self._obs_codecs, leaves, strict=True):
            data[key] = codec.encode(leaf)
        return TensorDict(data, batch_size=self.batch_size, device=self.device)

    def _composite(self, codecs: list[tuple[Key, Codec]]) -> Composite:
        spec = Composite()
        for key, codec in codecs:
            spec[key] = codec.spec()
        return spec.expand(self.batch_size).to(self.device)


def _keyed(layout: Layout, name: str, categorical: bool) -> list[tuple[Key, Codec]]:
    return list(zip(keys_of(layout.space, name), codecs_of(layout, categorical), strict=True))


def _require_distinct(own: list[str], *groups: list[tuple[Key, Codec]]) -> None:
    """Observations, actions and TorchRL's own entries share one tensordict."""
    counts = Counter(own)
    for group in groups:
        counts.update({key[0] for key, _ in group})
    for name, count in counts.items():
        if count > 1:
            raise UsageError(
                f"the key {name!r} would stand for two things in one tensordict: rename it in the "
                "env's Dict space, with a wrapper or a transform"
            )
