"""Which columns of a file are models' losses. Ids, labels and text never are."""

from collections.abc import Collection

import numpy as np

from ratejax.evaluation import names
from ratejax.evaluation.columns import Column, Sheet


def _whole_numbers(column: Column) -> bool:
    if column.dtype.kind != "f" or 0 in column.shape:
        return column.dtype.kind in "biu"
    values = column.head()
    return bool(np.all((values == np.round(values)) | np.isnan(values)))


def _counts_up(column: Column) -> bool:
    """Whether it numbers rows, or groups of rows."""
    values = column.head().astype(float)
    distinct = np.unique(values)
    in_order = len(distinct) > 2 and np.all(np.diff(values) >= 0)
    return bool((in_order or len(distinct) == len(values) > 20) and np.all(np.diff(distinct) == 1))


def _samples_among(columns: list[Column], whole: set[str]) -> list[Column]:
    """Without single numbers, such as a mean, and whole numbers that nothing calls losses."""
    columns = [x for x in columns if x.shape != (1,) or x.ragged] or columns
    if any(x.label not in whole or names.says_loss(x.label) for x in columns):
        doubtful = {x for x in whole if not (names.says_loss(x) or names.split_of(x))}
        return [x for x in columns if x.label not in doubtful]
    return [x for x in columns if not _counts_up(x)]  # all of them may count errors


def scored(sheet: Sheet, flagged: Collection[str], alone: bool, notes: list[str]) -> list[Column]:
    """The columns that hold losses. The others are noted, unless a flag names them.

    Args:
        sheet: The columns.
        flagged: The names of the groups, ids and mask.
        alone: Whether there is no other file, so that a file's own name cannot rule it out.
        notes: Where to note what is left out.
    """
    columns = [x for x in sheet.columns if x.label not in flagged]
    kept = [x for x in columns if x.numeric or x.fault]
    whole = {x.label for x in kept if _whole_numbers(x)}
    if not (alone and len(sheet.columns) == 1 and sheet.columns[0].name is None):
        kept = [x for x in kept if not names.says_other(x.label, x.label in whole)]
    if len(sheet.columns) > 1:
        kept = _samples_among(kept, whole)
    labels = {x.label for x in kept}
    if left := [x.label for x in columns if x.label not in labels and not names.says_mask(x.label)]:
        notes.append(
            f"Not read as losses: {', '.join(left)}. Name groups with --group, ids with --id, and "
            "losses with --arrays."
        )
    return kept
