"""``make_splits``: batches for training, validation and test, on levels that do not overlap."""

from __future__ import annotations

import contextlib
import inspect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Self

from envloom._batch.builder import Arguments, Builder
from envloom._batch.checkpoint import require_kind, well_formed
from envloom._batch.make import Source, make_vec
from envloom._batch.vec_env import VecEnv, core_of
from envloom._collect.decision import Policy, check_policy
from envloom._collect.evaluate import Evaluation, play
from envloom._collect.gap import SplitsEvaluation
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
    """Three batches on consecutive ranges of levels from 0. Each is built when it is first used.

    Args:
        env: As for ``make_vec``.
        num_envs: The size of each batch.
        train: The number of training levels; likewise ``valid`` and ``test``.
        arguments: Any others of ``make_vec``, such as ``seed`` or ``transform``, for all three.
    """
    if "levels" in arguments:
        raise UsageError(
            "make_splits sets the levels itself: give train=, valid= and test= instead"
        )
    if isinstance(arguments.get("wrappers"), Iterator):
        arguments["wrappers"] = tuple(arguments["wrappers"])  # it is read three times
    given = inspect.signature(make_vec).bind(env, num_envs, **arguments)
    given.apply_defaults()
    record = given.arguments["record"]
    sizes = {"train": train, "valid": valid, "test": test}
    edges = [0, *itertools.accumulate(positive(size, name) for name, size in sizes.items())]
    levels = dict(zip(sizes, itertools.starmap(range, itertools.pairwise(edges)), strict=True))
    # A mistake shows now, not at the first test, days later.
    builders = {
        name: Builder(
            Arguments(**given.arguments | {"levels": own, "record": _within(record, name)})
        )
        for name, own in levels.items()
    }
    return Splits(builders, levels)


def _within(record: Any, name: str) -> Any:
    """Each split records into a folder of its own."""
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
    """Made by ``make_splits``.

    Attributes:
        levels: The range of each split: ``levels["test"]``.
    """

    def __init__(self, builders: dict[str, Builder], levels: dict[str, range]) -> None:
        """Not for users: call ``make_splits``."""
        self.levels: Mapping[str, range] = MappingProxyType(levels)
        self._builders = builders
        self._built: dict[str, VecEnv] = {}
        self._closed = False

    @property
    def train(self) -> VecEnv:
        return self._batch("train")

    @property
    def valid(self) -> VecEnv:
        return self._batch("valid")

    @property
    def test(self) -> VecEnv:
        return self._batch("test")

    @property
    def obs_shape(self) -> Any:
        """As on ``VecEnv``. It builds ``train`` if no split has been built."""
        return self._any().obs_shape

    @property
    def action_size(self) -> int | None:
        """As on ``VecEnv``. It builds ``train`` if no split has been built."""
        return self._any().action_size

    def evaluate(
        self,
        policy: Policy,
        episodes: int | None = None,
        *,
        seed: int = 0,
        max_steps: int | None = None,
        progress: bool = True,
    ) -> SplitsEvaluation:
        """``envloom.evaluate`` on each split, with the gap between ``train`` and ``test``.

        The training levels are played in a batch of their own, so ``train`` stays where it is.
        """
        check_policy(policy)

        def on(envs: VecEnv, name: str) -> Evaluation:
            label = f"evaluating {name}"
            return play(envs, policy, episodes, seed, None, max_steps, progress, label)

        valid, test = on(self.valid, "valid"), on(self.test, "test")
        with self._builders["train"].build() as copy:
            if "train" in self._built:
                _copy_settings(self.train, copy)
            return SplitsEvaluation(on(copy, "train"), valid, test)

    def state_dict(self) -> dict[str, Any]:
        """As on ``VecEnv``, for all three splits. It builds none."""
        return checkpoint_file.as_state_dict(self._content())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """As on ``VecEnv``: every split is loaded, or none. It builds those that had been used."""
        self._load(checkpoint_file.from_state_dict(state))

    def save(self, path: checkpoint_file.Where) -> None:
        checkpoint_file.write(path, self._content())

    def load(self, path: checkpoint_file.Where) -> None:
        self._load(checkpoint_file.read(path))

    def close(self) -> None:
        """Closes the splits that were built. A second call does nothing."""
        self._closed = True
        with contextlib.ExitStack() as stack:  # all of them, even if one is interrupted
            for batch in self._built.values():
                stack.callback(batch.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Splits({', '.join(f'{name}={levels}' for name, levels in self.levels.items())})"

    def _identity(self) -> dict[str, Any]:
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
        for name in self._built.keys() - saved.keys():  # unused there, so as good as new
            with self._builders[name].build(seeds) as new:
                saved[name] = core_of(new).checkpoints().state()
        with contextlib.ExitStack() as stack:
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

    def _any(self) -> VecEnv:
        return next(iter(self._built.values())) if self._built else self.train

    def _batch(self, name: str) -> VecEnv:
        if name not in self._built:
            self._require_open()
            self._built[name] = self._builders[name].build()
        return self._built[name]
