"""Tables, as all commands print them."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

from ratejax.runs.metrics import METRICS


def print_table(heads: Sequence[str], rows: Iterable[Sequence[str]], labels: int = 1) -> None:
    """Print plain text that is never cut to fit. The first `labels` columns are not numbers."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for i, head in enumerate(heads):
        table.add_column(head, justify="left" if i < labels else "right")
    for row in rows:
        table.add_row(*row)
    Console(markup=False, emoji=False, highlight=False, width=10_000).print(table)


def print_metrics(corner: str, rows: Mapping[str, list[dict[str, float]] | str]) -> None:
    """Print each row's runs by their mean and any standard deviation, or else the row's word."""

    def cell(name: str, runs: list[dict[str, float]] | str) -> str:
        values = np.array([] if isinstance(runs, str) else [x[name] for x in runs if name in x])
        spread = values.std(ddof=1) if len(values) > 1 else np.nan
        return METRICS[name].text(values.mean(), spread) if len(values) else ""

    names = [name for name in METRICS if any(cell(name, runs) for runs in rows.values())]
    cells = (
        [k, *([x] if isinstance(x, str) else (cell(y, x) for y in names))] for k, x in rows.items()
    )
    print_table([corner, *(METRICS[name].head for name in names)], cells)
