"""``Step``: what a call to ``reset``, ``step``, ``recv`` or ``observe`` gives back."""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Generic, NoReturn, Self, TypeVar

import numpy as np

from envloom._data import pickles, trees
from envloom._data.array_types import Library, NewLibrary, NewObs, Obs, Typed
from envloom._data.infos import freeze_info
from envloom._data.layout import OBJECT, Array
from envloom._data.reader import Reader, info_cells, since_reset
from envloom._data.rows import Rows
from envloom._data.values import as_numbers
from envloom._util import pickling
from envloom._util.arguments import flag
from envloom._util.errors import BadValue, UsageError

_T = TypeVar("_T")

_OBSERVATIONS = frozenset({"prev_obs", "final_obs", "obs"})
_INFOS = frozenset({"final_info", "info"})
# In a row that comes from a reset, each of these fields equals another.
_SAME_AFTER_RESET = {"prev_obs": "obs", "final_obs": "obs", "final_info": "info"}


class Field(Typed[_T]):
    """A field of ``Step``. The ``Reader`` method of the same name makes its value on first use.

    The value is then kept in the instance's dict, where Python finds it without calling us.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name
        self._read: Any = getattr(Reader, name, None)

    def __get__(self, step: Step | None, owner: type) -> _T:
        if step is None:
            return self  # type: ignore[return-value]
        own = step.__dict__
        if type(step) is Step and (read := self._read) is not None:
            value: _T = read(own["_reader"], own["_rows"])
        else:
            value = step._make(self._name)
        own[self._name] = value
        return value


class Step(Generic[Library, Obs]):
    """The result of `reset`, `step`, `recv` or `observe`: a row for each env in the call.

    After `step`, each row is one real transition, from `prev_obs` by `action` to `final_obs`. If
    that ended the episode and the env was reset, `obs` is the first observation of the next one.

    A step is immutable, and no later call overwrites its arrays. They are NumPy, torch or JAX
    arrays, as `make_vec` was told. `len(step)` is the number of rows, and `step[rows]` copies some.

    Attributes:
        env_id: int64. The env that each row belongs to.
        prev_obs: The observation before the action. After a reset, it equals `obs`.
        action: The action that the env took. After a reset, zeros (`None` for Text and the like).
        reward: float32. After a reset, zero.
        terminated: bool. The episode reached an end of its own.
        truncated: bool. The episode was cut short, so a learner bootstraps from `final_obs`.
        done: bool. `terminated | truncated`.
        final_obs: The observation that the action led to, before any automatic reset.
        final_info: A tuple with each env's info dict for `final_obs`.
        obs: The observation to act on next. It differs from `final_obs` where an env was reset.
        info: A tuple with each env's info dict for `obs`.
        first: bool. `obs` is the first observation of an episode.
        episode_return: float64. The sum of the episode's rewards up to `final_obs`.
        episode_length: int64. The number of the episode's steps up to `final_obs`.
        episode_over: bool. Those two totals are final. It equals `done`, except after a lost life
            in Atari with `episodic_life=True`.
        level: int64. The level of `final_obs`, or -1 if the env has no levels.
        fault: bool. A fault cut the episode, and this row is no transition. It is only ever true
            with `on_fault="restart"`.
        running: A `Step` of the rows that await an action, as a policy should see them. An env
            that has started a new episode looks as it would after a reset. One that has finished
            and was not reset is left out.
        action_mask: bool. The actions that `obs` allows, from the `"action_mask"` of the
            observation or the info, or from the env's `action_masks()`. `None` if it has none.
        raw: A `Step` of the same rows, as a batch without `normalize=` would have given them.

    Example:
        >>> with envloom.make_vec("CartPole-v1", 3, seed=0, backend="serial") as envs:
        ...     start = envs.reset()
        ...     step = envs.step([0, 1, 1])
        >>> step.obs.shape, step.reward
        ((3, 4), array([1., 1., 1.], dtype=float32))
        >>> np.array_equal(step.prev_obs, start.obs)
        True
        >>> step[step.action == 1].env_id
        array([1, 2])
    """

    _rows: Rows
    _reader: Reader
    _fields: ClassVar[tuple[str, ...]]
    # The fields that `replace` or `to` has set. They cannot be made again from the rows.
    _replaced: frozenset[str] = frozenset()
    _is_running = False

    env_id: Typed[Library] = Field()
    prev_obs: Typed[Obs] = Field()
    action: Field[Any] = Field()
    reward: Typed[Library] = Field()
    terminated: Typed[Library] = Field()
    truncated: Typed[Library] = Field()
    done: Typed[Library] = Field()
    final_obs: Typed[Obs] = Field()
    final_info: Field[Any] = Field()
    obs: Typed[Obs] = Field()
    info: Field[Any] = Field()
    first: Typed[Library] = Field()
    episode_return: Typed[Library] = Field()
    episode_length: Typed[Library] = Field()
    episode_over: Typed[Library] = Field()
    level: Typed[Library] = Field()
    fault: Typed[Library] = Field()
    running: Field[Step[Library, Obs]] = Field()

    def __init__(self, rows: Rows, reader: Reader) -> None:
        """Not for users: steps come from a ``VecEnv`` or an ``Env``."""
        own = self.__dict__
        own["_rows"] = rows
        own["_reader"] = reader

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls._fields = _fields_of(cls)

    # These two are made from the rows alone, so `replace` takes neither and changes neither.

    @functools.cached_property
    def action_mask(self) -> Any:
        return self._unbatched(self._reader.action_mask(self._rows))

    @functools.cached_property
    def raw(self) -> Self:
        return type(self)(self._reader.raw_rows(self._rows), self._reader.raw)

    def info_array(self, key: Any, default: Any = ..., final: bool = False) -> Any:
        """Returns one key of the infos as an array of the batch's kind, with a row for each env.

        Args:
            key: The key, or a tuple of keys for a value in nested dicts.
            default: The value for the rows that lack the key. Without it, they are an error.
            final: If true, it reads `final_info`, which is what the step itself returned. Otherwise
                it reads `info`, which after an automatic reset is that reset's.

        Raises:
            UsageError: A row lacks the key, or the values are not numbers of one shape.

        Example:
            >>> with envloom.make_vec("FrozenLake-v1", 2, backend="serial") as envs:
            ...     step = envs.reset()
            >>> step.info_array("prob"), step.info_array("absent", default=0.5)
            (array([1, 1]), array([0.5, 0.5]))
        """
        rows, name = self._rows, "final_info" if flag(final, "final") else "info"
        if name in self._replaced:
            infos = getattr(self, name)
            infos = infos if isinstance(infos, Sequence) else [infos]
            cells = np.fromiter(map(freeze_info, infos), OBJECT, len(self))
        else:
            cells = info_cells(rows, final)
        return self._unbatched(self._reader.info_array(cells, rows, key, default))

    def __len__(self) -> int:
        return len(self._rows.flags)

    def __getitem__(self, rows: Any) -> Step[Library, Obs]:
        """Returns a copy of some rows.

        Args:
            rows: A slice, a mask or indices. An int gives a `Step` of one row.
        """
        step = self._batched()
        index = _positions(rows, len(step))
        values = step._derived(step._made(), lambda name, value: trees.take(value, index))
        return _assemble(type(step), step._rows.take(index), step._reader, step._replaced, values)

    def replace(self, **fields: Any) -> Self:
        """Returns a copy with other values in some fields.

        Args:
            **fields: The new values, each with a row for every row of this step. If you replace
                `terminated` or `truncated` but not `done`, then `done` follows them.

        Example:
            >>> with envloom.make_vec("CartPole-v1", 2, seed=0, backend="serial") as envs:
            ...     _ = envs.reset()
            ...     step = envs.step([0, 1])
            >>> step.replace(reward=step.reward / 4).reward
            array([0.25, 0.25], dtype=float32)
        """
        known = list(self._fields)
        if unknown := sorted(fields.keys() - set(known)):
            raise UsageError(f"cannot replace {unknown}: the fields of a Step are {known}")
        kept = {name: value for name, value in self._made().items() if name not in fields}
        values = self._derived(kept, lambda name, value: self._copy(value))
        values.update({name: self._checked(name, value) for name, value in fields.items()})
        replaced = self._replaced | fields.keys()
        if "done" not in fields and fields.keys() & {"terminated", "truncated"}:
            ended, cut = (fields.get(n, getattr(self, n)) for n in ("terminated", "truncated"))
            flags = {"terminated": ended, "truncated": cut}
            values["done"] = self._reader.outside_modes(operator.or_, ended, cut, given=flags)
            replaced |= {"done"}
        return _assemble(type(self), self._rows, self._reader, replaced, values)

    def to(self, device: Any) -> Self:
        """Returns a copy with every array on another device.

        Args:
            device: A device of the step's array library, or its name, such as `"cpu"`.
        """
        reader = self._reader.on(device)
        # A transform may work on its own device only.
        replaced = self._replaced | (frozenset() if reader.transform is None else _OBSERVATIONS)

        def moved(name: str, value: Any) -> Any:
            return copy.deepcopy(value) if name in _INFOS else trees.move(value, reader.arrays)

        names = replaced | self._made().keys()
        values = self._derived({name: getattr(self, name) for name in names}, moved)
        return _assemble(type(self), self._rows, reader, replaced, values)

    def as_dict(self) -> dict[str, Any]:
        """Returns every field except `running`, `action_mask` and `raw`, by name."""
        return {name: getattr(self, name) for name in DICT_KEYS}

    @staticmethod
    def concat(steps: Iterable[Step[NewLibrary, NewObs]]) -> Step[NewLibrary, NewObs]:
        """Returns one step with the rows of several, in order.

        Args:
            steps: One or more steps with equal shapes, array libraries and devices.

        Example:
            >>> with envloom.make_vec("CartPole-v1", 2, seed=0, backend="serial") as envs:
            ...     _ = envs.reset()
            ...     steps = [envs.step([0, 1]) for _ in range(3)]
            >>> envloom.Step.concat(steps).episode_length
            array([1, 1, 2, 2, 3, 3])
        """
        given = list(steps)
        if not given or not all(isinstance(step, Step) for step in given):
            raise UsageError("Step.concat needs a list of one or more Steps")
        parts = [step._batched() for step in given]
        kind, reader = type(parts[0]), parts[0]._reader
        if any(type(part) is not kind for part in parts):
            raise UsageError("cannot join the Steps of single envs and those of groups of agents")
        replaced = frozenset().union(*(part._replaced for part in parts))
        for other in {id(part._reader): part._reader for part in parts}.values():
            if other is not reader and _form(other) != _form(reader):
                raise UsageError(f"cannot join Steps of {_form(reader)} and of {_form(other)}")
            if (other.transform, other.obs_dtype) != (reader.transform, reader.obs_dtype):
                replaced |= _OBSERVATIONS
        values = {}
        for name in replaced.union(*(part._made() for part in parts)):
            each = [getattr(part, name) for part in parts]
            own = dict(enumerate(each)) if name in replaced else None
            values[name] = reader.outside_modes(trees.concat, each, reader.arrays, given=own)
        rows = Rows.concat([part._rows for part in parts])
        return _assemble(kind, rows, reader, replaced, values)

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise AttributeError(f"a Step is immutable; use step.replace({name}=...)")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError("a Step is immutable")

    def __reduce__(self) -> tuple[Any, ...]:
        state = (type(self), self._rows, self._reader, self._replaced, self._made())
        return _unpickle, (pickling.dumps(state),)  # a transform is often a lambda

    def __repr__(self) -> str:
        ids = np.array2string(self._rows.env_id, separator=", ", threshold=8)
        kind, array = type(self).__name__, self._reader.arrays.name
        return f"{kind}(rows={len(self)}, env_id={ids}, array={array!r})"

    def _make(self, name: str) -> Any:
        if name == "running":
            running = self._running()
            running.__dict__["_is_running"] = True
            return running
        return getattr(self._reader, name)(self._rows)

    def _made(self) -> dict[str, Any]:
        """The fields handed out so far. A copy starts from these, as the user may edit them."""
        return {name: value for name, value in self.__dict__.items() if name in self._fields}

    def _derived(self, fields: dict[str, Any], make: Callable[[str, Any], Any]) -> dict[str, Any]:
        """The fields of a copy: ``make(name, value)`` for each, outside any torch or JAX mode."""
        outside_modes, replaced = self._reader.outside_modes, self._replaced
        return {
            name: outside_modes(make, name, value, given=value if name in replaced else None)
            for name, value in fields.items()
        }

    def _batched(self) -> Step:
        return self

    def _unbatched(self, array: Any) -> Any:
        return array

    def _copy(self, value: Any) -> Any:
        return trees.take(value, np.arange(len(self)))

    def _checked(self, name: str, value: Any) -> Any:
        def check(leaf: Any) -> None:
            rows = leaf.shape[:1] if trees.is_array(leaf) else None
            if isinstance(leaf, Sequence):
                rows = (len(leaf),)
            if rows != (len(self),):
                raise UsageError(f"{name} must have {len(self)} rows, got {leaf!r:.80}")

        if name in _INFOS and isinstance(value, Sequence):
            value = trees.Objects(value)
        trees.map_leaves(check, value)
        return value

    def _running(self) -> Step:
        rows, kept = self._rows.running()
        running = type(self)(rows, self._reader)
        if not self._replaced:
            return running
        kept = np.arange(len(self)) if kept is None else kept
        given = {name: getattr(self, name) for name in self._replaced}
        values = self._reader.outside_modes(self._carried_over, running, kept, given=given)
        return _assemble(type(self), rows, self._reader, self._replaced, values)

    def _carried_over(self, running: Step, kept: Array) -> dict[str, Any]:
        """The replaced values for ``running``, except where a row must look as after a reset."""
        was_reset = np.append(self._rows.auto_reset(), True)[kept]  # -1 is for a new row
        mixed = np.where(was_reset, len(self) + np.arange(len(kept)), kept)
        values: dict[str, Any] = {}
        for name in sorted(self._replaced, key=lambda name: name in _SAME_AFTER_RESET):
            value = getattr(self, name)
            if name in ("env_id", "obs", "info") or not was_reset.any():
                values[name] = trees.take(value, kept)
            else:
                source = _SAME_AFTER_RESET.get(name, name)
                fresh = values[source] if source in values else running._make(source)
                values[name] = trees.take(trees.concat([value, fresh], self._reader.arrays), mixed)
        return values


def _fields_of(kind: type) -> tuple[str, ...]:
    """Every field that has rows: ``replace`` takes these, and copies and pickles keep them."""
    declared = {name: v for base in reversed(kind.__mro__) for name, v in vars(base).items()}
    return tuple(n for n, v in declared.items() if isinstance(v, Field) and n != "running")


FIELDS = Step._fields = _fields_of(Step)
# The keys of `as_dict` and of the server's default reply. Programs rely on exactly these.
DICT_KEYS = (
    *("env_id", "prev_obs", "action", "reward", "terminated", "truncated", "done", "final_obs"),
    *("final_info", "obs", "info", "first", "episode_return", "episode_length", "episode_over"),
    *("level", "fault"),
)


class SingleStep(Step):
    """The ``Step`` of an ``Env``. It has no batch axis, and its numbers are Python scalars.

    Observations and actions stay arrays. Indexing and ``Step.concat`` give batched steps.
    """

    def _make(self, name: str) -> Any:
        rows, reader = self._rows, self._reader
        if name == "running":
            live, kept = rows.running()
            if kept is not None:
                return Step(live, reader)  # no rows
            given = {name: getattr(self, name) for name in self._replaced}
            values = self._derived(given, lambda name, value: self._copy(value))
            return _assemble(SingleStep, live, reader, self._replaced, values)
        if name == "reward":
            return since_reset(rows, rows.reward).item()
        if name in _OBSERVATIONS or name in _INFOS or name == "action":
            return reader.outside_modes(
                trees.map_leaves, operator.itemgetter(0), super()._make(name)
            )
        return getattr(reader.on_host, name)(rows).item()

    def _batched(self) -> Step:
        if self._replaced:
            raise UsageError(
                f"{sorted(self._replaced)} were replaced on the Step of a single Env, which has no "
                "batch axis; index or join the steps first, then replace"
            )
        return Step(self._rows, self._reader)

    def _unbatched(self, array: Any) -> Any:
        return None if array is None else self._reader.outside_modes(operator.getitem, array, 0)

    def _copy(self, value: Any) -> Any:
        return copy.deepcopy(value)

    def _checked(self, name: str, value: Any) -> Any:
        return value

    def __repr__(self) -> str:
        return (
            f"Step(reward={self.reward}, terminated={self.terminated}, "
            f"truncated={self.truncated}, episode_length={self.episode_length})"
        )


def rows_of(step: Step) -> Rows:
    """The raw rows of a step, for envloom's own code. They must not be changed or handed out."""
    return step._rows


