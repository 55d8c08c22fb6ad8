"""Turns one run's timings into ratios."""

import json
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

BEST = "best"  # the fastest form that is not ours


class Timing(NamedTuple):
    op: str
    mode: str
    shape: str
    drawn: bool
    seconds: dict[str, float]  # by form; the first is ours
    megabytes: dict[str, float]

    @property
    def ratios(self):
        (_, ours), *others = self.seconds.items()
        ratios = {form: seconds / ours for form, seconds in others}
        tuned = [ratio for form, ratio in ratios.items() if form.startswith("tuned")]
        if not tuned:
            return ratios
        rest = {form: ratio for form, ratio in ratios.items() if not form.startswith("tuned")}
        theirs = [ratio for form, ratio in ratios.items() if not form.startswith("fused")]
        return {BEST: min(theirs), "tuned": min(tuned), **rest}


def summarise(timings):
    """For each op, mode and kind of shape: every shape's figures, and the geometric means."""
    groups = defaultdict(list)
    for timing in timings:
        groups[timing.op, timing.mode, timing.drawn].append(timing)
    summary = []
    for (op, mode, drawn), members in groups.items():
        by_form = defaultdict(list)
        for timing in members:
            for form, ratio in timing.ratios.items():
                by_form[form].append(ratio)
        rows = [
            {"shape": t.shape, "seconds": t.seconds, "megabytes": t.megabytes, "ratios": t.ratios}
            for t in members
        ]
        means = {form: geometric_mean(values) for form, values in by_form.items()}
        summary.append(
            {"op": op, "mode": mode, "drawn": drawn, "shapes": rows, "geometric_mean": means}
        )
    return summary


def table(timings):
    def listed(ratios):
        return "  ".join(f"{form} {ratio:.2f}x" for form, ratio in ratios.items())

    for group in summarise(timings):
        yield f"\n{group['op']}, {group['mode']}{', drawn shapes' * group['drawn']}"
        for row in group["shapes"]:
            line = f"  {row['shape']:<52}{next(iter(row['seconds'].values())) * 1e3:10.3f} ms"
            if row["megabytes"]:
                ours, *others = row["megabytes"].values()
                line += f"{ours:6.0f} MB" + (f" /{min(others):5.0f}" if others else "")
            yield f"{line}  {listed(row['ratios'])}"
        if len(group["shapes"]) > 1 and group["geometric_mean"]:
            yield f"  {'geometric mean':<81}  {listed(group['geometric_mean'])}"


def save(timings, machine, path):
    Path(path).write_text(json.dumps({"machine": machine, "ops": summarise(timings)}, indent=1))
