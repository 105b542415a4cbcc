"""The metrics that a run stores, and how they are shown. One that a run lacks is left blank."""

import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ratejax.analysis.metrics import Metrics, metrics
from ratejax.analysis.temperature import fit_temperature
from ratejax.objectives.cross_entropy import log_loss
from ratejax.runs.reading import read_arrays, read_history, read_summary


class Predictions(NamedTuple):
    """A model's predictions on a split, and the library's `metrics` of them."""

    logits: np.ndarray
    labels: np.ndarray
    groups: np.ndarray | None
    basic: Metrics


class Metric(NamedTuple):
    """How tables show a metric, and its value, which is None where it does not apply."""

    head: str
    value: Callable[[Predictions], Any] = lambda _: None
    digits: int = 4
    accuracy: bool = False  # a share of which more is better, shown in percent

    def text(self, value: float, spread: float = math.nan) -> str:
        """A value in its unit, and its spread unless that is NaN."""
        values = [
            x * 100**self.accuracy for x in ([value] if math.isnan(spread) else [value, spread])
        ]
        return " ± ".join(f"{x:.{self.digits}f}" if x < 1e5 else f"{x:.2e}" for x in values)


def _worst_group(found: Predictions, worst: Callable, values: Callable[[], Any]) -> float | None:
    if found.groups is None:
        return None
    _, index, sizes = np.unique(found.groups, return_inverse=True, return_counts=True)
    return worst(np.bincount(index, values()) / sizes)


METRICS = {
    "top1": Metric("top-1 %", lambda x: x.basic.top1, 2, accuracy=True),
    "top5": Metric("top-5 %", lambda x: x.basic.top5, 2, accuracy=True),
    "nll": Metric("NLL", lambda x: x.basic.nll),
    "variance": Metric("variance", lambda x: x.basic.variance, 3),
    "ece": Metric("ECE", lambda x: x.basic.ece),
    "worst_group_top1": Metric(
        "worst group %",
        lambda x: _worst_group(x, np.min, lambda: x.logits.argmax(1) == x.labels),
        2,
        accuracy=True,
    ),
    "worst_group_nll": Metric(
        "worst group NLL", lambda x: _worst_group(x, np.max, lambda: log_loss(x.logits, x.labels))
    ),
    # `read_metrics` derives these from the stored logits.
    "temperature": Metric("T", digits=2),
    "scaled_nll": Metric("NLL at T"),
    "scaled_ece": Metric("ECE at T"),
}


def measured(logits: np.ndarray, labels: np.ndarray, groups: np.ndarray | None) -> dict[str, float]:
    """Every metric that applies to a split."""
    found = Predictions(logits, labels, groups, metrics(logits, labels))
    values = {name: metric.value(found) for name, metric in METRICS.items()}
    return {name: float(x) for name, x in values.items() if x is not None}


def explosion(history: list[dict[str, Any]], labels: np.ndarray) -> float | None:
    """The peak loss of a run that went far above a guess's, and ends no better than a guess."""
    shares = np.unique(labels, return_counts=True)[1] / len(labels)
    guess = -np.sum(shares * np.log(shares))
    limit = 10 * max(guess, 2)
    # An objective that disregards some examples may let their losses grow.
    losses = [min(line["objective"], line["train_nll"]) for line in history]
    if max(losses) > min(limit, 3 * max(guess, losses[0])) and losses[-1] > 0.95 * guess:
        return max(losses)
    # Only the evaluation sees what the very last step did.
    return history[-1]["test_nll"] if history[-1]["test_nll"] > 100 * limit else None


def read_metrics(folder: Path) -> dict[str, dict[str, float]]:
    """A finished run's metrics, its last `pull`, and the metrics at a fitted temperature."""
    summary, held_out = read_summary(folder), ("validation", "test")
    stored = summary["metrics"]
    found = {split: {name: float(x) for name, x in own.items()} for split, own in stored.items()}
    # Without the log, a validation split or its logits, the other metrics still stand.
    with suppress(ValueError):
        match read_history(folder, summary["epochs"]):
            case [*_, {"pull": float(pull)}]:
                found["train"]["pull"] = pull
    with suppress(ValueError, FileNotFoundError):
        logits, labels = (read_arrays(folder, x, held_out) for x in ("logits", "labels"))
        temperature = float(fit_temperature(logits["validation"], labels["validation"]))
        for split in held_out:
            scaled = metrics(logits[split] / np.float32(temperature), labels[split])
            found[split]["temperature"] = temperature
            found[split] |= {"scaled_nll": float(scaled.nll), "scaled_ece": float(scaled.ece)}
    return found
