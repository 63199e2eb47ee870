"""Ways to step a batch of envs, each timed for one window at a time."""

from __future__ import annotations

import contextlib
import functools
import itertools
import multiprocessing
import pickle
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, TypeAlias

import cloudpickle
import gymnasium
from gymnasium.vector.utils import batch_space, iterate

from envloom._batch.make import Source, make_vec
from envloom._cli.bench.policies import Library, Policy, action_batches, mlp
from envloom._data.layout import Space
from envloom._envs.recipe import GymEnv
from envloom._util.machine import usable_cores

# Steps for so many seconds, and returns env steps per second.
Window: TypeAlias = Callable[[float], float]


@dataclass(frozen=True)
class Workload:
    factory: Callable[[], GymEnv]
    num_envs: int
    policy: Library | None = None  # of a network in the loop; with none, actions are drawn before


def timed(step: Callable[[Any], object], batches: list[Any], num_envs: int) -> Window:
    """A window that calls ``step`` with one batch of actions after another."""
    actions = itertools.cycle(batches)

    def window(seconds: float) -> float:
        count, start = 0, time.perf_counter()
        while True:
            step(next(actions))
            count += num_envs
            elapsed = time.perf_counter() - start
            if elapsed >= seconds:
                return count / elapsed

    return window


def played(
    step: Callable[[Any], Any], obs: Any, policy: Policy | None, space: Space, num_envs: int
) -> Window:
    """As ``timed``. ``step`` returns the next observations, on which the policy acts."""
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
    """With the defaults, reading what a learner reads of every step. ``pids`` gets the workers."""
    arguments = {"array": policy or "numpy"} | arguments
    with make_vec(env, num_envs, seed=0, **arguments) as envs:
        if pids is not None:
            pids += envs.worker_pids

        def step(actions: Any) -> Any:
            result = envs.step(actions)
            return (result.obs, result.reward, result.done, infos and result.info)[0]

        obs, space = envs.reset().obs, envs.single_action_space
        network = policy and mlp(policy, obs, space, num_envs, arguments["array"] == "numpy")
        yield played(step, obs, network, space, num_envs)


def like_gymnasium(
    step: Callable[[Any], Any], obs: Any, policy: Library | None, space: Space, num_envs: int
) -> Window:
    """For any ``step`` that returns what Gymnasium's does. ``obs`` is that of the reset."""

    def read(actions: Any) -> Any:
        obs, _, terminated, truncated, _ = step(actions)
        return (obs, terminated | truncated)[0]

    return played(read, obs, policy and mlp(policy, obs, space, num_envs), space, num_envs)


@contextlib.contextmanager
def gymnasium_batch(workload: Workload, asynchronous: bool) -> Iterator[Window]:
    """Gymnasium's own classes, resetting in the same step, so that every row is a transition."""
    kind = gymnasium.vector.AsyncVectorEnv if asynchronous else gymnasium.vector.SyncVectorEnv
    mode = gymnasium.vector.AutoresetMode.SAME_STEP
    factories = [workload.factory] * workload.num_envs
    with contextlib.closing(kind(factories, autoreset_mode=mode)) as envs:
        obs, _ = envs.reset(seed=0)
        yield like_gymnasium(
            envs.step, obs, workload.policy, envs.single_action_space, len(factories)
        )


def limit(workload: Workload) -> AbstractContextManager[Window]:
    """A process per core, each of which steps its share of the envs in a bare loop, alone."""
    return side_by_side(functools.partial(_bare_loop, workload), workload.num_envs)


@contextlib.contextmanager
def side_by_side(
    loop: Callable[[slice], AbstractContextManager[Window]],
    num_envs: int,
    pids: list[int] | None = None,
) -> Iterator[Window]:
    """Runs ``loop`` on each core, with that core's share of the envs, and adds up their rates."""
    context = multiprocessing.get_context("spawn")
    cores = min(usable_cores(), num_envs)
    pipes, processes = [], []
    try:
        for index in range(cores):
            ours, theirs = context.Pipe()
            share = slice(index, None, cores)
            arguments = (cloudpickle.dumps(loop), share, theirs)
            process = context.Process(target=_serve, args=arguments, daemon=True)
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


def _serve(loop: bytes, share: slice, pipe: Connection) -> None:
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
