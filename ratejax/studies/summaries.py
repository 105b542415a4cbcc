"""What a report says: the wins, each model's table, and the numbers behind them."""

import dataclasses
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any, get_args

from ratejax.analysis.temperature import LIMIT
from ratejax.runs.metrics import METRICS, Metric
from ratejax.runs.search import Status
from ratejax.studies.outcomes import Outcome
from ratejax.studies.selection import CONTESTED, Method, Setting, grouped, interval, on_shared_seeds
from ratejax.studies.tables import Table

_COLUMNS = [("train", "nll"), ("train", "pull")]
_COLUMNS += [(split, metric) for split in ("validation", "test") for metric in METRICS]
_TIE = 1e-6  # what float32 metrics may differ by through rounding
WIN_COLUMNS = "data", "recipe", "objective", "models", "compared", "provisional", *CONTESTED
Record = dict[str, Any]


def named(values: Iterable[tuple[str, Any]]) -> str:
    """Settings in words."""
    return ", ".join(f"{k} {v:.12g}" if isinstance(v, float) else f"{k} {v}" for k, v in values)


def tally(runs: list[Outcome]) -> str:
    """How many runs have each status."""
    counts = Setting(runs).statuses
    return ", ".join(f"{counts[x]} {x}" for x in get_args(Status) if counts[x])


def _wins(ours: Method, baseline: Method | None, metric: str) -> bool | None:
    """Whether a method beats the mean loss, if that is known."""
    if not (baseline and baseline.chosen and baseline.chosen.values("test", metric)):
        return None
    if ours.chosen and ours.chosen.values("test", metric):
        own, base = (
            x.cost("test", metric) for x in on_shared_seeds([ours.chosen, baseline.chosen])
        )
        return own < base - _TIE * max(abs(base), 1) and not ours.chosen.diverged
    return False if all(run.status == "diverged" for run in ours.runs) else None


def win_records(methods: list[Method]) -> list[Record]:
    """For each data set, recipe and objective: on how many models it beats the mean loss."""
    baselines = {(x.data, x.model, x.recipe): x for x in methods if x.objective == "mean"}
    rivals = grouped(methods, lambda x: (x.data, x.recipe, x.objective))
    records = []
    for (data, recipe, objective), group in rivals.items():
        if objective == "mean":
            continue
        pairs = [(x, baselines.get((data, x.model, recipe))) for x in group]
        compared = [(x, base) for x, base in pairs if base and _wins(x, base, "nll") is not None]
        provisional = sum(not (x.complete and base.complete) for x, base in compared)
        values = data, named(recipe), objective, len(group), len(compared), provisional
        record: Record = dict(zip(WIN_COLUMNS, values, strict=False))
        for metric in CONTESTED:
            wins = [_wins(*pair, metric) for pair in compared]
            record[metric] = wins.count(True) if wins and None not in wins else None
        records.append(record)
    return records


def _table(title: str, caption: str, rows: list[dict[str, str]], labels: Iterable[str]) -> Table:
    """A table without its empty columns."""
    heads = [head for head in rows[0] if any(row[head] for row in rows)]
    cells = [[row[head] for head in heads] for row in rows]
    return Table(title, caption, heads, cells, len(set(heads) & set(labels)))


def wins_table(records: list[Record], criterion: str) -> Table:
    """The published table of wins."""
    rows = []
    for x in records:
        gaps = {"not compared": x["models"] - x["compared"], "provisional": x["provisional"]}
        labels = {name: x[name] for name in ("data", "recipe", "objective")}
        labels["remark"] = ", ".join(f"{n} {what}" for what, n in gaps.items() if n)
        wins = {
            METRICS[m].head: "" if x[m] is None else f"{x[m]}/{x['compared']}" for m in CONTESTED
        }
        rows.append(labels | wins)
    caption = (
        "The models on which an objective beats the mean loss on the test set, in the mean over "
        f"the seeds that both have, at its setting with the best validation "
        f"{METRICS[criterion].head}. A tie, or a setting with a diverged seed, is no win. A model "
        "is compared once both sides have a chosen setting with a result, and is provisional "
        "while runs are left."
    )
    return _table("Wins against the mean loss", caption, rows, list(rows[0])[:4])


def _cells(setting: Setting | None, split: str, metrics: dict[str, Metric]) -> dict[str, str]:
    values = {x: setting.values(split, name) if setting else [] for name, x in metrics.items()}
    return {x.head: x.text(*interval(own)) if own else "" for x, own in values.items()}


