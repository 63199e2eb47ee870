"""Checks the arguments of ``make_vec``, starts a back end, and assembles the ``VecEnv``."""

from __future__ import annotations

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any, cast, get_args

from envloom._backends.choice import Choice
from envloom._backends.protocol import Backend
from envloom._batch.core import BatchCore
from envloom._batch.env_settings import EnvSettings
from envloom._batch.env_status import EnvStatus
from envloom._batch.rank_seeds import warn_if_shared
from envloom._batch.records import Records
from envloom._batch.session import Session
from envloom._batch.vec_env import VecEnv
from envloom._data import seeds as seeding
from envloom._data.arrays import Arrays, Dtype, arrays_for
from envloom._data.layout import Layout
from envloom._data.levels import checked_levels
from envloom._data.normalize.normalizer import Normalizer
from envloom._data.normalize.scaler import Scaler, Scaling, checked_normalize
from envloom._data.reader import Reader
from envloom._data.seeds import Seeds
from envloom._envs.catalogue import name_of
from envloom._envs.recipe import Recipe, own_kwargs
from envloom._kernels.scaler import scaler_beside_kernel
from envloom._render.recording import checked_record
from envloom._render.window import recipe_for
from envloom._runner.plan import Plan, Start
from envloom._state.identity import identity
from envloom._state.journal import Journal
from envloom._util.arguments import flag, one_of, positive, seconds
from envloom._util.errors import EnvError, UsageError
from envloom._util.machine import available_memory, require_memory

_LEAST_PER_ENV = 1024  # bytes: the env object, its EnvState and the caller's records


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arguments:
    """The arguments of ``make_vec`` as the user gave them, before any check."""

    env: Any
    num_envs: Any
    seed: Any
    autoreset: Any
    backend: Any
    workers: Any
    array: Any
    device: Any
    obs_dtype: Any
    transform: Any
    normalize: Any
    wrappers: Any
    env_kwargs: Any
    levels: Any
    timeout: Any
    on_fault: Any
    max_restarts: Any
    check_nan: Any
    record: Any
    ray_options: Any
    worker_init: Any
    start: Any
    isolate_random: Any
    kernels: Any