def replaced_in(step: Step) -> frozenset[str]:
    """The fields that no longer hold what the rows do."""
    return step._replaced


def is_running(step: Step) -> bool:
    """Whether this is the ``running`` of another, and so lacks the ends of episodes."""
    return step._is_running


def reader_of(step: Step) -> Reader:
    return step._reader


_S = TypeVar("_S", bound=Step)


def _assemble(
    kind: type[_S], rows: Rows, reader: Reader, replaced: frozenset[str], values: dict[str, Any]
) -> _S:
    step = kind(rows, reader)
    step.__dict__.update(values, _replaced=replaced)
    return step


def _unpickle(data: bytes) -> Any:
    return _assemble(*pickles.loads(data))


def _form(reader: Reader) -> str:
    """Describes what two steps must have in common to be joined."""
    leaves = reader.obs_layout.leaves + reader.action_layout.leaves
    shapes = ", ".join(f"{leaf.name} {leaf.dtype}{list(leaf.shape)}" for leaf in leaves)
    shapes += "" if reader.raw_columns is None else f", normalised from {_form(reader.raw)},"
    return f"{shapes} in {reader.arrays.name} on {reader.arrays.device or 'the default device'}"


def _positions(rows: Any, length: int) -> Array:
    positions = np.arange(length)
    if isinstance(rows, slice):
        return positions[rows].copy()  # torch takes no index with a negative stride
    try:
        index = as_numbers(rows, "the index of a Step")
    except BadValue as error:
        raise TypeError(str(error)) from None
    if index.ndim > 1 or (index.dtype.kind == "b" and index.shape != (length,)):
        raise IndexError(f"a Step of {length} rows cannot be indexed with shape {index.shape}")
    return np.atleast_1d(positions[index]) if index.size else positions[:0]
