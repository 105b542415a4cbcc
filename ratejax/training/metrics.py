"""The metrics of a run. One that a stored run lacks is absent from its reports."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ratejax.analysis.metrics import Metrics, metrics
from ratejax.objectives.cross_entropy import log_loss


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
}


def measured(logits: np.ndarray, labels: np.ndarray, groups: np.ndarray | None) -> dict[str, float]:
    """Every metric that applies to a split."""
    found = Predictions(logits, labels, groups, metrics(logits, labels))
    values = {name: metric.value(found) for name, metric in METRICS.items()}
    return {name: float(x) for name, x in values.items() if x is not None}
