"""What TorchRL's adapter reads from a tensordict and writes to one, and the case of one agent."""

from __future__ import annotations

from collections import Counter
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import Composite, Unbounded
from torchrl.envs import EnvBase

from envloom._batch.vec_env import VecEnv
from envloom._data.layout import Array, Space
from envloom._util.errors import UsageError
from envloom.adapters._stepper import Options, Resets, Seeds, Stepper
from envloom.adapters._torchrl_specs import Codec, Key, codecs_by_key, composite

DONE_KEYS = ("done", "terminated", "truncated")


class Entries:
    """Moves the batch for the adapter ``env``, and lays the results out as a tensordict.

    Attributes:
        flag_names: The entries at the root that have a bool for each env.
    """

    def __init__(self, resets: Resets, num_envs: int) -> None:
        self.resets, self.num_envs, settings = resets, num_envs, resets.settings
        self.device = torch.device(settings["device"] if settings["array"] == "torch" else "cpu")
        has_faults = settings.get("on_fault") == "restart"
        self.flag_names = (*DONE_KEYS, "fault") if has_faults else DONE_KEYS
        self._reserved = ["reward", "next", "_reset", "_step", *self.flag_names]

    def specs(self) -> tuple[Composite, Composite, Composite]:
        """Those of the observations, the actions and the rewards."""
        raise NotImplementedError

    def nested_done_specs(self) -> dict[str, Composite]:
        """Those of the flags that are not at the root."""
        return {}

    def reset(
        self,
        env: EnvBase,
        data: TensorDictBase | None,
        seeds: Seeds | None,
        options: Options | None,
    ) -> TensorDictBase:
        """Resets the envs that ``data`` selects."""
        raise NotImplementedError

    def step(self, env: EnvBase, data: TensorDictBase, ids: Array | None) -> TensorDictBase:
        """Steps these envs. Each of the others has no reward, and keeps its flags if it ended."""
        raise NotImplementedError

    def _tensordict(self, entries: dict[Any, Any], columns: dict[str, Array]) -> TensorDictBase:
        """``columns`` have one value for each env."""
        entries |= {name: torch.from_numpy(column[:, None]) for name, column in columns.items()}
        return TensorDict(entries, batch_size=(self.num_envs,), device=self.device)


class OneAgent(Entries):
    """The entries of ``GymEnv``."""

    def __init__(self, envs: VecEnv, categorical: bool, space: Space | None) -> None:
        self._stepper = stepper = Stepper(envs, space, keep_tensors=True)
        super().__init__(stepper, envs.num_envs)
        form = categorical, self.device
        self._obs_codecs = codecs_by_key(stepper.observations.layout, "observation", *form)
        self._action_codecs = codecs_by_key(stepper.actions.layout, "action", *form)
        _require_distinct(self._reserved, self._obs_codecs, self._action_codecs)

    def specs(self) -> tuple[Composite, Composite, Composite]:
        size, reward = (self.num_envs,), Composite(reward=Unbounded((1,)))
        return (
            composite(self._obs_codecs).expand(size).to(self.device),
            composite(self._action_codecs).expand(size).to(self.device),
            reward.expand(size).to(self.device),
        )

    def reset(
        self,
        env: EnvBase,
        data: TensorDictBase | None,
        seeds: Seeds | None,
        options: Options | None,
    ) -> TensorDictBase:
        self._stepper.reset(ids_in_mask(data, "_reset"), seeds, options)
        return self._shown({name: np.zeros(self.num_envs, bool) for name in self.flag_names})

    def step(self, env: EnvBase, data: TensorDictBase, ids: Array | None) -> TensorDictBase:
        stepper, names = self._stepper, ("reward", *self.flag_names)
        leaves = [codec.decode(action_in(data, key)) for key, codec in self._action_codecs]
        actions = stepper.actions.layout.join(leaves)
        if ids is None:
            step = stepper.step(actions)
            return self._shown({name: getattr(step, name) for name in names})
        latest, ended = stepper.observe(), stepper.ended()
        columns = {name: getattr(latest, name) & ended for name in self.flag_names}
        columns["reward"] = np.zeros(self.num_envs, np.float32)
        if len(ids):
            step = stepper.step(actions, ids)
            for name in names:
                columns[name][ids] = getattr(step, name)
        return self._shown(columns)

    def _shown(self, columns: dict[str, Array]) -> TensorDictBase:
        """Every env's present observation, together with these columns."""
        leaves = self._stepper.observations.layout.split(self._stepper.obs())
        pairs = zip(self._obs_codecs, leaves, strict=True)
        return self._tensordict({key: codec.encode(leaf) for (key, codec), leaf in pairs}, columns)


def action_in(data: TensorDictBase, key: Key) -> Any:
    if (value := data.get(key, None)) is None:
        raise UsageError(f"the tensordict has no action under {'.'.join(key)!r}")
    return value


def ids_in_mask(tensordict: TensorDictBase | None, key: str) -> Array | None:
    """The envs that TorchRL's mask under this key selects, or ``None`` if there is no mask."""
    mask = None if tensordict is None else tensordict.get(key, None)
    return None if mask is None else np.flatnonzero(mask.numpy(force=True))


def _require_distinct(reserved: list[str], *groups: list[tuple[Key, Codec]]) -> None:
    """Observations, actions and TorchRL's own entries share one tensordict, so keys must differ."""
    counts = Counter(reserved)
    for group in groups:
        counts.update({key[0] for key, _ in group})
    for name, count in counts.items():
        if count > 1:
            raise UsageError(
                f"the key {name!r} would stand for two things in one tensordict: rename it in the "
                "env's Dict space, with a wrapper or a transform"
            )
