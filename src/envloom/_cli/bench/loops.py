"""The loops that benchmarks compare: envloom, Gymnasium, and bare envs as an upper limit."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import gymnasium
from gymnasium.vector.utils import batch_space, iterate

from envloom._batch.make import Source, make_vec
from envloom._cli.bench.policies import Library, Policy, action_batches, mlp
from envloom._cli.bench.timing import Loop, Window, timed
from envloom._data.layout import Space
from envloom._envs.recipe import GymEnv
from envloom._util.affinity import unbinding, unbound
from envloom._util.machine import environment, usable_cores


@dataclass(frozen=True)
class Workload:
    factory: Callable[[], GymEnv]
    num_envs: int
    policy: Library | None = None  # the library of the network; None for random actions


def timed_with_policy(
    step: Callable[[Any], Any], obs: Any, policy: Policy | None, space: Space, num_envs: int
) -> Window:
    """A window in which the policy acts on ``obs``, and then on whatever ``step`` returns."""
    if policy is None:
        return timed(step, action_batches(space, num_envs), num_envs)

    def play(_: None) -> None:
        nonlocal obs
        obs = step(policy(obs))

    return timed(play, [None], num_envs)


@contextlib.contextmanager
def envloom_batch(
    env: Source,
    num_envs: int,
    pids: list[int] | None = None,
    policy: Library | None = None,
    infos: bool = False,
    **arguments: Any,
) -> Iterator[Window]:
    """A batch from ``make_vec``. The loop reads the fields of each step that a learner would.

    Args:
        pids: A list to which the ids of the worker processes are added.
        infos: Whether to read each step's infos too.
    """
    arguments = {"array": policy or "numpy"} | arguments
    with make_vec(env, num_envs, seed=0, **arguments) as envs:
        if pids is not None:
            pids += envs.worker_pids

        def step(actions: Any) -> Any:
            result = envs.step(actions)
            return (result.obs, result.reward, result.done, infos and result.info)[0]

        obs, space = envs.reset().obs, envs.single_action_space
        network = policy and mlp(policy, obs, space, num_envs, arguments["array"] == "numpy")
        yield timed_with_policy(step, obs, network, space, num_envs)


@contextlib.contextmanager
def gymnasium_batch(workload: Workload, asynchronous: bool) -> Iterator[Window]:
    """Gymnasium's vector env. It resets in the same step, so that every row is a transition."""
    kind = gymnasium.vector.AsyncVectorEnv if asynchronous else gymnasium.vector.SyncVectorEnv
    # Before Gymnasium 1.1 there is no choice: 0.29 resets in the same step, and 1.0 in the next.
    modes = getattr(gymnasium.vector, "AutoresetMode", None)
    mode: dict[str, Any] = {"autoreset_mode": modes.SAME_STEP} if modes else {}
    factories = [workload.factory] * workload.num_envs
    with contextlib.closing(kind(factories, **mode)) as envs:

        def step(actions: Any) -> Any:
            obs, _, terminated, truncated, _ = envs.step(actions)
            return (obs, terminated | truncated)[0]

        obs, space, count = envs.reset(seed=0)[0], envs.single_action_space, workload.num_envs
        network = workload.policy and mlp(workload.policy, obs, space, count)
        yield timed_with_policy(step, obs, network, space, count)


def upper_limit(workload: Workload) -> Loop:
    """One process per core steps its share of the envs, with no policy and no communication."""
    return on_every_core(functools.partial(_bare_loop, workload), workload.num_envs)


@contextlib.contextmanager
def on_every_core(
    loop: Callable[[slice], Loop], num_envs: int, pids: list[int] | None = None
) -> Iterator[Window]:
    """Runs ``loop`` in one process per core, each on a slice of the envs, and adds up the rates."""
    context = multiprocessing.get_context("spawn")
    cores = min(usable_cores(), num_envs)
    pipes, processes = [], []
    try:
        for index in range(cores):
            ours, theirs = context.Pipe()
            share = slice(index, None, cores)
            arguments = (cloudpickle.dumps(loop), share, theirs)
            process = context.Process(target=_run_windows, args=arguments, daemon=True)
            with unbound(), environment(unbinding()):
                process.start()
            theirs.close()
            pipes.append(ours)
            processes.append(process)
            if pids is not None and process.pid:
                pids.append(process.pid)

        def window(seconds: float) -> float:
            for pipe in pipes:
                pipe.send(seconds)
            return float(sum(pipe.recv() for pipe in pipes))

        yield window
    finally:
        for pipe in pipes:
            pipe.close()
        for process in processes:
            process.join(5)
            process.kill()
            process.join()


def _run_windows(loop: bytes, share: slice, pipe: Connection) -> None:
    with pickle.loads(loop)(share) as window, contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            pipe.send(window(pipe.recv()))


@contextlib.contextmanager
def _bare_loop(workload: Workload, share: slice) -> Iterator[Window]:
    seeds = range(workload.num_envs)[share]
    envs = [workload.factory() for _ in seeds]
    for env, seed in zip(envs, seeds, strict=True):
        env.reset(seed=seed)
    batched = batch_space(envs[0].action_space, workload.num_envs)
    batches = action_batches(envs[0].action_space, workload.num_envs)
    pairs = [list(zip(envs, list(iterate(batched, b))[share], strict=True)) for b in batches]

    def step(envs_and_actions: list[tuple[GymEnv, Any]]) -> None:
        for env, action in envs_and_actions:
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()

    yield timed(step, pairs, len(envs))
    for env in envs:
        env.close()
