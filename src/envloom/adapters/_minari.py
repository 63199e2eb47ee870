"""Writes a batch's episodes as a Minari dataset."""

from __future__ import annotations

import contextlib
import copy
import inspect
import itertools
import shutil
import string
import warnings
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Self

import gymnasium
import minari
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_dataset import parse_dataset_id
from minari.storage import get_dataset_path

from envloom._batch.batch import core_of
from envloom._batch.vec_env import VecEnv
from envloom._collect.rollout import Rollout
from envloom._data.infos import thaw_info
from envloom._data.layout import ARRAY_SPACES, Layout, Space, children
from envloom._data.rows import TERMINATED, TRUNCATED
from envloom._data.step import Step, is_running, reader_of, replaced_in, rows_of
from envloom._multi.multi_env import MultiEnv
from envloom._util.arguments import flag
from envloom._util.errors import UsageError, summary
from envloom._util.frozen import thaw
from envloom._util.interrupts import Guard
from envloom.adapters._episodes import Episode, Episodes

_OURS = ("dataset_id", "buffer", "observation_space", "action_space", "jpeg_encoding")
_LONGEST_TEXT = 4096  # for a space of text that states no limit, such as MiniGrid's missions


class MinariWriter:
    """What `to_minari` returns.

    Attributes:
        dataset_id: What `minari.load_dataset` takes.
        episodes: The number of episodes written so far.
    """

    def __init__(
        self, envs: VecEnv, dataset_id: str, infos: bool, metadata: dict[str, Any]
    ) -> None:
        if isinstance(envs, MultiEnv):
            raise UsageError(
                "a Minari episode has one agent, and this batch has several: keep the arrays of "
                "envloom.rollout instead"
            )
        if not isinstance(envs, VecEnv):
            raise UsageError(f"to_minari needs a batch from make_vec, got {envs!r:.80}")
        core = core_of(envs)
        core.supervisor.require_open()
        raw = core.reader.raw_columns
        self._obs = core.reader.obs_layout if raw is None else raw.layout
        self._action, self._infos = core.reader.action_layout, flag(infos, "infos")
        self.dataset_id, self.episodes = dataset_id, 0
        stored = _storable(self._obs.space, "obs"), _storable(self._action.space, "action")
        self._episodes: Episodes | None = Episodes(core)
        spec = _given_spec(metadata.pop("env")) if "env" in metadata else _spec_of(envs)
        self._seeds = core.records.seeds
        self._added = weakref.WeakValueDictionary[int, Step | Rollout]()
        self._guard = Guard()
        self._guard.defers = True  # so that Ctrl-C never cuts into a write
        self._storage = self._guard.run(_new_storage, dataset_id, *stored, spec, metadata)

    def add(self, data: Step | Rollout) -> None:
        """Takes what the batch gave next, and writes each episode that ends in it.

        Args:
            data: The result of a `reset`, `step`, `recv` or `rollout`. Add each once, in order.

        Raises:
            UsageError: It does not follow what was added before, or is of another kind of batch.
                Nothing has changed.
        """
        self._guard.run(self._add, data)

    def close(self) -> None:
        """Drops the unfinished episodes. The finished ones have all been written already."""
        self._guard.run(self._write)
        self._episodes = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _add(self, data: Step | Rollout) -> None:
        if self._episodes is None:
            raise UsageError(f"the dataset {self.dataset_id!r} has been closed")
        if not isinstance(data, Step | Rollout):
            raise UsageError(f"add takes a Step or a Rollout, got {data!r:.80}")
        if isinstance(data, Step) and (names := replaced_in(data)):
            raise UsageError(
                f"a dataset holds what the envs gave, but this Step has other values in "
                f"{sorted(names)}: add it as the batch returned it"
            )
        if isinstance(data, Step) and (is_running(data) or self._seeds.are_overridden):
            raise UsageError(
                "the Step that a policy gets, step.running, leaves out the ends of episodes: add "
                "the whole result of each step, or that of rollout"
            )
        if self._added.get(id(data)) is data:
            raise UsageError(f"this {type(data).__name__} has been added already")
        given, data = data, data.raw
        reader = reader_of(data if isinstance(data, Step) else data.last)
        for ours, theirs in ((self._obs, reader.obs_layout), (self._action, reader.action_layout)):
            if ours is not theirs and _form(ours) != _form(theirs):
                raise UsageError(f"the dataset has {_form(ours)}, but this has {_form(theirs)}")
        if isinstance(data, Step):
            self._episodes.add_step(rows_of(data))
        else:
            for _ in self._episodes.add_rollout(data):
                self._write()
        self._added[id(given)] = given
        self._write()

    def _write(self) -> None:
        if self._episodes is None or not (finished := self._episodes.finished):
            return
        buffers = list(map(self._buffer, finished))
        self._episodes.finished = []
        self._storage.update_episodes(buffers)
        self.episodes += len(buffers)

    def _buffer(self, episode: Episode) -> EpisodeBuffer:
        terminations, truncations = np.zeros((2, len(episode.rewards)), bool)
        terminations[-1], truncations[-1] = episode.flags & TERMINATED, episode.flags & TRUNCATED
        options = thaw(episode.options)
        # A seed without its options would replay another episode. HDF5 has no larger ints.
        replays = episode.seed is not None and episode.seed < 2**63 and _fits_hdf5(options or {})
        infos = [thaw_info(cell, 0) for cell in episode.infos] if self._infos else [{}]
        columns: dict[str, Any] = {
            "observations": _stacked(self._obs, episode.obs),
            "actions": _stacked(self._action, episode.actions),
            "rewards": np.array(episode.rewards),
            "terminations": terminations,
            "truncations": truncations,
            "infos": _info_columns(infos),
        }
        return EpisodeBuffer(
            seed=episode.seed if replays else None, options=options if replays else None, **columns
        )


