"""Draws the drawn shapes of a run: python -m benchmarks.chart RATIOS.json CHART.png"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

from .ratios import BEST
from .timing import MODES


def chart(run):
    groups = [group for group in run["ops"] if group["drawn"]]
    names = list(dict.fromkeys(group["op"] for group in groups))
    figure = Figure(figsize=(8, 1.2 + 0.3 * len(names)), layout="constrained")
    axes = figure.subplots()
    for mode, shift, marker in zip(MODES, (-0.17, 0.17), "os", strict=True):
        points = [
            (row["ratios"].get(BEST, min(row["ratios"].values())), names.index(group["op"]) + shift)
            for group in groups
            for row in group["shapes"]
            if group["mode"] == mode
        ]
        axes.scatter(*zip(*points, strict=True), s=14, marker=marker, alpha=0.7, label=mode)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log")
    ticks = [0.5, 1, 2, 5, 10, 20, 50, 100]
    axes.set_xticks(ticks, [f"{tick}×" for tick in ticks])
    axes.set_yticks(range(len(names)), names)
    axes.set(ylim=(len(names) - 0.5, -0.5), xlabel="the fastest other form's time over ours")
    axes.grid(axis="x", alpha=0.3)
    axes.legend(loc="upper right")
    return figure


if __name__ == "__main__":
    chart(json.loads(Path(sys.argv[1]).read_text())).savefig(sys.argv[2], dpi=110)
