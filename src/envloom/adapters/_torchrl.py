"""The adapter that makes a batch a TorchRL ``EnvBase``."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

from envloom._batch.vec_env import VecEnv
from envloom._data import seeds as seeding
from envloom._data.layout import Array, Space
from envloom._util.errors import UsageError
from envloom.adapters import _env_access as access
from envloom.adapters import _references as references
from envloom.adapters._stepper import Stepper
from envloom.adapters._torchrl_specs import Codec, Key, codecs_by_key

_DONE_KEYS = ("done", "terminated", "truncated")


class TorchRLAdapter(EnvBase):  # type: ignore[misc]
    """What `to_torchrl` returns: an `EnvBase` whose `batch_size` is `[num_envs]`.

    As in `SerialEnv`, any other attribute is a list of the envs' own, and any other method calls
    that of each env and returns a list.

    Attributes:
        batch: The envloom batch.
        num_workers: The number of envs, under `SerialEnv`'s name for it.
    """

    def __init__(self, envs: VecEnv, categorical: bool, space: Space | None) -> None:
        stepper = Stepper(envs, space, keep_tensors=True)
        settings, count = stepper.settings, envs.num_envs
        device = settings["device"] if settings["array"] == "torch" else "cpu"
        super().__init__(device=device, batch_size=(count,))
        self.batch, self._stepper, self.num_workers = envs, stepper, count
        has_faults = settings.get("on_fault") == "restart"
        self._flag_names = (*_DONE_KEYS, "fault") if has_faults else _DONE_KEYS
        form = categorical, self.device
        self._obs_codecs = codecs_by_key(stepper.observations.layout, "observation", *form)
        self._action_codecs = codecs_by_key(stepper.actions.layout, "action", *form)
        reserved = ["reward", "next", "_reset", "_step", *self._flag_names]
        _require_distinct(reserved, self._obs_codecs, self._action_codecs)

        flag = Categorical(2, (count, 1), dtype=torch.bool)
        observation_spec = self._composite(self._obs_codecs)
        if has_faults:
            observation_spec["fault"] = flag.clone()
        self.observation_spec = observation_spec
        self.full_action_spec = self._composite(self._action_codecs)
        self.reward_spec = Unbounded((count, 1), device=self.device)
        flags = {name: flag.clone() for name in _DONE_KEYS}
        self.full_done_spec = Composite(flags, shape=self.batch_size, device=self.device)
        self._render_mode = access.first_attr(envs, "render_mode", None)
        stepper.delay_resets()
        self.is_closed = False

    def set_seed(self, seed: int | None = None, static_seed: bool = False) -> int | None:
        """Resets every env with a seed, as `SerialEnv` does.

        Args:
            seed: The seed of env 0. Each later env's is drawn from the one before.
            static_seed: If true, every env gets `seed` itself.

        Returns:
            The next seed in that chain.
        """
        seeds, seed = self._seed_chain(seed, static_seed)
        self._stepper.reset(None, seeds, None)
        return seed

    def step(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Steps the envs, and writes the results under `"next"`.

        Args:
            tensordict: The actions, and optionally the mask `"_step"` of the envs to step.

        Raises:
            UsageError: One of those envs has finished its episode, and was not reset.
        """
        if np.count_nonzero(ended := self._stepper.ended()):
            _refuse_to_step(ended & _mask(tensordict, "_step", True))
        stepped: TensorDictBase = super().step(tensordict)
        return stepped

    def render(self) -> list[Any]:
        """Returns the result of each env's `render()`, or a picture if it has no `render_mode`."""
        self._stepper.warn_if_held_back("render")
        return access.render(self.batch, self._render_mode)

    def close(self, *, raise_if_closed: bool = True) -> None:
        """Closes the batch. A second call does nothing, whatever `raise_if_closed` is."""
        self.is_closed = True
        self.batch.close()

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or hasattr(type(self), name) or "batch" not in vars(self):
                raise
        try:
            values = references.read(self.batch, name, list(range(self.batch.num_envs)))
        except UsageError as error:  # TorchRL probes for names, also in a closed or served batch.
            raise AttributeError(f"{name!r} cannot be read from the envs: {error}") from None
        self._stepper.warn_if_held_back(name)
        if isinstance(values[0], references.Method):
            return lambda *args, **kwargs: access.call(self.batch, name, args, kwargs, None)
        return values

    def __del__(self) -> None:
        """Does nothing. ``EnvBase`` would close the batch, which the user may still hold."""

    def _set_seed(self, seed: int | None) -> None:
        """Does nothing, so that ``EnvBase.set_seed``, which calls it, just draws the next seed."""

    def _seed_chain(self, seed: int | None, static: bool) -> tuple[list[int | None], int | None]:
        """A seed for each env, and the one that follows them."""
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
        list_of_kwargs: Sequence[Mapping[str, Any]] | None = None,
    ) -> TensorDictBase:
        count = self.batch.num_envs
        seeds = None if seed is None else self._seed_chain(seed, False)[0]
        each_options = [options] * count
        if list_of_kwargs is not None:
            names = {name for own in list_of_kwargs for name in own}
            if len(list_of_kwargs) != count or names - {"seed", "options"}:
                raise UsageError(
                    f"list_of_kwargs must be {count} dicts with a seed or options, got "
                    f"{list_of_kwargs!r:.80}"
                )
            seeds = seeds or [own.get("seed") for own in list_of_kwargs]
            each_options = [options or own.get("options") for own in list_of_kwargs]
        self._stepper.reset(_ids_in_mask(tensordict, "_reset"), seeds, each_options)
        return self._with_observations({name: np.zeros(count, bool) for name in self._flag_names})

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        stepper, ids = self._stepper, _ids_in_mask(tensordict, "_step")
        if np.count_nonzero(ended := stepper.ended()):
            # A transform such as FrameSkipTransform repeats a step without looking for an end. An
            # ended env sits those repeats out. But a caller who was shown the end has missed a
            # reset, and would go on to collect rows that are no transitions.
            asked = _mask(tensordict, "_step", True)
            _refuse_to_step(ended & asked & _mask(tensordict, "done", False))
            ids = np.flatnonzero(asked & ~ended)
        leaves = []
        for key, codec in self._action_codecs:
            value = tensordict.get(key, None)
            if value is None:
                raise UsageError(f"the tensordict has no action under {'.'.join(key)!r}")
            leaves.append(codec.decode(value))
        actions, names = stepper.actions.layout.join(leaves), ("reward", *self._flag_names)
        if ids is None:
            step = stepper.step(actions)
            return self._with_observations({name: getattr(step, name) for name in names})
        # An env that does not step has no reward, and keeps its flags if it has ended.
        latest = stepper.observe()
        columns = {name: getattr(latest, name) & ended for name in self._flag_names}
        columns["reward"] = np.zeros(len(ended), np.float32)
        if len(ids):
            step = stepper.step(actions, ids)
            for name in names:
                columns[name][ids] = getattr(step, name)
        return self._with_observations(columns)

    def _with_observations(self, columns: dict[str, Array]) -> TensorDictBase:
        """Every env's present observation, together with these columns of one value per env."""
        data: dict[Any, Any] = {name: torch.from_numpy(c[:, None]) for name, c in columns.items()}
        leaves = self._stepper.observations.layout.split(self._stepper.obs())
        for (key, codec), leaf in zip(self._obs_codecs, leaves, strict=True):
            data[key] = codec.encode(leaf)
        return TensorDict(data, batch_size=self.batch_size, device=self.device)

    def _composite(self, codecs: list[tuple[Key, Codec]]) -> Composite:
        spec = Composite()
        for key, codec in codecs:
            spec[key] = codec.spec()
        return spec.expand(self.batch_size).to(self.device)


def _ids_in_mask(tensordict: TensorDictBase | None, key: str) -> Array | None:
    """The envs that TorchRL's mask under this key selects, or ``None`` if there is no mask."""
    mask = None if tensordict is None else tensordict.get(key, None)
    return None if mask is None else np.flatnonzero(mask.numpy(force=True))


def _mask(tensordict: TensorDictBase, key: str, default: bool) -> Array:
    """A bool for each env: the entry under this key, or else ``default``."""
    mask = tensordict.get(key, None)
    return np.full(len(tensordict), default) if mask is None else mask.numpy(force=True).ravel()


def _refuse_to_step(finished: Array) -> None:
    if finished.any():
        raise UsageError(
            f"env {finished.argmax()} has finished its episode: reset it, or use "
            "step_and_maybe_reset"
        )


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