def _new_storage(
    dataset_id: Any, obs: Space, action: Space, spec: EnvSpec | None, metadata: dict[str, Any]
) -> Any:
    """Creates an empty dataset. If that fails, it leaves no folder behind."""
    known = inspect.signature(minari.create_dataset_from_buffers).parameters.keys() - {*_OURS}
    if unknown := sorted(metadata.keys() - known):
        raise UsageError(f"to_minari takes the metadata {sorted(known)}, and got {unknown}")
    try:
        parse_dataset_id(dataset_id)
    except (TypeError, ValueError):
        raise UsageError(
            f'dataset_id must be like "cartpole/random-v0", with a version, got {dataset_id!r:.80}'
        ) from None
    if (folder := get_dataset_path(dataset_id)).exists():
        raise UsageError(
            f"the dataset {dataset_id!r} already exists, in {folder}: choose another version, or "
            f"remove it with minari.delete_dataset({dataset_id!r})"
        )
    spaces_ = {"observation_space": obs, "action_space": action}
    try:
        # Minari warns of each piece of metadata that is left out. Given an env, it would build one.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            dataset = minari.create_dataset_from_buffers(
                dataset_id, [], jpeg_encoding=False, **spaces_, **{"eval_env": spec, **metadata}
            )
        if spec is not None:
            dataset.storage.update_metadata({"env_spec": spec.to_json()})
    except Exception as error:
        if "already exists" not in str(error):  # another process has just made it
            shutil.rmtree(folder, ignore_errors=True)
        raise UsageError(f"Minari could not create {dataset_id!r}: {summary(error)}") from error
    return dataset.storage


