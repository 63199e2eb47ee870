"""`make_vec` and `make`: their signatures and documentation. `builder` does the work."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

from envloom._backends.choice import BackendName
from envloom._batch.builder import Arguments, Builder
from envloom._batch.env import Env
from envloom._batch.vec_env import VecEnv
from envloom._data import seeds as seeding
from envloom._data.array_types import NewLibrary, NewObs
from envloom._data.normalize.normalizer import Normalizer
from envloom._data.normalize.settings import Normalize
from envloom._data.seeds import Seed
from envloom._render.recording import Record
from envloom._runner.plan import Start

Source: TypeAlias = str | Callable[..., Any]
OnFault: TypeAlias = Literal["raise", "restart"]


def make_vec(
    env: Source | Sequence[Source],
    num_envs: int | None = None,
    *,
    seed: Seed = None,
    autoreset: bool = True,
    backend: BackendName = "auto",
    workers: int | None = None,
    array: NewLibrary = "numpy",  # type: ignore[assignment]
    device: Any = None,
    obs_dtype: Any = None,
    transform: Callable[[Any], NewObs] | None = None,
    normalize: Normalize | Normalizer | None = None,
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
    kernels: bool = True,
) -> VecEnv[NewLibrary, NewObs]:
    """Builds a batch: several envs that step together.

    Args:
        env: What to build: an id of Gymnasium or old Gym, `"atari/<Game>"`, `"procgen/<game>"`, a
            name given to `register`, or a function that returns a new env with either API.
            A list gives one of these for each env. Their spaces must be equal, except for the
            bounds of the observations.
        num_envs: The number of envs. By default it is 1, or the length of the list.
        seed: The seed of the first `reset()`. A list has one seed for each env. An int gives env
            `i` the seed `SeedSequence(seed, spawn_key=(i,)).generate_state(1)[0]`.
        autoreset: If true, an env whose episode ends is reset within the same step. If false, it
            takes no more actions until you reset it.
        backend: Where the envs run: `"serial"` in this process, `"process"` in worker processes,
            `"compiled"` as machine code in this process, `"threads"` in this process with threads
            that share a kernel's steps, or `"ray"` on a Ray cluster. `"auto"` takes `"compiled"`
            for an env with a compiled reset and step, if `workers` is not given. Otherwise it takes
            `"process"`, unless nothing such as `workers` or `timeout` asks for that. Then it takes
            `"serial"` for one env, and on two cores whatever is fastest for the env's kernel.
        workers: The number of worker processes, at most `num_envs`. By default there is one for
            each usable core, or on Ray for each CPU of the cluster. With `backend="compiled"` or
            `"threads"`, it is the greatest number of threads.
        array: The library of every array in a `Step`: `"numpy"`, `"torch"` or `"jax"`.
        device: The device of those arrays, for torch and JAX.
        obs_dtype: A dtype to which observations are cast, once they are on the device.
        transform: A pure function that is applied to a batch of observations, after `obs_dtype`.
            It must treat each row by itself, because it is also called on parts of a batch.
        normalize: A `Normalize`, to normalise observations and rewards with running statistics
            over the whole batch, before `obs_dtype` and `transform`. With another batch's
            `normalizer.frozen()`, this one uses that batch's statistics and never changes them.
        wrappers: Functions that take one env and return it wrapped, innermost first.
        env_kwargs: Arguments for the env's constructor. Each env gets its own copy.
        levels: A range or list of ints, from which each episode draws one. Procgen takes it as
            its level seed, and any other env as the seed of its `reset`.
        timeout: The seconds that one call of one env may take before that is a fault. With
            `None` there is no limit, but a warning comes after 60 seconds.
        on_fault: What to do when an env raises, crashes, times out or returns a bad value.
            `"raise"` raises `EnvError`. `"restart"` restores the env and tries the call once
            more. If it fails again, or cannot be restored exactly, its episode is cut short and
            the row has `Step.fault` set.
        max_restarts: With `on_fault="restart"`, how many faults one env may have without
            finishing an episode. One more raises `EnvError`.
        check_nan: If true, a NaN in an observation or a reward is a fault.
        record: A `Record` that says which envs to record as videos, and where.
        ray_options: Settings for `backend="ray"`. Each actor gets `num_cpus`, `num_gpus`,
            `memory`, `resources`, `accelerator_type`, `label_selector`, `scheduling_strategy` and
            `runtime_env`. `start_timeout` is the seconds to wait for the actors, and
            `direct=False` sends steps through Ray's own calls.
        worker_init: A function with no arguments, which each worker runs once before it builds its
            envs. `backend="serial"` runs it in this process.
        start: How workers are started. `"fork"` makes each a copy of this process as it is at this
            call, and `"fresh"` starts a new interpreter. `"auto"` forks on Linux, unless this
            process has started something that a fork cannot use, such as CUDA, JAX or OpenGL.
        isolate_random: If true, each env has its own state of `random`, `np.random` and torch's
            CPU generator, which follows from its seed. An env that draws from those can then be
            saved and restarted, and gives the same results with any number of workers.
        kernels: If false, an env that has a built-in compiled step runs its Python step instead.
            The results are the same.

    Returns:
        The batch. Call `reset` before the first `step`, and `close` at the end, or use `with`.

    Raises:
        UsageError: An argument is wrong, or the batch cannot fit in memory.
        EnvError: An env's constructor failed.

    Example:
        >>> with envloom.make_vec("CartPole-v1", 3, seed=0, backend="serial") as envs:
        ...     step = envs.reset()
        ...     step = envs.step([0, 1, 0])
        >>> step.obs.shape, step.reward
        ((3, 4), array([1., 1., 1.], dtype=float32))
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
        normalize=normalize,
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
        kernels=kernels,
    )
    return Builder(arguments).build()


