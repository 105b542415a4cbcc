"""The per-sample logs of lm-evaluation-harness, as `--log_samples` writes them."""

from collections.abc import Collection
from pathlib import Path

import numpy as np

from ratejax.evaluation.columns import Column, Sheet, in_memory

ID = "doc_id"
_UNUSED = "doc", "target", "arguments", "resps", "filtered_resps", "metrics"
_PER_LENGTH = "word_perplexity", "byte_perplexity", "bits_per_byte"
_SCORES = "acc", "exact_match", "em", "f1", "mc1", "mc2", "pass"


def is_log(names: Collection[str]) -> bool:
    """Whether a table with these columns is one."""
    return ID in names and ("resps" in names or "filtered_resps" in names)


def is_needed(name: str) -> bool:
    """Whether a column can hold a metric, or says which row this is."""
    return name not in _UNUSED


def _as_loss(column: Column) -> tuple[np.ndarray, str] | None:
    """A metric turned so that less is better, and its meaning; or None if that is unknown."""
    name, values = str(column.name), column.whole()
    if name in _PER_LENGTH and column.ragged and {len(x) for x in values} == {2}:
        likelihoods, lengths = np.stack(list(values)).T
        unit = "word" if name.startswith("word") else "byte"
        return -likelihoods / lengths, f"each document's log loss per {unit}, in nats"
    if not column.numeric or column.ragged:
        return None
    if name == "perplexity":
        return -values, "the target's log loss, in nats"
    is_score = {*name.replace("@", "_").split("_"), name} & {*_SCORES} or "exact_match" in name
    return (1.0 - values, f"1 - {name}") if is_score and not (values > 1).any() else None


def sheet(path: Path, columns: list[Column], metrics: Collection[str], notes: list[str]) -> Sheet:
    """The log's ids, and as losses the `metrics` that it has, or else its first."""
    named = {str(x.name): x for x in columns}
    if "filter" in named and len(filters := list(dict.fromkeys(named["filter"].whole()))) > 1:
        kept = named["filter"].whole() == filters[0]
        named = {name: x.taken(kept) for name, x in named.items()}
        notes.append(f"Of the harness's filters {filters}, only the first is read.")
    known = {name: found for name, x in named.items() if (found := _as_loss(x))}
    chosen = [name for name in named if name in metrics] or list(known)[:1]
    if not chosen:
        raise ValueError(
            f"{path} has no metric whose direction is known, among {list(named)}. Choose one with "
            "--arrays, and say what it is with --values."
        )
    losses = []
    for name in chosen:
        converted = name in known and in_memory(path, name, known[name][0])._replace(converted=True)
        losses.append(converted or named[name])
        others = ", ".join(x for x in known if x not in chosen)
        if name in known:
            notes.append(
                f"The loss is {known[name][1]}." + f" --arrays takes {others}." * bool(others)
            )
    return Sheet(
        path, [named[ID], *losses, *(named[x] for x in named if x == "doc_hash")], log=True
    )
