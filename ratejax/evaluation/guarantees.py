"""The certificates of a stream of losses."""

from typing import Any

import jax
import numpy as np

from ratejax.analysis.certificates import certify
from ratejax.analysis.tallies import tally
from ratejax.core.padding import round_length
from ratejax.evaluation.samples import MOST_HELD, Summary, group_numbers
from ratejax.evaluation.sources import Source

_DEPENDENT = (
    "neighbouring rows evidently depend on each other. Name their groups with --group; or, if the "
    "rows are only sorted, pass --independent"
)


def _units(source: Source, summary: Summary, upper: float) -> tuple[Any, int]:
    """The independent values of min(loss, upper), or a tally if many; and how many were clipped."""
    parts, counted, clipped = [], None, 0
    known = summary.groups if source.grouped else None
    sums, sizes = np.zeros((2, 0 if known is None else len(known)))
    for losses, _, _, ids in source.chunks():
        clipped, losses = clipped + np.count_nonzero(losses > upper), np.minimum(losses, upper)
        if known is not None and ids is not None:
            numbers = group_numbers(known, ids)
            np.add.at(sums, numbers, losses)
            np.add.at(sizes, numbers, 1.0)
        elif summary.size > MOST_HELD:
            counted = tally(losses, counted)
        else:
            parts.append(losses)
    if known is not None:  # a sum of n terms is off by under n roundings
        slack = sizes * np.finfo(float).eps * max(abs(summary.least), abs(upper))
        parts = [np.minimum(sums / sizes + slack, upper)]
    values = counted or np.concatenate(parts)
    return tally(values) if len(values) > MOST_HELD else values, int(clipped)


def certificate(
    source: Source, summary: Summary, upper: float | None, s: float, delta: float, dependent: bool
) -> dict[str, Any]:
    """Bounds on the mean of min(loss, upper) and on its `kl_dro`. Without `upper`, of errors."""
    values, clipped = _units(source, summary, 1.0 if upper is None else upper)
    found = {"mean": None, "kl_dro": None, "s": s, "upper": upper, "delta": delta}
    found |= {"clipped": clipped / summary.size, "unit": "group" if source.grouped else "example"}
    if dependent:
        return found | {"estimate": None, "reason": _DEPENDENT}
    options: dict[str, Any] = {"delta": delta, "upper": 1.0 if upper is None else upper}
    if isinstance(values, np.ndarray):  # samples of about one size share a compilation
        count, length = len(values), round_length(len(values), 512)
        values, options["where"] = np.resize(values, length), np.arange(length) < count
        values = values.astype(bool) if upper is None and not source.grouped else values
    mean, shifted = (
        certify(values, **options),
        certify(values, s=s, key=jax.random.key(0), **options),
    )
    bounds = {"mean": float(mean.bound), "kl_dro": float(shifted.bound)}
    return found | bounds | {"estimate": float(mean.mean), "reason": ""}
