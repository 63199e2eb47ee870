"""What every batch offers, whether its envs have one agent or several."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Concatenate, ParamSpec, Self, TypeAlias, TypeVar

import numpy as np

from envloom._batch.core import BatchCore
from envloom._batch.env_settings import frozen_argument
from envloom._batch.rank_seeds import warn_if_shared
from envloom._batch.snapshots import Snapshot
from envloom._data import seeds as seeding
from envloom._data.layout import Array
from envloom._data.rows import Rows
from envloom._data.seeds import Seed
from envloom._runner.operations import Call, CheckAttr, GetAttr, Render, SetAttr
from envloom._state import checkpoint_file
from envloom._util.errors import UsageError

Options: TypeAlias = Mapping[str, Any] | Sequence[Mapping[str, Any] | None] | None
EnvIds: TypeAlias = Any  # a list or range of ints, or an array of NumPy, torch or JAX


_P = ParamSpec("_P")
_T = TypeVar("_T")
_B = TypeVar("_B", bound="Batch")


def guarded(
    method: Callable[Concatenate[_B, _P], _T],
) -> Callable[Concatenate[_B, _P], _T]:
    """Runs a method under the batch's guard, so that no thread or signal handler cuts into it."""

    @functools.wraps(method)
    def call(self: _B, /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        return core_of(self).guard.run(lambda: method(self, *args, **kwargs))

    return call


class Batch:
    """The calls of `VecEnv` and `MultiEnv` that take no actions and give no steps."""

    def __init__(self, core: BatchCore) -> None:
        self._core, self._session = core, core.session
        self._status, self._guard = core.status, core.guard
        self.num_envs = len(core.status.every)

    @property
    def seeds(self) -> list[int | None]:
        """The latest seed of each env, or `None` for an env that was never given one."""
        return list(self._core.records.seeds.latest)

    @property
    def worker_pids(self) -> list[int]:
        """The process ids of the workers. It is empty if there are none, as after `close`."""
        return self._session.backend.worker_pids

    @guarded
    def set_options(self, options: Options, env_ids: EnvIds = None) -> None:
        """Changes the reset options for later episodes, and leaves the current ones running.

        Args:
            options: As for `reset`: one dict, or a list with one for each of the envs.
            env_ids: The envs to change. By default, all.

        Example:
            >>> with envloom.make_vec("CartPole-v1", 2, backend="serial") as envs:
            ...     envs.set_options({"low": 0.125, "high": 0.125}, env_ids=[0])
            ...     print(envs.reset().obs[0])
            [0.125 0.125 0.125 0.125]
        """
        ids = self._core.at_rest(env_ids)
        frozen = self._core.records.settings.options_with(options, self._status.listed(ids))
        self._session.set_options(ids, frozen)

    def call(self, name: str, /, *args: Any, env_ids: EnvIds = None, **kwargs: Any) -> list[Any]:
        """Calls a method of each env, on the outermost wrapper or env that has it.

        If the method raises, that is not a fault: the exception is raised here as it is, and the
        batch stays usable.

        Args:
            name: The method's name. It cannot be `reset`, `step` or `close`.
            *args: The method's positional arguments.
            env_ids: The envs to call. By default, all.
            **kwargs: The method's keyword arguments.

        Returns:
            What each env returned.

        Example:
            >>> with envloom.make_vec("Taxi-v4", 2, backend="serial") as envs:
            ...     print(envs.call("encode", 0, 0, 1, 2))
            [6, 6]
        """
        if name in ("reset", "step", "close"):
            raise UsageError(f"call({name!r}) would go behind the batch's back: use {name}()")
        arguments = frozen_argument((args, kwargs), f"the value given for {name!r}")
        return self._core.ask(env_ids, Call(_checked_name(name), arguments))

    def get_attr(self, name: str, env_ids: EnvIds = None) -> list[Any]:
        """Reads an attribute of each env, from the outermost wrapper or env that has it.

        Args:
            name: The attribute's name.
            env_ids: The envs to read. By default, all.

        Returns:
            A copy of each env's value.

        Raises:
            AttributeError: An env has no such attribute.

        Example:
            >>> with envloom.make_vec("CartPole-v1", 2, backend="serial") as envs:
            ...     print(envs.get_attr("gravity"))
            [9.8, 9.8]
        """
        return self._core.ask(env_ids, GetAttr(_checked_name(name)))

    def set_attr(self, name: str, value: Any, env_ids: EnvIds = None) -> None:
        """Sets an attribute of each env, on the outermost wrapper or env that has it.

        Args:
            name: The attribute's name.
            value: One value, of which each env gets a copy. A list is not spread over the envs.
            env_ids: The envs to change. By default, all.

        Raises:
            AttributeError: An env has no such attribute. No env has been changed.

        Example:
            >>> with envloom.make_vec("CartPole-v1", 2, backend="serial") as envs:
            ...     envs.set_attr("gravity", 1.6, env_ids=[1])
            ...     print(envs.get_attr("gravity"))
            [9.8, 1.6]
        """
        self._core.ask(env_ids, CheckAttr(_checked_name(name)))
        frozen = frozen_argument(value, f"the value given for {name!r}")
        self._core.ask(env_ids, SetAttr(name, frozen))

    @guarded
    def render(self, env_ids: EnvIds = None) -> Array:
        """Draws a picture of each env. The envs need no `render_mode`.

        Args:
            env_ids: The envs to draw. By default, all.

        Returns:
            A NumPy array of uint8, with the shape `[envs, height, width, 3]`.

        Raises:
            UsageError: An env cannot draw, or the pictures differ in size.

        Example:
            >>> with envloom.make_vec("CartPole-v1", 2, backend="serial") as envs:
            ...     step = envs.reset()
            ...     print(envs.render().shape)
            (2, 400, 600, 3)
        """
        self._core.supervisor.require_open()
        frames = self._session.ask(self._status.to_render(env_ids), Render())
        shapes = sorted({frame.shape for frame in frames})
        if len(shapes) > 1:
            raise UsageError(f"the pictures differ in size, {shapes}: render these envs apart")
        return np.stack(frames)

    def show(self, env_id: int = 0, scale: float | None = None) -> None:
        """Draws one env in the terminal or in a notebook, over the picture of the previous call.

        Args:
            env_id: The env to draw.
            scale: The columns of text for each pixel. By default the picture fits the terminal.

        Example:
            >>> with envloom.make_vec("CartPole-v1", 2, backend="serial") as envs:
            ...     step = envs.reset()
            ...     print("env 1:")
            ...     envs.show(1, scale=0.1)
            env 1:
            ...
        """
        from envloom._render import notebook, terminal

        frame = self.render([env_id])[0]
        if shell := notebook.kernel_shell():
            notebook.show(shell, (id(self), int(env_id)), frame, scale)
        else:
            terminal.show(frame, scale)

    @guarded
    def snapshot(self, env_ids: EnvIds = None) -> list[Snapshot]:
        """Captures envs as they are now, in mid-episode too, for `restore` to put into any env.

        Args:
            env_ids: The envs to capture. By default, all.

        Returns:
            A `Snapshot` for each env.

        Raises:
            CheckpointError: An env could not be restored exactly, as in `state_dict`.

        Example:
            >>> with envloom.make_vec("CartPole-v1", 4, seed=0, backend="compiled") as envs:
            ...     step = envs.reset()
            ...     print(envs.snapshot([2]))
            [Snapshot(env_id=2, by_replay=False)]
        """
        return self._core.snapshots.take(env_ids)

    def state_dict(self) -> dict[str, Any]:
        """Returns a checkpoint: all that decides the batch's future, in mid-episode too.

        To check that it is exact, each env is first rebuilt from it in a throw-away process and
        compared with the live one.

        Returns:
            A dict of text, an int and bytes, which `torch.save` can store beside a model.

        Raises:
            CheckpointError: An env could not be restored exactly. The error names the env and the
                wrapper.
            UsageError: Another call is under way, as when this one comes from a signal handler.

        Example:
            >>> with envloom.make_vec("Taxi-v4", 2, seed=0, backend="serial") as envs:
            ...     step = envs.reset()
            ...     state = envs.state_dict()
            ...     step = envs.step([0, 1])
            ...     envs.load_state_dict(state)
            ...     print(envs.observe().episode_length)
            [0 0]
        """
        return checkpoint_file.as_state_dict(self._core.checkpoints().content())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Puts every env back where a checkpoint has it. No `reset` is needed, before or after.

        Args:
            state: The `state_dict()` of a batch of the same envs, on any back end.

        Raises:
            CheckpointError: It is damaged, or of another kind of batch. Nothing has changed.
        """
        self._core.checkpoints().load(checkpoint_file.from_state_dict(state))

    def save(self, path: checkpoint_file.Where) -> None:
        """Writes the checkpoint of `state_dict` to a safetensors file.

        Args:
            path: The file. Its folder is created, and an earlier file is replaced atomically.

        Example:
            >>> with envloom.make_vec("Taxi-v4", 2, seed=0, backend="serial") as envs:
            ...     step = envs.reset()
            ...     envs.save("taxi.safetensors")
            >>> with envloom.make_vec("Taxi-v4", 2, backend="serial") as envs:
            ...     envs.load("taxi.safetensors")
            ...     print(envs.observe().obs == step.obs)
            [ True  True]
        """
        checkpoint_file.write(path, self._core.checkpoints().content())

    def load(self, path: checkpoint_file.Where) -> None:
        """Like `load_state_dict`, from a file. It runs no code from the file.

        Args:
            path: A file that `save` wrote.
        """
        self._core.checkpoints().load(checkpoint_file.read(path))

    def describe(self) -> dict[str, Any]:
        """Returns the settings in effect, as plain values. An env's own are read from env 0.

        Example:
            >>> with envloom.make_vec("CartPole-v1", 2, backend="serial") as envs:
            ...     settings = envs.describe()
            >>> settings["backend"], settings["time_limit"]
            ('serial', 500)
        """
        backend = self._session.backend
        # A compiled batch that has had to go on serially has lost its kernel too.
        now = {key: value for key, value in backend.spec.settings.items() if "kernel" in key}
        return copy.deepcopy(self._core.description) | {"backend": backend.name, **now}

    def close(self) -> None:
        """Closes every env and ends the workers. A second call does nothing."""
        self._core.supervisor.close()

    def _reset(self, seed: Seed, options: Options, env_ids: EnvIds) -> Rows:
        core, seeds = self._core, self._core.records.seeds
        ids = core.at_rest(env_ids)
        listed = self._status.listed(ids)
        given = seeding.expand(seed, listed)
        frozen = core.records.settings.options_with(options, listed)
        if seed is not None and not seeds.are_overridden:
            warn_if_shared(core.description["env"], given)
        unseeded = not any(known is not None for known in seeds.latest)
        rows = self._session.reset(ids, given, frozen)
        # Seeding only some envs of a seeded batch must not restart sample_actions for the others.
        if any(s is not None for s in given) and (unseeded or len(listed) == self.num_envs):
            core.sampler.seed(seeds.for_actions())
        return rows

    def _recv(self, min_envs: int | None) -> Rows:
        self._core.supervisor.require_open()
        in_flight = self._status.in_flight()
        if not in_flight:
            raise UsageError("no env is in flight: call send() before recv()")
        if min_envs is None:
            min_envs = in_flight
        elif not isinstance(min_envs, int | np.integer) or not 1 <= min_envs <= in_flight:
            raise UsageError(
                f"min_envs must be an int from 1 to {in_flight}, the number of envs in flight, got "
                f"{min_envs!r}"
            )
        return self._session.recv(int(min_envs))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("live envs cannot be pickled or copied: call make_vec or make again")

    def __repr__(self) -> str:
        env, backend = self._core.description["env"], self._session.backend.name
        return f"{type(self).__name__}({env!r}, num_envs={self.num_envs}, backend={backend!r})"


def core_of(envs: Batch) -> BatchCore:
    """Returns the parts of a batch, for the rollouts, adapters and servers that are built on it.

    This is a function beside the class, because an attribute or a method would be public.
    """
    return envs._core  # noqa: SLF001


def _checked_name(name: Any) -> str:
    if not isinstance(name, str):
        raise UsageError(f"an attribute's name must be a str, got {name!r:.80}")
    return name
