"""Bring the same examples of several files into one order, and check that they are the same."""

import numpy as np

from ratejax.evaluation import harness
from ratejax.evaluation.columns import MOST_IN_MEMORY, Column, Sheet
from ratejax.evaluation.samples import Summary
from ratejax.evaluation.sources import Source


def _find(sheet: Sheet, name: str) -> Column | None:
    return next((x for x in sheet.columns if x.name == name), None)


def _keys(column: Column) -> np.ndarray:
    """Ids as text, in which 7 and 7.0 are one."""
    if column.ragged or len(column.shape) > 1:
        raise ValueError(f"{column} has several ids in a row. Give each row one.")
    ids = column.whole()
    whole = ids.dtype.kind == "f" and np.all(np.isfinite(ids) & (ids == np.round(ids)))
    return (ids.astype(np.int64) if whole else ids).astype(str)


def _order(column: Column, first: Column) -> np.ndarray:
    """The rows of `column` that hold the ids of `first`."""
    own, wanted = _keys(column), _keys(first)
    if np.array_equal(own, wanted):
        return np.arange(len(own))
    distinct, rows, counts = np.unique(own, return_index=True, return_counts=True)
    if counts.max() > 1:
        raise ValueError(
            f"{column} holds {distinct[counts.argmax()]!s} {counts.max()} times, so it cannot pair "
            "the files. Pass an id for each row with --id, and that of its group with --group."
        )
    if len(odd := np.setxor1d(own, wanted)) or len(own) != len(wanted):
        example = f", such as {odd[0]!s}" if len(odd) else ""
        raise ValueError(
            f"{first} and {column} do not hold the same ids once each{example}. Keep the examples "
            "that all files have."
        )
    return rows[np.searchsorted(distinct, wanted)]


def _refuse_other_orders(sheets: list[Sheet]) -> None:
    """Tables that are said to be paired must not hold the same ids in another order."""
    first, *others = sheets
    for column in first.columns:
        if column.dtype.kind != "f":
            for other in filter(None, (_find(x, column.label) for x in others)):
                own, theirs = _keys(column), _keys(other)
                if (
                    len(set(own)) == len(theirs)
                    and set(own) == set(theirs)
                    and np.any(own != theirs)
                ):
                    raise ValueError(
                        f"{column} and {other} are in different orders. Pair the rows with --id "
                        f"{column.label}."
                    )


def in_one_order(
    sheets: list[Sheet], name: str | None, paired: bool
) -> tuple[dict[int, Sheet], bool]:
    """Reordered sheets, under the `id()` of the originals; and whether ids pair them."""
    sheets = list({id(x): x for x in sheets if x.columns}.values())
    logs = bool(sheets) and all(x.log for x in sheets)
    if not sheets or not (name := name or (harness.ID if logs else None)):
        if paired and len(tables := [x for x in sheets if x.table]) > 1:
            _refuse_other_orders(tables)
        return {}, False
    ids = [_find(x, name) for x in sheets]
    if not any(ids):  # they stand in a file of their own, so all have that order
        return {}, True
    changed, (first, *_) = {}, ids
    for sheet, column in zip(sheets, ids, strict=True):
        if column is None or first is None:
            raise ValueError(f"{sheet.path} has no {name!r} to pair its rows by. Add it.")
        if column is not first:
            rows = _order(column, first)
            columns = [x.taken(rows) if x.shape[0] == len(rows) else x for x in sheet.columns]
            changed[id(sheet)] = sheet = sheet._replace(columns=columns)
            hashes = [_find(x, "doc_hash") for x in (sheets[0], sheet)]
            if hashes[0] and hashes[1] and np.any(hashes[0].whole() != hashes[1].whole()):
                raise ValueError(
                    f"{sheets[0].path} and {sheet.path} hold other documents. Pass one task."
                )
    return changed, True


def require_distinct_ids(source: Source) -> None:
    """Refuse an example that stands in several rows, unless they have groups."""
    if source.ids and not source.groups and source.ids.shape[0] <= MOST_IN_MEMORY:
        ids, counts = np.unique(source.ids.whole(), return_counts=True)
        if counts.max() > 1:
            raise ValueError(
                f"{source.ids} holds {ids[counts.argmax()]} {counts.max()} times. If these rows "
                f"repeat one example, pass --group {source.ids.label}. If they are of several "
                "models, call the column that names those `model`."
            )


def require_alike(samples: dict[str, tuple[Source, Summary]]) -> None:
    """Refuse paired samples that differ in their size or their groups."""
    sizes = {name: summary.size for name, (_, summary) in samples.items()}
    if len(set(sizes.values())) > 1:
        raise ValueError(
            f"Paired samples must have one size, got {sizes}. Leave --paired and --id out. If the "
            "models have other tokenizers, compare each document's summed loss."
        )
    groupings = {
        (x.pattern, len(x.groups))
        if source.grouped and x.groups is not None
        else source.independent
        for source, x in samples.values()
    }
    if len(groupings) > 1:
        raise ValueError(
            f"Paired samples must have the same groups in the same order, and {list(samples)} do "
            "not. Pair the rows with --id; or, to pair a file with a run, add --independent."
        )
