"""``Rollout``: the transitions that ``rollout`` collected, as time-major arrays."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, Generic, NoReturn

import numpy as np

from envloom._collect.buffer import RolloutBuffer
from envloom._collect.extras import Extras
from envloom._data import pickles
from envloom._data.action_masks import mask_leaves, mask_of_leaves
from envloom._data.array_types import Library, Obs, Typed, lazy
from envloom._data.layout import OBJECT, Array
from envloom._data.reader import Reader, info_cells
from envloom._data.rows import FAULT
from envloom._data.step import Step, reader_of, rows_of
from envloom._data.trees import indexed, is_array, lay_out, map_leaves
from envloom._data.values import as_numbers
from envloom._util import pickling
from envloom._util.arguments import flag
from envloom._util.errors import BadValue, UsageError
from envloom._util.frozen import freeze_result

_FRAMES_DROPPED = (
    "this Rollout has freed the envs' own observations, since both its obs and its final_obs have "
    "been {how}: use it here before you read the second of those"
)


def field(name: str, side: str = "after") -> Typed[Any]:
    """The ``Step`` field of this name, read from the row before or after each action."""

    def read(self: Rollout) -> Any:
        rows = getattr(self._reader, name)(getattr(self._buffer, side))
        return None if rows is None else self._laid_out(rows)

    return lazy(read)


class Rollout(Generic[Library, Obs]):
    """The transitions that `rollout` collected, as `[T, N, ...]` arrays.

    Index `[t, n]` is the decision at time `t` for env `n`, and what followed it. The arrays are of
    the batch's library and device. Each is made when you first read it, and shares memory with
    nothing else. A `Rollout` is immutable, and can be pickled.

    With `autoreset=False`, every field is zero after an env has finished. Infos, and the parts of
    a space that have no fixed shape, are NumPy arrays of objects, which hold `None` there.

    Attributes:
        obs: The observation that the policy saw.
        info: The env's info dict for `obs`.
        first: bool. `obs` is the first observation of an episode.
        action: The policy's action, in the dtype and shape of the action space.
        extras: A dict with the extras of the policy's `Decision`s.
        reward: float32. The reward for the action.
        terminated: bool. The action brought the episode to an end of its own.
        truncated: bool. The episode was cut short, so a learner bootstraps from `final_obs`.
        done: bool. `terminated` or `truncated`.
        final_obs: The observation that the action led to, before any reset.
        final_info: The env's info dict for `final_obs`.
        episode_return: float64. The episode's total reward, up to `final_obs`.
        episode_length: int64. The episode's number of steps, up to `final_obs`.
        episode_over: bool. `episode_return` and `episode_length` are those of a whole episode.
        level: int64. The level of `final_obs`, or -1.
        fault: bool. The env failed and was restarted, so this entry is not a transition.
        mask: bool. This entry is a real transition, and neither padding nor a fault.
        action_mask: bool. The actions that `obs` allowed, or `None` if the env has no mask.
        raw: A `Rollout` of the same transitions before normalisation, with the same `extras`.
        last: A `Step` with the latest row of every env. The next rollout continues from it.
        shape: `(T, N)`. `len(rollout)` is `T`.

    Example:
        >>> with envloom.make_vec("CartPole-v1", 3, autoreset=False, backend="serial") as envs:
        ...     _ = envs.reset(seed=[0, 1, 2])
        ...     data = envloom.rollout(envs, lambda step: [0] * len(step))
        >>> data.shape
        (11, 3)
        >>> data.mask.sum(0)  # the length of each episode
        array([11, 10,  9])
    """

    _buffer: RolloutBuffer
    extras: dict[str, Any]
    last: Step[Library, Obs]
    shape: tuple[int, ...]

    def __init__(self, buffer: RolloutBuffer, steps: int, extras: Extras, last: Step) -> None:
        """Not for users: call `rollout`."""
        own = self.__dict__
        own.update(_buffer=buffer, last=last, shape=(steps, buffer.num_envs))
        own["extras"] = self._laid_out(self._reader.outside_modes(extras.joined, buffer.cells))

    info = field("info", "before")
    first: Typed[Library] = field("first", "before")
    action = field("action")
    reward: Typed[Library] = field("reward")
    terminated: Typed[Library] = field("terminated")
    truncated: Typed[Library] = field("truncated")
    done: Typed[Library] = field("done")
    final_info = field("final_info")
    episode_return: Typed[Library] = field("episode_return")
    episode_length: Typed[Library] = field("episode_length")
    episode_over: Typed[Library] = field("episode_over")
    level: Typed[Library] = field("level")
    fault: Typed[Library] = field("fault")

    def _obs(self) -> Any:
        return self._all_frames(self._buffer.obs, "final_obs")

    def _final_obs(self) -> Any:
        return self._all_frames(self._buffer.final_obs, "obs")

    def _mask(self) -> Any:
        real = ~self._buffer.after.flagged(FAULT)
        return self._laid_out(self._reader.arrays.adopt(real, "mask"))

    obs: Typed[Obs] = lazy(_obs)
    final_obs: Typed[Obs] = lazy(_final_obs)
    mask: Typed[Library] = lazy(_mask)

    @functools.cached_property
    def action_mask(self) -> Any:
        reader = self._reader
        if leaves := mask_leaves(reader.obs_layout):
            columns = self._buffer.view(lambda all_: [all_[i] for i in leaves]).obs(None)
            return self._laid_out(reader.arrays.adopt(mask_of_leaves(columns), "action_mask"))
        mask = reader.action_mask(self._buffer.before)
        return None if mask is None else self._laid_out(mask)

    @property
    def raw(self) -> Rollout[Library, Obs]:
        return self if self._reader.raw_columns is None else self._raw

    def info_array(self, key: Any, default: Any = ..., final: bool = False) -> Any:
        """Returns one key of the infos as a `[T, N, ...]` array, as `Step.info_array` does.

        Args:
            key: The key, or a tuple of keys for a value in nested dicts.
            default: The value for the entries that lack the key. Without it, they are an error.
                Padding is zero in any case.
            final: If true, it reads `final_info`, which is what each action's step returned.
                Otherwise it reads `info`, which belongs to `obs`.

        Example:
            >>> with envloom.make_vec("Taxi-v4", 2, backend="serial") as envs:
            ...     _ = envs.reset()
            ...     data = envloom.rollout(envs, lambda step: [0, 1], steps=8)
            >>> data.info_array("prob", final=True).shape
            (8, 2)
        """
        rows = self._buffer.after if flag(final, "final") else self._buffer.before
        cells = info_cells(rows, final)
        return self._laid_out(self._reader.info_array(cells, rows, key, default))

    def obs_at(self, index: Any) -> Any:
        """Returns a copy of `obs[index]`, without making the whole of `obs`.

        Use it to take minibatches of images without a second copy of every frame.

        Args:
            index: Any NumPy index into `[T, N]`, such as a mask, or a pair of arrays with times
                and envs. The arrays may be NumPy's, torch's or JAX's.

        Example:
            >>> with envloom.make_vec("CartPole-v1", 2, backend="serial") as envs:
            ...     _ = envs.reset()
            ...     data = envloom.rollout(envs, lambda step: [0, 1], steps=8)
            >>> times, env_ids = np.array([7, 0, 3]), np.array([1, 1, 0])
            >>> data.obs_at((times, env_ids)).shape
            (3, 4)
        """
        return self._reader.outside_modes(
            self._some_frames, self._buffer.obs, "obs", _on_host(index)
        )

    def final_obs_at(self, index: Any) -> Any:
        """Returns a copy of `final_obs[index]`, without making the whole of `final_obs`.

        To bootstrap values, a learner needs only `final_obs_at(data.truncated)` and `last.obs`.

        Args:
            index: As for `obs_at`.

        Example:
            >>> with envloom.make_vec("Pendulum-v1", 2, backend="serial") as envs:
            ...     _ = envs.reset()
            ...     data = envloom.rollout(envs, lambda step: np.zeros((2, 1)), steps=200)
            >>> data.final_obs_at(data.truncated).shape  # each env reached its time limit once
            (2, 3)
        """
        read = self._buffer.final_obs
        return self._reader.outside_modes(self._some_frames, read, "final_obs", _on_host(index))

    def as_dict(self) -> dict[str, Any]:
        """Returns every `[T, N, ...]` field, and `extras`, by name.

        Example:
            >>> with envloom.make_vec("CartPole-v1", 2, backend="serial") as envs:
            ...     _ = envs.reset()
            ...     data = envloom.rollout(envs, lambda step: [0, 1], steps=8)
            >>> data.as_dict()["reward"].shape
            (8, 2)
        """
        return {name: getattr(self, name) for name in _DICT_KEYS}

    def __len__(self) -> int:
        return self.shape[0]

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise AttributeError("a Rollout is immutable; as_dict() gives its fields")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError("a Rollout is immutable")

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (pickling.dumps(self.__dict__),)

    def __repr__(self) -> str:
        steps, envs = self.shape
        return f"Rollout(steps={steps}, envs={envs}, extras={list(self.extras)})"

    @property
    def _reader(self) -> Reader:
        return reader_of(self.last)

    @functools.cached_property
    def _raw(self) -> Rollout:
        columns, raw = self._reader.raw_columns, object.__new__(type(self))
        assert columns is not None
        buffer = self._buffer.view(columns.obs, columns.rows)
        vars(raw).update(_buffer=buffer, last=self.last.raw, shape=self.shape, extras=self.extras)
        return raw

    def _all_frames(self, read: Callable[[None], list[Array]], other: str) -> Any:
        """Makes ``obs`` or ``final_obs``. ``other`` is the name of the one that this is not."""
        value = self._laid_out(self._observations(read(None)))
        if other in self.__dict__ and self._buffer.has_large_rows:
            # Both have been made. Once these two have what they need, nothing needs the frames.
            _ = self.raw, mask_leaves(self._reader.obs_layout) and self.action_mask
            self._buffer.drop_frames()
        return value

    def _some_frames(self, read: Callable[[Array], list[Array]], name: str, index: Any) -> Any:
        """Indexes the field ``name`` if it has been made, and else reads just the chosen cells."""
        chosen = np.asarray(np.arange(math.prod(self.shape)).reshape(self.shape)[index])
        if name in self.__dict__:
            where = np.unravel_index(chosen.ravel(), self.shape)
            rows = map_leaves(lambda leaf: indexed(leaf, where), self.__dict__[name])
            return lay_out(rows, chosen.shape, None)
        if self._buffer.count == math.prod(self.shape):
            return lay_out(self._observations(read(chosen.ravel())), chosen.shape, None)
        cells = self._buffer.cells
        transitions = cells.searchsorted(chosen.ravel())
        real = np.flatnonzero(np.append(cells, -1)[transitions] == chosen.ravel())
        rows = self._observations(read(transitions[real]))
        return lay_out(rows, chosen.shape, None if len(real) == chosen.size else real)

    def _observations(self, columns: list[Array]) -> Any:
        """As ``Reader.observations``, for new columns that can be handed out without a copy."""
        reader = self._reader
        layout = reader.obs_layout
        converted = reader.transform is not None or reader.obs_dtype is not None
        if converted or any(leaf.shapeless for leaf in layout.leaves):
            return reader.observations(columns)
        names = (leaf.name for leaf in layout.leaves)
        return layout.join(list(map(reader.arrays.adopt, columns, names)))

    def _laid_out(self, rows: Any) -> Any:
        """Turns arrays with a row for each transition into ``[T, N, ...]`` arrays."""
        padded = self._buffer.count < math.prod(self.shape)
        cells = self._buffer.cells if padded else None
        return self._reader.outside_modes(lay_out, rows, self.shape, cells)


# The keys of `as_dict`. Programs rely on exactly these.
_DICT_KEYS = (
    *("info", "first", "action", "reward", "terminated", "truncated", "done", "final_info"),
    *("episode_return", "episode_length", "episode_over", "level", "fault", "obs", "final_obs"),
    *("mask", "extras"),
)


def buffer_of(rollout: Rollout) -> RolloutBuffer:
    """The rows of a rollout, for envloom's own code. Read their observations by ``frames_of``."""
    return rollout._buffer  # noqa: SLF001