class Builder:
    """Checks and copies every argument at once, and builds a batch when asked.

    Attributes:
        name: The env's, or each env's if they differ.
        seeds: One for each env, for the next batch that is built.
        normalize: As it was given.
    """

    def __init__(self, given: Arguments) -> None:
        sources, count = _sources(given.env, given.num_envs)
        plan = Plan(
            num_envs=count,
            autoreset=flag(given.autoreset, "autoreset"),
            check_nan=flag(given.check_nan, "check_nan"),
            levels=checked_levels(given.levels),
            timeout=seconds(given.timeout, "timeout"),
            memory=available_memory(),
            restart=one_of(given.on_fault, "on_fault", ("raise", "restart")) == "restart",
            start=cast(Start, one_of(given.start, "start", get_args(Start))),
            kernels=flag(given.kernels, "kernels"),
        )
        self._max_restarts = positive(given.max_restarts, "max_restarts", least=0)
        require_memory(count, _LEAST_PER_ENV, plan.memory)
        self.seeds = seeding.expand(given.seed, range(count))
        arrays, transform = arrays_for(given.array, given.device), given.transform
        if transform is not None and not callable(transform):
            raise UsageError(f"transform must be callable, got {transform!r:.80}")
        self._form = arrays, _obs_dtype(given.obs_dtype, arrays), transform
        self.normalize = checked_normalize(given.normalize)
        self._isolate = flag(given.isolate_random, "isolate_random")
        recipes = _recipes(sources, given, plan)
        self._kwargs = own_kwargs(given.env_kwargs or {})
        names = [recipe.name for recipe in recipes]
        self.name = names[0] if len(set(names)) == 1 else names
        self._plan = dataclasses.replace(plan, record=checked_record(given.record, count))
        asked = given.backend, given.workers, given.ray_options
        self._choice = Choice(*asked, recipes, self._plan)

    def build(
        self,
        seeds: list[int | None] | None = None,
        view: Normalizer | None = None,
        scaling: Callable[[Layout, int], Scaling] | None = None,
    ) -> VecEnv:
        """Builds a batch.

        Args:
            view: A frozen normaliser, to use in place of ``normalize``.
            scaling: Without ``normalize``, makes a scaler from the layout and the number of envs.
        """
        plan, seeds = self._plan, seeds or self.seeds
        warn_if_shared(self.name, seeds)
        backend = self._start(seeds)
        try:
            obs, action = layouts = backend.spec.layouts()
            reader = Reader(obs, action, *self._form)
            scaler = None
            if self.normalize is not None:
                compiled = backend.spec.settings.get("kernel") and not backend.worker_pids
                kind = scaler_beside_kernel if compiled else Scaler
                scaling = functools.partial(kind, view or self.normalize)
            if scaling is not None:
                scaler = scaling(obs, plan.num_envs)
                reader = reader.of_normalized(scaler.layout, scaler.raw)
            records = Records(
                EnvStatus(plan.num_envs, plan.autoreset, reader.raw_columns),
                Seeds(seeds),
                EnvSettings(plan.num_envs),
                Journal(action, plan.num_envs) if self._choice.journalled else None,
                scaler,
            )
            session = Session(backend, records, self._max_restarts if plan.restart else None)
            description = self._description(backend, reader, scaler)
            known_as = identity(description, layouts, self._kwargs, plan.levels)
            return VecEnv(BatchCore(session, reader, description, known_as))
        except BaseException:
            backend.close()
            raise

    def _start(self, seeds: list[int | None]) -> Backend:
        try:
            return self._choice.start(seeds, self._isolate)
        except EnvError as error:
            if not (self._plan.restart and self._max_restarts):
                raise
            logging.getLogger("envloom").warning("restarting: env %d %s", error.env_id, error.cause)
        return self._choice.start(seeds, self._isolate)

    def _description(
        self, backend: Backend, reader: Reader, scaler: Scaling | None
    ) -> dict[str, Any]:
        plan, record = self._plan, self._plan.record
        device, dtype = reader.arrays.device, reader.obs_dtype
        return {
            "env": self.name,
            "num_envs": plan.num_envs,
            "backend": backend.name,
            "workers": len(backend.worker_pids),
            "start": None,  # a back end with workers overrides this in spec.settings
            "isolate_random": self._isolate,
            "autoreset": plan.autoreset,
            "array": reader.arrays.name,
            "device": None if device is None else str(device),
            "obs_dtype": dtype and str(dtype.native).removeprefix("torch."),
            "transform": None if reader.transform is None else name_of(reader.transform),
            "normalize": scaler and scaler.describe(),
            "timeout": plan.timeout,
            "on_fault": "restart" if plan.restart else "raise",
            "max_restarts": self._max_restarts,
            "check_nan": plan.check_nan,
            "record": record and {**dataclasses.asdict(record), "folder": str(record.folder)},
            "levels": plan.levels if isinstance(plan.levels, range | None) else list(plan.levels),
            **backend.spec.settings,
        }


def _sources(env: Any, num_envs: Any) -> tuple[list[Any], int]:
    """One source for all envs or one for each, and the number of envs."""
    listed = isinstance(env, list | tuple)
    sources = list(env) if listed else [env]
    if not sources:
        raise UsageError("the list of envs is empty")
    count = len(sources) if num_envs is None else positive(num_envs, "num_envs")
    if listed and count != len(sources):
        raise UsageError(f"num_envs is {count}, but the list has {len(sources)} envs")
    return sources, count


def _recipes(sources: list[Any], given: Arguments, plan: Plan) -> list[Recipe]:
    wrappers, kwargs, init = given.wrappers, given.env_kwargs, given.worker_init
    if init is not None and not callable(init):
        raise UsageError(f"worker_init must be a function with no arguments, got {init!r:.80}")
    wrappers = tuple(wrappers) if isinstance(wrappers, Iterable) else (wrappers,)
    if not all(map(callable, wrappers)):
        raise UsageError(f"wrappers must be functions from an env to an env, got {wrappers!r:.80}")
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise UsageError(f"env_kwargs must be a dict, got {kwargs!r:.80}")
    kwargs = own_kwargs(kwargs or {})
    recipes = [recipe_for(s, dict(kwargs), plan.autoreset, plan.levels) for s in sources]
    return [dataclasses.replace(recipe, wrappers=wrappers, worker_init=init) for recipe in recipes]


def _obs_dtype(given: Any, arrays: Arrays) -> Dtype | None:
    try:
        return None if given is None else arrays.dtype(given)
    except (TypeError, ValueError):
        raise UsageError(
            f"obs_dtype must be a type of real numbers that {arrays.name} has, got {given!r}"
        ) from None
