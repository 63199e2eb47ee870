"""``make_vec`` and ``make``: from arguments to a source, a back end and its front."""

from __future__ import annotations

import dataclasses
import logging
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

from envloom import _seeds as seeding
from envloom._arrays import Arrays, Dtype, arrays_for
from envloom._backends.compiled.choice import choose
from envloom._backends.protocol import Backend, Plan
from envloom._backends.ray.options import RayOptions, checked_options
from envloom._backends.serial import SerialBackend
from envloom._env import Env
from envloom._errors import EnvError, UsageError
from envloom._ledger import Ledger
from envloom._levels import checked_levels
from envloom._machine import available_memory, require_memory, usable_cores
from envloom._reader import Reader
from envloom._recovery.identity import identity
from envloom._recovery.journal import Journal
from envloom._seeds import Seed, Seeds
from envloom._session import Session
from envloom._sources.catalogue import name_of, resolve
from envloom._sources.recipe import Recipe, own_kwargs
from envloom._vec_env import VecEnv
from envloom._viewing.recording import Record, checked_record

Source: TypeAlias = str | Callable[..., Any]
BackendName: TypeAlias = Literal["auto", "serial", "process", "compiled", "ray"]
OnFault: TypeAlias = Literal["raise", "restart"]
ArrayName: TypeAlias = Literal["numpy", "torch", "jax"]

_LEAST_PER_ENV = 1024  # bytes: the env object, its slot and its bookkeeping


def make_vec(
    env: Source | Sequence[Source],
    num_envs: int | None = None,
    *,
    seed: Seed = None,
    autoreset: bool = True,
    backend: BackendName = "auto",
    workers: int | None = None,
    array: ArrayName = "numpy",
    device: Any = None,
    obs_dtype: Any = None,
    transform: Callable[[Any], Any] | None = None,
    wrappers: Iterable[Callable[[Any], Any]] = (),
    env_kwargs: Mapping[str, Any] | None = None,
    levels: Iterable[int] | None = None,
    timeout: float | None = None,
    on_fault: OnFault = "raise",
    max_restarts: int = 10,
    check_nan: bool = True,
    record: Record | None = None,
    ray_options: Mapping[str, Any] | None = None,
) -> VecEnv:
    """Builds a batch of envs.

    Args:
        env: A Gymnasium id, ``atari/<Game>``, ``procgen/<game>``, a name given to ``register``, a
            callable that returns a new env, or a list of these with equal spaces. Envs with the
            old Gym API work as they are.
        num_envs: By default 1, or the length of the list.
        seed: Used by the first ``reset()``. An int gives env ``i`` the seed
            ``SeedSequence(seed, spawn_key=(i,)).generate_state(1)[0]``; a list is used as given.
        autoreset: If true, a finished env starts anew in the same step. If false, it drops out
            until it is reset.
        backend: ``"auto"`` is ``"compiled"`` where a kernel gives the same results and ``workers``
            is not given; else ``"process"``, but ``"serial"`` for one env with no ``timeout`` or
            restart. ``"ray"`` spreads the workers over a Ray cluster.
        workers: The number of processes: by default the usable cores, and at most ``num_envs``.
            With ``backend="compiled"``, the most threads. With ``"ray"``, by default one for each
            CPU of the cluster.
        array: The library of every array in a ``Step``.
        device: Their device, for torch and JAX.
        obs_dtype: A cast of observations, made on the device.
        transform: A pure function of a batch of observations, applied after ``obs_dtype``. It
            treats each row by itself, as it is also called on parts of a batch.
        wrappers: Functions from an env to a wrapped env, innermost first.
        env_kwargs: Arguments for the constructor. Each env gets its own copy.
        levels: A range or list, from which each episode draws one. A level is Procgen's level
            seed, and for any other env its reset seed.
        timeout: Seconds that one env call may take. With ``None``, a warning comes after 60 s.
        on_fault: With ``"restart"``, a failed env is brought back and tried once more. If it
            fails again, or cannot be brought back exactly, its episode is cut: see ``Step.fault``.
        max_restarts: More faults of one env than this, with no finished episode between, raise.
        check_nan: If true, a NaN in an observation or a reward is a fault.
        record: Which envs to record, and where.
        ray_options: For ``backend="ray"``: each actor's ``num_cpus``, ``num_gpus``, ``memory``,
            ``resources``, ``accelerator_type``, ``label_selector``, ``scheduling_strategy`` and
            ``runtime_env``; ``start_timeout``, the seconds to wait for actors; and ``direct``,
            false to send steps through Ray's own calls.

    Raises:
        UsageError: An argument is wrong, or the batch cannot fit in memory.
        EnvError: A constructor failed.
    """
    builder = prepare(locals())
    return builder.build(builder.seeds)


