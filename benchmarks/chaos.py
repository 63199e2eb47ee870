"""Kills workers at random moments, and compares the data with that of an undisturbed run."""

import argparse
import collections
import functools
import hashlib
import logging
import os
import pickle
import random
import signal
import sys
import threading
import time
from pathlib import Path

import envloom
from envloom._runner.watchdog import Phase
from envloom._state import journal

NUM_ENVS = 4
WORKLOADS = {
    "Hopper-v5": {},
    "MiniGrid-DoorKey-8x8-v0": {"env_kwargs": {"max_steps": 60}},
    "atari/Breakout": {"env_kwargs": {"sticky": 0.25}},
    "procgen/starpilot": {"levels": range(200)},
}
# These stand for envs as people write them. Each batch has other attributes, drawn at random.
GENERATED = ("generated, plain attributes", "generated, any attributes")
KILLS_IN_A_BATCH = 10
MOMENTS = ("in a step", "in a reset", "in recovery", "between calls")


def digests(envs, seed):
    """Steps the batch for ever, and now and then resets some envs.

    For each Step it yields, by env id, a hash of the env's row and whether the row is a fault.
    """
    choices = random.Random(seed)
    step = envs.reset()
    while True:
        rows = {}
        for row, env_id in enumerate(step.env_id.tolist()):
            pickler = pickle.Pickler(digest := _Digest())
            pickler.fast = True  # equal values give equal bytes, whichever objects they share
            pickler.dump(step[row].as_dict())
            rows[env_id] = digest.hash.digest(), step.fault[row]
        yield rows
        if choices.random() < 0.1:
            step = envs.reset(env_ids=choices.sample(range(NUM_ENVS), 2))
        else:
            step = envs.step(envs.sample_actions())


class _Digest:
    def __init__(self):
        self.hash = hashlib.sha256()
        self.write = self.hash.update


class Killer(threading.Thread, logging.Handler):
    """Kills one of the batch's workers, and often another while the first is being replaced."""

    def __init__(self, envs, kills, seed):
        threading.Thread.__init__(self, daemon=True)
        logging.Handler.__init__(self)
        self.envs, self.left, self.choices = envs, kills, random.Random(seed)
        self.moved = threading.Event()  # set by the caller after each call
        self.recovering = False
        self.moments = collections.Counter()
        self.afresh = set()  # the envs that, by the log, could not be restored

    def run(self):
        recovery = 0.1
        while self.left:
            self.wait_for_progress()
            time.sleep(self.choices.uniform(0, 0.2))
            start = time.monotonic()
            self.kill(self.choices.choice([Phase.STEP, Phase.RESET, None]))
            if self.left and self.choices.random() < 0.5:
                time.sleep(self.choices.uniform(0.01, recovery))
                start = time.monotonic()
                self.kill()
            self.wait_for_progress()
            recovery = time.monotonic() - start

    def wait_for_progress(self):
        for _ in range(3):
            self.moved.clear()
            self.moved.wait()

    def kill(self, phase=None):
        """Kills a worker, once it is in `phase` if given. Resets are too short to hit by chance."""
        worker = self.choices.choice(self.envs._session.backend._pool.workers)
        deadline = time.monotonic() + 2
        while phase and worker.watch.position()[1] is not phase and time.monotonic() < deadline:
            time.sleep(0)
        if worker.alive():
            os.kill(worker.pid, signal.SIGKILL)
            self.left -= 1

    def emit(self, record):
        text = record.getMessage()
        if not text.startswith("restarting"):
            self.afresh.add(record.args[0])
            return
        if self.recovering:
            self.moments["in recovery"] += 1
        else:
            self.moments[MOMENTS[0 if "step()" in text else 1 if "reset()" in text else 3]] += 1
        self.recovering = True


def survive(env, kills, seed, **arguments):
    """Runs a batch under kills and an undisturbed one, and returns a row of the table.

    An env's rows are compared until it has a fault row, or the log says that it began anew.
    """
    make = functools.partial(envloom.make_vec, env, NUM_ENVS, workers=2, seed=seed, **arguments)
    disturbed, marked = [], set()
    with make(on_fault="restart") as envs:
        killer = Killer(envs, kills, seed)
        logging.getLogger("envloom").handlers = [killer]
        killer.start()
        for rows in digests(envs, seed):
            marked |= killer.afresh | {env_id for env_id, (_, fault) in rows.items() if fault}
            disturbed.append({i: row for i, row in rows.items() if i not in marked})
            killer.recovering = False
            killer.moved.set()
            if not killer.is_alive():
                break
    with make() as envs:
        pairs = zip(disturbed, digests(envs, seed), strict=False)
        differing = sum(row != calm[i] for rows, calm in pairs for i, row in rows.items())
    moments = (killer.moments[moment] for moment in MOMENTS)
    return [kills, *moments, len(marked), sum(map(len, disturbed)), differing]


def measure(name, kills, seed):
    if name in WORKLOADS:
        return survive(name, kills, seed, **WORKLOADS[name])
    sys.path.append(str(Path(__file__).parent.parent / "tests/support"))
    from generated_envs import Generated, random_traits

    # Take restore points early, as a long run has them. A replay from the very start would rebuild
    # any attribute, and prove little.
    journal.PERIOD, journal.PATIENCE = 8, 0
    runs = []
    for run, done in enumerate(range(0, kills, KILLS_IN_A_BATCH)):
        first = (1000 * seed + run) * NUM_ENVS
        traits = (random_traits(first + i, name == GENERATED[0]) for i in range(NUM_ENVS))
        kinds = [functools.partial(Generated, own) for own in traits]
        runs.append(survive(kinds, min(KILLS_IN_A_BATCH, kills - done), seed + run))
    return list(map(sum, zip(*runs, strict=True)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("envs", nargs="*", default=[*WORKLOADS, *GENERATED])
    parser.add_argument(
        "--kills", type=int, help="for each env; by default 100, and 300 if generated"
    )
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    print("| env | kills |", " | ".join(MOMENTS), "| envs cut | rows | rows that differ |")
    print("|---|" + "--:|" * 8)
    failed = False
    for name in options.envs:
        cells = measure(name, options.kills or (100 if name in WORKLOADS else 300), options.seed)
        print(f"| {name} |", " | ".join(f"{cell:,}" for cell in cells), "|", flush=True)
        failed |= cells[-1] > 0
    raise SystemExit(failed)
