"""Trains every example with three seeds, prints the table of docs/examples.md and draws its curves.

It takes about ten minutes. Each run's output is kept in --logs and not made again, so
delete a log to repeat its run.
"""

import argparse
import os
import re
import resource
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

ROOT = Path(__file__).resolve().parent.parent
SEEDS = (0, 1, 2)
BINS = 25  # points of a curve
EXAMPLES = {  # each example's env, and the mean return that it must reach
    "ppo": ("CartPole-v1", 475),
    "reinforce": ("CartPole-v1", 400),
    "sac": ("Pendulum-v1", -250),
    "sarsa": ("FrozenLake-v1", 0.6),
    "ppo_pixels": ("procgen/coinrun", None),
}


def log_of(folder, name, seed):
    path = folder / f"{name}-{seed}.txt"
    if not path.exists():
        print(f"training {name} with seed {seed}", file=sys.stderr, flush=True)
        command = [sys.executable, ROOT / "examples" / f"{name}.py", f"--seed={seed}"]
        wall, cpu = time.monotonic(), cpu_seconds()
        # torch rounds differently with more threads, so a run would depend on the number of cores.
        one_thread = {**os.environ, "OMP_NUM_THREADS": "1"}
        output = subprocess.check_output(command, text=True, env=one_thread)
        wall, cpu = time.monotonic() - wall, cpu_seconds() - cpu
        folder.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{output}wall {wall:.0f} cpu {cpu:.0f}\n")
    return path.read_text()


def cpu_seconds():
    """The CPU time of the runs that have ended, including that of their workers."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def curve(log):
    """The mean return of the training episodes that ended in each stretch of steps."""
    lines = re.findall(r"^steps (\S+) episodes (\S+) return (\S+)$", log, re.MULTILINE)
    steps, episodes, returns = np.array(lines, float).T
    bins = np.ceil(steps / steps[-1] * BINS).astype(int)
    weights = np.bincount(bins, episodes)
    filled = weights > 0
    return [np.bincount(bins, x * episodes)[filled] / weights[filled] for x in (steps, returns)]


def draw(logs, path):
    figure = Figure(figsize=(10, 5.4), layout="constrained")
    *panels, corner = figure.subplots(2, 3).flat
    for panel, (name, (env, mark)) in zip(panels, EXAMPLES.items(), strict=True):
        for seed, log in zip(SEEDS, logs[name], strict=True):
            steps, returns = curve(log)
            panel.plot(steps / 1000, returns, label=f"seed {seed}", linewidth=1.3)
        if mark is not None:
            panel.axhline(mark, color="grey", linestyle=":", label="mark for the evaluation")
        panel.set_title(f"{name}.py, {env}", fontsize=10)
        panel.set(xlabel="thousand env steps", ylabel="training return", xlim=(0, None))
        panel.spines[["top", "right"]].set_visible(False)
    corner.axis("off")
    corner.legend(*panels[0].get_legend_handles_labels(), loc="center", frameon=False)
    figure.savefig(path, dpi=90)
    with Image.open(path) as picture:
        few_colours = picture.convert("RGB").quantize(128)
    few_colours.save(path, optimize=True)


def figure_of(log, name, interval):
    """A figure that the example printed, and the half-width of its interval."""
    found = re.search(rf"{name}=(\S+), {interval}=\((\S+), (\S+?)\)", log)
    value, low, high = map(float, found.groups())
    digits = 0 if abs(value) >= 50 else 2
    return f"{value:.{digits}f} ± {(high - low) / 2:.{digits}f}"


def print_table(logs):
    seeds = " | ".join(f"seed {seed}" for seed in SEEDS)
    print(f"| example | env | mark | {seeds} | most CPU seconds |")
    print("|---|---|" + "--:|" * (len(SEEDS) + 2))
    for name, runs in logs.items():
        env, mark = EXAMPLES[name]
        cells = " | ".join(figure_of(log, "mean", "ci95") for log in runs)
        seconds = max(int(log.split()[-1]) for log in runs)
        print(f"| `{name}.py` | {env} | {mark or ''} | {cells} | {seconds} |")
        if "gap=" in runs[0]:
            first = (log.partition("before training")[2] for log in runs)
            cells = " | ".join(figure_of(log, "mean", "ci95") for log in first)
            print(f"| | before training | | {cells} | |")
            gaps = " | ".join(figure_of(log, "gap", "gap_ci95") for log in runs)
            print(f"| | its generalisation gap | | {gaps} | |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", type=Path, default=ROOT / "build" / "learning")
    parser.add_argument("--only", nargs="+", choices=EXAMPLES, help="then nothing is drawn")
    options = parser.parse_args()
    names = options.only or EXAMPLES
    logs = {name: [log_of(options.logs, name, seed) for seed in SEEDS] for name in names}
    print_table(logs)
    if not options.only:
        draw(logs, ROOT / "docs" / "learning.png")
