"""The tables of docs/results.md, from the records in results/."""

import csv
from pathlib import Path

import numpy as np

from ratejax.studies.selection import grouped, interval
from ratejax.training.objectives import OBJECTIVES

# Each column's unit and decimals.
FORMATS = {"top1": (100, 1), "nll": (1, 3), "ece": (1, 3), "scaled_nll": (1, 3)}
DATA = {"cifar-10-batches-bin": "CIFAR-10", "cifar-100-binary": "CIFAR-100"}
TARGET = "top1", "nll", "scaled_nll"


def read(name):
    with (Path(__file__).parent / f"results/{name}.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def values(runs, split, metric):
    return np.array([float(run[f"{split}_{metric}"]) for run in runs])


def cell(numbers, metric, sign=""):
    (unit, digits), (mean, spread) = FORMATS[metric], interval(list(numbers))
    return f"{unit * mean:{sign}.{digits}f}" + f" ± {unit * spread:.{digits}f}" * (len(numbers) > 1)


def table(heads, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in (heads, ["---"] * len(heads), *rows))


def method(run):
    if run["strength"] == "0.0":
        return "mean over two views"
    return run["objective"] if run["weight_decay"] == "0.0005" else "mean, weight decay 0.005"


def pair(run):
    return f"{run['model']}, {DATA[run['data']]}"


def search():
    rows = []
    for objective, runs in grouped(read("search"), method).items():
        best = min(runs, key=lambda run: float(run["validation_nll"]))
        names = [x for x in OBJECTIVES[objective].settings if best.get(x)]
        tried = [
            f"{x} {' '.join(sorted({f'{float(y[x]):g}' for y in runs}, key=float))}" for x in names
        ]
        chosen = [f"{x} {float(best[x]):g}" for x in names]
        cells = [cell(values([best], "validation", x), x) for x in TARGET]
        least = values(runs, "validation", "scaled_nll").min()
        rows.append([objective, "; ".join(tried), "; ".join(chosen), *cells, f"{least:.3f}"])
    return table(
        ["objective", "tried", "chosen", "top-1 %", "NLL", "NLL at T", "least NLL at T"], rows
    )


def confirmation():
    rows = []
    for name, on_pair in PAIRS.items():
        rows.append([f"**{name}**", *[""] * 6])
        base = values(on_pair["mean"], "test", "nll").mean()
        for label, runs in on_pair.items():
            top1, nll, ece, scaled = (cell(values(runs, "test", x), x) for x in FORMATS)
            change = f"{values(runs, 'test', 'nll').mean() / base - 1:+.0%}" * (label != "mean")
            fitted = f"{values(runs, 'train', 'nll').mean():.2f}"
            rows.append([label, fitted, top1, nll, change, ece, scaled])
    return table(["", "train NLL", "top-1 %", "NLL", "against mean", "ECE", "NLL at T"], rows)


def against_control():
    rows = []
    for name, on_pair in PAIRS.items():
        if control := on_pair.get("mean over two views"):
            gains = (
                values(on_pair["cross-view"], "test", x) - values(control, "test", x)
                for x in TARGET
            )
            rows.append(
                [name, *(cell(gain, x, "+") for gain, x in zip(gains, TARGET, strict=True))]
            )
    return table(["cross-view less its control", "top-1 points", "NLL", "NLL at T"], rows)


def ideas():
    runs = {run["name"]: run for run in read("ideas")}

    def cells(name):
        return " / ".join(cell(values([runs[name]], "validation", x), x) for x in TARGET)

    tried = (x for x in runs.values() if x["control"])
    rows = [
        [x["name"], x["passes"], cells(x["name"]), x["control"], cells(x["control"])] for x in tried
    ]
    return table(
        ["idea", "passes", "top-1 / NLL / NLL at T", "its control", "top-1 / NLL / NLL at T"], rows
    )


PAIRS = {
    name: grouped(runs, method)
    for name, runs in grouped(read("confirm") + read("controls"), pair).items()
}
TABLES = [search(), confirmation(), ideas(), against_control()]

if __name__ == "__main__":
    print(*TABLES, sep="\n\n")
