"""Draws docs/speed.png from the tables of docs/speed.md, so that the two cannot disagree."""

import re
from pathlib import Path

import matplotlib

matplotlib.use("Agg")
import matplotlib.pyplot as plt

DOCS = Path(__file__).parent.parent / "docs"
RATIO = re.compile(r"\*\*([\d.]+)\*\* \(([\d.]+) to ([\d.]+)\)")
AGAINST_PEERS = ("envloom / best peer", "envloom / EnvPool")


def ratios():
    """Reads each section, workload, median and quartiles. Workloads may be rows or columns."""
    section, headings = "", None
    for line in (DOCS / "speed.md").read_text().splitlines():
        section = line[3:] if line.startswith("## ") else section
        cells = [cell.strip() for cell in line.split("|")[1:-1]]
        headings = (headings or cells) if cells else None
        for heading, cell in zip(headings or (), cells, strict=False):
            names = [name for name in (heading, cells[0]) if name not in AGAINST_PEERS]
            if len(names) == 1 and (found := RATIO.fullmatch(cell)):
                yield section, names[0], *map(float, found.groups())


if __name__ == "__main__":
    rows = list(ratios())
    figure, axes = plt.subplots(figsize=(9, 0.27 * len(rows) + 1.4), layout="constrained")
    for section in dict.fromkeys(row[0] for row in rows):
        own = [(y, *row[2:]) for y, row in enumerate(rows) if row[0] == section]
        ys, medians, lows, highs = zip(*own, strict=True)
        bars = axes.barh(ys, [median - 1 for median in medians], left=1, label=section)
        axes.hlines(ys, lows, highs, color="black", linewidth=0.8)
        axes.bar_label(bars, [f"{median:.2f}" for median in medians], padding=14, fontsize=8)
    axes.set_yticks(range(len(rows)), [row[1] for row in rows], fontsize=8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlim(min(row[3] for row in rows) / 2, max(row[4] for row in rows) * 2)
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("envloom's speed, in times that of the best peer (median and quartiles)")
    figure.legend(loc="outside upper center", ncols=5, fontsize=8, frameon=False)
    figure.savefig(DOCS / "speed.png", dpi=90)
