"""Which examples and groups carry a model's risk: the weights q of its upper tilt."""

import csv
import io
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ratejax.evaluation.candidates import Candidate
from ratejax.evaluation.samples import group_numbers
from ratejax.evaluation.sources import Chunk
from ratejax.runs.cells import as_cell

MOST_WEIGHTS = 5_000_000  # rows of the file
_LISTED = 5


class UpperTilt(NamedTuple):
    """q = exp(λ(ℓ - largest) - log_total)."""

    lam: float
    log_total: float


def _weighted(model: Candidate, tilt: UpperTilt) -> Iterator[tuple[Chunk, np.ndarray]]:
    for chunk in model.source.chunks():
        exponents = tilt.lam * (chunk.losses - model.summary.largest) - tilt.log_total
        yield chunk, np.exp(np.maximum(exponents, -700))


def _largest(values: np.ndarray) -> np.ndarray:
    """The places of the largest few, of which the earlier wins a tie."""
    least = np.partition(values, -_LISTED)[-_LISTED] if len(values) > _LISTED else -np.inf
    places = np.flatnonzero(values >= least)
    return places[np.argsort(-values[places], stable=True)[:_LISTED]]


def _plain(id: Any) -> Any:
    """An id as JSON holds it, whichever type the file gave it."""
    id = id.item() if isinstance(id, np.generic) else id
    if isinstance(id, float):
        return int(id) if id.is_integer() else id if np.isfinite(id) else None
    return id.decode(errors="replace") if isinstance(id, bytes) else id


def _group_ids(model: Candidate, ids: Any) -> list:
    """Groups that are rows go by the rows' ids."""
    source = model.source
    return list(map(_plain, source.ids.at(list(ids)) if source.ids and not source.groups else ids))


def worst(model: Candidate, tilt: UpperTilt) -> dict[str, Any]:
    """The examples with the largest losses, and the groups with most of the tilt's weight."""
    known, source, examples = model.summary.groups, model.source, []
    weights, sums, sizes = np.zeros((3, 0 if known is None else len(known)))
    for (losses, rows, tokens, ids), q in _weighted(model, tilt):
        examples += [
            {
                "id": int(rows[i]),
                "token": None if tokens is None else int(tokens[i]),
                "group": None if ids is None else ids[i],
                "loss": float(losses[i]),
                "weight": float(q[i]),
            }
            for i in _largest(losses)
        ]
        if ids is not None and known is not None:
            numbers = group_numbers(known, ids)
            for totals, terms in (weights, q), (sums, losses), (sizes, 1.0):
                np.add.at(totals, numbers, terms)
    examples = sorted(examples, key=lambda x: -x["loss"])[:_LISTED]
    if source.ids:
        for example, id in zip(examples, source.ids.at([x["id"] for x in examples]), strict=True):
            example["id"] = _plain(id)
    if known is None:
        return {"examples": examples, "groups": None, "hardest_groups": None}
    for example, id in zip(
        examples, _group_ids(model, [x["group"] for x in examples]), strict=True
    ):
        example["group"] = id

    def listed(places: np.ndarray) -> list[dict[str, Any]]:
        return [
            {
                "id": id,
                "weight": weights[i],
                "share": sizes[i] / model.summary.size,
                "mean": sums[i] / sizes[i],
            }
            for i, id in zip(places, _group_ids(model, known[places]), strict=True)
        ]

    heaviest, hardest = listed(_largest(weights)), listed(_largest(sums / sizes))
    return {"examples": examples, "groups": heaviest, "hardest_groups": hardest}


def require_few_weights(models: dict[str, Candidate]) -> None:
    """Refuse a file of weights that would be too long."""
    if (count := sum(x.summary.size for x in models.values())) > MOST_WEIGHTS:
        raise ValueError(
            f"--weights writes at most {MOST_WEIGHTS:,} rows, and these models have {count:,}. In "
            'Python, they are (1 - rj.implicit_weights(losses, s=s, tail="upper")) / n.'
        )


def weights_csv(models: dict[str, Candidate], tilts: dict[str, UpperTilt]) -> bytes:
    """A row for each loss of each model. A model's weights sum to 1."""
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(["model", "id", "token", "group", "loss", "weight"])
    for name, model in models.items():
        ids = model.source.ids and model.source.ids.whole()
        for (losses, rows, tokens, groups), q in _weighted(model, tilts[name]):
            rows = rows if ids is None else ids[rows]
            groups = rows if tokens is not None and not model.source.groups else groups
            columns = [[None] * len(q) if x is None else x.tolist() for x in (rows, tokens, groups)]
            labels = ([as_cell(_plain(x)) for x in column] for column in columns)
            cells = [as_cell(name)] * len(q), *labels, losses.tolist(), q.tolist()
            writer.writerows(zip(*cells, strict=True))
    return text.getvalue().encode()
