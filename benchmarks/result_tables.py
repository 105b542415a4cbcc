"""The tables of docs/results.md, from the records in results/."""

import csv
from pathlib import Path

import numpy as np

from ratejax.studies.selection import grouped, interval

# Each column's unit and decimals.
FORMATS = {"top1": (100, 1), "nll": (1, 3), "scaled_nll": (1, 3)}
DATA = {"cifar-10-batches-bin": "CIFAR-10", "cifar-100-binary": "CIFAR-100"}


def read(*names):
    runs = []
    for name in names:
        with (Path(__file__).parent / f"results/{name}.csv").open(encoding="utf-8") as file:
            runs += csv.DictReader(file)
    return runs


def values(runs, metric, split="test"):
    """Each seed's value."""
    return {run["seed"]: float(run.get(f"{split}_{metric}") or "nan") for run in runs}


def table(heads, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in (heads, ["---"] * len(heads), *rows))


def method(run):
    if run.get("strength") == "0.0":
        return "mean over two views"
    return "mean, weight decay 0.005" if run.get("weight_decay") == "0.005" else run["objective"]


def task(run):
    if "model" not in run:
        return "byte-level language model"
    return f"{run['model']}, {DATA.get(run['data'], run['data'])}"


def by_task(runs):
    return {name: grouped(own, method) for name, own in grouped(runs, task).items()}


def means(methods, name, split="test"):
    """Over the seeds that all methods have."""
    seeds = sorted(set.intersection(*({run["seed"] for run in x} for x in methods.values())))
    found = {x: np.mean([values(methods[name], x, split)[seed] for seed in seeds]) for x in FORMATS}
    cells = (f"{FORMATS[x][0] * y:.{FORMATS[x][1]}f}" for x, y in found.items() if np.isfinite(y))
    return " / ".join(cells)


def overview(tasks):
    """A row for each objective, and a column for each task."""
    methods = dict.fromkeys(name for runs in tasks.values() for name in runs)
    rows = [[x, *(means(runs, x) if x in runs else "" for runs in tasks.values())] for x in methods]
    return table(["objective", *tasks], rows)


def both_splits(methods):
    """A row for each objective on one task."""
    heads = "test: top-1 / NLL / NLL at T", "validation: the same", "test calibration error"
    errors = {x: np.mean([*values(runs, "ece").values()]) for x, runs in methods.items()}
    rows = [
        [x, means(methods, x), means(methods, x, "validation"), f"{errors[x]:.3f}"] for x in methods
    ]
    return table(["objective", *heads], rows)


def change(runs, baseline, metric):
    """Paired by seed: top-1 in points, and the others in per cent."""
    own, other = values(runs, metric), values(baseline, metric)
    seeds = [x for x in own if x in other]
    if np.isnan(own[seeds[0]]):
        return ""
    unit = 1 if metric == "top1" else np.mean([other[x] for x in seeds])
    changes = [100 * (own[x] - other[x]) / unit for x in seeds]
    mean, margin = interval(changes)
    return f"{mean:+.1f}" + f" ± {margin:.1f}" * (len(seeds) > 1)


def gap_against_mean(regimes):
    rows = [
        [
            name,
            regime,
            str(len(runs["gap"])),
            *(change(runs["gap"], runs["mean"], x) for x in FORMATS),
        ]
        for regime, tasks in regimes.items()
        for name, runs in tasks.items()
    ]
    return table(["task", "the baseline", "seeds", "top-1, points", "NLL, %", "NLL at T, %"], rows)


FULL = by_task(read("full", "full_two_views", "resnet", "resnet_two_views", "language"))
# The rivals ran with another release, and so have another run of the mean loss than `gap` has.
PAIRED, RIVALS = by_task(read("gap")), by_task(read("confirm", "controls"))
SUBSETS = {
    name: runs | {"mean, beside gap": PAIRED[name]["mean"], "gap": PAIRED[name]["gap"]}
    for name, runs in RIVALS.items()
}
LONGER = {f"{name}, 60 epochs": runs for name, runs in by_task(read("resnet_longer")).items()}
REGIMES = {"underfits": FULL, "overfits": LONGER, "interpolates": PAIRED | by_task(read("digits"))}
TABLES = [
    gap_against_mean(REGIMES),
    overview(FULL),
    *map(both_splits, LONGER.values()),
    overview(SUBSETS),
]

if __name__ == "__main__":
    print(*TABLES, sep="\n\n")
