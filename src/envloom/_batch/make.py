"""``make_vec`` and ``make``."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

from envloom._backends.choice import BackendName
from envloom._batch.builder import Arguments, Builder
from envloom._batch.env import Env
from envloom._batch.vec_env import VecEnv
from envloom._data import seeds as seeding
from envloom._data.seeds import Seed
from envloom._render.recording import Record
from envloom._runner.plan import Start

Source: TypeAlias = str | Callable[..., Any]
OnFault: TypeAlias = Literal["raise", "restart"]
ArrayName: TypeAlias = Literal["numpy", "torch", "jax"]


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
    worker_init: Callable[[], object] | None = None,
    start: Start = "auto",
    isolate_random: bool = False,
) -> VecEnv:
    """Builds a batch of envs.

    Args:
        env: A Gymnasium id, ``atari/<Game>``, ``procgen/<game>``, a name given to ``register``, a
            callable that returns a new env, or a list of these with equal spaces (the bounds
            of observations may differ). Envs with the old Gym API work as they are.
        num_envs: By default 1, or the length of the list.
        seed: Used by the first ``reset()``. An int gives env ``i`` the seed
            ``SeedSequence(seed, spawn_key=(i,)).generate_state(1)[0]``; a list is used as given.
        autoreset: If true, a finished env starts anew in the same step. If false, it drops out
            until it is reset.
        backend: ``"auto"`` is ``"compiled"`` where a kernel gives the same results and ``workers``
            is not given; else ``"process"``, but ``"serial"`` for one env with no ``timeout``,
            restart or ``worker_init``. ``"ray"`` spreads the workers over a Ray cluster.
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
        worker_init: A function with no arguments, which each worker runs once before it builds its
            envs. ``backend="serial"`` runs it in this process.
        start: ``"fork"`` makes each worker a copy of this process as it is now. ``"fresh"`` starts
            a new interpreter. ``"auto"`` forks on Linux, unless this process has started something
            that a fork cannot use, such as CUDA, JAX or OpenGL.
        isolate_random: If true, each env has its own state of ``random``, ``np.random`` and
            torch's CPU generator, which follows from its seed. An env that draws from those can
            then be saved and restarted, and repeats with any number of workers.

    Raises:
        UsageError: An argument is wrong, or the batch cannot fit in memory.
        EnvError: A constructor failed.
    """
    arguments = Arguments(
        env=env,
        num_envs=num_envs,
        seed=seed,
        autoreset=autoreset,
        backend=backend,
        workers=workers,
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
        worker_init=worker_init,
        start=start,
        isolate_random=isolate_random,
    )
    return Builder(arguments).build()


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
    worker_init: Callable[[], object] | None = None,
    start: Start = "auto",
    isolate_random: bool = False,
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
            worker_init=worker_init,
            start=start,
            isolate_random=isolate_random,
        )
    )
