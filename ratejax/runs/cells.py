"""Text that stays text in a CSV file."""

from typing import Any


def as_cell(value: Any) -> Any:
    """A value, with a leading ' if it is text that a spreadsheet would compute."""
    formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if formula else value
