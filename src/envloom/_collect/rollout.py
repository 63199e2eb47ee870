"""``rollout``: plays a policy, and gives what happened as time-major arrays."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from envloom._batch.vec_env import VecEnv, core_of
from envloom._collect.buffer import RolloutBuffer, bytes_per_step
from envloom._collect.decision import Policy, check_players
from envloom._collect.extras import Extras
from envloom._collect.players import OverlappingPlayer, Player
from envloom._data import pickles
from envloom._data.layout import OBJECT, Array
from envloom._data.rows import FAULT
from envloom._data.step import Step, reader_of
from envloom._data.trees import is_array, map_leaves
from envloom._data.values import as_numbers
from envloom._util import pickling
from envloom._util.arguments import flag, positive
from envloom._util.errors import BadValue, UsageError
from envloom._util.machine import require_rollout_memory


def rollout(
    envs: VecEnv, policy: Policy, steps: int | None = None, *, overlap: bool = False
) -> Rollout:
    """Plays ``policy`` from where the batch stands. It resets nothing itself.

    Args:
        envs: A batch that has been reset.
        policy: Takes ``step.running``, and returns actions or a ``Decision``.
        steps: The length of the time axis. With ``autoreset=False`` it may be left out, to play
            every episode to its end.
        overlap: If true, one half of the envs steps while the policy decides for the other. That
            pays if the policy waits, as for a GPU. The result is the same, if each action depends
            only on its own row. A batch with no workers is played as usual.

    If the policy raises, or gives what is refused, each env stands after its last good step.
    The exception then has the steps so far, if there were any, as its attribute ``rollout``.
    """
    check_players("rollout", envs, policy)
    if steps is not None:
        steps = positive(steps, "steps")
    elif core_of(envs).description["autoreset"]:
        raise UsageError("with autoreset=True a rollout has no end of its own: pass steps=")
    if (
        steps is not None and core_of(envs).description["autoreset"]
    ):  # else the episodes may end far sooner
        layouts = core_of(envs).reader.obs_layout, core_of(envs).reader.action_layout
        require_rollout_memory(steps, bytes_per_step(envs.num_envs, *layouts))
    overlaps = flag(overlap, "overlap") and envs.worker_pids and envs.num_envs > 1
    player = (OverlappingPlayer if overlaps else Player)(envs, policy, steps)
    tape, extras = player.tape, player.extras
    try:
        player.play()
    except Exception as error:
        error.add_note(f"at step {len(tape)} of a rollout")
        if len(tape) and player.has_every_step():
            with contextlib.suppress(UsageError, AttributeError):  # a lost batch; a frozen error
                so_far = Rollout(tape, len(tape), extras, envs.observe())
                error.rollout = so_far  # type: ignore[attr-defined]
        raise
    return Rollout(tape, steps or len(tape), extras, envs.observe())


def _field(name: str, side: str = "after") -> functools.cached_property[Any]:
    """A field as on a ``Step``: that of each transition, or with "before" the one before it."""

    def read(self: Rollout) -> Any:
        return self._laid_out(getattr(self._reader, name)(getattr(self._tape, side)))

    return functools.cached_property(read)


class Rollout:
    """``[T, N, ...]`` arrays, in which index ``t`` is one decision and column ``n`` is env ``n``.

    Immutable; every array in it is yours, and is made when you first read it. Where an env had
    finished, every field is zero. Infos and leaves with no fixed shape are NumPy arrays of
    objects, with ``None`` there.

    Attributes:
        obs: What the policy saw.
        info: The env's own dict for ``obs``.
        first: bool. ``obs`` opens an episode.
        action: What the policy gave, in the dtype and shape of the space.
        extras: A dict with the extras of its ``Decision``s.
        reward: float32. This and the fields down to ``fault`` followed the action, and mean what
            they mean on a ``Step``.
        terminated: bool.
        truncated: bool.
        done: bool.
        final_obs: What the action led to, before any reset.
        final_info: The info that came with ``final_obs``.
        episode_return: float64.
        episode_length: int64.
        episode_over: bool.
        level: int64.
        fault: bool.
        mask: bool. This is a real transition: neither padding nor a fault.
        last: The ``Step`` to go on from, with the latest row of every env.
        shape: ``(T, N)``.
    """

    _tape: RolloutBuffer
    extras: dict[str, Any]
    last: Step
    shape: tuple[int, int]

    def __init__(self, tape: RolloutBuffer, steps: int, extras: Extras, last: Step) -> None:
        """Not for users: call ``rollout``."""
        own = self.__dict__
        own.update(_tape=tape, last=last, shape=(steps, tape.num_envs))
        own["extras"] = self._laid_out(self._reader.plainly(extras.joined, tape.cells))

    info = _field("info", "before")
    first = _field("first", "before")
    action = _field("action")
    reward = _field("reward")
    terminated = _field("terminated")
    truncated = _field("truncated")
    done = _field("done")
    final_info = _field("final_info")
    episode_return = _field("episode_return")
    episode_length = _field("episode_length")
    episode_over = _field("episode_over")
    level = _field("level")
    fault = _field("fault")

    @functools.cached_property
    def obs(self) -> Any:
        return self._all_frames(self._tape.obs, "final_obs")

    @functools.cached_property
    def final_obs(self) -> Any:
        return self._all_frames(self._tape.final_obs, "obs")

    @functools.cached_property
    def mask(self) -> Any:
        real = ~self._tape.after.flagged(FAULT)
        return self._laid_out(self._reader.arrays.adopt(real, "mask"))

    def obs_at(self, index: Any) -> Any:
        """A copy of ``obs[index]`` that does not make all of ``obs``.

        Args:
            index: Any NumPy index into ``[T, N]``, such as a mask, or a pair of arrays with times
                and envs. Its arrays may be of any of the three libraries.
        """
        return self._reader.plainly(self._some_frames, self._tape.obs, "obs", _on_host(index))

    def final_obs_at(self, index: Any) -> Any:
        """As ``obs_at``. A learner needs only ``final_obs_at(truncated)`` and ``last.obs``."""
        read = self._tape.final_obs
        return self._reader.plainly(self._some_frames, read, "final_obs", _on_host(index))

    def as_dict(self) -> dict[str, Any]:
        """Every ``[T, N, ...]`` field, by name."""
        return {name: getattr(self, name) for name in (*_LAZY, "extras")}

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
    def _reader(self) -> Any:
        return reader_of(self.last)

    def _all_frames(self, read: Callable[[None], list[Array]], other: str) -> Any:
        value = self._laid_out(self._observations(read(None)))
        if other in self.__dict__:  # both have been made, so nothing needs the raw frames
            self._tape.drop_frames()
        return value

    def _some_frames(self, read: Callable[[Array], list[Array]], name: str, index: Any) -> Any:
        chosen = np.asarray(np.arange(math.prod(self.shape)).reshape(self.shape)[index])
        if name in self.__dict__:
            where = np.divmod(chosen.ravel(), self.shape[1])
            rows = map_leaves(lambda leaf: leaf[where], self.__dict__[name])
            return _lay_out(rows, chosen.shape, None)
        if self._tape.count == math.prod(self.shape):
            return _lay_out(self._observations(read(chosen.ravel())), chosen.shape, None)
        cells = self._tape.cells
        transitions = cells.searchsorted(chosen.ravel()).clip(max=len(cells) - 1)
        real = np.flatnonzero(cells[transitions] == chosen.ravel())
        rows = self._observations(read(transitions[real]))
        return _lay_out(rows, chosen.shape, None if len(real) == chosen.size else real)

    def _observations(self, columns: list[Array]) -> Any:
        """As ``Reader.observations``, but the columns are ours, and need no copy."""
        reader = self._reader
        layout = reader.obs_layout
        shaped = reader.transform is not None or reader.obs_dtype is not None
        if shaped or any(leaf.shapeless for leaf in layout.leaves):
            return reader.observations(columns)
        names = (leaf.name for leaf in layout.leaves)
        return layout.join(list(map(reader.arrays.adopt, columns, names)))

    def _laid_out(self, rows: Any) -> Any:
        padded = self._tape.count < math.prod(self.shape)
        cells = self._tape.cells if padded else None
        return self._reader.plainly(_lay_out, rows, self.shape, cells)


_LAZY = [name for name, v in vars(Rollout).items() if isinstance(v, functools.cached_property)]


def _lay_out(rows: Any, shape: tuple[int, ...], cells: Array | None) -> Any:
    """Rows as arrays that begin with ``shape``. They go to these flat ``cells``, amid zeros."""
    size = math.prod(shape)

    def lay_out(leaf: Any) -> Any:
        if not is_array(leaf):
            leaf = np.fromiter(leaf, OBJECT, len(leaf))
        row = tuple(leaf.shape[1:])
        if cells is None:
            return leaf.reshape((*shape, *row))
        if hasattr(leaf, "at"):  # JAX
            zeros = leaf.__array_namespace__().zeros_like(leaf, shape=(size, *row))
            return zeros.at[cells].set(leaf).reshape((*shape, *row))
        if not isinstance(leaf, np.ndarray):
            padded = leaf.new_zeros((size, *row))
        elif leaf.dtype == OBJECT:
            padded = np.full((size, *row), None)
        else:
            padded = np.zeros((size, *row), leaf.dtype)
        padded[cells] = leaf
        return padded.reshape((*shape, *row))

    return map_leaves(lay_out, rows)


def _on_host(index: Any) -> Any:
    if isinstance(index, tuple):
        return tuple(map(_on_host, index))
    try:
        return as_numbers(index, "the index of a Rollout") if is_array(index) else index
    except BadValue as error:
        raise TypeError(str(error)) from None


def _unpickle(data: bytes) -> Rollout:
    made = Rollout.__new__(Rollout)
    made.__dict__.update(pickles.loads(data))
    return made
