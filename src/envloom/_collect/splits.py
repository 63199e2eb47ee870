"""``make_splits``: batches for training, validation and test, on levels that do not overlap."""

from __future__ import annotations

import contextlib
import inspect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Self

from envloom._batch.batch import core_of
from envloom._batch.builder import Arguments, Builder
from envloom._batch.checkpoint import require_kind, well_formed
from envloom._batch.make import Source, make_vec
from envloom._batch.vec_env import VecEnv
from envloom._collect.decision import Policy, check_policy
from envloom._collect.evaluate import run_evaluation
from envloom._collect.gap import SplitsEvaluation
from envloom._data.normalize.normalizer import Normalizer
from envloom._render.recording import Record
from envloom._runner.operations import SetAttr
from envloom._state import checkpoint_file
from envloom._state.identity import require_same
from envloom._util.arguments import positive
from envloom._util.errors import UsageError


def make_splits(
    env: Source | Sequence[Source],
    num_envs: int | None = 8,
    *,
    train: int = 1024,
    valid: int = 128,
    test: int = 128,
    **arguments: Any,
) -> Splits:
    """Makes batches for training, validation and test, on ranges of levels that do not overlap.

    The ranges follow each other from level 0. A level is Procgen's level seed, and for any other
    env its reset seed. The arguments are checked now, but each batch is built when first used.

    Args:
        env: An env's name or factory, or a list of them, as for `make_vec`.
        num_envs: The number of envs in each batch.
        train: The number of training levels.
        valid: The number of validation levels.
        test: The number of test levels.
        **arguments: Any other arguments of `make_vec` except `levels`, for all three batches.
            With `record`, each split records into a subfolder with its name. With
            `normalize`, only `train` updates the statistics, and the other two have a frozen view
            of them. Either then builds `train` too.

    Returns:
        A `Splits`. Close it, or use it in a `with` statement.

    Raises:
        UsageError: An argument is invalid.

    Example:
        >>> with envloom.make_splits("CartPole-v1", 2, train=100, valid=10, test=10) as splits:
        ...     splits.levels["test"]
        range(110, 120)
    """
    if "levels" in arguments:
        raise UsageError(
            "make_splits sets the levels itself: give train=, valid= and test= instead"
        )
    if isinstance(arguments.get("wrappers"), Iterator):
        arguments["wrappers"] = tuple(arguments["wrappers"])  # each split reads it
    given = inspect.signature(make_vec).bind(env, num_envs, **arguments)
    given.apply_defaults()
    record = given.arguments["record"]
    sizes = {"train": train, "valid": valid, "test": test}
    edges = [0, *itertools.accumulate(positive(size, name) for name, size in sizes.items())]
    levels = dict(zip(sizes, itertools.starmap(range, itertools.pairwise(edges)), strict=True))
    # A Builder checks its arguments, so a mistake shows now and not at the first test, days later.
    builders = {
        name: Builder(
            Arguments(**given.arguments | {"levels": own, "record": _in_subfolder(record, name)})
        )
        for name, own in levels.items()
    }
    return Splits(builders, levels)


def _in_subfolder(record: Any, name: str) -> Any:
    """The ``record`` argument for one split, which records into a folder of its own."""
    if not isinstance(record, Record):
        return record
    return Record(record.folder / name, record.env_ids, record.format)


def _copy_settings(source: VecEnv, copy: VecEnv) -> None:
    """Gives ``copy`` the reset options and the attributes that the user has set on ``source``."""
    settings, core = core_of(source).records.settings, core_of(copy)
    core.session.set_options(None, settings.options)
    for env_id, attributes in settings.attributes.items():
        for name, value in attributes.items():
            core.ask([env_id], SetAttr(name, value))


