"""Tables, as all commands print them."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table


def print_table(heads: Sequence[str], rows: Iterable[Sequence[str]], labels: int = 1) -> None:
    """Print plain text that is never cut to fit. The first `labels` columns are not numbers."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for i, head in enumerate(heads):
        table.add_column(head, justify="left" if i < labels else "right")
    for row in rows:
        table.add_row(*row)
    Console(markup=False, emoji=False, highlight=False, width=10_000).print(table)