def _labels(method: Method, setting: Setting | None, remark: str) -> dict[str, str]:
    runs = setting.runs if setting else method.runs
    return {
        "recipe": named(method.recipe),
        "objective": method.objective,
        "setting": named(setting.config.settings().items()) if setting else "",
        "choice": remark,
        "runs": tally(runs),
    }


def _pull(setting: Setting) -> str:
    """Its range over the seeds. It is often at one of its limits, so a mean would describe none."""
    logged = [run.metrics["train"].get("pull") for run in setting.runs if run.metrics]
    pulls = sorted(x for x in logged if x is not None)
    ends = " to ".join(dict.fromkeys(f"{x:.2f}" for x in pulls[:1] + pulls[-1:]))
    if None in logged and (pulls or setting.config.objective == "gap"):
        return f"{ends} ({logged.count(None)} of {len(logged)} logs unreadable)".strip()
    return ends


def _row(method: Method, setting: Setting | None, remark: str, split: str) -> dict[str, str]:
    cells = _cells(setting, split, METRICS)
    temperatures = setting.values(split, "temperature") if setting else []
    if any(abs(math.log(x)) > 0.999 * math.log(LIMIT) for x in temperatures):
        cells["T"] += " (at its limit)"
    if setting and setting.values("validation", "nll") and not temperatures:
        cells["T"] = "logits unreadable"
    training = _cells(setting, "train", {"nll": Metric("train NLL")})
    training["pull"] = _pull(setting) if setting else ""
    return _labels(method, setting, remark) | training | cells


def _caption(split: str, rows: list[dict[str, str]]) -> str:
    caption = f"{split} set; mean and 95% interval over the finished seeds."
    if any(row["pull"] for row in rows):
        caption += " The pull is the gap regularizer's strength in the last epoch, over the seeds."
    if any(row["T"] for row in rows):
        caption += " T is the temperature fitted on validation data."
    elif any(row["NLL"] for row in rows):
        caption += " To choose settings and fit temperatures, sweep with --validation."
    return caption


def _choice(method: Method) -> str:
    if len(method.settings) == 1:
        return ""
    if not method.chosen:
        return f"none of {len(method.settings)} chosen"
    others = tally([run for run in method.runs if not run.metrics])
    best = "best" if method.complete else "provisional best"
    return f"{best} of {len(method.settings)}" + f" ({others})" * bool(others)


def model_table(methods: list[Method]) -> Table:
    """The test metrics of the methods on one data set and model."""
    rows = [
        _row(method, x, _choice(method), "test")
        for method in methods
        for x in method.shown or [None]
    ]
    title = f"{methods[0].model} on {methods[0].data}"
    return _table(title, _caption("Test", rows), rows, list(rows[0])[:5])


def settings_table(methods: list[Method]) -> Table:
    """The validation metrics from which settings were chosen."""
    rows = [
        _row(method, x, "chosen" * (x is method.chosen), "validation")
        for method in methods
        for x in method.settings
    ]
    title = f"{methods[0].model} on {methods[0].data}: every setting"
    return _table(title, _caption("Validation", rows), rows, list(rows[0])[:5])


def setting_record(method: Method, setting: Setting) -> Record:
    """A setting's means over seeds, and the half-widths of their intervals."""
    record: Record = {"data": method.data, "model": method.model, "recipe": named(method.recipe)}
    record |= {"objective": method.objective, "setting": named(setting.config.settings().items())}
    record |= {"chosen": setting is method.chosen, "provisional": not method.complete}
    record |= {status: setting.statuses[status] for status in get_args(Status)}
    for split, metric in _COLUMNS:
        values = setting.values(split, metric)
        mean, spread = interval(values) if values else (None, None)
        record[f"{split}_{metric}"] = mean
        record[f"{split}_{metric}_ci95"] = spread if len(values) > 1 else None
    return record


def run_record(method: Method, run: Outcome) -> Record:
    """A run's settings and metrics. It names no path."""
    record = dataclasses.asdict(run.config) | {"data": method.data, "status": run.status}
    record["init_from"] = run.config.init_from and Path(run.config.init_from).name
    found = run.metrics or {}
    for split, metric in [("train", "top1"), *_COLUMNS]:
        value = found.get(split, {}).get(metric)
        record[f"{split}_{metric}"] = value and float(f"{value:.7g}")
    return {"data": None, "model": None, "objective": None, "seed": None, "status": None} | record
