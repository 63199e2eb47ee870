"""The adapter that makes a batch a TorchRL ``EnvBase``."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from tensordict import TensorDictBase
from torchrl.data import Composite
from torchrl.envs import EnvBase

from envloom._batch.vec_env import VecEnv
from envloom._data import seeds as seeding
from envloom._data.layout import Array
from envloom._multi.multi_env import MultiEnv
from envloom._util.errors import UsageError
from envloom.adapters import _env_access as access
from envloom.adapters import _references as references
from envloom.adapters._torchrl_entries import Entries, OneAgent, ids_in_mask
from envloom.adapters._torchrl_groups import Groups
from envloom.adapters._torchrl_specs import flag_spec


class TorchRLAdapter(EnvBase):  # type: ignore[misc]
    """What `to_torchrl` returns: an `EnvBase` whose `batch_size` is `[num_envs]`.

    As in `SerialEnv`, any other attribute is a list of the envs' own, and any other method calls
    that of each env and returns a list.

    Attributes:
        batch: The envloom batch.
        num_workers: The number of envs, under `SerialEnv`'s name for it.
    """

    def __init__(
        self, envs: VecEnv | MultiEnv, categorical: bool | None, space: Any, state: bool
    ) -> None:
        entries: Entries
        if isinstance(envs, MultiEnv):
            entries = Groups(envs, categorical is None or categorical, space, state)
        elif state:
            raise UsageError("return_state needs a batch from make_multi")
        else:
            entries = OneAgent(envs, bool(categorical), space)
        count, resets = envs.num_envs, entries.resets
        super().__init__(device=entries.device, batch_size=(count,))
        self.batch, self.num_workers = envs, count
        self._stepper, self._entries = resets, entries
        observation_spec, self.full_action_spec, self.full_reward_spec = entries.specs()
        flags = {name: flag_spec(count, 1) for name in entries.flag_names}
        if "fault" in flags:
            observation_spec["fault"] = flags.pop("fault").to(self.device)
        self.observation_spec = observation_spec
        nested = entries.nested_done_specs()
        self._leftovers = [(name, "_neg_step") for name in nested]
        self.full_done_spec = Composite(flags | nested, shape=self.batch_size, device=self.device)
        self._render_mode = access.first_attr(envs, "render_mode", None)
        resets.delay_resets()
        self.is_closed = False

    @property
    def group_map(self) -> dict[str, list[Any]]:
        """The agents of each group, in the order of its agent axis. Only for several agents."""
        if not isinstance(self.batch, MultiEnv):
            raise AttributeError("a batch from make_vec has no group_map")
        return self.batch.groups

    def set_seed(self, seed: int | None = None, static_seed: bool = False) -> int | None:
        """Resets every env with a seed, as `SerialEnv` does.

        Args:
            seed: The seed of env 0. Each later env's is drawn from the one before.
            static_seed: If true, every env gets `seed` itself.

        Returns:
            The next seed in that chain.
        """
        seeds, seed = self._seed_chain(seed, static_seed)
        self._entries.reset(self, None, seeds, None)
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

    def _post_step_mdp_hooks(self, *pair: TensorDictBase) -> tuple[TensorDictBase, ...]:
        """TorchRL's ``break_when_all_done`` leaves a key in each group, and then fails on it."""
        for key in self._leftovers:
            for tensordict in pair:
                tensordict.pop(key, None)
        return pair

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
        return self._entries.reset(self, tensordict, seeds, each_options)

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        ids = ids_in_mask(tensordict, "_step")
        if np.count_nonzero(ended := self._stepper.ended()):
            # A transform such as FrameSkipTransform repeats a step without looking for an end. An
            # ended env sits those repeats out. But a caller who was shown the end has missed a
            # reset, and would go on to collect rows that are no transitions.
            asked = _mask(tensordict, "_step", True)
            _refuse_to_step(ended & asked & _mask(tensordict, "done", False))
            ids = np.flatnonzero(asked & ~ended)
        return self._entries.step(self, tensordict, ids)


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