class Splits:
    """Three batches of one env, on separate levels. `make_splits` makes it.

    Attributes:
        levels: The range of levels of each split, under `"train"`, `"valid"` and `"test"`.

    Example:
        >>> with envloom.make_splits("CartPole-v1", 2, backend="serial") as splits:
        ...     step = splits.valid.reset()
        ...     all(level in splits.levels["valid"] for level in step.level.tolist())
        True
    """

    def __init__(self, builders: dict[str, Builder], levels: dict[str, range]) -> None:
        """Not for users: call `make_splits`."""
        self.levels: Mapping[str, range] = MappingProxyType(levels)
        self._builders = builders
        self._built: dict[str, VecEnv] = {}
        self._closed = False

    @property
    def train(self) -> VecEnv:
        """The batch on the training levels. It is built when first used."""
        return self._batch("train")

    @property
    def valid(self) -> VecEnv:
        """The batch on the validation levels. It is built when first used."""
        return self._batch("valid")

    @property
    def test(self) -> VecEnv:
        """The batch on the test levels. It is built when first used."""
        return self._batch("test")

    @property
    def obs_shape(self) -> Any:
        """`VecEnv.obs_shape` of the splits. This builds `train` if no split has been built."""
        return self._any_batch().obs_shape

    @property
    def action_size(self) -> int | None:
        """`VecEnv.action_size` of the splits. This builds `train` if no split has been built."""
        return self._any_batch().action_size

    def evaluate(
        self,
        policy: Policy,
        episodes: int | None = None,
        *,
        seed: int = 0,
        max_steps: int | None = None,
        progress: bool = True,
    ) -> SplitsEvaluation:
        """Runs `envloom.evaluate` on each split, to measure the generalisation gap.

        The training levels are played in a temporary batch, so `train` stays in its episodes. That
        batch gets the reset options and the `set_attr` values of `train`. `valid` and `test` need
        a `reset` afterwards.

        Args:
            policy: A function from a `Step` to actions or a `Decision`.
            episodes: How many episodes to play in each split. The default is one on each level.
            seed: The seeds of the episodes are derived from it.
            max_steps: Stops an episode after this many steps.
            progress: Whether to show a progress bar, if standard error is a terminal.

        Returns:
            A `SplitsEvaluation`.

        Example:
            >>> with envloom.make_splits("CartPole-v1", 2, backend="serial") as splits:
            ...     splits.evaluate(lambda step: step.obs[:, 2] > 0, episodes=4)
            SplitsEvaluation(train=..., valid=..., test=..., gap=..., gap_ci95=(..., ...))
        """
        check_policy(policy)
        plan = policy, episodes, seed, None, max_steps, progress
        valid = run_evaluation(self.valid, "evaluating valid", *plan)
        test = run_evaluation(self.test, "evaluating test", *plan)
        with self._builders["train"].build(view=self._view()) as copy:
            if "train" in self._built:
                _copy_settings(self.train, copy)
            return SplitsEvaluation(run_evaluation(copy, "evaluating train", *plan), valid, test)

    def state_dict(self) -> dict[str, Any]:
        """Returns one checkpoint of all three splits, as `VecEnv.state_dict` does for a batch.

        A split that has not been used is not built for this.

        Raises:
            CheckpointError: An env cannot be saved exactly.

        Example:
            >>> with envloom.make_splits("CartPole-v1", 2) as splits:
            ...     saved = splits.train.reset()
            ...     state = splits.state_dict()
            ...     _ = splits.train.step([0, 1])
            ...     splits.load_state_dict(state)
            ...     np.array_equal(splits.train.observe().obs, saved.obs)
            True
        """
        return checkpoint_file.as_state_dict(self._content())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continues from a checkpoint. Either every split is loaded, or none is.

        The splits that were in use when it was saved are built for this.

        Args:
            state: The `state_dict()` of splits with the same env, batch size and levels.

        Raises:
            CheckpointError: The checkpoint is damaged, or belongs to other splits.
        """
        self._load(checkpoint_file.from_state_dict(state))

    def save(self, path: checkpoint_file.Where) -> None:
        """Writes the checkpoint of `state_dict` to a file.

        Args:
            path: The file to write. An existing one is replaced atomically.

        Example:
            >>> with envloom.make_splits("CartPole-v1", 2) as splits:
            ...     saved = splits.train.reset()
            ...     splits.save("splits.safetensors")
            >>> with envloom.make_splits("CartPole-v1", 2) as splits:
            ...     splits.load("splits.safetensors")
            ...     np.array_equal(splits.train.observe().obs, saved.obs)
            True
        """
        checkpoint_file.write(path, self._content())

    def load(self, path: checkpoint_file.Where) -> None:
        """Continues from a checkpoint file, as `load_state_dict` does from a dict.

        Args:
            path: A file that `save` wrote.
        """
        self._load(checkpoint_file.read(path))

    def close(self) -> None:
        """Closes the splits that were built. A second call does nothing."""
        self._closed = True
        with contextlib.ExitStack() as stack:  # closes all, even if one is interrupted
            for batch in self._built.values():
                stack.callback(batch.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Splits({', '.join(f'{name}={levels}' for name, levels in self.levels.items())})"

    def _identity(self) -> dict[str, Any]:
        """What a checkpoint must agree with to be loaded."""
        self._require_open()
        return {
            "env": self._builders["train"].name,
            "num_envs": len(self._builders["train"].seeds),
            "levels": dict(self.levels),
        }

    def _content(self) -> bytes:
        identity = self._identity()
        splits = {name: core_of(batch).checkpoints().state() for name, batch in self._built.items()}
        seeds = self._builders["train"].seeds  # for a split that is built later
        state = {"kind": "splits", "identity": identity, "seeds": seeds, "splits": splits}
        return checkpoint_file.pack(state, {"env": identity["env"], "splits": list(splits)})

    def _load(self, state: dict[str, Any]) -> None:
        identity = self._identity()
        with well_formed():
            require_kind(state, "splits")
            require_same(state["identity"], identity)
            seeds, saved = list(state["seeds"]), dict(state["splits"])
        # A split that the saved run had not yet used goes back to the state of a new batch.
        for name in self._built.keys() - saved.keys():
            with self._build(name, seeds) as new:
                saved[name] = core_of(new).checkpoints().state()
        with contextlib.ExitStack() as stack:  # if one split is refused, none is changed
            for name in self.levels:
                if name in saved:
                    stack.enter_context(
                        core_of(self._batch(name)).checkpoints().loading(saved[name])
                    )
        for builder in self._builders.values():
            builder.seeds = seeds

    def _require_open(self) -> None:
        if self._closed:
            raise UsageError("the splits have been closed")

    def _any_batch(self) -> VecEnv:
        return next(iter(self._built.values())) if self._built else self.train

    def _batch(self, name: str) -> VecEnv:
        if name not in self._built:
            self._require_open()
            self._built[name] = self._build(name)
        return self._built[name]

    def _build(self, name: str, seeds: list[int | None] | None = None) -> VecEnv:
        return self._builders[name].build(seeds, None if name == "train" else self._view())

    def _view(self) -> Normalizer | None:
        """The frozen normaliser of every batch but ``train``, if the splits normalise."""
        normalizer = None if self._builders["train"].normalize is None else self.train.normalizer
        return None if normalizer is None else normalizer.frozen()