def _spec_of(envs: VecEnv) -> EnvSpec | None:
    """The spec from which Gymnasium builds these envs again, wrappers and all, if there is one."""
    about = envs.describe()
    if (backend := about["backend"]) == "remote":
        return None
    # A spec has one time limit, which Gymnasium puts back below all of the user's wrappers.
    below = list(itertools.dropwhile("TimeLimit".__ne__, about["layers"]))[1:-1]
    if set(below) - {"OrderEnforcing", "PassiveEnvChecker"}:
        return None
    try:
        # Compiled envs are all alike, and each that is asked would have to build a real env.
        specs = envs.get_attr("spec", [0] if backend == "compiled" else None)
        texts = {spec.to_json() for spec in specs}
    except UsageError:  # the envs are in flight
        raise
    except (AttributeError, TypeError, ValueError):  # it has none, or one that JSON cannot hold
        return None
    is_complete = all(wrapper.kwargs is not None for wrapper in specs[0].additional_wrappers)
    return specs[0] if is_complete and len(texts) == 1 else None


def _given_spec(env: Any) -> EnvSpec | None:
    spec = gymnasium.spec(env) if isinstance(env, str) else getattr(env, "spec", env)
    if spec is not None and not isinstance(spec, EnvSpec):
        raise UsageError(f"env must be a Gymnasium id, spec or env, got {env!r:.80}")
    return spec


def _storable(space: Space, name: str) -> Space:
    """The space as Minari can store it."""
    if (parts := children(space)) is not None:
        pairs = [(key, _storable(part, f"{name}[{key!r}]")) for key, part in parts]
        if isinstance(space, spaces.Tuple):
            return spaces.Tuple([part for _, part in pairs])
        if all(map(_is_name, dict(pairs))):
            return spaces.Dict(pairs)
        raise UsageError(f"Minari needs keys of text without a /, but {name} has {[*dict(pairs)]}")
    if isinstance(space, (*ARRAY_SPACES, spaces.Text)):
        return space
    with contextlib.suppress(NotImplementedError):
        if isinstance(copy.deepcopy(space).sample(), str):
            return spaces.Text(_LONGEST_TEXT, min_length=0, charset=string.printable)
    raise UsageError(f"Minari stores only arrays and text, but {name} is a {type(space).__name__}")


def _form(layout: Layout) -> str:
    return ", ".join(f"{leaf.name} {leaf.dtype}{list(leaf.shape)}" for leaf in layout.leaves)


def _stacked(layout: Layout, values: list[list[Any]]) -> Any:
    columns = zip(layout.leaves, zip(*values, strict=True), strict=True)
    return layout.join(
        [[str(thaw(x)) for x in own] if leaf.shapeless else np.array(own) for leaf, own in columns]
    )


def _info_columns(infos: Sequence[Mapping[Any, Any]]) -> dict[str, Any]:
    """Minari needs a value for every observation, so this has only the keys that all infos have."""
    columns: dict[str, Any] = {}
    for key in infos[0]:
        if not (_is_name(key) and all(key in info for info in infos)):
            continue
        values = [info[key] for info in infos]
        if all(isinstance(value, Mapping) for value in values):
            columns[key] = _info_columns(values)
        elif all(map(_is_text, values)):
            columns[key] = values
        elif (numbers := _numbers(values)) is not None:
            columns[key] = numbers
    return columns


def _fits_hdf5(options: Mapping[Any, Any]) -> bool:
    """Whether Minari gives these options back. It keeps them in attributes, of at most 64 KiB."""

    def fits(value: Any) -> bool:
        if type(value) is dict:
            return bool(value) and _fits_hdf5(value)
        return _is_text(value) or ((array := _numbers(value)) is not None and array.nbytes < 2**15)

    return all(_is_name(key) and fits(value) for key, value in options.items())


def _numbers(values: Any) -> Any:
    """The values as one array of numbers that is not empty, or ``None``."""
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        if (array := np.asarray(values)).dtype.kind in "biuf" and array.size:
            return array
    return None


def _is_name(key: Any) -> bool:
    return _is_text(key) and key not in ("", ".") and "/" not in key


def _is_text(value: Any) -> bool:
    return type(value) is str and "\0" not in value