def make(
    env: Source,
    *,
    seed: int | None = None,
    backend: BackendName = "auto",
    array: NewLibrary = "numpy",  # type: ignore[assignment]
    device: Any = None,
    obs_dtype: Any = None,
    transform: Callable[[Any], NewObs] | None = None,
    normalize: Normalize | Normalizer | None = None,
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
    kernels: bool = True,
) -> Env[NewLibrary, NewObs]:
    """Builds one env, with no batch axis and no automatic reset.

    `make_vec` describes each argument in full.

    Args:
        env: A name, or a function that returns a new env.
        seed: The seed of the first `reset()`. The env gets it as given, as in Gymnasium.
        backend: Where the env runs. `"process"` keeps a crash of the env out of this process.
        array: The library of the observations and actions in a `Step`.
        device: The device of those arrays, for torch and JAX.
        obs_dtype: A dtype to which observations are cast.
        transform: A pure function of a batch of observations. It is given a batch of one, so the
            same function serves `make` and `make_vec`.
        normalize: A `Normalize`, or a batch's `normalizer.frozen()`.
        wrappers: Functions that take the env and return it wrapped, innermost first.
        env_kwargs: Arguments for the env's constructor.
        levels: A range or list of ints, from which each episode draws its level.
        timeout: The seconds that one call of the env may take.
        on_fault: `"raise"` or `"restart"`: what to do when the env fails.
        max_restarts: How many faults the env may have without finishing an episode.
        check_nan: If true, a NaN in an observation or a reward is a fault.
        record: A `Record` that says where to write a video of each episode.
        ray_options: Settings for `backend="ray"`.
        worker_init: A function that the worker runs before it builds the env.
        start: How the worker is started: `"auto"`, `"fork"` or `"fresh"`.
        isolate_random: If true, the env has its own state of the global random generators.
        kernels: If false, the env runs its Python step, even if it has a compiled one.

    Returns:
        The env. Call `reset` before each episode, and `close` at the end, or use `with`.

    Raises:
        UsageError: An argument is wrong.
        EnvError: The env's constructor failed.

    Example:
        >>> with envloom.make("CartPole-v1", seed=0) as env:
        ...     step = env.reset()
        ...     step = env.step(1)
        >>> step.obs.shape, step.reward, step.done
        ((4,), 1.0, False)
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
            normalize=normalize,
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
            kernels=kernels,
        )
    )
