"""Procgen: envloom beside the bare engine and EnvPool, in alternating windows of one run.

    python benchmarks/procgen_speed.py --rounds 7 --seconds 1

EnvPool's row needs `pip install envpool` and the system's Qt 5 (`apt-get install libqt5gui5`).
"""

import argparse
import contextlib
import multiprocessing
import statistics
from pathlib import Path

import numpy as np
from gymnasium.spaces import Discrete

import envloom
from envloom._bench.contenders import action_batches, timed
from envloom._bench.race import race
from envloom._machine import usable_cores
from envloom._sources.procgen.binding import NUM_ACTIONS, Handle
from envloom._sources.procgen.locate import engine_folder
from envloom._sources.procgen.options import checked

GAMES = ("coinrun", "starpilot")
NUM_ENVS = 32
BARE, ENVPOOL = "bare engine", "EnvPool"


def actions():
    return action_batches(Discrete(NUM_ACTIONS), NUM_ENVS)


def pss_mib(pid):
    """A process's memory, with shared pages divided among those that share them. Linux only."""
    with contextlib.suppress(OSError):
        for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines():
            if line.startswith("Pss:"):
                return int(line.split()[1]) / 1024
    return None


@contextlib.contextmanager
def ours(game, pids, **arguments):
    with envloom.make_vec(f"procgen/{game}", NUM_ENVS, seed=0, **arguments) as envs:
        envs.reset()
        pids.extend(envs.worker_pids)

        def step(batch):
            result = envs.step(batch)
            return result.obs, result.reward, result.done

        yield timed(step, actions(), NUM_ENVS)


@contextlib.contextmanager
def envpool_batch(game):
    import envpool

    name = f"{game.capitalize()}Easy-v0"
    envs = envpool.make_gymnasium(name, num_envs=NUM_ENVS, num_threads=usable_cores(), seed=0)
    try:
        envs.reset()

        def step(batch):
            obs, reward, terminated, truncated, _ = envs.step(batch)
            return obs, reward, terminated | truncated

        yield timed(step, actions(), NUM_ENVS)
    finally:
        envs.close()


@contextlib.contextmanager
def bare(game, pids):
    """A process per core, each a loop over one handle with its share of the envs, alone."""
    context = multiprocessing.get_context("spawn")
    cores, folder = min(usable_cores(), NUM_ENVS), engine_folder()
    pipes, processes = [], []
    try:
        for index in range(cores):
            pipe, theirs = context.Pipe()
            arguments = (folder, game, slice(index, None, cores), theirs)
            process = context.Process(target=bare_loop, args=arguments, daemon=True)
            process.start()
            theirs.close()
            pipes.append(pipe)
            processes.append(process)
            pids.append(process.pid)

        def window(seconds):
            for pipe in pipes:
                pipe.send(seconds)
            return sum(pipe.recv() for pipe in pipes)

        yield window
    finally:
        for pipe in pipes:
            pipe.close()
        for process in processes:
            process.join(5)
            process.kill()


def bare_loop(folder, game, share, pipe):
    batches = [batch[share].astype(np.int32) for batch in actions()]
    count = len(batches[0])
    handle = Handle(folder, checked(game, {}).for_engine() | {"rand_seed": share.start}, count)

    def step(batch):
        handle.action[:] = batch
        handle.act()

    window = timed(step, batches, count)
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            pipe.send(window(pipe.recv()))


def measure(game, rounds, seconds):
    """The table's rows for one game."""
    plain, levelled = "envloom", "envloom, `levels=range(1024)`"
    pids = {BARE: [], plain: [], levelled: []}
    memory = {}

    def weigh():
        for name, workers in pids.items():
            if sizes := list(filter(None, map(pss_mib, workers))):
                memory[name] = f"{statistics.mean(sizes):,.0f} MiB"

    contenders = {
        BARE: bare(game, pids[BARE]),
        plain: ours(game, pids[plain]),
        levelled: ours(game, pids[levelled], levels=range(1024)),
        ENVPOOL: envpool_batch(game),
    }
    results = race(contenders, rounds, seconds, weigh)

    def ratio(name, other):
        if name == other or other not in results.rates:
            return ""
        ratios = results.ratios(name, other)
        return f"{results.ratio(name, other):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"

    for name in results.rates:
        rate = f"{results.rate(name):,.0f}"
        yield name, rate, ratio(name, BARE), ratio(name, ENVPOOL), memory.get(name, "")
    for name, failure in results.failures.items():
        yield name, f"did not run: {failure}", "", "", ""


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=7, help="windows for each contender")
    parser.add_argument("--seconds", type=float, default=1.0, help="length of a window")
    arguments = parser.parse_args()
    print(f"{NUM_ENVS} envs, easy mode, {usable_cores()} cores; median (range) of the rounds\n")
    print("| game | contender | steps/s | to the bare engine | to EnvPool | PSS per worker |")
    print("|---|---|--:|--:|--:|--:|")
    for game in GAMES:
        for row in measure(game, arguments.rounds, arguments.seconds):
            print(f"| {game} | {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