class Builder(NamedTuple):
    build: Callable[[list[int | None]], VecEnv]  # from a seed for each env
    seeds: list[int | None]
    name: str | list[str]


def prepare(given: Mapping[str, Any]) -> Builder:
    """Checks and copies every argument of ``make_vec``."""
    sources, count = _sources(given["env"], given["num_envs"])
    plan = Plan(
        num_envs=count,
        autoreset=_flag(given["autoreset"], "autoreset"),
        check_nan=_flag(given["check_nan"], "check_nan"),
        levels=checked_levels(given["levels"]),
        timeout=_timeout(given["timeout"]),
        memory=available_memory(),
        restart=_restarts(given["on_fault"]),
    )
    limit = positive(given["max_restarts"], "max_restarts", least=0)
    require_memory(count, _LEAST_PER_ENV, plan.memory)
    seeds = seeding.expand(given["seed"], range(count))
    workers = _workers(given["backend"], given["workers"], plan)
    ray = checked_options(given["ray_options"], given["backend"], given["workers"])
    arrays = arrays_for(given["array"], given["device"])
    dtype, transform = _obs_dtype(given["obs_dtype"], arrays), given["transform"]
    if transform is not None and not callable(transform):
        raise UsageError(f"transform must be callable, got {transform!r:.80}")
    recipes = _recipes(sources, given["wrappers"], given["env_kwargs"], plan)
    kwargs = own_kwargs(given["env_kwargs"] or {})
    plan = dataclasses.replace(plan, record=checked_record(given["record"], count))
    compiled = None
    if given["backend"] in ("auto", "compiled"):
        compiled = choose(recipes, plan, given["backend"] == "compiled", given["workers"])

    def build(seeds: list[int | None]) -> VecEnv:
        now = dataclasses.replace(plan, memory=available_memory())
        backend = (
            compiled(now) if compiled else _backend(ray or workers, recipes, now, seeds, limit)
        )
        try:
            layouts = backend.survey.layouts()
            reader = Reader(*layouts, arrays, dtype, transform)
            ledger = Ledger(count, plan.autoreset)
            journal = None if compiled else Journal(layouts[1], count)
            session = Session(
                backend, ledger, Seeds(seeds), journal, limit if plan.restart else None
            )
            settings = _settings(recipes, plan, backend, reader, limit)
            return VecEnv(
                session, reader, settings, identity(settings, layouts, kwargs, plan.levels)
            )
        except BaseException:
            backend.close()
            raise

    return Builder(build, seeds, _name(recipes))


def make(
    env: Source,
    *,
    seed: int | None = None,
    backend: BackendName = "auto",
    array: ArrayName = "numpy",
    device: Any = None,
    obs_dtype: Any = None,
    transform: Callable[[Any], Any] | None = None,
    wrappers: Iterable[Callable[[Any], Any]] = (),
    env_kwargs: Mapping[str, Any] | None = None,
    levels: Iterable[int] | None = None,
    timeout: float | None = None,
    on_fault: OnFault = "raise",
    max_restarts: int = 10,
    check_nan: bool = True,
    record: Record | None = None,
    ray_options: Mapping[str, Any] | None = None,
) -> Env:
    """Builds one env, with no batch axis and no automatic reset.

    The arguments are those of ``make_vec``, but the env gets ``seed`` as given. ``transform``
    sees a batch of one, so the same function serves both. ``backend="process"`` isolates the env.
    """
    return Env(
        make_vec(
            [env],
            seed=None if seed is None else [seeding.checked(seed)],
            autoreset=False,
            backend=backend,
            array=array,
            device=device,
            obs_dtype=obs_dtype,
            transform=transform,
            wrappers=wrappers,
            env_kwargs=env_kwargs,
            levels=levels,
            timeout=timeout,
            on_fault=on_fault,
            max_restarts=max_restarts,
            check_nan=check_nan,
            record=record,
            ray_options=ray_options,
        )
    )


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