def frames_of(rollout: Rollout, name: str, transitions: Array) -> list[Array]:
    """The columns of ``obs`` or ``final_obs`` in these transitions, as the rows had them."""
    buffer, reader, made = buffer_of(rollout), reader_of(rollout.last), vars(rollout)
    if not _has_dropped_frames(rollout):
        columns: list[Array] = getattr(buffer, name)(transitions)
        return columns
    # The buffer has dropped its frames, so only the fields are left.
    layout, where = reader.obs_layout, np.divmod(buffer.cells[transitions], rollout.shape[1])
    if reader.transform is None:
        columns = [
            np.fromiter((freeze_result(x, name) for x in part[where]), OBJECT, len(transitions))
            if leaf.shapeless
            else as_numbers(part[where], name)
            for leaf, part in zip(layout.leaves, layout.split(made[name]), strict=True)
        ]
        if [column.dtype for column in columns] == [leaf.dtype for leaf in layout.leaves]:
            return columns
    raise UsageError(_FRAMES_DROPPED.format(how="read"))


def require_own_frames(rollout: Rollout) -> None:
    """Raises ``UsageError`` if ``frames_of`` would give arrays that the user has written to.

    Each frame is in both fields, and the last ones are in ``last`` too. An edit makes them differ.
    """
    if not _has_dropped_frames(rollout):
        return
    buffer, last = buffer_of(rollout), rows_of(rollout.last)
    after = buffer.after
    for row, env_id in enumerate(last.env_id.tolist()):
        if not len(own := np.flatnonzero(after.env_id == env_id)):
            continue
        goes_on = np.flatnonzero(~after.auto_reset()[own[:-1]])
        ends = last.final_obs if last.auto_reset()[row] else last.obs
        reached = frames_of(rollout, "final_obs", np.append(own[goes_on], own[-1]))
        seen = frames_of(rollout, "obs", own[goes_on + 1])
        if not all(
            x.dtype.hasobject or x.tobytes() == later.tobytes() + end[row].tobytes()
            for x, later, end in zip(reached, seen, ends, strict=True)
        ):
            raise UsageError(_FRAMES_DROPPED.format(how="read, and one has been changed"))


def _has_dropped_frames(rollout: Rollout) -> bool:
    return buffer_of(rollout).has_large_rows and vars(rollout).keys() >= {"obs", "final_obs"}


def _on_host(index: Any) -> Any:
    """The same index, with NumPy arrays in place of any others."""
    if isinstance(index, tuple):
        return tuple(map(_on_host, index))
    try:
        return as_numbers(index, "the index of a Rollout") if is_array(index) else index
    except BadValue as error:
        raise TypeError(str(error)) from None


def _unpickle(data: bytes) -> Rollout:
    """Stored pickles call this function by its name and its module's, so neither may change."""
    state = pickles.loads(data)
    if "_tape" in state:  # the buffer's name in pickles of format version 1
        state["_buffer"] = state.pop("_tape")
    made = Rollout.__new__(Rollout)
    made.__dict__.update(state)
    return made
