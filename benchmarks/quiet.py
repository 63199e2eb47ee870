"""What the benchmarks share: timing that waits for a quiet machine, and Markdown tables.

On a shared host, a core drops to half speed whenever a neighbour uses its other hardware thread.
So a fixed piece of work is timed on every core before and after each window. The window is repeated
unless all those speeds agree, and the host took no core away meanwhile. The window's own result
plays no part in that decision, and all loops are treated alike.
"""

import argparse
import contextlib
import multiprocessing
import os
import sys
import time

import psutil

from envloom._cli.bench import timing

PROBE_SECONDS = 0.01
AGREEMENT = 0.85  # the slowest probe, as a share of the fastest
MOST_STOLEN = 0.05  # the share of a window's time that the host may give to other guests


def arguments(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--rounds", type=int, default=21, help="windows for each loop")
    parser.add_argument("--seconds", type=float, default=0.1, help="the length of a window")
    parser.add_argument(
        "--patience",
        type=float,
        default=60,
        help="seconds to wait for steadiness in each comparison; then every window counts",
    )
    return parser


def compare(loops, options, after_round=lambda: None):
    """Times the loops in turn. Returns the results, and a note of how many windows were steady."""
    with contextlib.closing(_Gate(options.patience)) as gate:
        gated = {name: gate.guard(loop) for name, loop in loops.items()}
        results = timing.compare(gated, options.rounds, options.seconds, after_round)
    if results.failures:
        raise SystemExit(f"could not run: {results.failures}")
    return results, f"{gate.quiet} of {gate.windows}"


def column(loops, options, ceiling, peers, after_round=lambda: None):
    """Times one workload. Returns its table cells: each loop's rate, and envloom's ratios.

    `ceiling` names the loop that bounds all others, and `peers` those of other libraries.
    """
    results, note = compare(loops, options, after_round)
    order = sorted(loops, key=lambda name: (name != ceiling, name in peers))
    cells = {name: f"{results.rate(name):,.0f}" for name in order}
    cells[f"envloom / {ceiling}"] = ratio(results, "envloom", ceiling)
    cells["envloom / best peer"] = ratio(results, "envloom", max(peers, key=results.rate))
    cells["steady windows"] = note
    print(cells, file=sys.stderr, flush=True)  # shows progress, as a table takes minutes
    return cells


def ratio(results, name, other):
    """The median of the rounds' ratios, and their quartiles."""
    ratios = sorted(results.ratios(name, other))
    low, high = ratios[len(ratios) // 4], ratios[-1 - len(ratios) // 4]
    return f"**{results.ratio(name, other):.2f}** ({low:.2f} to {high:.2f})"


def print_table(columns):
    """Prints a table. `columns` maps each heading to that column's cells, by row name."""
    print("| env steps per second |", " | ".join(columns), "|")
    print("|---|" + "--:|" * len(columns))
    for row in next(iter(columns.values())):
        print(f"| {row} |", " | ".join(column[row] for column in columns.values()), "|")


def print_rows(rows):
    """Prints a table row by row, as `rows` yields each workload's name and cells by heading."""
    for index, (name, cells) in enumerate(rows):
        if not index:
            print("| |", " | ".join(cells), "|\n|---|" + "--:|" * len(cells))
        print(f"| {name} |", " | ".join(cells.values()), "|", flush=True)


def pss_mib(pid):
    """A process's memory, with shared pages divided among those that share them."""
    return psutil.Process(pid).memory_full_info().pss / 2**20


class _Gate:
    """Repeats a window until the machine was steady, for at most `patience` seconds in all."""

    def __init__(self, patience):
        self.patience = patience
        self.quiet = self.windows = 0
        self.probes = []
        context = multiprocessing.get_context("spawn")
        for core in sorted(os.sched_getaffinity(0)):
            ours, theirs = context.Pipe()
            process = context.Process(target=_probe, args=(core, theirs), daemon=True)
            process.start()
            self.probes.append((process, ours))

    def speeds(self):
        time.sleep(0.012)  # for the last loop's workers to stop spinning
        for _, pipe in self.probes:
            pipe.send(None)
        return [pipe.recv() for _, pipe in self.probes]

    @contextlib.contextmanager
    def guard(self, loop):
        with loop as window:
            window(0.2)  # so that no repeat is spent on warming up
            yield lambda seconds: self.measure(window, seconds)

    def measure(self, window, seconds):
        while True:
            start = time.monotonic()
            before = self.speeds()
            if _agree(before) or self.patience <= 0:
                stolen, began = psutil.cpu_times().steal, time.monotonic()
                rate = window(seconds)
                stolen = (psutil.cpu_times().steal - stolen) / (time.monotonic() - began)
                quiet = _agree(before + self.speeds()) and stolen < MOST_STOLEN
                if quiet or self.patience <= 0:
                    self.windows += 1
                    self.quiet += quiet
                    return rate
            self.patience -= time.monotonic() - start

    def close(self):
        for process, _ in self.probes:
            process.kill()
            process.join()


def _agree(speeds):
    return min(speeds) >= AGREEMENT * max(speeds)


def _probe(core, pipe):
    os.sched_setaffinity(0, {core})
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            pipe.recv()
            count, end = 0, time.perf_counter() + PROBE_SECONDS
            while time.perf_counter() < end:
                count += len(sorted(map(str, range(50))))
            pipe.send(count)
