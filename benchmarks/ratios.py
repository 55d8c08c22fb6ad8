"""Turns one run's timings into ratios."""

import json
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple


class Timing(NamedTuple):
    op: str
    mode: str
    shape: str
    form: str
    seconds: float


def summarise(timings):
    """For each op and mode: every shape's times and ratios, and the ratios' geometric means."""
    groups = defaultdict(lambda: defaultdict(dict))
    for t in timings:
        groups[t.op, t.mode][t.shape][t.form] = t.seconds
    summary = []
    for (op, mode), shapes in groups.items():
        rows, by_form = [], defaultdict(list)
        for shape, seconds in shapes.items():
            others = {form: s for form, s in seconds.items() if form != "fused"}
            tuned = [s for form, s in others.items() if form.startswith("tuned")]
            if len(tuned) > 1:
                others["best tuned"] = min(tuned)
            ratios = {f: s / seconds["fused"] for f, s in others.items() if "fused" in seconds}
            rows.append({"shape": shape, "seconds": seconds, "ratios": ratios})
            for form, ratio in ratios.items():
                by_form[form].append(ratio)
        means = {form: geometric_mean(values) for form, values in by_form.items()}
        summary.append({"op": op, "mode": mode, "shapes": rows, "geometric_mean": means})
    return summary


def table(timings):
    def listed(ratios):
        return "  ".join(f"{form} {ratio:.2f}x" for form, ratio in ratios.items())

    for group in summarise(timings):
        yield f"\n{group['op']}, {group['mode']}"
        for row in group["shapes"]:
            form = "fused" if "fused" in row["seconds"] else next(iter(row["seconds"]))
            time = f"{row['seconds'][form] * 1e3:10.3f} ms"
            yield f"  {row['shape']:<44}{time}  {listed(row['ratios']) or form}"
        if len(group["shapes"]) > 1:
            yield f"  {'geometric mean':<57}  {listed(group['geometric_mean'])}"


def save(timings, machine, path):
    Path(path).write_text(json.dumps({"machine": machine, "ops": summarise(timings)}, indent=1))