def _recipes(sources: list[Any], wrappers: Any, kwargs: Any, plan: Plan) -> list[Recipe]:
    wrappers = tuple(wrappers) if isinstance(wrappers, Iterable) else (wrappers,)
    if not all(map(callable, wrappers)):
        raise UsageError(f"wrappers must be functions from an env to an env, got {wrappers!r:.80}")
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise UsageError(f"env_kwargs must be a dict, got {kwargs!r:.80}")
    kwargs = own_kwargs(kwargs or {})
    recipes = [resolve(s, dict(kwargs), plan.autoreset, plan.levels) for s in sources]
    return [dataclasses.replace(recipe, wrappers=wrappers) for recipe in recipes]


def _workers(backend: Any, workers: Any, plan: Plan) -> int:
    """How many processes the batch gets; 0 for the serial back end."""
    count = usable_cores() if workers is None else positive(workers, "workers")
    if backend not in get_args(BackendName):
        raise UsageError(f"backend must be one of {get_args(BackendName)}, got {backend!r}")
    if backend == "serial" and plan.timeout is not None:
        raise UsageError(
            'timeout needs backend="process": nothing can stop a stuck env in the caller\'s process'
        )
    alone = plan.num_envs == 1 and plan.timeout is None and not plan.restart
    return 0 if backend == "serial" or (backend == "auto" and alone) else min(count, plan.num_envs)


def _backend(
    workers: int | RayOptions,
    recipes: list[Recipe],
    plan: Plan,
    seeds: list[int | None],
    max_restarts: int,
) -> Backend:
    try:
        if isinstance(workers, RayOptions):
            from envloom._backends.ray.backend import RayBackend  # imports Ray

            return RayBackend(recipes, plan, seeds, workers)
        if not workers:
            return SerialBackend(recipes, plan)
        from envloom._backends.process.backend import ProcessBackend  # POSIX only

        return ProcessBackend(recipes, plan, seeds, workers)
    except EnvError as error:
        if not (plan.restart and max_restarts):
            raise
        logging.getLogger("envloom").warning("restarting: env %d %s", error.env_id, error.cause)
    return _backend(workers, recipes, plan, seeds, 0)


def _name(recipes: list[Recipe]) -> str | list[str]:
    names = [recipe.name for recipe in recipes]
    return names[0] if len(set(names)) == 1 else names


def _settings(
    recipes: list[Recipe], plan: Plan, backend: Backend, reader: Reader, max_restarts: int
) -> dict[str, Any]:
    record = plan.record
    device, dtype = reader.arrays.device, reader.obs_dtype
    return {
        "env": _name(recipes),
        "num_envs": plan.num_envs,
        "backend": backend.name,
        "workers": len(backend.worker_pids),
        "autoreset": plan.autoreset,
        "array": reader.arrays.name,
        "device": None if device is None else str(device),
        "obs_dtype": dtype and str(dtype.native).removeprefix("torch."),
        "transform": None if reader.transform is None else name_of(reader.transform),
        "timeout": plan.timeout,
        "on_fault": "restart" if plan.restart else "raise",
        "max_restarts": max_restarts,
        "check_nan": plan.check_nan,
        "record": record and {**dataclasses.asdict(record), "folder": str(record.folder)},
        "levels": plan.levels if isinstance(plan.levels, range | None) else list(plan.levels),
        **backend.survey.settings,
    }


def _obs_dtype(given: Any, arrays: Arrays) -> Dtype | None:
    try:
        return None if given is None else arrays.dtype(given)
    except (TypeError, ValueError):
        raise UsageError(
            f"obs_dtype must be a type of real numbers that {arrays.name} has, got {given!r}"
        ) from None


def positive(value: Any, name: str, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise UsageError(f"{name} must be an int of {least} or more, got {value!r}")
    return int(value)


def _restarts(on_fault: Any) -> bool:
    if not isinstance(on_fault, str) or on_fault not in ("raise", "restart"):
        raise UsageError(f'on_fault must be "raise" or "restart", got {on_fault!r}')
    return on_fault == "restart"


def _flag(value: Any, name: str) -> bool:
    if value not in (True, False):
        raise UsageError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def _timeout(value: Any) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) > 0:
        raise UsageError(f"timeout must be a number of seconds above 0, or None, got {value!r}")
    return float(value) if math.isfinite(value) else None
