"""``VecEnv``: a batch of envs. It checks each call whole, and hands out ``Step``s."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Concatenate, ParamSpec, Self, TypeAlias, TypeVar

import numpy as np
from gymnasium.vector.utils import batch_space

from envloom._batch.actions import action_size
from envloom._batch.core import BatchCore
from envloom._batch.env_settings import frozen_argument
from envloom._data import seeds as seeding
from envloom._data.layout import Array, Space
from envloom._data.seeds import Seed
from envloom._data.step import Step
from envloom._runner.operations import Call, CheckAttr, GetAttr, Render, SetAttr
from envloom._state import checkpoint_file
from envloom._util.errors import UsageError

Options: TypeAlias = Mapping[str, Any] | Sequence[Mapping[str, Any] | None] | None
EnvIds: TypeAlias = Any  # a list or range of ints, or an array of any of the three libraries


_P = ParamSpec("_P")
_T = TypeVar("_T")


def _guarded(
    method: Callable[Concatenate[VecEnv, _P], _T],
) -> Callable[Concatenate[VecEnv, _P], _T]:
    """Makes a method one whole call, into which no other thread or signal handler can cut."""

    @functools.wraps(method)
    def call(self: VecEnv, /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        return self._guard.run(lambda: method(self, *args, **kwargs))

    return call


class VecEnv:
    """A batch of envs, made by ``make_vec``. It takes one call at a time.

    A wrong call raises ``UsageError`` before any env moves. A fault of an env raises
    ``EnvError``, unless ``on_fault="restart"``; after that, or after an interrupt, every env needs
    a ``reset`` or a ``load``. After an interrupt it can still be saved.

    Attributes:
        num_envs: The size of the batch.
        single_observation_space: One env's, before ``obs_dtype`` and ``transform``.
        single_action_space: One env's.
        action_size: ``n`` for Discrete, else the number of values in one action; ``None`` if
            actions have no fixed shape.
    """

    def __init__(self, core: BatchCore) -> None:
        """Not for users: call ``make_vec``."""
        self._core, self._session, self._status = core, core.session, core.status
        self._reader, self._checker, self._guard = core.reader, core.checker, core.guard
        self.num_envs = len(core.status.every)
        self.single_observation_space = copy.deepcopy(core.reader.obs_layout.space)
        self.single_action_space = copy.deepcopy(core.reader.action_layout.space)
        self.action_size = action_size(core.reader.action_layout)

    @functools.cached_property
    def observation_space(self) -> Space:
        """The space of a whole batch of observations, as in Gymnasium."""
        return batch_space(self.single_observation_space, self.num_envs)

    @functools.cached_property
    def action_space(self) -> Space:
        """The space of a whole batch of actions, as in Gymnasium."""
        return batch_space(self.single_action_space, self.num_envs)

    @functools.cached_property
    def obs_shape(self) -> Any:
        """One row's shape after ``transform``; nested like the observation, ``None`` if none."""
        return self._reader.obs_shape()

    @property
    def seeds(self) -> list[int | None]:
        """Each env's latest seed; ``None`` for an env that was never given one."""
        return list(self._core.records.seeds.latest)

    @property
    def worker_pids(self) -> list[int]:
        """The worker processes; none on the serial back end, or after ``close``."""
        return self._session.backend.worker_pids

    def reset(self, seed: Seed = None, options: Options = None, env_ids: EnvIds = None) -> Step:
        """Starts a new episode in every env, or in ``env_ids``, and returns their rows.

        Args:
            seed: An int, from which each env's seed is derived, or a list with one for each env
                that is reset. ``None`` goes on with each env's own stream.
            options: One dict, or a list with one for each env that is reset. They hold for all
                later resets, automatic ones too. ``None`` keeps them, and ``{}`` clears them.
        """
        return self._core.move(self._reset, seed, options, env_ids)

    def _reset(self, seed: Seed, options: Options, env_ids: EnvIds) -> Step:
        core, seeds = self._core, self._core.records.seeds
        ids = core.at_rest(env_ids)
        listed = self._status.listed(ids)
        given = seeding.expand(seed, listed)
        frozen = core.records.settings.options_with(options, listed)
        unseeded = not any(known is not None for known in seeds.latest)
        rows = self._session.reset(ids, given, frozen)
        if any(s is not None for s in given) and (unseeded or len(listed) == self.num_envs):
            core.sampler.seed(seeds.for_actions())
        return Step(rows, self._reader)

    @_guarded
    def set_options(self, options: Options, env_ids: EnvIds = None) -> None:
        """Changes the standing reset options, from each env's next episode on."""
        ids = self._core.at_rest(env_ids)
        frozen = self._core.records.settings.options_with(options, self._status.listed(ids))
        self._session.set_options(ids, frozen)

    def step(self, actions: Any, env_ids: EnvIds = None) -> Step:
        """Steps the running envs in id order, or ``env_ids`` in the order given.

        Args:
            actions: One for each of those envs: a list, or an array of NumPy, torch or JAX. For
                a Dict or Tuple space, a dict or tuple of those, or a list of single actions.
        """
        moves = self._status.moves
        try:  # as BatchCore.move does; a call to that would cost 3% of a compiled step
            return self._guard.run(self._step, actions, env_ids)
        except BaseException:
            self._core.supervisor.pause_if_moved(moves)
            raise

    def _step(self, actions: Any, env_ids: EnvIds) -> Step:
        columns = self._checker.usual(actions) if env_ids is None else None
        if columns is not None and self._status.all_running:
            return Step(self._session.step(None, columns), self._reader)
        ids, columns = self._core.checked_step(actions, env_ids)
        return Step(self._session.step(ids, columns), self._reader)

    @_guarded
    def send(self, actions: Any, env_ids: EnvIds = None) -> None:
        """Starts a ``step`` and returns at once. The envs are in flight until ``recv`` has them."""
        self._session.send(*self._core.checked_step(actions, env_ids))

    def recv(self, min_envs: int | None = None) -> Step:
        """The rows that are ready, in id order: at least ``min_envs``, by default all in flight."""
        return self._core.move(self._recv, min_envs)

    def _recv(self, min_envs: int | None) -> Step:
        self._core.supervisor.require_open()
        flying = self._status.in_flight()
        if not flying:
            raise UsageError("no env is in flight: call send() before recv()")
        if min_envs is None:
            min_envs = flying
        elif not isinstance(min_envs, int | np.integer) or not 1 <= min_envs <= flying:
            raise UsageError(
                f"min_envs must be an int from 1 to {flying}, the number of envs in flight, got "
                f"{min_envs!r}"
            )
        return Step(self._session.recv(int(min_envs)), self._reader)

    def observe(self) -> Step:
        """The latest row of every env, without stepping."""
        self._core.supervisor.require_open()
        return Step(self._status.latest(), self._reader)

    @_guarded
    def sample_actions(self) -> Any:
        """Random valid actions for the running envs. They repeat with the envs' seeds."""
        self._core.supervisor.require_open()
        return self._core.sampler.sample(self._status.to_sample())

    def call(self, name: str, /, *args: Any, env_ids: EnvIds = None, **kwargs: Any) -> list[Any]:
        """Calls a method of each env, on the outermost layer that has it.

        An exception is no fault: it is raised here as it is, and the batch goes on.
        """
        if name in ("reset", "step", "close"):
            raise UsageError(f"call({name!r}) would go behind the batch's back: use {name}()")
        arguments = frozen_argument((args, kwargs), f"the value given for {name!r}")
        return self._core.ask(env_ids, Call(_checked_name(name), arguments))

    def get_attr(self, name: str, env_ids: EnvIds = None) -> list[Any]:
        """A copy of an attribute of each env. A missing name raises ``AttributeError``."""
        return self._core.ask(env_ids, GetAttr(_checked_name(name)))

    def set_attr(self, name: str, value: Any, env_ids: EnvIds = None) -> None:
        """Gives each env a copy of ``value``. If any env lacks the name, none is changed."""
        self._core.ask(env_ids, CheckAttr(_checked_name(name)))
        frozen = frozen_argument(value, f"the value given for {name!r}")
        self._core.ask(env_ids, SetAttr(name, frozen))

    @_guarded
    def render(self, env_ids: EnvIds = None) -> Array:
        """A picture of each env as it is now: a NumPy array, uint8 ``[n, H, W, 3]``."""
        self._core.supervisor.require_open()
        frames = self._session.ask(self._status.to_render(env_ids), Render())
        shapes = sorted({frame.shape for frame in frames})
        if len(shapes) > 1:
            raise UsageError(f"the pictures differ in size, {shapes}: render these envs apart")
        return np.stack(frames)

    def show(self, env_id: int = 0, scale: float | None = None) -> None:
        """Draws an env in the terminal, over the last picture.

        Args:
            scale: Columns of text for each pixel. By default the picture fits the terminal.
        """
        from envloom._render import terminal

        terminal.show(self.render([env_id])[0], scale)

    def state_dict(self) -> dict[str, Any]:
        """All that decides the future, as text, an int and bytes: ``torch.save`` takes it.

        Each env is first rebuilt from it in a throw-away process, and compared with the live one.

        Raises:
            CheckpointError: It would not be exact. The error names the env and the layer.
            UsageError: Another call is under way, as when this one comes from a signal handler.
        """
        return checkpoint_file.as_state_dict(self._core.checkpoints().content())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from a ``state_dict`` of a batch like this one, on any back end. Needs no reset.

        Raises:
            CheckpointError: It is damaged, or of another batch. Nothing has then changed.
        """
        self._core.checkpoints().load(checkpoint_file.from_state_dict(state))

    def save(self, path: checkpoint_file.Where) -> None:
        """As ``state_dict``, to a safetensors file, which replaces any earlier one atomically."""
        checkpoint_file.write(path, self._core.checkpoints().content())

    def load(self, path: checkpoint_file.Where) -> None:
        """As ``load_state_dict``, from a file of ``save``. It runs no code from the file."""
        self._core.checkpoints().load(checkpoint_file.read(path))

    def describe(self) -> dict[str, Any]:
        """The settings in effect, as plain values. Those of the env itself are env 0's."""
        return copy.deepcopy(self._core.description) | {"backend": self._session.backend.name}

    def close(self) -> None:
        """Closes every env and ends the workers. A second call does nothing."""
        self._core.supervisor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("live envs cannot be pickled or copied: call make_vec or make again")

    def __repr__(self) -> str:
        env, backend = self._core.description["env"], self._session.backend.name
        return f"VecEnv({env!r}, num_envs={self.num_envs}, backend={backend!r})"


def core_of(envs: VecEnv) -> BatchCore:
    """The inside of a batch, for envloom's own code."""
    return envs._core  # noqa: SLF001


def _checked_name(name: Any) -> str:
    if not isinstance(name, str):
        raise UsageError(f"an attribute's name must be a str, got {name!r:.80}")
    return name
