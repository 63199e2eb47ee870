"""Kills workers at random moments, and compares the data with that of an undisturbed run."""

import argparse
import collections
import hashlib
import itertools
import logging
import os
import pickle
import random
import signal
import threading
import time

import envloom
from envloom._backends.watch import Phase

NUM_ENVS = 4
WORKLOADS = {
    "Hopper-v5": {},
    "MiniGrid-DoorKey-8x8-v0": {"env_kwargs": {"max_steps": 60}},
    "atari/Breakout": {"env_kwargs": {"sticky": 0.25}},
    "procgen/starpilot": {"levels": range(200)},
}
MOMENTS = ("in a step", "in a reset", "in recovery", "between calls")


def digests(envs, seed):
    """A digest of every field of each Step, with resets of some envs among the steps."""
    choices = random.Random(seed)
    step = envs.reset()
    while True:
        pickler = pickle.Pickler(digest := _Digest())
        pickler.fast = True  # equal values give equal bytes, whichever objects they share
        pickler.dump(step.as_dict())
        yield digest.hash.digest()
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

    def run(self):
        recovery = 0.5
        while self.left:
            self.wait_for_progress()
            time.sleep(self.choices.uniform(0, 0.4))
            start = time.monotonic()
            self.kill(self.choices.choice([Phase.STEP, Phase.RESET, None]))
            if self.left and self.choices.random() < 0.5:
                time.sleep(self.choices.uniform(0.05, recovery))
                start = time.monotonic()
                self.kill()
            self.wait_for_progress()
            recovery = time.monotonic() - start

    def wait_for_progress(self):
        for _ in range(3):
            self.moved.clear()
            self.moved.wait()

    def kill(self, phase=None):
        """With a phase, it lies in wait for that: resets are too short to be hit by chance."""
        worker = self.choices.choice(self.envs._session.backend._pool.workers)
        deadline = time.monotonic() + 2
        while phase and worker.watch.position()[1] is not phase and time.monotonic() < deadline:
            time.sleep(0)
        if worker.alive():
            os.kill(worker.pid, signal.SIGKILL)
            self.left -= 1

    def emit(self, record):
        text = record.getMessage()
        if self.recovering:
            self.moments["in recovery"] += 1
        else:
            self.moments[MOMENTS[0 if "step()" in text else 1 if "reset()" in text else 3]] += 1
        self.recovering = True


def survive(name, kills, seed):
    arguments = {"seed": seed, **WORKLOADS[name]}
    disturbed = []
    with envloom.make_vec(name, NUM_ENVS, workers=2, on_fault="restart", **arguments) as envs:
        killer = Killer(envs, kills, seed)
        logging.getLogger("envloom").handlers = [killer]
        killer.start()
        for digest in digests(envs, seed):
            disturbed.append(digest)
            killer.recovering = False
            killer.moved.set()
            if not killer.is_alive():
                break
    with envloom.make_vec(name, NUM_ENVS, workers=2, **arguments) as envs:
        calm = itertools.islice(digests(envs, seed), len(disturbed))
        differing = sum(a != b for a, b in zip(disturbed, calm, strict=True))
    return [kills, *(killer.moments[moment] for moment in MOMENTS), len(disturbed), differing]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("envs", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--kills", type=int, default=50, help="for each env")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    print("| env | kills |", " | ".join(MOMENTS), "| calls | calls that differ |")
    print("|---|" + "--:|" * 7)
    failed = False
    for name in options.envs:
        cells = survive(name, options.kills, options.seed)
        print(f"| {name} |", " | ".join(f"{cell:,}" for cell in cells), "|", flush=True)
        failed |= cells[-1] > 0
    raise SystemExit(failed)
