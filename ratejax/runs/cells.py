"""Text that stays text in a CSV file."""

import csv
import io
from collections.abc import Sequence
from typing import Any


def as_cell(value: Any) -> Any:
    """A value, with a leading ' if it is text that a spreadsheet would compute."""
    formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if formula else value


def as_csv(records: Sequence[dict[str, Any]], columns: Sequence[str] = ()) -> str:
    """Records with the same keys."""
    writer = csv.DictWriter(text := io.StringIO(), columns or list(records[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows({key: as_cell(x) for key, x in record.items()} for record in records)
    return text.getvalue()
