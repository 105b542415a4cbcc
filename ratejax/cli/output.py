"""Tables and figures, as all commands write them."""

from collections.abc import Iterable, Sequence
from typing import Literal

from rich import box
from rich.console import Console
from rich.table import Table

FigureFormat = Literal["png", "pdf", "svg"]
METRIC_HEADS = "top-1 %", "top-5 %", "NLL", "variance", "ECE"
_FORMATS = {"top1": (100, 2), "top5": (100, 2), "nll": (1, 4), "variance": (1, 3), "ece": (1, 4)}


def metric_cells(metrics: dict[str, float]) -> list[str]:
    """A row under `METRIC_HEADS`."""
    values = [(metrics[name] * unit, digits) for name, (unit, digits) in _FORMATS.items()]
    return [f"{x:.{digits}f}" if x < 1e5 else f"{x:.2e}" for x, digits in values]


def print_table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a table whose cells are plain text, and are never cut to fit."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for i, head in enumerate(heads):
        table.add_column(head, justify="right" if i else "left")
    for row in rows:
        table.add_row(*row)
    Console(markup=False, emoji=False, highlight=False, width=10_000).print(table)
